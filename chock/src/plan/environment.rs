//! A call's environment. It starts empty.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use chock_policy::{Origin, Variable};

use super::system::User;
use super::toolchains::Toolchains;
use crate::error::Result;
use crate::root::Root;

pub const SYSTEM_PATH: &[&str] = &["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

/// The host's PATH in its own order, without the directories that the sandbox does not have.
fn search_path(root: &Root, toolchains: &Toolchains) -> OsString {
    let host = std::env::var_os("PATH").unwrap_or_default();
    let host = std::env::split_paths(&host).map(|entry| toolchains.real_entries.get(&entry).cloned().unwrap_or(entry));
    let is_there =
        |directory: &PathBuf| root.shows(directory) || SYSTEM_PATH.iter().any(|usual| directory == Path::new(usual));
    let mut directories: Vec<PathBuf> = Vec::new();
    for directory in host.filter(is_there).chain(SYSTEM_PATH.iter().map(PathBuf::from)) {
        if !directories.contains(&directory) {
            directories.push(directory);
        }
    }
    std::env::join_paths(directories).unwrap_or_default()
}

/// A variable's name and value. One that is passed on has this process's value.
pub fn assign(variable: &Variable, origin: &Origin) -> Result<(OsString, OsString)> {
    let name = variable.name.as_str();
    let value = variable.value.clone().map(OsString::from).or_else(|| std::env::var_os(name)).ok_or_else(|| {
        origin.error(format!("cannot pass on {name}: it is not set"), format!("set it, or write {name}=VALUE"))
    })?;
    Ok((name.into(), value))
}

/// For the `--env` flags of a command that has no policy.
pub fn chosen(variables: &[Variable]) -> Result<Vec<(OsString, OsString)>> {
    variables.iter().map(|variable| assign(variable, &Origin::flag("env"))).collect()
}

/// For a sandbox that has the host's system.
pub fn build(root: &Root, user: &User, toolchains: Toolchains) -> BTreeMap<OsString, OsString> {
    let usual = [
        ("PATH", search_path(root, &toolchains)),
        ("HOME", user.home.clone().into()),
        ("USER", user.name.clone().into()),
        ("LOGNAME", user.name.clone().into()),
        ("LANG", "C.UTF-8".into()),
    ];
    usual.into_iter().chain(toolchains.variables).map(|(name, value)| (name.into(), value)).collect()
}
