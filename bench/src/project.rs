//! A project to run in, and the command lines that run a program in it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::counts::{count, monitor_memory, proportional_memory};
use crate::{Contestant, peers, run_to_end};

const NOBODY: u32 = 65_534;
const FILES: usize = 100;
const SYSTEM_PATH: &str = "/usr/bin:/bin";

/// A directory of small files, and beside it a home directory and a place for chock's state.
pub struct Project {
    pub path: PathBuf,
    pub state: PathBuf,
    pub(crate) home: PathBuf,
    /// Whom commands run as, if not the caller.
    user: Option<u32>,
    _parent: TempDir,
}

impl Project {
    pub fn new() -> Result<Self> {
        let parent = TempDir::new()?;
        let [path, state, home] = ["project", "state", "home"].map(|name| parent.path().join(name));
        fs::create_dir(&path)?;
        fs::create_dir(&home)?;
        (0..FILES).try_for_each(|index| fs::write(path.join(index.to_string()), "content\n"))?;
        Ok(Self { path, state, home, user: None, _parent: parent })
    }

    /// Under root, hands all of it to an ordinary user, as whom its commands then run. Chock takes other steps as root.
    pub fn of_an_ordinary_user() -> Result<Self> {
        let mut project = Self::new()?;
        if rustix::process::geteuid().is_root() {
            // The build directory may be closed to that user.
            fs::copy(peers::find("chock").context("chock is not on PATH")?, project.path.with_file_name("chock"))?;
            run_to_end(
                Command::new("chown").args(["-R", &format!("{NOBODY}:{NOBODY}")]).arg(project.path.with_file_name("")),
            )?;
            project.user = Some(NOBODY);
        }
        Ok(project)
    }

    /// Runs `chock WORDS` under strace.
    pub fn counter(&self, words: &[&str]) -> impl FnOnce() -> Result<BTreeMap<String, u64>> + use<> {
        let (command, is_as_nobody) = (self.chock(words), self.user.is_some());
        move || count(&command, is_as_nobody.then_some("nobody"))
    }

    /// A program of the caller's PATH, started by a user who has only the system's programs. Chock would otherwise mount
    /// whichever toolchains this machine has, and no peer would.
    pub fn command(&self, program: &str) -> Result<Command> {
        let own_copy = Some(self.path.with_file_name(program)).filter(|copy| copy.is_file());
        let found = own_copy.or_else(|| peers::find(program));
        let mut command = Command::new(found.with_context(|| format!("{program} is not on PATH"))?);
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command.current_dir(&self.path).env_clear().env("PATH", SYSTEM_PATH).env("HOME", &self.home);
        Ok(command)
    }

    /// `chock WORDS`, with this project's state and the caller's guest image.
    pub fn chock(&self, words: &[&str]) -> Command {
        let mut chock = self.command("chock").unwrap_or_else(|_| Command::new("chock"));
        let own_cache = std::env::home_dir().map(|home| OsString::from(home.join(".cache")));
        chock.envs(std::env::var_os("XDG_CACHE_HOME").or(own_cache).map(|cache| ("XDG_CACHE_HOME", cache)));
        chock.envs(std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"CHOCK_")));
        chock.env("CHOCK_HOME", &self.state).args(words);
        chock
    }

    /// Fills the state with copies of one real run that changed nothing, and returns their directories.
    pub fn past_runs(&self, count: u32) -> Result<Vec<PathBuf>> {
        const FIRST: &str = "run-00000000";
        let ran = self.chock(&["run", "--name", FIRST, "--", "/bin/true"]).output()?;
        anyhow::ensure!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
        let first = self.state.join("sandboxes").join(FIRST);
        let record = fs::read_to_string(first.join("sandbox.json"))?;
        let mut runs = vec![first.clone()];
        for name in (1..count).map(|number| format!("run-{number:08x}")) {
            let run = first.with_file_name(&name);
            fs::create_dir(&run)?;
            fs::write(run.join("sandbox.json"), record.replace(FIRST, &name))?;
            for file in ["policy.toml", "audit.jsonl"] {
                fs::hard_link(first.join(file), run.join(file))?;
            }
            runs.push(run);
        }
        Ok(runs)
    }

    fn supervisor(&self, sandbox: &str) -> Result<String> {
        let socket = UnixStream::connect(self.state.join("sandboxes").join(sandbox).join("control"))?;
        Ok(rustix::net::sockopt::socket_peercred(socket)?.pid.as_raw_nonzero().to_string())
    }

    /// The PSS of all of a running sandbox's processes, in KiB.
    pub fn proportional_memory(&self, sandbox: &str) -> Result<u64> {
        proportional_memory(self.supervisor(sandbox)?)
    }

    /// `chock run OPTIONS -- COMMAND`, named by that command line.
    pub fn chock_run(&self, options: &[&str], command: &[&str]) -> Contestant<'static> {
        let words = [&["run"], options, &["--"], command].concat();
        Contestant::command(format!("chock {}", words.join(" ")), self.chock(&words))
    }
}

/// A sandbox that stays until this is dropped.
pub struct Staying(pub Project);

impl Staying {
    pub const NAME: &str = "bench";

    pub fn start(project: Project, options: &[&str]) -> Result<Self> {
        run_to_end(&mut project.chock(&[&["start", Self::NAME], options].concat())).map(|()| Self(project))
    }

    /// Times `chock COMMAND NAME WORDS`.
    pub fn chock(&self, command: &str, words: &[&str]) -> Result<Duration> {
        let began = Instant::now();
        run_to_end(&mut self.0.chock(&[&[command, Self::NAME], words].concat())).map(|()| began.elapsed())
    }

    pub fn run(&self, script: &str) -> Result<Duration> {
        self.chock("exec", &["--", "sh", "-c", script])
    }

    /// For a guest: as [`monitor_memory`].
    pub fn monitor_memory(&self) -> Result<u64> {
        let mut process = self.0.supervisor(Self::NAME)?;
        for _ in ["spawner", "launcher", "monitor"] {
            let children = fs::read_to_string(format!("/proc/{process}/task/{process}/children"))?;
            process = children.split_whitespace().next().context("there is no monitor")?.into();
        }
        monitor_memory(&process)
    }
}

impl Drop for Staying {
    fn drop(&mut self) {
        _ = self.chock("rm", &["--force"]);
    }
}
