//! Fetches Debian's packages for any architecture, without installing them or changing the host's own apt.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use chock_image::Architecture;
use tempfile::TempDir;

use crate::process::{Run, files_beneath, find_program};

/// The host's package sources, with lists of their own for one architecture.
pub struct Apt {
    architecture: Architecture,
    state: TempDir,
}

impl Apt {
    pub fn new(architecture: Architecture) -> Result<Self> {
        ensure!(find_program("apt-get").is_some(), "there is no apt-get");
        let apt = Self { architecture, state: tempfile::tempdir()? };
        fs::create_dir_all(apt.state.path().join("lists/partial"))?;
        fs::write(apt.state.path().join("status"), "")?;
        // One unreachable source fails the update, yet the others may well have what is needed.
        if let Err(error) = apt.command("apt-get").args(["-qq", "update"]).run() {
            eprintln!("xtask: {error:#}; going on with the lists that came");
        }
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let (name, state) = (self.architecture.debian_name(), self.state.path().display());
        let mut command = Command::new(program);
        for setting in [
            format!("APT::Architecture={name}"),
            format!("APT::Architectures={name}"),
            format!("Dir::State::lists={state}/lists"),
            format!("Dir::State::status={state}/status"),
            format!("Dir::Cache={state}"),
            // apt's own user could not reach the temporary directories.
            "APT::Sandbox::User=root".into(),
        ] {
            command.arg("-o").arg(setting);
        }
        command
    }

    /// The first of the package's dependencies whose name starts so.
    pub fn dependency(&self, package: &str, start: &str) -> Option<String> {
        let output = self.command("apt-cache").args(["depends", package]).output().ok()?;
        String::from_utf8(output.stdout)
            .ok()?
            .split_whitespace()
            .find(|word| word.starts_with(start))
            .map(str::to_owned)
    }

    pub fn unpack(&self, package: &str, tree: &Path) -> Result<()> {
        eprintln!("xtask: downloading {package}; it is not installed");
        let download = tempfile::tempdir()?;
        self.command("apt-get").args(["-qq", "download", package]).current_dir(&download).run()?;
        extract(&files_beneath(download.path())?.pop().context("apt-get downloaded nothing")?, tree)
    }
}

pub fn extract(package_file: &Path, tree: &Path) -> Result<()> {
    Command::new("dpkg-deb").arg("--extract").args([package_file, tree]).run()
}
