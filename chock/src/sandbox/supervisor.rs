//! The life of a sandbox: starting it, running calls in it and stopping it.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use chock_audit::{Event, Source};
use chock_policy::Name;
use chock_wire::{Call, CallId, ProcessInfo, ToKeeper};

use super::call::Running;
use super::calls::{CallOptions, Cause};
use super::gate::{Admitted, Gate};
use super::inside::Inside;
use super::restoring::{Beginning, Restoring};
use super::spec::Spec;
use crate::changes::Changes;
use crate::checkpoint::{CheckpointStore, Handover};
use crate::driver;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::fork::Trust;
use crate::images;
use crate::plan::{self, Resolved};
use crate::policy::Policy;
use crate::retention;
use crate::state::{self, Lock, Stored};
use crate::workspace::{self, Session};

/// A copy of the project, an empty network and a log, in which calls run, several at once if need be.
///
/// It stops when it is dropped, or when this process ends in any way.
#[derive(Debug)]
pub struct Sandbox {
    pub(super) inside: Inside,
    pub(super) spec: Spec,
    pub(super) checkpoints: Mutex<CheckpointStore>,
    stored: Stored,
    pub(super) lock: Lock,
}

/// Notes on an interrupted apply. One that cannot be put right keeps no sandbox from starting or stopping.
fn recover(stored: &Stored) -> Vec<String> {
    workspace::recover(stored).unwrap_or_else(|error| vec![error.to_string()])
}

impl Sandbox {
    /// Builds the sandbox. If any layer cannot be applied, there is none.
    ///
    /// # Errors
    /// [`Policy`](crate::ErrorKind::Policy) if a grant or a secret is not there. [`State`](crate::ErrorKind::State) if
    /// the name is taken. [`Layer`](crate::ErrorKind::Layer) if this host cannot apply a layer.
    pub fn start(policy: &Policy) -> Result<Self> {
        Self::create(policy, false)
    }

    pub(crate) fn create(policy: &Policy, persistent: bool) -> Result<Self> {
        let policy = Policy { stays: persistent, ..policy.clone() };
        let name: Name = policy.settings.name().cloned().map_or_else(state::fresh_name, Ok)?;
        // A failure waits until there is a log to say so.
        let begun = Some(driver::begin(&policy, plan::likely_root(&policy)));
        let (ref policy, _images) = images::prepare(policy)?;
        let resolved = Resolved::new(policy, &state::layer_in(&state::sandboxes(&policy.home).join(name.as_str())))?;
        let spec = Spec::new(policy, resolved, None)?;
        tracing::debug!("the plan is made");
        let (stored, lock) = Stored::create(policy, name, persistent)?;
        match spec.open_log(&stored).and_then(|log| Inside::start(&spec, &stored, log, Beginning::Afresh(begun))) {
            Ok(inside) => Ok(Self::assemble(inside, spec, stored, lock)),
            Err(error) => {
                // No call ran, so there is nothing to keep but the log, which is sealed as the spec goes.
                drop(spec);
                workspace::discard(&stored, &lock)?;
                Err(error)
            }
        }
    }

    /// Starts a sandbox again, with the changes that it holds or from a checkpoint. If it fails, they are still there,
    /// and so is its policy.
    pub(crate) fn resume(policy: &Policy, stored: &mut Stored, tag: Option<&str>) -> Result<Self> {
        let (policy, lock) = (stored.own(Policy { stays: true, ..policy.clone() }), stored.lock()?);
        stored.check_renewal(&policy)?;
        let (ref policy, _images) = images::prepare(policy)?;
        let (resolved, handover) = (Resolved::new(policy, &stored.layer())?, Handover::of(stored));
        let trust = handover.trust::<Trust>();
        let mut spec = Spec::new(policy, resolved, trust.as_ref().map(|trust| trust.certificates.clone()))?;
        let mut inherited = None;
        if let Some(trust) = trust {
            inherited = handover.open(&spec.fingerprint_with(&trust.network)?)?;
            handover.remove()?;
            let note = "the policy, the host or its files have changed since the guest was saved, so the fork has only its files";
            spec.resolved.workspace.warnings.extend(inherited.is_none().then(|| note.into()));
        }
        spec.resolved.workspace.warnings.extend(recover(stored));
        let tag = tag.map(String::from).or_else(|| CheckpointStore::of(stored).unfinished_restore());
        let restoring = tag.map(|tag| Restoring::prepare(&spec, stored, &tag)).transpose()?;
        spec.resolved.workspace.warnings.extend(restoring.iter().flat_map(|it| it.checkpoint.notes.clone()));
        let beginning = restoring.as_ref().map(Beginning::Restore).or(inherited.as_ref().map(Beginning::Fork));
        let inside =
            Inside::start(&spec, stored, spec.open_log(stored)?, beginning.unwrap_or(Beginning::Afresh(None)))?;
        let sandbox = Self::assemble(inside, spec, stored.clone(), lock);
        stored.renew(policy, &sandbox.lock)?;
        Ok(sandbox)
    }

    fn assemble(inside: Inside, spec: Spec, stored: Stored, lock: Lock) -> Self {
        Self { inside, spec, checkpoints: Mutex::new(CheckpointStore::of(&stored)), stored, lock }
    }

    pub(crate) fn stored(&self) -> &Stored {
        &self.stored
    }

    pub(crate) fn workspace(&self) -> &Session {
        self.inside.workspace()
    }

    /// Readable once nothing of the sandbox runs any more.
    pub(crate) fn ended(&self) -> BorrowedFd<'_> {
        self.inside.machine().launcher().as_fd()
    }

    /// The name by which `chock log` and `chock diff` know it.
    pub fn name(&self) -> &str {
        self.stored.record.name.as_str()
    }

    /// The audit log's file.
    pub fn log_path(&self) -> PathBuf {
        self.stored.log()
    }

    /// What the sandbox has changed in its copy of the project.
    pub fn changes(&self) -> Changes<'_> {
        Changes::new(self.stored().clone(), Some(self.workspace()))
    }

    /// Follows the audit log.
    ///
    /// # Errors
    /// [`State`](crate::ErrorKind::State) if the policy sends the log to a pipe or a device.
    pub fn events(&self) -> Result<Events> {
        Events::follow(self.stored())
    }

    /// Where calls start.
    pub(crate) fn directory(&self) -> &Path {
        &self.spec.resolved.directory
    }

    /// Bash, which models and people write for, if the sandbox has it.
    pub(crate) fn shell(&self) -> &'static str {
        let has_bash = |root: &Path| ["bin/bash", "usr/bin/bash"].iter().any(|path| root.join(path).exists());
        let found = match &self.spec.policy.image {
            Some(image) => image.layers.iter().any(|layer| has_bash(layer)),
            None => has_bash("/".as_ref()),
        };
        if found { "/bin/bash" } else { "/bin/sh" }
    }

    pub(crate) fn gate(&self) -> Arc<Gate> {
        Arc::clone(&self.inside.gate)
    }

    /// Starts a call. Its own variables go over the policy's.
    pub(crate) fn call(&self, mut admitted: Admitted, stdio: [Option<File>; 3]) -> Result<Running> {
        let call = &mut admitted.call;
        let mut all: std::collections::BTreeMap<_, _> = self.spec.resolved.environment.iter().cloned().collect();
        if call.user.is_some() {
            // The call gets those of its own user inside.
            all.retain(|name, _| !["HOME", "USER", "LOGNAME"].iter().any(|own| name == own));
        }
        all.extend(call.environment.drain(..));
        call.environment = all.into_iter().collect();
        if !self.spec.policy.has_one_call {
            let notes = self.workspace().follow_host(&|args, directory| self.run_own_call(args, directory));
            self.add_late_notes(notes);
        }
        self.inside.starter.start(admitted, stdio)
    }

    /// Runs a command that Chock wrote itself, so the approver is not asked. Returns its exit status.
    fn run_own_call(&self, args: Vec<OsString>, directory: PathBuf) -> Result<u8> {
        let environment = self.spec.resolved.environment.clone();
        let call = Call { environment, ..Call::new(args, directory) };
        // A call takes the notes that have gathered, and these are meant for the user's next one.
        let waiting = self.late_notes();
        let started = self.inside.starter.start(Admitted { call, options: CallOptions::default() }, [None, None, None]);
        self.add_late_notes(waiting);
        Ok(started?.wait()?.status())
    }

    /// Kills a call by its number, or the jobs that it has left.
    pub(crate) fn cancel(&self, id: CallId) -> Result<()> {
        let calls = self.inside.calls();
        if !calls.table().is_running(id) {
            return Err(Error::state(format_args!("call {id} is not running")));
        }
        calls.end(Cause::Cancelled, |other, _| other == id);
        if calls.table().jobs.contains_key(&id) {
            calls.keeper.tell(&ToKeeper::Kill(id));
        }
        Ok(())
    }

    /// The processes of all calls, each with whether its call has ended.
    pub(crate) fn processes(&self) -> Result<Vec<(ProcessInfo, bool)>> {
        let calls = self.inside.calls();
        let processes = calls.keeper.processes()?;
        let table = calls.table();
        let with_state = |process: ProcessInfo| {
            let is_job = !table.active.contains_key(&process.call);
            (process, is_job)
        };
        Ok(processes.into_iter().map(with_state).collect())
    }

    /// Ends every call, and waits until nothing of the sandbox runs. Its log and its changes are kept.
    pub fn stop(mut self) -> Result<()> {
        self.shut_down()
    }

    /// What the broker has refused since the last call ended, and once stopped, what changes the sandbox holds.
    pub(crate) fn late_notes(&self) -> Vec<String> {
        std::mem::take(&mut self.inside.calls().table().late_notes)
    }

    fn add_late_notes(&self, notes: impl IntoIterator<Item = String>) {
        self.inside.calls().table().late_notes.extend(notes);
    }

    pub(crate) fn shut_down(&mut self) -> Result<()> {
        let Some(network) = self.spec.network.take() else { return Ok(()) };
        tracing::debug!("the sandbox is asked to stop");
        self.inside.stop();
        // The broker records its last connections as it is dropped, which must come before the end.
        drop(network);
        tracing::debug!("its calls have ended");
        let log = self.inside.log();
        let logged = log.record(Source::Chock, Event::Stop).and_then(|()| log.lock().seal());
        let stored = &self.stored;
        self.add_late_notes(recover(stored));
        let checkpoints = CheckpointStore::of(stored);
        // A fork that has undone what it inherited has no changes, and only its own layer says so.
        let is_kept = !checkpoints.is_empty() || stored.record.lineage.is_some();
        match self.workspace().end(is_kept, || self.inside.end_machine()) {
            Some(summary) => self.add_late_notes([summary]),
            None if !is_kept => workspace::discard(stored, &self.lock)?,
            None => {}
        }
        _ = checkpoints.free_pages(Vec::new());
        self.add_late_notes(retention::after_stop(&self.spec.policy, stored, &self.lock));
        self.inside.end_machine();
        tracing::debug!("the log is sealed, and the workspace put away");
        logged
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        _ = self.shut_down();
    }
}
