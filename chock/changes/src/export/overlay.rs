//! Reading an overlay's upper directory. The work follows what changed, not the size of the project.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use chock_common::Context as _;
use rustix::io::Errno;

use super::{Access, Lister, omission};
use crate::set::Place;
use crate::stream::Entry;
use crate::{RelativePath, Result, tree};

/// Who mounted the overlay, which decides where it keeps its marks. Marks of the other kind mean nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Mounter {
    /// With `userxattr`.
    User,
    /// With `redirect_dir=on,metacopy=off,index=off`. Only root can read these marks.
    Root,
}

#[derive(Clone, Copy)]
pub struct Overlay<'a> {
    pub upper: BorrowedFd<'a>,
    /// The project. It is read only for the content of renamed directories.
    pub lower: BorrowedFd<'a>,
    /// In a fork, the upper directories of its ancestors, the latest first. None has a renamed directory.
    pub inherited: &'a [OwnedFd],
    pub mounter: Mounter,
}

/// How an upper directory relates to the project.
pub(super) enum Backing {
    /// The directory of the same name in its parent's backing shows through.
    Merged,
    Opaque,
    /// It was renamed, and this directory of the project shows through, if any.
    Renamed(Option<RelativePath>),
}

impl Mounter {
    pub(crate) fn mark_name(self, mark: &str) -> String {
        match self {
            Self::User => format!("user.overlay.{mark}"),
            Self::Root => format!("trusted.overlay.{mark}"),
        }
    }
}

impl Overlay<'_> {
    fn mark(&self, file: BorrowedFd, mark: &str) -> io::Result<Option<Vec<u8>>> {
        let mut value = vec![0; 4096];
        match rustix::fs::fgetxattr(file, self.mounter.mark_name(mark), &mut value) {
            Ok(length) => {
                value.truncate(length);
                Ok(Some(value))
            }
            Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn backing(&self, directory: BorrowedFd, parent: Option<&RelativePath>) -> io::Result<Backing> {
        if self.mark(directory, "opaque")?.is_some_and(|value| value == b"y") {
            return Ok(Backing::Opaque);
        }
        let redirect = if self.mounter == Mounter::Root { self.mark(directory, "redirect")? } else { None };
        Ok(redirect.map_or(Backing::Merged, |redirect| {
            Backing::Renamed(match redirect.strip_prefix(b"/") {
                Some(from_root) => RelativePath::new(from_root).ok(),
                None => parent.and_then(|parent| parent.join(redirect).ok()),
            })
        }))
    }

    pub(super) fn open_lower(&self, path: Option<&RelativePath>) -> Result<Option<OwnedFd>> {
        let Some(path) = path else { return Ok(None) };
        Ok(tree::if_present(tree::open_directory(self.lower, path.as_bytes())).doing_to("open", path)?)
    }
}

/// One directory as the sandbox sees it.
struct Layers<'a> {
    upper: Option<BorrowedFd<'a>>,
    /// The directory of the project that shows through.
    lower: Option<RelativePath>,
    /// Beneath a renamed directory the project's entries have new paths, so they are changes too.
    is_moved: bool,
}

impl Lister<'_> {
    pub(super) fn overlay(&mut self, overlay: Overlay) -> Result<()> {
        let layers = Layers { upper: Some(overlay.upper), lower: Some(RelativePath::ROOT), is_moved: false };
        self.layers(overlay, &layers, &RelativePath::ROOT)
    }

    fn layers(&mut self, overlay: Overlay, layers: &Layers, directory: &RelativePath) -> Result<()> {
        let moved = overlay.open_lower(if layers.is_moved { layers.lower.as_ref() } else { None })?;
        let moved = moved.as_ref().map(AsFd::as_fd);
        let mut names = Vec::new();
        for layer in [layers.upper, moved].into_iter().flatten() {
            names.extend(tree::if_present(tree::names(layer, b"")).doing_to("list", directory)?.unwrap_or_default());
        }
        names.sort_unstable();
        names.dedup();
        for name in names {
            let path = directory.join(&name)?;
            let lower = layers.lower.as_ref().and_then(|lower| lower.join(&name).ok());
            let lower = lower.filter(|lower| !self.hidden.covers(lower));
            let find = |layer: Option<_>| match layer {
                Some(layer) => Ok(tree::status(layer, &name).doing_to("inspect", &path)?.map(|status| (layer, status))),
                None => Result::Ok(None),
            };
            let in_upper = find(layers.upper)?;
            let in_moved = if lower.is_some() { find(moved)? } else { None };
            let Some((layer, status)) = in_upper.or(in_moved) else { continue };
            if status.is_whiteout() {
                self.record(&path, Entry::Removed)?;
            } else if let Some(omission) = omission(&path, &status) {
                self.record(&path, Entry::Omitted(omission))?;
            } else if !status.is_directory() {
                let was_copied_up = |file: BorrowedFd| matches!(overlay.mark(file, "origin"), Ok(Some(_)));
                let place = match lower {
                    Some(lower) if in_upper.is_none() => Place::Lower(lower),
                    _ => Place::Upper(self.layer),
                };
                self.leaf((layer, place), &path, &status, |file| !layers.is_moved && was_copied_up(file))?;
            } else if in_upper.is_none() {
                self.record(&path, Entry::Directory { complete: true })?;
                self.layers(overlay, &Layers { upper: None, lower, is_moved: true }, &path)?;
            } else {
                let _access = Access::gain(layer, &name, &status);
                let Some(upper) = tree::if_present(tree::open_directory(layer, &name)).doing_to("open", &path)? else {
                    continue;
                };
                let backing = overlay.backing(upper.as_fd(), layers.lower.as_ref()).doing_to("inspect", &path)?;
                self.record(&path, Entry::Directory { complete: !matches!(backing, Backing::Merged) })?;
                let (lower, is_moved) = match backing {
                    Backing::Merged => (lower, layers.is_moved),
                    Backing::Opaque => (None, false),
                    Backing::Renamed(from) => (from, true),
                };
                self.layers(overlay, &Layers { upper: Some(upper.as_fd()), lower, is_moved }, &path)?;
            }
        }
        Ok(())
    }
}
