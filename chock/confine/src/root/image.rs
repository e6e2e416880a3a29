//! The parts of a root that only an image has, or only a fork.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Gid, Uid};

use super::overlay::{self, Marks};
use super::{Builder, extend, home, sources};
use crate::identity::Identity;
use crate::mounting::{NO_PRIVILEGE, attach, new_filesystem};
use crate::{During, Layer, Result};

fn open_all(paths: &[PathBuf]) -> Result<Vec<OwnedFd>> {
    paths.iter().map(|path| sources::open(path)).collect()
}

/// An overlay on an image's layers so far, in which the next one is made.
pub(crate) fn overlay_for_unpacking(beneath: &[PathBuf], draft: &Path, identity: Identity) -> Result<OwnedFd> {
    let (layers, draft) = (open_all(beneath)?, sources::open(draft)?);
    overlay::writable(&Vec::from_iter(&layers), &draft, identity, Marks::User, true)
        .during(Layer::Mounts, "mount the image's layers")
        .map_err(|error| {
            error.remedy("an overlay cannot be on another overlay or on NFS; set CHOCK_HOME to a local disk")
        })
}

/// Makes the upper directory in `layer`, like the top of the topmost layer beneath it.
fn imitate_top(layer: &OwnedFd, top: &OwnedFd) -> io::Result<()> {
    let status = rustix::fs::fstat(top)?;
    if rustix::fs::mkdirat(layer, "upper", (status.st_mode & 0o1777).into()).is_ok() {
        let (uid, gid) = (Uid::from_raw(status.st_uid), Gid::from_raw(status.st_gid));
        rustix::fs::chownat(layer, "upper", Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    }
    Ok(())
}

impl Builder<'_> {
    /// What a fork's ancestors had at `path`, which lies in the sandbox's own layer. The latest comes first.
    pub(super) fn inherited(&self, path: &Path) -> Result<Vec<OwnedFd>> {
        let top = self.layout.kept.and_then(Path::parent);
        let Some(within) = top.and_then(|top| path.strip_prefix(top).ok()) else { return Ok(Vec::new()) };
        let found = self.layout.inherited.iter().map(|earlier| earlier.join(within)).filter(|path| path.exists());
        open_all(&found.collect::<Vec<_>>())
    }

    /// The directory for an overlay's changes that outlasts the sandbox, if it has such, and the inherited changes.
    pub(super) fn kept_layer(&mut self, name: &str) -> Result<(OwnedFd, Vec<OwnedFd>)> {
        if self.layout.kept.is_none() {
            return Ok((self.scratch.layer().during(Layer::Mounts, "make room for changes")?, Vec::new()));
        }
        let path = self.kept_directory(name)?;
        Ok((sources::open(&path)?, self.inherited(&path.join("upper"))?))
    }

    pub(super) fn place_image(&mut self, layers: &[PathBuf], directory: &Path) -> Result<()> {
        const PLACING: &str = "make the image the sandbox's root";
        let (layer, mut beneath) = self.kept_layer("root")?;
        beneath.extend(open_all(layers)?);
        beneath.first().map_or(Ok(()), |top| imitate_top(&layer, top)).during(Layer::Mounts, PLACING)?;
        let marks = if self.is_on_host() { Marks::User } else { Marks::Redirects };
        let is_volatile = self.is_on_host() && !self.layout.is_durable;
        let root = overlay::writable(&Vec::from_iter(&beneath), &layer, self.layout.identity, marks, is_volatile)
            .during(Layer::Mounts, PLACING)
            .map_err(|error| {
                error.remedy("an overlay cannot be on another overlay or on NFS; set CHOCK_HOME to a local disk")
            })?;
        self.tree.cover_with(root).during(Layer::Mounts, PLACING)?;
        // This fails for a directory that is there behind a link. If it is not there, the call says so.
        _ = self.tree.directory(directory);
        Ok(())
    }

    pub(super) fn place_frame(&mut self, target: &Path) -> Result<()> {
        let placing = format_args!("put {} in the sandbox", target.display());
        let frame = new_filesystem("tmpfs", &[("mode", "0755")], NO_PRIVILEGE).during(Layer::Mounts, placing)?;
        super::give_to_calls(&frame, ".", self.layout.identity).during(Layer::Mounts, placing)?;
        self.mount(&frame, target)?;
        self.tree.adopt(&frame).during(Layer::Mounts, placing)?;
        self.bases.push((target.into(), frame));
        Ok(())
    }

    pub(super) fn place_fixed(&mut self, target: &Path, mode: u32) -> Result<()> {
        let mut place = || {
            home::clear_the_way(&self.tree, "/".as_ref(), target, FileType::Directory)?;
            let is_missing = self.tree.find(target).is_err();
            let directory = self.tree.directory(target)?;
            if is_missing {
                rustix::fs::chmodat(&directory, ".", mode.into(), AtFlags::empty())?;
            }
            let mount = extend::copy_of(&directory)?;
            attach(&mount, &directory)?;
            self.tree.adopt(mount)
        };
        place().during(Layer::Mounts, format_args!("put {} in the sandbox", target.display()))
    }

    /// The home directory of a fork whose ancestors had one: an overlay on theirs.
    pub(super) fn inherited_home(&mut self) -> Result<Option<OwnedFd>> {
        let Some(kept) = self.layout.kept else { return Ok(None) };
        let first = self.inherited(&kept.join("home"))?;
        if first.is_empty() {
            return Ok(None);
        }
        let (layer, later) = self.kept_layer("home-changes")?;
        let layers: Vec<_> = later.iter().chain(&first).collect();
        let home = overlay::writable(&layers, &layer, self.layout.identity, self.marks(), !self.layout.is_durable);
        home.map(Some).during(Layer::Mounts, "put the inherited home directory in the sandbox")
    }
}
