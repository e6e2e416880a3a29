//! The lab: a QEMU machine that sees the host's files, and in which KVM, BPF LSM and cgroup v2 work on any host.
//!
//! It runs on the host's KVM where that has hardware behind it and can nest. Otherwise, or if KVM or BPF LSM then fails
//! to come up, it runs on QEMU's emulator, which provides AMD-V anywhere. Its first line says which. On KVM it has two
//! processors. Emulated it has one, because with two, QEMU 7.2 crashes a kernel that patches its own code. The file
//! server runs as root, through `sudo` if need be.
//!
//! | Inside | Is |
//! |---|---|
//! | `/` | the host's tree over virtio-fs, read-only on both sides; it cannot be id-mapped, so put projects in `/tmp` |
//! | `/usr`, `/etc`, `/var/lib` | with `--userland`, or for another architecture, those of a Debian release |
//! | `/tmp`, `/run` | empty tmpfs; the checkout, and any path that is an argument, stay in view |
//! | `$CHOCK_LAB_OUTPUT` | the one writable host directory: `target/lab`, or `--output` |
//! | cgroup | the root group of v2, with memory, pids and cpu enabled for its children |
//! | `/dev/kvm`, `/dev/net/tun` | open to every user |
//! | modules | those listed below; nothing loads on demand |
//! | `PATH` | the release programs, then the caller's, or the userland's |
//! | `CHOCK_HOME`, `XDG_CACHE_HOME` | writable and temporary; the cache shows the host's guest image to every user |
//! | `CHOCK_LAB` | `emulated` or `kvm` |
//! | `CHOCK_TIME_SCALE` | 10 or 2; chock and the tests multiply their deadlines by it |
//! | `CHOCK_GUEST_KERNEL` | the cached `vmlinux`, for the monitor's own tests |
//!
//! `HOME`, `TERM`, `LANG` and the caller's `CHOCK_*` and `RUST*` variables pass through.

pub mod init;
mod kernel;
mod machine;
mod message;
pub mod share;
mod userland;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use chock_image::{Architecture, Image};

use self::kernel::Kernel;
pub use self::kernel::Series;
pub use self::machine::host_runs_guests;
use self::machine::{Engine, Machine, Parts};
use self::message::Job;
pub use self::message::Program;
use crate::packages::{self, Purpose};
use crate::process::search_path;
use crate::workspace::{Executable, Workspace};

/// Besides KVM's. Nothing is loaded on demand, since the host's `modprobe` knows nothing of the lab's kernel.
const MODULES: [&str; 8] = ["overlay", "tun", "veth", "loop", "nft_chain_nat", "nft_nat", "nft_redir", "nft_ct"];
/// The caller's variables that reach the job, by the start of their names.
const INHERITED: [&str; 7] = ["CHOCK_", "HOME", "LANG", "NO_COLOR", "RUST", "CARGO_HOME", "TERM"];
const GUEST_KERNEL: &str = "CHOCK_GUEST_KERNEL";
const MAX_LABS: usize = 4;
const DEFAULT_DEADLINE_SECONDS: u64 = 1800;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: crate::cross::Target,
    /// Show this Debian release in place of the host's system
    #[arg(long, value_name = "RELEASE")]
    userland: Option<String>,
    /// Use the release programs as they are
    #[arg(long)]
    no_build: bool,
    /// Build this test target and run it, with COMMAND as its arguments
    #[arg(long, value_name = "NAME")]
    test: Vec<String>,
    /// The one host directory that the command can write, named by CHOCK_LAB_OUTPUT [default: target/lab]
    #[arg(long, value_name = "DIRECTORY")]
    output: Option<PathBuf>,
    /// End the command after this long, with status 124
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_DEADLINE_SECONDS)]
    deadline: u64,
    #[arg(last = true, required_unless_present = "test")]
    command: Vec<OsString>,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let workspace = Workspace::for_architecture(arguments.target.arch)?;
    if !arguments.no_build {
        workspace.build_programs()?;
    }
    let mut lab = Lab::new(&workspace);
    lab.deadline = Duration::from_secs(arguments.deadline);
    lab.userland = arguments.userland.or(lab.userland);
    lab.output = arguments.output.unwrap_or(lab.output);
    if arguments.test.is_empty() {
        return lab.run(vec![Program { words: arguments.command, directory: env::current_dir()? }]);
    }
    let tests = workspace.build_executables("test", &arguments.test)?;
    lab.run(tests.iter().map(|test| Program::of(test, &arguments.command)).collect())
}

impl Program {
    pub fn of(executable: &Executable, arguments: &[OsString]) -> Self {
        let words = [&[executable.path.clone().into()], arguments].concat();
        Self { words, directory: executable.directory.clone() }
    }
}

pub struct Lab<'a> {
    workspace: &'a Workspace,
    pub output: PathBuf,
    pub deadline: Duration,
    pub environment: BTreeMap<OsString, OsString>,
    pub series: Series,
    /// For the lab's kernel.
    pub boot_arguments: &'static str,
    pub needs_image: bool,
    /// A Debian release to show in place of the host's system.
    pub userland: Option<String>,
    /// Directories for the `PATH`, after the release programs.
    pub more_programs: Vec<PathBuf>,
}

impl<'a> Lab<'a> {
    pub fn new(workspace: &'a Workspace) -> Self {
        let is_inherited = |name: &str| INHERITED.iter().any(|start| name.starts_with(start));
        Self {
            workspace,
            output: workspace.target_directory.join("lab"),
            deadline: Duration::from_secs(DEFAULT_DEADLINE_SECONDS),
            environment: env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_inherited)).collect(),
            series: Series::default(),
            boot_arguments: "",
            needs_image: true,
            userland: workspace.is_foreign().then(|| userland::FOREIGN_RELEASE.into()),
            more_programs: Vec::new(),
        }
    }

    /// An emulated lab has one processor, so this gives `work` a lab for each of the host's, with its number from 1
    /// and their count.
    pub fn side_by_side<T: Send>(
        workspace: &'a Workspace,
        work: impl Fn(Self, usize, usize) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        // First, so that they do not each fetch it.
        Self::new(workspace).parts()?;
        let (work, labs) = (&work, std::thread::available_parallelism().map_or(1, usize::from).min(MAX_LABS));
        std::thread::scope(|scope| {
            let started: Vec<_> =
                (1..=labs).map(|number| scope.spawn(move || work(Self::new(workspace), number, labs))).collect();
            started.into_iter().map(|lab| lab.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
        })
    }

    /// Fetches and builds whatever is missing.
    fn parts(&self) -> Result<Parts> {
        let architecture = self.workspace.architecture;
        let emulator = if architecture == Architecture::X86_64 { Purpose::X86Lab } else { Purpose::ArmLab };
        packages::ensure(&[Purpose::Lab, emulator])?;
        if self.needs_image && !self.environment.contains_key(OsStr::new(GUEST_KERNEL)) {
            crate::image::ensure(architecture)?;
        }
        Ok(Parts {
            architecture,
            kernel: Kernel::get(self.series, architecture)?,
            boot_arguments: self.boot_arguments,
            init: self.workspace.xtask()?,
            userland: self.userland.as_ref().map(|release| userland::get(release, architecture)).transpose()?,
        })
    }

    /// Boots once and runs all the programs. The status is that of the first to fail.
    pub fn run(&self, programs: Vec<Program>) -> Result<u8> {
        let parts = self.parts()?;
        let began = Instant::now();
        let start = |engine| Machine::start(engine, &parts, self.job(engine, &parts.kernel, &programs)?);
        let host_kvm = if self.workspace.is_foreign() { None } else { Engine::host_kvm() };
        let (machine, how) = match host_kvm.map(start) {
            Some(Ok(machine)) => (machine, "on the host's KVM"),
            Some(Err(error)) => {
                eprintln!("lab: {error:#}");
                (start(Engine::Emulator)?, "emulated, as it failed on the host's KVM")
            }
            None => (start(Engine::Emulator)?, "emulated, as the host has no KVM that can nest"),
        };
        eprintln!("lab: up in {:.1} s, {how}", began.elapsed().as_secs_f32());
        machine.finish(self.deadline)
    }

    fn job(&self, engine: Engine, kernel: &Kernel, programs: &[Program]) -> Result<Job> {
        fs::create_dir_all(&self.output).with_context(|| format!("create {}", self.output.display()))?;
        let output = self.output.canonicalize()?;
        let system = if self.userland.is_some() { userland::PATH.map(PathBuf::from).into() } else { search_path() };
        let path = [vec![self.workspace.release_directory()], self.more_programs.clone(), system].concat();
        let images = chock_image::cache_directory()?;

        let mut environment = self.environment.clone();
        let kind = if engine == Engine::Emulator { "emulated" } else { "kvm" };
        environment.entry("CHOCK_TIME_SCALE".into()).or_insert_with(|| engine.time_scale().to_string().into());
        if let Ok(image) = Image::open_for(self.workspace.architecture, &images) {
            let inside = Path::new(init::IMAGES).join(image.kernel_path().strip_prefix(&images)?);
            environment.entry(GUEST_KERNEL.into()).or_insert(inside.into());
        }
        environment.extend([
            ("PATH".into(), env::join_paths(&path)?),
            ("CHOCK_LAB".into(), kind.into()),
            ("CHOCK_LAB_OUTPUT".into(), output.clone().into()),
            ("CHOCK_HOME".into(), init::STATE.into()),
            ("XDG_CACHE_HOME".into(), init::CACHE.into()),
        ]);

        let Workspace { root, target_directory, build_directory, .. } = self.workspace;
        let named = self.environment.values().chain(programs.iter().flat_map(|program| &program.words));
        let keep = [root, target_directory, build_directory]
            .into_iter()
            .chain(&path)
            .chain(programs.iter().map(|program| &program.directory))
            .map(PathBuf::as_path)
            .chain(named.map(Path::new).filter(|path| path.is_absolute()))
            .filter_map(|path| path.canonicalize().ok());
        Ok(Job {
            programs: programs.to_vec(),
            modules: kernel.modules(&[&[engine.kvm_module()], MODULES.as_slice()].concat())?,
            // Sorted, so that a directory is mounted before what is beneath it.
            keep: keep.collect::<BTreeSet<_>>().into_iter().collect(),
            environment: environment.into_iter().collect(),
            output,
            images,
            since_epoch: Duration::ZERO,
        })
    }
}
