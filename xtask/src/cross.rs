//! Building for another architecture, with Debian's compiler and its standard library for that architecture.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use chock_image::Architecture;

use crate::apt::Apt;
use crate::packages::{self, Purpose};
use crate::process::Run;
use crate::workspace::{Workspace, made_once};

pub const RUSTC: &str = "/usr/bin/rustc";
pub const CLIPPY: &str = "/usr/bin/clippy-driver";

#[derive(clap::Args)]
pub struct Target {
    /// x86_64 or aarch64
    #[arg(long, default_value_t)]
    pub arch: Architecture,
}

/// The variables that make cargo build for `architecture`.
pub fn environment(architecture: Architecture) -> Result<Vec<(String, OsString)>> {
    ensure!(architecture == Architecture::Aarch64, "only x86-64 hosts build for the other architecture");
    packages::ensure(&[Purpose::Cross])?;
    let target = architecture.rust_target();
    let setting = |name| format!("CARGO_TARGET_{}_{name}", target.to_uppercase().replace('-', "_"));
    Ok(vec![
        ("RUSTC".into(), RUSTC.into()),
        (setting("LINKER"), format!("{}gcc", architecture.tool_prefix()).into()),
        (setting("RUSTFLAGS"), format!("--sysroot={}", sysroot(architecture)?.display()).into()),
        ("CARGO_BUILD_TARGET".into(), target.into()),
    ])
}

/// The standard library must be of exactly the compiler's version.
fn sysroot(architecture: Architecture) -> Result<PathBuf> {
    let version = Command::new("dpkg-query").args(["--show", "--showformat=${Version}", "rustc-web"]).read()?;
    let tree = made_once(&format!("rust-{version}-{architecture}"), |tree| {
        let (apt, library) = (Apt::new(architecture)?, format!("libstd-rust-web-dev={version}"));
        apt.unpack(&library, tree).context("get the standard library; upgrade rustc-web if it is out of date")
    })?;
    Ok(tree.join("usr"))
}

/// clippy on all targets, as they are for the other architecture.
pub fn lint() -> Result<()> {
    if Architecture::NATIVE == Architecture::Aarch64 {
        eprintln!("xtask: skipped, as `lint` has already seen the code for aarch64");
        return Ok(());
    }
    let mut cargo = Workspace::for_architecture(Architecture::Aarch64)?.cargo();
    cargo.args(["check", "--workspace", "--all-targets"]);
    cargo.env("RUSTC_WORKSPACE_WRAPPER", CLIPPY).env("CLIPPY_ARGS", "-Dwarnings").run()
}
