//! Adding grants to a private root whose process has long left the host's tree.
//!
//! Another process builds the new nodes in a root of its own, by the same code as at the start, and hands over a copy of
//! each mount. So the keeper never gets a way to open a path of the host's.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use chock_policy::plan::Node;
use rustix::mount::{self, MountPropagationFlags, OpenTreeFlags, open_tree};

use super::tree::Tree;
use crate::mounting::{READ_ONLY, attach};
use crate::process::Namespaces;
use crate::{During, Layer, Result, sys};

pub(super) fn copy_of(directory: &OwnedFd) -> rustix::io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH;
    open_tree(directory, "", flags)
}

/// A copy of the mount at `target` with all beneath it, attached nowhere.
pub fn copy_mount(target: &Path) -> Result<OwnedFd> {
    copy_of(&super::sources::open(target)?)
        .during(Layer::Mounts, format_args!("copy the mount at {}", target.display()))
}

pub fn copy_read_only(target: &Path) -> Result<OwnedFd> {
    let copy = copy_mount(target)?;
    sys::set_mount_attributes(copy.as_fd(), READ_ONLY, None, true).during(Layer::Mounts, "make a grant read-only")?;
    Ok(copy)
}

/// Attaches a copy at `target`, which must exist.
pub fn attach_copy(copy: BorrowedFd<'_>, target: &Path) -> Result<()> {
    attach(copy, super::sources::open(target)?)
        .during(Layer::Mounts, format_args!("put {} in the sandbox", target.display()))
}

pub struct Extender(Tree);

impl Extender {
    /// The mounts that root made are out of a process's power, and a copy in its own user namespace is not.
    pub fn take_over_mounts() -> Result<()> {
        nix::sched::unshare(Namespaces::CLONE_NEWNS).during(Layer::Namespaces, "copy the private root's mounts")
    }

    /// For a process that has entered the root made of `nodes`, with its last change of mount namespace behind it.
    pub fn new(nodes: &[Node], writable: Vec<(PathBuf, OwnedFd)>) -> Result<Self> {
        const PREPARING: &str = "prepare the private root for later grants";
        let mut tree = Tree::entered(writable).during(Layer::Mounts, PREPARING)?;
        let is_own = |node: &&Node| node.content.is_own_and_writable();
        for node in nodes.iter().filter(is_own) {
            let mount = tree.find(&node.target).during(Layer::Mounts, PREPARING)?;
            tree.adopt(mount).during(Layer::Mounts, PREPARING)?;
        }
        Ok(Self(tree))
    }

    pub fn link(&self, target: &Path, text: &Path) -> Result<()> {
        self.0.link(target, text).during(Layer::Mounts, format_args!("put {} in the sandbox", target.display()))
    }

    pub fn mount(&self, copy: &OwnedFd, target: &Path) -> Result<()> {
        self.0.mount(copy, target).during(Layer::Mounts, format_args!("put {} in the sandbox", target.display()))
    }

    /// Lets later amendments beneath a new mount reach the calls' copies of it, as for the grants of the start.
    pub fn share(mount: &OwnedFd) -> Result<()> {
        let shared = MountPropagationFlags::SHARED | MountPropagationFlags::REC;
        mount::mount_change(format!("/proc/self/fd/{}", mount.as_raw_fd()), shared)
            .during(Layer::Mounts, "share a grant's mount")
    }
}
