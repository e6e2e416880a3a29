//! Turning a workspace into a change set. The same code runs on the host and in the guest.

mod copied;
mod overlay;
mod renames;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use chock_common::Context as _;
use rustix::fs::{FileType, Mode, OFlags};

pub use copied::{carry_record, record_copy};
pub use overlay::{Mounter, Overlay};

use crate::set::{ChangeSet, Located, Place};
use crate::stream::{self, Entry, MAX_ENTRIES, Omission, too_many_entries};
use crate::tree::{self, Status};
use crate::{Hidden, RelativePath, Result};

/// Where a sandbox's version of the project is kept.
#[derive(Clone, Copy)]
pub enum Workspace<'a> {
    Overlay(Overlay<'a>),
    /// A real copy, and the directory that was given to [`record_copy`].
    Copy {
        root: BorrowedFd<'a>,
        records: BorrowedFd<'a>,
    },
}

/// Whether nothing was written through the overlay with this upper directory.
pub fn is_unchanged(upper: impl AsFd) -> Result<bool> {
    Ok(tree::names(upper, b"").doing_to("list", "the workspace")?.is_empty())
}

/// Writes everything that differs from the project. Files past `max_bytes` in all are listed without their content.
///
/// `hidden` keeps such paths of the project from coming along with a renamed directory.
pub fn export(workspace: Workspace, hidden: &Hidden, max_bytes: u64, output: impl Write) -> Result<()> {
    let set = list(workspace, hidden, max_bytes)?;
    stream::write(&set, set.entries(), output)
}

/// The same as a set whose content stays in the workspace.
pub(crate) fn list(workspace: Workspace, hidden: &Hidden, max_bytes: u64) -> Result<ChangeSet> {
    let mut lister = Lister { entries: BTreeMap::new(), content_budget: max_bytes, hidden, layer: 0 };
    let keep = |directory: BorrowedFd| directory.try_clone_to_owned().doing_to("open", "the workspace");
    match workspace {
        Workspace::Overlay(overlay) => {
            let mut uppers = Vec::new();
            for upper in overlay.inherited.iter().rev().map(AsFd::as_fd).chain([overlay.upper]) {
                lister.layer = uppers.len();
                lister.overlay(Overlay { upper, ..overlay })?;
                uppers.push(keep(upper)?);
            }
            Ok(ChangeSet::in_layers(lister.entries, uppers, Some(keep(overlay.lower)?)))
        }
        Workspace::Copy { root, records } => {
            lister.copy(root, records)?;
            Ok(ChangeSet::in_layers(lister.entries, vec![keep(root)?], None))
        }
    }
}

struct Lister<'a> {
    entries: BTreeMap<RelativePath, Located>,
    content_budget: u64,
    hidden: &'a Hidden,
    /// The number of the upper directory that is being read. What it has goes over what the earlier ones had.
    layer: usize,
}

impl Lister<'_> {
    fn record(&mut self, path: &RelativePath, entry: Entry) -> Result<()> {
        self.record_at(path, entry, Place::Upper(self.layer))
    }

    fn record_at(&mut self, path: &RelativePath, mut entry: Entry, place: Place) -> Result<()> {
        if self.entries.len() >= MAX_ENTRIES {
            return Err(too_many_entries());
        }
        self.go_over_earlier(path, &mut entry);
        if let Entry::Directory { complete } = &mut entry {
            let parent = self.entries.get(&path.parent());
            *complete |= parent.is_some_and(|parent| parent.entry == Entry::Directory { complete: true });
        }
        self.entries.insert(path.clone(), Located { entry, place });
        Ok(())
    }

    /// Drops what `entry` covers of the inherited layers, and has it say how it stands to the project instead of to them.
    fn go_over_earlier(&mut self, path: &RelativePath, entry: &mut Entry) {
        let Some(earlier) = self.entries.get(path).map(|located| &located.entry) else { return };
        match (&mut *entry, earlier) {
            (Entry::Directory { complete: complete @ false }, Entry::Directory { complete: was_complete }) => {
                *complete = *was_complete;
                return;
            }
            (Entry::Directory { complete }, _) => *complete = true,
            (Entry::File { inherited, .. }, earlier) => {
                *inherited &= matches!(earlier, Entry::File { inherited: true, .. })
            }
            _ => {}
        }
        let beneath = self.entries.range(path..).map(|(other, _)| other).take_while(|other| other.starts_with(path));
        for covered in beneath.cloned().collect::<Vec<_>>() {
            if let Some(Located { entry: Entry::File { size, .. }, .. }) = self.entries.remove(&covered) {
                self.content_budget = self.content_budget.saturating_add(size);
            }
        }
    }

    /// Records the file or link that `path` ends in, unless a call that still runs has just removed it.
    fn leaf(
        &mut self,
        (directory, place): (BorrowedFd, Place),
        path: &RelativePath,
        status: &Status,
        is_inherited: impl FnOnce(BorrowedFd) -> bool,
    ) -> Result<()> {
        if status.kind() == FileType::Symlink {
            return match tree::if_present(tree::link_target(directory, path.name())).doing_to("read the link", path)? {
                Some(target) => self.record(path, Entry::Link { target }),
                None => Ok(()),
            };
        }
        // A sparse file costs the sandbox nothing, and would cost the host the time to read its full size.
        let size = status.0.stx_size;
        let Some(budget) = self.content_budget.checked_sub(size) else {
            return self.record(path, Entry::Omitted(Omission::TooLarge));
        };
        self.content_budget = budget;
        let _access = Access::gain(directory, path.name(), status);
        let Some(file) = tree::if_present(tree::open_file(directory, path.name())).doing_to("open", path)? else {
            return Ok(());
        };
        let entry = Entry::File { size, executable: status.is_executable(), inherited: is_inherited(file.as_fd()) };
        self.record_at(path, entry, place)
    }
}

fn omission(path: &RelativePath, status: &Status) -> Option<Omission> {
    match status.kind() {
        FileType::Directory if !has_room_for_entries(path) => Some(Omission::TooDeep),
        FileType::Directory | FileType::RegularFile | FileType::Symlink => None,
        _ => Some(Omission::Special),
    }
}

fn has_room_for_entries(directory: &RelativePath) -> bool {
    directory.join([b'n'; 255]).is_ok()
}

/// Lends the owner the right to read an entry that the sandbox made unreadable.
pub(crate) struct Access {
    entry: OwnedFd,
    original: Mode,
}

impl Access {
    pub(crate) fn gain(directory: BorrowedFd, name: &[u8], status: &Status) -> Option<Self> {
        let needed = if status.is_directory() { Mode::RUSR | Mode::XUSR } else { Mode::RUSR };
        if status.permissions().contains(needed) || rustix::process::geteuid().is_root() {
            return None;
        }
        let access = Self { entry: tree::open(directory, name, OFlags::PATH).ok()?, original: status.permissions() };
        // A failure shows up as the error of the read that follows.
        access.set(access.original | needed).ok().map(|()| access)
    }

    fn set(&self, mode: Mode) -> io::Result<()> {
        Ok(rustix::fs::chmod(format!("/proc/self/fd/{}", self.entry.as_raw_fd()), mode)?)
    }
}

impl Drop for Access {
    fn drop(&mut self) {
        let _ = self.set(self.original);
    }
}
