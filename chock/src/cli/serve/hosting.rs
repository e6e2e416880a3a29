//! The sandboxes whose supervisor this process is. Each has its control socket, so the other commands reach it too.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread::JoinHandle;

use chock_common::lock;
use chock_policy::Name;

use super::messages::Opened;
use crate::cli::persistent::{self, Server};
use crate::error::{Error, Result};
use crate::home::Home;
use crate::policy::{Policy, Secrets};
use crate::protocol::{self, Reply, Request};
use crate::retention;
use crate::sandbox::Sandbox;
use crate::state::{self, Life, Stored};

/// More would only wait for each other, until a guest missed its deadline.
const AT_ONCE: usize = 4;

struct Hosted {
    server: Weak<Server>,
    /// Until somebody has waited for it. It gives the last notes.
    thread: Option<JoinHandle<Result<Vec<String>>>>,
    /// For its forks, and for its next start.
    secrets: Secrets,
    /// Nobody chose its name, so nobody will come back for it.
    is_passing: bool,
}

pub struct Hosting {
    pub home: Home,
    sandboxes: Mutex<BTreeMap<Name, Hosted>>,
}

/// Does `act` for each, a few at a time.
fn for_each<T: Sync, U: Send>(items: &[T], act: impl Fn(&T) -> U + Sync) -> Vec<U> {
    std::thread::scope(|scope| {
        let lanes: Vec<_> = items
            .chunks(items.len().div_ceil(AT_ONCE).max(1))
            .map(|lane| scope.spawn(|| lane.iter().map(&act).collect::<Vec<_>>()))
            .collect();
        lanes
            .into_iter()
            .flat_map(|lane| lane.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

fn describe(stored: &Stored) -> Result<Opened> {
    let Reply::Directory(directory) = protocol::exchange(stored, &Request::Directory)? else {
        return Err(protocol::unexpected());
    };
    Ok(Opened {
        sandbox: stored.record.name.to_string(),
        directory: directory.to_string_lossy().into(),
        notes: Vec::new(),
    })
}

/// The server's own directory means nothing to its client.
fn from_the_top(policy: Policy, secrets: Secrets) -> Policy {
    let directory = if policy.has_project() { policy.project.clone() } else { policy.directory.clone() };
    Policy { directory, secrets, ..policy }
}

impl Hosting {
    pub fn new(home: Home) -> Self {
        Self { home, sandboxes: Mutex::default() }
    }

    pub fn find(&self, name: &str) -> Result<Stored> {
        Stored::open(&self.home, &name.parse().map_err(Error::state)?)
    }

    fn host(&self, sandbox: Sandbox, secrets: Secrets, is_passing: bool) -> Result<Opened> {
        let (name, directory) = (sandbox.stored().record.name.clone(), sandbox.directory().to_string_lossy().into());
        let (notes, (ready, readied)) = (persistent::first_notes(&sandbox), mpsc::channel());
        let serve = move || persistent::host(sandbox, None, |server| ready.send(server).map_err(Error::state));
        let thread = crate::background::spawn("chock-sandbox", serve)?;
        let Ok(server) = readied.recv() else { return Err(join(thread).err().unwrap_or_else(protocol::unexpected)) };
        let opened = Opened { sandbox: name.to_string(), directory, notes };
        lock(&self.sandboxes).insert(name, Hosted { server, thread: Some(thread), secrets, is_passing });
        Ok(opened)
    }

    pub fn create(&self, policy: Policy, secrets: BTreeMap<String, String>) -> Result<Opened> {
        let (mut policy, is_passing) =
            (from_the_top(policy.clone(), Secrets(secrets)), policy.settings.name().is_none());
        if is_passing {
            policy.set("name", state::fresh_name()?.as_str())?;
        }
        let opened = self.host(Sandbox::create(&policy, true)?, policy.secrets.clone(), is_passing)?;
        Ok(Opened { notes: [policy.warnings(), opened.notes].concat(), ..opened })
    }

    fn resume(&self, mut stored: Stored, secrets: Secrets, is_passing: bool) -> Result<Opened> {
        let policy = from_the_top(stored.load_policy(self.home.clone())?, secrets);
        self.host(Sandbox::resume(&policy, &mut stored, None)?, policy.secrets, is_passing)
    }

    /// What this process knows of a sandbox that it runs or has run.
    fn known(&self, stored: &Stored) -> Option<(Option<Arc<Server>>, Secrets, bool)> {
        let sandboxes = lock(&self.sandboxes);
        sandboxes.get(&stored.record.name).map(|it| (it.server.upgrade(), it.secrets.clone(), it.is_passing))
    }

    pub fn attach(&self, stored: Stored, given: BTreeMap<String, String>) -> Result<Opened> {
        if stored.life() == Life::Running {
            return describe(&stored);
        }
        let (_, mut secrets, is_passing) = self.known(&stored).unwrap_or_default();
        secrets.0.extend(given);
        self.resume(stored, secrets, is_passing)
    }

    /// Also returns notes. If one of them does not start, none stays.
    pub fn fork(&self, parent: &Stored, tag: Option<&str>, count: usize) -> Result<(Vec<Opened>, Vec<String>)> {
        let names =
            (0..count.min(crate::fork::MAX_FORKS + 1)).map(|_| state::fresh_name()).collect::<Result<Vec<_>>>()?;
        let (server, secrets, _) = self.known(parent).unwrap_or_default();
        let (forks, notes) = match server {
            Some(server) => server.with_sandbox(|sandbox| sandbox.fork(tag, &names))?,
            None if parent.life() == Life::Running => {
                let notes = protocol::notes_of(parent, &Request::Fork(tag.map(Into::into), names.clone()))?;
                let forks = names.iter().map(|name| describe(&Stored::open(&self.home, name)?));
                return Ok((forks.collect::<Result<_>>()?, notes));
            }
            None => {
                (crate::fork::of_stopped(parent, &parent.load_policy(self.home.clone())?, tag, &names)?, Vec::new())
            }
        };
        let started: Result<_> =
            for_each(&forks, |fork| self.resume(fork.clone(), secrets.clone(), true)).into_iter().collect();
        if started.is_err() {
            for_each(&forks, |fork| self.remove(fork, true));
        }
        Ok((started?, notes))
    }

    /// Does nothing to a sandbox that another process runs.
    fn stop_own(&self, name: &Name) -> Result<Vec<String>> {
        let taken = lock(&self.sandboxes).get_mut(name).map(|hosted| (hosted.server.clone(), hosted.thread.take()));
        let Some((server, thread)) = taken else { return Ok(Vec::new()) };
        server.upgrade().inspect(|server| server.ask_to_stop());
        thread.map_or(Ok(Vec::new()), join)
    }

    pub fn stop(&self, stored: &Stored) -> Result<Vec<String>> {
        let notes = self.stop_own(&stored.record.name)?;
        persistent::stop(stored).map(|()| notes)
    }

    pub fn release(&self, name: &Name) -> Result<Vec<String>> {
        let notes = self.stop_own(name);
        let hosted = lock(&self.sandboxes).remove(name);
        if hosted.is_some_and(|hosted| hosted.is_passing)
            && let Some(stored) = Stored::find(&self.home, name)?
        {
            retention::make_a_finished_run(stored)?;
        }
        notes
    }

    pub fn release_all(&self) {
        let names: Vec<_> = lock(&self.sandboxes).keys().cloned().collect();
        for error in for_each(&names, |name| self.release(name)).into_iter().filter_map(Result::err) {
            crate::cli::say(error);
        }
    }

    pub fn remove(&self, stored: &Stored, force: bool) -> Result<Vec<String>> {
        self.stop(stored)?;
        let notes = persistent::remove(&self.home, &stored.record.name, force)?;
        lock(&self.sandboxes).remove(&stored.record.name);
        Ok(notes)
    }
}

fn join(thread: JoinHandle<Result<Vec<String>>>) -> Result<Vec<String>> {
    thread.join().unwrap_or_else(|_| Err(Error::state("the supervisor failed")))
}
