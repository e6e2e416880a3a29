//! `chock stop`, `rm` and `prune`.

use chock_common::Context as _;
use chock_policy::{Name, Timeout};
use rustix::process::{Signal, kill_process};

use crate::cli::say;
use crate::error::{Error, Result};
use crate::exit::REFUSED;
use crate::home::Home;
use crate::protocol::{self, Request};
use crate::state::{self, Life, Stored};
use crate::text::count;
use crate::{images, retention, workspace};

#[derive(Debug, clap::Args)]
pub struct Stop {
    /// The sandbox
    name: Name,
    /// End only this call or its jobs, and leave the sandbox running
    #[arg(long, value_name = "NUMBER")]
    call: Option<u32>,
}

pub fn stop(stored: &Stored) -> Result<()> {
    if stored.life() != Life::Running || protocol::exchange(stored, &Request::Stop).is_ok() {
        return stored.wait_until_stopped();
    }
    // A supervisor of any version understands a signal.
    let stopping = format_args!("stop sandbox {}", stored.record.name);
    let supervisor = rustix::net::sockopt::socket_peercred(protocol::connect(stored)?).doing(stopping)?.pid;
    kill_process(supervisor, Signal::TERM).doing(stopping)?;
    stored.wait_until_stopped()
}

impl Stop {
    pub fn perform(self) -> Result<u8> {
        let stored = Stored::open(&Home::find()?, &self.name)?;
        let Some(call) = self.call else { return stop(&stored).map(|()| 0) };
        protocol::exchange(&stored, &Request::Cancel(call)).map(|_| 0)
    }
}

#[derive(Debug, clap::Args)]
pub struct Remove {
    /// The sandboxes
    #[arg(required = true, value_name = "NAME")]
    names: Vec<Name>,
    /// Stop it if it runs, and drop checkpoints and changes that were never applied
    #[arg(long, short)]
    force: bool,
}

impl Remove {
    pub fn perform(self) -> Result<u8> {
        let home = Home::find()?;
        let remove_and_tell = |name| remove(&home, name, self.force).map(|notes| notes.iter().for_each(say));
        let failures = self.names.iter().filter_map(|name| remove_and_tell(name).err()).map(say).count();
        Ok(if failures == 0 { 0 } else { REFUSED })
    }
}

/// Returns what the user should hear.
pub fn remove(home: &Home, name: &Name, force: bool) -> Result<Vec<String>> {
    if state::remove_unrecorded(&state::sandboxes(home), name.as_str())? {
        return Ok(Vec::new());
    }
    let stored = Stored::open(home, name)?;
    if force {
        stop(&stored)?;
    }
    let lock = stored.lock()?;
    workspace::recover(&stored)?.into_iter().for_each(say);
    if !force && retention::still_holds_work(&stored, &lock) {
        let (holds, command) =
            if workspace::has_changes(&stored) { ("holds changes", "diff") } else { ("has checkpoints", "checkpoint") };
        return Err(Error::state(format_args!(
            "sandbox {name} {holds}; see them with `chock {command} {name}`, or drop them with `chock rm --force {name}`"
        )));
    }
    let ignored = workspace::only_ignored_files(&stored).unwrap_or(0);
    retention::remove(&stored, lock, say)?;
    let note = || format!("sandbox {name} is removed, with {} that git ignores", count(ignored, "file"));
    Ok(Vec::from_iter((ignored > 0).then(note)))
}

#[derive(Debug, clap::Args)]
pub struct Prune {
    /// Only those that started longer ago than this, such as 7d
    #[arg(long, value_name = "TIME")]
    older_than: Option<Timeout>,
    /// Also runs with checkpoints, or changes that were never applied
    #[arg(long, short)]
    force: bool,
}

impl Prune {
    pub fn perform(self) -> Result<u8> {
        let home = Home::find()?;
        let least_age = self.older_than.map(Timeout::duration).unwrap_or_default();
        let (mut removed, mut kept, mut ignored, mut status) = (0, 0, 0, 0);
        for stored in Stored::all(&home)?.iter().filter(|stored| !stored.record.persistent && stored.age() >= least_age)
        {
            let Some(lock) = stored.try_lock()? else { continue };
            if !self.force && retention::still_holds_work(stored, &lock) {
                kept += 1;
                continue;
            }
            let own_ignored = workspace::only_ignored_files(stored).unwrap_or(0);
            match retention::remove(stored, lock, say) {
                Ok(()) => (removed, ignored) = (removed + 1, ignored + own_ignored),
                Err(error) => {
                    say(error);
                    status = REFUSED;
                }
            }
        }
        let applies = workspace::prune(&home, least_age, &say)?;
        state::clear_doomed(&state::sandboxes(&home));
        state::frozen::remove_unclaimed(&home.state)?;
        let store = images::open_store(&home)?;
        if store.try_take_whole() {
            images::remove_garbage(&home, &store, |_| false)?;
        }
        // The index still has the names of the runs that are gone.
        state::Index::invalidate(&state::sandboxes(&home));
        say(format_args!("finished runs removed, with their logs: {removed}"));
        if ignored > 0 {
            say(format_args!("files that git ignores removed with them: {ignored}"));
        }
        if applies > 0 {
            say(format_args!("applies that can no longer be undone, as what they replaced is removed: {applies}"));
        }
        if kept > 0 {
            say(format_args!("runs kept because they hold changes or checkpoints: {kept}; `--force` drops those too"));
        }
        Ok(status)
    }
}
