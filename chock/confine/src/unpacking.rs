//! The jail in which an image's layers are unpacked. Its root is the tree that it fills, and it can do nothing else.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use chock_policy::plan::Ids;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::CapabilitySet;

use crate::identity::{self, Identity};
use crate::process::{self, Namespaces, USER_NAMESPACE_REMEDY};
use crate::procfs::Proc;
use crate::seccomp::Table;
use crate::{During, Layer, Result, landlock, privileges, rlimits, root, users};

/// An archive's long names and a compressor's window are held in memory, and both are as large as the image says.
const MAX_MEMORY_BYTES: u64 = 1 << 30;
const OVER_FILES: CapabilitySet =
    CapabilitySet::CHOWN.union(CapabilitySet::DAC_OVERRIDE).union(CapabilitySet::FOWNER).union(CapabilitySet::FSETID);

fn own_mounts() -> Result<()> {
    nix::sched::unshare(Namespaces::CLONE_NEWNS).during(Layer::Namespaces, "create a mount namespace")
}

/// Enters an overlay on the layers `beneath`, topmost first, whose changes land in `upper` within `draft`. The process has
/// the ids of a keeper with all users, of which `top_owner` owns the root.
pub fn enter_overlay(identity: Identity, beneath: &[PathBuf], draft: &Path, top_owner: Ids) -> Result<()> {
    let proc = Proc::open()?;
    if !identity.privileged {
        users::enter(identity, &proc)?;
    }
    own_mounts()?;
    let tree = root::overlay_for_unpacking(beneath, draft, identity)?;
    if identity.privileged {
        users::enter(identity, &proc)?;
    }
    let (uid, gid) = (rustix::fs::Uid::from_raw(top_owner.uid), rustix::fs::Gid::from_raw(top_owner.gid));
    rustix::fs::chownat(&tree, ".", Some(uid), Some(gid), rustix::fs::AtFlags::empty())
        .during(Layer::Mounts, "hand over a layer")?;
    drop(proc);
    close_in(tree, OVER_FILES)
}

/// Enters a plain directory, as one ordinary user.
pub fn enter_directory(identity: Identity, directory: &Path) -> Result<()> {
    let tree: OwnedFd = std::fs::File::open(directory).during(Layer::Mounts, "open the new tree")?.into();
    if identity.privileged {
        std::os::unix::fs::fchown(&tree, Some(identity.outside.uid), Some(identity.outside.gid))
            .during(Layer::Mounts, "hand over the new tree")?;
        identity.leave_root()?;
    }
    nix::sched::unshare(Namespaces::CLONE_NEWUSER)
        .during(Layer::Namespaces, "create a user namespace")
        .map_err(|error| error.remedy(USER_NAMESPACE_REMEDY))?;
    identity::map_self(&Proc::open()?, identity.inside, identity.outside)?;
    close_in(tree, CapabilitySet::empty())
}

fn close_in(tree: OwnedFd, kept: CapabilitySet) -> Result<()> {
    process::die_with_parent()?;
    rustix::process::fchdir(&tree).during(Layer::Mounts, "enter the new tree")?;
    rustix::process::chroot(".").during(Layer::Mounts, "enter the new tree")?;
    rustix::process::umask(rustix::fs::Mode::empty());
    rlimits::forbid_core_dumps()?;
    let most = Some(MAX_MEMORY_BYTES);
    // A lower limit that was inherited does as well.
    _ = setrlimit(Resource::Data, Rlimit { current: most, maximum: most });
    privileges::forbid_gaining()?;
    privileges::keep_only(kept)?;
    landlock::Rules::for_unpacking(landlock::Version::of_this_kernel()?).enforce()?;
    drop(tree);
    Table::for_unpacking().compile()?.install()
}
