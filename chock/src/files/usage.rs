//! How much of the disk a layer takes, while calls may be changing it.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

/// What an entry counts as at least, so that the cap bounds inodes too.
const LEAST_ENTRY_BYTES: u64 = 1024;
const MAX_DEPTH: u32 = 256;
const LOW_DISK_BYTES: u64 = 1 << 30;

fn open(parent: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat(
        parent,
        name,
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

/// Adds up the bytes in use beneath a directory that a call is changing. Returns whether it could see all of them.
fn add_usage(directory: &OwnedFd, depth: u32, total: &mut u64) -> bool {
    let Ok(entries) = Dir::read_from(directory) else { return false };
    let mut saw_all = true;
    for entry in entries.flatten().filter(|entry| ![c".", c".."].contains(&entry.file_name())) {
        let mut look = || {
            let status = rustix::fs::statat(directory, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW)?;
            let is_directory = FileType::from_raw_mode(status.st_mode).is_dir();
            let names = if is_directory { 1 } else { status.st_nlink.max(1) };
            *total = total.saturating_add((status.st_blocks.unsigned_abs() * 512 / names).max(LEAST_ENTRY_BYTES));
            Ok(!is_directory || depth < MAX_DEPTH && add_usage(&open(directory, entry.file_name())?, depth + 1, total))
        };
        // An overlay's own work directory is closed, and holds only what is being copied up.
        saw_all &=
            depth == 0 && entry.file_name() == c"work" || look().unwrap_or_else(|errno: Errno| errno == Errno::NOENT);
    }
    saw_all
}

pub fn free_bytes(layer: &Path) -> u64 {
    rustix::fs::statvfs(layer).map_or(0, |room| room.f_bavail.saturating_mul(room.f_frsize))
}

/// The bytes in use in a layer that no call has touched yet.
pub fn measure(layer: &Path) -> u64 {
    estimate(layer, 0)
}

/// A call can hide bytes in a closed directory, or in a file that it has deleted and holds open. Where it may have, and
/// whenever the disk runs low, all that the disk has lost since `free_before` is put down to it.
pub fn estimate(layer: &Path, free_before: u64) -> u64 {
    let mut total = 0;
    let saw_all = open(rustix::fs::CWD, layer).is_ok_and(|layer| add_usage(&layer, 0, &mut total));
    let free = free_bytes(layer);
    if saw_all && free >= LOW_DISK_BYTES { total } else { total.max(free_before.saturating_sub(free)) }
}
