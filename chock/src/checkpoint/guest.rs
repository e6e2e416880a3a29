//! A guest's checkpoints. They share one file of pages, so each costs only the pages that are new.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use chock_common::Context as _;
use chock_policy::Name;
use chock_vmm::PageMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{CheckpointStore, Draft, sync_directory, write_durably};
use crate::driver::KnownDisk;
use crate::error::Result;

pub(super) const MAP: &str = "map";
pub(super) const MEMORY: &str = "memory";

/// The disk's length in bytes, and where the pages are.
pub type Map = (u64, PageMap);

pub(super) fn write_checked(path: &Path, value: &impl Serialize) -> Result<()> {
    let body = postcard::to_stdvec(value).doing(format_args!("write {}", path.display()))?;
    write_durably(path, &[blake3::hash(&body).as_bytes(), &body[..]].concat())
}

/// It may read only the first part of what was written.
pub(super) fn parse_checked<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let checked = bytes.split_first_chunk::<32>().filter(|(hash, body)| blake3::hash(body) == **hash);
    postcard::from_bytes(checked.ok_or_else(|| io::Error::other("a hash does not match"))?.1).map_err(io::Error::other)
}

impl Draft {
    /// `memory` is read back only for the same fingerprint, so its format is no promise.
    pub fn store_guest(&self, map: &Map, fingerprint: &[u8; 32], memory: &impl Serialize) -> Result<()> {
        write_checked(&self.0.join(MAP), map)?;
        write_checked(&self.0.join(MEMORY), &(fingerprint, memory))
    }
}

impl CheckpointStore {
    pub(super) fn pages(&self) -> PathBuf {
        self.path.join(".pages")
    }

    fn marker(&self) -> PathBuf {
        self.path.join(".restoring")
    }

    pub fn pages_to_write(&self) -> Result<File> {
        let pages = File::options().write(true).create(true).truncate(false).mode(0o600).open(self.pages());
        Ok(pages.doing(format_args!("open {}", self.pages().display()))?)
    }

    fn map(&self, tag: &Name) -> Result<Map> {
        fs::read(self.directory(tag).join(MAP)).and_then(|it| parse_checked(&it)).map_err(|it| self.damaged(tag, it))
    }

    /// The file is open for reading only.
    pub fn open_guest(&self, tag: &Name) -> Result<(File, Map)> {
        let (map, pages) = (self.map(tag)?, File::open(self.pages()).map_err(|error| self.damaged(tag, error))?);
        let length = pages.metadata().map_err(|error| self.damaged(tag, error))?.len();
        let fits = map.1.memory.fit_in(length) && map.1.disk.fit_in(length);
        fits.then_some((pages, map)).ok_or_else(|| self.damaged(tag, "the file of pages is cut short"))
    }

    /// `None` if it was stored with another fingerprint.
    pub fn memory<T: DeserializeOwned>(&self, tag: &Name, fingerprint: &[u8; 32]) -> Result<Option<T>> {
        let read = || {
            let bytes = fs::read(self.directory(tag).join(MEMORY))?;
            let is_usable = parse_checked::<[u8; 32]>(&bytes)? == *fingerprint;
            is_usable.then(|| parse_checked::<([u8; 32], T)>(&bytes).map(|(_, memory)| memory)).transpose()
        };
        read().map_err(|error| self.damaged(tag, error))
    }

    /// The checkpoint that a guest's disk is halfway to. Nothing may start on that disk.
    pub fn unfinished_restore(&self) -> Option<String> {
        fs::read_link(self.marker()).ok().map(|tag| tag.to_string_lossy().into_owned())
    }

    /// Rewrites, in place, what differs. The marker has the next start do it again in full if this one is cut off.
    pub fn rewind_disk(&self, tag: &Name, disk: &Path, from: (&File, &Map), known: Option<KnownDisk>) -> Result<()> {
        let (pages, (length, map)) = from;
        let (rewinding, new_marker) = (format!("rewind {}", disk.display()), self.marker().with_extension("new"));
        _ = fs::remove_file(&new_marker);
        std::os::unix::fs::symlink(tag.as_str(), &new_marker).doing(&rewinding)?;
        fs::rename(new_marker, self.marker()).doing(&rewinding)?;
        sync_directory(&self.path)?;
        let disk = File::options().write(true).create(true).truncate(false).mode(0o600).open(disk).doing(&rewinding)?;
        let known = known.as_ref().map(|(saved, written)| (saved, &written[..]));
        chock_vmm::rewind_disk((&disk, *length), pages, &map.disk, known).doing(&rewinding)?;
        disk.sync_data().doing(&rewinding)?;
        fs::remove_file(self.marker()).doing(&rewinding)?;
        sync_directory(&self.path)
    }

    /// Frees the pages that neither a checkpoint nor the running guest has. Beside one that cannot be read, it frees none.
    pub fn free_pages(&self, in_use: Vec<PageMap>) -> Result<()> {
        if !self.pages().exists() {
            return Ok(());
        }
        let stored = self.tags()?.iter().map(|tag| Ok(self.map(tag)?.1)).collect::<Result<Vec<_>>>();
        let Ok(stored) = stored else { return Ok(()) };
        // A fork has a link to the file until it has started, and from then on a lock, which lasts as long as its mapping.
        let pages = self.pages_to_write()?;
        if pages.metadata().is_ok_and(|status| status.nlink() > 1) || pages.try_lock().is_err() {
            return Ok(());
        }
        let used = stored.iter().chain(&in_use).flat_map(|map| [&map.memory, &map.disk]);
        Ok(chock_vmm::free_unused(&pages, used).doing("free the pages of removed checkpoints")?)
    }
}
