//! The caps that no kernel layer enforces on the native driver: the disk, and memory where there is no cgroup.
//!
//! Each has a thread of the launcher's, which measures and tells the keeper what to kill. The launcher has the host's
//! view of the files, and goes on when the user stops `chock`. The keeper has no time for it, as it answers the filters.

mod disk;
mod line;
mod memory;
mod open_files;
pub mod usage;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use chock_confine::cgroup::{Cgroup, Controller};
use chock_confine::{During, Layer, Result};
use chock_wire::{CallId, Outline, Setup, packet};
use rustix::fs::{Mode, OFlags};

pub(crate) use self::line::Verdict;
use self::line::{Activity, Line};

const LAYER: Layer = Layer::Limits;
/// Faster than a program fills memory or the page cache on most machines.
const FASTEST_BYTES_PER_SECOND: f64 = 8e9;
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const USUAL_PAUSE: Duration = Duration::from_millis(100);
/// Far from a cap, measuring takes at most one part in this many of a processor.
const REST_PER_LOOK: u32 = 20;

/// How long the calls need at least to use up `headroom` bytes.
fn time_to_fill(headroom: u64) -> Duration {
    Duration::from_secs_f64(headroom as f64 / FASTEST_BYTES_PER_SECOND).max(SHORTEST_PAUSE)
}

/// The pause after a measurement that took `cost`, where nothing is urgent.
fn usual_pause(cost: Duration) -> Duration {
    USUAL_PAUSE.max(cost * REST_PER_LOOK)
}

enum Cap {
    Disk,
    Memory(u64),
}

/// The launcher's side, until its threads are started.
pub(crate) struct Unstarted(Vec<(Cap, OwnedFd)>);

/// The keeper's side: a socket to each thread.
pub(crate) struct Watchers {
    sockets: Vec<OwnedFd>,
    told: Activity,
}

pub(crate) fn prepare(outline: Outline, cgroup: &Cgroup) -> Result<(Unstarted, Watchers)> {
    let mut caps = Vec::new();
    if outline.has_disk_cap {
        caps.push(Cap::Disk);
    }
    if cgroup.version(Controller::Memory).is_none() {
        caps.push(Cap::Memory(outline.limits.memory_bytes.value));
    }
    let (mut unstarted, mut sockets) = (Vec::new(), Vec::new());
    for cap in caps {
        let (own, keepers) = packet::pair().during(LAYER, "create a socket pair")?;
        unstarted.push((cap, own));
        sockets.push(keepers);
    }
    Ok((Unstarted(unstarted), Watchers { sockets, told: Activity::default() }))
}

impl Unstarted {
    /// For a launcher that has made its last fork. If a thread fails, the keeper finds its socket closed and gives up.
    pub(crate) fn start(self) {
        for (cap, socket) in self.0 {
            _ = std::thread::Builder::new().name("chock-watch".into()).spawn(move || match cap {
                Cap::Disk => disk::DiskWatch::new(packet::receive_value(&socket)?.0).run(&Line::open(socket)?),
                Cap::Memory(bytes) => memory::run(bytes, &Line::open(socket)?),
            });
        }
    }
}

impl Watchers {
    /// When one is readable, call [`Self::hear`] with its place in this list.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets.iter().map(AsFd::as_fd)
    }

    /// Shows the threads the sandbox's /proc and its scratch area. For a keeper that has started no call yet.
    pub(crate) fn begin(&self, setup: &Setup, scratch: Option<&Path>) -> Result<()> {
        // The disk's thread comes first.
        if let (Some(cap), Some(socket)) = (&setup.disk_cap, self.sockets.first()) {
            packet::send_value(socket, &disk::Watched::new(cap, &setup.plan), &[]).during(LAYER, "watch the disk")?;
        }
        let mut shown = Vec::new();
        for path in [Path::new("/proc")].into_iter().chain(scratch) {
            let directory = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
            shown.push(directory.during(LAYER, format_args!("open {}", path.display()))?);
        }
        let shown: Vec<_> = shown.iter().map(AsFd::as_fd).collect();
        self.tell_all(&shown)
    }

    /// Says which call started last, and whether any still runs.
    pub(crate) fn update(&mut self, newest_running: Option<CallId>) -> Result<()> {
        let latest_call = self.told.latest_call.max(newest_running.unwrap_or(0));
        let now = Activity { latest_call, is_busy: newest_running.is_some() };
        if std::mem::replace(&mut self.told, now) == now { Ok(()) } else { self.tell_all(&[]) }
    }

    fn tell_all(&self, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        for socket in &self.sockets {
            line::send(socket, &self.told, descriptors).during(LAYER, "watch the disk and the memory")?;
        }
        Ok(())
    }

    pub(crate) fn hear(&self, place: usize) -> Result<Verdict> {
        let (verdict, _) = line::receive(&self.sockets[place]).during(LAYER, "watch the disk and the memory")?;
        Ok(verdict)
    }
}
