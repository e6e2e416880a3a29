//! The shares as one tree, and the operations that only look at it.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::Attr;
use fuse_backend_rs::api::filesystem::Entry;
use rustix::fs::{OFlags, StatFs, fstatfs, readlinkat};
use rustix::io::{Errno, Result};

use super::attributes::{ANY_INODE, Identity, Presenter, Status};
use super::descriptors::Descriptors;
use super::filter::Filter;
use super::name::Name;
use super::news::News;
use super::table::{Key, NodeId, Place, ROOT, Table};
use super::watch::Watcher;
use crate::config::{ImageOwners, Share, Shares};

/// The list of shares never changes.
const ROOT_CACHE: Duration = Duration::from_secs(24 * 60 * 60);

pub(super) struct Tree {
    pub root: OwnedFd,
    pub shares: Vec<Share>,
    /// Held open, so that no other file gets one of these identities.
    pub withheld: BTreeMap<Identity, OwnedFd>,
    pub filter: Option<Box<dyn Filter>>,
    /// What the filter gave in place of the file that is being read.
    pub replacement: Option<File>,
    pub table: Table,
    pub descriptors: Descriptors,
    pub presenter: Presenter,
    pub news: News,
    image: Option<ImageOwners>,
    copied: Vec<usize>,
}

impl Tree {
    pub fn new(
        Shares { root, root_path, list, withheld, filter, uid, gid, image, copied }: Shares,
        max_table_bytes: u64,
    ) -> Result<Self> {
        let withheld =
            withheld.into_iter().map(|file| Ok((Status::of(&file)?.identity(), file))).collect::<Result<_>>()?;
        let (table, presenter) = (Table::new(max_table_bytes), Presenter::new(uid, gid));
        let news = News::new(Watcher::new(root_path, list.iter().any(Share::is_watched)));
        Ok(Self {
            root,
            shares: list,
            withheld,
            filter,
            replacement: None,
            table,
            descriptors: Descriptors::default(),
            presenter,
            news,
            image,
            copied,
        })
    }

    pub fn clear(&mut self) {
        self.table.clear();
        self.descriptors = Descriptors::default();
    }

    fn with_owner(&self, share: usize, shown: Attr) -> Attr {
        let image = self.image.as_ref().filter(|image| image.share == share);
        match image.and_then(|image| image.table.get(shown.mtimensec as usize)) {
            Some(&[uid, gid, mode]) => Attr { uid, gid, mode: shown.mode & libc::S_IFMT | mode, mtimensec: 0, ..shown },
            None => shown,
        }
    }

    /// For a table that was just restored: has each node of a copied share stand for the file that now has its name.
    pub fn find_copies(&mut self) {
        let is_copied = |id: &NodeId| self.table.get(*id).is_ok_and(|node| self.copied.contains(&node.key.share));
        let mut nodes: Vec<_> = self.table.ids().filter(is_copied).collect();
        // A node's key depends on its parent's.
        nodes.sort_by_cached_key(|id| self.table.lineage(*id).count());
        for id in nodes {
            let Some(place) = self.table.place(id) else { continue };
            let Ok(status) = self.walk(place.parent).and_then(|directory| Status::at(directory, &place.name)) else {
                continue;
            };
            if let Ok(key) = self.key(place, &status) {
                self.table.rekey(id, key, status.version());
            }
        }
    }

    pub fn share(&self, id: NodeId) -> Result<Share> {
        self.shares.get(self.table.get(id)?.key.share).copied().ok_or(Errno::STALE)
    }

    /// Every change starts here.
    pub fn writable_share(&self, id: NodeId) -> Result<Share> {
        if id == ROOT {
            return Err(Errno::ROFS);
        }
        Some(self.share(id)?).filter(|share| share.writable).ok_or(Errno::ROFS)
    }

    pub fn key(&self, place: &Place, status: &Status) -> Result<Key> {
        let identity = status.identity();
        if place.parent == ROOT {
            return Ok(Key { share: place.name.share_index().ok_or(Errno::NOENT)?, mount: 0, identity });
        }
        let parent = self.table.get(place.parent)?.key;
        let is_by_name = self.share(place.parent)?.by_name;
        // The guest never reads a link twice, so another link must be another node.
        let follows_name = is_by_name && (identity.is_regular() || identity.is_directory());
        let identity = if follows_name { Identity { inode: ANY_INODE, ..identity } } else { identity };
        if !status.is_mount_root() && !is_by_name {
            return Ok(Key { identity, ..parent });
        }
        let mut hasher = DefaultHasher::new();
        (parent.mount, parent.identity.inode, &place.name).hash(&mut hasher);
        Ok(Key { share: parent.share, mount: hasher.finish(), identity })
    }

    /// Gives the guest a reference to what is at `place`, whose parent is open as `directory`.
    pub fn enter(&mut self, directory: impl AsFd, place: Place) -> Result<Entry> {
        let status = Status::at(&directory, &place.name)?;
        let key = self.key(&place, &status)?;
        let share = *self.shares.get(key.share).ok_or(Errno::NOENT)?;
        let view = self.view(self.covered_place(&place)?);
        let shown = self.presenter.show_entry(&status, directory, &place.name, share.writable);
        let attr = view.adjust(self.with_owner(key.share, shown))?.into();
        let entry_timeout = if place.parent == ROOT { ROOT_CACHE } else { self.name_lifetimes(place.parent, share).0 };
        let version = status.version();
        // The guest may not take this answer in, as when a listing has no room for it.
        if let Some(known) = self.table.find(&key).filter(|&id| share.is_watched() && !self.table.shows(id, version)) {
            self.table.set_outdated(known, true);
            self.news.has_outdated = true;
            self.news.has_other_names |= !self.table.keeps_its_name(known, version);
        }
        let inode = self.table.remember(key, version, place)?;
        self.descriptors.unpin(inode);
        if share.by_name {
            // The name may lead to another file by now.
            self.descriptors.close(inode);
        }
        Ok(Entry {
            inode,
            attr,
            attr_timeout: self.attribute_lifetime(inode, &status, share),
            entry_timeout,
            ..Entry::default()
        })
    }

    pub fn enter_share(&mut self, index: usize) -> Result<Entry> {
        let root = self.walk(ROOT)?;
        self.enter(root, Place { parent: ROOT, name: Name::of_share(index) })
    }

    pub fn lookup(&mut self, place: Place) -> Result<Entry> {
        if place.parent == ROOT {
            return self.enter_share(place.name.share_index().ok_or(Errno::NOENT)?);
        }
        let parent = place.parent;
        self.watch(parent);
        let (directory, share) = (self.directory(parent)?, self.share(parent)?);
        match self.enter(&directory, place.clone()) {
            // Node 0 lets the guest remember that there is no such file. Compilers ask for many.
            Err(Errno::NOENT) => {
                if share.is_watched() {
                    self.news.note_missing(&directory, place);
                }
                Ok(Entry { entry_timeout: self.name_lifetimes(parent, share).1, ..Entry::default() })
            }
            found => found,
        }
    }

    pub fn forget(&mut self, id: NodeId, count: u64) {
        if self.table.forget(id, count) {
            self.descriptors.close(id);
        }
    }

    pub fn attributes(&mut self, id: NodeId) -> Result<(Attr, Duration)> {
        if id == ROOT {
            return Ok((self.presenter.root(), ROOT_CACHE));
        }
        let share = self.share(id)?;
        self.watch(self.witness(id));
        Ok(match self.locate(id) {
            Ok(found) => {
                if share.by_name {
                    self.descriptors.close(id);
                }
                let lifetime = self.attribute_lifetime(id, &found.status, share);
                let shown = self.presenter.show_entry(&found.status, found.directory, &found.name, share.writable);
                let shown = self.with_owner(self.table.get(id)?.key.share, shown);
                (self.view(self.covered_node(id)?).adjust(shown)?, lifetime)
            }
            // A file that has lost its name may still be open.
            Err(errno) => {
                (self.presenter.show(&Status::of(self.descriptors.get(id, false).ok_or(errno)?)?), share.cache)
            }
        })
    }

    pub fn read_link(&self, id: NodeId) -> Result<Vec<u8>> {
        let link = self.locate(id)?;
        Ok(readlinkat(link.directory, link.name.bytes(), Vec::new())?.into_bytes())
    }

    pub fn space(&mut self, id: NodeId) -> Result<StatFs> {
        match self.descriptors.get(id, false) {
            Some(file) => fstatfs(file),
            None if id == ROOT => fstatfs(&self.root),
            None => fstatfs(self.locate(id)?.open(OFlags::PATH)?),
        }
    }
}
