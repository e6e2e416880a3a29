//! The inode table: for each node that the guest knows, which file it is and where it was seen. It is plain data.

use std::collections::{BTreeMap, BTreeSet};

use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::attributes::{ANY_INODE, Identity, Version};
use super::name::Name;
use super::watch::Watch;

pub(super) type NodeId = u64;
pub(super) const ROOT: NodeId = fuse_backend_rs::abi::fuse_abi::ROOT_ID;

/// The hard links remembered for one file. The guest finds an older one again by looking it up.
const MAX_PLACES: usize = 8;
const MAX_DEPTH: usize = 4096;
// What an entry costs, with the maps' own overhead.
const NODE_BYTES: u64 = 320;
const PLACE_BYTES: u64 = 48;

/// The same file is a different node in another share or under another mount, where other rules may apply to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Key {
    pub share: usize,
    /// Derived from where the mount is, so that it outlives the mount namespace. For a node that stands for a name, from
    /// its whole path.
    pub mount: u64,
    pub identity: Identity,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Place {
    pub parent: NodeId,
    pub name: Name,
}

impl Place {
    fn cost(&self) -> u64 {
        PLACE_BYTES + self.name.bytes().len() as u64
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Node {
    pub key: Key,
    version: Version,
    /// The newest is last. A directory has at most one, and a file that was unlinked has none.
    pub places: Vec<Place>,
    /// The guest's references.
    lookups: u64,
    /// The places that name this node as their parent.
    children: u64,
    /// The guest may hold older attributes, and has yet to be told so.
    is_outdated: bool,
    #[serde(skip)]
    watch: Watch,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Table {
    nodes: BTreeMap<NodeId, Node>,
    by_key: BTreeMap<Key, NodeId>,
    /// No id is used twice, so a stale one can never mean another file.
    last_id: NodeId,
    bytes: u64,
    max_bytes: u64,
}

impl Table {
    pub fn new(max_bytes: u64) -> Self {
        Self { nodes: BTreeMap::new(), by_key: BTreeMap::new(), last_id: ROOT, bytes: 0, max_bytes }
    }

    pub fn clear(&mut self) {
        *self = Self { last_id: self.last_id, ..Self::new(self.max_bytes) };
    }

    pub fn get(&self, id: NodeId) -> Result<&Node> {
        self.nodes.get(&id).ok_or(Errno::STALE)
    }

    pub fn find(&self, key: &Key) -> Option<NodeId> {
        self.by_key.get(key).copied()
    }

    pub fn ids(&self) -> impl Iterator<Item = NodeId> {
        self.nodes.keys().copied()
    }

    pub fn is_directory(&self, id: NodeId) -> bool {
        self.get(id).is_ok_and(|node| node.key.identity.is_directory())
    }

    /// Where a node was seen last.
    pub fn place(&self, id: NodeId) -> Option<&Place> {
        self.nodes.get(&id)?.places.last()
    }

    pub fn parent(&self, id: NodeId) -> Option<NodeId> {
        self.place(id).map(|place| place.parent)
    }

    /// A node, then the directories above it.
    pub fn lineage(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(id), |id| self.parent(*id)).take(MAX_DEPTH)
    }

    /// The nodes in each of these directories.
    pub fn children(&self, directories: BTreeSet<NodeId>) -> BTreeMap<NodeId, Vec<NodeId>> {
        let mut found: BTreeMap<_, _> = directories.into_iter().map(|id| (id, Vec::new())).collect();
        for (id, node) in &self.nodes {
            node.places.last().and_then(|place| found.get_mut(&place.parent)).into_iter().for_each(|it| it.push(*id));
        }
        found
    }

    pub fn watch(&self, id: NodeId) -> Watch {
        self.get(id).map_or(Watch::Refused, |node| node.watch)
    }

    pub fn set_watch(&mut self, id: NodeId, watch: Watch) {
        self.nodes.entry(id).and_modify(|node| node.watch = watch);
    }

    /// Whether this is what the last lookup found.
    pub fn shows(&self, id: NodeId, version: Version) -> bool {
        self.get(id).is_ok_and(|node| node.version == version)
    }

    pub fn keeps_its_name(&self, id: NodeId, new: Version) -> bool {
        self.get(id).is_ok_and(|node| node.version.keeps_its_name(new))
    }

    pub fn set_outdated(&mut self, id: NodeId, is_outdated: bool) {
        self.nodes.entry(id).and_modify(|node| node.is_outdated = is_outdated);
    }

    pub fn next_outdated(&self, from: NodeId) -> Option<NodeId> {
        self.nodes.range(from..).find(|(_, node)| node.is_outdated).map(|(id, _)| *id)
    }

    pub fn check_room(&self) -> Result<()> {
        if self.bytes < self.max_bytes { Ok(()) } else { Err(Errno::NFILE) }
    }

    /// The names from the root down to a node.
    pub fn path(&self, mut id: NodeId) -> Result<Vec<&Name>> {
        let mut names = Vec::new();
        while id != ROOT {
            // Renames on the host can also make the remembered places form a loop.
            if names.len() == MAX_DEPTH {
                return Err(Errno::NAMETOOLONG);
            }
            let place = self.get(id)?.places.last().ok_or(Errno::STALE)?;
            names.push(&place.name);
            id = place.parent;
        }
        names.reverse();
        Ok(names)
    }

    /// Counts one reference by the guest to the file seen at `place`.
    pub fn remember(&mut self, key: Key, version: Version, place: Place) -> Result<NodeId> {
        // A new file with a reused inode number may well have the old one's size and time too, as when an archive is
        // unpacked again. Only a new node makes the guest drop what it has cached.
        let is_unnoticed = |old: Version| key.identity.inode != ANY_INODE || old.stamp == version.stamp;
        let is_another = |old: Version| (old.inode, old.birth) != (version.inode, version.birth) && is_unnoticed(old);
        let is_reborn =
            |id: &NodeId| !key.identity.is_directory() && self.get(*id).is_ok_and(|it| is_another(it.version));
        if let Some(old) = self.find(&key).filter(is_reborn) {
            self.retire(old);
        }
        let known = self.find(&key);
        if !known.and_then(|id| self.nodes.get(&id)).is_some_and(|node| node.places.contains(&place)) {
            self.check_room()?;
        }
        let id = known.unwrap_or_else(|| {
            self.last_id += 1;
            self.bytes += NODE_BYTES;
            self.by_key.insert(key, self.last_id);
            self.last_id
        });
        let node = Node {
            key,
            version,
            places: Vec::new(),
            lookups: 0,
            children: 0,
            is_outdated: false,
            watch: Watch::Untried,
        };
        let node = self.nodes.entry(id).or_insert(node);
        (node.lookups, node.version) = (node.lookups + 1, version);
        self.add_place(id, place);
        Ok(id)
    }

    /// Drops references, and says whether the guest has none left.
    pub fn forget(&mut self, id: NodeId, count: u64) -> bool {
        let Some(node) = self.nodes.get_mut(&id) else { return true };
        node.lookups = node.lookups.saturating_sub(count);
        let forgotten = node.lookups == 0;
        self.collect(id);
        forgotten
    }

    pub fn add_place(&mut self, id: NodeId, place: Place) {
        let Some(node) = self.nodes.get_mut(&id).filter(|node| !node.places.contains(&place)) else { return };
        let limit = if node.key.identity.is_directory() { 1 } else { MAX_PLACES };
        let oldest = (node.places.len() == limit).then(|| node.places.remove(0));
        let parent = place.parent;
        self.bytes += place.cost();
        node.places.reserve_exact(1);
        node.places.push(place);
        if let Some(parent) = self.nodes.get_mut(&parent) {
            parent.children += 1;
        }
        if let Some(oldest) = oldest {
            self.release(&oldest);
            self.collect(oldest.parent);
        }
    }

    pub fn remove_place(&mut self, id: NodeId, place: &Place) {
        let removed = self.nodes.get_mut(&id).and_then(|node| node.places.extract_if(.., |it| it == place).next());
        if let Some(removed) = removed {
            self.release(&removed);
            self.collect(removed.parent);
        }
    }

    /// Has a node stand for a copy of its file.
    pub fn rekey(&mut self, id: NodeId, key: Key, version: Version) {
        if self.get(id).is_ok_and(|node| node.key.identity.kind == key.identity.kind) {
            self.retire(id);
            self.nodes.entry(id).and_modify(|node| (node.key, node.version) = (key, version));
            self.by_key.insert(key, id);
        }
    }

    /// The file is gone, and the host may give its inode number to another.
    pub fn retire(&mut self, id: NodeId) {
        if let Some(key) = self.nodes.get(&id).map(|node| node.key).filter(|key| self.find(key) == Some(id)) {
            self.by_key.remove(&key);
        }
    }

    fn release(&mut self, place: &Place) {
        self.bytes -= place.cost();
        if let Some(parent) = self.nodes.get_mut(&place.parent) {
            parent.children = parent.children.saturating_sub(1);
        }
    }

    /// Removes the node if nothing needs it, then the ancestors that only it needed.
    fn collect(&mut self, id: NodeId) {
        let mut candidates = vec![id];
        while let Some(id) = candidates.pop() {
            if self.nodes.get(&id).is_some_and(|node| node.lookups == 0 && node.children == 0) {
                self.retire(id);
                self.bytes -= NODE_BYTES;
                for place in self.nodes.remove(&id).into_iter().flat_map(|node| node.places) {
                    self.release(&place);
                    candidates.push(place.parent);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn key(inode: u64) -> Key {
        let kind = if inode.is_multiple_of(2) { libc::S_IFDIR } else { libc::S_IFREG };
        Key { share: 0, mount: 0, identity: Identity { device: 1, inode, kind } }
    }

    fn born(second: i64) -> Version {
        Version { birth: (second, 0), ..Version::default() }
    }

    fn place(parent: NodeId, name: usize) -> Place {
        Place { parent, name: Name::of_share(name) }
    }

    #[test]
    fn a_forgotten_directory_stays_while_a_child_needs_its_name() {
        let mut table = Table::new(1 << 20);
        let outer = table.remember(key(2), born(0), place(ROOT, 0)).unwrap();
        let inner = table.remember(key(4), born(0), place(outer, 7)).unwrap();
        table.forget(outer, 1);
        assert_eq!(table.path(inner).unwrap(), [&Name::of_share(0), &Name::of_share(7)]);
        table.forget(inner, u64::MAX);
        assert_eq!(table, Table { last_id: inner, ..Table::new(1 << 20) });
    }

    #[test]
    fn a_loop_of_places_is_an_error() {
        let mut table = Table::new(1 << 20);
        let outer = table.remember(key(2), born(0), place(ROOT, 0)).unwrap();
        let inner = table.remember(key(4), born(0), place(outer, 1)).unwrap();
        table.add_place(outer, place(inner, 2));
        assert_eq!(table.path(inner), Err(Errno::NAMETOOLONG));
    }

    #[test]
    fn a_saved_name_is_checked_again() {
        let saved = postcard::to_stdvec(b"..".as_slice()).unwrap();
        assert!(postcard::from_bytes::<Name>(&saved).is_err());
    }

    proptest! {
        #[test]
        fn any_history_keeps_the_books_and_survives_saving(
            steps in prop::collection::vec((0..4u8, 0..12u64, 1..12u64, 0..12usize), 0..200),
        ) {
            let mut table = Table::new(4096);
            for (operation, subject, parent, name) in steps {
                // The server names only a parent that it has just found.
                let parent = if table.get(parent).is_ok() { parent } else { ROOT };
                match operation {
                    0 | 1 => drop(table.remember(key(subject), born(operation.into()), place(parent, name))),
                    2 => drop(table.forget(subject, 1)),
                    _ => table.remove_place(subject, &place(parent, name)),
                }
            }
            let places: Vec<_> = table.nodes.values().flat_map(|node| &node.places).collect();
            let cost: u64 = places.iter().map(|place| place.cost()).sum();
            prop_assert_eq!(table.bytes, cost + NODE_BYTES * table.nodes.len() as u64);
            for (&id, node) in &table.nodes {
                prop_assert_eq!(node.children, places.iter().filter(|place| place.parent == id).count() as u64);
                prop_assert!(node.lookups + node.children > 0);
            }
            let saved = postcard::to_stdvec(&table).unwrap();
            prop_assert_eq!(postcard::from_bytes::<Table>(&saved).unwrap(), table);
        }
    }
}
