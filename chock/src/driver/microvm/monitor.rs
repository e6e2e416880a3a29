//! The monitor's process. It is forked, never exec'd, and is jailed before the guest's first instruction.

use std::fs::File;
use std::io::{Read, Write};
use std::ops::ControlFlow;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use chock_confine::identity::Identity;
use chock_confine::seccomp::Table;
use chock_confine::{jail, outer};
use chock_guest::init::{ARGUMENT, BEFORE_MAIN, EARLY_TRACER};
use chock_vmm::{Config, Machine, Saved, Saver, Share, Start};
use chock_wire::{Failure, packet};
use serde::{Deserialize, Serialize};

use super::shares::Shares;
use super::{later_grants, name_filter};
use crate::spawner::Role;

/// It takes what [`launch`] lists.
pub const MONITOR: Role = Role { name: "monitor", run: launch };

/// The first module to refuse ends the chain, and the eBPF program is the line behind Landlock.
const LSM_ORDER: &str = "lsm=landlock,bpf";

// The guest and the monitor share no crate.
const _: () = {
    use {chock_vmm::news as told, chock_wire::news as heard};
    assert!(told::REPLY_BYTES == heard::REPLY_BYTES && told::MORE == heard::MORE && told::NAMES == heard::NAMES);
};

/// All that a guest knows before it is sent its plan.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shape {
    pub memory_bytes: u64,
    pub vcpus: u8,
    pub has_tracer: bool,
    /// The executable's `main` does not hand over to Chock, so init must take over before it.
    pub starts_before_main: bool,
}

/// The machine to build.
#[derive(Debug, Serialize, Deserialize)]
pub struct Blueprint {
    pub shape: Shape,
    pub shares: Shares,
    /// The machine to go on from, and whether it is this sandbox's own. Without one, the guest boots.
    pub resume: Option<(Saved, bool)>,
    pub can_save: bool,
}

/// One byte on the report socket, with a stream for the answer.
#[derive(Clone, Copy, Debug)]
pub enum Request {
    /// The file of pages comes too.
    Save = 1,
    Abandon = 2,
}

fn failure(error: impl std::fmt::Display) -> Failure {
    Failure { layer: "monitor".into(), message: error.to_string() }
}

fn jail_failure(error: chock_confine::Error) -> Failure {
    Failure { layer: error.layer.to_string(), message: format!("in the monitor's jail: {error}") }
}

pub fn filter(can_save: bool) -> Table {
    let (calls, requests) = chock_vmm::needs(can_save);
    Table::for_monitor(&calls, &requests)
}

/// Forks the monitor and waits for it. The descriptors are the blueprint, the report socket, the link, KVM, the disk, the
/// console, the socket of the file server's filter and that of later grants, and then the kernel and the initramfs, or else the file of pages.
fn launch(mut descriptors: Vec<OwnedFd>) {
    let files = descriptors.split_off(descriptors.len().min(8));
    let Ok([blueprint, report, rest @ ..]) = <[OwnedFd; 8]>::try_from(descriptors) else { return };
    let tell = |outcome: Result<String, Failure>| {
        if let Ok(bytes) = postcard::to_stdvec(&outcome) {
            _ = rustix::io::write(&report, &bytes);
        }
    };
    let forked = Identity::of_this_process().and_then(|identity| {
        outer::fork(identity, || {
            tell(run(identity, blueprint, &report, rest, files));
            0
        })
    });
    match forked.and_then(|monitor| monitor.watch_over()) {
        Ok(chock_confine::process::Status::Signalled(signal)) => {
            tell(Ok(format!("its monitor was killed by signal {signal}")))
        }
        Ok(_) => {}
        Err(error) => tell(Err(jail_failure(error))),
    }
}

/// Returns how the guest stopped.
fn run(
    identity: Identity,
    blueprint: OwnedFd,
    report: &OwnedFd,
    descriptors: [OwnedFd; 6],
    files: Vec<OwnedFd>,
) -> Result<String, Failure> {
    let [link, kvm, disk, console, questions, grants] = descriptors;
    rustix::stdio::dup2_stderr(&console).map_err(failure)?;
    let mut bytes = Vec::new();
    File::from(blueprint).read_to_end(&mut bytes).map_err(failure)?;
    let Blueprint { shape, shares, resume, can_save } = postcard::from_bytes(&bytes).map_err(failure)?;
    drop(bytes);
    let Shape { memory_bytes, vcpus, has_tracer, starts_before_main } = shape;
    let mut files = files.into_iter().map(File::from);
    let start = match (files.next(), files.next(), resume) {
        (Some(pages), None, Some((saved, continues))) => Start::Resume { pages, saved, continues },
        (Some(kernel), Some(initramfs), None) => {
            let tracer = if has_tracer { format!("{EARLY_TRACER}=1") } else { String::new() };
            let early = if starts_before_main { format!("{BEFORE_MAIN}=1") } else { String::new() };
            Start::Boot { kernel, initramfs, init_args: format!("{LSM_ORDER} {tracer} {early} -- {ARGUMENT}") }
        }
        _ => return Err(failure("the blueprint came without its files")),
    };

    let reserve = shares.reserve.map(|number| PathBuf::from(format!("/{number}")));
    let later = reserve.as_deref().map(|directory| {
        let share = directory.to_owned();
        jail::LaterGrants {
            directory,
            attach: Box::new(move |extender| later_grants::attach(&grants, &share, &extender)),
        }
    });
    let root = jail::enter(identity, &shares.nodes, later).map_err(jail_failure)?;
    let cache = |live| if live { Share::SHORT_CACHE } else { Share::LONG_CACHE };
    let list = shares
        .list
        .iter()
        .map(|share| Share { writable: share.writable, cache: cache(share.live), by_name: share.is_lower })
        .collect();
    let withheld = chock_confine::root::hold_files(&shares.withheld).map_err(jail_failure)?;
    let machine = Machine::new(Config {
        kvm,
        start,
        memory_bytes,
        vcpus,
        disk: Some(disk.into()),
        console: console.into(),
        link,
        shares: chock_vmm::Shares {
            root,
            root_path: "/".into(),
            list,
            withheld,
            filter: Some(Box::new(name_filter::Client::new(questions, &shares))),
            uid: identity.inside.uid,
            gid: identity.inside.gid,
            image: shares.image,
            copied: shares.copied,
        },
    })
    .map_err(|error| match error {
        chock_vmm::Error::Unusable { .. } => Failure { layer: "kvm".into(), ..failure(error) },
        _ => failure(error),
    })?;
    jail::seal(&filter(can_save)).map_err(jail_failure)?;
    let stop = machine.run_serving(can_save.then_some(report.as_fd()), |saver| serve(report, saver));
    stop.map(|stop| stop.to_string()).map_err(failure)
}

fn serve(report: &OwnedFd, saver: &mut Saver) -> ControlFlow<()> {
    let mut request = [0];
    let Ok((&[request], descriptors)) = packet::receive(report, &mut request) else { return ControlFlow::Break(()) };
    let mut files = descriptors.into_iter().map(File::from);
    let Some(mut stream) = files.next() else { return ControlFlow::Break(()) };
    let answer = match files.next() {
        Some(pages) if request == Request::Save as u8 => {
            postcard::to_stdvec(&saver.save(&pages).map_err(|error| error.to_string()))
        }
        _ => postcard::to_stdvec(&saver.abandon()),
    };
    if let Ok(answer) = answer {
        _ = stream.write_all(&answer);
    }
    ControlFlow::Continue(())
}
