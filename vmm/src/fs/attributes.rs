//! A file's attributes: as the host has them, and as the guest is shown them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsFd;

use fuse_backend_rs::abi::fuse_abi::Attr;
use rustix::fs::{Access, AtFlags, Statx, StatxAttributes, StatxFlags, accessat, makedev, statx};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::name::Name;
use super::table::ROOT;

pub(super) const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;
/// The guest sees one filesystem, so each of the host's gets its own range of inode numbers. The low bits stay the
/// host's, which keeps git's index valid, and the top bits stay free for overlayfs.
const DEVICE_SHIFT: u32 = 48;
const MAX_DEVICES: usize = 4095;

/// Stands in an [`Identity`] for whichever file has the node's name.
pub(super) const ANY_INODE: u64 = 0;

/// What a node's file was when the guest last looked it up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Version {
    pub inode: u64,
    /// When it was made, or zero. It is no part of [`Identity`], because a host's overlayfs changes it on copy-up.
    pub birth: (i64, u32),
    /// Its size and time of modification, by which the guest tells that its cached pages are out of date.
    pub stamp: (u64, i64, u32),
    pub mode: u16,
    /// A hash of its links and time of change, which stands for all else.
    pub rest: u32,
}

impl Version {
    /// Whether an overlay may keep what it knows of a name, whose file has gone from this version to `new`. It has a
    /// copy of the mode, and can follow a regular file that was replaced only if that looks like an edit.
    pub fn keeps_its_name(&self, new: Self) -> bool {
        let is_same = (self.inode, self.birth) == (new.inode, new.birth);
        let looks_edited = u32::from(new.mode) & libc::S_IFMT == libc::S_IFREG && self.stamp != new.stamp;
        self.mode == new.mode && (is_same || looks_edited)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Identity {
    pub device: u64,
    pub inode: u64,
    pub kind: u32,
}

impl Identity {
    pub fn is_directory(&self) -> bool {
        self.kind == libc::S_IFDIR
    }

    pub fn is_regular(&self) -> bool {
        self.kind == libc::S_IFREG
    }
}

#[derive(Clone, Copy)]
pub(super) struct Status(Statx);

impl Status {
    /// Of a directory's entry, never of what it links to. Device nodes do not exist, as far as the guest can tell.
    pub fn at(directory: impl AsFd, name: &Name) -> Result<Self> {
        let status = Self::get(directory, name.bytes(), AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT)?;
        if is_device(status.identity().kind) { Err(Errno::NOENT) } else { Ok(status) }
    }

    pub fn of(file: impl AsFd) -> Result<Self> {
        Self::get(file, b"", AtFlags::EMPTY_PATH)
    }

    fn get(base: impl AsFd, name: &[u8], flags: AtFlags) -> Result<Self> {
        statx(base, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME).map(Self)
    }

    pub fn identity(&self) -> Identity {
        let Statx { stx_dev_major, stx_dev_minor, stx_ino, stx_mode, .. } = self.0;
        let kind = u32::from(stx_mode) & libc::S_IFMT;
        Identity { device: makedev(stx_dev_major, stx_dev_minor), inode: stx_ino, kind }
    }

    pub fn version(&self) -> Version {
        let Statx { stx_ino: inode, stx_btime: born, stx_mtime: modified, stx_size: size, .. } = self.0;
        let Statx { stx_mode: mode, stx_nlink: links, stx_ctime: changed, .. } = self.0;
        let mut hasher = DefaultHasher::new();
        (links, changed.tv_sec, changed.tv_nsec).hash(&mut hasher);
        let [a, b, c, d, ..] = hasher.finish().to_le_bytes();
        let (birth, stamp) = ((born.tv_sec, born.tv_nsec), (size, modified.tv_sec, modified.tv_nsec));
        Version { inode, birth, stamp, mode, rest: u32::from_le_bytes([a, b, c, d]) }
    }

    /// Whether a file can change through a name in another directory.
    pub fn has_other_names(&self) -> bool {
        !self.identity().is_directory() && (self.0.stx_nlink > 1 || self.is_mount_root())
    }

    /// Fails unless this is still the file that the guest means.
    pub fn expecting(self, identity: Identity) -> Result<Self> {
        let own = self.identity();
        if [own, Identity { inode: ANY_INODE, ..own }].contains(&identity) { Ok(self) } else { Err(Errno::STALE) }
    }

    pub fn size(&self) -> u64 {
        self.0.stx_size
    }

    pub fn permissions(&self) -> u32 {
        u32::from(self.0.stx_mode) & !libc::S_IFMT
    }

    pub fn is_mount_root(&self) -> bool {
        self.0.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
    }
}

pub(super) fn is_device(kind: u32) -> bool {
    kind == libc::S_IFCHR || kind == libc::S_IFBLK
}

#[derive(Debug)]
pub(super) struct Presenter {
    pub uid: u32,
    pub gid: u32,
    host_uid: u32,
    pub devices: Vec<u64>,
}

impl Presenter {
    pub fn new(uid: u32, gid: u32) -> Self {
        Self { uid, gid, host_uid: rustix::process::geteuid().as_raw(), devices: Vec::new() }
    }

    pub fn root(&self) -> Attr {
        Attr { ino: ROOT, mode: libc::S_IFDIR | 0o555, nlink: 2, uid: self.uid, gid: self.gid, ..Attr::default() }
    }

    pub fn inode_number(&mut self, device: u64, inode: u64) -> u64 {
        let index = self.devices.iter().position(|&known| known == device).unwrap_or_else(|| {
            self.devices.truncate(MAX_DEVICES - 1);
            self.devices.push(device);
            self.devices.len() - 1
        });
        inode ^ (index as u64 + 1) << DEVICE_SHIFT
    }

    pub fn show(&mut self, status: &Status) -> Attr {
        let (host, identity) = (&status.0, status.identity());
        Attr {
            ino: self.inode_number(identity.device, identity.inode),
            size: host.stx_size,
            blocks: host.stx_blocks,
            atime: host.stx_atime.tv_sec.cast_unsigned(),
            mtime: host.stx_mtime.tv_sec.cast_unsigned(),
            ctime: host.stx_ctime.tv_sec.cast_unsigned(),
            atimensec: host.stx_atime.tv_nsec,
            mtimensec: host.stx_mtime.tv_nsec,
            ctimensec: host.stx_ctime.tv_nsec,
            mode: u32::from(host.stx_mode) & !SET_ID,
            nlink: host.stx_nlink,
            uid: self.uid,
            gid: self.gid,
            blksize: host.stx_blksize,
            ..Attr::default()
        }
    }

    /// Like [`Self::show`], less the permissions that the host would refuse. The guest judges an `open` by itself, as
    /// the file's owner, and would otherwise fail only at the first read or write.
    pub fn show_entry(&mut self, status: &Status, directory: impl AsFd, name: &Name, writable: bool) -> Attr {
        let mut shown = self.show(status);
        let refused = |access| accessat(&directory, name.bytes(), access, AtFlags::empty()) == Err(Errno::ACCESS);
        if status.identity().kind != libc::S_IFLNK && status.0.stx_uid != self.host_uid {
            if shown.mode & 0o444 != 0o444 && refused(Access::READ_OK) {
                shown.mode &= !0o444;
            }
            if writable && refused(Access::WRITE_OK) {
                shown.mode &= !0o222;
            }
        }
        shown
    }
}
