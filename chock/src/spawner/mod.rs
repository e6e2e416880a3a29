//! The process from which sandboxes are forked.
//!
//! A forked child keeps its parent's heap and environment, and forking a threaded program can deadlock. So the spawner
//! has one thread and no secret. [`fork`] makes it at the start of `main`. In a program that has threads by then, or that
//! never asks, the first sandbox runs the executable again to be the spawner. It ends with the program.

pub mod errand;
mod launcher;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use chock_common::{Context as _, lock};
use chock_confine::process::{self, Child, Namespaces};
use chock_confine::sys;
use chock_wire::packet;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Signal, getpid, getppid};

pub use self::launcher::Launcher;
use crate::error::{Error, ErrorKind, Result};

/// The only argument of an executable that was run again to be the spawner. Its standard output is the socket.
pub const PROGRAM_NAME: &str = "chock-spawner";

/// Something that a fork of the spawner can become.
#[derive(Clone, Copy)]
pub struct Role {
    pub name: &'static str,
    pub run: fn(Vec<OwnedFd>),
}

struct Spawner {
    socket: OwnedFd,
    /// `None` if the executable was run again.
    forked: Option<Child>,
}

static SPAWNER: Mutex<Option<Spawner>> = Mutex::new(None);

/// Forks the spawner, unless there is one or this process has threads.
pub fn fork(roles: &[Role]) -> Result<()> {
    let mut spawner = lock(&SPAWNER);
    if spawner.is_none() {
        let (socket, inner) = packet::pair().doing("create a socket pair")?;
        match process::fork(Namespaces::empty(), || i32::from(serve(&inner, roles).is_err())) {
            Ok(child) => *spawner = Some(Spawner { socket, forked: Some(child) }),
            // The refusal to fork a process that has threads is Chock's own, so it has no error number.
            Err(refusal) if refusal.errno().is_none() => {}
            Err(error) => return Err(Error::in_layer("process", error)),
        }
    }
    Ok(())
}

/// Whether this program's `main` hands over to Chock at its start, as a guest's init must.
pub fn was_forked_from_main() -> bool {
    lock(&SPAWNER).as_ref().is_some_and(|spawner| spawner.forked.is_some())
}

fn run_executable_again() -> Result<Spawner> {
    let (socket, inner) = packet::pair().doing("create a socket pair")?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0(PROGRAM_NAME).env_clear().stdin(Stdio::null()).stdout(inner).stderr(Stdio::null());
    // The executable may need these to find its libraries. The spawner wipes them like the rest.
    command.envs(std::env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
    command.spawn().map_err(|error| {
        let remedy = "call chock::init() first in main";
        Error::new(ErrorKind::NotInitialised, format_args!("cannot run this executable again: {error}; {remedy}"))
    })?;
    Ok(Spawner { socket, forked: None })
}

/// The body of an executable that was run again.
pub fn serve_on_standard_output(roles: &[Role]) -> std::io::Result<()> {
    serve(&std::io::stdout().as_fd().try_clone_to_owned()?, roles)
}

/// Ends the spawner and waits for it, so that a program that is about to exit leaves no process behind.
pub fn stop() {
    if let Some(Spawner { socket, forked: Some(process) }) = lock(&SPAWNER).take() {
        drop(socket);
        _ = process.wait();
    }
}

pub fn spawn(role: Role, descriptors: &[BorrowedFd<'_>]) -> Result<Launcher> {
    let mut spawner = lock(&SPAWNER);
    let socket = match &mut *spawner {
        Some(spawner) => &spawner.socket,
        none => &none.insert(run_executable_again()?).socket,
    };
    let failed =
        |cause: &dyn std::fmt::Display| Error::in_layer("process", format_args!("cannot start a sandbox: {cause}"));
    let mut answer = [0; 1024];
    // A spawner that failed to start has left its reason in the socket.
    _ = packet::send(socket, role.name.as_bytes(), descriptors);
    let mut received = packet::receive(socket, &mut answer).map(|(text, pidfd)| (text.to_vec(), pidfd));
    if received.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionReset) {
        received = packet::receive(socket, &mut answer).map(|(text, pidfd)| (text.to_vec(), pidfd));
    }
    match received.map_err(|error| failed(&error))? {
        (_, mut pidfd) if !pidfd.is_empty() => Ok(Launcher(pidfd.remove(0))),
        (text, _) if text.is_empty() => Err(failed(&"the process that forks them has ended")),
        (text, _) => Err(failed(&String::from_utf8_lossy(&text))),
    }
}

#[expect(unsafe_code, reason = "the spawner closes the descriptors that it inherited")]
fn shed_inheritance(socket: &OwnedFd) -> std::io::Result<()> {
    sys::block_signals()?;
    // An ignored SIGCHLD would make every wait fail.
    sys::restore_default_actions()?;
    rustix::process::setsid()?;
    sys::wipe_inheritance("chock")?;
    let null = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty())?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    drop(null);
    rustix::process::chdir("/")?;
    // SAFETY: this process has one thread and never returns to the program's frames, whose descriptors these are.
    unsafe { sys::close_all_except(&[socket.as_fd()]) }
}

fn serve(socket: &OwnedFd, roles: &[Role]) -> std::io::Result<()> {
    let spawner = getpid();
    if let Err(error) = shed_inheritance(socket) {
        return packet::send(socket, format!("cannot clear the spawner's inheritance: {error}").as_bytes(), &[]);
    }
    let mut launchers: Vec<Child> = Vec::new();
    loop {
        let watched = launchers.iter().map(AsFd::as_fd).chain([socket.as_fd()]);
        let mut watched: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        let is_asked = watched.last().is_some_and(|socket| !socket.revents().is_empty());
        launchers.retain(|launcher| !launcher.has_ended() || launcher.wait().is_err());
        if !is_asked {
            continue;
        }
        let mut name = [0; 32];
        let (name, descriptors) = packet::receive(socket, &mut name)?;
        // An empty packet is the end of the program.
        let Some(role) = roles.iter().find(|role| role.name.as_bytes() == name) else { return Ok(()) };
        match process::fork(Namespaces::empty(), || become_launcher(*role, descriptors, spawner)) {
            Ok(launcher) => {
                packet::send(socket, b"started", &[launcher.as_fd()])?;
                launchers.push(launcher);
            }
            Err(error) => packet::send(socket, error.to_string().as_bytes(), &[])?,
        }
    }
}

#[expect(unsafe_code, reason = "a forked child closes the descriptors that it inherited")]
fn become_launcher(role: Role, descriptors: Vec<OwnedFd>, spawner: rustix::process::Pid) -> i32 {
    let keep: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
    let tied = rustix::process::set_parent_process_death_signal(Some(Signal::TERM));
    // SAFETY: this is a fresh fork, and all but `descriptors` belongs to the spawner's frames, to which it never returns.
    let closed = unsafe { sys::close_all_except(&keep) };
    // The spawner may have died before the signal was asked for.
    if closed.is_ok() && tied.is_ok() && getppid() == Some(spawner) {
        (role.run)(descriptors);
    }
    0
}
