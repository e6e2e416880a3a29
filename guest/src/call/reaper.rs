//! A call's PID 1. It enters the namespaces, forks the command, passes signals on and reaps. It never execs.

use std::os::fd::{AsFd, OwnedFd};

use chock_confine::process::{self, Namespaces};
use chock_confine::sys;
use chock_wire::How;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, wait};

use super::handshake::{self, Report};
use super::{Surroundings, command};
use crate::failure::{Doing, Result};

pub fn run(handshake: &OwnedFd, around: &Surroundings<'_>) -> i32 {
    let report = match start_command(handshake, around).and_then(reap_until) {
        Ok(how) => Report::Ended(how),
        Err(fatal) => Report::from(fatal),
    };
    let is_sent = handshake::send(handshake, &report).is_ok();
    // A command that got no order ends by a signal or a refusal, and then only an exit shows that the vacancy is gone.
    let was_ordered = matches!(report, Report::Ended(How::Exited(status)) if i32::from(status) != command::REFUSED);
    if is_sent && was_ordered {
        // An exit would hold the processor that the keeper was woken on. It kills this once the caller has been told.
        loop {
            _ = sys::wait_for_signal();
        }
    }
    i32::from(!is_sent)
}

fn start_command(handshake: &OwnedFd, around: &Surroundings<'_>) -> Result<Pid> {
    around.profile.enter_namespaces(around.cgroup)?;
    sys::close_all_except(&[handshake.as_fd()]).doing("process", "close inherited descriptors")?;
    Ok(process::fork(Namespaces::empty(), || command::run(handshake, &around.profile))?.pid)
}

fn reap_until(command: Pid) -> Result<How> {
    loop {
        match sys::wait_for_signal() {
            Ok((libc::SIGCHLD, _)) => {
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                    if pid == command {
                        end_the_rest();
                        let byte = |number: i32| u8::try_from(number).unwrap_or(u8::MAX);
                        let signalled = status.terminating_signal().map(|signal| How::Signalled(byte(signal)));
                        return Ok(signalled.unwrap_or(How::Exited(status.exit_status().map_or(u8::MAX, byte))));
                    }
                }
            }
            // From the keeper. The command has no group of its own until it is set up.
            Ok((signal, 0)) => {
                let signal = Signal::from_named_raw(signal).unwrap_or(Signal::TERM);
                _ = kill_process_group(command, signal).or_else(|_| kill_process(command, signal));
            }
            Ok(_) => {}
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error).doing("process", "wait for the command"),
        }
    }
}

/// Kills and reaps whatever the command left behind, so that nothing runs after its end has been reported.
fn end_the_rest() {
    // Process group 1 is kill(2)'s -1: every process of this pid namespace but its PID 1.
    _ = kill_process_group(Pid::INIT, Signal::KILL);
    let any_child = WaitOptions::from_bits_retain(libc::__WALL.cast_unsigned());
    while matches!(wait(any_child), Ok(_) | Err(Errno::INTR)) {}
}
