//! A sandbox's changes, opened for review or to be applied.

use std::fs::File;
use std::os::fd::AsFd;

use chock_changes::{Commits, Moment, Mounter, Omission, Overlay, Review, Store, Workspace};

use super::{Flag, Form, Record, layer, store};
use crate::error::{Doing, Error, Result};
use crate::state::Stored;
use crate::text::{count, sample};

pub struct Opened {
    stored: Stored,
    form: Form,
    is_at_rest: bool,
    pub project: Tree,
    /// The repository outside a linked worktree or a submodule. Only commits come back from it.
    pub repository: Option<Tree>,
    /// Keeps the sandbox from starting meanwhile.
    _lock: Option<File>,
}

pub struct Tree {
    pub store: Store,
    pub review: Review,
}

/// Calls `act` with one tree's workspace, if the host has it.
fn with_workspace<T>(
    stored: &Stored,
    form: Form,
    (number, store): (usize, &mut Store),
    act: impl FnOnce(&mut Store, Workspace) -> chock_changes::Result<T>,
) -> Result<Option<T>> {
    let layer = layer(&stored.layer(), number);
    let open = |path: &std::path::Path| File::open(path).doing(format_args!("open {}", path.display()));
    let mounter = match form {
        Form::Guest | Form::GuestOverCopy => return Ok(None),
        Form::Copy => {
            let (root, records) = (open(&layer.join("copy"))?, open(&layer)?);
            return Ok(Some(act(store, Workspace::Copy { root: root.as_fd(), records: records.as_fd() })?));
        }
        _ if !layer.join("upper").exists() => return Ok(None),
        Form::UserOverlay => Mounter::User,
        Form::RootOverlay => Mounter::Root,
    };
    let (upper, lower) = (open(&layer.join("upper"))?, open(&store.project().root)?);
    Ok(Some(act(store, Workspace::Overlay(Overlay { upper: upper.as_fd(), lower: lower.as_fd(), mounter }))?))
}

impl Opened {
    /// `None` if the sandbox has no copy of the project. Of a guest, this has what it last sent.
    pub fn open(stored: &Stored, with_ignored: bool, max_bytes: u64) -> Result<Option<Self>> {
        let Some(record) = Record::read(stored)? else { return Ok(None) };
        let mut opened = Self::read(stored, record, with_ignored, max_bytes)?;
        opened.is_at_rest = false;
        Ok(Some(opened))
    }

    /// The same, and a sandbox that is not running stays so until this is dropped.
    pub fn open_to_apply(stored: &Stored, with_ignored: bool, max_bytes: u64) -> Result<Option<Self>> {
        // Shared, because the holder of the exclusive lock is taken for a running supervisor.
        let lock = File::open(&stored.path).ok().filter(|directory| directory.try_lock_shared().is_ok());
        Ok(Self::open(stored, with_ignored, max_bytes)?.map(|opened| Self {
            is_at_rest: lock.is_some(),
            _lock: lock,
            ..opened
        }))
    }

    /// For the holder of the sandbox's lock, while nothing runs.
    pub(super) fn at_rest(stored: &Stored, max_bytes: u64) -> Result<Self> {
        let record = Record::read(stored)?.ok_or_else(|| Error::state("the sandbox's workspace is gone"))?;
        Self::read(stored, record, false, max_bytes)
    }

    fn read(stored: &Stored, Record { form, trees, .. }: Record, with_ignored: bool, max_bytes: u64) -> Result<Self> {
        let mut trees = trees.into_iter().enumerate().map(|(number, project)| -> Result<Tree> {
            let mut store = Store::open(&store(stored, number), project)?;
            with_workspace(stored, form, (number, &mut store), |store, it| store.capture(it, with_ignored, max_bytes))?;
            Ok(Tree { review: store.review(with_ignored)?, store })
        });
        let project = trees.next().ok_or_else(|| Error::state("the sandbox's record names no project"))??;
        let repository = trees.next().transpose()?;
        Ok(Self { stored: stored.clone(), form, is_at_rest: true, project, repository, _lock: None })
    }

    fn trees(&self) -> impl Iterator<Item = &Tree> {
        std::iter::once(&self.project).chain(&self.repository)
    }

    pub fn commits(&self) -> impl Iterator<Item = &Commits> {
        self.trees().flat_map(|tree| &tree.review.commits)
    }

    /// Whether a guest may have changes that it has not sent.
    pub fn is_behind(&self) -> bool {
        Flag::Behind.is_set(&self.stored)
    }

    /// Makes sure that an apply will not take files from under the sandbox, as one of a renamed directory would.
    pub fn make_independent(&mut self) -> Result<()> {
        let is_at_rest = self.is_at_rest;
        let has_renames =
            with_workspace(&self.stored, self.form, (0, &mut self.project.store), |store, it| match it {
                Workspace::Overlay(overlay) if is_at_rest => {
                    overlay.detach_renames(&store.project().hidden).map(|()| false)
                }
                Workspace::Overlay(overlay) => overlay.has_renames(),
                Workspace::Copy { .. } => Ok(false),
            })?;
        if has_renames.unwrap_or_else(|| self.form == Form::Guest && Flag::Renames.is_set(&self.stored)) {
            let name = &self.stored.record.name;
            let first = if is_at_rest { format!("`chock start {name}` and ") } else { String::new() };
            return Err(Error::state(format_args!(
                "sandbox {name} has renamed a directory, which can be applied only after a clean stop; run {first}`chock stop {name}`"
            )));
        }
        Ok(())
    }

    pub(super) fn mark_restarted(&mut self, moment: Moment) -> Result<()> {
        Ok(self.project.store.mark_restarted(moment)?)
    }

    /// Lets `chock rm` and pruning take a sandbox that is at rest, now that all it changed is in the project. What
    /// was too large or too deep to come back has no other copy.
    pub fn mark_applied(&self) -> Result<()> {
        let has_more =
            self.project.review.omitted.iter().any(|(_, why)| matches!(why, Omission::TooLarge | Omission::TooDeep));
        Flag::Applied.set(&self.stored, self.is_at_rest && !self.is_behind() && !has_more)
    }

    /// One line on what the sandbox holds. `None` if that is nothing at all.
    pub(super) fn summary(&self) -> Option<String> {
        let name = &self.stored.record.name;
        if self.is_behind() {
            let why = super::why_behind(&self.stored);
            return Some(format!(
                "the guest ended before it sent its changes{why}; `chock start {name}` starts it again"
            ));
        }
        let Review { omitted, .. } = &self.project.review;
        let paths = self.project.review.changes().count();
        let what = match (paths, self.commits().next().is_some()) {
            _ if self.trees().all(|tree| tree.review.is_empty()) => return None,
            (0, false) if !omitted.is_empty() && omitted.iter().all(|(_, why)| *why == Omission::Ignored) => {
                return Some(format!(
                    "sandbox {name} holds only files that git ignores; `chock rm --force {name}` removes it"
                ));
            }
            (0, false) => {
                return Some(format!("sandbox {name} holds nothing to apply; `chock rm --force {name}` removes it"));
            }
            (0, true) => "commits".to_owned(),
            (_, false) => count(paths, "changed path"),
            (_, true) => format!("commits and {}", count(paths, "changed path")),
        };
        Some(format!("sandbox {name} holds {what}; see `chock diff {name}`, then `chock apply {name}`"))
    }

    /// A note for each reason that something was left out.
    pub fn omissions(&self) -> Vec<String> {
        use Omission::{Hidden, Ignored, Special, TooDeep, TooLarge};
        let note = |reason: Omission| {
            let paths = self.project.review.omitted.iter().filter(|(_, why)| *why == reason).map(|(path, _)| path);
            let remedy = if reason == Ignored { "; --ignored includes such files" } else { "" };
            Some(sample(paths))
                .filter(|paths| !paths.is_empty())
                .map(|paths| format!("left out, as {}: {paths}{remedy}", reason.reason()))
        };
        [Ignored, Hidden, Special, TooLarge, TooDeep].into_iter().filter_map(note).collect()
    }
}
