//! An exact copy of a tree that a sandbox wrote, with all that an overlay keeps in it: whiteouts and marks.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use chock_common::Context as _;
use rustix::fs::{AtFlags, CWD, FileType, Mode, XattrFlags};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use crate::base_listing::Stamp;
use crate::copy::copy_with_holes;
use crate::export::Access;
use crate::flush::flush_tree_except;
use crate::tree::{self, Status};
use crate::{Moment, Owner, RelativePath, Result};

/// The kernel's limit on one attribute, and on the list of their names.
const ATTRIBUTE_BYTES: usize = 64 * 1024;

/// Copies trees into one new directory. A file that has not changed since an earlier copy is linked to that.
#[derive(Debug, Default)]
pub struct Replicator {
    /// The top of the new directory.
    top: PathBuf,
    earlier: Copies,
    made: Copies,
    /// A file that last changed before this moment is known by its stamp.
    at_rest_since: Option<Moment>,
    /// The inodes in the new directory that the earlier one has too.
    shared: HashSet<u64>,
}

/// Where in a directory each file was copied to, and the inode that it got there.
#[derive(Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Copies {
    top: PathBuf,
    files: HashMap<Stamp, (PathBuf, u64)>,
}

impl Copies {
    /// For a directory that has been renamed.
    #[must_use]
    pub fn moved_to(self, top: PathBuf) -> Self {
        Self { top, ..self }
    }
}

/// Whether every write through a new mapping moves a file's change time. On tmpfs, for one, it need not.
fn stamps_mapped_writes(path: &Path) -> bool {
    const EXT4_XFS_BTRFS: [u32; 3] = [0xef53, 0x5846_5342, 0x9123_683e];
    rustix::fs::statfs(path).is_ok_and(|found| EXT4_XFS_BTRFS.iter().any(|magic| i64::from(*magic) == found.f_type))
}

impl Replicator {
    pub fn new(top: &Path) -> Self {
        Self { top: top.into(), ..Self::default() }
    }

    /// `earlier` must be on the disk, and never change. No process may have a file of the sources mapped at this moment.
    #[must_use]
    pub fn building_on(self, earlier: Copies) -> Self {
        let now = Moment::now();
        now.settle();
        Self { earlier, at_rest_since: stamps_mapped_writes(&self.top).then_some(now), ..self }
    }

    /// Makes the empty directory `part` of the new one the same as `source`. No link is followed, so the sandbox may be
    /// running: each entry is then copied as it is when its turn comes.
    pub fn replicate(&mut self, source: impl AsFd, part: &Path) -> Result<()> {
        let destination = File::open(self.top.join(part)).doing_to("open", self.top.join(part).display())?;
        let (source, top, root) = (source.as_fd(), destination.as_fd(), RelativePath::ROOT);
        let mut replica =
            Replica { whole: self, part, top, linked: HashMap::new(), buffer: vec![0; 2 * ATTRIBUTE_BYTES] };
        replica.content(source, top, &root)?;
        Ok(Status::of(source).and_then(|status| finish(&status, top, b".")).doing_to("copy", root)?)
    }

    /// Returns once the new directory is on the disk.
    pub fn finish(self) -> Result<Copies> {
        flush_tree_except(&self.top, &self.shared).map(|()| self.made.moved_to(self.top))
    }
}

struct Replica<'a> {
    whole: &'a mut Replicator,
    part: &'a Path,
    top: BorrowedFd<'a>,
    /// The first copy of each inode that has several names.
    linked: HashMap<u64, RelativePath>,
    buffer: Vec<u8>,
}

impl Replica<'_> {
    fn content(&mut self, from: BorrowedFd, to: BorrowedFd, path: &RelativePath) -> Result<()> {
        self.attributes(from, to).doing_to("copy", path)?;
        let names = tree::if_present(tree::names(from, b"")).doing_to("list", path)?;
        names.into_iter().flatten().try_for_each(|name| self.entry(from, to, &path.join(name)?))
    }

    fn entry(&mut self, from: BorrowedFd, to: BorrowedFd, path: &RelativePath) -> Result<()> {
        let name = path.name();
        let Some(status) = tree::status(from, name).doing_to("inspect", path)? else { return Ok(()) };
        let _access = matches!(status.kind(), FileType::Directory | FileType::RegularFile)
            .then(|| Access::gain(from, name, &status));
        if status.is_directory() {
            let Some(from) = tree::if_present(tree::open_directory(from, name)).doing_to("open", path)? else {
                return Ok(());
            };
            rustix::fs::mkdirat(to, name, Mode::RWXU).doing_to("copy", path)?;
            self.content(from.as_fd(), tree::open_directory(to, name).doing_to("copy", path)?.as_fd(), path)?;
        } else if self.link(&status, to, path)
            || self.link_to_earlier(&status, to, path)
            || tree::if_present(self.leaf(&status, from, to, name)).doing_to("copy", path)?.is_none()
        {
            return Ok(());
        }
        self.remember(&status, to, path);
        Ok(finish(&status, to, name).doing_to("copy", path)?)
    }

    fn remember(&mut self, status: &Status, to: BorrowedFd, path: &RelativePath) {
        if status.kind() == FileType::RegularFile
            && self.whole.at_rest_since.is_some_and(|since| !since.may_precede(status.changed()))
            && let Ok(Some(copy)) = tree::status(to, path.name())
        {
            self.whole.made.files.insert(Stamp::of(status), (self.part.join(path.as_path()), copy.0.stx_ino));
        }
    }

    /// Says whether the entry could be made as another name of the earlier copy's file.
    fn link_to_earlier(&mut self, status: &Status, to: BorrowedFd, path: &RelativePath) -> bool {
        let Replicator { earlier, made, shared, .. } = &mut *self.whole;
        let Some((place, inode)) = earlier.files.remove(&Stamp::of(status)) else { return false };
        let is_linked = rustix::fs::linkat(CWD, earlier.top.join(place), to, path.name(), AtFlags::empty()).is_ok();
        if is_linked {
            made.files.insert(Stamp::of(status), (self.part.join(path.as_path()), inode));
            shared.insert(inode);
        }
        is_linked
    }

    /// Says whether the entry could be made as another name of an earlier one.
    fn link(&mut self, status: &Status, to: BorrowedFd, path: &RelativePath) -> bool {
        if status.0.stx_nlink < 2 || status.kind() != FileType::RegularFile {
            return false;
        }
        let first = self.linked.entry(status.0.stx_ino).or_insert_with(|| path.clone());
        first != path && rustix::fs::linkat(self.top, first.as_bytes(), to, path.name(), AtFlags::empty()).is_ok()
    }

    fn leaf(&mut self, status: &Status, from: BorrowedFd, to: BorrowedFd, name: &[u8]) -> io::Result<()> {
        match status.kind() {
            FileType::RegularFile => {
                let from = tree::open_file(from, name)?;
                let to = tree::create_file(to, name, Mode::RUSR | Mode::WUSR)?;
                copy_with_holes(&from, &to)?;
                self.attributes(from.as_fd(), to.as_fd())
            }
            FileType::Symlink => Ok(rustix::fs::symlinkat(tree::link_target(from, name)?, to, name)?),
            // The only device that a sandbox can cause is a whiteout, whose number is 0.
            kind => Ok(rustix::fs::mknodat(to, name, kind, Mode::empty(), 0)?),
        }
    }

    /// Labels and capabilities are the host's business, and stay behind.
    fn attributes(&mut self, from: BorrowedFd, to: BorrowedFd) -> io::Result<()> {
        let (names, value) = self.buffer.split_at_mut(ATTRIBUTE_BYTES);
        let length = match rustix::fs::flistxattr(from, &mut *names) {
            Err(Errno::NOTSUP) => 0,
            listed => listed?,
        };
        let names = names.get(..length).unwrap_or_default().split(|byte| *byte == 0);
        for name in names.filter(|name| name.starts_with(b"user.") || name.starts_with(b"trusted.")) {
            match rustix::fs::fgetxattr(from, name, &mut *value) {
                Err(Errno::NODATA) => {}
                length => {
                    rustix::fs::fsetxattr(to, name, value.get(..length?).unwrap_or_default(), XattrFlags::empty())?
                }
            }
        }
        Ok(())
    }
}

fn finish(status: &Status, directory: BorrowedFd, name: &[u8]) -> io::Result<()> {
    if rustix::thread::capabilities(None)?.effective.contains(CapabilitySet::CHOWN) {
        Owner::of(status).take(directory, name)?;
    }
    rustix::fs::utimensat(directory, name, &status.times(), AtFlags::SYMLINK_NOFOLLOW)?;
    if status.kind() != FileType::Symlink && !status.is_whiteout() {
        rustix::fs::chmodat(directory, name, Mode::from_raw_mode(status.0.stx_mode.into()), AtFlags::empty())?;
    }
    Ok(())
}
