//! Starting one call, steering it and waiting for it.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use chock_audit::{Event, Source};
use chock_wire::{ANY_CALL, Call, CallId, MAX_CALLS, Stream, ToKeeper, WindowSize};

use super::calls::{Active, CallOptions, Calls, Cause, Conclusion, EditWatch};
use super::gate::Admitted;
use super::stdio::{InputStream, OutputStream, Writer};
use crate::audit::SharedLog;
use crate::error::{Error, ErrorKind, Result};
use crate::exit::Exit;
use crate::workspace::Session;

/// More than the kernel takes for one exec.
const MAX_ARGUMENT_BYTES: usize = 8 << 20;
/// With its NUL, the longest path that the kernel takes.
const PATH_MAX: usize = 4096;

/// Steers a call from any thread. It does nothing once the call has ended.
#[derive(Clone, Debug)]
pub struct CallHandle {
    calls: Arc<Calls>,
    pub id: CallId,
}

#[derive(Debug)]
pub struct Running {
    handle: CallHandle,
    workspace: Arc<Session>,
    done: mpsc::Receiver<Conclusion>,
    /// Taken from `done` by a look that could not wait for the writers.
    conclusion: Option<Conclusion>,
    ended: Option<Result<Exit>>,
}

/// Starts calls in one inside.
#[derive(Debug)]
pub struct CallStarter {
    pub calls: Arc<Calls>,
    pub log: SharedLog,
    pub workspace: Arc<Session>,
    /// The policy's time limit.
    pub timeout: Option<Duration>,
}

fn check(call: &Call) -> Result<()> {
    let texts = || {
        call.args.iter().chain(call.environment.iter().flat_map(|(name, value)| [name, value])).chain([&call.directory])
    };
    let fault = if texts().any(|text| text.as_bytes().contains(&0)) {
        "an argument or variable holds a NUL byte"
    } else if call.environment.iter().any(|(name, _)| name.is_empty() || name.as_bytes().contains(&b'=')) {
        "a variable's name is empty or holds `=`"
    } else if call.directory.len() >= PATH_MAX {
        "the path of its directory is over 4095 bytes; name a shorter one"
    } else if texts().map(|text| text.len() + size_of::<usize>()).sum::<usize>() > MAX_ARGUMENT_BYTES {
        "its arguments and variables are over 8 MiB; pass the data on standard input"
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Policy, format_args!("cannot start the call: {fault}")))
}

impl CallStarter {
    fn prepare(
        &self,
        input: InputStream,
        outputs: [Option<File>; 2],
        options: CallOptions,
    ) -> Result<(Active, mpsc::Receiver<Conclusion>)> {
        let in_progress = self.workspace.before_call()?;
        let (done, conclusion) = mpsc::channel();
        let deadline = self.timeout_of(options).and_then(|timeout| Instant::now().checked_add(timeout));
        let outputs = outputs.map(OutputStream::new);
        let active = Active {
            input,
            outputs,
            deadline,
            cause: None,
            options,
            notes: Vec::new(),
            hint: None,
            aside: None,
            done,
            in_progress,
        };
        Ok((active, conclusion))
    }

    fn timeout_of(&self, options: CallOptions) -> Option<Duration> {
        self.timeout.into_iter().chain(options.timeout).min()
    }

    fn running(&self, id: CallId, done: mpsc::Receiver<Conclusion>) -> Running {
        let handle = CallHandle { calls: Arc::clone(&self.calls), id };
        Running { handle, workspace: Arc::clone(&self.workspace), done, conclusion: None, ended: None }
    }

    pub fn start(&self, admitted: Admitted, [input, output, errors]: [Option<File>; 3]) -> Result<Running> {
        let Admitted { call, options } = admitted;
        check(&call)?;
        let (input, feeder) = InputStream::new(input)?;
        let aside = if options.is_attended { errors.as_ref().and_then(|stream| stream.try_clone().ok()) } else { None };
        let (mut active, done) = self.prepare(input, [output, errors], options)?;
        // The caller's terminal is raw, so a line needs its own carriage return.
        active.aside = aside.map(|stream| (Arc::new(stream), if call.terminal.is_some() { "\r\n" } else { "\n" }));
        let (keeper, timeout) = (&self.calls.keeper, self.timeout_of(options));

        let mut table = self.calls.table();
        if let Some(error) = &table.closed {
            return Err(error.clone());
        }
        if table.active.len() + table.jobs.len() >= MAX_CALLS || table.last_id >= ANY_CALL - 1 {
            return Err(Error::state(format_args!("the sandbox runs {MAX_CALLS} calls already; wait for one to end")));
        }
        let id = table.last_id + 1;
        // The record is in the file before the command can have done anything.
        let args = call.args.iter().map(|argument| argument.as_os_str().into()).collect();
        let (directory, user) =
            (call.directory.as_os_str().into(), call.user.as_ref().map(|user| user.to_string().into()));
        self.log.record_now(Source::Chock, Event::Call { call: id, args, directory, user })?;
        active.notes = std::mem::take(&mut table.late_notes);
        table.active.insert(id, active);
        table.last_id = id;
        let is_watch_due = table.edits == EditWatch::Off;
        if is_watch_due {
            table.edits = EditWatch::due_for(id);
        }
        // Sent under the lock, so that no request to end the call can overtake it.
        keeper.tell(&ToKeeper::Call(id, call.into(), timeout));
        drop(table);

        if timeout.is_some() || is_watch_due {
            keeper.wake_event_loop();
        }
        let running = self.running(id, done);
        if let Err(error) = feeder.start(keeper, id) {
            running.handle.cancel();
            return Err(error);
        }
        Ok(running)
    }

    /// Takes up a call that ran when its guest was saved. It gets no more input, and the policy's time limit anew.
    pub fn revive(&self, id: CallId, [_, output, errors]: [Option<File>; 3]) -> Result<Running> {
        let (active, done) = self.prepare(InputStream::revived(), [output, errors], CallOptions::default())?;
        self.calls.table().active.insert(id, active);
        let control = &self.calls.keeper.control;
        control.send(&ToKeeper::SetTimeout(id, self.timeout))?;
        control.send(&ToKeeper::InputEnd(id))?;
        for stream in Stream::BOTH {
            control.send(&ToKeeper::OutputTaken(id, stream, u32::MAX))?;
        }
        Ok(self.running(id, done))
    }
}

impl CallHandle {
    pub fn signal(&self, signal: i32) {
        self.calls.keeper.tell(&ToKeeper::Signal(self.id, signal));
    }

    pub fn resize(&self, size: WindowSize) {
        self.calls.keeper.tell(&ToKeeper::Resize(self.id, size));
    }

    /// For a call with a terminal, which is closed as its output.
    pub fn hang_up(&self) {
        self.calls.keeper.tell(&ToKeeper::OutputClosed(self.id, Stream::Output));
    }

    pub fn cancel(&self) {
        self.calls.end(Cause::Cancelled, |id, _| id == self.id);
    }
}

impl Running {
    pub fn handle(&self) -> &CallHandle {
        &self.handle
    }

    /// Whether [`Self::wait`] would return at once.
    pub fn has_ended(&mut self) -> bool {
        match self.done.try_recv() {
            Ok(conclusion) => self.conclusion = Some(conclusion),
            Err(mpsc::TryRecvError::Empty) => return false,
            Err(mpsc::TryRecvError::Disconnected) => {}
        }
        self.conclusion.iter().flat_map(|(_, writers)| writers).all(Writer::is_finished)
    }

    /// Waits until the call has ended and its output has been passed on.
    pub fn wait(&mut self) -> Result<Exit> {
        if let Some(ended) = &self.ended {
            return ended.clone();
        }
        let ended = self.conclude();
        self.ended = Some(ended.clone());
        ended
    }

    fn conclude(&mut self) -> Result<Exit> {
        let conclusion = self.conclusion.take().or_else(|| self.done.recv().ok());
        let (exit, writers) = conclusion.ok_or_else(|| Error::state("the supervisor failed"))?;
        let failures: Vec<_> = writers.into_iter().filter_map(|writer| writer.join().ok()?.err()).collect();
        let mut exit = exit?;
        // A reader that has gone is ordinary. Anything else has lost output that the caller was owed.
        if let Some(error) = failures.iter().find(|error| error.kind() != std::io::ErrorKind::BrokenPipe) {
            return Err(Error::new(ErrorKind::Io, format_args!("cannot pass on the call's output: {error}")));
        }
        exit.notes.extend(self.workspace.after_call());
        Ok(exit)
    }
}
