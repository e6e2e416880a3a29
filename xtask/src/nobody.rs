//! Running Chock's programs as a user who has no privilege, and to whom the build directory may be closed.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

const NOBODY: u32 = 65534;

/// A directory that the user can read, on the host and in the lab.
pub fn open_directory() -> Result<TempDir> {
    Ok(tempfile::Builder::new().prefix("chock-").permissions(Permissions::from_mode(0o755)).tempdir_in("/tmp")?)
}

/// Copies the programs from the directory `built` to `bin` in `prefix`, and opens both to every user.
pub fn install(built: &Path, names: impl IntoIterator<Item: AsRef<Path>>, prefix: &Path) -> Result<()> {
    let bin = prefix.join("bin");
    fs::create_dir(&bin)?;
    [prefix, &bin].iter().try_for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o755)))?;
    names.into_iter().try_for_each(|name| {
        let program = built.join(&name);
        fs::copy(&program, bin.join(name)).map(drop).with_context(|| format!("copy {}", program.display()))
    })
}

/// Has the command run as the user, who is given `directories`. It takes root.
pub fn run_as(command: &mut Command, directories: &[&Path]) -> Result<()> {
    for directory in directories {
        chown(directory, Some(NOBODY), Some(NOBODY)).with_context(|| format!("hand over {}", directory.display()))?;
    }
    command.uid(NOBODY).gid(NOBODY);
    Ok(())
}
