//! Turns a path outside the sandbox into a mount that is not attached yet.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use chock_policy::plan::{Class, Ids, Source};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::mount::{MountAttrFlags, OpenTreeFlags, open_tree};

use crate::identity::{Identity, owner_map};
use crate::procfs::Proc;
use crate::{During, Error, Layer, Result, sys};

pub(super) struct Sources {
    identity: Identity,
    owner_maps: HashMap<Ids, OwnedFd>,
}

pub(super) fn open(path: &Path) -> Result<OwnedFd> {
    rustix::fs::openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
        .during(Layer::Mounts, format_args!("open {}", path.display()))
        .map_err(|error| match error.errno() {
            Some(libc::ELOOP) => error.remedy("part of the path has become a link; name the link's target instead"),
            _ => error,
        })
}

fn detached_copy(path: &Path) -> Result<(OwnedFd, Stat)> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    open_tree(open(path)?, "", flags)
        .and_then(|mount| rustix::fs::fstat(&mount).map(|status| (mount, status)))
        .during(Layer::Mounts, format_args!("mount {}", path.display()))
}

impl Sources {
    pub fn new(identity: Identity) -> Self {
        Self { identity, owner_maps: HashMap::new() }
    }

    /// Where `must_own` is false and the filesystem cannot map ids, root's calls get only what everybody may read.
    pub fn bind(&mut self, source: &Source, attributes: MountAttrFlags, must_own: bool) -> Result<OwnedFd> {
        let path = source.path.display();
        let (mount, status) = detached_copy(&source.path)?;
        if !matches!(FileType::from_raw_mode(status.st_mode), FileType::Directory | FileType::RegularFile) {
            return Err(Error::new(Layer::Mounts, format!("mount {path}"), "it is not a file or a directory"));
        }
        sys::set_mount_attributes(mount.as_fd(), attributes, None, true)
            .during(Layer::Mounts, format_args!("restrict the mount of {path}"))?;
        let owner = Ids { uid: status.st_uid, gid: status.st_gid };
        if !self.identity.privileged || source.class == Class::System || owner == self.identity.outside {
            return Ok(mount);
        }
        let map = match self.owner_maps.entry(owner) {
            std::collections::hash_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::hash_map::Entry::Vacant(new) => {
                new.insert(owner_map(&Proc::private()?, owner, self.identity.outside)?)
            }
        };
        let map_owner =
            |recursive| sys::set_mount_attributes(mount.as_fd(), MountAttrFlags::empty(), Some(map.as_fd()), recursive);
        let unsupported = |error: &std::io::Error| matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EPERM));
        match map_owner(true).or_else(|error| if unsupported(&error) { map_owner(false) } else { Err(error) }) {
            Err(error) if unsupported(&error) && !must_own => Ok(mount),
            mapped => {
                mapped.map(|()| mount).during(Layer::Mounts, format_args!("map the owner of {path}")).map_err(|error| {
                    error.remedy(
                        "its filesystem has no id-mapped mounts, which root needs; run chock as an ordinary user, \
                     or for the project pass `--workspace copy`",
                    )
                })
            }
        }
    }

    /// `make_node` gives a mount of a new node, for the same device, that the calls own.
    pub fn device(
        &self,
        path: &Path,
        number: Option<(u32, u32)>,
        make_node: impl FnOnce(&Stat) -> std::io::Result<OwnedFd>,
    ) -> Result<OwnedFd> {
        let (mut mount, status) = detached_copy(path)?;
        let kind = FileType::from_raw_mode(status.st_mode);
        let is_expected = match number {
            Some((major, minor)) => {
                kind == FileType::CharacterDevice && status.st_rdev == rustix::fs::makedev(major, minor)
            }
            None => matches!(kind, FileType::CharacterDevice | FileType::BlockDevice),
        };
        if !is_expected {
            let mounting = format!("mount {}", path.display());
            return Err(Error::new(Layer::Mounts, mounting, "it is not the device that its name promises"));
        }
        // Root's calls have an id that owns nothing, and the node's own mode must stay as it is.
        if self.identity.privileged && number.is_none() {
            mount =
                make_node(&status).during(Layer::Mounts, format_args!("make a node for {}", path.display())).map_err(
                    |error| error.remedy("root needs CAP_MKNOD for this; or run chock as a user who may open it"),
                )?;
        }
        // A read-only mount leaves a device writable, and keeps its mode and times as they are.
        let attributes =
            MountAttrFlags::MOUNT_ATTR_RDONLY | MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NOEXEC;
        sys::set_mount_attributes(mount.as_fd(), attributes, None, false)
            .during(Layer::Mounts, format_args!("restrict the mount of {}", path.display()))?;
        Ok(mount)
    }
}
