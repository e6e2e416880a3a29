//! Tells the guest what the host has changed beneath an overlay. virtio-fs cannot notify, so the guest asks.
//!
//! It asks with any `ioctl` on the root. The reply holds paths from the root, each ended by a NUL, which the guest must
//! look up afresh, and the result has [`MORE`] and [`NAMES`]. A guest that has asked once is trusted to go on asking, and
//! may then keep what it learns in a watched directory for long.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::attributes::Status;
use super::name::Name;
use super::table::{NodeId, Place, ROOT};
use super::tree::Tree;
use super::watch::{Watch, Watcher};
use crate::config::Share;

pub const REPLY_BYTES: usize = 4000;
/// The list goes on in the next reply.
pub const MORE: i32 = 1;
/// Names may have come or gone, so what an overlay remembers of them is out of date.
pub const NAMES: i32 = 2;
/// A directory with a longer path is not watched, so every path that must be told fits in a reply.
const MAX_DIRECTORY_BYTES: usize = REPLY_BYTES / 2;

const MAX_MISSING: usize = 1 << 15;

pub(super) struct News {
    watcher: Watcher,
    last_asked: Option<Instant>,
    /// Until when the guest may be using an answer from a directory that is not watched.
    unwatched_until: Instant,
    pub has_outdated: bool,
    /// What an overlay remembers of some name is out of date.
    pub has_other_names: bool,
    /// By directory, the names that the guest was told are missing. `None` if it has been told of too many, or of one
    /// that is only hidden, which a change in any directory may reveal.
    missing: Option<HashMap<NodeId, HashSet<Name>>>,
    missing_count: usize,
    /// Where the list goes on.
    next: Option<NodeId>,
}

impl News {
    pub fn new(watcher: Watcher) -> Self {
        Self {
            watcher,
            last_asked: None,
            unwatched_until: Instant::now(),
            has_outdated: false,
            has_other_names: false,
            missing: None,
            missing_count: 0,
            next: None,
        }
    }

    pub fn note_missing(&mut self, directory: impl AsFd, place: Place) {
        if self.missing_count >= MAX_MISSING || self.missing.is_some() && Status::at(directory, &place.name).is_ok() {
            self.missing = None;
        }
        if let Some(missing) = &mut self.missing {
            self.missing_count += usize::from(missing.entry(place.parent).or_default().insert(place.name));
        }
    }

    fn note_unwatched(&mut self) {
        // The guest's clock starts a little later than this one.
        self.unwatched_until = Instant::now() + 2 * Share::SHORT_CACHE;
    }
}

fn joined(names: &[&Name]) -> Vec<u8> {
    names.iter().map(|name| name.bytes()).collect::<Vec<_>>().join(&b'/')
}

impl Tree {
    fn is_watchable(&self, id: NodeId) -> bool {
        self.share(id).is_ok_and(|share| share.is_watched()) && self.table.is_directory(id)
    }

    /// Comes before the directory is opened, so that no change falls between an answer and the watch.
    pub fn watch(&mut self, directory: NodeId) {
        if self.news.last_asked.is_some() {
            let is_untried = |id: &NodeId| self.table.watch(*id) == Watch::Untried && self.is_watchable(*id);
            let untried: Vec<_> = self.table.lineage(directory).take_while(is_untried).collect();
            untried.into_iter().rev().for_each(|id| _ = self.renew_watch(id));
        }
    }

    /// Says whether the watch is another one now. Only a watched parent would show that the directory was replaced.
    fn renew_watch(&mut self, id: NodeId) -> bool {
        let old = self.table.watch(id);
        let is_anchored = self.table.parent(id).is_some_and(|above| above == ROOT || self.table.watch(above).is_held());
        let path = self.table.path(id).map(|names| joined(&names));
        let new = match (path, self.directory(id)) {
            (Ok(path), Ok(directory)) if is_anchored && path.len() <= MAX_DIRECTORY_BYTES => {
                self.news.watcher.add(&path, &directory, old)
            }
            _ => Watch::Refused,
        };
        self.table.set_watch(id, new);
        new != old
    }

    /// How long the guest may keep a name that it found in `directory`, and the news that it found none.
    pub fn name_lifetimes(&mut self, directory: NodeId, share: Share) -> (Duration, Duration) {
        if self.table.watch(directory).is_held() {
            // No node stands for a missing name, so it could not be told of. The overlay remembers it anyway.
            return (Share::LONG_CACHE, Duration::ZERO);
        }
        if share.is_watched() {
            self.news.note_unwatched();
        }
        (share.cache, share.cache)
    }

    /// The directory whose watch sees changes to a node's attributes.
    pub fn witness(&self, id: NodeId) -> NodeId {
        if self.table.is_directory(id) { id } else { self.table.parent(id).unwrap_or(id) }
    }

    pub fn attribute_lifetime(&self, id: NodeId, status: &Status, share: Share) -> Duration {
        let is_watched = self.table.watch(self.witness(id)).is_held() && !status.has_other_names();
        if is_watched { Share::LONG_CACHE } else { share.cache }
    }

    /// The next reply, and its result.
    pub fn tell(&mut self) -> (Vec<u8>, i32) {
        let mut result = 0;
        if self.news.next.is_none() {
            if self.gather() | std::mem::take(&mut self.news.has_other_names) {
                result = NAMES;
                (self.news.missing, self.news.missing_count) = (Some(HashMap::new()), 0);
            }
            self.news.next = std::mem::take(&mut self.news.has_outdated).then_some(ROOT);
        }
        let mut reply = Vec::new();
        while let Some(id) = self.news.next.take().and_then(|from| self.table.next_outdated(from)) {
            let path = self.table.path(id).map(|names| joined(&names)).unwrap_or_default();
            if (1..REPLY_BYTES).contains(&path.len()) {
                if reply.len() + path.len() >= REPLY_BYTES {
                    self.news.next = Some(id);
                    return (reply, result | MORE);
                }
                reply.extend(path.into_iter().chain([0]));
            }
            self.table.set_outdated(id, false);
            self.news.next = Some(id + 1);
        }
        (reply, result)
    }

    /// Marks the nodes that have changed, and says whether names may have.
    fn gather(&mut self) -> bool {
        let last_asked = self.news.last_asked.replace(Instant::now());
        let mut stirred = self.news.watcher.stirred();
        // A name comes only with an event, so a sweep alone is no reason to doubt the missing ones.
        let had_events = !stirred.as_ref().is_some_and(BTreeSet::is_empty);
        if self.news.watcher.begins_sweep() {
            stirred = None;
        }
        // At first nothing is watched, and a guest that was restored may know much.
        if last_asked.is_none() {
            stirred = None;
            self.news.note_unwatched();
        }
        let has_unwatched = last_asked < Some(self.news.unwatched_until);
        if stirred.as_ref().is_some_and(BTreeSet::is_empty) {
            return has_unwatched;
        }
        let is_due = |id: &NodeId| match (&stirred, self.table.watch(*id)) {
            (None, _) => self.is_watchable(*id),
            (Some(stirred), watch) => matches!(watch, Watch::Held(number) if stirred.contains(&number)),
        };
        let mut due: BTreeSet<_> = self.table.ids().filter(is_due).collect();
        while !due.is_empty() {
            for (directory, children) in self.table.children(std::mem::take(&mut due)) {
                due.extend(self.compare(directory, children));
            }
        }
        self.news.has_outdated = true;
        has_unwatched || had_events && self.news.missing.is_none()
    }

    /// Marks what has changed in one directory, and returns the directories in it that were replaced.
    fn compare(&mut self, id: NodeId, children: Vec<NodeId>) -> Vec<NodeId> {
        self.watch(id);
        // With no watch, all must be looked up again, to lose their long lives.
        let directory = if self.table.watch(id).is_held() { self.directory(id).ok() } else { None };
        if !directory.as_ref().and_then(|it| Status::of(it).ok()).is_some_and(|it| self.table.shows(id, it.version())) {
            self.table.set_outdated(id, true);
        }
        let has_come = |name: &Name| directory.as_ref().is_none_or(|directory| Status::at(directory, name).is_ok());
        let missing = self.news.missing.as_ref().and_then(|missing| missing.get(&id));
        self.news.has_other_names |= missing.is_some_and(|names| names.iter().any(has_come));
        let mut replaced = Vec::new();
        for child in children {
            if self.table.watch(child) != Watch::Untried && self.renew_watch(child) {
                replaced.push(child);
            }
            let status = directory.as_ref().zip(self.table.place(child)).map(|(it, place)| Status::at(it, &place.name));
            let version = status.and_then(Result::ok).map(|status| status.version());
            if !version.is_some_and(|version| self.table.shows(child, version)) {
                self.table.set_outdated(child, true);
                self.news.has_other_names |= !version.is_some_and(|version| self.table.keeps_its_name(child, version));
            }
        }
        replaced
    }
}
