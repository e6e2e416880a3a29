//! The checkout, and building things in it.
//!
//! Every build selects the whole workspace and then narrows by target, so that all share one set of features.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use chock_image::Architecture;
use serde::Deserialize;

use crate::process::{Run, this_program};

#[derive(Deserialize)]
pub struct Workspace {
    #[serde(rename = "workspace_root")]
    pub root: PathBuf,
    pub target_directory: PathBuf,
    /// Where cargo keeps intermediate files, test executables among them.
    pub build_directory: PathBuf,
    packages: Vec<Package>,
    /// What the programs are built for.
    #[serde(skip)]
    pub architecture: Architecture,
    #[serde(skip)]
    cargo_environment: Vec<(String, OsString)>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    manifest_path: PathBuf,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    kind: Vec<String>,
}

impl Target {
    fn is(&self, kind: &str) -> bool {
        self.kind.iter().any(|own| own == kind)
    }
}

/// A test or benchmark that cargo built.
pub struct Executable {
    pub name: String,
    pub path: PathBuf,
    /// The directory of its package, where cargo would run it.
    pub directory: PathBuf,
}

#[derive(Deserialize)]
struct Artifact {
    target: Target,
    executable: PathBuf,
    manifest_path: PathBuf,
}

impl Workspace {
    pub fn find() -> Result<Self> {
        let metadata = cargo().args(["metadata", "--no-deps", "--format-version", "1"]).read()?;
        serde_json::from_str(&metadata).context("parse the output of `cargo metadata`")
    }

    pub fn for_architecture(architecture: Architecture) -> Result<Self> {
        let mut workspace = Self { architecture, ..Self::find()? };
        if workspace.is_foreign() {
            // Another compiler builds it, so nothing could be shared.
            workspace.target_directory.push(architecture.name());
            workspace.cargo_environment = crate::cross::environment(architecture)?;
            workspace.cargo_environment.push(("CARGO_TARGET_DIR".into(), workspace.target_directory.clone().into()));
        }
        Ok(workspace)
    }

    /// Whether its programs run only in the lab.
    pub fn is_foreign(&self) -> bool {
        self.architecture != Architecture::NATIVE
    }

    pub fn cargo(&self) -> Command {
        let mut command = cargo();
        command.current_dir(&self.root).envs(self.cargo_environment.iter().cloned());
        command
    }

    pub fn release_directory(&self) -> PathBuf {
        let target = if self.is_foreign() { self.architecture.rust_target() } else { String::new() };
        self.target_directory.join(target).join("release")
    }

    /// xtask as it runs beside the programs.
    pub fn xtask(&self) -> Result<PathBuf> {
        if self.is_foreign() { Ok(self.release_directory().join("xtask")) } else { this_program() }
    }

    fn target_names(&self, kind: &str) -> impl Iterator<Item = &String> {
        self.packages.iter().flat_map(|package| &package.targets).filter(move |one| one.is(kind)).map(|one| &one.name)
    }

    pub fn package_names(&self) -> impl Iterator<Item = &String> {
        self.packages.iter().map(|package| &package.name)
    }

    /// Every program but xtask.
    pub fn program_names(&self) -> impl Iterator<Item = &String> {
        self.target_names("bin").filter(|name| *name != "xtask")
    }

    pub fn benchmark_names(&self) -> Vec<String> {
        self.target_names("bench").cloned().collect()
    }

    /// The package directory and name of each test with `harness = false`, which `cargo metadata` does not tell.
    pub fn testkit_targets(&self) -> Result<Vec<(PathBuf, String)>> {
        #[derive(Deserialize)]
        struct Manifest {
            #[serde(default)]
            test: Vec<Test>,
        }
        #[derive(Deserialize)]
        struct Test {
            name: String,
            harness: Option<bool>,
        }
        let mut targets = Vec::new();
        for Package { manifest_path, .. } in &self.packages {
            let manifest: Manifest = toml::from_str(&fs::read_to_string(manifest_path)?)?;
            let tests = manifest.test.into_iter().filter(|test| test.harness == Some(false));
            targets.extend(tests.map(|test| (package_directory(manifest_path), test.name)));
        }
        Ok(targets)
    }

    /// Builds [`Self::program_names`] into [`Self::release_directory`].
    pub fn build_programs(&self) -> Result<()> {
        let names = self.target_names("bin").filter(|name| self.is_foreign() || *name != "xtask");
        let selection = names.map(|name| format!("--bin={name}"));
        self.cargo().args(["build", "--release", "--workspace"]).args(selection).run()
    }

    /// Builds the named targets of one kind, `test` or `bench`, with the release profile.
    pub fn build_executables(&self, kind: &str, names: &[String]) -> Result<Vec<Executable>> {
        let mut cargo = self.cargo();
        cargo.args(["build", "--release", "--workspace", "--message-format=json-render-diagnostics"]);
        let messages = cargo.args(names.iter().map(|name| format!("--{kind}={name}"))).read()?;
        let artifacts = messages.lines().filter_map(|line| serde_json::from_str::<Artifact>(line).ok());
        let mut executables: Vec<_> = artifacts
            .filter(|artifact| artifact.target.is(kind))
            .map(|Artifact { target, executable, manifest_path }| Executable {
                name: target.name,
                path: executable,
                directory: package_directory(&manifest_path),
            })
            .collect();
        executables.sort_by(|a, b| (&a.directory, &a.name).cmp(&(&b.directory, &b.name)));
        Ok(executables)
    }
}

fn package_directory(manifest: &Path) -> PathBuf {
    manifest.parent().map(Path::to_owned).unwrap_or_default()
}

fn cargo() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // `cargo run` describes xtask's own package in these. Build scripts that watch them would run again.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command
}

/// Where the tasks keep what should outlive a checkout.
pub fn cache_directory() -> Result<PathBuf> {
    let configured = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = configured.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(base.context("find the cache directory: set HOME or XDG_CACHE_HOME")?.join("chock"))
}

/// A directory in the cache. If it is not there, `fill` gets an empty one, which takes the name once it is whole.
pub fn made_once(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = cache_directory()?;
    let directory = cache.join(name);
    if !directory.exists() {
        fs::create_dir_all(&cache)?;
        let draft = tempfile::tempdir_in(&cache)?;
        fill(draft.path())?;
        // Another task may have been quicker.
        fs::rename(draft.path(), &directory).or_else(|error| if directory.exists() { Ok(()) } else { Err(error) })?;
    }
    Ok(directory)
}
