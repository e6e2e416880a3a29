//! Builds the BPF programs into the committed objects, with Debian's compiler for the BPF target.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use chock_image::Architecture;

use crate::cross::{CLIPPY, RUSTC};
use crate::packages::{self, Purpose};
use crate::process::{Run, search_path};
use crate::workspace::{Workspace, cache_directory};

const TARGET: &str = "bpfel-unknown-none";
const LLVM: &str = "/usr/lib/llvm-22";
const LINKER_VERSION: &str = "0.13.0";

#[derive(clap::Args)]
pub struct Arguments {
    /// Change nothing; fail if an object is stale, or if rustfmt or clippy objects to the programs
    #[arg(long)]
    pub check: bool,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let workspace = Workspace::find()?;
    packages::ensure(&[Purpose::Ebpf])?;
    for architecture in Architecture::ALL {
        let programs = Programs::new(&workspace, architecture)?;
        let (object, name) = (programs.build()?, format!("chock-ebpf/{architecture}.bpf.o"));
        let committed = workspace.root.join(&name);
        let is_current = fs::read(&committed).is_ok_and(|bytes| bytes == object);
        if arguments.check {
            ensure!(is_current, "{name} is not what its sources build; run `cargo xtask ebpf` and commit it");
            workspace.cargo().current_dir(&programs.directory).args(["fmt", "--check"]).run()?;
            programs.cargo("check")?.env("RUSTC_WORKSPACE_WRAPPER", CLIPPY).env("CLIPPY_ARGS", "-Dwarnings").run()?;
        } else if !is_current {
            fs::write(&committed, object).with_context(|| format!("write {name}"))?;
            eprintln!("xtask: wrote {name}");
        }
    }
    Ok(0)
}

struct Programs<'a> {
    workspace: &'a Workspace,
    directory: PathBuf,
    output: PathBuf,
    linker: PathBuf,
    architecture: Architecture,
}

impl<'a> Programs<'a> {
    fn new(workspace: &'a Workspace, architecture: Architecture) -> Result<Self> {
        let (directory, output) =
            (workspace.root.join("chock-ebpf"), workspace.target_directory.join("ebpf").join(architecture.name()));
        Ok(Self { workspace, directory: directory.join("programs"), output, linker: linker(workspace)?, architecture })
    }

    fn cargo(&self, subcommand: &str) -> Result<Command> {
        let cargo_home = std::env::var_os("CARGO_HOME").map(PathBuf::from);
        let cargo_home = cargo_home.or_else(|| Some(std::env::home_dir()?.join(".cargo"))).context("set HOME")?;
        let registries = fs::read_dir(cargo_home.join("registry/src")).into_iter().flatten().flatten();
        // BTF names each source file, and the object must not depend on where the files are.
        let remaps = registries.map(|registry| format!("--remap-path-prefix={}=/crates", registry.path().display()));
        let flags = [
            format!("-Clinker={}", self.linker.display()),
            "-Clink-arg=--btf".into(),
            "-Ctarget-cpu=v3".into(),
            format!("--cfg=bpf_target_arch=\"{}\"", self.architecture),
            format!("--remap-path-prefix={}=/chock", self.workspace.root.display()),
        ];
        let mut cargo = self.workspace.cargo();
        // From the root directory, cargo reads no configuration that happens to lie above the checkout.
        cargo.current_dir("/").args([subcommand, "--quiet", "--release", "--locked", "--target", TARGET]);
        cargo.arg("--manifest-path").arg(self.directory.join("Cargo.toml")).arg("--target-dir").arg(&self.output);
        cargo.env("RUSTC", RUSTC).env("RUSTC_BOOTSTRAP", "1").env("CARGO_INCREMENTAL", "0");
        cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.into_iter().chain(remaps).collect::<Vec<_>>().join("\x1f"));
        Ok(cargo)
    }

    fn build(&self) -> Result<Vec<u8>> {
        self.cargo("build")?.run()?;
        let (built, stripped) =
            (self.output.join(TARGET).join("release/chock-ebpf-programs"), self.output.join("object"));
        Command::new(Path::new(LLVM).join("bin/llvm-objcopy")).arg("--strip-debug").arg(built).arg(&stripped).run()?;
        fs::read(&stripped).with_context(|| format!("read {}", stripped.display()))
    }
}

/// `bpf-linker`, built once for each machine.
fn linker(workspace: &Workspace) -> Result<PathBuf> {
    let root = cache_directory()?.join(format!("bpf-linker-{LINKER_VERSION}"));
    let linker = root.join("bin/bpf-linker");
    if !linker.exists() {
        eprintln!("xtask: building bpf-linker {LINKER_VERSION} into {}", root.display());
        let path = std::env::join_paths(std::iter::once(Path::new(LLVM).join("bin")).chain(search_path()))?;
        let mut cargo = workspace.cargo();
        cargo.args(["install", "bpf-linker", "--version", LINKER_VERSION, "--locked", "--no-default-features"]);
        cargo.args(["--features", "llvm-22", "--root"]).arg(&root).env("LLVM_PREFIX", LLVM).env("PATH", path);
        // LLVM does all of its work, so optimising it would only make this build five times as long.
        cargo.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0").env("CARGO_PROFILE_RELEASE_LTO", "off");
        cargo.env("CARGO_PROFILE_RELEASE_DEBUG", "false").run()?;
    }
    Ok(linker)
}
