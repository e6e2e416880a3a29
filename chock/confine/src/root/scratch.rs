//! The one capped filesystem behind /tmp, the home directory and the changes to caches, and the masks.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use chock_policy::plan::Scratch;
use rustix::fs::{AtFlags, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, UnmountFlags, open_tree};

use super::sources;
use super::tree::{Tree, is_directory};
use crate::identity::Identity;
use crate::mounting::{NO_PRIVILEGE, READ_ONLY, attach, new_filesystem};
use crate::sys;

/// Where the area is mounted while the root is built: only a mounted tree can be bound elsewhere.
const STAGE: &str = "/.chock-scratch";
/// Each inode holds about 1 KiB of kernel memory that the size does not count.
const BYTES_PER_INODE: u64 = 4096;

const CLONE: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE.union(OpenTreeFlags::OPEN_TREE_CLOEXEC);

pub(super) struct ScratchArea {
    area: OwnedFd,
    identity: Identity,
    made: usize,
}

/// Hands something that root made to the calls.
pub(super) fn give_to_calls(parent: impl AsFd, name: &str, identity: Identity) -> rustix::io::Result<()> {
    if !identity.privileged {
        return Ok(());
    }
    let (uid, gid) = (Uid::from_raw(identity.outside.uid), Gid::from_raw(identity.outside.gid));
    rustix::fs::chownat(parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
}

pub(super) fn open_directory(parent: impl AsFd, name: &str) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat(
        parent,
        name,
        OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

impl ScratchArea {
    pub fn new(tree: &Tree, scratch: &Scratch, identity: Identity) -> io::Result<Self> {
        let area = match scratch {
            Scratch::HostMemory { bytes } => {
                let (size, inodes) = (bytes.to_string(), (bytes / BYTES_PER_INODE).to_string());
                new_filesystem("tmpfs", &[("mode", "0755"), ("size", &size), ("nr_inodes", &inodes)], NO_PRIVILEGE)?
            }
            Scratch::GuestDisk(path) => {
                let area = open_tree(
                    sources::open(path).map_err(io::Error::other)?,
                    "",
                    CLONE | OpenTreeFlags::AT_EMPTY_PATH,
                )?;
                sys::set_mount_attributes(area.as_fd(), NO_PRIVILEGE, None, false)?;
                area
            }
        };
        tree.mount(&area, STAGE.as_ref())?;
        rustix::fs::mkdirat(&area, "empty", 0o755.into())?;
        rustix::fs::mkdirat(&area, "closed-directory", Mode::empty())?;
        rustix::fs::mknodat(&area, "closed-file", rustix::fs::FileType::RegularFile, Mode::empty(), 0)?;
        Ok(Self { area, identity, made: 0 })
    }

    fn make(&mut self, mode: u32) -> io::Result<String> {
        self.made += 1;
        let name = self.made.to_string();
        rustix::fs::mkdirat(&self.area, &name, mode.into())?;
        give_to_calls(&self.area, &name, self.identity)?;
        Ok(name)
    }

    /// A new empty directory, as a mount of its own.
    pub fn directory(&mut self, mode: u32) -> io::Result<OwnedFd> {
        let name = self.make(mode)?;
        Ok(open_tree(&self.area, name, CLONE)?)
    }

    /// A node of the calls' own for the same device as `original`, as a mount. Needs root.
    pub fn device(&mut self, original: &Stat) -> io::Result<OwnedFd> {
        self.made += 1;
        let (name, kind) = (self.made.to_string(), rustix::fs::FileType::from_raw_mode(original.st_mode));
        rustix::fs::mknodat(&self.area, &name, kind, 0o600.into(), original.st_rdev)?;
        give_to_calls(&self.area, &name, self.identity)?;
        let mount = open_tree(&self.area, name, CLONE)?;
        sys::allow_devices(mount.as_fd()).map(|()| mount)
    }

    /// A new directory for an overlay's upper layer.
    pub fn layer(&mut self) -> io::Result<OwnedFd> {
        let name = self.make(0o700)?;
        Ok(open_directory(&self.area, &name)?)
    }

    pub fn empty(&self) -> io::Result<OwnedFd> {
        Ok(open_directory(&self.area, "empty")?)
    }

    /// Covers `target`. What is not there has nothing to hide.
    pub fn mask(&self, tree: &Tree, target: &Path) -> io::Result<()> {
        let point = match tree.find(target) {
            Err(Errno::NOENT) => return Ok(()),
            found => found?,
        };
        let mask =
            open_tree(&self.area, if is_directory(&point)? { "closed-directory" } else { "closed-file" }, CLONE)?;
        sys::set_mount_attributes(mask.as_fd(), READ_ONLY, None, false)?;
        attach(mask, point)
    }

    /// Takes the area itself out of the root. The parts that were handed out stay.
    pub fn put_away(self, tree: &Tree) -> io::Result<()> {
        rustix::process::fchdir(&self.area)?;
        rustix::mount::unmount(".", UnmountFlags::DETACH)?;
        Ok(rustix::fs::unlinkat(tree.first_root(), STAGE.trim_start_matches('/'), AtFlags::REMOVEDIR)?)
    }
}

impl AsFd for ScratchArea {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.area.as_fd()
    }
}
