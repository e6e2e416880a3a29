//! What the keeper does at each ptrace stop of one thread.

use std::io;
use std::time::Instant;

use chock_confine::arch::{SyscallHistory, numbers};
use chock_confine::sys::ptrace::{Registers, SignalInfo, Stop, Tracee};

use super::remainder::{Step, Wait, rest_of_transfer};
use super::signals::{Disposition, as_int, disposition};

// What an interrupted system call returns inside the kernel, from include/linux/errno.h.
/// Fail with `EINTR` after a handler that lacks `SA_RESTART`, and else restart.
const RESTART_IF_ASKED: i64 = -512;
pub const RESTART_ALWAYS: i32 = 513;

const ALL_SIGNALS: u64 = u64::MAX;

#[derive(Debug, Default)]
enum Activity {
    #[default]
    Running,
    /// A signal has cut short a system call that the keeper did not see begin. The signal is held here until the thread
    /// has entered the call again.
    Reentering { held: SignalInfo },
    /// It makes an interrupted system call again, to find out whether the call itself would wait. Meanwhile its signal
    /// is held here, and the others are blocked.
    Retrying { held: SignalInfo, mask: u64, has_entered: bool, was_let_through: bool },
    /// It does the rest of a system call that an ignored signal has cut short, in a first step and then those in `rest`.
    /// Its signals are blocked until each step has entered the kernel.
    Finishing { original: Box<Registers>, mask: Option<u64>, step: Step, rest: Vec<Step> },
}

#[derive(Debug, Default)]
pub struct Thread {
    activity: Activity,
    history: SyscallHistory,
    /// The number and arguments of the last system call that the keeper let through.
    last_call: Option<(i64, [u64; 6])>,
    /// A retry has shown that the system call itself was interrupted.
    is_truly_interrupted: bool,
    /// The details of a held signal, which the kernel loses when the signal is sent again.
    resent: Option<SignalInfo>,
    /// When a wait that an ignored signal has cut short must end.
    deadline: Option<Instant>,
    /// A debugger wants the thread, so it is let go at its next stop.
    pub is_leaving: bool,
}

/// Whether a signal may rightly interrupt this held system call, as one that waits for a FIFO or a peer.
fn may_wait(number: i64) -> bool {
    use numbers::{SYS_connect, SYS_creat, SYS_open, SYS_openat, SYS_openat2, SYS_sendmmsg, SYS_sendmsg, SYS_sendto};
    [SYS_open, SYS_openat, SYS_openat2, SYS_creat, SYS_connect, SYS_sendto, SYS_sendmsg, SYS_sendmmsg].contains(&number)
}

/// Whether the filter holds this system call for the keeper.
fn is_held(registers: &Registers) -> bool {
    let is_plain_send = registers.number() == numbers::SYS_sendto && as_int(registers.arguments()[5]) == 0;
    !is_plain_send
        && chock_audit::syscall::traced().chain(super::own_calls()).any(|number| number == registers.number())
}

fn read_word(tracee: Tracee, address: u64) -> Option<u32> {
    let mut word = [0; 4];
    chock_audit::syscall::read_memory(tracee.0, address, &mut word).ok().map(|_| u32::from_ne_bytes(word))
}

impl Thread {
    /// For a held system call that is about to be let through.
    pub fn before_release(&mut self, tracee: Tracee, number: i64, arguments: [u64; 6]) {
        self.last_call = Some((number, arguments));
        self.is_truly_interrupted = false;
        if let Activity::Retrying { was_let_through, .. } = &mut self.activity {
            *was_let_through = true;
            // This stands in for the held signal: where the call would wait, it returns at once.
            _ = tracee.interrupt();
        }
    }

    /// Deals with a stop, and lets the thread go on. Returns whether it is still traced.
    pub fn on_stop(&mut self, tracee: Tracee, stop: Stop) -> io::Result<bool> {
        let is_idle = matches!(self.activity, Activity::Running);
        let signal = match stop {
            Stop::Gone => return Ok(false),
            // A new program starts with no handlers.
            Stop::Exec => return tracee.detach().map(|()| false),
            Stop::Group | Stop::Other if self.is_leaving && is_idle => return tracee.detach().map(|()| false),
            Stop::Group => return tracee.listen().map(|()| true),
            Stop::Other => 0,
            Stop::Signal(signal) if is_idle => self.on_signal(tracee, signal)?,
            Stop::Signal(signal) => signal,
            Stop::Syscall => self.on_syscall_stop(tracee)?,
        };
        if self.is_leaving {
            // Any stop uses up the interrupt that was to bring the thread here.
            tracee.interrupt()?;
        }
        match self.activity {
            Activity::Running if !SyscallHistory::IS_KEPT => tracee.resume(signal)?,
            _ => tracee.resume_until_syscall(signal)?,
        }
        Ok(true)
    }

    /// Returns the signal to deliver now, or 0.
    fn on_signal(&mut self, tracee: Tracee, signal: i32) -> io::Result<i32> {
        self.restore_details(tracee, signal)?;
        let (now, instruction_at) = (tracee.registers()?, |address| read_word(tracee, address));
        self.history.catch_up(now, instruction_at, || tracee.last_first_argument().ok());
        let registers = self.history.at_signal(now);
        if self.history.missed_call(registers, instruction_at).is_some_and(|call| is_held(&call)) {
            self.activity = Activity::Reentering { held: tracee.signal_info()? };
            return Ok(0);
        }
        if registers.result() == RESTART_IF_ASKED && is_held(&registers) {
            return self.on_interrupted_call(tracee, signal, registers);
        }
        // The kernel drops an ignored signal when it is sent, unless the thread is traced. Then it wakes the thread, and
        // that must not show.
        let (is_ignored, deadline) = (|| disposition(tracee.0, signal) == Disposition::Ignored, self.deadline.take());
        if let Some(wait) = Wait::interrupted(tracee.0, &registers)
            && is_ignored()
        {
            let Some(timeout) = wait.timeout else {
                self.begin_step(tracee, registers, Step::again(&registers), Vec::new())?;
                return Ok(0);
            };
            // Nobody saw the wait begin, so its time counts from the first signal. A time-out may come late, but never early.
            self.deadline = deadline.or_else(|| Instant::now().checked_add(timeout));
            let left = self.deadline.map_or(timeout, |deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_zero() {
                self.deadline = None;
                tracee.set_registers(&registers.with_result(wait.result_at_timeout))?;
                return Ok(signal);
            }
            self.begin_step(tracee, registers, Step::wait(&registers, left), Vec::new())?;
            return Ok(0);
        }
        let mut rest = rest_of_transfer(tracee.0, &registers).unwrap_or_default();
        if let Some(step) = rest.pop()
            && is_ignored()
        {
            self.begin_step(tracee, registers, step, rest)?;
            return Ok(0);
        }
        Ok(signal)
    }

    fn begin_step(&mut self, tracee: Tracee, original: Registers, step: Step, rest: Vec<Step>) -> io::Result<()> {
        self.activity =
            Activity::Finishing { original: original.into(), mask: Some(tracee.blocked_signals()?), step, rest };
        tracee.set_blocked_signals(ALL_SIGNALS)?;
        tracee.set_registers(&original.repeating(step.number, step.arguments))
    }

    fn end_step(&mut self, tracee: Tracee, original: Registers, step: Step, mut rest: Vec<Step>) -> io::Result<()> {
        let result = tracee.registers()?.result();
        let Some(length) = step.length else {
            if result != -i64::from(libc::EINTR) {
                self.deadline = None;
            }
            return self.leave_with(tracee, original.with_result(result));
        };
        let so_far = original.with_result(original.result().saturating_add(result.max(0)));
        match rest.pop() {
            Some(next) if u64::try_from(result) == Ok(length) => self.begin_step(tracee, so_far, next, rest),
            _ => self.leave_with(tracee, so_far),
        }
    }

    fn leave_with(&mut self, tracee: Tracee, registers: Registers) -> io::Result<()> {
        self.history.amend(registers);
        tracee.set_registers(&registers)
    }

    /// Whether an interrupted system call can only have been waiting for the keeper. If so it is set to restart, and to
    /// the program the signal came just before the call.
    fn restart_if_only_held(&mut self, tracee: Tracee, registers: Registers) -> io::Result<bool> {
        // With no last call, the keeper has attached since, perhaps while this one was waiting.
        let may_have_run = self.last_call.is_none_or(|last| last == (registers.number(), registers.arguments()));
        if may_have_run && may_wait(registers.number()) {
            return Ok(false);
        }
        self.leave_with(tracee, registers.with_result(-i64::from(RESTART_ALWAYS)))?;
        Ok(true)
    }

    /// The signal came either while the filter held the system call, or while the call itself waited. The registers are
    /// the same in both cases, but only in the second may the call fail.
    fn on_interrupted_call(&mut self, tracee: Tracee, signal: i32, registers: Registers) -> io::Result<i32> {
        if self.restart_if_only_held(tracee, registers)? {
            return Ok(signal);
        }
        if disposition(tracee.0, signal) != Disposition::Caught || std::mem::take(&mut self.is_truly_interrupted) {
            return Ok(signal);
        }
        // With its signal withheld, the thread restarts the call.
        let (held, mask) = (tracee.signal_info()?, tracee.blocked_signals()?);
        self.activity = Activity::Retrying { held, mask, has_entered: false, was_let_through: false };
        tracee.set_blocked_signals(ALL_SIGNALS)?;
        Ok(0)
    }

    /// Returns the signal to send now, or 0.
    fn on_syscall_stop(&mut self, tracee: Tracee) -> io::Result<i32> {
        let left = self.history.at_syscall_stop(tracee.registers()?);
        match std::mem::take(&mut self.activity) {
            Activity::Running => {
                // Where the kernel has forgotten the call by the time of the signal, this is the last chance to restart it.
                if let Some(call) = left.filter(|call| call.result() == RESTART_IF_ASKED && is_held(call)) {
                    self.restart_if_only_held(tracee, call)?;
                }
            }
            Activity::Reentering { held } => {
                self.resent = Some(held);
                return Ok(held.signal());
            }
            Activity::Retrying { held, mask, has_entered: false, was_let_through } => {
                self.activity = Activity::Retrying { held, mask, has_entered: true, was_let_through };
            }
            Activity::Retrying { held, mask, was_let_through, .. } => {
                self.is_truly_interrupted = was_let_through && tracee.registers()?.result() == RESTART_IF_ASKED;
                self.resent = Some(held);
                tracee.set_blocked_signals(mask)?;
                return Ok(held.signal());
            }
            Activity::Finishing { original, mask: Some(mask), step, rest } => {
                self.activity = Activity::Finishing { original, mask: None, step, rest };
                tracee.set_blocked_signals(mask)?;
            }
            Activity::Finishing { original, mask: None, step, rest } => self.end_step(tracee, *original, step, rest)?,
        }
        Ok(0)
    }

    fn restore_details(&mut self, tracee: Tracee, signal: i32) -> io::Result<()> {
        let Some(original) = self.resent.filter(|info| info.signal() == signal) else { return Ok(()) };
        if tracee.signal_info()?.is_from_kernel() {
            self.resent = None;
            tracee.set_signal_info(&original)?;
        } else if signal < libc::SIGRTMIN() {
            // It has merged with another that was pending, as signals that do not queue may.
            self.resent = None;
        }
        Ok(())
    }
}
