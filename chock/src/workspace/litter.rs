//! The workspaces of runs that changed nothing.
//!
//! An overlay leaves several empty directories, and removing those takes a tenth of a short run. So a run only moves
//! them to `litter/` in the state directory, and the next sandbox removes them while that is being built.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::files::remove_tree;
use crate::state::Stored;

fn directory(stored: &Stored) -> PathBuf {
    stored.state_directory().join("litter")
}

/// `part` is an entry of the sandbox's directory. If it cannot be moved, it stays for the caller to remove.
pub fn take(stored: &Stored, part: &Path) {
    let name = format!("{}-{}", stored.record.name, part.file_name().unwrap_or_default().display());
    _ = fs::rename(part, directory(stored).join(name));
}

pub fn clear(stored: &Stored) {
    let Ok(turn) = File::open(directory(stored)) else {
        _ = crate::home::create_private(&directory(stored));
        return;
    };
    if turn.try_lock().is_ok() {
        for layer in fs::read_dir(directory(stored)).into_iter().flatten().flatten() {
            _ = remove_tree(&layer.path());
        }
    }
}
