//! Running a script as a new user would: with no privilege, an empty home, and the checkout out of reach.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};

use crate::lab::Program;
use crate::nobody;
use crate::process::{Run, as_root};
use crate::workspace::Workspace;

#[derive(clap::Args)]
pub struct Arguments {
    /// What the user has installed. Its `bin` is on PATH, and the script finds it in PREFIX.
    prefix: PathBuf,
    script: String,
    out_of_reach: Vec<PathBuf>,
}

/// The command, which must be run as root.
pub fn program(workspace: &Workspace, prefix: &Path, script: &str) -> Result<Program> {
    let Workspace { root, target_directory, build_directory, .. } = workspace;
    let mut words: Vec<OsString> = vec![workspace.xtask()?.into(), "newcomer".into(), prefix.into(), script.into()];
    words.extend([root, target_directory, build_directory].map(Into::into));
    Ok(Program { words, directory: "/".into() })
}

pub fn run_on_the_host(workspace: &Workspace, prefix: &Path, script: &str) -> Result<()> {
    let Program { words, directory } = program(workspace, prefix, script)?;
    as_root(&words[0]).args(&words[1..]).current_dir(directory).run()
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    unshare(CloneFlags::CLONE_NEWNS).context("make a mount namespace")?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    for directory in arguments.out_of_reach.iter().filter(|directory| directory.exists()) {
        mount("empty", directory, "tmpfs", MountFlags::RDONLY, c"mode=755")?;
    }
    // Not in /tmp on the host, which may be a tmpfs too old for an overlay. In the lab there is nowhere else.
    let home = tempfile::tempdir_in("/var/tmp").or_else(|_| tempfile::tempdir())?;
    let project = home.path().join("project");
    fs::create_dir(&project)?;

    let mut shell = Command::new("/bin/sh");
    shell.args(["-euc", &arguments.script]).current_dir(&project).env_clear();
    nobody::run_as(&mut shell, &[home.path(), &project])?;
    shell.envs(std::env::vars_os().filter(|(name, _)| name == "CHOCK_TIME_SCALE" || name == "CHOCK_LAB"));
    shell.env("PATH", format!("{}/bin:/usr/bin:/bin", arguments.prefix.display()));
    let status = shell.env("HOME", home.path()).env("PREFIX", &arguments.prefix).status()?;
    ensure!(status.success(), "the new user's commands failed ({status})");
    Ok(0)
}
