//! The tmpfs at the top of a private root, and the mount points in it.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, UnmountFlags};
use rustix::process::geteuid;

use crate::mounting::{NO_PRIVILEGE, attach, new_filesystem};
use crate::sys;

/// Where the root is mounted while it is built. Every Linux has this directory, and no grant can lie in or above it.
pub(super) const STAGE: &str = "/proc/driver";

/// A process that renames files without pause could otherwise keep a sandbox from ever starting or failing.
const MAX_LOOKUP_TRIES: u32 = 1000;

pub(super) struct Tree {
    root: OwnedFd,
    /// The tmpfs, if an image covers it.
    covered: Option<OwnedFd>,
    /// The id that this process makes files with.
    user: u32,
    /// The mounts on which a mount point may be made, by their ids.
    own: Vec<u64>,
    /// For those of them that are read-only by now: the target, and a writable copy.
    writable: HashMap<u64, (PathBuf, OwnedFd)>,
}

pub(super) fn is_directory(object: impl AsFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(object)?.st_mode).is_dir())
}

fn mount_id(object: impl AsFd) -> io::Result<u64> {
    Ok(rustix::fs::statx(object, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id)
}

fn find_in(root: &OwnedFd, target: &Path) -> rustix::io::Result<OwnedFd> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    for _ in 0..MAX_LOOKUP_TRIES {
        match rustix::fs::openat2(root, target, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve) {
            // The kernel asks for another try when any rename or mount races with the lookup.
            Err(Errno::AGAIN) => {}
            opened => return opened,
        }
    }
    Err(Errno::AGAIN)
}

impl Tree {
    pub fn new() -> io::Result<Self> {
        let root = new_filesystem("tmpfs", &[("mode", "0755")], NO_PRIVILEGE)?;
        attach(&root, rustix::fs::open(STAGE, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)?;
        Ok(Self {
            own: vec![mount_id(&root)?],
            root,
            covered: None,
            user: geteuid().as_raw(),
            writable: HashMap::new(),
        })
    }

    /// The root that this process has entered, with the writable copies that were kept.
    pub fn entered(copies: Vec<(PathBuf, OwnedFd)>) -> io::Result<Self> {
        let root = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let mut writable = HashMap::new();
        for (target, copy) in copies {
            writable.insert(mount_id(find_in(&root, &target)?)?, (target, copy));
        }
        Ok(Self { own: writable.keys().copied().collect(), root, covered: None, user: geteuid().as_raw(), writable })
    }

    pub fn is_own(&self, object: impl AsFd) -> io::Result<bool> {
        Ok(self.own.contains(&mount_id(object)?))
    }

    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    /// The tmpfs, whatever covers it.
    pub fn first_root(&self) -> BorrowedFd<'_> {
        self.covered.as_ref().unwrap_or(&self.root).as_fd()
    }

    /// Makes an image the root. It stays writable.
    pub fn cover_with(&mut self, image: OwnedFd) -> io::Result<()> {
        attach(&image, &self.root)?;
        self.adopt(&image)?;
        self.covered = Some(std::mem::replace(&mut self.root, image));
        Ok(())
    }

    pub fn is_image(&self) -> bool {
        self.covered.is_some()
    }

    pub fn adopt(&mut self, filesystem: impl AsFd) -> io::Result<()> {
        self.own.push(mount_id(filesystem)?);
        Ok(())
    }

    pub fn find(&self, target: &Path) -> rustix::io::Result<OwnedFd> {
        find_in(&self.root, target)
    }

    /// Makes `target` in its parent, which is made too if it is missing.
    fn create<T>(&self, target: &Path, make: impl FnOnce(&OwnedFd, &Path) -> rustix::io::Result<T>) -> io::Result<T> {
        let (Some(parent), Some(name)) = (target.parent(), target.file_name()) else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        let mut directory = self.directory(parent)?;
        let mount = mount_id(&directory)?;
        if !self.own.contains(&mount) {
            return Err(io::Error::other("it is missing from the grant above it"));
        }
        if let Some((top, writable)) = self.writable.get(&mount) {
            directory = find_in(writable, &Path::new("/").join(parent.strip_prefix(top).unwrap_or(parent)))?;
        }
        let (status, parent) = (rustix::fs::fstat(&directory)?, directory);
        let made = make(&parent, name.as_ref())?;
        // Under root, what is made in a call's own directory must be the call's, or it could not write beside a grant.
        if status.st_uid != self.user {
            let (uid, gid) = (rustix::fs::Uid::from_raw(status.st_uid), rustix::fs::Gid::from_raw(status.st_gid));
            rustix::fs::chownat(&parent, name, Some(uid), Some(gid), rustix::fs::AtFlags::SYMLINK_NOFOLLOW)?;
        }
        Ok(made)
    }

    pub fn directory(&self, target: &Path) -> io::Result<OwnedFd> {
        match self.find(target) {
            Err(Errno::NOENT) => {}
            found => return Ok(found?),
        }
        self.new_directory(target)
    }

    fn new_directory(&self, target: &Path) -> io::Result<OwnedFd> {
        match self.create(target, |parent, name| rustix::fs::mkdirat(parent, name, 0o755.into())) {
            // Another sandbox with the same home directory has just made it.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => made?,
        }
        Ok(self.find(target)?)
    }

    fn new_file(&self, target: &Path) -> io::Result<OwnedFd> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        self.create(target, |parent, name| rustix::fs::openat(parent, name, flags, 0o644.into()))
    }

    pub fn file(&self, target: &Path, bytes: &[u8]) -> io::Result<()> {
        std::fs::File::from(self.new_file(target)?).write_all(bytes)
    }

    pub fn link(&self, target: &Path, text: &Path) -> io::Result<()> {
        self.create(target, |parent, name| rustix::fs::symlinkat(text, parent, name))
    }

    pub fn mount(&self, mount: &OwnedFd, target: &Path) -> io::Result<()> {
        let point = match self.find(target) {
            Err(Errno::NOENT) if is_directory(mount)? => self.new_directory(target)?,
            Err(Errno::NOENT) => {
                self.new_file(target)?;
                self.find(target)?
            }
            found => found?,
        };
        attach(mount, point)
    }

    /// Makes this the process's root, read-only, and unmounts the old one.
    pub fn pivot(self) -> io::Result<()> {
        sys::set_mount_attributes(self.first_root(), MountAttrFlags::MOUNT_ATTR_RDONLY, None, false)?;
        rustix::process::fchdir(&self.root)?;
        rustix::process::pivot_root(".", ".")?;
        rustix::mount::unmount(".", UnmountFlags::DETACH)?;
        Ok(rustix::process::chdir("/")?)
    }
}
