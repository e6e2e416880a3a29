//! How much of the disk a layer takes, while calls may be changing it.

use std::collections::HashMap;
use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::open_files::bytes_in_use;

/// What an entry counts as at least, so that the cap bounds inodes too.
const LEAST_ENTRY_BYTES: u64 = 1024;
/// A scan remembers the files that are at least this large.
const LARGE_FILE_BYTES: u64 = 1 << 20;
const MAX_DEPTH: u32 = 256;

#[derive(Debug, Default)]
pub(super) struct Scan {
    pub total: u64,
    /// By inode.
    pub large_files: HashMap<u64, u64>,
    /// A directory was closed, or too deep.
    pub is_partial: bool,
}

#[derive(Clone, Copy)]
struct Place {
    depth: u32,
    /// Whether the directory lies above all that calls can write to.
    is_chocks: bool,
}

fn open(parent: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::empty())
}

impl Scan {
    /// Calls `meanwhile` after each entry, since a large tree takes long.
    pub(super) fn of(layers: &[PathBuf], meanwhile: &mut dyn FnMut()) -> Self {
        let mut scan = Self::default();
        let top = Place { depth: 0, is_chocks: true };
        for layer in layers {
            if open(rustix::fs::CWD, layer).and_then(|layer| scan.add_directory(&layer, top, meanwhile)).is_err() {
                scan.is_partial = true;
            }
        }
        scan
    }

    fn add_directory(
        &mut self,
        directory: &OwnedFd,
        place: Place,
        meanwhile: &mut dyn FnMut(),
    ) -> rustix::io::Result<()> {
        for entry in Dir::read_from(directory)?.flatten() {
            let name = entry.file_name();
            // An overlay's own work directory is closed, and holds only what is being copied up.
            if name == c"." || name == c".." || place.is_chocks && name == c"work" {
                continue;
            }
            match self.add_entry(directory, name, place, meanwhile) {
                Ok(()) | Err(Errno::NOENT) => {}
                Err(_) => self.is_partial = true,
            }
            meanwhile();
        }
        Ok(())
    }

    fn add_entry(
        &mut self,
        directory: &OwnedFd,
        name: &CStr,
        place: Place,
        meanwhile: &mut dyn FnMut(),
    ) -> rustix::io::Result<()> {
        let status = rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let (bytes, is_directory) = (bytes_in_use(&status), FileType::from_raw_mode(status.st_mode).is_dir());
        #[cfg_attr(target_arch = "x86_64", expect(clippy::useless_conversion, reason = "it has 32 bits on Arm"))]
        let names = if is_directory { 1 } else { u64::from(status.st_nlink).max(1) };
        self.total = self.total.saturating_add((bytes / names).max(LEAST_ENTRY_BYTES));
        if !is_directory {
            if bytes >= LARGE_FILE_BYTES {
                self.large_files.insert(status.st_ino, bytes);
            }
            return Ok(());
        }
        if place.depth >= MAX_DEPTH {
            return Err(Errno::LOOP);
        }
        let is_chocks = place.is_chocks && ![c"upper", c"copy", c"home"].contains(&name);
        self.add_directory(&open(directory, name)?, Place { depth: place.depth + 1, is_chocks }, meanwhile)
    }
}

pub fn free_bytes(layer: &Path) -> u64 {
    rustix::fs::statvfs(layer).map_or(0, |room| room.f_bavail.saturating_mul(room.f_frsize))
}

/// The bytes in use in a layer that no call has touched yet.
pub fn measure(layer: &Path) -> u64 {
    Scan::of(&[layer.into()], &mut || ()).total
}
