//! What may be removed, and removing it. Nothing goes unless the user asks for it, by a command or with `keep-logs`.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use chock_policy::{Layer, Setting, Timeout};

use crate::checkpoint::CheckpointStore;
use crate::error::Result;
use crate::home::Home;
use crate::policy::{self, Policy};
use crate::state::{self, Index, Life, Lock, Stored};
use crate::workspace;

const LARGE_LOG_BYTES: u64 = 1 << 30;
const DAY: Duration = Duration::from_secs(86_400);
/// A sweep reads every sandbox's record, so it is made only this many times within the time that logs are kept.
const SWEEPS_PER_PERIOD: u32 = 10;

/// Whether removing the sandbox would lose changes that were not applied, or checkpoints. What cannot be read counts as
/// work.
pub fn holds_work(stored: &Stored) -> bool {
    workspace::has_changes(stored) || !CheckpointStore::of(stored).is_empty()
}

/// The same after a fresh look, which finds the changes that have reached the project by a patch or by hand.
pub fn still_holds_work(stored: &Stored, stopped: &Lock) -> bool {
    workspace::look_again(stored, stopped);
    holds_work(stored)
}

/// Whether this is a run that has ended and holds no work. `chock ls` shows those only with `--all`.
pub fn is_finished(stored: &Stored) -> bool {
    !stored.record.persistent && stored.life() == Life::Stopped && !holds_work(stored)
}

/// Removes the sandbox with all that it holds, and its log unless that is kept elsewhere. An interrupted apply is put
/// right first, and `say` hears of that.
pub fn remove(stored: &Stored, stopped: Lock, say: impl Fn(String)) -> Result<()> {
    workspace::recover(stored)?.into_iter().for_each(say);
    stored.remove(stopped)
}

/// Makes a stopped sandbox like a run that has ended. Unless it holds work, only its log stays.
pub fn make_a_finished_run(mut stored: Stored) -> Result<()> {
    // Somebody has started it again.
    let Some(lock) = stored.try_lock()? else { return Ok(()) };
    let is_empty = !holds_work(&stored) && !workspace::has_unfinished_apply(&stored);
    stored.record.persistent = false;
    if !is_empty {
        return stored.store_record(&lock);
    }
    let frozen = stored.record.lineage.as_mut().map(|it| std::mem::take(&mut it.layers)).unwrap_or_default();
    workspace::discard(&stored, &lock)?;
    stored.store_record(&lock)?;
    stored.unlist(&lock);
    state::frozen::give_up(&stored.state_directory(), &frozen, &stored.path)
}

/// Does the housekeeping for a sandbox that has stopped, and returns what the user should hear.
pub fn after_stop(policy: &Policy, stopped: &Stored, lock: &Lock) -> Option<String> {
    stopped.record_stop(lock);
    remove_expired(policy);
    let note = note_on_size(&policy.home, 0)?;
    is_due(&policy.home, "noted-size", DAY).then_some(note)
}

/// Says that the logs have grown large, if they have. The index does not count those of running sandboxes.
pub fn note_on_size(home: &Home, running_bytes: u64) -> Option<String> {
    let sandboxes = state::sandboxes(home);
    let bytes = Index::log_bytes(&sandboxes).ok()?.saturating_add(running_bytes);
    if bytes < LARGE_LOG_BYTES {
        return None;
    }
    Some(format!(
        "the logs in {} have grown to {} MiB; `chock prune --older-than 30d` removes those of old runs, \
         and the `keep-logs` key does so from then on",
        sandboxes.display(),
        bytes >> 20
    ))
}

fn time_since_written(path: &Path) -> Option<Duration> {
    path.metadata().ok()?.modified().ok()?.elapsed().ok()
}

/// Whether the chore of that name was last done more than `interval` ago. If so, it counts as done now.
fn is_due(home: &Home, chore: &str, interval: Duration) -> bool {
    let marker = Index::directory(&state::sandboxes(home)).join(chore);
    if time_since_written(&marker).is_some_and(|time| time < interval) {
        return false;
    }
    _ = File::create(marker);
    true
}

/// The `keep-logs` with which a past run was made. `None` if its policy cannot be read.
fn own_keep_logs(stored: &Stored) -> Option<Duration> {
    let layer = Layer::from_file(&stored.policy(), &fs::read(stored.policy()).ok()?, None).ok()?;
    let time = layer.entries().iter().rev().find_map(|entry| match entry.setting {
        Setting::KeepLogs(time) => Some(time),
        _ => None,
    });
    Some(time.map(Timeout::duration).unwrap_or_default())
}

/// Removes the finished runs that are older than `keep-logs`. Whatever fails here is tried again by a later run.
///
/// A flag or a project's file speaks for that project only. The user's own file speaks for the others too, except for
/// runs that asked to be kept longer.
fn remove_expired(policy: &Policy) {
    let Some((time, origin)) = policy.settings.keep_logs() else { return };
    let time = time.duration();
    let is_for_all = origin.file() == Some(&policy.home.config.join(policy::FILE_NAME));
    let chore = if is_for_all { "swept".into() } else { format!("swept-{}", state::project_key(&policy.project)) };
    if !is_due(&policy.home, &chore, DAY.min(time / SWEEPS_PER_PERIOD)) {
        return;
    }
    state::clear_doomed(&state::sandboxes(&policy.home));
    let has_expired = |stored: &Stored| {
        // A long run's log is as old as its last record.
        let age = time_since_written(&stored.log()).unwrap_or(Duration::MAX).min(stored.age());
        if age < time {
            return false;
        }
        stored.record.project == policy.project || is_for_all && own_keep_logs(stored).is_some_and(|own| own <= age)
    };
    for stored in Stored::all(&policy.home).unwrap_or_default() {
        if !has_expired(&stored) {
            continue;
        }
        let Some((stored, lock)) = stored.lock_if_unchanged() else { continue };
        // An interrupted apply is left for a command, since nobody would hear here how it was put right.
        if !stored.record.persistent && !holds_work(&stored) && !workspace::has_unfinished_apply(&stored) {
            _ = remove(&stored, lock, drop);
        }
    }
}

/// The sandboxes that `chock ls` shows, oldest first. Finished runs that it comes across are left out from then on.
pub fn unfinished(home: &Home) -> Result<Vec<Stored>> {
    let mut shown = Vec::new();
    for stored in Stored::listed(home)? {
        if !is_finished(&stored) {
            shown.push(stored);
        } else if let Some((stored, lock)) = stored.lock_if_unchanged()
            && !stored.record.persistent
            && !holds_work(&stored)
        {
            stored.unlist(&lock);
        }
    }
    Ok(shown)
}
