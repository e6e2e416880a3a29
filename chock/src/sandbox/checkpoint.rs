//! Making, listing and removing checkpoints.

use chock_audit::{Event, Source};
use chock_wire::steward::Request;

use super::shared::lock;
use super::{Basis, Sandbox, memo, steward};
use crate::checkpoint::{Checkpoint, Draft, Shelf, parse_tag};
use crate::error::{Doing, Result};
use crate::policy::Policy;
use crate::text::sample;
use crate::workspace;

/// A note on what calls can change that no checkpoint covers.
pub(super) fn outside(policy: &Policy) -> Option<String> {
    let project = policy.settings.in_place().then_some(policy.project.as_path());
    let live = sample(project.into_iter().chain(policy.settings.writes().map(|(path, _)| path)).map(|it| it.display()));
    (!live.is_empty()).then(|| format!("live writable grants are outside a checkpoint, and keep their changes: {live}"))
}

impl Basis {
    /// A guest's memory holds the plan that it was built from, and must never come back under another.
    pub(super) fn fingerprint(&self) -> Result<[u8; 32]> {
        let network = self.network.as_ref().map(|network| &network.setup);
        crate::driver::fingerprint(&(self.resolved.plan(&self.policy), network, self.policy.settings.trace()))
    }
}

impl Sandbox {
    /// Saves the sandbox's state under `tag`, which is spelt like a sandbox's name and must be new. Calls go on running.
    ///
    /// In a microVM it covers files and processes together, and on the native driver the changes to the project.
    /// [`Checkpoint::notes`] says what it leaves out.
    ///
    /// # Errors
    /// [`State`](crate::ErrorKind::State) if the tag is taken or malformed, or there are 100 checkpoints.
    pub fn checkpoint(&self, tag: &str) -> Result<Checkpoint> {
        let (shelf, tag) = (lock(&self.shelf), parse_tag(tag)?);
        shelf.check_room_for(&tag)?;
        let (draft, is_guest) = (shelf.draft()?, self.shared.machine.is_guest());
        let mut notes = if is_guest {
            let saved = self.save_guest(&shelf, &draft);
            saved.inspect_err(|_| _ = shelf.free_pages(self.shared.machine.pages_in_use())).map(|()| Vec::new())?
        } else {
            self.save_layer(&draft)?
        };
        notes.extend(outside(&self.basis.policy));
        let checkpoint =
            Checkpoint { notes, ..shelf.publish(draft, tag, self.basis.resolved.workspace.started, is_guest)? };
        let event = Event::Checkpoint { tag: checkpoint.tag().into(), memory: checkpoint.has_memory() };
        self.shared.record(Source::Chock, event).and_then(|()| self.shared.flush_log())?;
        Ok(checkpoint)
    }

    fn save_layer(&self, draft: &Draft) -> Result<Vec<String>> {
        let is_busy = || !lock(&self.shared.calls).active.is_empty();
        let was_busy = is_busy();
        workspace::copy_layers(self.stored(), &self.stored().layer(), &draft.layer())?;
        let mut notes = vec![
            "on the native driver a checkpoint covers only the project's files: no process, and not /tmp or the home directory".to_owned(),
        ];
        if was_busy || is_busy() {
            notes.push("calls were running, so a file that they were writing may have been caught halfway".into());
        }
        draft.sync_tree().map(|()| notes)
    }

    fn save_guest(&self, shelf: &Shelf, draft: &Draft) -> Result<()> {
        const STORING: &str = "store the guest's pages";
        // The disk must be of use by itself, for when the memory no longer is.
        steward::ask(&self.shared, "write its files to its disk", || Ok(Request::Flush))?;
        let pages = shelf.pages_to_write()?;
        tracing::debug!("the guest's files are on its disk");
        let (saved, memo) = memo::save(&self.shared, pages.try_clone().doing(STORING)?)?;
        tracing::debug!("the guest is saved");
        pages.sync_data().doing(STORING)?;
        let disk_bytes = self.stored().disk().metadata().doing(STORING)?.len();
        draft.store_guest(&(disk_bytes, saved.map), &self.basis.fingerprint()?, &(saved.state, memo))
    }

    /// The sandbox's checkpoints, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        lock(&self.shelf).list()
    }

    /// Removes a checkpoint, and frees the space that only it used.
    pub fn remove_checkpoint(&self, tag: &str) -> Result<()> {
        let shelf = lock(&self.shelf);
        shelf.remove(&parse_tag(tag)?, self.shared.machine.pages_in_use())
    }
}
