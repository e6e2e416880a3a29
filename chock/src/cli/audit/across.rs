//! `chock log --all-sandboxes`: one query over every log, which can follow them and be resumed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use chock_audit::{LogReader, Text};
use chock_common::Context as _;
use chock_reports::merge::{Cursor, Round, Source};
use chock_reports::{Filter, Gate};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::form::Printer;
use super::gate::{Judge, Verdict};
use super::verify::Keys;
use super::{Found, say};
use crate::error::{Error, Result};
use crate::exit::REFUSED;
use crate::files::{read_versioned, write_atomically};
use crate::home::{Home, resolve};
use crate::state::Stored;

/// Each look lists every sandbox, so it is less frequent than for one log.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);
/// A reader that is killed outright repeats at most this many records when it resumes.
const RECORDS_BETWEEN_SAVES: u64 = 4096;

/// Each log once, with the last sandbox that wrote it.
fn logs(home: &Home) -> Result<Vec<(Source, Stored)>> {
    let mut by_path = BTreeMap::new();
    for stored in Stored::all(home)? {
        // The directory's name is what other commands take. While a sandbox is being removed, it starts with a dot.
        let sandbox = Text::from(stored.path.file_name().unwrap_or_default()).to_string();
        if sandbox.starts_with('.') {
            continue;
        }
        let is_shared = stored.record.audit.is_some();
        let path = if is_shared { resolve(&stored.log()) } else { stored.log() };
        by_path.insert(path.clone(), (Source { sandbox, path, is_shared }, stored));
    }
    Ok(by_path.into_values().collect())
}

/// Why a log that `--audit` put elsewhere cannot be read back. To read a pipe would take records from its real reader.
fn absence(source: &Source) -> Option<String> {
    if !source.is_shared || source.path.is_file() {
        return None;
    }
    let cause = if source.path.exists() { "is not a regular file" } else { "is gone" };
    Some(format!("sandbox {} is left out, as its log {} {cause}", source.sandbox, Text::from(source.path.as_path())))
}

/// The file of `--cursor`.
struct CursorFile {
    path: PathBuf,
    /// The signals that ask a program to end. They wait until the cursor agrees with what has been printed.
    signals: SignalFd,
}

impl CursorFile {
    fn open(path: &Path) -> Result<(Self, Cursor)> {
        let cursor = match path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Cursor::default(),
            Ok(metadata) if !metadata.is_file() => {
                return Err(Error::state(format_args!(
                    "cannot keep a cursor in {}; name a regular file",
                    path.display()
                )));
            }
            // `mktemp` leaves such a file.
            Ok(metadata) if metadata.len() == 0 => Cursor::default(),
            _ => read_versioned(path, Cursor::FORMAT_VERSION).map_err(|cause| {
                let path = path.display();
                Error::state(format_args!("cannot read the cursor {path}: {cause}; name a new file to start afresh"))
            })?,
        };
        let ending: SigSet = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP].into_iter().filter(is_heeded).collect();
        ending.thread_block().doing("block signals")?;
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        let file =
            Self { path: resolve(path), signals: SignalFd::with_flags(&ending, flags).doing("watch for signals")? };
        // A file that cannot be written must fail before anything is printed.
        file.save(&cursor)?;
        Ok((file, cursor))
    }

    fn save(&self, cursor: &Cursor) -> Result<()> {
        let saving = format!("write the cursor {}", self.path.display());
        Ok(write_atomically(&self.path, &serde_json::to_vec(cursor).doing(&saving)?).doing(saving)?)
    }

    /// The exit status, if a signal has asked this process to end.
    fn interruption(&self) -> Option<u8> {
        let signal = self.signals.read_signal().ok()??;
        u8::try_from(128 + signal.ssi_signo).ok()
    }
}

/// A signal that chock was started to ignore, as under `nohup`, would still be queued if it were blocked.
fn is_heeded(signal: &Signal) -> bool {
    !chock_confine::sys::is_ignored(*signal)
}

pub struct Query<'a> {
    pub filter: &'a Filter,
    pub follows: bool,
    pub cursor: Option<&'a Path>,
}

impl Query<'_> {
    /// Returns the exit status.
    pub fn print(&self, printer: &mut Printer) -> Result<u8> {
        let home = Home::find()?;
        let (file, mut cursor) = match self.cursor.map(CursorFile::open).transpose()? {
            Some((file, cursor)) => (Some(file), cursor),
            None => (None, Cursor::default()),
        };
        let (mut told, mut status) = (BTreeSet::new(), 0);
        let mut tell_once = |message: &str| {
            if told.insert(message.to_owned()) {
                say(message);
            }
        };
        loop {
            let mut sources = Vec::new();
            for (source, _) in logs(&home)? {
                match absence(&source) {
                    Some(message) => tell_once(&message),
                    None => sources.push(source),
                }
            }
            let mut round = Round::new(sources, cursor.clone(), self.filter);
            let interruption = print_round(&mut round, printer, file.as_ref())?;
            for problem in round.problems() {
                tell_once(problem);
                status = REFUSED;
            }
            // What a reader that has gone left unread is unknown, so the cursor stays where it was last saved.
            if !printer.is_read() {
                return Ok(status);
            }
            let reached = round.cursor();
            if let Some(file) = &file
                && reached != cursor
            {
                file.save(&reached)?;
            }
            cursor = reached;
            if let Some(status) = interruption {
                return Ok(status);
            }
            if round.is_resumed() {
                continue;
            }
            if !self.follows {
                return Ok(status);
            }
            std::thread::sleep(FOLLOW_INTERVAL);
        }
    }
}

/// Returns an exit status if a signal has come.
fn print_round(round: &mut Round, printer: &mut Printer, file: Option<&CursorFile>) -> Result<Option<u8>> {
    let mut count = 0;
    while printer.is_read()
        && let Some(merged) = round.next()
    {
        printer.add_merged(&merged)?;
        count += 1;
        if let Some(file) = file
            && count % RECORDS_BETWEEN_SAVES == 0
        {
            printer.flush()?;
            if printer.is_read() {
                file.save(&round.cursor())?;
            }
            if let Some(status) = file.interruption() {
                return Ok(Some(status));
            }
        }
    }
    printer.flush()?;
    Ok(file.and_then(CursorFile::interruption))
}

/// Judges each log that has a record in the filter's stretch of time.
pub fn judge(gate: &Gate, filter: &Filter, keys: &Keys) -> Result<Verdict> {
    let stretch = Filter { since: filter.since.clone(), until: filter.until.clone(), ..Filter::default() };
    let mut worst = None;
    for (source, stored) in logs(&Home::find()?)? {
        if absence(&source).is_some() || !source.path.exists() {
            // With no log to date it, a sandbox counts if it was made within the stretch.
            if stretch.takes_time(&stored.record.created.to_string()) {
                say(format_args!(
                    "sandbox {}: cannot tell what it tried, as its log cannot be read back",
                    source.sandbox
                ));
                worst = worst.max(Some(Verdict::CannotTell));
            }
            continue;
        }
        let mut is_relevant = stretch.takes_time(&stored.record.created.to_string());
        let trust = keys.trust(&Found { path: source.path.clone(), stored: Some(stored) })?;
        let (mut reader, mut judge) = (LogReader::open(&source.path)?, Judge::new(gate, &trust));
        loop {
            match reader.next_row() {
                Ok(Some(row)) => {
                    is_relevant |= stretch.takes(&row);
                    judge.add(&row, filter.takes(&row));
                }
                Ok(None) => break,
                Err(error) => {
                    say(error);
                    worst = worst.max(Some(Verdict::CannotTell));
                    break;
                }
            }
        }
        if is_relevant {
            let label = if source.is_shared {
                format!("{}: ", Text::from(source.path.as_path()))
            } else {
                format!("sandbox {}: ", source.sandbox)
            };
            worst = worst.max(Some(judge.conclude(reader.is_torn(), &label)));
        }
    }
    worst.ok_or_else(|| Error::state("cannot tell what was tried: no sandbox has a record of that time"))
}
