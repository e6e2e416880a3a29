//! Changes that never change again, and that native forks lie on.
//!
//! Each is `frozen/ID/layer` in the state directory, laid out like a sandbox's `layer/`. Whatever needs it has a hard link
//! to the file `frozen/ID/claims`. So the kernel counts the claims, and removing a sandbox in any way gives its own up.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use chock_common::Context as _;

use crate::error::Result;
use crate::files::remove_tree;
use crate::home::create_private;

const CLAIMS: &str = "claims";

fn all(state: &Path) -> PathBuf {
    state.join("frozen")
}

pub fn layer(state: &Path, id: &str) -> PathBuf {
    all(state).join(id).join("layer")
}

/// Keeps even those that nothing has claimed yet, until the result is closed.
pub fn hold(state: &Path) -> Result<File> {
    create_private(&all(state))?;
    Ok(File::open(all(state)).and_then(|held| held.lock_shared().map(|()| held)).doing("lock the frozen layers")?)
}

/// Returns the id of a new one, which has no `layer` yet.
pub fn create(state: &Path, _held: &File) -> Result<String> {
    let mut random = [0; 8];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty()).doing("choose a name")?;
    let id = format!("{:016x}", u64::from_ne_bytes(random));
    create_private(&all(state).join(&id))?;
    File::create(all(state).join(&id).join(CLAIMS)).doing("freeze the changes")?;
    Ok(id)
}

/// Gets the names on the way to its layer onto the disk.
pub fn flush(state: &Path, id: &str) -> Result<()> {
    let flush = |directory: &Path| File::open(directory)?.sync_all();
    Ok(layer(state, id).ancestors().skip(1).take(3).try_for_each(flush).doing("freeze the changes")?)
}

/// It stays for as long as `directory` does.
pub fn claim(state: &Path, id: &str, directory: &Path) -> Result<()> {
    let link = directory.join(format!("frozen-{id}"));
    Ok(fs::hard_link(all(state).join(id).join(CLAIMS), link).doing("share the changes with a fork")?)
}

/// Takes back the claims of `directory`.
pub fn give_up(state: &Path, ids: &[String], directory: &Path) -> Result<()> {
    for id in ids {
        fs::remove_file(directory.join(format!("frozen-{id}"))).doing("give up a fork's inherited changes")?;
    }
    if ids.is_empty() { Ok(()) } else { remove_unclaimed(state) }
}

pub fn remove_unclaimed(state: &Path) -> Result<()> {
    let Ok(turn) = File::open(all(state)) else { return Ok(()) };
    let remove = || {
        turn.lock()?;
        for entry in fs::read_dir(all(state))? {
            let path = entry?.path();
            if !path.join(CLAIMS).metadata().is_ok_and(|claims| claims.nlink() > 1) {
                remove_tree(&path)?;
            }
        }
        std::io::Result::Ok(())
    };
    Ok(remove().doing("remove the changes that no fork needs any more")?)
}
