//! Watches the host's directories beneath an overlay, so that the guest can keep what it knows of them.
//!
//! An event says only where to look. What changed is found by comparing each file with what the guest was last shown.
//!
//! The monitor watches, with inotify, each directory of the project that the guest has looked into. The guest asks what
//! has changed before each call and twice a second, and looks at only that again. All else stays in its cache for 5
//! minutes. After a restore, or if events were lost, the monitor compares every file that the guest knows. It does that
//! every few seconds too, since a write through a mapping, or through a hard link from elsewhere, has no event.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::fs::fstatfs;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

/// They count against the user's `fs.inotify.max_user_watches`, which editors need too.
pub const MAX_WATCHES: usize = 8192;
/// Twice the kernel's default queue. More in one go is treated as an overflow.
const MAX_EVENTS: usize = 32 << 10;
/// The time between two comparisons of everything grows with the number of directories, and so with their cost.
const SWEEP_PAUSE: Duration = Duration::from_secs(2);
const SWEEP_PAUSE_PER_WATCH: Duration = Duration::from_millis(5);
const EVENT_BUFFER_BYTES: usize = 4096;
const CHANGES: WatchFlags = WatchFlags::MODIFY
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::CREATE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE);
/// ext4, XFS, Btrfs, F2FS, bcachefs, ZFS, tmpfs and overlayfs. Another filesystem may change without this kernel's knowing.
const LOCAL_FILESYSTEMS: [u32; 8] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0xca45_1a4e, 0x2fc1_2fc1, 0x0102_1994, 0x794c_7630];

/// Whether a directory's node is watched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Watch {
    #[default]
    Untried,
    Refused,
    /// The kernel gives the same number for as long as the path leads to the same directory.
    Held(i32),
}

impl Watch {
    pub fn is_held(self) -> bool {
        matches!(self, Self::Held(_))
    }
}

pub(super) struct Watcher {
    /// Absent if the user has run out of them.
    inotify: Option<OwnedFd>,
    root: PathBuf,
    held: BTreeSet<i32>,
    swept: Instant,
}

impl Watcher {
    pub fn new(root: PathBuf, is_wanted: bool) -> Self {
        let inotify = is_wanted.then(|| inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()).flatten();
        Self { inotify, root, held: BTreeSet::new(), swept: Instant::now() }
    }

    /// `path` leads from the root to `directory`. If the host changes that meanwhile, its parent has an event.
    pub fn add(&mut self, path: &[u8], directory: &OwnedFd, old: Watch) -> Watch {
        let is_local = fstatfs(directory).is_ok_and(|it| LOCAL_FILESYSTEMS.map(Into::into).contains(&it.f_type));
        let has_room = self.held.len() < MAX_WATCHES;
        let (Some(inotify), true) = (&self.inotify, is_local && (has_room || old.is_held())) else {
            return Watch::Refused;
        };
        let flags = CHANGES | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW;
        match inotify::add_watch(inotify, self.root.join(OsStr::from_bytes(path)), flags) {
            // One over the ceiling is left unused, so that this node cannot ask for yet another.
            Ok(number) if self.held.insert(number) && !has_room => Watch::Refused,
            Ok(number) => Watch::Held(number),
            Err(_) => Watch::Refused,
        }
    }

    /// Whether it is time to compare everything, for the changes that have no event.
    pub fn begins_sweep(&mut self) -> bool {
        let pause = SWEEP_PAUSE + SWEEP_PAUSE_PER_WATCH * u32::try_from(self.held.len()).unwrap_or(u32::MAX);
        let is_due = self.inotify.is_some() && self.swept.elapsed() >= pause;
        if is_due {
            self.swept = Instant::now();
        }
        is_due
    }

    /// The watches that had events since the last time, or `None` if events were lost.
    pub fn stirred(&mut self) -> Option<BTreeSet<i32>> {
        let mut stirred = Some(BTreeSet::new());
        let Some(inotify) = &self.inotify else { return stirred };
        let mut buffer = [MaybeUninit::uninit(); EVENT_BUFFER_BYTES];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        for _ in 0..MAX_EVENTS {
            let event = match events.next() {
                Ok(event) => event,
                Err(Errno::AGAIN) => return stirred,
                Err(_) => return None,
            };
            if event.events().contains(ReadFlags::IGNORED) {
                self.held.remove(&event.wd());
            }
            stirred.take_if(|_| event.events().contains(ReadFlags::QUEUE_OVERFLOW));
            stirred.as_mut().map(|stirred| stirred.insert(event.wd()));
        }
        None
    }
}
