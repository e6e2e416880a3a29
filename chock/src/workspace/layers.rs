//! Where one tree's changes are on the host.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use chock_changes::{Hidden, Mounter, Overlay, Store, Workspace};
use chock_common::Context as _;
use serde::{Deserialize, Serialize};

use super::{Form, Record, layer};
use crate::error::Result;
use crate::files::unnamed_file;
use crate::spawner::{Role, errand};
use crate::state::{Stored, frozen};

/// Writes changes that have files of a sandbox's other users to the file that it is given.
pub const EXPORTER: Role = Role {
    name: "exporter",
    run: |given| {
        errand::serve(given, |(identity, layers, hidden, max_bytes): (_, Layers, Hidden, u64), mut files| {
            errand::become_all_users(identity)?;
            files.pop().map_or(Ok(()), |file| {
                layers.open(|it| chock_changes::export(it, &hidden, max_bytes, File::from(file)))
            })
        });
    },
};

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Layers {
    Copy { layer: PathBuf },
    Overlay { upper: PathBuf, inherited: Vec<PathBuf>, lower: PathBuf, mounter: Mounter },
}

/// The upper directories that a fork has inherited for one tree, the latest first.
pub(super) fn inherited(stored: &Stored, tree: usize) -> Vec<PathBuf> {
    let ids = stored.record.lineage.iter().flat_map(|lineage| &lineage.layers);
    let uppers = ids.map(|id| layer(&frozen::layer(&stored.state_directory(), id), tree).join("upper"));
    uppers.filter(|upper| upper.exists()).collect()
}

impl Layers {
    /// `top` is laid out like the sandbox's `layer/`. `None` if the host has no changes of that tree.
    pub fn within(top: &Path, record: &Record, tree: usize, inherited: Vec<PathBuf>) -> Option<Self> {
        let layer = layer(top, tree);
        if record.form == Form::Copy {
            return Some(Self::Copy { layer });
        }
        let mut uppers = Some(layer.join("upper")).filter(|upper| upper.exists()).into_iter().chain(inherited);
        let (upper, mounter, lower) = (uppers.next()?, record.form.mounter()?, record.trees.get(tree)?.root.clone());
        Some(Self::Overlay { upper, inherited: uppers.collect(), lower, mounter })
    }

    pub fn open<T>(&self, act: impl FnOnce(Workspace) -> chock_changes::Result<T>) -> Result<T> {
        let open = |path: &PathBuf| File::open(path).map(OwnedFd::from).doing_to("open", path.display());
        Ok(match self {
            Self::Copy { layer } => {
                act(Workspace::Copy { root: open(&layer.join("copy"))?.as_fd(), records: open(layer)?.as_fd() })?
            }
            Self::Overlay { upper, inherited, lower, mounter } => {
                let (upper, lower) = (open(upper)?, open(lower)?);
                let inherited = &inherited.iter().map(open).collect::<std::result::Result<Vec<_>, _>>()?;
                act(Workspace::Overlay(Overlay {
                    upper: upper.as_fd(),
                    lower: lower.as_fd(),
                    inherited,
                    mounter: *mounter,
                }))?
            }
        })
    }

    /// Has `store` take these changes in place of its stored set.
    pub fn capture(&self, store: &mut Store, stored: &Stored, max_bytes: u64) -> Result<()> {
        let Err(error) = self.open(|workspace| store.capture(workspace, max_bytes)) else { return Ok(()) };
        // Another user of the sandbox may have made files that only it can read.
        let Some(identity) = (if stored.record.has_all_users { errand::for_all_users()? } else { None }) else {
            return Err(error);
        };
        let stream = unnamed_file(&stored.path).doing("make room for the changes")?;
        errand::run::<()>(EXPORTER, &(identity, self, &store.project().hidden, max_bytes), &[stream.as_fd()])?;
        Ok(store.capture_exported(stream)?)
    }

    /// Whether a renamed directory still rests on the project's files.
    pub fn has_renames(&self) -> Result<bool> {
        self.open(|workspace| match workspace {
            Workspace::Overlay(overlay) => overlay.has_renames(),
            Workspace::Copy { .. } => Ok(false),
        })
    }

    pub fn detach_renames(&self, hidden: &Hidden) -> Result<()> {
        self.open(|workspace| match workspace {
            Workspace::Overlay(overlay) => overlay.detach_renames(hidden),
            Workspace::Copy { .. } => Ok(()),
        })
    }
}
