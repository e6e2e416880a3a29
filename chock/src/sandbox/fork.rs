//! Forking a sandbox that runs.

use chock_audit::{Event, Source};
use chock_common::lock;
use chock_policy::Name;

use super::supervisor::Sandbox;
use crate::checkpoint::parse_tag;
use crate::error::{Error, Result};
use crate::fork::{self, Forking, Trust};
use crate::state::Stored;

impl Sandbox {
    /// Makes copies of the sandbox as it is, or as it was at a checkpoint. They have yet to be started. Also returns what
    /// the user should hear.
    pub(crate) fn fork(&self, tag: Option<&str>, names: &[Name]) -> Result<(Vec<Stored>, Vec<String>)> {
        let (mut checkpoints, policy) = (lock(&self.checkpoints), &self.spec.policy);
        let network = self.spec.network.as_ref().ok_or_else(|| Error::state("the sandbox has stopped"))?;
        fork::check(self.stored(), policy, names)?;
        let checkpoint = tag.map(|tag| checkpoints.open(&parse_tag(tag)?)).transpose()?;
        self.workspace().save_listing()?;
        let (memory, mut notes) = (self.inside.machine().memory(), Vec::new());
        let mut draft = None;
        match (memory, &checkpoint) {
            (Some(memory), None) => self.save_machine(memory, &checkpoints, draft.insert(checkpoints.draft()?))?,
            (None, None) if self.inside.calls().table().latest_running().is_some() => {
                notes.push("calls were running, so a file that they were writing may have been caught halfway".into());
            }
            _ => {}
        }
        let last_record = {
            let mut log = self.inside.log().lock();
            let args = names.iter().map(|name| name.as_str().into()).collect();
            log.append(Source::Chock, Event::Copies { args, tag: tag.map(Into::into) })?;
            log.flush()?;
            (log.seq(), log.head())
        };
        let trust = Trust { certificates: network.certificates(), network: network.setup() };
        let forking = Forking {
            parent: self.stored(),
            policy,
            checkpoints: &mut checkpoints,
            is_of_this_life: checkpoint
                .as_ref()
                .is_none_or(|it| it.manifest.life == self.spec.resolved.workspace.started),
            tag: checkpoint.map(|checkpoint| checkpoint.tag),
            last_record,
            running_guest: memory.is_some().then(|| (trust, draft.as_ref().map(|draft| draft.path()))),
        };
        notes.extend(self.spec.shared_with_forks());
        Ok((forking.make(names)?, notes))
    }
}
