//! The layers of runs that changed nothing.
//!
//! An overlay leaves several empty directories, and removing those takes a tenth of a short run. So a run only moves
//! its layer to `litter/` in the state directory, and the next sandbox removes it while that is being built.

use std::fs::{self, File};
use std::path::PathBuf;

use crate::files::remove_tree;
use crate::state::Stored;

fn directory(stored: &Stored) -> PathBuf {
    stored.state_directory().join("litter")
}

/// For a layer that holds no file of the sandbox's. If it cannot be moved, it stays for the caller to remove.
pub fn take_layer(stored: &Stored) {
    _ = fs::rename(stored.layer(), directory(stored).join(stored.record.name.as_str()));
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
