//! Whether a stored sandbox runs, starting it again, and removing it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use chock_common::Context as _;
use serde::Serialize;

use super::{Index, Lock, RECORD, Stored};
use crate::error::{Error, Result};
use crate::files::{remove_tree, socket_address, write_atomically};
use crate::policy::Policy;

const CONTROL: &str = "control";
/// Another command may hold the lock for a moment, only to see whether the sandbox runs.
const LOCK_TRIES: u32 = 25;
const LOCK_PAUSE: Duration = Duration::from_millis(10);
/// What the name of a sandbox that is being removed starts with. No sandbox's own name can.
const DOOMED: &str = ".removing-";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Life {
    Running,
    Stopped,
    /// Its supervisor was killed. It starts again like one that was stopped.
    Crashed,
}

/// Clears what an interrupted removal left.
pub fn clear_doomed(sandboxes: &Path) {
    let is_doomed = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(DOOMED);
    for entry in fs::read_dir(sandboxes).into_iter().flatten().flatten().filter(is_doomed) {
        if let Ok(Some(_lock)) = super::lock(&entry.path()) {
            _ = remove_tree(&entry.path());
        }
    }
}

/// Removes the directory of a sandbox that a power cut caught before its record was on the disk. Says whether there was
/// one.
pub fn remove_unrecorded(sandboxes: &Path, name: &str) -> Result<bool> {
    let path = sandboxes.join(name);
    let Ok(Some(_lock)) = super::lock(&path) else { return Ok(false) };
    if !Stored::lacks_its_record(&path) {
        return Ok(false);
    }
    Index::track(sandboxes, || remove_tree(&path), |_, _| Ok(())).doing(format_args!("remove {}", path.display()))?;
    Ok(true)
}

impl Stored {
    pub fn control_socket(&self) -> PathBuf {
        self.path.join(CONTROL)
    }

    /// Calls `act` with an address of that socket which is short enough to bind or connect to.
    pub fn at_control_socket<T>(&self, act: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
        let directory = File::open(&self.path)?;
        act(socket_address(&directory, CONTROL))
    }

    pub fn detached_output(&self) -> PathBuf {
        self.path.join("output")
    }

    pub fn life(&self) -> Life {
        match File::open(&self.path).map(|directory| directory.try_lock_shared()) {
            Ok(Err(fs::TryLockError::WouldBlock)) => Life::Running,
            _ if self.control_socket().symlink_metadata().is_ok() => Life::Crashed,
            _ => Life::Stopped,
        }
    }

    /// Fails if the sandbox runs.
    pub fn lock(&self) -> Result<Lock> {
        for _ in 0..LOCK_TRIES {
            if let Some(lock) = self.try_lock()? {
                return Ok(lock);
            }
            std::thread::sleep(LOCK_PAUSE);
        }
        let name = &self.record.name;
        Err(Error::state(format_args!("sandbox {name} is running; `chock stop {name}` stops it")))
    }

    /// Blocks until the sandbox does not run.
    pub fn wait_until_stopped(&self) -> Result<()> {
        Ok(File::open(&self.path)
            .and_then(|directory| directory.lock_shared())
            .doing(format_args!("wait for sandbox {}", self.record.name))?)
    }

    /// Its root, home and checkpoints hold programs and processors' registers. Its log and changes are the same anywhere.
    pub fn check_architecture(&self) -> Result<()> {
        let (name, saved, here) = (&self.record.name, &self.record.architecture, std::env::consts::ARCH);
        if saved == here {
            return Ok(());
        }
        Err(Error::state(format_args!(
            "sandbox {name} was saved on {saved}, and cannot run on {here}; `chock log`, `chock diff` and `chock apply` \
             work here, or start a new sandbox"
        )))
    }

    /// Whether the sandbox may start again under `policy`. What its changes rest on cannot change.
    pub fn check_renewal(&self, policy: &Policy) -> Result<()> {
        self.check_architecture()?;
        let before = self.load_policy(policy.home.clone())?;
        let (old, new) = (before.settings.to_json(), policy.settings.to_json());
        let has_disk = self.disk().exists();
        let fixed =
            ["driver", "workspace", "in-place", "audit", "image", "user"].into_iter().chain(has_disk.then_some("disk"));
        let moved = (before.project != policy.project).then(|| ("project", before.project.display().to_string()));
        if let Some((key, value)) =
            fixed.filter(|key| old[key] != new[key]).map(|key| (key, old[key].to_string())).chain(moved).next()
        {
            let name = &self.record.name;
            return Err(Error::state(format_args!(
                "sandbox {name} exists, and its `{key}` is {value}, which cannot change; \
                 run `chock start {name}` with no flags, or choose another name"
            )));
        }
        Ok(())
    }

    /// Makes `policy`, under which it has started, the sandbox's own, and the sandbox one that stays.
    pub fn renew(&mut self, policy: &Policy, held: &Lock) -> Result<()> {
        self.store_policy(policy, held)?;
        self.record.persistent = true;
        self.record.untrusted_hides.clone_from(&policy.untrusted_hides);
        self.store_record(held)?;
        // The whole log is counted again when the sandbox stops.
        Index::update(self.parent(), |index| {
            index.count_log(0, self.own_log_bytes());
            index.list(self)
        });
        Ok(())
    }

    pub fn store_record(&self, _held: &Lock) -> Result<()> {
        let store = || write_atomically(&self.path.join(RECORD), &serde_json::to_vec_pretty(&self.record)?);
        Ok(store().doing_to("update", self.path.display())?)
    }

    /// Stores a policy that has got later grants.
    pub fn store_policy(&self, policy: &Policy, _held: &Lock) -> Result<()> {
        Ok(write_atomically(&self.policy(), policy.to_stored()?.as_bytes())
            .doing(format_args!("update {}", self.path.display()))?)
    }

    /// Locks a sandbox that was read some time ago, and reads it again. `None` if it runs, or if its name has passed to
    /// another sandbox.
    pub fn lock_if_unchanged(&self) -> Option<(Self, Lock)> {
        let lock = self.try_lock().ok()??;
        let now = Self::read(self.path.clone()).ok()?;
        (now.record.created == self.record.created).then_some((now, lock))
    }

    /// Tells the index that the sandbox has stopped.
    pub fn record_stop(&self, _held: &Lock) {
        // A run that was started again has become persistent since `self` was read.
        let is_finished =
            self.holds_only_its_log() && Self::read(self.path.clone()).is_ok_and(|now| !now.record.persistent);
        Index::update(self.parent(), |index| {
            index.count_log(self.own_log_bytes(), 0);
            if is_finished { index.unlist(self) } else { Ok(()) }
        });
    }

    /// Keeps a finished run out of [`Self::listed`]. Whatever gives it work again must call [`Index::invalidate`].
    pub fn unlist(&self, _held: &Lock) {
        Index::update(self.parent(), |index| index.unlist(self));
    }

    /// Removes the directory, whatever it holds.
    pub fn remove(&self, _stopped: Lock) -> Result<()> {
        // The name is free at once, and a crash leaves only something that the next pruning clears.
        let doomed = self.path.with_file_name(format!("{DOOMED}{}", super::fresh_name()?));
        let removing = format!("remove sandbox {}", self.record.name);
        let log_bytes = self.own_log_bytes();
        let rename = || {
            fs::rename(&self.path, &doomed)?;
            fs::remove_file(doomed.join(RECORD))
        };
        let forget = |index: &mut Index, renamed: &io::Result<()>| {
            if renamed.is_err() {
                return Err(io::ErrorKind::Other.into());
            }
            index.count_log(0, log_bytes);
            index.unlist(self)
        };
        Index::track(self.parent(), rename, forget).doing(&removing)?;
        // A large tree takes long to remove, so the index is locked again only for the last step.
        for entry in fs::read_dir(&doomed).doing(&removing)? {
            remove_tree(&entry.doing(&removing)?.path()).doing(&removing)?;
        }
        Index::track(self.parent(), || remove_tree(&doomed), |_, _| Ok(())).doing(removing)?;
        super::frozen::remove_unclaimed(&self.state_directory())
    }
}
