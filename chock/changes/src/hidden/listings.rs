//! What the first search of a project has listed, so that later ones can skip the directories that have not changed.
//!
//! Only names are kept. Whether a file is tracked, or holds a key, is asked anew each time.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::fs::{FileType, FsWord};

use crate::tree::Status;
use crate::{Moment, RelativePath};

/// On these, any change to a directory's names changes its change time: ext4, XFS, Btrfs, tmpfs, F2FS and ZFS.
const TRUSTED: [FsWord; 6] = [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0xf2f5_2010, 0x2fc1_2fc1];
/// Files are stamped from a clock that ticks, so a directory that changed this recently could change again unseen.
const TICK_AND_MORE: Duration = Duration::from_millis(100);

/// The entries of one directory that could be hidden, or could hold something that is.
pub(super) type Candidates = Vec<(RelativePath, FileType)>;

/// A directory's device, inode and change time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Version((u32, u32), u64, Moment);

#[derive(Default)]
pub(super) struct Listings {
    by_directory: HashMap<RelativePath, (Version, Candidates)>,
    /// By device. On a network filesystem, each asking is a trip to the server.
    is_trusted: HashMap<(u32, u32), bool>,
}

impl Version {
    fn of(status: &Status) -> Self {
        Self((status.0.stx_dev_major, status.0.stx_dev_minor), status.0.stx_ino, status.changed())
    }
}

impl Listings {
    /// `None` unless any later change is sure to give another. Take it before the directory is listed.
    pub(super) fn settled_version(&mut self, opened: impl AsFd) -> Option<Version> {
        let (settled, version) = (Moment::now().earlier_by(TICK_AND_MORE), Version::of(&Status::of(&opened).ok()?));
        let Version(device, _, changed) = version;
        let ask = || rustix::fs::fstatfs(opened).is_ok_and(|filesystem| TRUSTED.contains(&filesystem.f_type));
        (*self.is_trusted.entry(device).or_insert_with(ask) && !settled.may_precede(changed)).then_some(version)
    }

    pub(super) fn remember(&mut self, directory: &RelativePath, version: Version, candidates: &Candidates) {
        self.by_directory.insert(directory.clone(), (version, candidates.clone()));
    }

    /// `None` unless `opened` is still the directory that was listed, and is unchanged.
    pub(super) fn recall(&self, directory: &RelativePath, opened: impl AsFd) -> Option<Candidates> {
        let (version, candidates) = self.by_directory.get(directory)?;
        (Version::of(&Status::of(opened).ok()?) == *version).then(|| candidates.clone())
    }

    pub(super) fn forget(&mut self, is_stale: impl Fn(&RelativePath) -> bool) {
        self.by_directory.retain(|directory, _| !is_stale(directory));
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::{HideRules, Hider};

    #[test]
    fn a_later_search_finds_what_a_first_one_would() {
        let project = tempfile::tempdir().unwrap();
        let root = project.path().canonicalize().unwrap();
        for file in ["same/.env", "same/deep/x", "grows/x", "shrinks/.env", "swapped/x", "keys/a.pem", "links/other"] {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), "").unwrap();
        }
        std::thread::sleep(TICK_AND_MORE * 2);
        let rules = HideRules { hides_credentials: true, ..HideRules::default() };
        let mut hider = Hider::new(&root, &rules).unwrap();
        assert_eq!(hider.start().unwrap().paths().count(), 2);
        hider.keep([RelativePath::new(b"links/other").unwrap()].into_iter().collect());

        fs::rename(root.join("swapped"), root.join("away")).unwrap();
        fs::rename(root.join("shrinks"), root.join("swapped")).unwrap();
        fs::write(root.join("keys/a.pem"), "-----BEGIN PRIVATE KEY-----\n").unwrap();
        for file in ["grows/.env", "same/deep/.env"] {
            fs::write(root.join(file), "").unwrap();
        }
        let found = hider.search(&[RelativePath::ROOT], &mut |_| ()).unwrap();
        let found: Vec<_> = found.paths().map(ToString::to_string).collect();
        let expected = ["links/other", "grows/.env", "keys/a.pem", "same/.env", "same/deep/.env", "swapped/.env"];
        assert_eq!(found, expected);
    }
}
