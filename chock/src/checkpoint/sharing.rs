//! Sharing a saved state with forks.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use chock_common::Context as _;
use chock_policy::Name;
use chock_vmm::Saved;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::guest::{MAP, MEMORY, parse_checked, write_checked};
use super::{CheckpointStore, Copies, Map, sync_directory};
use crate::error::Result;
use crate::files::remove_tree;
use crate::home::create_private;
use crate::state::{Stored, frozen};

const SHARING: &str = "share the saved state with a fork";
const TAG: &str = "parent";
const TRUST: &str = "trust";

impl CheckpointStore {
    /// The id of the frozen layers that a native checkpoint has become, if it has.
    pub fn frozen_as(&self, tag: &Name) -> Option<String> {
        Some(self.layer(tag).read_link().ok()?.parent()?.file_name()?.to_str()?.into())
    }

    /// Whether a checkpoint's files may have names in another. A fork would see those in their count of links.
    pub fn may_share_files(&self) -> Result<bool> {
        Ok(self.tags()?.iter().filter(|tag| self.frozen_as(tag).is_none()).count() > 1)
    }

    /// Moves a native checkpoint's files to the new frozen layers `id`, and leaves a link, in one step. False on a
    /// filesystem that cannot do that, such as NFS.
    pub fn freeze(&mut self, tag: &Name, id: &str) -> Result<bool> {
        let (place, link) = (frozen::layer(&self.state, id), frozen::layer("../../../..".as_ref(), id));
        self.last_copies = Copies::default();
        frozen::claim(&self.state, id, &self.directory(tag))?;
        sync_directory(&self.directory(tag))?;
        std::os::unix::fs::symlink(link, &place).doing(SHARING)?;
        frozen::flush(&self.state, id)?;
        match renameat_with(CWD, &place, CWD, self.layer(tag), RenameFlags::EXCHANGE) {
            Err(rustix::io::Errno::INVAL) => {
                fs::remove_file(&place).doing(SHARING)?;
                return Ok(false);
            }
            swapped => swapped.doing(SHARING)?,
        }
        frozen::flush(&self.state, id).map(|()| true)
    }

    /// Gives a fork the disk of the guest that is saved in `directory`, a checkpoint's or a draft.
    pub fn give_disk(&self, directory: &Path, fork: &Stored) -> Result<()> {
        let give = || {
            let (length, map): Map = parse_checked(&fs::read(directory.join(MAP))?)?;
            let disk = File::options().write(true).create_new(true).mode(0o600).open(fork.disk())?;
            chock_vmm::rewind_disk((&disk, length), &File::open(self.pages())?, &map.disk, None)?;
            disk.sync_data()
        };
        Ok(give().doing(SHARING)?)
    }

    /// The same for its memory, which is not copied. `trust` is what else the fork needs to go on from that.
    pub fn give_memory(&self, directory: &Path, trust: &impl Serialize, fork: &Stored) -> Result<()> {
        let Handover(own) = Handover::of(fork);
        create_private(&own.path.join(TAG))?;
        fs::hard_link(self.pages(), own.pages()).doing(SHARING)?;
        for name in [MAP, MEMORY] {
            fs::hard_link(directory.join(name), own.path.join(TAG).join(name)).doing(SHARING)?;
        }
        write_checked(&own.path.join(TRUST), trust)
    }
}

/// The memory that a fork's first start goes on from. It is laid out like a sandbox's checkpoints.
pub struct Handover(CheckpointStore);

impl Handover {
    pub fn of(fork: &Stored) -> Self {
        Self(CheckpointStore { path: fork.path.join("handover"), ..CheckpointStore::of(fork) })
    }

    fn path(&self) -> &PathBuf {
        &self.0.path
    }

    /// `None` unless the sandbox is a fork that was given memory, and has not started yet.
    pub fn trust<T: DeserializeOwned>(&self) -> Option<T> {
        parse_checked(&fs::read(self.path().join(TRUST)).ok()?).ok()
    }

    /// The file of pages, the machine and the supervisor's side, if they were saved under this fingerprint. The parent
    /// frees none of the pages while that file is open or mapped.
    pub fn open<T: DeserializeOwned>(&self, fingerprint: &[u8; 32]) -> Result<Option<(File, Saved, T)>> {
        let tag = super::parse_tag(TAG)?;
        let (pages, (_, map)) = self.0.open_guest(&tag)?;
        pages.lock_shared().doing(SHARING)?;
        let memory = self.0.memory::<(Vec<u8>, T)>(&tag, fingerprint)?;
        Ok(memory.map(|(state, supervisor)| (pages, Saved { map, state }, supervisor)))
    }

    /// Before the guest runs, since this memory fits only the disk as it is now.
    pub fn remove(&self) -> Result<()> {
        remove_tree(self.path()).doing_to("remove", self.path().display())?;
        self.path().parent().map_or(Ok(()), sync_directory)
    }
}
