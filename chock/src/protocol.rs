//! What other processes and a sandbox's supervisor say to each other, over the socket in the sandbox's directory.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;

use chock_common::Context as _;
use chock_policy::Name;
use chock_wire::{Call, CallId, ProcessInfo, packet};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::exit::Exit;
use crate::state::{Life, Stored};

/// The first bytes of a connection. A supervisor outlives an upgrade, so the two ends may differ.
const GREETING: &str = concat!("chock ", env!("CARGO_PKG_VERSION"), " (protocol 3)");
const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// As the program of a [`Request::Call`], this stands for the sandbox's shell.
pub const SHELL: &str = "";

/// A call's own time limit.
pub type Timeout = Option<Duration>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// The greeting carried the call's three standard streams. Each later message steers it.
    Attach(Call, Timeout),
    Detach(Call, Timeout),
    Cancel(CallId),
    /// Have the guest send its changes.
    FetchChanges,
    Checkpoint(String),
    RemoveCheckpoint(String),
    Restore(String),
    ListProcesses,
    Grant(Grants),
    /// Make copies under these names, perhaps of a checkpoint, and start them.
    Fork(Option<String>, Vec<Name>),
    /// As `Attach`, for a program: Chock writes nothing of its own to the streams.
    Call(Call, Timeout),
    /// Where calls start.
    Directory,
    Stop,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Grants {
    /// Keys of the policy with their values.
    pub flags: Vec<(String, String)>,
    /// Where the relative paths among them start.
    pub directory: PathBuf,
    pub variables: Vec<(OsString, OsString)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// It comes first, so that every version reads it alike.
    Failed(String),
    Ended(Exit),
    Detached {
        id: CallId,
        output: PathBuf,
    },
    Cancelled,
    Fetched,
    /// With what to tell the user.
    Done(Vec<String>),
    /// Each with whether its call has ended.
    Processes(Vec<(ProcessInfo, bool)>),
    Directory(PathBuf),
    /// The failure of a request that was understood.
    Refused(Error),
}

pub fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    let length = u32::try_from(body.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_le_bytes()[..], &body].concat())
}

pub fn receive<T: DeserializeOwned>(mut stream: &UnixStream) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_MESSAGE_BYTES {
        return Err(io::Error::other("the message is over 16 MiB"));
    }
    let mut body = vec![0; length];
    stream.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}

/// The caller must hold the sandbox's lock.
pub fn listen(stored: &Stored) -> Result<UnixListener> {
    _ = fs::remove_file(stored.control_socket());
    Ok(stored
        .at_control_socket(UnixListener::bind)
        .doing(format_args!("listen on {}", stored.control_socket().display()))?)
}

pub fn connect(stored: &Stored) -> Result<UnixStream> {
    let name = &stored.record.name;
    stored.at_control_socket(UnixStream::connect).map_err(|error| match stored.life() {
        Life::Running if !stored.record.persistent => {
            Error::state(format_args!("sandbox {name} belongs to a `chock run`, and ends with it"))
        }
        Life::Running => {
            Error::state(format_args!("cannot reach sandbox {name}, which may still be starting: {error}"))
        }
        Life::Stopped | Life::Crashed => {
            Error::state(format_args!("sandbox {name} is not running; `chock start {name}` starts it"))
        }
    })
}

pub fn ask(stream: &UnixStream, request: &Request, streams: &[BorrowedFd<'_>]) -> Result<()> {
    let mut greeting = [0; 64];
    greeting[..GREETING.len()].copy_from_slice(GREETING.as_bytes());
    match packet::send(stream, &greeting, streams).and_then(|()| send(stream, request)) {
        // The supervisor has refused, and its reply says why.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        sent => Ok(sent.doing("write to the sandbox")?),
    }
}

pub fn reply(stream: &UnixStream) -> Result<Reply> {
    match receive(stream) {
        Ok(Reply::Failed(message)) => Err(Error::state(message)),
        Ok(Reply::Refused(error)) => Err(error),
        Ok(reply) => Ok(reply),
        Err(_) => {
            Err(Error::state("the sandbox's supervisor ended before the call did; `chock start` starts it again"))
        }
    }
}

/// The supervisor's side of [`ask`].
pub fn hear(stream: &UnixStream) -> Result<(Request, Vec<File>)> {
    let peer = rustix::net::sockopt::socket_peercred(stream.as_fd()).doing("identify the caller")?;
    if peer.uid != rustix::process::geteuid() {
        return Err(Error::state("only a sandbox's owner can use it"));
    }
    let mut greeting = [0; 64];
    let (greeting, streams) = packet::receive(stream, &mut greeting).doing("read the request")?;
    if greeting.split(|byte| *byte == 0).next() != Some(GREETING.as_bytes()) {
        return Err(Error::state(format_args!("this sandbox was started by {GREETING}; stop it and start it again")));
    }
    Ok((receive(stream).doing("read the request")?, streams.into_iter().map(File::from).collect()))
}

/// For a request that has no streams.
pub fn exchange(stored: &Stored, request: &Request) -> Result<Reply> {
    let stream = connect(stored)?;
    ask(&stream, request, &[])?;
    reply(&stream)
}

/// For one whose reply is what to tell the user.
pub fn notes_of(stored: &Stored, request: &Request) -> Result<Vec<String>> {
    let Reply::Done(notes) = exchange(stored, request)? else { return Err(unexpected()) };
    Ok(notes)
}

pub fn unexpected() -> Error {
    Error::state("the sandbox's supervisor gave a reply that does not fit the request")
}

/// Returns once a sandbox's running guest has sent its changes to the host.
pub fn fetch_changes(stored: &Stored) -> Result<()> {
    exchange(stored, &Request::FetchChanges).map(drop)
}
