//! Copies a call's standard streams to and from the caller's files. Those may block, so each has a thread.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle};

use chock_common::Context as _;
use chock_wire::{CHUNK_BYTES, CallId, Stream, TAIL_BYTES, ToKeeper, WINDOW_BYTES};
use nix::sys::signal::{SigSet, Signal};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};

use super::control::violation;
use super::keeper::Keeper;
use crate::error::Result;
use crate::files::write_all;

/// The event loop's side of a call's input. Dropping it stops the reading, so nothing typed after the call is taken.
#[derive(Debug)]
pub struct InputStream {
    /// How much has been sent that the call has not taken.
    in_flight: Arc<AtomicUsize>,
    /// Written to when there is room again.
    nudge: Option<OwnedFd>,
}

/// The reading side, which starts once the call has.
pub struct Feeder {
    in_flight: Arc<AtomicUsize>,
    source: Option<(File, OwnedFd)>,
}

/// Programs that run commands give most of them this for input, and it takes no thread to find that it is empty.
fn is_null_device(file: &File) -> bool {
    file.metadata().is_ok_and(|it| it.file_type().is_char_device() && it.rdev() == rustix::fs::makedev(1, 3))
}

impl InputStream {
    pub fn new(source: Option<File>) -> Result<(Self, Feeder)> {
        let source = source.filter(|source| !is_null_device(source));
        let pipe = source.as_ref().map(|_| pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)).transpose();
        let (nudged, nudge) = pipe.doing("create a pipe")?.unzip();
        let in_flight = Arc::new(AtomicUsize::new(0));
        Ok((Self { in_flight: Arc::clone(&in_flight), nudge }, Feeder { in_flight, source: source.zip(nudged) }))
    }

    /// For a call that a restore brought back, which may still take input that it was sent before.
    pub fn revived() -> Self {
        Self { in_flight: Arc::new(AtomicUsize::new(WINDOW_BYTES + CHUNK_BYTES)), nudge: None }
    }

    pub fn credit(&self, count: u32) -> Result<()> {
        let before =
            self.in_flight.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |sent| sent.checked_sub(count as usize));
        if before.map_err(|_| violation("it took more input than it was sent"))? >= WINDOW_BYTES
            && let Some(nudge) = &self.nudge
        {
            _ = rustix::io::write(nudge, &[0]);
        }
        Ok(())
    }
}

impl Feeder {
    pub fn start(self, keeper: &Arc<Keeper>, id: CallId) -> Result<()> {
        let Some((source, nudged)) = self.source else {
            keeper.tell(&ToKeeper::InputEnd(id));
            return Ok(());
        };
        let keeper = Arc::clone(keeper);
        let feed = move || {
            // In the background, a read of the terminal then fails instead of stopping chock.
            _ = SigSet::from(Signal::SIGTTIN).thread_block();
            let mut buffer = Vec::with_capacity(CHUNK_BYTES);
            while let Some(count) = read_when_there_is_room(&source, &nudged, &self.in_flight, &mut buffer) {
                if count == 0 {
                    return keeper.tell(&ToKeeper::InputEnd(id));
                }
                self.in_flight.fetch_add(count, Ordering::SeqCst);
                keeper.tell(&ToKeeper::Input(id, buffer.clone()));
                buffer.clear();
            }
        };
        Ok(Builder::new().spawn(feed).map(drop).doing("start a thread")?)
    }
}

/// `None` once the call has ended. A source that fails has ended too.
fn read_when_there_is_room(
    source: &File,
    nudged: &OwnedFd,
    in_flight: &AtomicUsize,
    buffer: &mut Vec<u8>,
) -> Option<usize> {
    loop {
        let has_room = in_flight.load(Ordering::SeqCst) < WINDOW_BYTES;
        let mut polled = [PollFd::new(nudged, PollFlags::IN), PollFd::new(source, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut polled[..=usize::from(has_room)], None)).ok()?;
        if polled[0].revents().contains(PollFlags::HUP) {
            return None;
        } else if !polled[0].revents().is_empty() {
            _ = rustix::io::read(nudged, &mut [0; 64]);
        } else {
            match rustix::io::read(source, rustix::buffer::spare_capacity(buffer)) {
                Err(Errno::INTR | Errno::AGAIN) => {}
                read => return Some(read.unwrap_or(0)),
            }
        }
    }
}

/// The thread that passes one stream's output on.
pub type Writer = JoinHandle<io::Result<()>>;

/// The event loop's side of one output stream. Its thread starts with the first output.
#[derive(Debug)]
pub struct OutputStream {
    destination: Option<File>,
    writer: Option<(mpsc::Sender<Vec<u8>>, Writer)>,
    /// How much has come that has not been passed on.
    queued: Arc<AtomicUsize>,
}

impl OutputStream {
    /// With no destination, the output is dropped.
    pub fn new(destination: Option<File>) -> Self {
        Self { destination, writer: None, queued: Arc::default() }
    }

    pub fn pass_on(&mut self, bytes: Vec<u8>, keeper: &Arc<Keeper>, id: CallId, stream: Stream) -> Result<()> {
        if bytes.is_empty()
            || self.queued.fetch_add(bytes.len(), Ordering::SeqCst) + bytes.len() > WINDOW_BYTES + TAIL_BYTES
        {
            return Err(violation("it sent more output than there was room for"));
        }
        if self.writer.is_none() {
            let (sender, chunks) = mpsc::channel::<Vec<u8>>();
            let (destination, queued, keeper) = (self.destination.take(), Arc::clone(&self.queued), Arc::clone(keeper));
            let write = move || {
                let mut untold = 0;
                for chunk in chunks {
                    let written = destination.as_ref().map_or(Ok(()), |destination| write_all(destination, &chunk));
                    written.inspect_err(|_| keeper.tell(&ToKeeper::OutputClosed(id, stream)))?;
                    untold += chunk.len();
                    if untold >= WINDOW_BYTES / 4 {
                        queued.fetch_sub(untold, Ordering::SeqCst);
                        keeper.tell(&ToKeeper::OutputTaken(
                            id,
                            stream,
                            std::mem::take(&mut untold).try_into().unwrap_or(u32::MAX),
                        ));
                    }
                }
                Ok(())
            };
            self.writer = Some((sender, Builder::new().spawn(write).doing("start a thread")?));
        }
        // A writer that has failed has told the keeper to close the stream.
        if let Some((sender, _)) = &self.writer {
            _ = sender.send(bytes);
        }
        Ok(())
    }

    /// No more output comes. Returns the thread that passes on the rest.
    pub fn finish(self) -> Option<Writer> {
        self.writer.map(|(_, thread)| thread)
    }
}
