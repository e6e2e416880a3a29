//! Copying a project: regular files, directories and the text of links, and nothing else.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd};

use chock_common::Context as _;
use rustix::fs::{AtFlags, FileType, Gid, Mode, SeekFrom, Uid};
use rustix::io::Errno;

use crate::tree::{self, Status};
use crate::{Hidden, RelativePath, Result};

/// Who the copied files are given to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub user: u32,
    pub group: u32,
}

impl Owner {
    pub(crate) fn of(status: &Status) -> Self {
        Self { user: status.0.stx_uid, group: status.0.stx_gid }
    }

    pub(crate) fn take(self, directory: impl AsFd, name: &[u8]) -> io::Result<()> {
        let (user, group) = (Uid::from_raw(self.user), Gid::from_raw(self.group));
        Ok(rustix::fs::chownat(directory, name, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

/// Copies all that is not `hidden` into `destination`, which nothing else may be writing to. A directory that is there
/// already gets the entries too, and anything else is replaced.
///
/// The copy shares no inode with the project, and shares blocks where the filesystem can. Permissions and times are
/// kept. Without an `owner`, the files belong to the caller.
pub fn copy_project(source: impl AsFd, destination: impl AsFd, owner: Option<Owner>, hidden: &Hidden) -> Result<()> {
    let root = RelativePath::ROOT;
    let copier = Copier { owner, hidden, destination: Status::of(&destination).doing_to("inspect", "the copy")? };
    copier.copy_content(source.as_fd(), destination.as_fd(), &root)?;
    let status = Status::of(source).doing_to("inspect", "the project")?;
    Ok(copier.copy_attributes(&status, destination.as_fd(), b".").doing_to("copy", root)?)
}

pub(crate) struct Copier<'a> {
    pub(crate) owner: Option<Owner>,
    pub(crate) hidden: &'a Hidden,
    /// Skipped if it turns up in the source, or the copy would never end.
    pub(crate) destination: Status,
}

impl Copier<'_> {
    fn copy_content(&self, source: BorrowedFd, destination: BorrowedFd, path: &RelativePath) -> Result<()> {
        for name in tree::names(source, b"").doing_to("list", path)? {
            self.copy_entry(source, destination, &path.join(name)?)?;
        }
        Ok(())
    }

    /// Copies the entry that `path` ends in from one directory to the other.
    pub(crate) fn copy_entry(&self, source: BorrowedFd, destination: BorrowedFd, path: &RelativePath) -> Result<()> {
        let name = path.name();
        let Some(status) = tree::status(source, name).doing_to("inspect", path)? else { return Ok(()) };
        let identity = |status: &Status| (status.0.stx_dev_major, status.0.stx_dev_minor, status.0.stx_ino);
        if self.hidden.covers(path) || identity(&status) == identity(&self.destination) {
            return Ok(());
        }
        let is_there = match rustix::fs::unlinkat(destination, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => true,
            Ok(()) | Err(Errno::NOENT) => false,
            Err(error) => return Ok(Err(error).doing_to("copy", path)?),
        };
        match status.kind() {
            FileType::Directory => {
                if !is_there {
                    rustix::fs::mkdirat(destination, name, Mode::RWXU).doing_to("copy", path)?;
                }
                let from = tree::open_directory(source, name).doing_to("open", path)?;
                let to = tree::open_directory(destination, name).doing_to("copy", path)?;
                self.copy_content(from.as_fd(), to.as_fd(), path)?;
            }
            FileType::RegularFile => {
                let from = tree::open_file(source, name).doing_to("open", path)?;
                let to = tree::create_file(destination, name, Mode::RUSR | Mode::WUSR).doing_to("copy", path)?;
                copy_with_holes(&from, &to).doing_to("copy", path)?;
            }
            FileType::Symlink => {
                let target = tree::link_target(source, name).doing_to("read the link", path)?;
                rustix::fs::symlinkat(target, destination, name).doing_to("copy", path)?;
            }
            _ => return Ok(()),
        }
        Ok(self.copy_attributes(&status, destination, name).doing_to("copy", path)?)
    }

    fn copy_attributes(&self, status: &Status, directory: BorrowedFd, name: &[u8]) -> io::Result<()> {
        if let Some(owner) = self.owner {
            owner.take(directory, name)?;
        }
        rustix::fs::utimensat(directory, name, &status.times(), AtFlags::SYMLINK_NOFOLLOW)?;
        if status.kind() != FileType::Symlink {
            rustix::fs::chmodat(directory, name, status.permissions(), AtFlags::empty())?;
        }
        Ok(())
    }
}

/// A hole costs a sandbox nothing of its disk limit, so it must cost nothing in a copy.
pub fn copy_with_holes(mut from: &File, mut to: &File) -> io::Result<()> {
    if rustix::fs::ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    let (length, mut end) = (from.metadata()?.len(), 0);
    while end < length {
        let data = rustix::fs::seek(from, SeekFrom::Data(end));
        let start;
        (start, end) = match data.and_then(|start| Ok((start, rustix::fs::seek(from, SeekFrom::Hole(start))?))) {
            Err(Errno::NXIO) => break,
            // A filesystem that cannot tell has no holes.
            Err(Errno::INVAL | Errno::NOTSUP) => (end, length),
            found => found?,
        };
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(end - start), &mut to)?;
    }
    to.set_len(length)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn a_copy_of_the_project_keeps_holes() {
        let [project, copy] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [original, copied] = [&project, &copy].map(|directory| directory.path().join("sparse"));
        let file = File::create(&original).unwrap();
        file.write_all_at(b"middle", 4 << 20).unwrap();
        file.set_len(8 << 20).unwrap();
        copy_project(File::open(&project).unwrap(), File::open(&copy).unwrap(), None, &Hidden::default()).unwrap();
        assert!(fs::read(&copied).unwrap() == fs::read(&original).unwrap());
        assert!(copied.metadata().unwrap().blocks() <= file.metadata().unwrap().blocks() + 2048);
    }
}
