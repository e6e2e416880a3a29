//! The PID 1 that all calls share under `--processes shared`. It makes the namespaces once, forks each command, and reaps
//! whatever the commands leave. It never execs, and no process of a call can signal or inspect it.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use chock_confine::cgroup::Birth;
use chock_confine::process::{self, Child, Namespaces};
use chock_confine::{During, Error, Layer, Result, privileges, root, sys};
use chock_policy::plan::Node;
use chock_wire::packet;
use nix::sys::signal::Signal;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, WaitOptions, wait};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use super::context::CallContext;
use super::handshake::{self, Report};
use super::{command, reaper};

const LAYER: Layer = Layer::Process;

#[derive(Serialize, Deserialize)]
enum Request {
    /// Fork a command, to be known by this number. Its handshake socket comes too.
    Fork(u64),
    Signal(u64, i32),
    /// Later commands get a root of these nodes. Jobs that run keep the one that they have.
    Extend(Vec<Node>),
    /// The mount comes too.
    Mount(PathBuf),
}

/// The keeper's handle on it.
pub struct SharedInit {
    pub process: Child,
    pub pid_namespace: u64,
    requests: OwnedFd,
}

impl SharedInit {
    /// Returns once the namespaces are made.
    pub fn start(context: &mut CallContext<'_>) -> Result<Self> {
        let (requests, inner) = packet::pair().during(LAYER, "create a socket pair")?;
        let (has_all_users, birthplace) = (context.profile.users.is_some(), context.birthplace.take());
        let process = chock_confine::call::fork(has_all_users, birthplace, |birth| run(&inner, context, birth))?;
        drop(inner);
        let (answer, _) = packet::receive_value::<std::result::Result<u64, String>>(&requests)
            .during(LAYER, "start the calls' PID 1")?;
        let pid_namespace = answer.map_err(|message| Error::in_layer(Layer::Namespaces, message))?;
        Ok(Self { process, pid_namespace, requests })
    }

    fn ask(&self, request: &Request, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        packet::send_value(&self.requests, request, descriptors).during(LAYER, "reach the calls' PID 1")
    }

    pub fn fork_command(&self, number: u64, handshake: &OwnedFd) -> Result<()> {
        self.ask(&Request::Fork(number), &[handshake.as_fd()])
    }

    /// A command that has ended needs no signal, so there is no error to report.
    pub fn signal(&self, number: u64, signal: i32) {
        _ = self.ask(&Request::Signal(number, signal), &[]);
    }

    /// `mounted` are the targets of the mounts that the keeper has just attached.
    pub fn extend(&self, nodes: &[Node], mounted: &[PathBuf]) -> Result<()> {
        self.ask(&Request::Extend(nodes.into()), &[])?;
        for target in mounted {
            self.ask(&Request::Mount(target.clone()), &[root::copy_mount(target)?.as_fd()])?;
        }
        Ok(())
    }
}

fn run(requests: &OwnedFd, context: &mut CallContext<'_>, birth: Birth) -> i32 {
    let entered = enter(requests, context, birth).map_err(|error| error.to_string());
    if packet::send_value(requests, &entered, &[]).is_err() || entered.is_err() {
        return 1;
    }
    // An exit kills every process of every call, which is the safe way to fail.
    i32::from(serve(requests, context).is_err())
}

/// Returns the inode of the pid namespace.
#[expect(unsafe_code, reason = "a forked child closes the descriptors that it inherited")]
fn enter(requests: &OwnedFd, context: &CallContext<'_>, birth: Birth) -> Result<u64> {
    context.profile.enter_shared_namespaces(context.cgroup, birth)?;
    // SAFETY: this is a fresh fork, which has used the cgroup's descriptors for the last time and drops none of the keeper's.
    unsafe { sys::close_all_except(&context.needed_with(requests)) }.during(LAYER, "close inherited descriptors")?;
    Ok(rustix::fs::stat("/proc/self/ns/pid").during(LAYER, "find the calls' pid namespace")?.st_ino)
}

fn serve(requests: &OwnedFd, context: &mut CallContext<'_>) -> io::Result<()> {
    let exits = SignalFd::with_flags(&Signal::SIGCHLD.into(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let mut commands: HashMap<Pid, (u64, OwnedFd)> = HashMap::new();
    let mut has_new_mounts = true;
    loop {
        let mut polled = [PollFd::new(requests, PollFlags::IN), PollFd::new(&exits, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut polled, None))?;
        _ = exits.read_signal();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if let Some((_, socket)) = commands.remove(&pid) {
                _ = handshake::send(&socket, &Report::Ended { how: reaper::how(status), killed_processes: 0 });
            }
        }
        if polled[0].revents().is_empty() {
            continue;
        }
        let (request, mut descriptors) = packet::receive_value(requests)?;
        match request {
            Request::Extend(_) | Request::Mount(_) => has_new_mounts = true,
            Request::Fork(_) if std::mem::take(&mut has_new_mounts) => context.profile.load_rules_for_all(),
            Request::Fork(_) | Request::Signal(..) => {}
        }
        match (request, descriptors.pop()) {
            (Request::Fork(number), Some(socket)) => match fork_command(&socket, context) {
                Ok(pid) => _ = commands.insert(pid, (number, socket)),
                Err(error) => _ = handshake::send(&socket, &Report::from(error)),
            },
            (Request::Signal(number, signal), _) => {
                if let Some((pid, _)) = commands.iter().find(|(_, (known, _))| *known == number) {
                    reaper::pass_on(*pid, signal);
                }
            }
            (Request::Extend(nodes), _) => {
                context.profile.extend(&nodes).map_err(io::Error::other)?;
                nix::sched::unshare(Namespaces::CLONE_NEWNS)?;
            }
            (Request::Mount(target), Some(mount)) => {
                root::attach_copy(mount.as_fd(), &target).map_err(io::Error::other)?
            }
            (Request::Fork(_) | Request::Mount(_), None) => return Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

fn fork_command(socket: &OwnedFd, context: &CallContext<'_>) -> Result<Pid> {
    let become_command = || match privileges::keep_only(CapabilitySet::empty()) {
        Ok(()) => command::run(socket, &context.profile),
        Err(error) => {
            _ = handshake::send(socket, &Report::from(error));
            command::REFUSED
        }
    };
    // The cgroup namespace costs next to nothing, and marks the call's processes.
    Ok(process::fork(Namespaces::CLONE_NEWCGROUP, become_command)?.pid)
}
