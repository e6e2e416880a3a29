//! Running other programs, and finding files.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
pub use chock_testkit::find_program;

pub trait Run {
    /// Runs to the end. A status other than 0 is an error.
    fn run(&mut self) -> Result<()>;
    /// Runs to the end and returns standard output.
    fn read(&mut self) -> Result<String>;
    /// Starts a process that ends when the result is dropped, or when xtask is killed.
    fn start(&mut self) -> Result<Tethered>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = crate::sys::die_with_parent(self).status().with_context(|| format!("start {}", shown(self)))?;
        ensure!(status.success(), "{} failed ({status})", shown(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let command = crate::sys::die_with_parent(self).stderr(Stdio::inherit());
        let output = command.output().with_context(|| format!("start {}", shown(self)))?;
        ensure!(output.status.success(), "{} failed ({})", shown(self), output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn start(&mut self) -> Result<Tethered> {
        let child = crate::sys::die_with_parent(self).spawn().with_context(|| format!("start {}", shown(self)))?;
        Ok(Tethered(child))
    }
}

pub struct Tethered(pub Child);

impl Drop for Tethered {
    fn drop(&mut self) {
        if self.0.kill().is_ok() {
            let _ = self.0.wait();
        }
    }
}

fn shown(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    format!("`{}`", words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" "))
}

/// Replaces this process, and so returns only an error.
pub fn become_program(command: &mut Command) -> anyhow::Error {
    anyhow::Error::new(command.exec()).context(format!("start {}", shown(command)))
}

/// The path of xtask, even if cargo has put a new build there since it started.
pub fn this_program() -> Result<PathBuf> {
    let path = std::env::current_exe().context("find xtask's own executable")?;
    Ok(path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map_or_else(|| path.clone(), PathBuf::from))
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The program, behind `sudo` unless this is root already.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program);
    sudo
}

/// The directories on `PATH`.
pub fn search_path() -> Vec<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect()
}

/// The regular files at any depth.
pub fn files_beneath(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(directory)? {
        let entry = entry?;
        match entry.file_type()? {
            kind if kind.is_dir() => files.extend(files_beneath(&entry.path())?),
            kind if kind.is_file() => files.push(entry.path()),
            _ => {}
        }
    }
    Ok(files)
}
