//! The supervisor's side of the audit log: it seals the log, and learns from it what a call lacked.

pub mod anchors;
mod annotate;
mod connections;
pub mod learn;
mod missed;
pub mod view;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use chock_audit::{Event, KeyError, LogWriter, ReadError, SealKey, Source, Timestamp};
use chock_common::lock;
use chock_wire::CallId;

use self::annotate::Annotator;
use self::connections::Connections;
use self::missed::Missed;
pub use self::missed::Tried;
use self::view::View;
use crate::error::{Error, ErrorKind, Result};
use crate::home::Home;
use crate::plan::Resolved;
use crate::policy::Policy;
use crate::state::Stored;

impl From<KeyError> for Error {
    fn from(error: KeyError) -> Self {
        Self::in_layer("audit", error)
    }
}

impl From<ReadError> for Error {
    fn from(error: ReadError) -> Self {
        Self::new(ErrorKind::Io, error)
    }
}

/// In the state directory, which no policy can grant.
pub fn key_path(home: &Home) -> PathBuf {
    home.state.join("seal.key")
}

/// The log of one life of a sandbox. It is sealed when it is dropped, so that of a refused start is too.
#[derive(Debug)]
pub struct Log {
    writer: LogWriter,
    key: SealKey,
    anchors: PathBuf,
    /// The first record of this life that no seal covers.
    unsealed_from: u64,
    is_closed: bool,
    annotator: Annotator,
    connections: Connections,
    missed: Missed,
}

impl Log {
    pub fn open(policy: &Policy, resolved: &Resolved, stored: &Stored) -> Result<Self> {
        // A key that cannot be had refuses the start, rather than spoil the end.
        let key = SealKey::open_or_create(&key_path(&policy.home))?;
        let writer = LogWriter::open(&stored.log())?;
        let view = Arc::new(View::new(policy, resolved)?);
        Ok(Self {
            unsealed_from: writer.seq() + 1,
            connections: Connections::new(writer.seq()),
            writer,
            key,
            anchors: anchors::path(stored),
            is_closed: false,
            annotator: Annotator::new(Arc::clone(&view)),
            missed: Missed::new(view),
        })
    }

    pub fn append(&mut self, source: Source, event: Event) -> Result<()> {
        self.append_at(Timestamp::now(), source, event)
    }

    pub fn append_at(&mut self, time: Timestamp, source: Source, mut event: Event) -> Result<()> {
        self.annotator.annotate(&mut event);
        if let Event::Connect(access) = &mut event {
            self.connections.open(access);
        }
        self.missed.observe(&event);
        self.writer.append_at(time, source, event)?;
        // A thread that reports after the end is neither dropped nor left looking like a crash.
        if self.is_closed { self.seal() } else { Ok(()) }
    }

    /// For a policy that has got later grants.
    pub fn set_view(&mut self, view: View) {
        let view = Arc::new(view);
        self.annotator.view = Arc::clone(&view);
        self.missed.view = view;
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.writer.flush()?)
    }

    /// The number of the last record, or 0.
    pub fn seq(&self) -> u64 {
        self.writer.seq()
    }

    /// The hash of the last record.
    pub fn head(&self) -> String {
        self.writer.head().to_string()
    }

    pub fn connections(&mut self) -> &mut Connections {
        &mut self.connections
    }

    /// What a running call has tried so far and not been given.
    pub fn take_tried(&mut self, call: CallId) -> Tried {
        self.missed.take(call)
    }

    pub fn seal(&mut self) -> Result<()> {
        self.is_closed = true;
        if self.writer.seq() < self.unsealed_from {
            return Ok(());
        }
        self.key.seal(&mut self.writer, self.unsealed_from)?;
        self.unsealed_from = self.writer.seq() + 1;
        anchors::add(&self.anchors, &self.writer)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        _ = self.seal();
    }
}

/// The log, for all of a supervisor's threads. It outlives a restore.
///
/// After a failure every later write fails too, and the event loop's next flush ends the sandbox.
#[derive(Clone, Debug)]
pub struct SharedLog(Arc<Mutex<Log>>);

impl SharedLog {
    pub fn new(log: Log) -> Self {
        Self(Arc::new(Mutex::new(log)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Log> {
        lock(&self.0)
    }

    pub fn record(&self, source: Source, event: Event) -> Result<()> {
        self.lock().append(source, event)
    }

    pub fn record_at(&self, time: Timestamp, source: Source, event: Event) -> Result<()> {
        self.lock().append_at(time, source, event)
    }

    /// Returns once the record is in the file.
    pub fn record_now(&self, source: Source, event: Event) -> Result<()> {
        let mut log = self.lock();
        log.append(source, event)?;
        log.flush()
    }

    pub fn record_error(&self, call: Option<CallId>, error: &Error) -> Result<()> {
        let layer = error.layer().unwrap_or("supervisor").into();
        self.record_now(Source::Chock, Event::Error { call, layer, message: error.to_string().into() })
    }

    pub fn flush(&self) -> Result<()> {
        self.lock().flush()
    }

    pub fn take_tried(&self, call: CallId) -> Tried {
        self.lock().take_tried(call)
    }
}
