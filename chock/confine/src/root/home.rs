//! Placing Chock's files and mount points in an image, or in a home directory that earlier calls have had to themselves.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::tree::Tree;

/// Holds a copy of each file as Chock last wrote it, by which it tells whether a call has changed that file since.
const WRITTEN: &str = ".chock/written";
const MAX_COMPARED_BYTES: u64 = 16 << 20;

/// Renames whatever a call has put in the way of `target`, such as a link where a directory must be.
pub(super) fn clear_the_way(tree: &Tree, home: &Path, target: &Path, wanted: FileType) -> io::Result<()> {
    let mut steps: Vec<_> = target.ancestors().take_while(|step| *step != home).collect();
    while let Some(step) = steps.pop() {
        let (Some(parent), Some(name)) = (step.parent(), step.file_name()) else { break };
        let parent = tree.find(parent)?;
        let found = match rustix::fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => break,
            status => FileType::from_raw_mode(status?.st_mode),
        };
        if !tree.is_own(&parent)? {
            break;
        }
        if found != if step == target { wanted } else { FileType::Directory } {
            let aside = format!(
                "{}.moved-{}",
                name.display(),
                rustix::time::clock_gettime(rustix::time::ClockId::Realtime).tv_sec
            );
            rustix::fs::renameat(&parent, name, &parent, aside)?;
            break;
        }
    }
    Ok(())
}

/// The directory that holds `target`, if `target` is there.
fn holder(tree: &Tree, target: &Path) -> Option<OwnedFd> {
    let parent = tree.find(target.parent()?).ok()?;
    rustix::fs::statat(&parent, target.file_name()?, AtFlags::SYMLINK_NOFOLLOW).ok()?;
    Some(parent)
}

fn read(tree: &Tree, target: &Path) -> Option<Vec<u8>> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = rustix::fs::openat(holder(tree, target)?, target.file_name()?, flags, Mode::empty()).ok()?;
    let mut content = Vec::new();
    File::from(file).take(MAX_COMPARED_BYTES).read_to_end(&mut content).ok()?;
    Some(content)
}

pub(super) fn remove_leaf(tree: &Tree, target: &Path) {
    if let (Some(parent), Some(name)) = (holder(tree, target), target.file_name()) {
        _ = rustix::fs::unlinkat(parent, name, AtFlags::empty());
    }
}

pub(super) fn replace(tree: &Tree, target: &Path, make: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    remove_leaf(tree, target);
    match make() {
        // Another sandbox with the same home directory has just made it.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}

/// Writes a file, unless a call has changed the one that is there, as `git config --global` does.
pub(super) fn put_file(tree: &Tree, home: &Path, target: &Path, content: &[u8]) -> io::Result<()> {
    let copy = home.join(WRITTEN).join(target.strip_prefix(home).unwrap_or(target));
    for path in [target, &copy] {
        clear_the_way(tree, home, path, FileType::RegularFile)?;
    }
    // An empty file may be only the mount point of an earlier grant.
    let found = read(tree, target).filter(|found| !found.is_empty());
    if found.as_deref() == Some(content) || found.is_some() && found != read(tree, &copy) {
        return Ok(());
    }
    replace(tree, target, || tree.file(target, content))?;
    replace(tree, &copy, || tree.file(&copy, content))
}

pub(super) fn put_link(tree: &Tree, home: &Path, target: &Path, text: &Path) -> io::Result<()> {
    clear_the_way(tree, home, target, FileType::Symlink)?;
    replace(tree, target, || tree.link(target, text))
}
