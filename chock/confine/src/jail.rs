//! The jail of the monitor and of the broker's worker: a root that holds only the monitor's shares, no network, no
//! capability, Landlock, and a short list of system calls.

use std::os::fd::OwnedFd;
use std::path::Path;

use chock_policy::plan::{Node, Scratch};
use rustix::fs::{Mode, OFlags};

use crate::identity::Identity;
use crate::process::Namespaces;
use crate::root::{Extender, Layout, Seal};
use crate::seccomp::Table;
use crate::{During, Layer, Result, landlock, outer, privileges, rlimits};

/// Room for the masks, which are all that the monitor's scratch area holds.
const SCRATCH: Scratch = Scratch::HostMemory { bytes: 1 << 20 };

/// How a jail gets more shares. The jailed process has no power to mount, so a child that never meets the guest keeps that.
pub struct LaterGrants<'a> {
    pub directory: &'a Path,
    /// The body of that child, which ends with the jailed process.
    pub attach: Box<dyn FnOnce(Extender) -> i32>,
}

/// For a child of [`outer::fork`], while it has one thread. Returns the new root, which is opened only now: a directory
/// descriptor from before the pivot would still reach the host's tree.
pub fn enter(identity: Identity, shares: &[Node], later: Option<LaterGrants<'_>>) -> Result<OwnedFd> {
    let version = landlock::Version::of_this_kernel()?;
    rlimits::raise_open_files()?;
    let layout = Layout { is_extensible: later.is_some(), ..Layout::fixed(shares, &SCRATCH, identity, Seal::Nothing) };
    let entered = outer::begin(identity)?.enter(layout)?;
    let later_grants = later.as_ref().map(|later| later.directory);
    if let Some(LaterGrants { attach, .. }) = later {
        Extender::take_over_mounts()?;
        let extender = Extender::new(&[], entered.writable)?;
        crate::process::fork(Namespaces::empty(), move || attach(extender))?;
    }
    nix::sched::unshare(Namespaces::CLONE_NEWIPC | Namespaces::CLONE_NEWUTS | Namespaces::CLONE_NEWCGROUP)
        .during(Layer::Namespaces, "create the jail's namespaces")?;
    privileges::drop_all()?;
    landlock::Rules::for_monitor(version, shares, later_grants).enforce()?;
    rustix::fs::open("/", OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        .during(Layer::Mounts, "open the shares")
}

/// As [`enter`], for a process that needs no file at all. It holds secrets, so it may not leave a core dump either.
pub fn enter_empty(identity: Identity) -> Result<()> {
    rlimits::forbid_core_dumps()?;
    let root = enter(identity, &[], None)?;
    drop(root);
    Ok(())
}

/// The last step, before the process handles anything that a sandbox has sent.
pub fn seal(table: &Table) -> Result<()> {
    table.compile()?.install()
}
