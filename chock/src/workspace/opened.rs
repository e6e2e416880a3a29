//! A sandbox's changes, opened for review or to be applied.

use std::fs::File;

use chock_changes::{Moment, Omission, Outcome, RelativePath, Review, Store};

use super::layers::{Layers, inherited};
use super::{Flag, Form, Record, durable, open_store};
use crate::error::{Error, Result};
use crate::state::Stored;
use crate::text::{count, sample};

pub struct Opened {
    stored: Stored,
    record: Record,
    max_bytes: u64,
    is_at_rest: bool,
    /// The project's, with that of the repository outside a linked worktree or a submodule attached.
    pub store: Store,
    pub review: Review,
    /// Keeps the sandbox from starting meanwhile.
    _lock: Option<File>,
}

/// One tree's workspace, if the host has one that can be trusted.
fn layers_of(stored: &Stored, record: &Record, tree: usize, with_inherited: bool) -> Option<Layers> {
    if record.has_lost_its_layer(stored) {
        return None;
    }
    Layers::within(&stored.layer(), record, tree, if with_inherited { inherited(stored, tree) } else { Vec::new() })
}

/// Each tree's store has the changes of its workspace. Without one, it has the set that it stores.
fn captured(stored: &Stored, record: &Record, max_bytes: u64, with_inherited: bool) -> Result<Store> {
    let of_tree = |tree: usize| -> Result<Store> {
        let project = record.trees.get(tree).ok_or_else(|| Error::state("the sandbox's record names no project"))?;
        let mut store = open_store(stored, tree, project)?;
        if let Some(layers) = layers_of(stored, record, tree, with_inherited) {
            layers.capture(&mut store, stored, max_bytes)?;
        }
        Ok(store)
    };
    let mut store = of_tree(0)?;
    if record.trees.len() > 1 {
        store.attach(of_tree(1)?);
    }
    Ok(store)
}

fn all_captured(stored: &Stored, record: &Record, max_bytes: u64) -> Result<Store> {
    // The stored set of a fork has only its own changes, which are nothing to go by alone.
    if record.has_lost_its_layer(stored) && !inherited(stored, 0).is_empty() {
        let name = &stored.record.name;
        return Err(Error::state(format_args!(
            "the host went down while sandbox {name} ran; `chock start {name}` brings back what reached the disk"
        )));
    }
    captured(stored, record, max_bytes, true)
}

impl Opened {
    /// `None` if the sandbox has no copy of the project. Of a guest, this has what it last sent.
    pub fn open(stored: &Stored, with_ignored: bool, max_bytes: u64) -> Result<Option<Self>> {
        let Some(record) = Record::read(stored)? else { return Ok(None) };
        if record.form == Form::InPlace && record.is_untouched(stored) {
            return Ok(None);
        }
        Self::read(stored, record, with_ignored, max_bytes).map(Some)
    }

    /// The same, and a sandbox that is not running stays so until this is dropped.
    pub fn open_to_apply(stored: &Stored, with_ignored: bool, max_bytes: u64) -> Result<Option<Self>> {
        // Shared, because the holder of the exclusive lock is taken for a running supervisor.
        let lock = File::open(&stored.path).ok().filter(|directory| directory.try_lock_shared().is_ok());
        let opened = Self::open(stored, with_ignored, max_bytes)?;
        Ok(opened.map(|opened| Self { is_at_rest: lock.is_some(), _lock: lock, ..opened }))
    }

    /// For the holder of the sandbox's lock, while nothing runs.
    pub(super) fn at_rest(stored: &Stored, max_bytes: u64) -> Result<Self> {
        let record = Record::read(stored)?.ok_or_else(|| Error::state("the sandbox's workspace is gone"))?;
        Ok(Self { is_at_rest: true, ..Self::read(stored, record, false, max_bytes)? })
    }

    fn read(stored: &Stored, record: Record, with_ignored: bool, max_bytes: u64) -> Result<Self> {
        let mut store = all_captured(stored, &record, max_bytes)?;
        // A file that was set aside would run by itself whether git ignores it or not.
        let review = store.review(with_ignored || record.form == Form::InPlace)?;
        Ok(Self { stored: stored.clone(), record, max_bytes, is_at_rest: false, store, review, _lock: None })
    }

    /// Records the base of every change of a sandbox that starts again at `moment`.
    pub(super) fn mark_restarted(stored: &Stored, record: &Record, max_bytes: u64, moment: Moment) -> Result<()> {
        let mut store = all_captured(stored, record, max_bytes)?;
        store.review_files(false)?;
        Ok(store.mark_restarted(moment)?)
    }

    pub(super) fn first_conflict(stored: &Stored, record: &Record, max_bytes: u64) -> Result<Option<RelativePath>> {
        let review = all_captured(stored, record, max_bytes)?.review_files(false)?;
        Ok(review.changes().find(|change| change.conflict).map(|change| change.path.clone()))
    }

    /// Stores a copy of the changes in a layer that is not on the disk. Says whether there was room for it.
    pub(super) fn save_copy(stored: &Stored, record: &Record, max_bytes: u64) -> Result<bool> {
        // What a fork has inherited is on the disk.
        let store = captured(stored, record, max_bytes, false)?;
        durable::flush_records(stored)?;
        Ok(store.save_copy(durable::room_for_a_copy(stored))?)
    }

    /// Whether a guest may have changes that it has not sent.
    pub fn is_behind(&self) -> bool {
        Flag::Behind.is_set(&self.stored)
    }

    /// Whether a power cut has left only the last stored copy of the changes.
    pub fn has_lost_its_layer(&self) -> bool {
        self.record.has_lost_its_layer(&self.stored)
    }

    /// Makes sure that an apply takes no files from under the sandbox, and that it can be recovered after a power cut.
    pub fn make_ready_to_apply(&mut self) -> Result<()> {
        self.make_independent()?;
        if self.is_at_rest {
            return self.flush();
        }
        // After a cut, a copy from before the apply would look like changes that revert it.
        if self.record.form.has_layer()
            && !self.store.save_copy(durable::room_for_a_copy(&self.stored)).unwrap_or(false)
        {
            self.store.remove_copy()?;
        }
        durable::flush_records(&self.stored)
    }

    /// Gets the changes of a sandbox that is at rest onto the disk.
    pub(super) fn flush(&self) -> Result<()> {
        super::flush_at_rest(&self.stored, &self.record)?;
        if self.record.form.has_layer() && !self.has_lost_its_layer() {
            self.store.remove_copy()?;
        }
        Ok(())
    }

    /// An overlay's renamed directory still rests on the project's files, which an apply would move.
    pub(super) fn make_independent(&mut self) -> Result<()> {
        let (stored, record) = (&self.stored, &self.record);
        let layers = layers_of(stored, record, 0, true);
        let on_host = layers.as_ref().map(Layers::has_renames).transpose()?;
        if let (Some(layers), Some(true), true) = (&layers, on_host, self.is_at_rest) {
            durable::mark_in_use(stored)?;
            layers.detach_renames(&record.trees[0].hidden_now()?)?;
            layers.capture(&mut self.store, stored, self.max_bytes)?;
        } else if on_host.unwrap_or_else(|| record.form == Form::Guest && Flag::Renames.is_set(stored)) {
            let name = &stored.record.name;
            let first = if self.is_at_rest { format!("`chock start {name}` and ") } else { String::new() };
            return Err(Error::state(format_args!(
                "sandbox {name} has renamed a directory, which can be applied only after a clean stop; run {first}`chock stop {name}`"
            )));
        }
        Ok(())
    }

    /// Notes whether `chock rm` and pruning may take the sandbox, once `applied` is in the project.
    pub fn settle(&self, applied: &Outcome) -> Result<()> {
        let Review { commits, stranded, ignored_files, .. } = &self.review;
        let has_work = applied.applied.len() < self.review.changes().count()
            || applied.commits.len() < commits.len()
            || !stranded.is_empty()
            || self.is_behind()
            || super::has_unflushed_work(&self.stored, &self.record);
        if has_work || !self.is_at_rest {
            return Flag::Settled.set(&self.stored, false);
        }
        Flag::Settled.set_because(&self.stored, ignored_files.to_string().as_bytes())
    }

    /// One line on what the sandbox holds. `None` if that is nothing at all.
    pub(super) fn summary(&self) -> Option<String> {
        let (name, review) = (&self.stored.record.name, &self.review);
        if self.is_behind() {
            let why = super::why_behind(&self.stored);
            return Some(format!(
                "the guest ended before it sent its changes{why}; `chock start {name}` starts it again"
            ));
        }
        let paths = review.changes().count();
        let what = match (paths, !review.commits.is_empty()) {
            _ if review.is_empty() && !super::has_unflushed_work(&self.stored, &self.record) => return None,
            (0, false) if review.has_work() => {
                let paths = sample(review.stranded.iter());
                return Some(format!(
                    "sandbox {name} holds {paths}, which an apply leaves out; see `chock diff {name}`"
                ));
            }
            (0, false) if review.ignored_files > 0 => {
                return Some(format!("sandbox {name} holds only files that git ignores; `chock rm {name}` removes it"));
            }
            (0, false) => return Some(format!("sandbox {name} holds nothing to apply; `chock rm {name}` removes it")),
            (0, true) => "commits".to_owned(),
            (_, false) => count(paths, "changed path"),
            (_, true) => format!("commits and {}", count(paths, "changed path")),
        };
        let held = if self.record.form == Form::InPlace { " --held" } else { "" };
        Some(format!("sandbox {name} holds {what}; see `chock diff {name}{held}`, then `chock apply {name}{held}`"))
    }

    /// A note for each reason that something was left out.
    pub fn omissions(&self) -> Vec<String> {
        use Omission::{Hidden, Ignored, Special, TooDeep, TooLarge};
        let note = |reason: Omission| {
            let paths = self.review.omitted.iter().filter(|(_, why)| *why == reason).map(|(path, _)| path);
            let remedy = if reason == Ignored { "; --ignored includes such files" } else { "" };
            Some(sample(paths))
                .filter(|paths| !paths.is_empty())
                .map(|paths| format!("left out, as {}: {paths}{remedy}", reason.reason()))
        };
        [Ignored, Hidden, Special, TooLarge, TooDeep].into_iter().filter_map(note).collect()
    }
}
