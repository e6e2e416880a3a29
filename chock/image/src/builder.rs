//! Compiling the guest kernel.

use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use chock_common::Context as _;

use crate::arch::Architecture;
use crate::cache::{self, Entry, Image};
use crate::config;
use crate::error::{Error, Result};
use crate::progress::Progress;

/// Where Debian's `linux-source-6.12` puts it.
pub const DEBIAN_SOURCE: &str = "/usr/src/linux-source-6.12.tar.xz";

/// Each with the Debian package that brings it.
const PROGRAMS: [(&str, &str); 10] = [
    ("bc", "bc"),
    ("bison", "bison"),
    ("flex", "flex"),
    ("gcc", "gcc"),
    ("make", "make"),
    ("objcopy", "binutils"),
    ("pahole", "dwarves"),
    ("python3", "python3"),
    ("tar", "tar"),
    ("xz", "xz-utils"),
];
const HEADERS: [(&str, &str); 2] = [("gelf.h", "libelf-dev"), ("zlib.h", "zlib1g-dev")];
/// The caller's settings for other kernel builds, by the start of their names. They would change ours unrecorded.
const IGNORED_VARIABLES: [&str; 9] =
    ["CROSS_COMPILE", "KAFLAGS", "KBUILD_", "KCFLAGS", "KCONFIG_", "KCPPFLAGS", "LLVM", "LOCALVERSION", "MAKEFLAGS"];
/// About how many files the configuration compiles. Only the progress bar depends on it.
const EXPECTED_OBJECTS: usize = 1200;
const WORK_PREFIX: &str = "work-";
const LOG_LINES_SHOWN: usize = 15;

#[derive(Clone, Debug, Default)]
pub struct BuildOptions {
    /// A tarball or a tree of Linux 6.12, which is left as it is. The default is [`DEBIAN_SOURCE`].
    pub source: Option<PathBuf>,
    /// The default is one for each processor.
    pub jobs: Option<NonZeroUsize>,
    /// Build even if the cache has a kernel from this source.
    pub force: bool,
    /// The default is [`cache_directory`](crate::cache_directory).
    pub cache: Option<PathBuf>,
    /// Another than this program's takes a cross compiler.
    pub architecture: Architecture,
}

/// Makes the image that [`Image::open`] finds from now on. A tarball is built once; a tree, which may have been
/// edited, every time.
pub fn build(options: &BuildOptions, mut progress: impl FnMut(Progress)) -> Result<Image> {
    let source = options.source.as_deref().unwrap_or(Path::new(DEBIAN_SOURCE));
    let unusable = |cause: io::Error| Error::Source { path: source.into(), cause: cause.to_string() };
    // Absolute, so that no tool takes it for an option or a remote host.
    let source = source.canonicalize().map_err(unusable)?;
    let identity = identify(&source).map_err(unusable)?;
    let cache = options.cache.clone().map_or_else(cache::cache_directory, Ok)?;
    fs::create_dir_all(&cache).doing_to("create", cache.display())?;
    let cache = cache.canonicalize().doing_to("find", cache.display())?;

    let _lock = lock(&cache, &mut progress).doing_to("lock", cache.display())?;
    remove_abandoned_work(&cache);
    let entry = Entry::new(&cache, identity, options.architecture);
    if !options.force && !source.is_dir() && entry.is_sound() {
        return entry.select();
    }
    check_tools()?;
    let work = tempfile::Builder::new()
        .prefix(WORK_PREFIX)
        .tempdir_in(&cache)
        .doing_to("create a directory in", cache.display())?;
    let (tree, staged) = (work.path().join("linux"), work.path().join("staged"));
    [&tree, &staged].into_iter().try_for_each(|path| fs::create_dir(path).doing_to("create", path.display()))?;
    let log_path = cache.join("build.log");
    let log = File::create(&log_path).doing_to("create", log_path.display())?;
    let kernel = KernelBuild { architecture: options.architecture, tree, log, log_path };

    progress(Progress::Unpacking);
    kernel.unpack(&source)?;
    let linux = linux_version(&kernel.tree).map_err(unusable)?;
    progress(Progress::Configuring);
    kernel.configure()?;
    let jobs = options.jobs.or_else(|| std::thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN);
    kernel.compile(jobs, &mut progress)?;
    kernel.strip_into(&staged.join(cache::KERNEL))?;
    entry.fill(&staged, linux)?;
    entry.select()
}

pub(crate) fn identify(source: &Path) -> io::Result<String> {
    if source.is_dir() {
        Ok(format!("tree of {}", linux_version(source)?))
    } else {
        Ok(format!("tarball {}", cache::hash_of(&File::open(source)?)?))
    }
}

fn linux_version(tree: &Path) -> io::Result<String> {
    let makefile = fs::read_to_string(tree.join("Makefile")).unwrap_or_default();
    let field = |name| makefile.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let fields: Option<Vec<_>> = ["VERSION =", "PATCHLEVEL =", "SUBLEVEL ="].into_iter().map(field).collect();
    fields.map(|fields| fields.join(".")).ok_or_else(|| io::Error::other("it has no Makefile that names a version"))
}

fn lock(cache: &Path, progress: &mut impl FnMut(Progress)) -> io::Result<File> {
    let file = File::create(cache.join("lock"))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            progress(Progress::Waiting);
            file.lock()?;
        }
        outcome => outcome?,
    }
    Ok(file)
}

fn check_tools() -> Result<()> {
    let succeeds = |command: &mut Command| {
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|end| end.success())
    };
    let programs = PROGRAMS.iter().filter(|(name, _)| !succeeds(Command::new(name).arg("--version")));
    let headers = HEADERS.iter().filter(|(name, _)| !succeeds(Command::new("gcc").args(["-E", "-include", name, "-"])));
    let missing: Vec<_> = programs.chain(headers).map(|(_, package)| *package).collect();
    if missing.is_empty() { Ok(()) } else { Err(Error::MissingTools(missing)) }
}

/// A build that was killed leaves gigabytes.
fn remove_abandoned_work(cache: &Path) {
    for entry in fs::read_dir(cache).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(WORK_PREFIX) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

struct KernelBuild {
    architecture: Architecture,
    tree: PathBuf,
    log: File,
    log_path: PathBuf,
}

impl KernelBuild {
    fn unpack(&self, source: &Path) -> Result<()> {
        if source.is_dir() {
            let options = ["--recursive", "--preserve=timestamps", "--reflink=auto", "--no-target-directory"];
            self.run(Command::new("cp").args(options).arg(source).arg("."), |_| {})
        } else {
            let options = ["--extract", "--strip-components=1", "--no-same-owner", "--file"];
            self.run(Command::new("tar").args(options).arg(source), |_| {})
        }
    }

    fn configure(&self) -> Result<()> {
        self.run(self.make().arg("tinyconfig"), |_| {})?;
        let (path, wanted) = (self.tree.join(".config"), self.architecture.kernel_configuration());
        let read = || fs::read_to_string(&path).doing_to("read", path.display());
        // The smallest configuration turns off the workarounds for processors' faults. Without their lines, they are on.
        let tiny: String = read()?.split_inclusive('\n').filter(|line| !line.contains("ERRATUM")).collect();
        fs::write(&path, tiny + &wanted).doing_to("write", path.display())?;
        self.run(self.make().arg("olddefconfig"), |_| {})?;
        let ignored = config::ignored_lines(&wanted, &read()?);
        if ignored.is_empty() { Ok(()) } else { Err(Error::Configuration(ignored)) }
    }

    fn compile(&self, jobs: NonZeroUsize, progress: &mut impl FnMut(Progress)) -> Result<()> {
        let (mut objects, mut linking) = (0, false);
        self.run(self.make().arg(format!("-j{jobs}")).arg("vmlinux"), |line| {
            if line.ends_with(" vmlinux.a") {
                linking = true;
                progress(Progress::Linking);
            } else if line.starts_with("  CC ") && !linking {
                objects += 1;
                progress(Progress::Compiling {
                    percent: u8::try_from(objects * 100 / EXPECTED_OBJECTS).unwrap_or(99).min(99),
                });
            }
        })
    }

    /// Leaves what the monitor boots. Either way keeps the BTF, which the tracer needs.
    fn strip_into(&self, target: &Path) -> Result<()> {
        match self.architecture {
            Architecture::X86_64 => {
                self.run(Command::new("objcopy").args(["--strip-debug", "vmlinux"]).arg(target), |_| {})
            }
            Architecture::Aarch64 => {
                self.run(self.make().arg("Image"), |_| {})?;
                Ok(fs::rename(self.tree.join("arch/arm64/boot/Image"), target).doing_to("write", target.display())?)
            }
        }
    }

    fn make(&self) -> Command {
        let mut make = make();
        make.env("ARCH", self.architecture.kernel_name()).env("CROSS_COMPILE", self.architecture.tool_prefix());
        make
    }

    fn run(&self, command: &mut Command, mut on_line: impl FnMut(&str)) -> Result<()> {
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        let shown = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
        let mut attempt = || {
            command.current_dir(&self.tree).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(self.log.try_clone()?);
            let mut child = command.spawn()?;
            for line in child.stdout.take().into_iter().flat_map(|out| BufReader::new(out).split(b'\n')).flatten() {
                let line = String::from_utf8_lossy(&line);
                // The log is a convenience, and the build is the first to notice a full disk.
                let _ = writeln!(&self.log, "{line}");
                on_line(&line);
            }
            child.wait()
        };
        if attempt().doing(format!("run `{shown}`"))?.success() {
            return Ok(());
        }
        let log = fs::read(&self.log_path).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let tail: Vec<_> = log.lines().skip(log.lines().count().saturating_sub(LOG_LINES_SHOWN)).collect();
        Err(Error::Tool { command: shown, log: self.log_path.clone(), tail: tail.join("\n") })
    }
}

fn make() -> Command {
    let mut make = Command::new("make");
    for (name, _) in std::env::vars_os() {
        if IGNORED_VARIABLES.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes())) {
            make.env_remove(name);
        }
    }
    // The kernel tells the sandbox who built it, and when.
    make.envs([
        ("KBUILD_BUILD_USER", "chock"),
        ("KBUILD_BUILD_HOST", "chock"),
        ("KBUILD_BUILD_TIMESTAMP", "1970-01-01"),
    ]);
    make
}
