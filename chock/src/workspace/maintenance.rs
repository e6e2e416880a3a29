//! The thread that looks after a workspace while its sandbox runs, so that no call has to wait for that.
//!
//! It lists the project, keeps git's objects, and then stores a copy of the changes from time to time, which is what
//! stands in for them after a [power cut](super::durable).

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use chock_changes::{BaseListing, Moment, Progress, Repositories};
use chock_common::lock;

use super::{Opened, Record, has_unfinished_apply, store};
use crate::error::Result;
use crate::state::Stored;

/// Most runs are over within this time and change nothing, and then nothing need be stored for them.
const SHORT_RUN: Duration = Duration::from_millis(50);
/// As long as the kernel itself leaves written data in memory, by default.
const SAVE_PERIOD: Duration = Duration::from_secs(30);
/// A copy that takes long is made less often, so that copying takes at most this part of the time.
const SAVE_SHARE: u32 = 50;

#[derive(Debug)]
pub struct Maintenance {
    work: Arc<Work>,
    /// The other end of `listed`, until the thread takes it.
    unstarted: Mutex<Option<Sender<()>>>,
    thread: Mutex<Option<(Sender<()>, JoinHandle<()>)>>,
    /// It is closed once the project is listed.
    listed: Mutex<Receiver<()>>,
}

#[derive(Debug)]
pub struct Work {
    pub stored: Stored,
    pub record: Record,
    pub repositories: Vec<Repositories>,
    pub max_bytes: u64,
    /// Set if the project has to be listed, as of this moment.
    pub since: Option<Moment>,
    pub state: State,
}

#[derive(Debug, Default)]
pub struct State {
    progress: Progress,
    unsaved_listing: Mutex<Option<BaseListing>>,
    /// Whether objects have been kept. It is locked while they are.
    keeping: Mutex<bool>,
    /// How many calls have begun and ended. While both are as at the last copy, and equal, nothing has changed.
    calls: Mutex<(u64, u64)>,
}

impl Maintenance {
    pub fn new(work: Work) -> Self {
        let (is_listing, listed) = mpsc::channel();
        let (unstarted, listed) = (Mutex::new(Some(is_listing)), Mutex::new(listed));
        Self { work: Arc::new(work), unstarted, thread: Mutex::default(), listed }
    }

    /// Starts the thread, the first time that it is called.
    pub fn start(&self) -> Result<()> {
        let Some(is_listing) = lock(&self.unstarted).take() else { return Ok(()) };
        let (work, (stop, stopped)) = (Arc::clone(&self.work), mpsc::channel());
        let thread = crate::background::spawn("chock-maintenance", move || work.run(is_listing, &stopped))?;
        *lock(&self.thread) = Some((stop, thread));
        Ok(())
    }

    /// Gives the listing up to `patience` to finish. What it lists before the first call needs no other proof.
    pub fn before_first_call(&self, patience: Duration) {
        _ = lock(&self.listed).recv_timeout(patience);
        self.work.state.progress.is_in_use.store(true, Ordering::SeqCst);
    }

    /// The layer counts as changing until the result is dropped.
    pub fn begin_call(&self) -> Writing {
        lock(&self.work.state.calls).0 += 1;
        Writing(Arc::clone(&self.work))
    }

    /// Returns once the objects that the host has now are kept.
    pub fn keep_objects(&self) -> Result<()> {
        self.work.keep_objects(&AtomicBool::new(false))
    }

    pub fn has_kept_objects(&self) -> bool {
        *lock(&self.work.state.keeping)
    }

    pub fn save_listing(&self) -> Result<()> {
        self.work.save_listing()
    }

    /// Ends the thread, wherever it is in its work.
    pub fn stop(&self) {
        self.work.state.progress.is_cancelled.store(true, Ordering::Relaxed);
        if let Some((stop, thread)) = lock(&self.thread).take() {
            drop(stop);
            _ = thread.join();
        }
    }
}

/// Stands for a call that may be writing to the layer.
#[derive(Debug)]
pub struct Writing(Arc<Work>);

impl Drop for Writing {
    fn drop(&mut self) {
        lock(&self.0.state.calls).1 += 1;
    }
}

impl Drop for Maintenance {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Work {
    /// Whatever fails here is done again when the sandbox stops, and is reported then.
    fn run(&self, is_listing: Sender<()>, stopped: &Receiver<()>) {
        if let Some(since) = self.since {
            let listing = BaseListing::take(&self.stored.record.project, since, &self.state.progress);
            *lock(&self.state.unsaved_listing) = Some(listing);
        }
        drop(is_listing);
        super::litter::clear(&self.stored);
        let is_still_running = |pause| stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout);
        if !is_still_running(SHORT_RUN) {
            return;
        }
        _ = self.save_listing();
        _ = self.keep_objects(&self.state.progress.is_cancelled);
        // A guest's filesystem honours `fsync` itself.
        if self.record.form.is_in_guest() {
            return;
        }
        let (mut pause, mut saved) = (SAVE_PERIOD, (0, 0));
        while is_still_running(pause) {
            let (calls, began) = (*lock(&self.state.calls), Instant::now());
            // Nobody would hear here how an interrupted apply was put right.
            if calls == saved && calls.0 == calls.1 || has_unfinished_apply(&self.stored) {
                continue;
            }
            if Opened::save_copy(&self.stored, &self.record, self.max_bytes).is_ok() {
                saved = calls;
            }
            pause = SAVE_PERIOD.max(began.elapsed() * SAVE_SHARE);
        }
    }

    fn save_listing(&self) -> Result<()> {
        let mut unsaved = lock(&self.state.unsaved_listing);
        if let Some(listing) = &*unsaved {
            listing.save(&store(&self.stored, 0))?;
        }
        *unsaved = None;
        Ok(())
    }

    fn keep_objects(&self, is_cancelled: &AtomicBool) -> Result<()> {
        let mut keeping = lock(&self.state.keeping);
        *keeping = true;
        // A real copy has objects of its own, but an apply builds on the host's.
        for (tree, repositories) in self.repositories.iter().enumerate() {
            repositories.keep_objects(&store(&self.stored, tree), is_cancelled)?;
        }
        Ok(())
    }
}
