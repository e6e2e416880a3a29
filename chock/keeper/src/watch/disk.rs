//! The native driver's cap on the changes to the project, which are a plain directory.
//!
//! Three measures work together. The disk's free space costs next to nothing to read, but others change it too, so it
//! only says when to look. A scan of the directory is exact, but slow for a large tree. Between scans and during them,
//! the files that the calls have open for writing show what a fast writer has added.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use chock_policy::plan::{Content, Node, Plan};
use chock_wire::{CallId, DiskCap};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, Stat};
use serde::{Deserialize, Serialize};

use super::line::{Line, Verdict};
use super::open_files::{self, bytes_in_use};
use super::usage::{Scan, free_bytes};
use super::{SHORTEST_PAUSE, USUAL_PAUSE, time_to_fill, usual_pause};

const LOW_DISK_BYTES: u64 = 1 << 30;
/// The open files are looked at when the disk has lost this much since the last time.
const NOTABLE_BYTES: u64 = 1 << 20;
/// That takes at most one part in this many of a processor.
const REST_PER_GLANCE: u32 = 4;

pub struct DiskWatch {
    layer: PathBuf,
    /// That, and a named home.
    scanned: Vec<PathBuf>,
    cap: u64,
    /// Each tree's path in the sandbox, and the host's directory in which its changes land.
    trees: Vec<(PathBuf, PathBuf)>,
    free_at_start: u64,
    scan: Scan,
    free_at_scan: u64,
    /// The latest call when that scan began.
    scanned_call: CallId,
    /// The size of each file that was seen open since that scan began, by inode.
    written: HashMap<u64, u64>,
    /// The host's paths of those that were open at the last glance.
    open: Vec<PathBuf>,
    free_at_glance: u64,
    next_glance: Instant,
}

/// A call chooses the path, so no link in it may be followed.
fn status_of(path: &Path) -> Option<Stat> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    rustix::fs::fstat(rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).ok()?).ok()
}

/// What the keeper tells the thread, before any call has run.
#[derive(Serialize, Deserialize)]
pub struct Watched {
    cap: DiskCap,
    trees: Vec<(PathBuf, PathBuf)>,
}

impl Watched {
    pub fn new(cap: &DiskCap, plan: &Plan) -> Self {
        let tree = |node: &Node| match &node.content {
            Content::Overlay { layer: Some(layer), .. } => Some((node.target.clone(), layer.join("upper"))),
            Content::Writable(copy) if copy.path.starts_with(&cap.layer) => {
                Some((node.target.clone(), copy.path.clone()))
            }
            Content::Image { .. } => Some((node.target.clone(), plan.kept.as_ref()?.join("root/upper"))),
            Content::Home(Some(named)) => Some((node.target.clone(), named.path.clone())),
            Content::Home(None) if !plan.inherited.is_empty() => {
                Some((node.target.clone(), plan.kept.as_ref()?.join("home-changes/upper")))
            }
            Content::Home(None) => Some((node.target.clone(), plan.kept.as_ref()?.join("home"))),
            _ => None,
        };
        Self { cap: cap.clone(), trees: plan.nodes.iter().filter_map(tree).collect() }
    }
}

impl DiskWatch {
    pub fn new(Watched { cap, trees }: Watched) -> Self {
        Self {
            layer: cap.layer.clone(),
            scanned: [&cap.layer].into_iter().chain(&cap.home).cloned().collect(),
            cap: cap.bytes,
            trees,
            free_at_start: 0,
            scan: Scan::default(),
            free_at_scan: 0,
            scanned_call: 0,
            written: HashMap::new(),
            open: Vec::new(),
            free_at_glance: 0,
            next_glance: Instant::now(),
        }
    }

    pub fn run(mut self, line: &Line) -> io::Result<()> {
        self.free_at_start = free_bytes(&self.layer);
        self.free_at_scan = self.free_at_start;
        self.free_at_glance = self.free_at_start;
        loop {
            let (began, was) = (Instant::now(), line.activity());
            self.rescan(line)?;
            let (ended, cost) = (Instant::now(), began.elapsed());
            // Nothing changes while no call runs.
            while !was.is_busy && line.activity() == was {
                line.wait(None)?;
            }
            let rested_since = if was.is_busy { ended } else { Instant::now() };
            loop {
                let suspected = self.glance(line)?;
                let is_urgent = suspected > self.cap.max(self.scan.total) && ended.elapsed() >= cost;
                if is_urgent || rested_since.elapsed() >= usual_pause(cost) {
                    break;
                }
                line.wait(Some(time_to_fill(self.cap.saturating_sub(suspected)).min(USUAL_PAUSE)))?;
            }
        }
    }

    fn rescan(&mut self, line: &Line) -> io::Result<()> {
        let (latest_call, free) = (line.activity().latest_call, free_bytes(&self.layer));
        let (scanned, stale) = (self.scanned.clone(), self.written.clone());
        let mut heard_at = Instant::now();
        let mut scan = Scan::of(&scanned, &mut || {
            if heard_at.elapsed() >= SHORTEST_PAUSE {
                // If the keeper has gone, the next wait after the scan says so.
                if line.wait(Some(Duration::ZERO)).is_ok() {
                    _ = self.glance(line);
                }
                heard_at = Instant::now();
            }
        });
        if line.activity().is_busy {
            for (inode, bytes) in self.look_at_open_files(line) {
                scan.total = scan.total.saturating_add(bytes);
                scan.large_files.insert(inode, bytes);
            }
        }
        // A call can hide bytes in a closed directory, or in a file that is only mapped. Where it may have, and whenever
        // the disk runs low, all that the disk has lost since the start is put down to it.
        if scan.is_partial || free < LOW_DISK_BYTES {
            scan.total = scan.total.max(self.free_at_start.saturating_sub(free));
        }
        // A sandbox that is over its cap may still run a call that deletes. What has grown since a scan during an earlier
        // call may be that call's doing.
        let may_blame = self.scan.total <= self.cap || latest_call == self.scanned_call;
        if may_blame && scan.total > self.cap.max(self.scan.total) {
            line.report(Verdict::OverDisk { latest_call })?;
        }
        self.written.retain(|inode, bytes| stale.get(inode) != Some(bytes));
        (self.scan, self.free_at_scan, self.scanned_call) = (scan, free, latest_call);
        Ok(())
    }

    /// Returns what the layer takes if all that the disk has lost since the scan went into it.
    fn glance(&mut self, line: &Line) -> io::Result<u64> {
        let (began, free) = (Instant::now(), free_bytes(&self.layer));
        let suspected = self.scan.total.saturating_add(self.free_at_scan).saturating_sub(free);
        self.free_at_glance = self.free_at_glance.max(free);
        if self.free_at_glance - free < NOTABLE_BYTES || began < self.next_glance {
            return Ok(suspected);
        }
        let latest_call = line.activity().latest_call;
        let before = self.seen();
        // A file that was closed since may have grown until then.
        for status in self.open.iter().filter_map(|path| status_of(path)) {
            self.written.insert(status.st_ino, bytes_in_use(&status));
        }
        let deleted = self.look_at_open_files(line);
        // A call that has nothing open is not writing, and may be the one that has come to delete.
        let is_writing = !self.open.is_empty() || !deleted.is_empty();
        self.written.extend(deleted);
        if is_writing && self.seen() > before && self.seen().min(suspected) > self.cap {
            line.report(Verdict::OverDisk { latest_call })?;
        }
        (self.free_at_glance, self.next_glance) = (free, Instant::now() + began.elapsed() * REST_PER_GLANCE);
        Ok(suspected)
    }

    /// What the scan found, and what has been added to the files that were seen open since.
    fn seen(&self) -> u64 {
        let added =
            |(inode, bytes): (&u64, &u64)| bytes.saturating_sub(*self.scan.large_files.get(inode).unwrap_or(&0));
        self.written.iter().map(added).fold(self.scan.total, u64::saturating_add)
    }

    /// Notes the open files that have a name. Returns the sizes of those that have none, which no scan finds, by inode.
    fn look_at_open_files(&mut self, line: &Line) -> HashMap<u64, u64> {
        // A tree within another comes later in the plan.
        let on_host = |path: &Path| {
            self.trees.iter().rev().find_map(|(tree, changes)| Some(changes.join(path.strip_prefix(tree).ok()?)))
        };
        let mut deleted = HashMap::new();
        self.open.clear();
        for process in line.proc().processes() {
            for file in open_files::of_process(line.proc(), process, |path| on_host(path).is_some()) {
                if file.status.st_nlink == 0 {
                    deleted.insert(file.status.st_ino, bytes_in_use(&file.status));
                } else if let Some(path) = on_host(&file.path)
                    && let Some(status) = status_of(&path)
                {
                    self.written.insert(status.st_ino, bytes_in_use(&status));
                    self.open.push(path);
                }
            }
        }
        deleted
    }
}
