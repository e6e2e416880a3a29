//! The user's side of a call: this process's streams, terminal and signals.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use chock_common::Context as _;
use chock_confine::sys::{is_ignored, is_pending_signal};
use chock_wire::{Call, Terminal, WindowSize};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};

use super::screen::Screen;
use super::terminal::{self, Keyboard};
use crate::background;
use crate::error::Result;
use crate::sandbox::CallHandle;

/// The signals that ask a program to end. They are passed on.
const ENDING: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];
/// So are these, which would otherwise stop or end chock with the terminal still raw.
#[rustfmt::skip]
const OTHERS: [Signal; 10] = [
    Signal::SIGTSTP, Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGALRM, Signal::SIGABRT, Signal::SIGVTALRM,
    Signal::SIGPROF, Signal::SIGIO, Signal::SIGPWR, Signal::SIGXCPU,
];
/// A command may ignore a signal, so this many end the call whatever it does.
const INSISTENCE: u32 = 3;

/// What the user does to a running call.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Steer {
    Signal(i32),
    Resize(WindowSize),
    Cancel,
    HangUp,
}

impl Steer {
    pub fn asks_to_end(self) -> bool {
        match self {
            Self::Signal(signal) => ENDING.iter().any(|ending| *ending as i32 == signal),
            Self::Resize(_) => false,
            Self::Cancel | Self::HangUp => true,
        }
    }

    pub fn apply(self, call: &CallHandle) {
        match self {
            Self::Signal(signal) => call.signal(signal),
            Self::Resize(size) => call.resize(size),
            Self::Cancel => call.cancel(),
            Self::HangUp => call.hang_up(),
        }
    }
}

/// The signals to pass on. One that chock was started to ignore, as under `nohup`, stays ignored.
fn handled() -> SigSet {
    let is_heeded = |signal: &Signal| !is_ignored(*signal);
    ENDING.into_iter().chain(OTHERS).filter(is_heeded).chain([Signal::SIGWINCH, Signal::SIGCONT]).collect()
}

/// Restores the user's terminal when it is dropped.
pub struct Caller {
    signals: SignalFd,
    terminal: Option<Terminal>,
    keyboard: Option<Arc<Keyboard>>,
    screen: Option<Screen>,
}

impl Caller {
    /// Holds back the signals that it will pass on.
    pub fn attach() -> Result<Self> {
        let handled = handled();
        handled.thread_block().doing("block signals")?;
        let signals = SignalFd::with_flags(&handled, SfdFlags::SFD_CLOEXEC).doing("listen for signals")?;
        Ok(Self { signals, terminal: terminal::request(), keyboard: None, screen: None })
    }

    /// Whether a signal that asks to end is being held back.
    pub fn is_asked_to_end() -> bool {
        ENDING.into_iter().any(is_pending_signal)
    }

    pub fn call(&self, args: Vec<OsString>, directory: &Path) -> Call {
        // A terminal is of no use without its type.
        let kind = ["TERM", "COLORTERM"].into_iter().filter_map(|name| Some((name.into(), std::env::var_os(name)?)));
        let mut environment = if self.terminal.is_some() { kind.collect() } else { Vec::new() };
        // A shell keeps in this variable the links by which the user came to the directory.
        let is_other_name = |spelt: &OsString| {
            spelt != directory && Path::new(spelt).canonicalize().is_ok_and(|real| real == directory)
        };
        environment.extend(std::env::var_os("PWD").filter(is_other_name).map(|spelt| ("PWD".into(), spelt)));
        Call { environment, terminal: self.terminal, ..Call::new(args, directory) }
    }

    /// The call's streams. This process relays a terminal itself, since only it is under that terminal's job control.
    pub fn stdio(&mut self) -> Result<[Option<File>; 3]> {
        let copy =
            |stream: &dyn AsFd| stream.as_fd().try_clone_to_owned().map(File::from).doing("copy a standard stream");
        let (mut input, mut output) = (copy(&io::stdin())?, copy(&io::stdout())?);
        if input.is_terminal() {
            let (keyboard, keys) = Keyboard::attach(self.terminal.is_some())?;
            (self.keyboard, input) = (Some(keyboard), keys);
        }
        if self.terminal.is_some() {
            let (screen, to_screen) = Screen::attach()?;
            (self.screen, output) = (Some(screen), to_screen);
        }
        Ok([input, output, copy(&io::stderr())?].map(Some))
    }

    /// Waits until `answer` is readable. Returns false, and sooner, as soon as there may be anything to pass on.
    pub fn is_left_alone_until(&self, answer: impl AsFd) -> bool {
        let mut polled = [PollFd::new(&self.signals, PollFlags::IN), PollFd::new(&answer, PollFlags::IN)];
        let has_no_terminal = self.terminal.is_none() && self.keyboard.is_none();
        has_no_terminal && poll(&mut polled, None).is_ok() && polled[0].revents().is_empty()
    }

    /// Passes signals and resizes to `steer` until `wait` returns.
    pub fn steer_until<T>(self, steer: impl Fn(Steer) + Send + 'static, wait: impl FnOnce() -> Result<T>) -> Result<T> {
        let signals = File::from(self.signals.as_fd().try_clone_to_owned().doing("listen for signals")?);
        let (keyboard, has_terminal) = (self.keyboard.clone(), self.terminal.is_some());
        background::spawn("chock-signals", move || pass_on(&signals, keyboard.as_deref(), has_terminal, steer))?;
        wait()
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        // The last of the output is meant for a raw terminal.
        self.screen = None;
        self.keyboard.as_deref().map(Keyboard::release);
    }
}

fn next_signal(mut signals: &File) -> Option<Signal> {
    // A `signalfd_siginfo`, which starts with the signal's number.
    let mut info = [0; 128];
    io::Read::read_exact(&mut signals, &mut info).ok()?;
    Signal::try_from(i32::from_ne_bytes(*info.first_chunk()?)).ok()
}

fn pass_on(signals: &File, keyboard: Option<&Keyboard>, has_terminal: bool, steer: impl Fn(Steer)) {
    let resize = || {
        if has_terminal && let Some(size) = terminal::size() {
            steer(Steer::Resize(size));
        }
    };
    let (mut asked_to_end, mut is_connected) = (0, has_terminal);
    loop {
        // A command that ignores or misses SIGHUP would otherwise wait for keys for ever.
        if is_connected && terminal::hangs_up_before(signals) {
            is_connected = false;
            steer(Steer::HangUp);
        }
        let Some(signal) = next_signal(signals) else { return };
        asked_to_end += u32::from(ENDING.contains(&signal));
        match signal {
            _ if asked_to_end > INSISTENCE => {
                // The call is dead by now, and only a reader that has stalled keeps chock here.
                keyboard.map(Keyboard::release);
                std::process::exit(128 + signal as i32);
            }
            _ if asked_to_end == INSISTENCE && ENDING.contains(&signal) => steer(Steer::Cancel),
            Signal::SIGWINCH => resize(),
            Signal::SIGTSTP => {
                // The command's process group has no shell above it, so the kernel would discard a SIGTSTP.
                steer(Steer::Signal(Signal::SIGSTOP as i32));
                let stop = || _ = nix::sys::signal::raise(Signal::SIGSTOP);
                keyboard.map_or_else(stop, |keyboard| keyboard.lend(stop));
            }
            Signal::SIGCONT => {
                keyboard.map(Keyboard::resume);
                // A stopped job gets no SIGWINCH, so the size may have changed meanwhile.
                resize();
                steer(Steer::Signal(signal as i32));
            }
            other => steer(Steer::Signal(other as i32)),
        }
    }
}
