//! The tracer that needs no privilege. The call's filter holds each traced system call until the keeper has recorded it.
//!
//! It sees a system call before it runs, so every outcome is a forecast, and every name is read from memory that the
//! call can change. What it reads goes to the log and nowhere else: the caller goes on whatever it finds.

mod attempt;
mod caller;
mod files;
mod forecast;
mod name;
mod processes;
mod shortcut;
mod sockets;
mod sys;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use chock_ebpf::event::{Summary, ending, layer, role};
use chock_ebpf::syscalls::{self, Operation, shape_of};
use rustix::io::Errno;
use rustix::process::Pid;

use crate::raw::Fragments;
use attempt::Attempt;
use files::Files;
use forecast::{Failure, Forecast};
use processes::{Processes, Thread};
pub use sys::read_memory;

/// The system calls that the filter must report.
pub fn traced() -> impl Iterator<Item = i64> {
    syscalls::traced().map(i64::from)
}

/// Who has made a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// The user that the tracer itself is.
    Own,
    /// The root of a sandbox that has one.
    Root,
    Other(u32),
}

/// A system call that waits for the keeper.
#[derive(Clone, Copy, Debug)]
pub struct Waiting {
    pub call: u32,
    pub thread: Pid,
    pub number: i64,
    pub arguments: [u64; 6],
    /// The error that the filter's table gives it instead of letting it run.
    pub refusal: Option<i32>,
    pub caller: Caller,
}

/// It must run with the caller's real ids and the call's mounts, in its network namespace and its parent pid namespace.
pub struct Tracer {
    processes: Processes,
    files: Files,
    last_caller: Option<Caller>,
}

impl Tracer {
    /// `grants` are the call's Landlock rules, as [`crate::right`]s.
    pub fn new(grants: impl IntoIterator<Item = (PathBuf, u32)>) -> io::Result<Self> {
        Ok(Self { processes: Processes::new()?, files: Files::new(grants.into_iter().collect()), last_caller: None })
    }

    /// For a sandbox that has got more grants.
    pub fn set_grants(&mut self, grants: impl IntoIterator<Item = (PathBuf, u32)>) {
        (self.files, self.last_caller) = (Files::new(grants.into_iter().collect()), None);
    }

    /// Fails if the host keeps this process from reading the memory of `thread`.
    pub fn check_access(thread: Pid) -> io::Result<()> {
        match sys::read_memory(thread, 0, &mut [0]) {
            Ok(_) | Err(Errno::FAULT | Errno::SRCH) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Appends raw events for a [`crate::Decoder`], then calls `release`. That lets the system call go on, and says
    /// whether it was still waiting. One that was not never runs, and is not recorded.
    pub fn record(&mut self, waiting: &Waiting, release: impl FnOnce() -> bool, out: &mut Vec<u8>) {
        start_batch(out);
        let thread = self.processes.meet(waiting.call, waiting.thread, out);
        let start = out.len();
        if self.last_caller.replace(waiting.caller) != Some(waiting.caller) {
            self.files.change_caller(waiting.caller == Caller::Root);
        }
        match thread {
            Some(thread) => describe(waiting, thread, &self.files, out),
            None => Fragments { out, thread: 0 }.item(role::LOSS, 1, b"a process could not be identified"),
        }
        match u64::try_from(waiting.number).ok().and_then(shape_of).map(|shape| shape.operation) {
            Some(Operation::Exec) => self.processes.forget_names(),
            Some(Operation::Unlink | Operation::Rmdir | Operation::Rename | Operation::Chmod) => {
                self.files.forget_directories();
            }
            _ => {}
        }
        if !release() {
            out.truncate(start);
        }
    }

    /// Appends the ends of processes.
    pub fn record_exits(&mut self, out: &mut Vec<u8>) {
        start_batch(out);
        self.processes.report_exits(out);
    }
}

fn describe(waiting: &Waiting, thread: &Thread, files: &Files, out: &mut Vec<u8>) {
    let Some((number, shape)) = u32::try_from(waiting.number).ok().and_then(|it| Some((it, shape_of(it.into())?)))
    else {
        return;
    };
    let summary =
        Summary { call: waiting.call, pid: thread.inner_pid, number, comm: thread.comm, ..Summary::default() };
    let run = Fragments { out, thread: 0 };
    let mut attempt = Attempt { thread, files, shape, arguments: &waiting.arguments, run, summary };
    if shape.operation.takes_an_address() {
        for address in attempt.addresses() {
            let forecast = attempt.on_socket(address);
            conclude(&mut attempt, forecast, waiting.refusal);
        }
    } else {
        let forecast = attempt.on_path();
        conclude(&mut attempt, forecast, waiting.refusal);
    }
}

fn start_batch(out: &mut Vec<u8>) {
    if out.is_empty() {
        Fragments { out, thread: 0 }.clock();
    }
}

fn conclude(attempt: &mut Attempt<'_>, forecast: Forecast, refusal: Option<i32>) {
    let refused = refusal.map(|errno| Failure::Refused(Errno::from_raw_os_error(errno), layer::SECCOMP));
    let result = match refused.map_or(forecast, Err) {
        Ok(()) => 0,
        Err(Failure::Unknown) => Summary::UNKNOWN,
        Err(Failure::Error(errno)) => -errno.raw_os_error(),
        Err(Failure::Refused(errno, layer)) => {
            attempt.run.item(role::REFUSED, layer, &[]);
            -errno.raw_os_error()
        }
    };
    attempt.run.end(ending::SYSCALL, Summary { result, inferred: refusal.is_none().into(), ..attempt.summary });
}

/// Readable when [`Tracer::record_exits`] has something to do.
impl AsFd for Tracer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.processes.as_fd()
    }
}
