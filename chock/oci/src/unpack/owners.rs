//! Giving a file its owner, its mode and its time.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use chock_confine::users;
use chock_policy::plan::Ids;
use rustix::fs::{AtFlags, CWD, FileType, Gid, Timespec, Timestamps, Uid};

use crate::refusal;

/// The file server keeps the table in memory.
const MAX_TABLE_ROWS: usize = 65_536;

#[derive(Clone, Copy, Debug)]
pub(super) struct Attributes {
    pub ids: Ids,
    pub mode: u32,
    pub seconds: i64,
}

impl Attributes {
    /// Of a directory that a layer needs and does not list.
    pub const IMPLIED: Self = Self { ids: Ids::ROOT, mode: 0o755, seconds: 0 };
}

pub(super) enum Owners {
    /// This process can be every user. `owner` is the one that has its `own` ids.
    Real { owner: Ids, own: Ids },
    /// Each row's number.
    Table(HashMap<[u32; 3], i64>),
}

pub(super) fn set_time(path: &Path, time: Timespec) -> io::Result<()> {
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

impl Owners {
    /// For an empty tree.
    pub fn table() -> io::Result<Self> {
        let (mut owners, root) = (Self::Table(HashMap::new()), Path::new("/"));
        set_time(root, Timespec { tv_sec: 0, tv_nsec: 1 })?;
        if rustix::fs::stat(root)?.st_mtime_nsec != 1 {
            return Err(refusal("this filesystem does not keep times to the nanosecond; set CHOCK_HOME to another"));
        }
        owners.set(root, FileType::Directory, Attributes::IMPLIED)?;
        Ok(owners)
    }

    /// Returns the time that the file now has.
    pub fn set(&mut self, path: &Path, kind: FileType, attributes: Attributes) -> io::Result<Timespec> {
        let Attributes { ids, mode, seconds } = attributes;
        let (mode, tv_nsec) = match self {
            Self::Real { owner, own } => {
                let Ids { uid, gid } = users::to_keeper(ids, *owner, *own);
                rustix::fs::chownat(
                    CWD,
                    path,
                    Some(Uid::from_raw(uid)),
                    Some(Gid::from_raw(gid)),
                    AtFlags::SYMLINK_NOFOLLOW,
                )?;
                (mode, 0)
            }
            Self::Table(rows) if rows.len() >= MAX_TABLE_ROWS => {
                return Err(refusal(format_args!("its files have over {MAX_TABLE_ROWS} different owners and modes")));
            }
            Self::Table(rows) => {
                let next = rows.len().try_into().map_err(io::Error::other)?;
                (if kind.is_dir() { 0o755 } else { 0o644 }, *rows.entry([ids.uid, ids.gid, mode]).or_insert(next))
            }
        };
        // A change of owner clears the set-id bits, so the mode comes after it.
        if kind != FileType::Symlink {
            rustix::fs::chmodat(CWD, path, mode.into(), AtFlags::empty())?;
        }
        let time = Timespec { tv_sec: seconds, tv_nsec };
        set_time(path, time).map(|()| time)
    }

    pub fn into_table(self) -> Vec<[u32; 3]> {
        let Self::Table(rows) = self else { return Vec::new() };
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|(_, number)| *number);
        rows.into_iter().map(|(row, _)| row).collect()
    }
}
