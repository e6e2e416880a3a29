//! The workspace's part in a fork.

use std::fs::File;
use std::path::Path;

use chock_changes::Replicator;
use chock_common::Context as _;

use super::layers::Layers;
use super::{FORMAT_VERSION, Flag, Form, Record, durable, has_unfinished_apply, layer, open_store, store};
use crate::error::{Error, Result};
use crate::home::create_private;
use crate::state::Stored;

/// Refuses a sandbox whose changes are in no state to be copied.
pub fn check(parent: &Stored) -> Result<()> {
    let name = &parent.record.name;
    if has_unfinished_apply(parent) {
        return Err(Error::state(format_args!(
            "sandbox {name} is halfway through an apply; `chock diff {name}` ends that"
        )));
    }
    if Record::read(parent)?.is_some_and(|record| record.has_lost_its_layer(parent)) {
        return Err(Error::state(format_args!(
            "the host went down while sandbox {name} ran; run `chock start {name}` first"
        )));
    }
    Ok(())
}

/// Whether the project is a real copy on the host, which no fork can lie on.
pub fn is_real_copy(parent: &Stored) -> Result<bool> {
    Ok(Record::read(parent)?.is_some_and(|record| record.form == Form::Copy))
}

/// The trees in `top`, which is laid out like the sandbox's layer, that have a renamed directory.
fn with_renames(parent: &Stored, top: &Path) -> Result<Vec<(Layers, chock_changes::Project)>> {
    let Some(record) = Record::read(parent)? else { return Ok(Vec::new()) };
    let mut found = Vec::new();
    for (tree, project) in record.trees.iter().enumerate() {
        if let Some(layers) = Layers::within(top, &record, tree, Vec::new())
            && layers.has_renames()?
        {
            found.push((layers, project.clone()));
        }
    }
    Ok(found)
}

pub fn has_renames(parent: &Stored, top: &Path) -> Result<bool> {
    Ok(!with_renames(parent, top)?.is_empty())
}

/// For a copy of the sandbox's layer that forks are to lie on. To apply one would take a renamed directory from the others.
pub fn detach_renames(parent: &Stored, top: &Path) -> Result<()> {
    for (layers, project) in with_renames(parent, top)? {
        layers.detach_renames(&project.hidden_now()?)?;
        chock_changes::flush_tree(top)?;
    }
    Ok(())
}

/// Gives a new sandbox its parent's record of the project, with git's pinned state. Its changes must be in place.
pub fn inherit(parent: &Stored, fork: &Stored) -> Result<()> {
    let Some(mut record) = Record::read(parent)? else { return Ok(()) };
    for (tree, project) in record.trees.iter_mut().enumerate() {
        open_store(parent, tree, project)?.copy_for_fork(&store(fork, tree))?;
        project.sandbox = fork.record.name.to_string();
        if record.form != Form::Guest {
            create_private(&layer(&fork.layer(), tree))?;
        }
        if record.form == Form::GuestOverCopy {
            let (from, to) = (layer(&parent.layer(), tree).join("copy"), layer(&fork.layer(), tree));
            create_private(&to.join("copy"))?;
            Replicator::new(&to).replicate(File::open(&from).doing_to("open", from.display())?, "copy".as_ref())?;
        }
    }
    if record.form.is_in_guest() {
        Flag::Behind.set(fork, true)?;
    } else {
        durable::mark_flushed(fork)?;
    }
    Flag::Forked.set(fork, true)?;
    Record { version: FORMAT_VERSION, ..record }.write(fork)
}
