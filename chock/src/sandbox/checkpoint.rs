//! Making, listing and removing checkpoints, and going back to one.

use chock_audit::{Event, Source};
use chock_changes::Copies;
use chock_common::{Context as _, lock};
use chock_vmm::PageMap;

use super::inside::Inside;
use super::restoring::{Beginning, Restoring};
use super::supervisor::Sandbox;
use crate::checkpoint::{Checkpoint, CheckpointStore, Draft, parse_tag};
use crate::driver::{self, Memory};
use crate::error::{Error, ErrorKind, Result};
use crate::workspace;

impl Sandbox {
    /// Saves the sandbox's state under `tag`, which is spelt like a sandbox's name and must be new. Calls go on running.
    ///
    /// In a microVM it covers files and processes together, and on the native driver only files.
    /// [`Checkpoint::notes`] says what it leaves out.
    ///
    /// # Errors
    /// [`State`](crate::ErrorKind::State) if the tag is taken or malformed, or there are 100 checkpoints.
    pub fn checkpoint(&self, tag: &str) -> Result<Checkpoint> {
        let (mut checkpoints, tag) = (lock(&self.checkpoints), parse_tag(tag)?);
        checkpoints.check_room_for(&tag)?;
        let (draft, memory) = (checkpoints.draft()?, self.inside.machine().memory());
        let (mut notes, mut copies) = (Vec::new(), std::mem::take(&mut checkpoints.last_copies));
        match memory {
            Some(memory) => {
                if let Err(error) = self.save_machine(memory, &checkpoints, &draft) {
                    _ = checkpoints.free_pages(memory.pages_in_use());
                    return Err(error);
                }
            }
            None if driver::abilities(&self.spec.policy).has_own_disk => {
                return Err(Error::new(ErrorKind::State, "this driver cannot save its disk; use another driver"));
            }
            None => (copies, notes) = self.save_layer(&draft, copies)?,
        }
        let has_memory = memory.is_some_and(Memory::can_be_resumed);
        if memory.is_some() && !has_memory {
            notes.push(
                "the guest has got paths with `chock grant`, so a checkpoint covers only files until its next start"
                    .into(),
            );
        }
        notes.extend(self.spec.outside_checkpoints());
        let published = checkpoints.publish(draft, tag, self.spec.resolved.workspace.started, has_memory)?;
        checkpoints.last_copies = copies.moved_to(checkpoints.layer(&published.tag));
        let event = Event::Checkpoint { tag: published.tag().into(), memory: published.has_memory() };
        self.inside.log().record_now(Source::Chock, event)?;
        Ok(Checkpoint { notes, ..published })
    }

    fn save_layer(&self, draft: &Draft, earlier: Copies) -> Result<(Copies, Vec<String>)> {
        let is_busy = || self.inside.calls().table().latest_running().is_some();
        let was_busy = is_busy();
        let earlier = (!was_busy).then_some(earlier);
        let copies = workspace::copy_layers(self.stored(), &self.stored().layer(), &draft.layer(), earlier)?;
        let mut notes = vec![format!(
            "on the native driver a checkpoint covers only files: no process, and not {}",
            self.spec.passing_directories()
        )];
        if was_busy || is_busy() {
            notes.push("calls were running, so a file that they were writing may have been caught halfway".into());
        }
        Ok((copies, notes))
    }

    pub(super) fn save_machine(&self, memory: &dyn Memory, checkpoints: &CheckpointStore, draft: &Draft) -> Result<()> {
        const STORING: &str = "store the guest's pages";
        let pages = checkpoints.pages_to_write()?;
        // The disk must be of use by itself, for when the memory no longer is.
        let saved = memory.freeze().and_then(|()| self.inside.save(pages.try_clone().doing(STORING)?));
        // A freeze whose answer was lost may have happened all the same.
        let thawed = memory.thaw();
        let (saved, supervisor) = saved?;
        thawed?;
        tracing::debug!("the guest is saved");
        pages.sync_data().doing(STORING)?;
        let disk_bytes = self.stored().disk().metadata().doing(STORING)?.len();
        // No plan has this fingerprint, so only the files will come back.
        let fingerprint = if memory.can_be_resumed() { self.spec.fingerprint()? } else { [0; 32] };
        draft.store_guest(&(disk_bytes, saved.map), &fingerprint, &(saved.state, supervisor))
    }

    /// The sandbox's checkpoints, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        lock(&self.checkpoints).list()
    }

    /// Removes a checkpoint, and frees the space that only it used.
    pub fn remove_checkpoint(&self, tag: &str) -> Result<()> {
        let checkpoints = lock(&self.checkpoints);
        checkpoints.remove(&parse_tag(tag)?, self.pages_in_use())
    }

    fn pages_in_use(&self) -> Vec<PageMap> {
        self.inside.machine().memory().map(Memory::pages_in_use).unwrap_or_default()
    }

    /// Goes back to a checkpoint, which stays, as do all others. Running calls are killed and their connections end. In a
    /// microVM, the calls that ran at the checkpoint then go on, with no caller. The log is never rolled back. This also
    /// revives a sandbox that has failed.
    ///
    /// # Errors
    /// [`State`](crate::ErrorKind::State) if the checkpoint is missing or damaged; the sandbox then goes on untouched.
    /// After any other error no call can start until a restore succeeds.
    pub fn restore(&mut self, tag: &str) -> Result<Checkpoint> {
        let stored = self.stored().clone();
        let mut restoring = Restoring::prepare(&self.spec, &stored, tag)?;
        restoring.start_from(self.inside.abandon());
        self.inside = Inside::start(&self.spec, &stored, self.inside.log().clone(), Beginning::Restore(&restoring))?;
        Ok(restoring.checkpoint)
    }
}
