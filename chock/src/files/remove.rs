//! Removes a tree that a sandbox made. It follows no link, and neither depth nor a closed directory stops it.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use chock_common::Context as _;
use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use rustix::io::Errno;

use crate::spawner::{Role, errand};

/// Removes a tree that has files of a sandbox's other users.
pub const REMOVER: Role = Role {
    name: "remover",
    run: |given| {
        errand::serve(given, |(identity, path): (_, PathBuf), _| {
            errand::become_all_users(identity)?;
            Ok(remove_own(&path).doing_to("remove", path.display())?)
        });
    },
};

const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

fn enter(parent: &OwnedFd, name: &CStr) -> io::Result<OwnedFd> {
    // Nothing runs in the tree any more, so the name is still the directory that it was found to be.
    _ = rustix::fs::chmodat(parent, name, Mode::RWXU, AtFlags::empty());
    Ok(rustix::fs::openat(parent, name, DIRECTORY, Mode::empty())?)
}

/// Removes an entry that is not a directory with something in it. Returns whether it is gone.
fn remove_leaf(parent: &OwnedFd, name: &CStr) -> io::Result<bool> {
    let removed = match rustix::fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR),
        unlinked => unlinked,
    };
    match removed {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::NOTEMPTY | Errno::EXIST) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

/// Empties a directory of its leaves, and returns the rest.
fn remove_leaves(directory: &OwnedFd) -> io::Result<Vec<CString>> {
    let mut rest = Vec::new();
    for entry in Dir::read_from(directory)? {
        let name = entry?.file_name().to_owned();
        if ![c".", c".."].contains(&name.as_c_str()) && !remove_leaf(directory, &name)? {
            rest.push(name);
        }
    }
    Ok(rest)
}

/// Nothing may be running in the tree. It is no error if the path is not there.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    match remove_own(path) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => match errand::for_all_users() {
            Ok(Some(identity)) => errand::run(REMOVER, &(identity, path), &[]).map_err(io::Error::other),
            _ => Err(error),
        },
        removed => removed,
    }
}

fn remove_own(path: &Path) -> io::Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let mut current = rustix::fs::open(parent, DIRECTORY.difference(OFlags::NOFOLLOW), Mode::empty())?;
    // What is left to remove at each depth. One descriptor walks down and up, however deep the tree is.
    let mut levels = vec![vec![CString::new(name.as_bytes())?]];
    while let Some(level) = levels.last_mut() {
        match level.last() {
            Some(name) if remove_leaf(&current, name)? => _ = level.pop(),
            Some(name) => {
                current = enter(&current, name)?;
                levels.push(remove_leaves(&current)?);
            }
            None => {
                levels.pop();
                if !levels.is_empty() {
                    current = rustix::fs::openat(&current, c"..", DIRECTORY, Mode::empty())?;
                }
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn links_closed_directories_and_depth_do_no_harm() {
        let top = tempfile::tempdir().unwrap();
        let (tree, canary) = (top.path().join("tree"), top.path().join("canary"));
        fs::create_dir_all(tree.join("closed/inner")).unwrap();
        fs::create_dir_all(canary.join("kept")).unwrap();
        std::os::unix::fs::symlink(&canary, tree.join("link")).unwrap();
        rustix::fs::chmod(tree.join("closed"), Mode::empty()).unwrap();
        let mut deep = rustix::fs::open(&tree, DIRECTORY, Mode::empty()).unwrap();
        for _ in 0..3000 {
            rustix::fs::mkdirat(&deep, "deeper", Mode::RWXU).unwrap();
            deep = enter(&deep, c"deeper").unwrap();
        }
        remove_tree(&tree).unwrap();
        assert!(!tree.exists() && canary.join("kept").exists());
    }
}
