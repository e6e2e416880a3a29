//! Making forks. Each is a whole sandbox that has not started yet, and needs nothing of its parent's directory.
//!
//! | Of | A native fork has | A guest's fork has |
//! |---|---|---|
//! | the changes, the home and the root | [frozen](crate::state::frozen) layers beneath its own | a copy of the disk |
//! | the processes | none | its parent's saved memory, which it maps copy-on-write |

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use chock_broker::Certificates;
use chock_common::Context as _;
use chock_policy::{Name, Setting};
use chock_wire::NetworkSetup;
use serde::{Deserialize, Serialize};

use crate::audit::anchors;
use crate::checkpoint::{CheckpointStore, parse_tag};
use crate::driver;
use crate::error::{Error, Result};
use crate::policy::{Lineage, Parent, Policy};
use crate::state::{Stored, frozen};
use crate::workspace::{self, forking};

/// An overlay takes only so many layers, and an image has its own.
const MAX_GENERATIONS: usize = 40;
pub const MAX_FORKS: usize = 1000;

/// What the processes of a guest have been told of their network, and so expect of a fork's.
#[derive(Serialize, Deserialize)]
pub struct Trust {
    pub certificates: Certificates,
    pub network: NetworkSetup,
}

/// A sandbox that is about to be forked. Whoever makes this holds its lock.
pub struct Forking<'a> {
    pub parent: &'a Stored,
    pub policy: &'a Policy,
    pub checkpoints: &'a mut CheckpointStore,
    pub tag: Option<Name>,
    /// The number and the hash of the last record in its log.
    pub last_record: (u64, String),
    /// For a guest that runs. Without a tag, the path is where it has just been saved.
    pub running_guest: Option<(Trust, Option<&'a Path>)>,
    /// Whether the checkpoint, if any, was made since the sandbox last started.
    pub is_of_this_life: bool,
}

/// Refuses what is sure to fail, before anything is saved.
pub fn check(parent: &Stored, policy: &Policy, names: &[Name]) -> Result<()> {
    parent.check_architecture()?;
    let name = &parent.record.name;
    if policy.settings.in_place() {
        return Err(Error::state(format_args!(
            "sandbox {name} works in place, so its forks would all change the same files; start it without `--in-place`"
        )));
    }
    if names.len() > MAX_FORKS {
        return Err(Error::state(format_args!("that is more than {MAX_FORKS} forks; make them in several steps")));
    }
    if policy.lineage.as_ref().is_some_and(|lineage| lineage.layers.len() >= MAX_GENERATIONS) {
        return Err(Error::state(format_args!(
            "sandbox {name} is a fork {MAX_GENERATIONS} times over, which is the most; apply it, and start a new sandbox"
        )));
    }
    let mut seen = BTreeSet::new();
    for new in names {
        if !seen.insert(new) || Stored::find(&policy.home, new)?.is_some() {
            return Err(Error::state(format_args!("the name {new} is taken; choose another, or run `chock rm {new}`")));
        }
    }
    forking::check(parent)
}

/// Forks a sandbox that does not run.
pub fn of_stopped(parent: &Stored, policy: &Policy, tag: Option<&str>, names: &[Name]) -> Result<Vec<Stored>> {
    let (_lock, checkpoints) = (parent.lock()?, &mut CheckpointStore::of(parent));
    check(parent, policy, names)?;
    let tag =
        tag.map(String::from).or_else(|| checkpoints.unfinished_restore()).as_deref().map(parse_tag).transpose()?;
    tag.iter().try_for_each(|tag| checkpoints.open(tag).map(drop))?;
    let last_record = anchors::read(parent)?.pop().map(|seal| (seal.seq, seal.hash)).unwrap_or_default();
    let policy = &Policy { stays: parent.record.persistent, ..policy.clone() };
    Forking { parent, policy, checkpoints, is_of_this_life: tag.is_none(), tag, last_record, running_guest: None }
        .make(names)
}

impl Forking<'_> {
    /// Makes all of them, or none.
    pub fn make(mut self, names: &[Name]) -> Result<Vec<Stored>> {
        let (state, mut made) = (self.parent.state_directory(), Vec::new());
        let mut make_all = || {
            let held = frozen::hold(&state)?;
            let lineage = self.lineage(&held)?;
            for name in names {
                let (fork, lock) = Stored::create(&self.policy_of(name, &lineage)?, name.clone(), true)?;
                let filled = self.fill(&fork, &lineage);
                made.push((fork, lock));
                filled?;
            }
            Result::Ok(())
        };
        let Err(error) = make_all() else { return Ok(made.into_iter().map(|(fork, _)| fork).collect()) };
        for (fork, lock) in made {
            _ = fork.remove(lock);
        }
        _ = frozen::remove_unclaimed(&state);
        Err(error)
    }

    fn has_own_disk(&self) -> bool {
        driver::abilities(self.policy).has_own_disk
    }

    fn layer(&self) -> std::path::PathBuf {
        self.tag.as_ref().map_or_else(|| self.parent.layer(), |tag| self.checkpoints.layer(tag))
    }

    fn lineage(&mut self, held: &File) -> Result<Lineage> {
        let (record, (seq, hash)) = (&self.parent.record, self.last_record.clone());
        let checkpoint = self.tag.as_ref().map(ToString::to_string);
        let parent = Parent { sandbox: record.name.clone(), created: record.created, seq, hash, checkpoint };
        let (mut layers, earlier_calls) =
            record.lineage.clone().map(|it| (it.layers, it.earlier_calls)).unwrap_or_default();
        if !self.has_own_disk() && !forking::is_real_copy(self.parent)? {
            layers.insert(0, self.freeze(held)?);
        }
        Ok(Lineage {
            parent,
            layers,
            earlier_calls: earlier_calls + seq,
            placeholder_seed: self.policy.placeholder_seed(),
        })
    }

    /// A checkpoint's files are moved where they can be, and all else is copied once for all the forks.
    fn freeze(&mut self, held: &File) -> Result<String> {
        if let Some(id) = self.tag.as_ref().and_then(|tag| self.checkpoints.frozen_as(tag)) {
            return Ok(id);
        }
        let (state, layer) = (self.parent.state_directory(), self.layer());
        let id = frozen::create(&state, held)?;
        if let Some(tag) = &self.tag
            && !self.checkpoints.may_share_files()?
            && !forking::has_renames(self.parent, &layer)?
            && self.checkpoints.freeze(tag, &id)?
        {
            return Ok(id);
        }
        workspace::copy_layers(self.parent, &layer, &frozen::layer(&state, &id), None)?;
        forking::detach_renames(self.parent, &frozen::layer(&state, &id))?;
        frozen::flush(&state, &id).map(|()| id)
    }

    fn policy_of(&self, name: &Name, lineage: &Lineage) -> Result<Policy> {
        let mut policy = Policy { lineage: Some(lineage.clone()), ..self.policy.clone() };
        policy.settings.remove(|setting| matches!(setting, Setting::Name(_) | Setting::Publish(_) | Setting::Audit(_)));
        policy.set("name", name.as_str()).map(|()| policy)
    }

    fn fill(&self, fork: &Stored, lineage: &Lineage) -> Result<()> {
        for id in &lineage.layers {
            frozen::claim(&fork.state_directory(), id, &fork.path)?;
        }
        if self.has_own_disk() {
            self.give_guest(fork)?;
        } else if forking::is_real_copy(self.parent)? {
            workspace::copy_layers(self.parent, &self.layer(), &fork.layer(), None)?;
        }
        forking::inherit(self.parent, fork)?;
        if self.tag.is_some() {
            workspace::expect_earlier_changes(fork, self.is_of_this_life)?;
        }
        Ok(())
    }

    fn give_guest(&self, fork: &Stored) -> Result<()> {
        let just_saved = self.running_guest.as_ref().and_then(|(_, saved)| Some(saved.as_ref()?.to_path_buf()));
        let Some(saved) = self.tag.as_ref().map(|tag| self.checkpoints.directory(tag)).or(just_saved) else {
            let copy = |disk: File| {
                let own = File::options().write(true).create_new(true).mode(0o600).open(fork.disk())?;
                chock_changes::copy_with_holes(&disk, &own)?;
                own.sync_data()
            };
            return Ok(File::open(self.parent.disk()).map_or(Ok(()), copy).doing("copy the guest's disk")?);
        };
        self.checkpoints.give_disk(&saved, fork)?;
        self.running_guest.iter().try_for_each(|(trust, _)| self.checkpoints.give_memory(&saved, trust, fork))
    }
}
