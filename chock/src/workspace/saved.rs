//! A native sandbox's changes, copied into a checkpoint and back.

use std::fs::File;
use std::path::{Path, PathBuf};

use chock_changes::{Copies, Replicator, carry_record};
use chock_common::Context as _;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};

use super::{Flag, Form, Record, durable, layer, open_store};
use crate::error::{Error, Result};
use crate::files::remove_tree;
use crate::home::create_private;
use crate::spawner::{Role, errand};
use crate::state::{Stored, kept_in};

fn open(path: &Path) -> Result<File> {
    Ok(File::open(path).doing(format_args!("open {}", path.display()))?)
}

/// Copies changes that have files of a sandbox's other users.
pub const COPIER: Role = Role {
    name: "copier",
    run: |given| {
        errand::serve(given, |(identity, copying): (_, Copying), _| {
            errand::become_all_users(identity)?;
            copying.run()
        });
    },
};

#[derive(Serialize, Deserialize)]
struct Copying {
    from: PathBuf,
    to: PathBuf,
    /// Paths within both.
    parts: Vec<PathBuf>,
    /// The trees that are real copies, and the sandbox's own layer.
    real_copies: (usize, PathBuf),
    earlier: Option<Copies>,
}

impl Copying {
    fn run(self) -> Result<Copies> {
        let Self { from, to, parts, real_copies: (real_copies, live), earlier } = self;
        create_private(&to)?;
        let mut replicator = match earlier {
            // The record of a real copy goes by its files' change times, which a new link would move.
            Some(earlier) if real_copies == 0 => Replicator::new(&to).building_on(earlier),
            _ => Replicator::new(&to),
        };
        for part in parts {
            create_private(&to.join(&part))?;
            replicator.replicate(open(&from.join(&part))?, &part)?;
        }
        for tree in 0..real_copies {
            let (from, to) = (layer(&from, tree), layer(&to, tree));
            let (source, copy) = (open(&from.join("copy"))?, open(&to.join("copy"))?);
            carry_record([&source, &open(&from)?], [&copy, &open(&to)?], &open(&layer(&live, tree))?)?;
        }
        Ok(replicator.finish()?)
    }
}

/// Copies the changes from one directory that is laid out like `layer/` to a new one, and returns once that is on the
/// disk. With `earlier`, for a time when no call runs, it shares the files that have not changed since that copy.
pub fn copy_layers(stored: &Stored, from: &Path, to: &Path, earlier: Option<Copies>) -> Result<Copies> {
    // A sandbox that has changed nothing of its project may still have a home directory.
    let (form, trees) = Record::read(stored)?.map_or((None, 0), |record| (Some(record.form), record.trees.len()));
    if form == Some(Form::InPlace) {
        let name = &stored.record.name;
        return Err(Error::state(format_args!(
            "sandbox {name} works in place, so it has no files of its own to keep; commit with git, or drop `--in-place`"
        )));
    }
    let (name, real_copies) = if form == Some(Form::Copy) { ("copy", trees) } else { ("upper", 0) };
    let parts = (0..trees).map(|tree| layer(Path::new(""), tree).join(name)).filter(|part| from.join(part).exists());
    let parts = parts.chain(kept_parts(from)?).collect();
    let copying =
        Copying { from: from.into(), to: to.into(), parts, real_copies: (real_copies, stored.layer()), earlier };
    match if stored.record.has_all_users { errand::for_all_users()? } else { None } {
        Some(identity) => errand::run(COPIER, &(identity, copying), &[]),
        None => copying.run(),
    }
}

/// The home directory, and the upper layer of each overlay that is kept, as paths within `layer`.
fn kept_parts(layer: &Path) -> Result<Vec<PathBuf>> {
    let mut parts = Vec::new();
    for entry in std::fs::read_dir(kept_in(layer)).into_iter().flatten() {
        let place = kept_in(Path::new("")).join(entry.doing(format_args!("list {}", layer.display()))?.file_name());
        parts.push(if place.ends_with("home") { place } else { place.join("upper") });
    }
    parts.retain(|part| layer.join(part).exists());
    Ok(parts)
}

/// Swaps the changes of a sandbox in which nothing runs for those in `other`, which are on the disk, in one step.
pub fn exchange_layers(stored: &Stored, other: &Path) -> Result<()> {
    let (layer, aside) = (stored.layer(), stored.layer_aside());
    let in_two_steps = || {
        remove_tree(&aside)?;
        std::fs::rename(&layer, &aside)?;
        std::fs::rename(other, &layer)?;
        std::fs::rename(&aside, other)
    };
    match renameat_with(CWD, other, CWD, &layer, RenameFlags::EXCHANGE) {
        // NFS and eCryptfs cannot swap. After a crash between the steps, whoever next locks the sandbox takes the first back.
        Err(rustix::io::Errno::INVAL) => in_two_steps(),
        swapped => swapped.map_err(Into::into),
    }
    .doing(format_args!("replace {}", layer.display()))?;
    durable::flush_records(stored)?;
    durable::mark_flushed(stored)
}

/// For a sandbox that is about to get earlier changes back. Those of an earlier life may rest on files that the project
/// has changed since, and then they are conflicts.
pub fn expect_earlier_changes(stored: &Stored, is_of_this_life: bool) -> Result<()> {
    let Some(Record { form, trees, .. }) = Record::read(stored)? else { return Ok(()) };
    Flag::Settled.set(stored, false)?;
    if form.is_in_guest() {
        Flag::Behind.set(stored, true)?;
    }
    match trees.into_iter().next() {
        Some(project) if !is_of_this_life && !form.has_copy() && form != Form::InPlace => {
            let started = project.started;
            Ok(open_store(stored, 0, &project)?.mark_restarted(started)?)
        }
        _ => Ok(()),
    }
}
