//! `chock fork`.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use chock_common::Context as _;
use chock_policy::Name;

use crate::cli::say;
use crate::driver;
use crate::error::{Error, Result};
use crate::home::Home;
use crate::protocol::Request;
use crate::state::{Life, Stored};
use crate::text::sample;

/// More would only wait for each other, until a guest missed its deadline.
const STARTED_AT_ONCE: usize = 4;

#[derive(Debug, clap::Args)]
pub struct Fork {
    /// The sandbox, and perhaps one of its checkpoints
    #[arg(value_name = "NAME[@TAG]")]
    source: String,
    /// A name for each copy
    #[arg(required = true, value_name = "NEW")]
    names: Vec<Name>,
}

impl Fork {
    pub fn perform(self) -> Result<u8> {
        let (name, tag) = self.source.split_once('@').map_or((&*self.source, None), |(name, tag)| (name, Some(tag)));
        let home = Home::find()?;
        let parent = Stored::open(&home, &name.parse().map_err(Error::state)?)?;
        if parent.life() == Life::Running {
            // Its supervisor starts them, as that has the variables which the secrets and the plan come from.
            return super::checkpoint::ask(&parent, &Request::Fork(tag.map(Into::into), self.names));
        }
        let policy = parent.load_policy(home)?;
        let forks = crate::fork::of_stopped(&parent, &policy, tag, &self.names)?;
        if tag.is_some() && driver::abilities(&policy).has_own_disk {
            say(format_args!("sandbox {name} is not running, so its forks get the checkpoint's files and no process"));
        }
        start_all(&forks, ".".as_ref())?.iter().for_each(say);
        Ok(0)
    }
}

/// Runs `chock start` for each, in `directory` if that is there. Returns what to tell the user.
pub(super) fn start_all(forks: &[Stored], directory: &Path) -> Result<Vec<String>> {
    let start = |fork: &Stored| {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("chock").args(["start", fork.record.name.as_str()]);
        command.current_dir(if directory.is_dir() { directory } else { "/".as_ref() });
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()
    };
    let (mut notes, mut failed) = (Vec::new(), Vec::new());
    for batch in forks.chunks(STARTED_AT_ONCE) {
        for (fork, child) in batch.iter().zip(batch.iter().map(start).collect::<Vec<_>>()) {
            let ended = child.and_then(|child| child.wait_with_output()).doing("start a fork")?;
            let (said, running) = (String::from_utf8_lossy(&ended.stderr), super::start::is_running(&fork.record.name));
            for line in said.lines().map(|line| line.strip_prefix("chock: ").unwrap_or(line)) {
                if line != running && !notes.iter().any(|known| known == line) {
                    notes.push(line.to_owned());
                }
            }
            failed.extend((!ended.status.success()).then_some(&fork.record.name));
        }
    }
    if !failed.is_empty() {
        let (names, cause) = (sample(failed.iter()), notes.last().map_or("", String::as_str));
        return Err(Error::state(format_args!(
            "these forks are made, and did not start: {names}; `chock start` tries again: {cause}"
        )));
    }
    notes.push(format!("these forks are running: {}", sample(forks.iter().map(|fork| &fork.record.name))));
    Ok(notes)
}
