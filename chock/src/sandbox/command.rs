//! Running a call, in the manner of [`std::process::Command`].

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use chock_common::Context as _;
use rustix::event::{PollFd, PollFlags, poll};

use super::call::{CallHandle, Running};
use super::supervisor::Sandbox;
use crate::error::Result;
use crate::exit::Exit;

/// Where a standard stream comes from or goes. The call itself only ever gets a pipe, which Chock relays.
#[derive(Debug)]
#[non_exhaustive]
pub enum Stdio {
    /// Empty input, or output that is dropped.
    Null,
    /// This process's own stream.
    Inherit,
    /// A pipe, whose other end is in the [`Child`].
    Piped,
    /// A file, pipe or socket of this process.
    Descriptor(OwnedFd),
}

/// A call that has not started yet. [`Sandbox::command`] makes one.
#[derive(Debug)]
#[must_use]
pub struct Command<'a> {
    sandbox: &'a Sandbox,
    spec: CommandSpec,
}

/// All that is known of a call before it starts. The blocking and the async command both build one.
#[derive(Debug)]
pub struct CommandSpec {
    pub call: chock_wire::Call,
    pub stdio: [Option<Stdio>; 3],
    pub timeout: Option<Duration>,
}

impl CommandSpec {
    pub fn new(program: &OsStr, directory: &Path) -> Self {
        Self { call: chock_wire::Call::new(vec![program.into()], directory), stdio: [None, None, None], timeout: None }
    }

    pub fn on(self, sandbox: &Sandbox) -> Command<'_> {
        Command { sandbox, spec: self }
    }
}

impl Sandbox {
    /// Prepares a call. The program is looked up on the sandbox's PATH.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command<'_> {
        CommandSpec::new(program.as_ref(), &self.spec.policy.directory).on(self)
    }
}

/// A call that has started. Dropping it leaves the call running until its sandbox stops.
#[derive(Debug)]
pub struct Child {
    /// The call's input, if it is [`Stdio::Piped`]. Dropping it ends the input.
    pub stdin: Option<PipeWriter>,
    /// The call's output, if it is piped. A call whose output is not read stalls.
    pub stdout: Option<PipeReader>,
    /// The same for its standard error.
    pub stderr: Option<PipeReader>,
    running: Running,
}

/// Ends a call from another thread than the one that waits for it. It does nothing once the call has ended.
#[derive(Clone, Debug)]
pub struct Handle(CallHandle);

/// What [`Command::output`] collected.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// How the call ended.
    pub exit: Exit,
    /// What it wrote to standard output.
    pub stdout: Vec<u8>,
    /// What it wrote to standard error.
    pub stderr: Vec<u8>,
}

impl Command<'_> {
    /// Adds an argument.
    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    /// Adds several arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.spec.call.args.extend(arguments.into_iter().map(|argument| OsString::from(argument.as_ref())));
        self
    }

    /// Sets a variable, over those that the policy gives.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.spec.call.environment.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// A directory inside the sandbox. It grants nothing. A relative path starts where the call would have.
    pub fn current_dir(mut self, directory: impl AsRef<Path>) -> Self {
        self.spec.call.directory = Path::new(&self.spec.call.directory).join(directory).into();
        self
    }

    /// Ends the call after this long, with status 124. The policy's `timeout` holds too, so this cannot extend it.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.spec.timeout = Some(timeout);
        self
    }

    /// The default is [`Stdio::Null`].
    pub fn stdin(mut self, source: Stdio) -> Self {
        self.spec.stdio[0] = Some(source);
        self
    }

    /// The default is [`Stdio::Inherit`], or [`Stdio::Piped`] for [`Self::output`].
    pub fn stdout(mut self, destination: Stdio) -> Self {
        self.spec.stdio[1] = Some(destination);
        self
    }

    /// The default is as for [`Self::stdout`].
    pub fn stderr(mut self, destination: Stdio) -> Self {
        self.spec.stdio[2] = Some(destination);
        self
    }

    /// Starts the call, once the policy's approver, if it has one, has allowed it. A program that is not there is no
    /// error here: as in a shell, the call ends with status 127.
    ///
    /// # Errors
    /// [`Denied`](crate::ErrorKind::Denied) if the approver did not allow it. [`State`](crate::ErrorKind::State) if the
    /// sandbox runs as many calls as it can. Whatever ended the sandbox, if it has ended.
    pub fn spawn(self) -> Result<Child> {
        self.spawn_with(|| Stdio::Inherit)
    }

    /// Runs the call to its end.
    pub fn status(self) -> Result<Exit> {
        self.spawn()?.wait()
    }

    /// Runs the call to its end, and keeps all that it wrote in memory.
    pub fn output(self) -> Result<Output> {
        let mut child = self.spawn_with(|| Stdio::Piped)?;
        child.stdin = None;
        let read = read_both([child.stdout.take(), child.stderr.take()]).doing("read a call's output");
        let exit = child.wait()?;
        Ok(read.map(|[stdout, stderr]| Output { exit, stdout, stderr })?)
    }

    fn spawn_with(self, default_output: fn() -> Stdio) -> Result<Child> {
        let mut call = self.sandbox.gate().admit(self.spec.call, &|| false)?;
        call.options.timeout = self.spec.timeout;
        let [input, output, errors] = self.spec.stdio;
        let open = || -> io::Result<_> {
            let (input, stdin) = match input.unwrap_or(Stdio::Null) {
                Stdio::Piped => {
                    io::pipe().map(|(reader, writer)| (Some(OwnedFd::from(reader).into()), Some(writer)))?
                }
                other => (other.open(io::stdin().as_fd())?, None),
            };
            let outward = |chosen: Option<Stdio>, own| match chosen.unwrap_or_else(default_output) {
                Stdio::Piped => io::pipe().map(|(reader, writer)| (Some(OwnedFd::from(writer).into()), Some(reader))),
                other => Ok((other.open(own)?, None)),
            };
            let (own_output, own_errors) = (io::stdout(), io::stderr());
            let ((output, stdout), (errors, stderr)) =
                (outward(output, own_output.as_fd())?, outward(errors, own_errors.as_fd())?);
            Ok(([input, output, errors], stdin, stdout, stderr))
        };
        let (stdio, stdin, stdout, stderr) = open().doing("open a call's standard streams")?;
        Ok(Child { stdin, stdout, stderr, running: self.sandbox.call(call, stdio)? })
    }
}

/// Reads whichever has something, so that neither fills up while the other is read.
fn read_both(mut pipes: [Option<PipeReader>; 2]) -> io::Result<[Vec<u8>; 2]> {
    let mut contents = [Vec::new(), Vec::new()];
    for pipe in pipes.iter().flatten() {
        rustix::io::ioctl_fionbio(pipe, true)?;
    }
    while pipes.iter().any(Option::is_some) {
        let mut polled: Vec<_> = pipes.iter().flatten().map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut polled, None))?;
        for (pipe, content) in pipes.iter_mut().zip(&mut contents) {
            match pipe.as_mut().map_or(Ok(0), |pipe| pipe.read_to_end(content)) {
                Ok(_) => *pipe = None,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(contents)
}

impl Stdio {
    fn open(self, own: BorrowedFd<'_>) -> io::Result<Option<File>> {
        Ok(match self {
            Self::Null | Self::Piped => None,
            Self::Inherit => Some(own.try_clone_to_owned()?.into()),
            Self::Descriptor(descriptor) => Some(descriptor.into()),
        })
    }
}

impl Child {
    /// The call's number in the audit log.
    pub fn id(&self) -> u32 {
        self.running.handle().id
    }

    /// Sends a signal to the command's process group.
    pub fn signal(&self, signal: i32) {
        self.running.handle().signal(signal);
    }

    /// Ends every process of the call.
    pub fn kill(&self) {
        self.running.handle().cancel();
    }

    /// A handle by which another thread can end the call.
    pub fn handle(&self) -> Handle {
        Handle(self.running.handle().clone())
    }

    /// How the call ended, if it has and its output has been passed on. Errors are as for [`Self::wait`].
    pub fn try_wait(&mut self) -> Result<Option<Exit>> {
        self.running.has_ended().then(|| self.running.wait()).transpose()
    }

    /// Closes the call's input, and waits until it has ended and its output has been passed on. An error means that a
    /// layer failed: the command did not run, or was ended.
    pub fn wait(&mut self) -> Result<Exit> {
        self.stdin = None;
        self.running.wait()
    }
}

impl Handle {
    /// As [`Child::signal`].
    pub fn signal(&self, signal: i32) {
        self.0.signal(signal);
    }

    /// As [`Child::kill`].
    pub fn kill(&self) {
        self.0.cancel();
    }
}
