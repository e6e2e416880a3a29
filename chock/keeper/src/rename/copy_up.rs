//! Moving a directory into an overlay's upper layer, through the overlay itself.

use std::ffi::{CString, OsStr};
use std::os::fd::OwnedFd;

use rustix::fs::{
    AtFlags, Dir, FileType, Gid, Mode, OFlags, RenameFlags, ResolveFlags, Stat, Timespec, Timestamps, Uid,
};
use rustix::io::{Errno, Result};
use rustix::path::Arg;

/// Each level holds a few descriptors, and no change that lies deeper can be applied.
const MAX_DEPTH: usize = 200;

pub fn open(parent: &OwnedFd, name: impl Arg) -> Result<OwnedFd> {
    // A mount inside could not be moved, and a link could lead out of the overlay.
    let resolve = ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH;
    rustix::fs::openat2(parent, name, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), resolve)
}

pub fn names(directory: &OwnedFd) -> Result<Vec<CString>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(directory)? {
        let name = entry?.file_name().to_owned();
        if ![c".", c".."].contains(&name.as_c_str()) {
            names.push(name);
        }
    }
    Ok(names)
}

fn times(status: &Stat) -> Timestamps {
    let time = |tv_sec, nanoseconds: u64| Timespec { tv_sec, tv_nsec: nanoseconds.cast_signed() };
    Timestamps {
        last_access: time(status.st_atime, status.st_atime_nsec),
        last_modification: time(status.st_mtime, status.st_mtime_nsec),
    }
}

/// Has the overlay copy every file up, which changes nothing that a call sees. All that is likely to fail does so here.
fn copy_files(directory: &OwnedFd, depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(Errno::XDEV);
    }
    for name in names(directory)? {
        let status = rustix::fs::statat(directory, &name, AtFlags::SYMLINK_NOFOLLOW)?;
        if FileType::from_raw_mode(status.st_mode).is_dir() {
            copy_files(&open(directory, &name)?, depth + 1)?;
        }
        // A mount over a file is read-only or the host's own, and stops the move.
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        rustix::fs::openat2(directory, &name, flags, Mode::empty(), ResolveFlags::NO_XDEV)?;
        rustix::fs::utimensat(directory, &name, &times(&status), AtFlags::SYMLINK_NOFOLLOW)?;
    }
    Ok(())
}

/// Renames an entry, or else makes the directory anew and moves what is in it. A directory that is there is added to.
fn move_entry(from: &OwnedFd, name: &OsStr, to: &OwnedFd, new_name: &OsStr) -> Result<()> {
    match rustix::fs::renameat_with(from, name, to, new_name, RenameFlags::NOREPLACE) {
        Err(Errno::XDEV) => rustix::fs::mkdirat(to, new_name, Mode::RWXU)?,
        Err(Errno::EXIST) => {}
        renamed => return renamed,
    }
    let (old, new) = (open(from, name)?, open(to, new_name)?);
    let status = rustix::fs::fstat(&old)?;
    for name in names(&old)? {
        let name = std::os::unix::ffi::OsStrExt::from_bytes(name.as_bytes());
        move_entry(&old, name, &new, name)?;
    }
    rustix::fs::fchown(&new, Some(Uid::from_raw(status.st_uid)), Some(Gid::from_raw(status.st_gid)))?;
    rustix::fs::fchmod(&new, Mode::from_raw_mode(status.st_mode))?;
    rustix::fs::futimens(&new, &times(&status))?;
    rustix::fs::unlinkat(from, name, AtFlags::REMOVEDIR)
}

/// Afterwards the directory is wholly in the upper layer, under the same name. After a failure it is as it was.
pub fn directory(parent: &OwnedFd, name: &OsStr) -> Result<()> {
    copy_files(&open(parent, name)?, 0)?;
    let aside = format!(".chock-rename-{}", rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).tv_nsec);
    let moved = move_entry(parent, name, parent, aside.as_ref());
    // After a failure this merges the two halves again.
    let moved_back = move_entry(parent, aside.as_ref(), parent, name);
    moved.and(moved_back)
}
