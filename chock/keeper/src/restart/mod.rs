//! Keeps the syscall tracer from changing what a program's system calls return.
//!
//! Until the keeper has received a held system call, a signal can interrupt it. If the signal's handler lacks
//! `SA_RESTART`, the call then fails with `EINTR`, even one such as `mkdir` that never does otherwise. Only a ptracer can
//! tell the kernel to restart it. So the keeper attaches to a process when it installs such a handler, and lets go of it
//! at its next exec.
//!
//! Most interpreters have such a handler for SIGINT or SIGTERM, and never get the signal. For those signals the keeper
//! waits until one is about to be sent, so that most processes are never attached to.

mod remainder;
mod signals;
mod thread;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use chock_confine::arch::SyscallHistory;
use chock_confine::proc_files::PROC;
use chock_confine::process::Child;
use chock_confine::seccomp::Notification;
use chock_confine::signal_calls::{SENDING_CALLS, SENT_SIGNALS};
use chock_confine::sys::ptrace::{self, Stop, Tracee};
use nix::sys::signal::Signal;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Pid;

use self::signals::{as_int, bit, installs_interrupting_handler, mask_of};
use self::thread::{RESTART_ALWAYS, Thread};

/// How long a debugger's request waits for the keeper to let go of its target.
const HANDOVER_TIME: Duration = Duration::from_secs(1);
/// So many stops are dealt with in a row, so that a storm of signals cannot keep the keeper from its other work.
const MAX_STOPS_AT_ONCE: usize = 64;
const SHORT_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// The system calls that the filter holds for this module, and that are not recorded.
pub fn own_calls() -> impl Iterator<Item = i64> {
    let sending = SENDING_CALLS.into_iter().map(|(number, _)| number);
    sending.chain([libc::SYS_rt_sigaction, libc::SYS_timer_create, libc::SYS_ptrace])
}

pub fn is_own_call(number: i64) -> bool {
    own_calls().any(|own| own == number)
}

/// What is known of one call's signals.
#[derive(Debug)]
pub struct CallSignals {
    /// The inode of the call's pid namespace.
    pub pid_namespace: u64,
    /// The signals that may arrive.
    expected: u64,
}

impl Default for CallSignals {
    fn default() -> Self {
        Self { pid_namespace: 0, expected: !mask_of(&SENT_SIGNALS) }
    }
}

impl CallSignals {
    fn has(&self, thread: Pid) -> bool {
        rustix::fs::stat(format!("/proc/{thread}/ns/pid")).is_ok_and(|namespace| namespace.st_ino == self.pid_namespace)
    }
}

#[derive(Debug, Default)]
pub struct Restarter {
    threads: HashMap<Tracee, Thread>,
    /// Readable when a tracee has stopped. It is made with the first tracee.
    stops: Option<SignalFd>,
}

impl Restarter {
    /// When this is readable, call [`Self::tend`].
    pub fn watch(&self) -> Option<BorrowedFd<'_>> {
        self.stops.as_ref().map(AsFd::as_fd)
    }

    pub fn tend(&mut self) {
        let Some(stops) = &self.stops else { return };
        _ = stops.read_signal();
        for _ in 0..MAX_STOPS_AT_ONCE {
            let Some((tracee, stop)) = ptrace::next_stop() else { return };
            if stop == Stop::Exec
                && let Some(former) = tracee.former_self()
            {
                self.threads.remove(&former);
            }
            // A request fails only for a thread that was killed meanwhile, whose end is reported next.
            if let Ok(false) = self.threads.entry(tracee).or_default().on_stop(tracee, stop) {
                self.threads.remove(&tracee);
            }
        }
        // More may be waiting, so the descriptor is made readable again.
        _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::CHILD);
    }

    /// Waits until a call's PID 1 has ended, which it cannot before the keeper has reaped that call's tracees.
    pub fn tend_until_ended(&mut self, reaper: &Child) {
        while self.stops.is_some() && !reaper.has_ended() {
            self.wait_and_tend(Some(reaper.as_fd()));
        }
    }

    fn wait_and_tend(&mut self, other: Option<BorrowedFd<'_>>) {
        let watched = self.watch().into_iter().chain(other);
        let mut polled: Vec<_> = watched.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
        _ = poll(&mut polled, Some(&SHORT_WAIT));
        self.tend();
    }

    /// For a held system call that is about to be let through. Returns an error number to answer with instead.
    pub fn before_release(&mut self, call: &mut CallSignals, thread: Pid, held: &Notification) -> Option<i32> {
        let Notification { number, arguments, .. } = *held;
        if let Some(known) = self.threads.get_mut(&Tracee(thread)) {
            known.before_release(Tracee(thread), number, arguments);
        }
        match number {
            libc::SYS_rt_sigaction => {
                let may_arrive = call.expected & bit(as_int(arguments[0])) != 0;
                if may_arrive
                    && !self.threads.contains_key(&Tracee(thread))
                    && installs_interrupting_handler(thread, held)
                {
                    self.attach(thread);
                    if SyscallHistory::IS_KEPT {
                        // Its system calls are seen only from its first stop on. This one waits for nothing else.
                        _ = Tracee(thread).interrupt();
                    }
                }
            }
            libc::SYS_timer_create => self.expect_timer(call, thread, arguments[1]),
            libc::SYS_ptrace => return self.make_way_for_debugger(call, thread, arguments),
            _ => {
                if let Some((_, argument)) = SENDING_CALLS.into_iter().find(|(sending, _)| *sending == number) {
                    self.expect(call, as_int(arguments[usize::from(argument)]));
                }
            }
        }
        None
    }

    /// `event` is the address of a `struct sigevent`, which has its signal after a value of eight bytes.
    fn expect_timer(&mut self, call: &mut CallSignals, thread: Pid, event: u64) {
        let mut signal = [0; 4];
        if chock_audit::syscall::read_memory(thread, event.wrapping_add(8), &mut signal).is_ok() {
            self.expect(call, i32::from_ne_bytes(signal));
        }
    }

    /// For a signal that is about to be sent within the call, or to it.
    pub fn expect(&mut self, call: &mut CallSignals, signal: i32) {
        if bit(signal) & !call.expected == 0 {
            return;
        }
        call.expected |= bit(signal);
        for process in PROC.processes() {
            if call.has(process) && PROC.status(process).is_some_and(|status| status.sigcgt & bit(signal) != 0) {
                self.attach(process);
            }
        }
    }

    /// Attaches to every thread of the process that `thread` belongs to. One that a debugger has is left to it.
    fn attach(&mut self, thread: Pid) {
        if self.stops.is_none() {
            let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
            self.stops = SignalFd::with_flags(&Signal::SIGCHLD.into(), flags).ok();
        }
        // A thread that is not yet attached to may start another, so this goes on until none is new.
        let mut found_one = self.stops.is_some();
        while std::mem::take(&mut found_one) {
            for tracee in PROC.threads(thread).into_iter().map(Tracee) {
                if !self.threads.contains_key(&tracee) && tracee.seize().is_ok() {
                    self.threads.insert(tracee, Thread::default());
                    found_one = true;
                }
            }
        }
    }

    /// A thread can have one ptracer only. Returns an error number to answer the debugger's request with.
    fn make_way_for_debugger(&mut self, call: &CallSignals, thread: Pid, arguments: [u64; 6]) -> Option<i32> {
        if arguments[0] == u64::from(libc::PTRACE_TRACEME) {
            self.threads.get_mut(&Tracee(thread))?.is_leaving = true;
            // The thread stops on its way out of the request, is let go, and makes the request again.
            Tracee(thread).interrupt().ok()?;
            return Some(RESTART_ALWAYS);
        }
        let is_attaching = [libc::PTRACE_ATTACH, libc::PTRACE_SEIZE].map(u64::from).contains(&arguments[0]);
        if !is_attaching || self.threads.is_empty() {
            return None;
        }
        // The target is looked for in /proc, as it may be so new that its first stop has not been reported.
        let keeper = rustix::process::getpid().as_raw_pid();
        let is_target = |candidate: &Pid| {
            let Some(status) = PROC.status(*candidate) else { return false };
            let inner_id = status.nspid.and_then(|ids| ids.last().copied());
            status.tracerpid == keeper && inner_id == Some(as_int(arguments[1])) && call.has(*candidate)
        };
        let mut threads = PROC.processes().into_iter().flat_map(|process| PROC.threads(process));
        let target = Tracee(threads.find(is_target)?);
        self.threads.entry(target).or_default().is_leaving = true;
        target.interrupt().ok()?;
        let began = Instant::now();
        while self.threads.contains_key(&target) && began.elapsed() < HANDOVER_TIME {
            self.wait_and_tend(None);
        }
        None
    }
}
