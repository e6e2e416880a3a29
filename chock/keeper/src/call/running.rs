//! A call from its start until its last process has gone.

use std::io::ErrorKind;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use chock_audit::syscall::{self, Waiting};
use chock_confine::cgroup::Controller;
use chock_confine::process::Status;
use chock_confine::seccomp::{Action, Listener};
use chock_confine::users::Caller;
use chock_confine::{During, Error, Layer, Result};
use chock_wire::{CallId, Ended, FromKeeper, How, Limit, Stream};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use super::context::CallContext;
use super::exec_request::ExecRequest;
use super::forbidden;
use super::handshake::{self, Place, Report};
use super::standby::{Parent, Standby};
use super::stdio::{Stdio, Watch};
use crate::control::{Control, to_failure};
use crate::processes;
use crate::rename::Renamer;
use crate::restart::{self, CallSignals};
use crate::trace::Trace;

/// A filesystem with less room than this counts as full.
const FULL_BELOW_BYTES: u64 = 1 << 20;

/// Ctrl-C and Ctrl-\, with the signals that a terminal makes of them.
const SIGNAL_KEYS: [(u8, i32); 2] = [(0x03, libc::SIGINT), (0x1c, libc::SIGQUIT)];

/// How often the keeper looks for the end of a call's jobs, where no listener tells it.
const JOB_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The parts of the keeper that a call works with.
pub struct Services<'a, 'keeper> {
    pub context: &'a CallContext<'keeper>,
    pub trace: &'a mut Trace<'keeper>,
    pub control: &'a mut Control,
    pub renamer: &'a mut Renamer,
    /// Whether the keeper's own exit follows, and reaps the call's PID 1.
    pub ends_with_call: bool,
}

pub struct Call {
    id: CallId,
    parent: Parent,
    /// `None` once the command has ended, and only its jobs are left.
    handshake: Option<OwnedFd>,
    /// Held back until the filter has a listener and the tracer knows of the call.
    request: Option<ExecRequest>,
    place: Option<Place>,
    /// Kept until every process is gone: without a listener, a forbidden call would fail instead of kill.
    listener: Option<Listener>,
    filter_in_use: bool,
    has_been_traced: bool,
    signals: CallSignals,
    pub stdio: Stdio,
    /// What is known so far of how it ends. A `how` that is set here wins over the command's status.
    how: Option<How>,
    wanted_namespace: bool,
    memory_hits: u64,
    pids_hits: u64,
    /// Whether a process was killed at the watched limit on memory while the call ran.
    pub hit_memory: bool,
    /// Readable at the call's time limit, and later when it is time to look for its jobs.
    pub timer: Option<OwnedFd>,
    killed_at: Option<Limit>,
}

/// A descriptor that is readable after `timeout`. There is none for a time that the clock cannot reach.
pub fn timer(timeout: Option<Duration>) -> Result<Option<OwnedFd>> {
    // A time of zero would disarm the timer.
    let timeout = timeout.map(|timeout| timeout.max(Duration::from_nanos(1)));
    let Some(it_value) = timeout.and_then(|timeout| Timespec::try_from(timeout).ok()) else { return Ok(None) };
    let timer =
        timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).during(Layer::Limits, "create a timer")?;
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once).during(Layer::Limits, "set a timer")?;
    Ok(Some(timer))
}

impl Call {
    pub fn start(
        id: CallId,
        call: chock_wire::Call,
        timeout: Option<Duration>,
        standby: Standby,
        context: &CallContext<'_>,
    ) -> Result<Self> {
        let prepared = Stdio::new(call.terminal)
            .during(Layer::Process, "create the standard streams")
            .and_then(|stdio| Ok((stdio, timer(timeout)?)));
        let ((stdio, inner_stdio), timer) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => {
                standby.discard();
                return Err(error);
            }
        };
        Ok(Self {
            id,
            parent: standby.parent,
            handshake: Some(standby.handshake),
            request: Some(ExecRequest { call, stdio: inner_stdio }),
            place: None,
            listener: None,
            filter_in_use: false,
            has_been_traced: false,
            signals: CallSignals::default(),
            stdio,
            how: None,
            wanted_namespace: false,
            memory_hits: context.cgroup.hits(Controller::Memory),
            pids_hits: context.cgroup.hits(Controller::Pids),
            hit_memory: false,
            timer,
            killed_at: None,
        })
    }

    pub fn has_only_jobs(&self) -> bool {
        self.handshake.is_none()
    }

    /// What [`processes`] knows its processes by.
    pub fn mark(&self) -> Option<u64> {
        self.place.map(|place| place.cgroup_namespace)
    }

    pub fn watches(&self, takes_events: bool) -> impl Iterator<Item = (Watch, BorrowedFd<'_>, PollFlags)> {
        let filter = if self.filter_in_use && takes_events { self.listener.as_ref() } else { None };
        let readable = [
            filter.map(|listener| (Watch::Filter, listener.as_fd())),
            self.timer.as_ref().map(|timer| (Watch::Timer, timer.as_fd())),
            self.handshake.as_ref().map(|socket| (Watch::Handshake, socket.as_fd())),
        ];
        self.stdio.watches().chain(readable.into_iter().flatten().map(|(watch, it)| (watch, it, PollFlags::IN)))
    }

    pub fn filter(&self) -> Option<BorrowedFd<'_>> {
        self.listener.as_ref().map(AsFd::as_fd)
    }

    pub fn signal(&mut self, signal: i32, trace: &mut Trace<'_>) {
        trace.expect_signal(&mut self.signals, signal);
        if let Some(signal) = Signal::from_named_raw(signal) {
            self.parent.signal(signal);
        }
    }

    pub fn accept_input(&mut self, bytes: Vec<u8>, trace: &mut Trace<'_>) {
        for (key, signal) in SIGNAL_KEYS {
            if self.stdio.has_terminal() && bytes.contains(&key) {
                trace.expect_signal(&mut self.signals, signal);
            }
        }
        self.stdio.accept_input(bytes);
    }

    pub fn close_output(&mut self, stream: Stream, trace: &mut Trace<'_>) {
        if self.stdio.has_terminal() {
            trace.expect_signal(&mut self.signals, libc::SIGHUP);
        }
        self.stdio.close_output(stream);
    }

    /// Kills every process of the call.
    pub fn kill(&self) {
        self.parent.signal(Signal::KILL);
        if let (Parent::Shared(..), Some(mark)) = (&self.parent, self.mark()) {
            processes::kill_marked(mark);
        }
    }

    pub fn kill_at(&mut self, limit: Limit) {
        self.killed_at.get_or_insert(limit);
        if !self.has_only_jobs() {
            self.timer = None;
        }
        self.kill();
    }

    /// Deals with a part that is ready. Breaks once the command and all that it started have gone, and the supervisor has been told.
    pub fn tend(&mut self, watch: Watch, keeper: &mut Services<'_, '_>) -> Result<ControlFlow<()>> {
        match watch {
            Watch::Input => self.stdio.write_input(self.id, keeper.control)?,
            Watch::Output(stream) if self.has_only_jobs() => self.stdio.discard_output(stream),
            Watch::Output(stream) => _ = self.stdio.read_output(self.id, stream, keeper.control)?,
            Watch::Filter => self.answer_filter(keeper)?,
            Watch::Timer if !self.has_only_jobs() => self.kill_at(Limit::Time),
            Watch::Timer if self.has_jobs() => self.timer = timer(Some(JOB_CHECK_INTERVAL))?,
            Watch::Timer | Watch::FilterUnused if self.has_only_jobs() => {
                keeper.trace.catch_up(keeper.control)?;
                keeper.control.send(&FromKeeper::JobsEnded(self.id))?;
                return Ok(ControlFlow::Break(()));
            }
            Watch::Timer | Watch::FilterUnused => self.filter_in_use = false,
            Watch::Handshake => return self.hear(keeper),
        }
        Ok(ControlFlow::Continue(()))
    }

    fn hear(&mut self, keeper: &mut Services<'_, '_>) -> Result<ControlFlow<()>> {
        let Some(socket) = &self.handshake else { return Ok(ControlFlow::Continue(())) };
        let report = handshake::receive(socket).during(Layer::Keeper, "hear from a call").unwrap_or_else(|error| {
            self.refuse(&error);
            None
        });
        match report {
            Some((Report::Confined(_), None)) if keeper.context.profile.needs_listener => {
                self.refuse(&Error::new(Layer::Seccomp, "take over a call's filter", "it sent no listener"));
            }
            Some((Report::Confined(place), listener)) => self.begin(place, listener.map(Listener::from), keeper)?,
            Some((Report::Failed(failure), _)) => self.how = Some(How::Refused(failure)),
            Some((Report::Ended { how, killed_processes }, _)) => {
                let flow = self.finish(how, killed_processes, keeper)?;
                if let Parent::Own(reaper) = &self.parent {
                    // Its namespaces take a while to go, and the caller need not wait for that.
                    keeper.control.write()?;
                    reaper.signal(Signal::KILL);
                    if !keeper.ends_with_call {
                        keeper.trace.restarter.tend_until_ended(reaper);
                        reaper.wait()?;
                    }
                }
                return Ok(flow);
            }
            None => {
                let how = self.wait_for_silent_parent(keeper.trace)?;
                return self.finish(how, 0, keeper);
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// For a PID 1 that has gone without a report, as it does when it is killed.
    fn wait_for_silent_parent(&self, trace: &mut Trace<'_>) -> Result<How> {
        let Parent::Own(reaper) = &self.parent else {
            return Ok(How::Signalled(Signal::KILL.as_raw().try_into().unwrap_or(u8::MAX)));
        };
        trace.restarter.tend_until_ended(reaper);
        Ok(match reaper.wait()? {
            Status::Signalled(signal) => How::Signalled(signal.try_into().unwrap_or(u8::MAX)),
            Status::Exited(_) => How::Refused(to_failure(&Error::in_layer(Layer::Process, "the call's PID 1 failed"))),
        })
    }

    /// For a command that is under every layer: has it watched, then tells it what to run.
    fn begin(&mut self, place: Place, listener: Option<Listener>, keeper: &mut Services<'_, '_>) -> Result<()> {
        if let Some(listener) = &listener {
            listener.wake_in_turn();
        }
        (self.listener, self.filter_in_use, self.place) = (listener, true, Some(place));
        self.signals.pid_namespace = place.pid_namespace;
        match self.parent {
            Parent::Own(_) => keeper.trace.watch(self.id, place.pid_namespace)?,
            Parent::Shared(..) => {
                // The events of an earlier process with this id must come first.
                keeper.trace.catch_up(keeper.control)?;
                keeper.control.send(&FromKeeper::Started(self.id, place.pid))?;
            }
        }
        let (Some(request), Some(socket)) = (self.request.take(), &self.handshake) else { return Ok(()) };
        match request.send(socket) {
            // The call has been killed meanwhile, and the end of the handshake says so next.
            Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {}
            Err(error) => self.refuse(&Error::new(Layer::Process, "pass the command on", error)),
            Ok(()) => {}
        }
        Ok(())
    }

    /// Ends this call, and no other, with an error.
    fn refuse(&mut self, error: &Error) {
        self.how = Some(How::Refused(to_failure(error)));
        self.kill();
    }

    fn answer_filter(&mut self, keeper: &mut Services<'_, '_>) -> Result<()> {
        let Services { context, trace, control, renamer, .. } = keeper;
        let Some(listener) = &self.listener else { return Ok(()) };
        let Some(held) = listener.receive().during(Layer::Seccomp, "hear from a call's filter")? else { return Ok(()) };
        let (number, arguments) = (held.number, held.arguments);
        let action = context.profile.filter.table.decide(number, &arguments);
        let (Some(thread), false) = (held.thread, action == Action::Kill) else {
            trace.catch_up(control)?;
            let forbidden = forbidden::kill(listener, &held);
            if self.place.is_some_and(|place| place.pid == forbidden.pid) {
                self.how.get_or_insert(How::Forbidden);
            }
            return control.send(&FromKeeper::Forbidden(self.id, forbidden));
        };
        let refusal = if let Action::Fail(errno) = action { Some(errno) } else { None };
        if number == libc::SYS_clone {
            self.wanted_namespace = true;
            listener.answer(&held, refusal);
            return Ok(());
        }
        let other_answer = trace.restarter.before_release(&mut self.signals, thread, &held);
        if restart::is_own_call(number) {
            listener.answer(&held, other_answer);
            return Ok(());
        }
        let caller = context.profile.users.as_ref().map_or(Caller::Owner, |users| users.caller(thread));
        let release = || {
            if refusal.is_some() { listener.answer(&held, refusal) } else { renamer.release(listener, &held, caller) }
        };
        let traced = match caller {
            Caller::Owner => syscall::Caller::Own,
            Caller::Root => syscall::Caller::Root,
            Caller::Other(ids) => syscall::Caller::Other(ids.uid),
        };
        let waiting = Waiting { call: self.id, thread, number, arguments, refusal, caller: traced };
        if !std::mem::replace(&mut self.has_been_traced, true) {
            trace.check(&waiting)?;
        }
        caller.lend_ids(|| trace.record(&waiting, release, control))?
    }

    /// Whether any process is still under the call's filter. The kernel hangs the listener up after the last one.
    fn has_jobs(&self) -> bool {
        let Parent::Shared(..) = self.parent else { return false };
        let Some(listener) = &self.listener else { return self.mark().is_some_and(processes::is_any_marked) };
        let mut polled = [PollFd::new(listener, PollFlags::empty())];
        poll(&mut polled, Some(&Timespec::default())) == Ok(0)
    }

    /// Tells the supervisor that the command has ended.
    fn finish(&mut self, how: How, killed_processes: u32, keeper: &mut Services<'_, '_>) -> Result<ControlFlow<()>> {
        let Services { context, trace, control, .. } = keeper;
        self.stdio.drain(self.id, control)?;
        // What a finished call wrote must outlive a guest that is killed. On tmpfs this does nothing.
        if let Some(scratch) = context.scratch.as_ref().and_then(|path| std::fs::File::open(path).ok()) {
            match rustix::fs::syncfs(scratch) {
                // The call is told of a full disk below.
                Ok(()) | Err(rustix::io::Errno::NOSPC) => {}
                failed => failed.during(Layer::Guest, "write the changes to the scratch disk")?,
            }
        }
        trace.unwatch(self.id)?;
        trace.catch_up(control)?;
        let is_full = |path: &PathBuf| {
            rustix::fs::statvfs(path)
                .is_ok_and(|room| room.f_bavail * room.f_frsize < FULL_BELOW_BYTES || room.f_favail == 0)
        };
        let has_jobs = self.has_jobs();
        let ended = Ended {
            how: self.how.take().unwrap_or(how),
            killed_processes,
            has_jobs,
            wanted_namespace: self.wanted_namespace,
            lacked_listener: self.place.is_some() && self.listener.is_none(),
            killed_at: self.killed_at,
            hit_memory: self.hit_memory || context.cgroup.hits(Controller::Memory) > self.memory_hits,
            hit_pids: context.cgroup.hits(Controller::Pids) > self.pids_hits,
            scratch_is_full: context.scratch.as_ref().is_some_and(is_full),
        };
        control.send(&FromKeeper::Ended(self.id, ended))?;
        if !has_jobs {
            return Ok(ControlFlow::Break(()));
        }
        let check = timer(self.listener.is_none().then_some(JOB_CHECK_INTERVAL))?;
        (self.handshake, self.timer, self.filter_in_use) = (None, check, true);
        self.stdio.keep_open_for_jobs();
        Ok(ControlFlow::Continue(()))
    }
}
