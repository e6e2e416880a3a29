//! What the project held when the sandbox started.
//!
//! A file's change time proves that it is still what the sandbox saw. Nothing but a listing can prove that a name was
//! not there, or that a directory is still the same one. The listing is taken while the sandbox starts and runs, so a
//! large project delays nothing; a directory that changes before its turn is left out, and proves nothing.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use chock_common::Context as _;
use serde::{Deserialize, Serialize};

use crate::format::Format;
use crate::git::ignored::IgnoreRules;
use crate::tree::{self, Status};
use crate::{Moment, RelativePath, Result};

const FORMAT: Format = Format { what: "listing of the project", file_name: "base", magic: *b"chockbas", version: 1 };
/// The bulk of a git directory, from which no file is ever applied.
const GIT_BULK: [&[u8]; 4] = [b"objects", b"refs", b"logs", b"lfs"];

#[derive(Debug, Serialize, Deserialize)]
pub struct BaseListing {
    pub(crate) since: Moment,
    directories: BTreeMap<RelativePath, Listed>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Listed {
    inode: u64,
    /// `None` if the directory had changed before it was read. An entry has a stamp if it was read before the sandbox
    /// could read it.
    entries: Option<BTreeMap<Vec<u8>, Option<Stamp>>>,
}

/// An inode number and a change time. No program can set the latter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Stamp(u64, Moment);

impl Stamp {
    pub(crate) fn of(status: &Status) -> Self {
        Self(status.0.stx_ino, status.changed())
    }
}

/// What the sandbox tells the thread that works beside it.
#[derive(Debug, Default)]
pub struct Progress {
    /// A call may have read the project.
    pub is_in_use: AtomicBool,
    /// The result is no longer wanted.
    pub is_cancelled: AtomicBool,
}

/// Whether the times of the files in `directory` come from another machine's clock, which may run behind this one.
pub fn has_foreign_clock(directory: impl AsFd) -> bool {
    // The numbers by which statfs(2) tells NFS, SMB, CIFS, SMB2, Ceph, 9p, FUSE, two kinds of AFS, Lustre, GPFS, OCFS2,
    // GFS2 and VirtualBox's shared folders.
    const REMOTE: [u32; 14] = [
        0x6969,
        0x517b,
        0xff53_4d42,
        0xfe53_4d42,
        0x00c3_6400,
        0x0102_1997,
        0x6573_5546,
        0x5346_414f,
        0x6b41_4653,
        0x0bd0_0bd0,
        0x4750_4653,
        0x7461_636f,
        0x0116_1970,
        0x786f_4256,
    ];
    match rustix::fs::fstatfs(directory) {
        Ok(filesystem) => REMOTE.iter().any(|&magic| i64::from(magic) == filesystem.f_type),
        Err(_) => true,
    }
}

struct Walk<'a> {
    listing: BaseListing,
    rules: IgnoreRules<'a>,
    progress: &'a Progress,
}

impl BaseListing {
    /// Lists `project`, without the directories that git ignores. The sandbox started at `since`.
    pub fn take(project: &Path, since: Moment, progress: &Progress) -> Self {
        let no_replacements = BTreeMap::new();
        let listing = Self { since, directories: BTreeMap::new() };
        let mut walk = Walk { listing, rules: IgnoreRules::new(project, &no_replacements), progress };
        if let Ok(root) = tree::open_root(project) {
            walk.directory(root.as_fd(), &RelativePath::ROOT, true);
        }
        walk.listing
    }

    /// Puts the listing in a store's directory. It is flushed with the rest, once there are changes that need it.
    pub fn save(&self, store: &Path) -> Result<()> {
        FORMAT.save_unflushed(std::fs::File::open(store).doing_to("open", store.display())?, self)
    }

    /// A listing that cannot be read proves nothing, like one that was never made.
    pub(crate) fn load(store: impl AsFd) -> Option<Self> {
        FORMAT.load(store).ok()?
    }

    pub(crate) fn inode_of(&self, directory: &RelativePath) -> Option<u64> {
        Some(self.directories.get(directory)?.inode)
    }

    pub(crate) fn stamp_of(&self, path: &RelativePath) -> Option<Stamp> {
        *self.directories.get(&path.parent())?.entries.as_ref()?.get(path.name())?
    }

    /// Whether the project had an entry at `path`. `None` if the listing cannot tell.
    pub(crate) fn had(&self, path: &RelativePath) -> Option<bool> {
        for step in path.ancestors() {
            let Some(listed) = self.directories.get(&step.parent()) else { continue };
            let had_step = listed.entries.as_ref()?.contains_key(step.name());
            // Beneath an entry that was there and was not listed, anything may have been.
            return if had_step && step != *path { None } else { Some(had_step) };
        }
        None
    }
}

impl Walk<'_> {
    /// `is_known` says that this very directory was at `path` at the start.
    fn directory(&mut self, directory: BorrowedFd, path: &RelativePath, is_known: bool) {
        let is_early = || !self.progress.is_in_use.load(Ordering::SeqCst);
        let (mut entries, mut subdirectories) = (BTreeMap::new(), Vec::new());
        let read = tree::visit_entries(directory, |name, kind, inode| {
            let mut stamp = None;
            if kind.is_dir() {
                subdirectories.push((name.to_vec(), inode));
            } else if is_early()
                && let Ok(Some(status)) = tree::status(directory, name)
                && is_early()
            {
                stamp = Some(Stamp::of(&status));
            }
            entries.insert(name.to_vec(), stamp);
            !self.progress.is_cancelled.load(Ordering::Relaxed)
        });
        let (Ok(true), Ok(status)) = (read, Status::of(directory)) else { return };
        let since = self.listing.since;
        let is_sound = is_early() || !has_foreign_clock(directory) && !since.may_precede(status.changed());
        let was_born_since = status.born().is_some_and(|born| since.may_precede(born));
        if !is_sound && (!is_known || was_born_since) {
            return;
        }
        let listed = Listed { inode: status.0.stx_ino, entries: is_sound.then_some(entries) };
        self.listing.directories.insert(path.clone(), listed);
        let is_in_git = path.names().any(|name| name == b".git");
        for (name, inode) in subdirectories {
            if self.progress.is_cancelled.load(Ordering::Relaxed) {
                return;
            }
            let Ok(child_path) = path.join(&name) else { continue };
            if is_in_git && GIT_BULK.contains(&name.as_slice()) || self.rules.matches(&child_path, true) {
                continue;
            }
            let Ok(child) = tree::open_directory(directory, &name) else { continue };
            let is_same = Status::of(&child).is_ok_and(|status| status.0.stx_ino == inode);
            self.directory(child.as_fd(), &child_path, is_sound && is_same);
        }
    }
}

#[test]
fn version_1_is_read() {
    let listing: BaseListing = FORMAT.fixture();
    assert!(listing.directories.contains_key(&RelativePath::ROOT));
}
