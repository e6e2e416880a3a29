//! Subordinate ids for the ordinary user that tests run as, with no change to the machine's own tables.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};

/// Just past the block that Chock takes when root runs it.
const TABLE: &str = "nobody:1879179264:65536\n";

/// Gives `nobody` a block of ids, as this thread and whatever it starts see it. Only root can, so for others it does nothing.
pub fn lend_ids() -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let table = tempfile::NamedTempFile::new()?;
    fs::write(&table, TABLE)?;
    fs::set_permissions(&table, fs::Permissions::from_mode(0o644))?;
    ["/etc/subuid", "/etc/subgid"].into_iter().try_for_each(|path| mount_bind(table.path(), path).context(path))
}
