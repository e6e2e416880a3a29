//! The tree that layers are added to, which is this process's root. It keeps what one layer has done so far.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Timespec};

use super::owners::{Attributes, Owners, set_time};
use crate::refusal;

pub(super) struct Tree {
    pub owners: Owners,
    /// What this layer has made, with the directories above it. Its own whiteouts leave those alone.
    made: HashSet<PathBuf>,
    /// The time that each directory is to have once the layer is done with it.
    times: HashMap<PathBuf, Timespec>,
    /// The real paths of the directories that were named lately.
    real: HashMap<PathBuf, PathBuf>,
}

impl Tree {
    pub fn new(owners: Owners) -> Self {
        Self { owners, made: HashSet::new(), times: HashMap::new(), real: HashMap::new() }
    }

    /// For a directory in which something is about to change.
    fn keep_time(&mut self, directory: &Path) -> io::Result<()> {
        if !self.times.contains_key(directory) {
            let status = directory.metadata()?;
            self.times.insert(directory.into(), Timespec { tv_sec: status.mtime(), tv_nsec: status.mtime_nsec() });
        }
        Ok(())
    }

    /// The real path of a directory, which is made if it is missing.
    pub fn directory(&mut self, path: &Path) -> io::Result<PathBuf> {
        if let Some(real) = self.real.get(path) {
            return Ok(real.clone());
        }
        let real = match (path.canonicalize(), path.parent(), path.file_name()) {
            (Err(error), Some(parent), Some(name)) if error.kind() == ErrorKind::NotFound => {
                let real = self.directory(parent)?.join(name);
                if real.is_symlink() {
                    return Err(refusal(format_args!("the link {} leads to nothing in the image", real.display())));
                }
                self.make(&real, FileType::Directory, Some(Attributes::IMPLIED), |path| fs::create_dir(path))?;
                real
            }
            (found, ..) => found?,
        };
        self.real.insert(path.into(), real.clone());
        Ok(real)
    }

    /// Has `create` make an entry, whose directory is a real path, in place of any that is there. A directory stays.
    pub fn make(
        &mut self,
        path: &Path,
        kind: FileType,
        attributes: Option<Attributes>,
        mut create: impl FnMut(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        self.keep_time(path.parent().unwrap_or(path))?;
        match create(path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            Err(_) if !(kind.is_dir() && path.symlink_metadata()?.is_dir()) => {
                self.remove(path)?;
                create(path)?;
            }
            _ => {}
        }
        if let Some(attributes) = attributes {
            let time = self.owners.set(path, kind, attributes)?;
            if kind.is_dir() {
                self.times.insert(path.into(), time);
            }
        }
        for above in path.ancestors() {
            if !self.made.insert(above.into()) {
                break;
            }
        }
        Ok(())
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        let status = match path.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            found => found?,
        };
        self.keep_time(path.parent().unwrap_or(path))?;
        if status.is_dir() || status.is_symlink() {
            self.real.clear();
        }
        if status.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    }

    /// Removes what the lower layers have at a path.
    pub fn white_out(&mut self, path: &Path) -> io::Result<()> {
        match self.made.contains(path) {
            false => self.remove(path),
            true if path.symlink_metadata()?.is_dir() => self.make_opaque(path),
            true => Ok(()),
        }
    }

    /// Removes what the lower layers have in a directory.
    pub fn make_opaque(&mut self, directory: &Path) -> io::Result<()> {
        let entries = fs::read_dir(directory)?.collect::<io::Result<Vec<_>>>()?;
        entries.iter().try_for_each(|entry| self.white_out(&entry.path()))
    }

    pub fn end_layer(&mut self) -> io::Result<()> {
        self.made.clear();
        for (path, time) in self.times.drain() {
            if path.canonicalize().is_ok_and(|real| real == path && real.is_dir()) {
                set_time(&path, time)?;
            }
        }
        Ok(())
    }
}
