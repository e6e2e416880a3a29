//! Getting a whole tree onto the disk.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use chock_common::Context as _;
use rustix::fs::{Advice, FileType};

use crate::{Result, tree};

/// Each `fsync` waits for the disk. Beyond this many, one `syncfs` is quicker, although that also waits for whatever
/// other programs have written.
const MAX_FLUSHED_ONE_BY_ONE: usize = 1000;
const MAX_DEPTH: usize = 100;

/// Returns once everything beneath `top` would survive a power cut.
pub fn flush_tree(top: &Path) -> Result<()> {
    flush_tree_except(top, &HashSet::new())
}

/// The same, where the files with these inodes are on the disk already, or need not be.
pub fn flush_tree_except(top: &Path, flushed: &HashSet<u64>) -> Result<()> {
    let root = File::open(top).doing_to("open", top.display())?;
    // Asking to drop a file's pages starts to write them, so that the waits of the second pass overlap.
    let start_writing = |entry: BorrowedFd| Ok(rustix::fs::fadvise(entry, 0, None, Advice::DontNeed)?);
    let wait = |entry: BorrowedFd| Ok(rustix::fs::fsync(entry)?);
    let one_by_one = || {
        visit(root.as_fd(), 0, &mut { MAX_FLUSHED_ONE_BY_ONE }, flushed, &start_writing)?;
        visit(root.as_fd(), 0, &mut { MAX_FLUSHED_ONE_BY_ONE }, flushed, &wait)
    };
    match one_by_one() {
        // The tree is too large, or the sandbox has closed a part of it.
        Err(error) if matches!(error.kind(), io::ErrorKind::QuotaExceeded | io::ErrorKind::PermissionDenied) => {
            Ok(rustix::fs::syncfs(&root).doing_to("flush", top.display())?)
        }
        outcome => Ok(outcome.doing_to("flush", top.display())?),
    }
}

fn visit(
    directory: BorrowedFd,
    depth: usize,
    budget: &mut usize,
    flushed: &HashSet<u64>,
    act: &dyn Fn(BorrowedFd) -> io::Result<()>,
) -> io::Result<()> {
    let mut entries = Vec::new();
    tree::visit_entries(tree::open_directory(directory, b"")?, |name, kind, inode| {
        if !flushed.contains(&inode) {
            entries.push((name.to_vec(), kind));
        }
        entries.len() <= *budget
    })?;
    if entries.len() > *budget || depth >= MAX_DEPTH {
        return Err(io::ErrorKind::QuotaExceeded.into());
    }
    *budget -= entries.len();
    for (name, kind) in entries {
        if kind == FileType::Directory {
            if let Some(child) = tree::if_present(tree::open_directory(directory, &name))? {
                visit(child.as_fd(), depth + 1, budget, flushed, act)?;
            }
        } else if kind == FileType::RegularFile
            && let Some(file) = tree::if_present(tree::open_file(directory, &name))?
        {
            act(file.as_fd())?;
        }
    }
    act(directory)
}
