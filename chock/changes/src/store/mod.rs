//! The host's directory for one tree of one sandbox.
//!
//! | Entry | Holds |
//! |---|---|
//! | `set` | a guest's change set, or a copy of the changes in a workspace that is not on the disk yet |
//! | `ledger`, `base`, `shown` | the bases of the changes, the evidence for them, and what the user has reviewed |
//! | `journal` | an apply that is under way |
//! | `pinned/`, `objects/`, `heads` | git's state at the start |

mod inbox;
mod review;

use std::ffi::OsStr;
use std::fs::{DirBuilder, File};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use chock_common::Context as _;
use rustix::fs::FlockOperation;
use serde::{Deserialize, Serialize};

pub use self::inbox::{has_stored_set, receive, receive_nothing};
use crate::apply::{self, History, Recovery};
use crate::git::head::Heads;
use crate::git::pin::PINNED;
use crate::ledger::{self, Ledger};
use crate::review::Ignores;
use crate::set::ChangeSet;
use crate::stream::{self, Entry};
use crate::{
    Destination, Hidden, HideRules, Hider, Moment, RelativePath, Replicator, Repository, Result, Review, Workspace,
    export, tree,
};

/// A directory of the host that a sandbox has a throwaway copy of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Project {
    /// Canonical.
    pub root: PathBuf,
    /// Before the sandbox first read it.
    pub started: Moment,
    /// What was hidden at the latest start.
    pub hidden: Hidden,
    /// What was hidden at an earlier start. The sandbox may never have seen it, so its absence is no deletion.
    #[serde(default)]
    pub hidden_earlier: Hidden,
    /// What decides about the files that the host has made since.
    #[serde(default)]
    pub rules: HideRules,
    /// Set if `root` is the repository of a checkout elsewhere: where in it that checkout's `HEAD` is.
    /// Only commits come back from such a tree.
    pub head_file: Option<RelativePath>,
    /// The sandbox's name, which the refs for its commits get.
    pub sandbox: String,
}

impl Project {
    /// A tree in which nothing is hidden.
    pub fn new(root: PathBuf, started: Moment) -> Self {
        let (hidden, hidden_earlier, rules) = Default::default();
        Self { root, started, hidden, hidden_earlier, rules, head_file: None, sandbox: String::new() }
    }

    /// All that is hidden now. It searches the project, so it is asked only where a renamed directory could bring
    /// the host's later files along.
    pub fn hidden_now(&self) -> Result<Hidden> {
        let found = Hider::new(&self.root, &self.rules)?.start()?;
        Ok(self.hidden.paths().chain(found.paths()).cloned().collect())
    }
}

/// Exclusive access to the stored changes.
pub struct Store {
    path: PathBuf,
    pub(crate) directory: OwnedFd,
    pub(crate) project: Project,
    pub(crate) root: OwnedFd,
    pub(crate) ledger: Ledger,
    pub(crate) history: History,
    /// The store of the repository outside a linked worktree or a submodule.
    pub(crate) outer: Option<Box<Store>>,
    pinned: Option<OwnedFd>,
    heads: Heads,
    set: Option<ChangeSet>,
    recovery: Option<Recovery>,
}

fn lock(directory: &Path) -> Result<OwnedFd> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory).doing_to("create", directory.display())?;
    let file = File::open(directory).doing_to("open", directory.display())?;
    rustix::io::retry_on_intr(|| rustix::fs::flock(&file, FlockOperation::LockExclusive))
        .doing_to("lock", directory.display())?;
    Ok(file.into())
}

fn link_tree(from: &Path, to: &Path) -> std::io::Result<()> {
    let status = from.symlink_metadata()?;
    if !status.is_dir() {
        return std::fs::hard_link(from, to);
    }
    std::fs::create_dir(to)?;
    std::fs::set_permissions(to, status.permissions())?;
    std::fs::read_dir(from)?.try_for_each(|entry| entry.and_then(|it| link_tree(&it.path(), &to.join(it.file_name()))))
}

impl Store {
    /// Waits for other users of `directory`, then finishes or undoes an apply that was interrupted. `history` gets what
    /// applies replace.
    pub fn open(directory: &Path, project: Project, history: History) -> Result<Self> {
        let path = std::path::absolute(directory).doing_to("open", directory.display())?;
        let directory = lock(directory)?;
        let mut store = Self {
            root: tree::open_root(&project.root).doing_to("open", project.root.display())?,
            ledger: ledger::FORMAT.load(&directory)?.unwrap_or_default(),
            pinned: tree::if_present(tree::open_directory(&directory, PINNED.as_bytes())).doing_to("open", PINNED)?,
            heads: Heads::load(&directory)?,
            path,
            directory,
            project,
            history,
            outer: None,
            set: None,
            recovery: None,
        };
        store.recovery = apply::recover(&mut store, &mut || ())?;
        Ok(store)
    }

    /// Has reviews and applies take in the commits of the repository outside the project.
    pub fn attach(&mut self, repository: Store) {
        self.outer = Some(Box::new(repository));
    }

    /// Lets other processes at the store while a [`Diff`](crate::Diff) is written, which a pager can hold up for hours.
    /// Nothing may be stored after this.
    pub fn unlock(&self) {
        for store in std::iter::once(self).chain(self.outer.as_deref()) {
            _ = rustix::fs::flock(&store.directory, FlockOperation::Unlock);
        }
    }

    /// What opening did about an interrupted apply.
    pub fn recovery(&self) -> Option<&Recovery> {
        self.recovery.as_ref()
    }

    pub fn project(&self) -> &Project {
        &self.project
    }

    /// Lists the changes in a workspace on this host, to be used instead of the stored set. No content is copied.
    pub fn capture(&mut self, workspace: Workspace, max_bytes: u64) -> Result<()> {
        let hidden = match workspace {
            Workspace::Overlay(overlay) if overlay.has_renames()? => self.project.hidden_now()?,
            _ => self.project.hidden.clone(),
        };
        self.set = Some(export::list(workspace, &hidden, max_bytes)?);
        Ok(())
    }

    /// The same for a workspace that another process has [exported](crate::export) to `stream`.
    pub fn capture_exported(&mut self, stream: File) -> Result<()> {
        self.set = Some(ChangeSet::validate(stream)?);
        Ok(())
    }

    /// Gives a fork's new `directory` all that is known of this tree but the stored set and what was reviewed.
    pub fn copy_for_fork(&self, directory: &Path) -> Result<()> {
        let copy = lock(directory)?;
        for name in tree::names(&self.directory, b"").doing_to("list", self.path.display())? {
            let name = Path::new(OsStr::from_bytes(&name));
            let (from, to) = (self.path.join(name), directory.join(name));
            if name == Path::new(PINNED) {
                std::fs::create_dir(&to).doing_to("create", to.display())?;
                Replicator::new(directory).replicate(File::open(&from).doing_to("open", PINNED)?, name)?;
            } else if name != Path::new(stream::FORMAT.file_name) {
                // Git never changes an object, and each other file is only ever replaced whole.
                link_tree(&from, &to).doing_to("copy", from.display())?;
            }
        }
        ledger::FORMAT.save(&copy, &Ledger { reviewed: None, ..self.ledger.clone() })
    }

    /// Stores a copy of what was captured, less the files that git ignores, if that has at most `room` bytes. Says
    /// whether it did.
    pub fn save_copy(&self, room: u64) -> Result<bool> {
        // The commits come first, so that a cut in between leaves no files that are newer than they are.
        if let Some(outer) = &self.outer
            && !outer.save_copy(room)?
        {
            return Ok(false);
        }
        let Some(set) = &self.set else { return Ok(true) };
        let sandbox_index = |repository: &Repository| self.index_inside(repository);
        let mut ignores = Ignores::new(&self.project.root, &self.ledger.ignore_files, &sandbox_index);
        let (mut wanted, mut bytes, mut skipped) = (Vec::new(), 0u64, None);
        for (path, entry) in set.entries() {
            if skipped.is_some_and(|skipped| path.starts_with(skipped)) {
                continue;
            }
            if self.project.head_file.is_none() && ignores.ignores(path, matches!(entry, Entry::Directory { .. })) {
                skipped = Some(path);
                continue;
            }
            if let Entry::File { size, .. } = *entry {
                bytes = bytes.saturating_add(size);
            }
            wanted.push((path, entry));
        }
        if bytes <= room {
            stream::FORMAT.replace(&self.directory, |file| stream::write(set, wanted, file))?;
        }
        Ok(bytes <= room)
    }

    /// Removes the stored set, for a workspace that is on the disk itself.
    pub fn remove_copy(&self) -> Result<()> {
        self.outer.iter().try_for_each(|outer| outer.remove_copy())?;
        if has_stored_set(&self.path) { stream::FORMAT.remove(&self.directory) } else { Ok(()) }
    }

    /// Makes the changes of the stored set in a fresh workspace.
    pub fn unpack(&mut self, destination: Destination) -> Result<()> {
        self.load_set()?;
        self.set.as_ref().map_or(Ok(()), |set| destination.fill(set))
    }

    /// Reads the stored set, unless a workspace was captured.
    fn load_set(&mut self) -> Result<()> {
        if self.set.is_none() {
            let file = tree::if_present(tree::open_file(&self.directory, stream::FORMAT.file_name.as_bytes()));
            self.set = file.doing_to("open the", stream::FORMAT.what)?.map(ChangeSet::validate).transpose()?;
        }
        Ok(())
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
