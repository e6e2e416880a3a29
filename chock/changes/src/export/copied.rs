//! Finding the changes in a real copy, by comparing each entry's inode and change time with what they were.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};

use chock_common::Context as _;
use serde::{Deserialize, Serialize};

use super::{Access, Lister, omission};
use crate::format::Format;
use crate::set::Place;
use crate::stream::Entry;
use crate::tree::{self, Status};
use crate::{Moment, RelativePath, Result};

const FORMAT: Format = Format { what: "list of copied files", file_name: "copied", magic: *b"chockcpy", version: 1 };

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Listing(BTreeMap<Vec<u8>, Original>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum Original {
    Directory(Listing),
    /// No program can set a change time, so an entry with the same stamp is untouched.
    Leaf {
        inode: u64,
        changed: Moment,
    },
    /// It was in a change set, which may have been applied, so whatever becomes of it is a change.
    Exported(Listing),
}

/// Notes in the directory `records` what a fresh copy holds. Call it before the sandbox can write to the copy.
pub fn record_copy(root: impl AsFd, records: impl AsFd) -> Result<()> {
    let listing = list(root.as_fd(), &RelativePath::ROOT)?;
    let listed = Moment::now();
    FORMAT.save_unflushed(records, &listing)?;
    listed.settle();
    Ok(())
}

/// Gives a replica of a copy a record of its own, in which what was untouched in the original is untouched still. Each
/// pair is a root and the directory of its record. What the record in `latest` has as exported stays so.
pub fn carry_record<D: AsFd>([from, from_records]: [D; 2], [to, to_records]: [D; 2], latest: D) -> Result<()> {
    let load = |records| FORMAT.load::<Listing>(records)?.ok_or_else(|| FORMAT.malformed("it is missing"));
    let mut listing = load(latest)?;
    restamp(&mut listing, &load(from_records)?, from.as_fd(), to.as_fd());
    let listed = Moment::now();
    FORMAT.save(to_records, &listing)?;
    listed.settle();
    Ok(())
}

/// An entry that cannot be followed keeps its old stamp, and so counts as changed.
fn restamp(listing: &mut Listing, source: &Listing, from: BorrowedFd, to: BorrowedFd) {
    for (name, original) in &mut listing.0 {
        let status = |directory| tree::status(directory, name).ok().flatten();
        match (original, source.0.get(name)) {
            (Original::Directory(listing), Some(Original::Directory(source))) => {
                if let [Ok(from), Ok(to)] = [from, to].map(|directory| tree::open_directory(directory, name)) {
                    restamp(listing, source, from.as_fd(), to.as_fd());
                }
            }
            (Original::Leaf { inode, changed }, Some(source))
                if status(from).is_some_and(|it| source.is_still(&it)) =>
            {
                if let Some(status) = status(to) {
                    (*inode, *changed) = (status.0.stx_ino, status.changed());
                }
            }
            _ => {}
        }
    }
}

fn list(directory: BorrowedFd, path: &RelativePath) -> Result<Listing> {
    let mut listing = Listing::default();
    for name in tree::names(directory, b"").doing_to("list", path)? {
        let path = path.join(&name)?;
        let original = match tree::status(directory, &name).doing_to("inspect", &path)? {
            Some(status) if status.is_directory() => Original::Directory(list(
                tree::open_directory(directory, &name).doing_to("open", &path)?.as_fd(),
                &path,
            )?),
            Some(status) => Original::Leaf { inode: status.0.stx_ino, changed: status.changed() },
            None => continue,
        };
        listing.0.insert(name, original);
    }
    Ok(listing)
}

impl Original {
    fn mark_exported(&mut self) {
        let mut listing = match self {
            Self::Directory(listing) | Self::Exported(listing) => std::mem::take(listing),
            Self::Leaf { .. } => Listing::default(),
        };
        listing.0.values_mut().for_each(Self::mark_exported);
        *self = Self::Exported(listing);
    }

    fn is_still(&self, status: &Status) -> bool {
        matches!(*self, Self::Leaf { inode, changed } if (inode, changed) == (status.0.stx_ino, status.changed()))
    }
}

impl Lister<'_> {
    pub(super) fn copy(&mut self, root: BorrowedFd, records: BorrowedFd) -> Result<()> {
        let before: Listing = FORMAT.load(records)?.ok_or_else(|| FORMAT.malformed("it is missing"))?;
        let mut listing = before.clone();
        self.compare(root, &RelativePath::ROOT, &mut listing, &mut Vec::new())?;
        if listing == before { Ok(()) } else { FORMAT.save(records, &listing) }
    }

    /// `unwritten` holds the directories on the way here, which enter the set only if something in them changed.
    fn compare(
        &mut self,
        directory: BorrowedFd,
        directory_path: &RelativePath,
        listing: &mut Listing,
        unwritten: &mut Vec<RelativePath>,
    ) -> Result<()> {
        let mut names = tree::names(directory, b"").doing_to("list", directory_path)?;
        names.extend(listing.0.keys().cloned());
        names.sort_unstable();
        names.dedup();
        for name in names {
            let path = directory_path.join(&name)?;
            let original = listing.0.entry(name.clone()).or_insert_with(|| Original::Exported(Listing::default()));
            let Some(status) = tree::status(directory, &name).doing_to("inspect", &path)? else {
                original.mark_exported();
                self.write_directories(unwritten)?;
                self.record(&path, Entry::Removed)?;
                continue;
            };
            let was_directory = matches!(original, Original::Directory(_));
            if original.is_still(&status) {
                continue;
            }
            if let Some(omission) = omission(&path, &status) {
                self.write_directories(unwritten)?;
                self.record(&path, Entry::Omitted(omission))?;
            } else if status.is_directory() {
                unwritten.push(path.clone());
                let _access = Access::gain(directory, &name, &status);
                let child = tree::open_directory(directory, &name).doing_to("open", &path)?;
                if !was_directory {
                    self.write_directories(unwritten)?;
                    original.mark_exported();
                }
                if let Original::Directory(listing) | Original::Exported(listing) = original {
                    self.compare(child.as_fd(), &path, listing, unwritten)?;
                }
                unwritten.pop();
            } else {
                self.write_directories(unwritten)?;
                self.leaf((directory, Place::Upper(0)), &path, &status, |_| matches!(original, Original::Leaf { .. }))?;
                original.mark_exported();
            }
        }
        Ok(())
    }

    fn write_directories(&mut self, unwritten: &mut Vec<RelativePath>) -> Result<()> {
        unwritten.drain(..).try_for_each(|path| self.record(&path, Entry::Directory { complete: false }))
    }
}
