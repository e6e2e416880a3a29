//! The host's directory for one tree of one sandbox: its change set, its ledger and the journal of an apply.

use std::fs::{DirBuilder, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use serde::{Deserialize, Serialize};

use crate::apply::{self, Recovery};
use crate::error::Context;
use crate::git::directories::GitDirectories;
use crate::git::ignored::IgnoreRules;
use crate::ledger::{self, Ledger};
use crate::set::ChangeSet;
use crate::stream::{self, Entry, MAX_ENTRIES, MAX_RECORD_BYTES};
use crate::{
    Commits, Error, Hidden, Moment, RelativePath, Repository, Result, Review, Workspace, export, review, tree,
};

/// A directory of the host that a sandbox has a throwaway copy of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Project {
    /// Canonical.
    pub root: PathBuf,
    /// Before the sandbox first read it.
    pub started: Moment,
    pub hidden: Hidden,
    /// Set if `root` is the repository of a checkout elsewhere: where in it that checkout's `HEAD` is.
    /// Only commits come back from such a tree.
    pub head_file: Option<RelativePath>,
    /// The sandbox's name, which the refs for its commits get.
    pub sandbox: String,
}

/// Exclusive access to the stored changes.
pub struct Store {
    path: PathBuf,
    pub(crate) directory: OwnedFd,
    pub(crate) project: Project,
    pub(crate) root: OwnedFd,
    pub(crate) ledger: Ledger,
    set: Option<ChangeSet>,
    recovery: Option<Recovery>,
}

/// Stores a stream from [`export`] in `directory`. One that is invalid or too large leaves the last one in place.
pub fn receive(directory: &Path, input: impl Read, max_bytes: u64) -> Result<()> {
    let ceiling = max_bytes.saturating_add(MAX_RECORD_BYTES + 2 * MAX_ENTRIES as u64);
    // The stream arrives under another name, so that a slow sandbox does not hold the store's lock.
    let incoming = crate::format::Format { file_name: "incoming", ..stream::FORMAT };
    let inbox = lock(&directory.join("inbox"))?;
    incoming.replace(&inbox, |file| {
        if io::copy(&mut input.take(ceiling.saturating_add(1)), file).during("receive the", incoming.what)? > ceiling {
            return Err(Error::Ceiling { what: "the change set's size", ceiling, remedy: "raise --disk" });
        }
        ChangeSet::validate(file.try_clone().during("read the", incoming.what)?).map(drop)
    })?;
    let store = File::open(directory).during("open", directory.display())?;
    rustix::fs::renameat(&inbox, incoming.file_name, &store, stream::FORMAT.file_name)
        .during("store the", incoming.what)?;
    store.sync_all().during("store the", incoming.what)
}

/// Stores that the sandbox has no changes any more.
pub fn receive_nothing(directory: &Path) -> Result<()> {
    let mut empty = Vec::new();
    stream::Writer::new(&mut empty, 0)?.finish()?;
    receive(directory, empty.as_slice(), 0)
}

fn lock(directory: &Path) -> Result<OwnedFd> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory).during("create", directory.display())?;
    let file = File::open(directory).during("open", directory.display())?;
    rustix::io::retry_on_intr(|| rustix::fs::flock(&file, FlockOperation::LockExclusive))
        .during("lock", directory.display())?;
    Ok(file.into())
}

impl Store {
    /// Waits for other users of `directory`, then finishes or undoes an apply that was interrupted.
    pub fn open(directory: &Path, project: Project) -> Result<Self> {
        let path = std::path::absolute(directory).during("open", directory.display())?;
        let directory = lock(directory)?;
        let root = tree::open_root(&project.root).during("open", project.root.display())?;
        let ledger = ledger::FORMAT.load(&directory)?.unwrap_or_default();
        let mut store = Self { path, directory, project, root, ledger, set: None, recovery: None };
        store.recovery = apply::recover(&mut store, &mut || ())?;
        Ok(store)
    }

    /// What opening did about an interrupted apply.
    pub fn recovery(&self) -> Option<&Recovery> {
        self.recovery.as_ref()
    }

    pub fn project(&self) -> &Project {
        &self.project
    }

    /// Exports a workspace that is on this host. Ignored directories, often the bulk, are read only if asked for.
    pub fn capture(&mut self, workspace: Workspace, with_ignored: bool, max_bytes: u64) -> Result<()> {
        let mut rules = IgnoreRules::new(&self.project.root, &self.ledger.ignore_files);
        let skips_ignored = !with_ignored && self.project.head_file.is_none();
        let mut is_ignored = |path: &RelativePath, is_directory| skips_ignored && rules.ignores(path, is_directory);
        self.set = None;
        stream::FORMAT.replace(&self.directory, |file| {
            export::export_except(workspace, &self.project.hidden, &mut is_ignored, max_bytes, file)
        })
    }

    /// Compares the stored change set with the project, and records the base of each change seen for the first time.
    pub fn review(&mut self, with_ignored: bool) -> Result<Review> {
        let file = tree::if_present(tree::open_file(&self.directory, stream::FORMAT.file_name.as_bytes()));
        let Some(file) = file.during("open the", stream::FORMAT.what)? else { return Ok(Review::default()) };
        let set = ChangeSet::validate(file)?;
        let root = self.root.as_fd();
        let git = GitDirectories::find(&set, root, self.project.head_file.is_some());
        let mut review = Review::default();
        if self.project.head_file.is_none() {
            let before = self.ledger.clone();
            review = review::compare(&set, (root, &self.project), &git, &mut self.ledger, with_ignored)?;
            if self.ledger != before {
                self.save_ledger()?;
            }
        }
        for directory in git.iter() {
            let head_file = self.head_file(directory)?;
            let mut commits =
                Commits::find(&set, (root, &self.project.root), directory, &head_file, &self.project.sandbox)?;
            commits.refs.retain(|name, id| self.ledger.imported.get(&(directory.clone(), name.clone())) != Some(id));
            if !commits.refs.is_empty() || commits.problem.is_some() {
                review.commits.push(commits);
            }
        }
        // Git rewrites its index when it merely looks at a checkout.
        let is_state = |path: &RelativePath| git.is_bookkeeping(path) && path.name() != b"index";
        review.has_git_state = set.entries().any(|(path, entry)| matches!(entry, Entry::File { .. }) && is_state(path));
        self.set = Some(set);
        Ok(review)
    }

    fn head_file(&self, git_directory: &RelativePath) -> Result<RelativePath> {
        match &self.project.head_file {
            Some(file) if git_directory.is_root() => Ok(file.clone()),
            _ => git_directory.join("HEAD"),
        }
    }

    /// Binds the next apply to what `review` shows.
    pub fn mark_reviewed(&mut self, review: &Review) -> Result<()> {
        let reviewed = Some(review.changes.iter().map(|change| (change.path.clone(), change.new.clone())).collect());
        if self.ledger.reviewed == reviewed {
            return Ok(());
        }
        self.ledger.reviewed = reviewed;
        self.save_ledger()
    }

    /// Notes that a stopped sandbox, whose changes were just reviewed, starts again and sees the project afresh.
    pub fn mark_restarted(&mut self, moment: Moment) -> Result<()> {
        self.ledger.restarted = Some(moment);
        self.save_ledger()
    }

    /// Fetches commits that [`Store::review`] found into the host's repository. No branch of the host moves.
    pub fn import(&mut self, commits: &Commits) -> Result<()> {
        // Forgotten first, so that a branch which gets its old name back is fetched again however this ends.
        self.ledger.imported.retain(|(directory, name), _| *directory != commits.directory || !commits.displaces(name));
        self.save_ledger()?;
        commits.import(self.set()?, &self.path.join("quarantine"))?;
        let refs = commits.refs.iter().map(|(name, id)| ((commits.directory.clone(), name.clone()), id.clone()));
        self.ledger.imported.extend(refs);
        self.save_ledger()
    }

    pub(crate) fn set(&self) -> Result<&ChangeSet> {
        self.set.as_ref().ok_or_else(|| stream::FORMAT.malformed("it has not been reviewed"))
    }

    pub(crate) fn repository(&self) -> Option<Repository> {
        Repository::enclosing(&self.project.root)
    }

    pub(crate) fn save_ledger(&self) -> Result<()> {
        ledger::FORMAT.save(&self.directory, &self.ledger)
    }
}
