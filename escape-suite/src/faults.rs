//! Runs a command under ptrace, and makes one of its set-up system calls fail.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::process::Command;

use anyhow::{Context, Result, bail};
use libc::*;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::sys;

pub const PART: &str = "--fail-a-call";
/// Starts each line of standard error that names a set-up call.
pub const PREFIX: &str = "set-up call: ";

const FSCONFIG_RECONFIGURE: u64 = 7;
const PR_GET_AUXV: c_int = 0x4155_5856;
/// The commands of `bpf` that give the tracer a rule or a call to watch, and that attach a program. Its loader also asks
/// what the kernel can do, with calls that are free to fail.
const BPF_SET_UP: [c_int; 3] = [2, 10, 17];

/// The `nth` time, from 1, that a set-up makes a call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Use {
    pub call: String,
    pub nth: usize,
}

impl fmt::Display for Use {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} #{}", self.call, self.nth)
    }
}

impl std::str::FromStr for Use {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (call, nth) = text.split_once(" #").context("it has no number")?;
        Ok(Self { call: call.into(), nth: nth.parse()? })
    }
}

pub enum Event {
    SetUp(Use),
    /// The sandbox's command, which ends the set-up.
    Started,
}

macro_rules! named {
    ($($call:ident)+) => { &[$(($call, stringify!($call))),+] };
}

/// The calls that build a boundary.
const SET_UP: &[(i64, &str)] = named!(
    SYS_clone SYS_unshare SYS_setsid SYS_close_range SYS_prctl SYS_capset SYS_setgroups SYS_setresuid SYS_setresgid
    SYS_prlimit64 SYS_sethostname SYS_mount SYS_umount2 SYS_fsopen SYS_fsconfig SYS_fsmount SYS_open_tree SYS_move_mount
    SYS_mount_setattr SYS_pivot_root SYS_fchdir SYS_landlock_create_ruleset SYS_landlock_add_rule
    SYS_landlock_restrict_self SYS_seccomp SYS_bpf
);

/// The call's name, unless this use of it only asks or labels.
fn set_up_name((made, arguments): (i64, [u64; 6])) -> Option<String> {
    let (number, name) = SET_UP.iter().find(|(number, _)| *number == made)?;
    let name = name.trim_start_matches("SYS_");
    let first = i32::try_from(arguments[0]).unwrap_or(-1);
    match *number {
        libc::SYS_prctl if [PR_SET_NAME, PR_GET_NAME, PR_SET_VMA, PR_GET_AUXV].contains(&first) => None,
        libc::SYS_prctl => Some(format!("{name}({first})")),
        libc::SYS_bpf => BPF_SET_UP.contains(&first).then(|| format!("{name}({first})")),
        libc::SYS_prlimit64 if arguments[2] == 0 => None,
        libc::SYS_clone if arguments[0] & CLONE_THREAD.cast_unsigned() as u64 != 0 => None,
        // It has an overlay forget old names, and is made only if the call arrives before the keeper is ready for it.
        libc::SYS_fsconfig if arguments[1] == FSCONFIG_RECONFIGURE => None,
        // It asks whether there is a second thread.
        libc::SYS_unshare if first == CLONE_THREAD => None,
        _ => Some(name.into()),
    }
}

/// `words` are a call's name, which of its uses to fail (0 for none), and the command. Ends when the command does.
pub fn main(words: &[String]) -> Result<u8> {
    let [wanted, nth, program, arguments @ ..] = words else { bail!("{PART} is for the suite's own use") };
    let fault = Use { call: wanted.clone(), nth: nth.parse()? };
    follow(Command::new(program).args(arguments), |event| {
        let Event::SetUp(made) = event else { return Ok(false) };
        if made == fault || fault.nth == 0 {
            eprintln!("{PREFIX}{made}");
        }
        Ok(made == fault)
    })
}

/// Runs the command to its end. A set-up call fails where `fails` says so.
pub fn follow(command: &mut Command, mut fails: impl FnMut(Event) -> Result<bool>) -> Result<u8> {
    sys::trace_calls(command, SET_UP.iter().map(|(number, _)| *number))?;
    let first = Pid::from_raw(command.spawn()?.id().try_into()?);
    waitpid(first, None)?;
    let follow = PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACEEXEC;
    ptrace(PTRACE_SETOPTIONS, first, (follow | PTRACE_O_TRACESECCOMP | PTRACE_O_EXITKILL).into())?;
    ptrace(PTRACE_CONT, first, 0)?;

    let (mut uses, mut is_setting_up) = (HashMap::<String, usize>::new(), true);
    let mut started = HashSet::new();
    loop {
        let (process, signal) = match waitpid(None, Some(WaitPidFlag::__WALL))? {
            WaitStatus::Exited(process, status) if process == first => return Ok(status.try_into()?),
            WaitStatus::Signaled(process, signal, _) if process == first => return Ok(128 + signal as u8),
            WaitStatus::PtraceEvent(process, _, PTRACE_EVENT_SECCOMP) if is_setting_up => {
                if let Ok(stopped) = sys::stopped_call(process)
                    && let Some(call) = set_up_name(stopped)
                {
                    let nth = *uses.entry(call.clone()).and_modify(|count| *count += 1).or_insert(1);
                    if fails(Event::SetUp(Use { call, nth }))? {
                        sys::fail_stopped_call(process, nix::errno::Errno::EIO)?;
                    }
                }
                (process, 0)
            }
            WaitStatus::PtraceEvent(process, _, event) => {
                if event == PTRACE_EVENT_EXEC && std::mem::take(&mut is_setting_up) {
                    fails(Event::Started)?;
                }
                (process, 0)
            }
            // Every new process starts with this stop. A second one is meant.
            WaitStatus::Stopped(process, Signal::SIGSTOP) if started.insert(process) => (process, 0),
            WaitStatus::Stopped(_, Signal::SIGSTOP) => continue,
            WaitStatus::Stopped(process, signal) => (process, signal as i64),
            _ => continue,
        };
        // It may have been killed meanwhile.
        _ = ptrace(PTRACE_CONT, process, signal);
    }
}

fn ptrace(request: c_uint, process: Pid, data: i64) -> nix::Result<i64> {
    sys::call(SYS_ptrace, &[request.into(), process.as_raw().into(), 0, data])
}
