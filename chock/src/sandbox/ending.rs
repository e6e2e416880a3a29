//! Turns the end of a call into a status, records, and words that say which limit was met and how to change it.

use chock_audit::{Ending, Event, Source, Text};
use chock_confine::seccomp::{CallOptions, Table};
use chock_policy::Settings;
use chock_wire::{CallId, Ended, How, Limit};
use nix::sys::signal::Signal;

use super::calls::{Active, Cause, add_note};
use crate::audit::SharedLog;
use crate::error::{Error, Result};
use crate::exit::{Exit, REFUSED, TIMED_OUT};

const KILL: i32 = Signal::SIGKILL as i32;
const BAD_SYSTEM_CALL: i32 = Signal::SIGSYS as i32;
const FILE_TOO_LARGE: i32 = Signal::SIGXFSZ as i32;

const NO_NAMESPACES: &str = "the filter refused a new namespace, and no policy allows one; \
    a program with a sandbox of its own must run with that turned off, as Chromium does with `--no-sandbox`";

const NO_LISTENER: &str = "this host gives Chock no seccomp listener, so the log cannot name a forbidden system call, and \
    renaming one of the project's directories can fail with EXDEV; `--workspace copy` mends the second";

/// The system call's name, and a note for the user.
pub fn explain_forbidden(comm: &Text, number: i64) -> (String, String) {
    let table = Table::for_call(CallOptions::default());
    let (name, reason) = table
        .entries
        .get(&number)
        .map_or((number.to_string(), "is unknown"), |entry| (entry.name.into(), entry.reason));
    let widest = Table::for_call(CallOptions { debug: true, ..CallOptions::default() });
    // Where a policy makes a difference, the reason says which.
    let change = if widest.entries.get(&number) != table.entries.get(&number) { "" } else { "; no policy allows it" };
    let note = format!("the filter killed {} at the system call {name} ({reason}){change}", comm.escaped());
    (name, note)
}

fn signalled(signal: i32, reason: Ending) -> (u8, Option<i32>, Ending) {
    (u8::try_from(128 + signal).unwrap_or(u8::MAX), Some(signal), reason)
}

/// Logs and explains the ends of one sandbox's calls.
pub struct Endings {
    pub settings: Settings,
    /// Whether /tmp is on the same disk as the changes, so that one limit covers both.
    pub has_own_disk: bool,
    /// `chock grant NAME`, if the sandbox takes that.
    pub grant_command: Option<String>,
    pub log: SharedLog,
}

fn deliver(call: Active, exit: Result<Exit>) {
    let Active { input, outputs, done, in_progress, .. } = call;
    drop(input);
    drop(in_progress);
    // The send fails if the caller has dropped its handle, which is no error.
    _ = done.send((exit, outputs.into_iter().filter_map(|output| output.finish()).collect()));
}

impl Endings {
    /// The limits that the call met, each with its note.
    fn limits_met(&self, call: &Active, ended: &Ended) -> Vec<(&'static str, String)> {
        let settings = &self.settings;
        let disk = settings.disk().value;
        let mut met = Vec::new();
        if call.cause == Some(Cause::Timeout) {
            let own = call.options.timeout.unwrap_or(std::time::Duration::MAX);
            met.push((
                "time",
                match settings.timeout().filter(|timeout| timeout.duration() <= own) {
                    Some(timeout) => {
                        format!("the call was ended at its time limit of {timeout}; `--timeout` changes that")
                    }
                    None => format!("the call was ended at its own time limit of {own:?}"),
                },
            ));
        }
        if ended.hit_memory {
            met.push((
                "memory",
                format!(
                    "a process was killed at the memory limit of {}; `--memory` changes that",
                    settings.memory().value
                ),
            ));
        }
        if ended.hit_pids {
            met.push((
                "pids",
                format!(
                    "a new process or thread was refused at the limit of {}; `--pids` changes that",
                    settings.pids().value
                ),
            ));
        }
        let is_too_large =
            [How::Signalled(Signal::SIGXFSZ as u8), How::Exited(signalled(FILE_TOO_LARGE, Ending::Limit).0)]
                .contains(&ended.how);
        if call.cause == Some(Cause::Disk) || is_too_large || ended.scratch_is_full && self.has_own_disk {
            met.push(("disk", format!("the sandbox has written its disk limit of {disk}; `--disk` changes that")));
        } else if ended.scratch_is_full {
            met.push(("disk", "/tmp and the home directory are full; `--disk` changes their size".into()));
        }
        met
    }

    /// For a call whose end the keeper has reported. Its caller hears of it only once the log has it.
    pub fn conclude(&self, id: CallId, mut call: Active, ended: Ended) -> Result<()> {
        call.cause = match (ended.killed_at, call.cause) {
            // A command may end by itself before the kill arrives, as when this process was stopped past the deadline.
            (_, Some(Cause::Timeout) | None) if ended.how != How::Signalled(Signal::SIGKILL as u8) => None,
            (Some(Limit::Time), None) => Some(Cause::Timeout),
            (Some(Limit::Disk), None) => Some(Cause::Disk),
            (_, cause) => cause,
        };
        let met = self.limits_met(&call, &ended);
        let (status, signal, reason) = match (ended.how, call.cause) {
            (How::Refused(failure), _) => {
                let error = Error::from(failure);
                let logged = self.log.record_error(Some(id), &error);
                self.abandon(id, call, &error);
                return logged;
            }
            (_, Some(Cause::Timeout)) => (TIMED_OUT, Some(KILL), Ending::Timeout),
            (_, Some(Cause::Disk)) => signalled(KILL, Ending::Limit),
            (How::Exited(status), _) => (status, None, Ending::Exited),
            (How::Forbidden, _) => signalled(BAD_SYSTEM_CALL, Ending::Filter),
            (How::Signalled(signal), cause) => match i32::from(signal) {
                KILL if cause.is_some() => signalled(KILL, Ending::Cancelled),
                KILL if ended.hit_memory => signalled(KILL, Ending::Limit),
                FILE_TOO_LARGE => signalled(FILE_TOO_LARGE, Ending::Limit),
                BAD_SYSTEM_CALL if ended.lacked_listener => signalled(BAD_SYSTEM_CALL, Ending::Filter),
                BAD_SYSTEM_CALL => {
                    add_note(
                        &mut call.notes,
                        "the command ended with SIGSYS, as the filter ends a 32-bit program; no policy allows those",
                    );
                    signalled(BAD_SYSTEM_CALL, Ending::Filter)
                }
                other => signalled(other, Ending::Signal),
            },
        };
        let mut notes = std::mem::take(&mut call.notes);
        if call.cause == Some(Cause::Restore) && reason == Ending::Cancelled {
            notes.push("the call was ended because the sandbox went back to a checkpoint".into());
        }
        notes.extend(call.hint.take().filter(|hint| status != 0 || hint.is_told_after_success).map(|hint| hint.text));
        if ended.killed_processes > 0 && call.cause.is_none() {
            notes.push(format!(
                "the end of the call killed {} that it had left running; `chock start --processes shared` lets jobs go on",
                if ended.killed_processes == 1 { "a process".into() } else { format!("{} processes", ended.killed_processes) }
            ));
        }
        // Either cost shows as a failure, so a call that succeeded has nothing to hear.
        notes.extend((ended.lacked_listener && status != 0).then(|| NO_LISTENER.into()));
        if status != 0 {
            notes.extend(ended.wanted_namespace.then(|| NO_NAMESPACES.into()));
            let tried = self.log.take_tried(id);
            notes.extend(if call.options.is_discreet {
                tried.discreet_note()
            } else {
                tried.note(self.grant_command.as_deref())
            });
        }
        let mut events = Vec::new();
        for (limit, note) in met {
            notes.push(note);
            events.push(Event::Limit { call: id, limit: limit.into() });
        }
        events.push(Event::Exit { call: id, status: status.into(), signal, reason });
        let logged = events.into_iter().try_for_each(|event| self.log.record_now(Source::Chock, event));
        deliver(call, logged.clone().map(|()| Exit { status, signal, reason, notes }));
        logged
    }

    /// For a call that did not start, or whose sandbox has gone.
    pub fn abandon(&self, id: CallId, call: Active, error: &Error) {
        let exit = Event::Exit { call: id, status: REFUSED.into(), signal: None, reason: Ending::Error };
        _ = self.log.record_now(Source::Chock, exit);
        deliver(call, Err(error.clone()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_says_whether_any_policy_allows_the_system_call() {
        let note = |number| explain_forbidden(&"gdb".into(), number).1;
        assert!(note(nix::libc::SYS_ptrace).ends_with("`--debug` allows it within the call)"));
        assert!(note(nix::libc::SYS_mount).ends_with("; no policy allows it"));
    }
}
