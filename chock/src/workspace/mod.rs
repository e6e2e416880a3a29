//! The project's files: how a sandbox gets them, and how its changes get back.
//!
//! A sandbox has a throwaway copy of one or two trees: the project and, for a linked worktree or a submodule, the
//! repository outside it. In the sandbox's directory:
//!
//! | Entry | Holds |
//! |---|---|
//! | `workspace.json` | the [`Record`] of those trees |
//! | `layer/`, `layer/git/` | each tree's `upper` directory or real `copy`, where the host has one |
//! | `changes/0/`, `changes/1/` | each tree's change set and what the host knows about it |
//! | `unflushed/` | layers that a power cut has spoilt |

mod applies;
mod durable;
mod edits;
mod follow;
pub mod forking;
mod git;
mod hiding;
mod hints;
mod in_place;
mod inbox;
mod layers;
mod litter;
mod live;
mod maintenance;
mod mounts;
mod obstacles;
mod opened;
mod prepare;
mod saved;
mod session;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use chock_changes::{Mounter, Outcome, Project, Recovery, Store};
use chock_common::Context as _;
use serde::{Deserialize, Serialize};

pub use self::applies::{last_applied, prune, undo};
pub use self::edits::HostEdits;
pub use self::hiding::default_origin;
pub use self::hints::Hint;
pub use self::layers::EXPORTER;
pub use self::mounts::Setup;
pub use self::opened::Opened;
pub use self::saved::{COPIER, copy_layers, exchange_layers, expect_earlier_changes};
pub use self::session::{CallInProgress, Session};
use crate::error::{Error, Result, printable};
use crate::files::{read_versioned, remove_tree, write_atomically, write_unflushed};
use crate::state::{Life, Lock, Stored, kept_in};

/// From version 2 on, a layer is [marked](durable) with whether it is on the disk.
const FORMAT_VERSION: u32 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Record {
    version: u32,
    form: Form,
    /// The project comes first.
    trees: Vec<Project>,
    /// What the real copies took up when they were made. It does not count against the disk limit.
    copied_bytes: u64,
}

/// Where the changes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Form {
    UserOverlay,
    RootOverlay,
    Copy,
    /// On the guest's disk, over the project.
    Guest,
    /// On the guest's disk, over a copy that the host made.
    GuestOverCopy,
    /// In the project itself. Only the self-running files that were set aside are in an upper directory.
    InPlace,
}

/// Files in `changes/`, which say something by being there.
#[derive(Clone, Copy)]
enum Flag {
    /// The guest may have changes that the host has not been sent. It holds the cause, if the guest gave one.
    Behind,
    /// The guest has a renamed directory that still rests on the project.
    Renames,
    /// The sandbox has no work that exists nowhere else, and has not run since. It holds the number of ignored files.
    Settled,
    /// It is a fork that has yet to start, so it goes on with its parent's view of the project.
    Forked,
}

impl Form {
    fn is_in_guest(self) -> bool {
        matches!(self, Self::Guest | Self::GuestOverCopy)
    }

    /// Whether calls write to a directory of the host's, with nothing waiting for the disk.
    fn has_layer(self) -> bool {
        matches!(self, Self::UserOverlay | Self::RootOverlay | Self::Copy)
    }

    fn mounter(self) -> Option<Mounter> {
        match self {
            Self::UserOverlay | Self::InPlace => Some(Mounter::User),
            Self::RootOverlay => Some(Mounter::Root),
            Self::Copy | Self::Guest | Self::GuestOverCopy => None,
        }
    }

    fn has_copy(self) -> bool {
        matches!(self, Self::Copy | Self::GuestOverCopy)
    }
}

impl Record {
    fn path(stored: &Stored) -> PathBuf {
        stored.path.join("workspace.json")
    }

    /// `None` if the sandbox has changed nothing, or a power cut came before anything of it was stored.
    fn read(stored: &Stored) -> Result<Option<Self>> {
        match read_versioned(&Self::path(stored), FORMAT_VERSION) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => Ok(read.map(Some).doing(format_args!("read {}", Self::path(stored).display()))?),
        }
    }

    fn write(&self, stored: &Stored) -> Result<()> {
        let writing = format!("write {}", Self::path(stored).display());
        Ok(write_atomically(&Self::path(stored), &serde_json::to_vec(self).doing(&writing)?).doing(writing)?)
    }

    fn write_unflushed(&self, stored: &Stored) -> Result<()> {
        let writing = format!("write {}", Self::path(stored).display());
        Ok(write_unflushed(&Self::path(stored), &serde_json::to_vec(self).doing(&writing)?).doing(writing)?)
    }

    /// Whether the layer may have lost writes to a power cut.
    fn has_lost_its_layer(&self, stored: &Stored) -> bool {
        self.form.has_layer() && self.version >= 2 && !durable::is_whole(stored)
    }

    /// Whether it is plain, without a search, that nothing was written.
    fn is_untouched(&self, stored: &Stored) -> bool {
        let is_untouched = |tree| match self.form {
            _ if self.has_lost_its_layer(stored) && chock_changes::has_stored_set(&store(stored, tree)) => false,
            Form::UserOverlay | Form::RootOverlay | Form::InPlace => {
                let mut uppers =
                    layers::inherited(stored, tree).into_iter().chain([layer(&stored.layer(), tree).join("upper")]);
                uppers.all(|upper| match fs::File::open(upper) {
                    Ok(upper) => chock_changes::is_unchanged(upper).unwrap_or(false),
                    Err(error) => error.kind() == ErrorKind::NotFound,
                })
            }
            Form::Guest | Form::GuestOverCopy => {
                !Flag::Behind.is_set(stored) && !chock_changes::has_stored_set(&store(stored, tree))
            }
            Form::Copy => false,
        };
        (0..self.trees.len()).all(is_untouched) && !unflushed(stored).exists()
    }
}

impl Flag {
    fn path(self, stored: &Stored) -> PathBuf {
        changes(stored).join(match self {
            Self::Behind => "behind",
            Self::Renames => "renames",
            Self::Settled => "applied",
            Self::Forked => "forked",
        })
    }

    fn is_set(self, stored: &Stored) -> bool {
        self.path(stored).exists()
    }

    fn set(self, stored: &Stored, is_set: bool) -> Result<()> {
        if is_set {
            return self.set_because(stored, b"");
        }
        match fs::remove_file(self.path(stored)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => Ok(removed
                .and_then(|()| fs::File::open(changes(stored))?.sync_all())
                .doing(format_args!("update {}", self.path(stored).display()))?),
        }
    }

    fn set_because(self, stored: &Stored, cause: &[u8]) -> Result<()> {
        crate::home::create_private(&changes(stored))?;
        Ok(write_atomically(&self.path(stored), cause).doing(format_args!("update {}", self.path(stored).display()))?)
    }
}

/// Why the guest did not send its last changes, as an aside in a sentence. It is empty if the guest did not say.
pub fn why_behind(stored: &Stored) -> String {
    match fs::read(Flag::Behind.path(stored)) {
        Ok(cause) if !cause.is_empty() => {
            format!(" (the guest says: {})", printable(&String::from_utf8_lossy(&cause), 4096))
        }
        _ => String::new(),
    }
}

fn layer(top: &Path, tree: usize) -> PathBuf {
    if tree == 0 { top.into() } else { top.join(chock_wire::changes::REPOSITORY_LAYER) }
}

fn changes(stored: &Stored) -> PathBuf {
    stored.path.join("changes")
}

fn store(stored: &Stored, tree: usize) -> PathBuf {
    changes(stored).join(tree.to_string())
}

/// The same for the sandbox whose layer is, or will be, `top_layer`.
fn store_beside(top_layer: &Path, tree: usize) -> PathBuf {
    top_layer.with_file_name("changes").join(tree.to_string())
}

fn unflushed(stored: &Stored) -> PathBuf {
    stored.path.join("unflushed")
}

fn open_store(stored: &Stored, tree: usize, project: &Project) -> Result<Store> {
    durable::use_reserve(stored);
    let history = applies::history(&stored.state_directory(), &stored.record.name);
    Ok(Store::open(&store(stored, tree), project.clone(), history)?)
}

/// Whether a power cut has left files that no review shows, and of which the user may want to save some.
fn has_unflushed_work(stored: &Stored, record: &Record) -> bool {
    record.has_lost_its_layer(stored) || unflushed(stored).exists()
}

/// Gets the workspace of a sandbox in which nothing runs onto the disk.
fn flush_at_rest(stored: &Stored, record: &Record) -> Result<()> {
    if !record.form.has_layer() || record.has_lost_its_layer(stored) || durable::is_flushed(stored) {
        return durable::flush_records(stored);
    }
    durable::flush_layer(stored)?;
    durable::mark_flushed(stored)
}

/// How many ignored files the sandbox has, if those are all that removing it would lose.
pub fn only_ignored_files(stored: &Stored) -> Option<usize> {
    // The first release left this file empty, and did not count stashes and tags as work.
    fs::read_to_string(Flag::Settled.path(stored)).ok()?.parse().ok()
}

/// Whether the sandbox may hold work that exists nowhere else. A record that cannot be read counts as such.
pub fn has_changes(stored: &Stored) -> bool {
    let is_clear = |record: Record| only_ignored_files(stored).is_some() || record.is_untouched(stored);
    !Record::read(stored).is_ok_and(|record| record.is_none_or(is_clear))
}

/// Looks again at a stopped sandbox that may hold work, which may since have reached the project in another way.
pub fn look_again(stored: &Stored, _stopped: &Lock) {
    if has_changes(stored) && !has_unfinished_apply(stored) {
        let policy = crate::home::Home::find().and_then(|home| stored.load_policy(home));
        // If the changes cannot be listed, they go on counting as work.
        _ = policy.and_then(|policy| {
            Opened::at_rest(stored, policy.settings.disk().value.bytes())?.settle(&Outcome::default())
        });
    }
}

fn journal(stored: &Stored) -> PathBuf {
    store(stored, 0).join("journal")
}

/// Whether an apply is under way, or was interrupted.
pub fn has_unfinished_apply(stored: &Stored) -> bool {
    journal(stored).exists()
}

/// What the user should hear of an interrupted apply.
pub fn describe(recovery: &Recovery) -> Vec<String> {
    match recovery {
        Recovery::Completed => vec!["an apply that was interrupted has now been completed".into()],
        Recovery::RolledBack { set_aside } => {
            let originals =
                set_aside.iter().map(|path| format!("{path} is the original of a file that was edited since"));
            std::iter::once("an apply that was interrupted has been rolled back".into()).chain(originals).collect()
        }
    }
}

/// Finishes or undoes an interrupted apply, and [describes](describe) that. After a failure its journal must stay.
pub fn recover(stored: &Stored) -> Result<Vec<String>> {
    // A project that is gone has nothing to put right.
    if !has_unfinished_apply(stored) || matches!(stored.record.project.try_exists(), Ok(false)) {
        return Ok(Vec::new());
    }
    let attempt = || -> Result<_> {
        let project = Record::read(stored)?.and_then(|record| record.trees.into_iter().next());
        let project = project.ok_or_else(|| Error::state("the sandbox's record names no project"))?;
        Ok(open_store(stored, 0, &project)?.recovery().map(describe).unwrap_or_default())
    };
    attempt().map_err(|error| {
        Error::state(format_args!(
            "cannot finish or undo the interrupted apply of sandbox {}: {error}; mend that and try again, \
             or remove {} to leave the project as it is",
            stored.record.name,
            journal(stored).display()
        ))
    })
}

/// Drops the copy of the project, and keeps the log. With the record gone, the rest is only litter.
pub fn discard(stored: &Stored, _stopped: &Lock) -> Result<()> {
    remove_tree(&Record::path(stored)).doing(format_args!("clear {}", stored.path.display()))?;
    clear_litter(stored)?;
    let kept = kept_in(&stored.layer());
    if kept.exists() {
        // No mark will say whether the caches in it reached the disk.
        chock_changes::flush_tree(&kept)?;
    }
    Ok(())
}

/// A sandbox that stays keeps its home directory and caches, which in a guest are on its disk.
fn clear_litter(stored: &Stored) -> Result<()> {
    let mut litter = vec![changes(stored)];
    if stored.record.persistent {
        let in_layer = fs::read_dir(stored.layer()).into_iter().flatten().flatten().map(|entry| entry.path());
        litter.extend(in_layer.filter(|path| *path != kept_in(&stored.layer())));
    } else {
        litter.extend([stored.layer(), stored.disk()]);
    }
    Ok(litter.iter().try_for_each(|path| remove_tree(path)).doing(format_args!("clear {}", stored.path.display()))?)
}

/// Whether the sandbox's changes are in a guest that runs, which has to be asked for them.
pub fn is_in_running_guest(stored: &Stored) -> Result<bool> {
    Ok(Record::read(stored)?.is_some_and(|record| record.form.is_in_guest()) && stored.life() == Life::Running)
}

impl From<chock_changes::Error> for Error {
    fn from(error: chock_changes::Error) -> Self {
        match std::error::Error::source(&error) {
            _ if error.is_conflict() => Self::new(crate::ErrorKind::Conflict, error),
            Some(cause) => Self::new(crate::ErrorKind::Io, format_args!("{error}: {cause}")),
            None => Self::state(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_version_2_is_read() {
        let record: Record = serde_json::from_str(include_str!("../../tests/fixtures/workspace-v2.json")).unwrap();
        assert_eq!((record.version, record.form, record.trees.len()), (2, Form::UserOverlay, 1));
    }

    #[test]
    fn a_record_of_version_1_is_read() {
        let record: Record = serde_json::from_str(include_str!("../../tests/fixtures/workspace-v1.json")).unwrap();
        assert_eq!((record.version, record.form), (1, Form::RootOverlay));
        assert_eq!(record.trees[0].hidden.paths().map(ToString::to_string).collect::<Vec<_>>(), [".env"]);
        assert_eq!(record.trees[1].head_file.as_ref().unwrap().to_string(), "worktrees/linked/HEAD");
    }
}
