//! The supervisor of a sandbox that stays. It serves its socket until it is asked to stop, or the sandbox dies.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, PoisonError, RwLock, Weak};
use std::thread::Builder;
use std::time::{Duration, Instant};

use chock_common::Context as _;
use chock_policy::Name;
use chock_wire::Call;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::cli::caller::Steer;
use crate::error::{Error, Result};
use crate::protocol::{self, Reply, Request, Timeout};
use crate::sandbox::{Admitted, Running, Sandbox, detached};

pub const ENDING: [Signal; 3] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP];
pub const READY: &[u8] = b"ready";
/// How long callers get to hear how their calls ended, once the sandbox has stopped.
const FAREWELL: Duration = Duration::from_secs(2);

pub struct Server {
    /// Taken when it stops.
    sandbox: RwLock<Option<Sandbox>>,
    /// Forks start there too, so that a relative path in the environment means the same to them.
    started_in: PathBuf,
    /// Readable once it is asked to stop.
    stop: OwnedFd,
}

/// Lets go of the terminal and the streams of the command that started it, which tells that command to return.
fn leave_caller() -> io::Result<()> {
    rustix::process::setsid()?;
    rustix::process::chdir("/")?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    rustix::io::write(io::stdout(), READY)?;
    Ok(rustix::stdio::dup2_stdout(&null)?)
}

pub fn serve(sandbox: Sandbox) -> Result<u8> {
    supervise(sandbox, |_| Ok(leave_caller().doing("leave the caller's session")?)).map(|()| 0)
}

/// As [`host`], for a process that has only this sandbox.
pub fn supervise(sandbox: Sandbox, ready: impl FnOnce(Weak<Server>) -> Result<()>) -> Result<()> {
    let ending: SigSet = ENDING.into_iter().collect();
    ending.thread_block().doing("listen for signals")?;
    let signals = SignalFd::with_flags(&ending, SfdFlags::SFD_CLOEXEC).doing("listen for signals")?;
    // Each call holds several descriptors here.
    chock_confine::rlimits::raise_open_files()?;
    first_notes(&sandbox).iter().for_each(crate::cli::say);
    host(sandbox, Some(signals.as_fd()), ready).map(|notes| notes.iter().for_each(crate::cli::say))
}

/// What the user should hear of a sandbox that has just started.
pub fn first_notes(sandbox: &Sandbox) -> Vec<String> {
    sandbox.workspace().warnings.iter().cloned().chain(sandbox.gate().reminder().map(String::from)).collect()
}

/// Calls `ready` once callers can connect, and returns the last notes when the sandbox has stopped.
pub fn host(
    sandbox: Sandbox,
    signals: Option<BorrowedFd<'_>>,
    ready: impl FnOnce(Weak<Server>) -> Result<()>,
) -> Result<Vec<String>> {
    let (listener, socket) = (protocol::listen(sandbox.stored())?, sandbox.stored().control_socket());
    let (started_in, stop) =
        (std::env::current_dir().unwrap_or_default(), eventfd(0, EventfdFlags::CLOEXEC).doing("create an event")?);
    let server = Arc::new(Server { sandbox: RwLock::new(Some(sandbox)), started_in, stop });
    let signals = signals.unwrap_or(server.stop.as_fd());
    let served = ready(Arc::downgrade(&server)).and_then(|()| accept_until(&server, &listener, signals));
    _ = fs::remove_file(socket);
    let sandbox = server.sandbox.write().unwrap_or_else(PoisonError::into_inner).take();
    let stopped = sandbox.map_or(Ok(Vec::new()), |mut sandbox| {
        sandbox.shut_down().map(|()| [sandbox.late_notes(), sandbox.workspace().after_call()].concat())
    });
    let deadline = Instant::now() + FAREWELL;
    while Arc::strong_count(&server) > 1 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    served.and(stopped)
}

fn accept_until(server: &Arc<Server>, listener: &UnixListener, signals: BorrowedFd<'_>) -> Result<()> {
    let mut watched = server.watch()?;
    while let Some(ended) = &watched {
        let mut polled = [signals, server.stop.as_fd(), ended.as_fd(), listener.as_fd()]
            .map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut polled, None)).doing("wait for a caller")?;
        match polled.map(|source| !source.revents().is_empty()) {
            [true, ..] | [_, true, ..] => break,
            // A restore ends one inside and starts another.
            [.., true, _] => {
                watched = server.watch()?;
                continue;
            }
            _ => {}
        }
        let server = Arc::clone(server);
        let attend = |(stream, _)| Builder::new().spawn(move || server.attend(&stream));
        // Running out of descriptors or threads fails one caller, not the sandbox.
        if listener.accept().and_then(attend).is_err() {
            std::thread::sleep(Duration::from_millis(50));
        }
    }
    Ok(())
}

impl Server {
    fn attend(&self, stream: &UnixStream) {
        let (request, streams) = match protocol::hear(stream) {
            Ok(heard) => heard,
            Err(error) => return drop(protocol::send(stream, &Reply::Failed(error.to_string()))),
        };
        let reply = match request {
            Request::Attach(call, timeout) => self.attach(stream, (call, timeout), streams, true).map(|()| None),
            Request::Call(call, timeout) => self.attach(stream, (call, timeout), streams, false).map(|()| None),
            Request::Directory => self.with_sandbox(|sandbox| Ok(Some(Reply::Directory(sandbox.directory().into())))),
            Request::Stop => {
                self.ask_to_stop();
                Ok(Some(Reply::Done(Vec::new())))
            }
            Request::Detach(call, timeout) => self.detach(stream, call, timeout).map(|()| None),
            Request::FetchChanges => {
                self.with_sandbox(|sandbox| sandbox.workspace().fetch_from_guest()).map(|()| Some(Reply::Fetched))
            }
            Request::Checkpoint(tag) => self.checkpoint(&tag).map(|said| Some(Reply::Done(said))),
            Request::RemoveCheckpoint(tag) => {
                self.with_sandbox(|sandbox| sandbox.remove_checkpoint(&tag)).map(|()| Some(Reply::Done(Vec::new())))
            }
            Request::Restore(tag) => self.restore(&tag).map(|said| Some(Reply::Done(said))),
            Request::ListProcesses => self.with_sandbox(Sandbox::processes).map(|all| Some(Reply::Processes(all))),
            Request::Grant(grants) => self.grant(grants).map(|said| Some(Reply::Done(said))),
            Request::Fork(tag, names) => self.fork(tag.as_deref(), &names).map(|said| Some(Reply::Done(said))),
            Request::Cancel(id) => self.with_sandbox(|sandbox| sandbox.cancel(id)).map(|()| Some(Reply::Cancelled)),
        };
        if let Some(reply) = reply.unwrap_or_else(|error| Some(Reply::Refused(error))) {
            _ = protocol::send(stream, &reply);
        }
    }

    pub fn ask_to_stop(&self) {
        _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
    }

    pub fn checkpoint(&self, tag: &str) -> Result<Vec<String>> {
        let made = self.with_sandbox(|sandbox| sandbox.checkpoint(tag))?;
        Ok([vec![format!("made checkpoint {tag}")], made.notes].concat())
    }

    pub fn restore(&self, tag: &str) -> Result<Vec<String>> {
        let mut sandbox = self.sandbox.write().unwrap_or_else(PoisonError::into_inner);
        let restored = sandbox.as_mut().ok_or_else(|| Error::state("the sandbox has stopped"))?.restore(tag)?;
        Ok([vec![format!("went back to checkpoint {tag}")], restored.notes].concat())
    }

    fn fork(&self, tag: Option<&str>, names: &[Name]) -> Result<Vec<String>> {
        let (forks, notes) = self.with_sandbox(|sandbox| sandbox.fork(tag, names))?;
        Ok([notes, super::fork::start_all(&forks, &self.started_in)?].concat())
    }

    fn grant(&self, grants: protocol::Grants) -> Result<Vec<String>> {
        let layer = super::grant::parse(&grants)?;
        let mut sandbox = self.sandbox.write().unwrap_or_else(PoisonError::into_inner);
        sandbox.as_mut().ok_or_else(|| Error::state("the sandbox has stopped"))?.grant(layer, grants.variables)
    }

    /// What becomes readable when the inside ends, unless it has.
    fn watch(&self) -> Result<Option<OwnedFd>> {
        let ended =
            self.with_sandbox(|sandbox| Ok(sandbox.ended().try_clone_to_owned().doing("watch the sandbox")?))?;
        let has_ended = poll(&mut [PollFd::new(&ended, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        Ok((!has_ended).then_some(ended))
    }

    pub fn with_sandbox<T>(&self, act: impl FnOnce(&Sandbox) -> Result<T>) -> Result<T> {
        let sandbox = self.sandbox.read().unwrap_or_else(PoisonError::into_inner);
        act(sandbox.as_ref().ok_or_else(|| Error::state("the sandbox has stopped"))?)
    }

    /// Waits for approval, unless the caller gives up first.
    fn admit(&self, stream: &UnixStream, call: Call, timeout: Timeout) -> Result<Admitted> {
        let has_given_up = || {
            let has_spoken = poll(&mut [PollFd::new(stream, PollFlags::IN)], Some(&Default::default())) == Ok(1);
            has_spoken && protocol::receive::<Steer>(stream).map_or(true, Steer::asks_to_end)
        };
        let mut call = self.with_sandbox(|sandbox| Ok(sandbox.gate()))?.admit(call, &has_given_up)?;
        (call.options.timeout, call.options.is_attended) = (timeout, true);
        Ok(call)
    }

    pub fn start(&self, call: Admitted, stdio: [Option<File>; 3]) -> Result<Running> {
        self.with_sandbox(|sandbox| sandbox.call(call, stdio))
    }

    /// Replies when the call has ended. An error means that it did not start.
    fn attach(
        &self,
        stream: &UnixStream,
        (mut call, timeout): (Call, Timeout),
        streams: Vec<File>,
        is_attended: bool,
    ) -> Result<()> {
        let streams =
            <[File; 3]>::try_from(streams).map_err(|_| Error::state("the request came without its streams"))?;
        if let Some(program) = call.args.first_mut().filter(|program| !is_attended && *program == protocol::SHELL) {
            *program = self.with_sandbox(|sandbox| Ok(sandbox.shell()))?.into();
        }
        if is_attended && let Some(reminder) = self.with_sandbox(|sandbox| Ok(sandbox.gate().reminder()))? {
            // The caller's terminal is raw by now, so a line needs its own carriage return.
            _ = writeln!(&streams[2], "chock: {reminder}{}", if call.terminal.is_some() { "\r" } else { "" });
        }
        let mut call = self.admit(stream, call, timeout)?;
        call.options.is_attended = is_attended;
        let mut running = self.start(call, streams.map(Some))?;
        let handle = running.handle().clone();
        std::thread::scope(|scope| {
            let steer = || {
                while let Ok(order) = protocol::receive::<Steer>(stream) {
                    order.apply(&handle);
                }
                // A call does not outlive its caller.
                handle.cancel();
            };
            if Builder::new().spawn_scoped(scope, steer).is_err() {
                handle.cancel();
            }
            _ = protocol::send(stream, &running.wait().map_or_else(Reply::Refused, Reply::Ended));
            _ = stream.shutdown(Shutdown::Read);
        });
        Ok(())
    }

    /// Replies as soon as the call has started, then keeps its output until it ends.
    fn detach(&self, stream: &UnixStream, call: Call, timeout: Timeout) -> Result<()> {
        let (call, stored) =
            (self.admit(stream, call, timeout)?, self.with_sandbox(|sandbox| Ok(sandbox.stored().clone()))?);
        let call = detached::start(&stored, |stdio| self.start(call, stdio))?;
        _ = protocol::send(stream, &Reply::Detached { id: call.running.handle().id, output: call.path.clone() });
        call.keep_output();
        Ok(())
    }
}
