//! A native sandbox's changes, copied into a checkpoint and back.

use std::fs::File;
use std::path::{Path, PathBuf};

use chock_changes::{Copies, Replicator, carry_record};
use chock_common::Context as _;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{Flag, Form, Record, durable, layer, open_store};
use crate::error::{Error, Result};
use crate::home::create_private;
use crate::state::{Stored, kept_in};

fn open(path: &Path) -> Result<File> {
    Ok(File::open(path).doing(format_args!("open {}", path.display()))?)
}

fn record(stored: &Stored) -> Result<Record> {
    Record::read(stored)?.filter(|record| record.form != Form::InPlace).ok_or_else(|| {
        let name = &stored.record.name;
        Error::state(format_args!(
            "sandbox {name} works in place, so it has no files of its own to keep; commit with git, or drop `--in-place`"
        ))
    })
}

/// Copies the changes from one directory that is laid out like `layer/` to a new one, and returns once that is on the
/// disk. With `earlier`, for a time when no call runs, it shares the files that have not changed since that copy.
pub fn copy_layers(stored: &Stored, from: &Path, to: &Path, earlier: Option<Copies>) -> Result<Copies> {
    let record = record(stored)?;
    create_private(to)?;
    let mut replicator = match earlier {
        // The record of a real copy goes by its files' change times, which a new link would move.
        Some(earlier) if record.form != Form::Copy => Replicator::new(to).building_on(earlier),
        _ => Replicator::new(to),
    };
    let name = if record.form == Form::Copy { "copy" } else { "upper" };
    let trees = (0..record.trees.len()).map(|tree| layer(Path::new(""), tree).join(name));
    for part in trees.chain(kept_parts(from)?) {
        create_private(&to.join(&part))?;
        replicator.replicate(open(&from.join(&part))?, &part)?;
    }
    let real_copies = if record.form == Form::Copy { record.trees.len() } else { 0 };
    for tree in 0..real_copies {
        let (from, to) = (layer(from, tree), layer(to, tree));
        let (source, copy) = (open(&from.join(name))?, open(&to.join(name))?);
        carry_record([&source, &open(&from)?], [&copy, &open(&to)?], &open(&layer(&stored.layer(), tree))?)?;
    }
    Ok(replicator.finish()?)
}

/// The home directory, and the upper layer of each cache, as paths within `layer`.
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
    renameat_with(CWD, other, CWD, stored.layer(), RenameFlags::EXCHANGE)
        .doing(format_args!("replace {}", stored.layer().display()))?;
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
