//! The thread that hears from the inside: messages, requests for streams, deadlines, and its death.

use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use chock_audit::{Event, Layer, Process, Source, Verdict};
use chock_common::Context as _;
use chock_policy::plan::Enforced;
use chock_wire::{CallId, Ended, Forbidden, FromKeeper, Setup, ToKeeper, link};

use super::call::CallStarter;
use super::calls::{Active, Calls, Cause, after_grace};
use super::control::violation;
use super::detached;
use super::edits;
use super::ending::{Endings, explain_forbidden};
use super::keeper::Keeper;
use super::network::Network;
use super::saved::{SaveRequest, SupervisorState};
use super::streams::{Read, Streams};
use super::trace::Recorder;
use crate::audit::SharedLog;
use crate::driver::{BOOT, scaled};
use crate::error::{Error, Result};
use crate::state::Stored;
use crate::workspace::Session;

/// How long the inside may take to build the sandbox.
const BUILD: Duration = Duration::from_secs(60);
/// The unmount of an overlay also waits for whatever other programs have written to the same disk.
const UNMOUNTING: Duration = Duration::from_secs(600);
/// A process's name is at most this long.
const COMM_BYTES: usize = 15;

pub struct EventLoop {
    keeper: Arc<Keeper>,
    calls: Arc<Calls>,
    log: SharedLog,
    workspace: Arc<Session>,
    streams: Streams,
    /// Until the inside has gone.
    network: Option<Arc<Network>>,
    lacks_relay: bool,
    recorder: Recorder,
    endings: Endings,
    save_requests: mpsc::Receiver<SaveRequest>,
    /// When the inside must have answered, or have opened its control stream again.
    answer_by: Option<Instant>,
    /// Set once the sandbox is built.
    enforced: Option<Enforced>,
    /// Whether the keeper has nothing left to do but exit.
    has_finished: bool,
}

impl EventLoop {
    /// Also returns the way to ask it for a save.
    pub fn new(
        starter: &CallStarter,
        link: OwnedFd,
        network: Arc<Network>,
        endings: Endings,
    ) -> (Self, mpsc::Sender<SaveRequest>) {
        let (keeper, log) = (Arc::clone(&starter.calls.keeper), starter.log.clone());
        let (saves, save_requests) = mpsc::channel();
        let event_loop = Self {
            streams: Streams::new(Arc::clone(&keeper), link),
            recorder: Recorder::new(endings.settings.trace(), &network.setup(), log.clone()),
            keeper,
            calls: Arc::clone(&starter.calls),
            log,
            workspace: Arc::clone(&starter.workspace),
            network: Some(network),
            lacks_relay: false,
            endings,
            save_requests,
            answer_by: None,
            enforced: None,
            has_finished: false,
        };
        (event_loop, saves)
    }

    /// Has the inside build the sandbox, and returns what took effect. `setup` is called once the inside is up.
    pub fn boot(&mut self, setup: impl FnOnce() -> Result<Setup>) -> Result<Enforced> {
        let greeting = self.next_within(BOOT).map_err(|error| self.keeper.machine.explain_failed_boot(error))?;
        let FromKeeper::Hello = greeting else {
            return Err(violation("it did not start with a greeting"));
        };
        tracing::debug!("the inside is up");
        self.keeper.control.send(&ToKeeper::Setup(setup()?.into()))?;
        self.workspace.start_maintenance()?;
        let FromKeeper::Ready(enforced) = self.next_within(BUILD)? else {
            return Err(violation("it spoke before it was ready"));
        };
        tracing::debug!("the sandbox is built");
        (self.answer_by, self.enforced) = (None, Some((*enforced).clone()));
        Ok(*enforced)
    }

    /// In place of a boot, for a guest that goes on from where it was saved. Its calls have lost their callers.
    pub fn take_up(&mut self, state: &SupervisorState, starter: &CallStarter, stored: &Stored) -> Result<Enforced> {
        self.keeper.control.go_on_from(&state.channel)?;
        for (address, name) in &state.names {
            self.recorder.learn(*address, name)?;
        }
        (self.answer_by, self.enforced) = (Some(Instant::now() + scaled(BOOT)), Some(state.enforced.clone()));
        for &(id, is_ending) in &state.calls {
            let call = detached::start(stored, |stdio| starter.revive(id, stdio))?;
            crate::background::spawn("chock-output", || call.keep_output())?;
            if is_ending {
                self.calls.end(Cause::Cancelled, |other, _| other == id);
            }
        }
        self.recorder.owners = state.owners.clone();
        state.jobs.iter().try_for_each(|id| self.expect_jobs(*id))?;
        Ok(state.enforced.clone())
    }

    fn next_within(&mut self, time: Duration) -> Result<FromKeeper> {
        self.answer_by = Some(Instant::now() + scaled(time));
        self.next()?.ok_or_else(|| self.keeper.machine.explain_end("ended before it was ready"))
    }

    /// Serves the sandbox until it has ended.
    pub fn run(mut self) {
        let failure = self.serve().err();
        self.close(failure);
    }

    fn serve(&mut self) -> Result<()> {
        while !self.has_finished
            && let Some(message) = self.next()?
        {
            self.dispatch(message)?;
        }
        let table = self.calls.table();
        let was_asked = table.stop_by.is_some() && table.active.is_empty();
        drop(table);
        if was_asked { Ok(()) } else { Err(self.keeper.machine.explain_end("ended unexpectedly")) }
    }

    /// Makes sure that no call runs any more, and tells whoever waits.
    pub fn close(&mut self, failure: Option<Error>) {
        if failure.is_some() || !self.has_finished {
            self.keeper.kill();
            self.keeper.machine.launcher().wait();
        }
        self.streams.close();
        self.network = None;
        let error = failure.clone().unwrap_or_else(|| Error::state("the sandbox has stopped"));
        let (unfinished, jobs) = {
            let mut table = self.calls.table();
            table.closed = Some(error.clone());
            (std::mem::take(&mut table.active), std::mem::take(&mut table.jobs))
        };
        drop(jobs);
        if let Some(failure) = &failure {
            _ = self.log.record_error(None, failure);
        }
        for (id, call) in unfinished {
            self.endings.abandon(id, call, &error);
        }
        _ = self.log.flush();
    }

    fn with_call<T>(&self, id: CallId, act: impl FnOnce(&mut Active) -> Result<T>) -> Result<T> {
        match self.calls.table().active.get_mut(&id) {
            Some(call) => act(call),
            None => Err(violation("it named a call that is not running")),
        }
    }

    fn dispatch(&mut self, message: FromKeeper) -> Result<()> {
        match message {
            FromKeeper::Output(id, stream, bytes) => {
                let hint = self.workspace.hint(&bytes);
                self.with_call(id, |call| {
                    call.hint = call.hint.take().or(hint);
                    stream.of(&mut call.outputs).pass_on(bytes, &self.keeper, id, stream)
                })
            }
            FromKeeper::InputTaken(id, count) => self.with_call(id, |call| call.input.credit(count)),
            FromKeeper::Named(address, name) => self.recorder.learn(address, &name),
            FromKeeper::Events(raw) => {
                let last_call = self.calls.table().last_id;
                if let Some(network) = &self.network {
                    self.recorder.follow(&network.setup());
                }
                self.recorder.record(&raw, last_call)
            }
            FromKeeper::Forbidden(id, forbidden) => self.forbidden(id, forbidden),
            FromKeeper::Started(id, pid) => {
                self.with_call(id, |_| Ok(()))?;
                self.recorder.owners.add(pid, id)
            }
            FromKeeper::Ended(id, ended) => self.ended(id, ended),
            FromKeeper::JobsEnded(id) => {
                let jobs = self.calls.table().jobs.remove(&id);
                jobs.map(drop).ok_or_else(|| violation("it ended the jobs of a call that has none"))
            }
            answer @ (FromKeeper::Processes(_) | FromKeeper::Extended(_)) => {
                self.keeper.pass_on_answer(answer);
                Ok(())
            }
            FromKeeper::NoRelay(failure) => self.report_missing_relay(&failure.into()),
            FromKeeper::Unmounting | FromKeeper::Finished if self.endings.has_own_disk => {
                Err(violation("it spoke as a keeper on the host"))
            }
            FromKeeper::Finished => {
                self.has_finished = true;
                Ok(())
            }
            FromKeeper::Unmounting => {
                self.calls.allow_for_stopping(UNMOUNTING);
                Ok(())
            }
            FromKeeper::Hello | FromKeeper::Ready(_) | FromKeeper::Failed(_) => Err(violation("it started twice")),
        }
    }

    fn ended(&mut self, id: CallId, ended: Ended) -> Result<()> {
        self.with_call(id, |_| Ok(()))?;
        if ended.has_jobs {
            self.expect_jobs(id)?;
        }
        let call = self.calls.table().active.remove(&id);
        call.map_or(Ok(()), |call| self.endings.conclude(id, call, ended))
    }

    /// To the workspace, a call's jobs are one more call.
    fn expect_jobs(&self, id: CallId) -> Result<()> {
        let in_progress = self.workspace.before_call()?;
        self.calls.table().jobs.insert(id, in_progress);
        Ok(())
    }

    fn report_missing_relay(&mut self, error: &Error) -> Result<()> {
        if std::mem::replace(&mut self.lacks_relay, true) {
            return Err(violation("it lost its relay twice"));
        }
        self.calls.note_to_all(&format!(
            "the network is closed, and its refusals are not explained or logged by name: {error}"
        ));
        self.log.record_error(None, error)
    }

    fn forbidden(&self, id: CallId, Forbidden { pid, mut comm, number }: Forbidden) -> Result<()> {
        comm.truncate(COMM_BYTES);
        let process = Process { call: id, pid, comm: comm.into(), program: None };
        let (name, note) = explain_forbidden(&process.comm, number);
        let mut table = self.calls.table();
        if !table.is_running(id) {
            return Err(violation("it named a call that is not running"));
        }
        table.note(id, &note);
        drop(table);
        let verdict = Verdict::denied_by(Layer::Seccomp);
        self.log.record(Source::Chock, Event::Syscall { process, syscall: name.into(), verdict })
    }

    /// The next message, or `None` once the machine has ended and has nothing more to say.
    fn next(&mut self) -> Result<Option<FromKeeper>> {
        loop {
            if let Some(network) = &self.network {
                network.check_broker()?;
            }
            match self.keeper.control.next()? {
                Some(FromKeeper::Failed(failure)) => return Err(failure.into()),
                Some(message) => return Ok(Some(message)),
                None => self.log.flush()?,
            }
            let deadline = self.keep_time()?;
            let ready = self.streams.wait(deadline).doing("wait for the sandbox")?;
            if ready.woken {
                _ = rustix::io::read(&self.keeper.wake, &mut [0; 8]);
                while let Ok(SaveRequest { pages, reply }) = self.save_requests.try_recv() {
                    _ = reply.send(self.save(&pages));
                }
            }
            // What the inside said last comes before its death, and before a new stream.
            if ready.control || ready.has_ended {
                match self.streams.read()? {
                    Read::Something => continue,
                    Read::Cut => {
                        // A native keeper closes its stream before its mounts go, which may take until the stop's deadline.
                        let stop_by = self.calls.table().stop_by.filter(|_| !self.endings.has_own_disk);
                        self.answer_by.get_or_insert_with(|| stop_by.unwrap_or_else(after_grace));
                    }
                    Read::Nothing => {}
                }
            }
            if ready.has_ended {
                return Ok(None);
            }
            if ready.link
                && let Some(port) = self.streams.serve_link()?
            {
                let stream = self.open_stream(port)?;
                self.streams.answer(port, stream);
            }
        }
    }

    /// Acts on the deadlines that have passed, and returns the next.
    fn keep_time(&mut self) -> Result<Option<Instant>> {
        let now = Instant::now();
        // The keeper has the same deadlines. This holds a guest to them whatever has become of its keeper.
        self.calls.end(Cause::Timeout, |_, call| call.deadline.is_some_and(|deadline| deadline <= now));
        let table = self.calls.table();
        let next =
            table.active.values().filter_map(|call| call.deadline).chain(table.stop_by).chain(self.answer_by).min();
        drop(table);
        if next.is_some_and(|next| next <= now) {
            return Err(self.keeper.machine.end_with("did not answer in time, and was killed"));
        }
        Ok(next.into_iter().chain(edits::keep_time(&self.calls, self.workspace.project_without_events())?).min())
    }

    /// The inside's end of a new stream. These are the only ports that there are.
    fn open_stream(&mut self, port: u32) -> Result<Option<OwnedFd>> {
        match port {
            link::CONTROL => {
                // Before the sandbox is built, the deadline is the boot's and stays.
                if self.enforced.is_some() {
                    self.answer_by = None;
                }
                self.streams.new_control().map(Some)
            }
            // Running out of descriptors refuses one connection, and no more.
            link::NETWORK => Ok(self.network.as_ref().and_then(|network| network.open_stream().ok())),
            chock_wire::changes::PORT => {
                let calls = Arc::clone(&self.calls);
                self.workspace.accept_stream(move |time| calls.allow_for_stopping(time))
            }
            _ => self.keeper.machine.open_stream(port),
        }
    }

    /// Nothing is sent or acknowledged meanwhile. So the guest is saved with every frame that the supervisor has not
    /// taken, and the supervisor with every frame that the guest has not.
    fn save(&mut self, pages: &std::fs::File) -> Result<(chock_vmm::Saved, SupervisorState)> {
        let (Some(memory), Some(enforced)) = (self.keeper.machine.memory(), self.enforced.clone()) else {
            return Err(Error::state("this sandbox's memory cannot be saved"));
        };
        let table = &mut *self.calls.table();
        table.closed.clone().map_or(Ok(()), Err)?;
        let began = Instant::now();
        let saved = self.keeper.control.hold_still(|channel| {
            let calls = table.active.iter().map(|(id, call)| (*id, call.cause.is_some())).collect();
            let (jobs, owners) = (table.jobs.keys().copied().collect(), self.recorder.owners.clone());
            Ok((
                memory.save(pages)?,
                SupervisorState { channel, calls, jobs, owners, names: self.recorder.names(), enforced },
            ))
        });
        // The guest could meet no deadline while it was paused.
        let deadlines = table.active.values_mut().map(|call| &mut call.deadline);
        for deadline in deadlines.chain([&mut table.stop_by, &mut self.answer_by]).flatten() {
            *deadline += began.elapsed();
        }
        saved
    }
}
