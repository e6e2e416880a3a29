//! The forecast for the commonest system call, reading a file, in one system call instead of three.
//!
//! Programs read many files in a few directories, so what is known of a directory is kept for a moment.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rustix::fs::{self, AtFlags, CWD, FileType, StatxFlags};
use rustix::io::Errno;

use super::forecast::Forecast;

/// A call's own changes are seen at once. This bounds how long one by the host is missed.
const KEPT_FOR: Duration = Duration::from_millis(10);
/// What every owner looks like that the sandbox has no id for.
const UNMAPPED_USER: u32 = 65_534;

pub struct Shortcut {
    /// Whether a directory has no link on its way, may be searched, and is granted for reading.
    directories: HashMap<Vec<u8>, bool>,
    since: Instant,
    user: u32,
}

impl Shortcut {
    pub fn new() -> Self {
        Self { directories: HashMap::new(), since: Instant::now(), user: rustix::process::getuid().as_raw() }
    }

    /// What one user may search and read says nothing of another.
    pub fn change_user(&mut self, user: u32) {
        self.user = user;
        self.forget();
    }

    pub fn forget(&mut self) {
        self.directories.clear();
    }

    /// How reading the regular file at an absolute `path` will end, where that is plain.
    pub fn read(&mut self, path: &[u8], is_plain: impl FnOnce(&[u8]) -> bool) -> Option<Forecast> {
        let directory = path.get(..=path.iter().rposition(|byte| *byte == b'/')?)?;
        if self.since.elapsed() > KEPT_FOR {
            self.since = Instant::now();
            self.forget();
        }
        let known = self.directories.get(directory).copied();
        if !known.unwrap_or_else(|| *self.directories.entry(directory.into()).or_insert(is_plain(directory))) {
            return None;
        }
        let wanted = StatxFlags::TYPE | StatxFlags::MODE | StatxFlags::UID;
        let file = match fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, wanted) {
            Err(Errno::NOENT) => return Some(Err(Errno::NOENT.into())),
            found => found.ok()?,
        };
        let readers = if file.stx_uid == self.user && self.user != UNMAPPED_USER { 0o400 } else { 0o444 };
        let is_regular = FileType::from_raw_mode(file.stx_mode.into()).is_file();
        (is_regular && file.stx_mode & readers == readers).then_some(Ok(()))
    }
}
