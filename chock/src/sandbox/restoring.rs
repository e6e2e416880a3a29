//! What an inside begins with: nothing, a checkpoint on its way back, or the memory of a fork's parent.

use std::fs::File;

use chock_audit::Event;
use chock_vmm::Saved;

use super::saved::SupervisorState;
use super::spec::Spec;
use crate::checkpoint::{Checkpoint, CheckpointStore, Draft, Map, parse_tag};
use crate::driver::{self, Begun, KnownDisk, SavedMachine};
use crate::error::Result;
use crate::state::Stored;
use crate::text::sample;
use crate::workspace;

pub enum Beginning<'a> {
    /// With what has been started already.
    Afresh(Option<Result<Begun>>),
    Restore(&'a Restoring),
    Fork(&'a (File, Saved, SupervisorState)),
}

impl<'a> Beginning<'a> {
    /// What a guest goes on from, if it does not start afresh.
    pub fn memory(&self) -> Option<(SavedMachine<'a>, &'a SupervisorState)> {
        match *self {
            Self::Restore(Restoring { files: Files::Disk { pages, .. }, memory: Some((saved, state)), .. }) => {
                Some((SavedMachine { pages, saved, is_own: true }, state))
            }
            Self::Fork((pages, saved, state)) => Some((SavedMachine { pages, saved, is_own: false }, state)),
            Self::Afresh(_) | Self::Restore(_) => None,
        }
    }
}

/// A checkpoint that has been read and made ready. Nothing of the sandbox has changed yet.
pub struct Restoring {
    pub checkpoint: Checkpoint,
    files: Files,
    memory: Option<(Saved, SupervisorState)>,
}

enum Files {
    Layer(Draft),
    Disk { pages: File, map: Map, known: Option<KnownDisk> },
}

impl Restoring {
    pub fn prepare(spec: &Spec, stored: &Stored, tag: &str) -> Result<Self> {
        let (checkpoints, tag) = (CheckpointStore::of(stored), parse_tag(tag)?);
        let mut checkpoint = checkpoints.open(&tag)?;
        let left_out = format!("no process runs, and nothing is left in {}", spec.passing_directories());
        let (files, memory, note) = if !driver::abilities(&spec.policy).has_own_disk {
            let draft = checkpoints.draft()?;
            workspace::copy_layers(stored, &checkpoints.layer(&tag), &draft.layer(), None)?;
            (Files::Layer(draft), None, Some(format!("on the native driver only files come back: {left_out}")))
        } else {
            let (pages, map) = checkpoints.open_guest(&tag)?;
            let memory = checkpoints.memory::<(Vec<u8>, SupervisorState)>(&tag, &spec.fingerprint()?)?;
            let memory = memory.map(|(state, supervisor)| (Saved { map: map.1.clone(), state }, supervisor));
            let note = match &memory {
                None => Some(format!(
                    "chock, the policy or its secrets have changed or the host has restarted, so only files come back: {left_out}"
                )),
                Some((_, supervisor)) if supervisor.calls.is_empty() => None,
                Some((_, supervisor)) => Some(format!(
                    "these calls run again, detached and with their connections closed: {}",
                    sample(supervisor.calls.iter().map(|(id, _)| id))
                )),
            };
            (Files::Disk { pages, map, known: None }, memory, note)
        };
        checkpoint.manifest.memory = memory.is_some();
        checkpoint.notes = note.into_iter().chain(spec.outside_checkpoints()).collect();
        Ok(Self { checkpoint, files, memory })
    }

    /// Lets the rewind of a disk skip the pages that are known to be right already.
    pub fn start_from(&mut self, disk: Option<KnownDisk>) {
        if let Files::Disk { known, .. } = &mut self.files {
            *known = disk;
        }
    }

    pub fn event(&self) -> Event {
        Event::Restore { tag: self.checkpoint.tag().into(), memory: self.checkpoint.has_memory() }
    }

    /// Nothing of the sandbox may run.
    pub fn put_in_place(&self, spec: &Spec, stored: &Stored) -> Result<()> {
        workspace::expect_earlier_changes(stored, self.checkpoint.manifest.life == spec.resolved.workspace.started)?;
        match &self.files {
            Files::Layer(draft) => workspace::exchange_layers(stored, &draft.layer()),
            Files::Disk { pages, map, known } => CheckpointStore::of(stored).rewind_disk(
                &self.checkpoint.tag,
                &stored.disk(),
                (pages, map),
                known.clone(),
            ),
        }
    }
}
