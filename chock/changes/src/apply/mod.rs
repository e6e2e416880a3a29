//! Bringing changes into the project: all of the chosen ones, or none.

mod journal;
mod plan;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;

use rustix::fs::FlockOperation;
use rustix::io::Errno;

pub use journal::Recovery;

use crate::error::Context;
use crate::git::ignored::IGNORE_FILE;
use crate::{Change, Moment, RelativePath, Result, Review, State, Store, tree};
use journal::Journal;

/// Which changes to apply.
#[derive(Clone, Copy, Debug, Default)]
pub struct Choice<'a> {
    /// None means every change that is not held back.
    pub paths: &'a [RelativePath],
    /// Leave out what the project changed too, where otherwise nothing would be applied.
    pub skip_conflicts: bool,
}

/// What became of the changes among the chosen paths.
#[derive(Debug, Default)]
pub struct Outcome<'a> {
    pub applied: Vec<&'a Change>,
    pub held: Vec<&'a Change>,
    pub conflicts: Vec<&'a Change>,
}

/// Called between any two effects on disk. Tests crash there.
type Checkpoint<'a> = &'a mut dyn FnMut();

impl Store {
    /// Applies changes of the latest [`Store::review`].
    pub fn apply<'a>(&mut self, review: &'a Review, choice: Choice) -> Result<Outcome<'a>> {
        self.apply_in_steps(review, choice, &mut || ())
    }

    fn apply_in_steps<'a>(
        &mut self,
        review: &'a Review,
        choice: Choice,
        checkpoint: Checkpoint,
    ) -> Result<Outcome<'a>> {
        let _lock = self.lock_project()?;
        let (outcome, changes) = plan::choose(self, review, choice)?;
        if changes.is_empty() {
            return Ok(outcome);
        }
        for change in changes.iter().filter(|change| change.path.name() == IGNORE_FILE.as_bytes()) {
            let content = || tree::read(&self.root, change.path.as_bytes(), u64::MAX).unwrap_or_default();
            self.ledger.ignore_files.entry(change.path.parent()).or_insert_with(content);
        }
        let mut quiet: BTreeSet<_> =
            changes.iter().map(|change| change.path.parent()).chain([RelativePath::ROOT]).collect();
        let since = self.ledger.restarted.unwrap_or(self.project.started);
        quiet.retain(|path| self.last_change(path).is_none_or(|changed| self.ledger.is_quiet(path, changed, since)));
        quiet.extend(changes.iter().filter(|change| change.new == State::Directory).map(|change| change.path.clone()));
        let mut journal = Journal::new(self, &changes)?;
        if let Err(error) = journal.carry_out(self, checkpoint) {
            return Err(match journal.conclude(self, checkpoint) {
                Ok(Recovery::RolledBack { set_aside }) if !set_aside.is_empty() => error.leaving_aside(&set_aside),
                Ok(_) => error,
                // The journal stays for the next attempt.
                Err(undoing) => error.not_undone(&undoing),
            });
        }
        journal.conclude(self, checkpoint)?;
        // Until the project has all that was reviewed, the next apply stays bound to it.
        if outcome.applied.len() == review.changes().count() {
            self.ledger.reviewed = None;
        }
        for directory in quiet {
            self.ledger.applied_in.extend(self.last_change(&directory).map(|changed| (directory, changed)));
        }
        self.save_ledger().map(|()| outcome)
    }

    fn last_change(&self, path: &RelativePath) -> Option<Moment> {
        Some(tree::status(&self.root, path.as_bytes()).ok()??.changed())
    }

    /// Keeps out applies of other sandboxes.
    fn lock_project(&self) -> Result<OwnedFd> {
        let root = tree::open_directory(&self.root, b"").during("open", self.project.root.display())?;
        match rustix::io::retry_on_intr(|| rustix::fs::flock(&root, FlockOperation::LockExclusive)) {
            // NFS cannot lock a directory. Each step still checks what it replaces.
            Ok(()) | Err(Errno::BADF | Errno::NOLCK) => Ok(root),
            Err(error) => Err(error).during("lock", self.project.root.display()),
        }
    }
}

pub(crate) fn recover(store: &mut Store, checkpoint: Checkpoint) -> Result<Option<Recovery>> {
    let Some(journal) = Journal::load(store)? else { return Ok(None) };
    let _lock = store.lock_project()?;
    journal.conclude(store, checkpoint).map(Some)
}
