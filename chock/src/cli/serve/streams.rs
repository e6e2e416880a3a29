//! What a client reads and writes in pieces: a call, a file in the sandbox, a patch or a log.
//!
//! A call goes through its sandbox's control socket, as that of `chock exec` does. What the client does not ask for stays
//! in the pipe, and so holds the call back.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use chock_common::{Context as _, lock};
use chock_wire::Call;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::messages::{Bytes, Cause, Chunk, Ended, Failure, Outcome};
use crate::cli::caller::Steer;
use crate::error::{Error, Result, printable};
use crate::exit::TIMED_OUT;
use crate::protocol::{self, Reply, Request};
use crate::state::{Life, Stored};

const CHUNK_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 64 << 10;
/// How often a log that is followed is looked at.
const LOOK_AGAIN: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Command,
    /// A call of Chock's own, whose status is the number of its error.
    FileAccess,
    Data,
}

pub struct Stream {
    kind: Kind,
    /// Shutting it down ends whatever feeds the stream.
    socket: Option<UnixStream>,
    input: Mutex<Option<PipeWriter>>,
    outputs: Mutex<[Option<File>; 2]>,
}

fn file(descriptor: impl Into<OwnedFd>) -> Option<File> {
    Some(descriptor.into().into())
}

/// Copies the log to `reader` until the sandbox has stopped, or the reader has gone.
fn follow(stored: &Stored, mut log: File, mut reader: UnixStream) -> io::Result<()> {
    loop {
        let may_grow = stored.life() == Life::Running;
        io::copy(&mut log, &mut reader)?;
        if !may_grow || poll(&mut [PollFd::new(&reader, PollFlags::IN)], Some(&LOOK_AGAIN))? > 0 {
            return Ok(());
        }
    }
}

impl Stream {
    pub fn call(kind: Kind, stored: &Stored, call: Call, timeout: Option<Duration>, has_input: bool) -> Result<Self> {
        let pipe = || io::pipe().doing("create a pipe");
        let ((input, stdin), (stdout, output), (stderr, errors)) = (pipe()?, pipe()?, pipe()?);
        let (socket, stdin) = (protocol::connect(stored)?, has_input.then_some(stdin));
        protocol::ask(&socket, &Request::Call(call, timeout), &[input.as_fd(), output.as_fd(), errors.as_fd()])?;
        Ok(Self {
            kind,
            socket: Some(socket),
            input: Mutex::new(stdin),
            outputs: Mutex::new([file(stdout), file(stderr)]),
        })
    }

    pub fn of_file(content: File) -> Self {
        Self { kind: Kind::Data, socket: None, input: Mutex::default(), outputs: Mutex::new([Some(content), None]) }
    }

    pub fn log(stored: Stored, is_followed: bool) -> Result<Self> {
        let path = stored.log();
        // To read a pipe would be to take records from its real reader.
        if !path.is_file() {
            return Err(Error::state(format_args!("cannot read {}: it is not a regular file", path.display())));
        }
        let log = File::open(&path).doing_to("open", path.display())?;
        if !is_followed {
            return Ok(Self::of_file(log));
        }
        let (ours, theirs) = UnixStream::pair().doing("create a socket")?;
        let content = File::from(OwnedFd::from(ours.try_clone().doing("copy a socket")?));
        crate::background::spawn("chock-log", move || follow(&stored, log, theirs))?;
        Ok(Self { socket: Some(ours), ..Self::of_file(content) })
    }

    pub fn steer(&self, order: Steer) {
        if let (Some(socket), Kind::Command | Kind::FileAccess) = (&self.socket, self.kind) {
            // The call may have ended.
            _ = protocol::send(socket, &order);
        }
    }

    pub fn close(&self) {
        _ = self.socket.as_ref().map(|socket| socket.shutdown(Shutdown::Both));
    }

    pub fn write(&self, data: &[u8], is_end: bool) -> Result<()> {
        let mut input = self.input.try_lock().map_err(|_| Error::state("wait for the answer to the last `write`"))?;
        let pipe = input.as_mut().ok_or_else(|| Error::state("the stream takes no input, or that has ended"))?;
        match pipe.write_all(data) {
            // As in a pipeline, a call need not read all of it. Its end says whether that was a failure.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            written => written.doing("write to the call")?,
        }
        if is_end {
            *input = None;
        }
        Ok(())
    }

    pub fn read(&self, gathers: bool) -> Outcome<Chunk> {
        let mut outputs = lock(&self.outputs);
        let mut contents = [Vec::new(), Vec::new()];
        let is_enough = |[stdout, stderr]: &[Vec<u8>; 2]| match self.kind {
            // Its standard error is the message of a failure, which goes with the end.
            Kind::FileAccess => stdout.len() >= CHUNK_BYTES || stderr.len() >= CHUNK_BYTES,
            _ => stdout.len() + stderr.len() >= if gathers { CHUNK_BYTES } else { 1 },
        };
        while outputs.iter().any(Option::is_some) && !is_enough(&contents) {
            take_what_is_there(&mut outputs, &mut contents).doing("read a stream")?;
        }
        let ([stdout, stderr], last) = (contents.map(Bytes), outputs.iter().all(Option::is_none));
        let exit = match &self.socket {
            Some(socket) if last && self.kind != Kind::Data => Some(self.hear_end(socket, &stderr.0)?),
            _ => None,
        };
        Ok(Chunk { stdout, stderr, last, exit })
    }

    fn hear_end(&self, socket: &UnixStream, errors: &[u8]) -> Outcome<Ended> {
        let Reply::Ended(exit) = protocol::reply(socket)? else { return Err(protocol::unexpected().into()) };
        if self.kind == Kind::FileAccess && !exit.success() {
            let said = [String::from_utf8_lossy(errors).trim().into()].into_iter().chain(exit.notes().iter().cloned());
            let message = printable(&said.filter(|line| !line.is_empty()).collect::<Vec<_>>().join("; "), 4096);
            return Err(match exit.status() {
                errno @ ..TIMED_OUT => Failure { code: Failure::REFUSED, message, data: Cause::File { errno } },
                status => Error::state(format_args!("the access ended with status {status}: {message}")).into(),
            });
        }
        Ok(Ended { status: exit.status(), signal: exit.signal(), timed_out: exit.timed_out(), notes: exit.notes })
    }
}

/// Waits for either output, and drops one that has ended.
fn take_what_is_there(outputs: &mut [Option<File>; 2], contents: &mut [Vec<u8>; 2]) -> io::Result<()> {
    let mut polled: Vec<_> = outputs.iter().flatten().map(|output| PollFd::new(output, PollFlags::IN)).collect();
    rustix::io::retry_on_intr(|| poll(&mut polled, None))?;
    let ready: Vec<_> = polled.iter().map(|output| !output.revents().is_empty()).collect();
    let (open, mut buffer) =
        (outputs.iter_mut().zip(contents).filter(|(output, _)| output.is_some()), vec![0; READ_BYTES]);
    for ((output, content), _) in open.zip(ready).filter(|(_, is_ready)| *is_ready) {
        match output.as_mut().map_or(Ok(0), |output| output.read(&mut buffer))? {
            0 => *output = None,
            count => content.extend(&buffer[..count]),
        }
    }
    Ok(())
}
