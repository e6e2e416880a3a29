//! A project, a home and a state directory of a test's own, and the `chock` command pointed at them.

#![allow(dead_code, reason = "each test target uses a part of this module")]

pub mod image;
pub mod persistent;
pub mod processes;
pub mod random;
pub mod script;

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use chock_testkit::{Case, Need};
use serde_json::Value;

const NOBODY: u32 = 65_534;

/// A way to run chock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rig {
    /// The native driver, as whoever runs the tests.
    Native,
    /// The native driver as an ordinary user, when the tests run as root.
    User,
    /// The native driver on the lab's kernel, which has cgroup v2, an older Landlock and BPF LSM.
    Lab,
    Microvm,
}

pub const NATIVE: &[Rig] = &[Rig::Native, Rig::User];
pub const EVERY_RIG: &[Rig] = &[Rig::Native, Rig::User, Rig::Microvm];

/// One case for each rig.
pub fn on(
    rigs: &[Rig],
    name: &str,
    needs: &[Need],
    test: impl Fn(&Scene) -> Result<()> + Copy + Send + 'static,
) -> Vec<Case> {
    let case = |&rig: &Rig| {
        let need = match rig {
            Rig::Native => None,
            Rig::User => Some(Need::Root),
            Rig::Lab => Some(Need::CgroupV2),
            Rig::Microvm => Some(Need::Kvm),
        };
        let name = format!("{name}::{}", format!("{rig:?}").to_lowercase());
        Case::new(name, move || test(&Scene::new(rig)?)).needs(needs.iter().copied().chain(need))
    };
    rigs.iter().map(case).collect()
}

/// Marks cases whose guest runs a language runtime or a debugger, which takes an emulated lab minutes.
pub fn slow(cases: Vec<Case>) -> Vec<Case> {
    cases.into_iter().map(Case::slow_when_emulated).collect()
}

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Result<Self> {
        Ok(command.output().with_context(|| format!("cannot run {command:?}"))?.into())
    }

    /// The standard output of a run that succeeded.
    pub fn ok(self) -> Result<String> {
        ensure!(self.status == 0, "{self:#?}");
        Ok(self.stdout)
    }

    /// Checks the status, and that standard error has each of `words`.
    pub fn failed(self, status: i32, words: &[&str]) -> Result<Self> {
        ensure!(
            self.status == status && words.iter().all(|word| self.stderr.contains(word)),
            "expected {status} and {words:?}: {self:#?}"
        );
        Ok(self)
    }
}

pub struct Scene {
    pub rig: Rig,
    /// Holds the rest. Anything else in it is outside the sandbox.
    pub top: PathBuf,
    pub project: PathBuf,
    pub home: PathBuf,
    pub state: PathBuf,
    pub executable: PathBuf,
    _directory: tempfile::TempDir,
}

impl Scene {
    pub fn new(rig: Rig) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("chock-test-").tempdir()?;
        let top = directory.path().canonicalize()?;
        fs::set_permissions(&top, fs::Permissions::from_mode(0o755))?;
        let mut executable = PathBuf::from(env!("CARGO_BIN_EXE_chock"));
        if rig == Rig::User {
            // The build directory may be closed to that user. A copy made by this threaded process could stay busy.
            if fs::hard_link(&executable, top.join("chock")).is_err() {
                Ran::of(Command::new("cp").arg(&executable).arg(&top))?.ok()?;
            }
            executable = top.join("chock");
            std::os::unix::fs::chown(&top, Some(NOBODY), Some(NOBODY))?;
        }
        let [project, home, state] = ["project", "home", "state"].map(|name| top.join(name));
        let scene = Self { rig, top, project, home, state, executable, _directory: directory };
        scene.directory(&scene.project)?;
        scene.directory(&scene.home)?;
        Ok(scene)
    }

    pub fn driver(&self) -> &'static str {
        match self.rig {
            Rig::Native | Rig::User | Rig::Lab => "native",
            Rig::Microvm => "microvm",
        }
    }

    fn own(&self, path: &Path) -> Result<()> {
        let id = (self.rig == Rig::User).then_some(NOBODY);
        Ok(std::os::unix::fs::lchown(path, id, id)?)
    }

    /// Makes a directory that belongs to the rig's user. A relative path starts in the project.
    pub fn directory(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = self.project.join(path).components().collect::<PathBuf>();
        if !path.exists() {
            self.directory(path.parent().context("no parent")?)?;
            fs::create_dir(&path)?;
            self.own(&path)?;
        }
        Ok(path)
    }

    /// The same for a file.
    pub fn file(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.project.join(path);
        self.directory(path.parent().context("no parent")?)?;
        fs::write(&path, content)?;
        self.own(&path)?;
        Ok(path)
    }

    /// A program on the host, run in the project as the rig's user, with a plain environment.
    pub fn host(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.project).stdin(Stdio::null()).env_clear();
        command.env("PATH", "/usr/local/bin:/usr/bin:/bin").env("HOME", &self.home).env("CHOCK_HOME", &self.state);
        command.envs(std::env::vars_os().filter(|(name, _)| name == "CHOCK_TIME_SCALE" || name == "CHOCK_LOG"));
        // The guest image is the developer's, wherever the test's home is.
        let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        command
            .envs(cache.or_else(|| Some(std::env::home_dir()?.join(".cache"))).map(|cache| ("XDG_CACHE_HOME", cache)));
        if self.rig == Rig::User {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    pub fn chock(&self, arguments: &[&str]) -> Command {
        let mut command = self.host(&self.executable);
        command.args(arguments);
        command
    }

    /// The flags that choose the rig's driver. Later flags override them.
    pub fn driver_flags(&self) -> &'static [&'static str] {
        match self.rig {
            Rig::Native | Rig::User | Rig::Lab => &[],
            // A small guest boots faster.
            Rig::Microvm => &["--driver", "microvm", "--memory", "384m"],
        }
    }

    /// `chock run FLAGS -- sh -c SCRIPT`, not yet started.
    pub fn command(&self, flags: &[&str], script: &str) -> Command {
        self.chock(&[&["run"], self.driver_flags(), flags, &["--", "sh", "-c", script]].concat())
    }

    pub fn run(&self, flags: &[&str], script: &str) -> Result<Ran> {
        Ran::of(&mut self.command(flags, script))
    }

    /// The records of the sandbox that started last.
    pub fn log(&self) -> Result<Vec<Value>> {
        let mut logs = Vec::new();
        for sandbox in fs::read_dir(self.state.join("sandboxes"))? {
            if let Ok(text) = fs::read_to_string(sandbox?.path().join("audit.jsonl")) {
                logs.push(text.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?);
            }
        }
        logs.into_iter().max_by_key(|log| log.first().map(|first| first["time"].to_string())).context("there is no log")
    }
}

/// A path as a flag's value.
pub fn text(path: &Path) -> &str {
    path.to_str().expect("a test's paths are UTF-8")
}

/// Starts a command with all three streams piped, and waits for the first line that it prints.
pub fn spawn_until_ready(command: &mut Command) -> Result<Child> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let mut line = String::new();
    BufReader::with_capacity(1, child.stdout.as_mut().context("no output")?).read_line(&mut line)?;
    ensure!(!line.is_empty(), "it printed nothing: {:#?}", Ran::from(child.wait_with_output()?));
    Ok(child)
}

impl From<std::process::Output> for Ran {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { status: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}
