//! The ids that the administrator has lent to an ordinary user, and the two set-id programs that map them.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use chock_policy::plan::Ids;
use chock_policy::user::ID_COUNT;
use rustix::process::Pid;

use super::LAYER;
use super::holder::Maps;
use crate::{During, Error, Result};

const OPERATION: &str = "give the sandbox a root and other users";
const HELPERS: [&str; 2] = ["newuidmap", "newgidmap"];
/// PATH is not searched, since a project's directory may be on it.
const DIRECTORIES: [&str; 4] = ["/usr/bin", "/bin", "/run/wrappers/bin", "/usr/local/bin"];

/// The start of the first block that is large enough, for a user who goes by any of these names.
fn first_in(table: &str, names: &[String]) -> Option<u32> {
    table.lines().find_map(|line| {
        let [name, first, count] = line.trim().split(':').collect::<Vec<_>>()[..] else { return None };
        let fits = names.iter().any(|own| own == name) && count.parse::<u32>().ok()? >= ID_COUNT;
        if fits { first.parse().ok() } else { None }
    })
}

fn helper(name: &str) -> Result<PathBuf> {
    DIRECTORIES.iter().map(|directory| Path::new(directory).join(name)).find(|path| path.exists()).ok_or_else(|| {
        Error::new(LAYER, OPERATION, format!("{name} is not installed"))
            .remedy("install the package uidmap (shadow-utils on Fedora), or use `--driver microvm`")
    })
}

pub(crate) fn first_ids(uid: u32) -> Result<Ids> {
    // A static program cannot ask a directory service, so the login's variable stands in. The helpers check the claim.
    let listed = nix::unistd::User::from_uid(uid.into()).ok().flatten().map(|user| user.name);
    let name = listed.or_else(|| std::env::var("USER").ok()).unwrap_or_else(|| uid.to_string());
    let names = [name.clone(), uid.to_string()];
    let first = |file: &str| {
        first_in(&std::fs::read_to_string(file).unwrap_or_default(), &names).ok_or_else(|| {
            Error::new(LAYER, OPERATION, format!("{file} gives {name} no block of {ID_COUNT} ids")).remedy(format!(
                "run `sudo usermod --add-subuids 1000000-1065535 --add-subgids 1000000-1065535 {name}` \
                 with a range that nobody has, or use `--driver microvm`"
            ))
        })
    };
    let ids = Ids { uid: first("/etc/subuid")?, gid: first("/etc/subgid")? };
    HELPERS.iter().try_for_each(|name| helper(name).map(drop))?;
    Ok(ids)
}

pub(super) fn have_written(process: Pid, maps: &Maps) -> Result<()> {
    let mut running = Vec::new();
    for (name, map) in HELPERS.into_iter().zip(maps) {
        let mut command = Command::new(helper(name)?);
        command.arg(process.to_string()).args(map.iter().flatten().map(u32::to_string)).env_clear();
        running.push((name, command.stderr(Stdio::piped()).spawn().during(LAYER, format_args!("run {name}"))?));
    }
    for (name, child) in running {
        let ended = child.wait_with_output().during(LAYER, format_args!("run {name}"))?;
        if !ended.status.success() {
            return Err(Error::new(LAYER, OPERATION, String::from_utf8_lossy(&ended.stderr).trim())
                .remedy(format!("{name} must be set-id root, and able to take effect; or use `--driver microvm`")));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_block_of_the_user_s_that_is_large_enough_is_taken() {
        let table = "# a note\nadam:100000:65536\nada:1:10\r\n1000:300000:65536\r\nada:400000:65536\n";
        assert_eq!(first_in(table, &["ada".into(), "1000".into()]), Some(300_000));
        assert_eq!(first_in(table, &["eve".into()]), None);
    }
}
