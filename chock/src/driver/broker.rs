//! The process of the broker's worker. It is forked from the spawner, so it inherits no secret, key or variable, and it
//! is jailed before it reads its first byte.

use std::os::fd::{AsFd, OwnedFd};

use chock_confine::identity::Identity;
use chock_confine::process::Status;
use chock_confine::seccomp::Table;
use chock_confine::{jail, outer};
use chock_wire::packet;

use crate::error::Result;
use crate::spawner::Launcher;
use crate::spawner::{self, Role};

/// The broker's jailed process. Its one descriptor is the socket to the supervisor.
pub const WORKER: Role = Role { name: "broker", run: launch };

pub fn start(control: &OwnedFd) -> Result<Launcher> {
    spawner::spawn(WORKER, &[control.as_fd()])
}

/// The launcher: it forks the worker and waits for it. What goes wrong is said on `control`, in the worker's place.
fn launch(descriptors: Vec<OwnedFd>) {
    let [control] = descriptors.as_slice() else { return };
    match fork_and_wait(control) {
        Ok(Status::Exited(_)) => {}
        Ok(Status::Signalled(signal)) => tell(control, &format!("it was killed by signal {signal}")),
        Err(error) => tell(control, &error.to_string()),
    }
}

fn fork_and_wait(control: &OwnedFd) -> chock_confine::Result<Status> {
    let identity = Identity::of_this_process()?;
    let worker = outer::fork(identity, || {
        // The name is only a label for `ps`.
        _ = rustix::thread::set_name(c"chock-broker");
        if let Err(error) = confine(identity) {
            tell(control, &format!("in its jail: {error}"));
            return 1;
        }
        i32::from(chock_broker::worker::run(control).is_err())
    })?;
    worker.watch_over()
}

fn confine(identity: Identity) -> chock_confine::Result<()> {
    jail::enter_empty(identity)?;
    jail::seal(&Table::for_broker())
}

fn tell(control: &OwnedFd, cause: &str) {
    _ = packet::send(control, cause.as_bytes(), &[]);
}
