//! What the threads of one supervisor share.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use chock_audit::{Event, Source, Subject, Timestamp};
use chock_broker::Answer;
use chock_policy::Approver;
use chock_wire::{CallId, ToKeeper};
use rustix::event::{EventfdFlags, eventfd};

use super::call::{Active, Cause};
use super::control::Control;
use super::memo::SaveRequest;
use super::steward::Steward;
use crate::approval;
use crate::audit::{Log, Tried};
use crate::driver::{Machine, scaled};
use crate::error::{Doing, Error, Result};
use crate::state::Stored;
use crate::workspace::Session;

/// How long the inside may take to end a call, or itself, before the whole machine is killed.
const GRACE: Duration = Duration::from_secs(10);

/// A thread that panicked has left nothing half done that the others could trip on.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug, Default)]
pub struct Calls {
    pub last_id: CallId,
    pub active: BTreeMap<CallId, Active>,
    /// When the sandbox must be gone, once it has been asked to stop.
    pub stop_by: Option<Instant>,
    /// Why no more calls can start.
    pub closed: Option<Error>,
    /// What the broker refused while no call ran. The next call tells the user.
    pub late_notes: Vec<String>,
    pub to_save: Option<SaveRequest>,
}

#[derive(Debug)]
pub struct Shared {
    pub settings: chock_policy::Policy,
    pub stored: Stored,
    pub workspace: Arc<Session>,
    pub machine: Machine,
    pub control: Control,
    pub steward: Steward,
    pub calls: Mutex<Calls>,
    /// It outlives a restore.
    pub log: Arc<Mutex<Log>>,
    /// Readable when the pump should look at its deadlines again.
    pub wake: OwnedFd,
}

pub fn error_event(call: Option<CallId>, error: &Error) -> Event {
    Event::Error { call, layer: error.layer().unwrap_or("supervisor").into(), message: error.to_string().into() }
}

pub fn after_grace() -> Instant {
    Instant::now() + scaled(GRACE)
}

impl Shared {
    pub fn new(
        policy: &crate::Policy,
        stored: Stored,
        workspace: Session,
        machine: Machine,
        log: Arc<Mutex<Log>>,
    ) -> Result<Self> {
        // Every call has a record before it, so numbers from here on cannot repeat one of an earlier life.
        let last_id = lock(&log).seq().try_into().doing("number the calls")?;
        Ok(Self {
            settings: policy.settings.clone(),
            stored,
            workspace: Arc::new(workspace),
            machine,
            control: Control::default(),
            steward: Steward::default(),
            calls: Mutex::new(Calls { last_id, ..Calls::default() }),
            log,
            wake: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).doing("create an event")?,
        })
    }

    /// After a failure here every later one fails too, and the pump's next flush ends the sandbox.
    pub fn record(&self, source: Source, event: Event) -> Result<()> {
        lock(&self.log).append(source, event)
    }

    pub fn record_at(&self, time: Timestamp, source: Source, event: Event) -> Result<()> {
        lock(&self.log).append_at(time, source, event)
    }

    pub fn flush_log(&self) -> Result<()> {
        lock(&self.log).flush()
    }

    pub fn seal_log(&self) -> Result<()> {
        lock(&self.log).seal()
    }

    /// Asks the approver, and has the decision in the log before it returns.
    pub fn ask(&self, approver: &Approver, subject: Subject, is_withdrawn: &dyn Fn() -> bool) -> Answer {
        let (answer, event) =
            approval::ask(&self.stored, approver, self.settings.approval_timeout(), subject, is_withdrawn);
        match self.record(Source::Chock, event).and_then(|()| self.flush_log()) {
            Ok(()) => answer,
            Err(error) => Answer::Failed(error.to_string()),
        }
    }

    pub fn take_tried(&self, call: CallId) -> Tried {
        lock(&self.log).take_tried(call)
    }

    pub fn wake_pump(&self) {
        _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    /// Sends a message. An inside that will not take it is killed, which ends every call with an error.
    pub fn tell(&self, message: &ToKeeper) {
        if self.control.send(message).is_err() {
            self.machine.kill();
        }
    }

    /// Kills the calls that `which` picks. The first cause given for a call is the one that it ends with.
    pub fn end_calls(&self, cause: Cause, which: impl Fn(CallId, &Active) -> bool) {
        let mut ended = Vec::new();
        for (id, call) in
            lock(&self.calls).active.iter_mut().filter(|(id, call)| call.cause.is_none() && which(**id, call))
        {
            (call.cause, call.deadline) = (Some(cause), Some(after_grace()));
            ended.push(*id);
        }
        for id in ended {
            self.tell(&ToKeeper::Kill(id));
            self.wake_pump();
        }
    }

    /// Gives a sandbox that is stopping this much longer.
    pub fn allow_for_stopping(&self, time: Duration) {
        if let Some(stop_by) = &mut lock(&self.calls).stop_by {
            *stop_by += time;
        }
    }

    pub fn begin_stop(&self) {
        {
            let mut calls = lock(&self.calls);
            calls.stop_by.get_or_insert_with(after_grace);
            calls.closed.get_or_insert_with(|| Error::state("the sandbox has stopped"));
        }
        self.end_calls(Cause::Cancelled, |_, _| true);
        self.tell(&ToKeeper::Stop);
        self.wake_pump();
    }
}
