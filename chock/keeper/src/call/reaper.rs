//! A call's own PID 1. It enters the namespaces, forks the command, passes signals on and reaps. It never execs.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use chock_confine::cgroup::Birth;
use chock_confine::proc_files::PROC;
use chock_confine::process::{self, Namespaces};
use chock_confine::{During, Layer, Result, sys};
use chock_wire::How;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, kill_process_group, wait};

use super::command;
use super::context::CallContext;
use super::handshake::{self, Report};

const LOOK: Duration = Duration::from_millis(2);
const AT_REST: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_millis(500);

pub fn run(handshake: &OwnedFd, context: &CallContext<'_>, birth: Birth) -> i32 {
    let report = match start_command(handshake, context, birth).and_then(reap_until) {
        Ok(how) => Report::Ended { how, killed_processes: end_the_rest() },
        Err(error) => Report::from(error),
    };
    let is_sent = handshake::send(handshake, &report).is_ok();
    // A command that got no request ends by a signal or a refusal, and then only an exit shows that the standby is gone.
    let has_run =
        matches!(report, Report::Ended { how: How::Exited(status), .. } if i32::from(status) != command::REFUSED);
    if is_sent && has_run {
        // An exit would hold the processor that the keeper was woken on. It kills this once the caller has been told.
        loop {
            _ = sys::wait_for_signal();
        }
    }
    i32::from(!is_sent)
}

#[expect(unsafe_code, reason = "a forked child closes the descriptors that it inherited")]
fn start_command(handshake: &OwnedFd, context: &CallContext<'_>, birth: Birth) -> Result<Pid> {
    context.profile.enter_namespaces(context.cgroup, birth)?;
    // SAFETY: this is a fresh fork, which has used the cgroup's descriptors for the last time and drops none of the keeper's.
    unsafe { sys::close_all_except(&context.needed_with(handshake)) }
        .during(Layer::Process, "close inherited descriptors")?;
    Ok(process::fork(Namespaces::empty(), || command::run(handshake, &context.profile))?.pid)
}

pub fn how(status: WaitStatus) -> How {
    let byte = |number: i32| u8::try_from(number).unwrap_or(u8::MAX);
    match status.terminating_signal() {
        Some(signal) => How::Signalled(byte(signal)),
        None => How::Exited(status.exit_status().map_or(u8::MAX, byte)),
    }
}

/// Signals a command's process group. It has no group of its own until it is set up.
pub fn pass_on(command: Pid, signal: i32) {
    let signal = Signal::from_named_raw(signal).unwrap_or(Signal::TERM);
    if kill_process_group(command, signal).is_err() {
        _ = kill_process(command, signal);
    }
}

fn reap_until(command: Pid) -> Result<How> {
    loop {
        match sys::wait_for_signal() {
            Ok((libc::SIGCHLD, _)) => {
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                    if pid == command {
                        return Ok(how(status));
                    }
                }
            }
            // Only the keeper is outside this pid namespace.
            Ok((signal, 0)) => pass_on(command, signal),
            Ok(_) => {}
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error).during(Layer::Process, "wait for the command"),
        }
    }
}

/// For each process but this one, how often it has been switched out. `None` if one is running.
fn progress() -> Option<Vec<(Pid, Option<u64>)>> {
    let mut all = Vec::new();
    for process in PROC.processes().into_iter().filter(|process| !process.is_init()) {
        let Some(status) = PROC.status(process) else { continue };
        if status.state.starts_with(['R', 'D']) {
            return None;
        }
        all.push((process, status.voluntary_ctxt_switches));
    }
    Some(all)
}

/// Git and Python leave helpers that end by themselves a moment after the command, and may hold a lock until then. So this
/// waits while what is left is at work.
fn let_helpers_finish(any_child: WaitOptions) {
    let (began, mut last, mut last_change) = (Instant::now(), None, Instant::now());
    loop {
        match wait(any_child | WaitOptions::NOHANG) {
            Ok(Some(_)) if began.elapsed() < LONGEST_WAIT => continue,
            Ok(Some(_)) => return,
            Ok(None) => std::thread::sleep(LOOK),
            Err(_) => return,
        }
        let now = progress();
        if now.is_none() || now != last {
            (last, last_change) = (now, Instant::now());
        }
        if last_change.elapsed() >= AT_REST || began.elapsed() >= LONGEST_WAIT {
            return;
        }
    }
}

/// Kills and reaps whatever the command left behind, so that nothing runs after its end has been reported. Returns how
/// many processes were still alive.
fn end_the_rest() -> u32 {
    let any_child = WaitOptions::from_bits_retain(libc::__WALL.cast_unsigned());
    let_helpers_finish(any_child);
    // Process group 1 is kill(2)'s -1: every process of this pid namespace but its PID 1.
    _ = kill_process_group(Pid::INIT, Signal::KILL);
    let mut killed = 0;
    loop {
        match wait(any_child) {
            Ok(Some((_, status))) if status.terminating_signal() == Some(libc::SIGKILL) => killed += 1,
            Ok(_) | Err(Errno::INTR) => {}
            Err(_) => return killed,
        }
    }
}
