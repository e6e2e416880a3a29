//! Making a workspace for a sandbox that starts: a new one, or the one that it had.

use std::fs::{self, File};
use std::path::Path;

use chock_changes::{
    BaseListing, Destination, Hidden, Moment, Owner, PINNED, Progress, Project, copy_project, record_copy,
};
use chock_common::Context as _;
use chock_confine::identity::Identity;

use super::{
    FORMAT_VERSION, Flag, Form, Opened, Record, Setup, clear_litter, durable, git, layer, open_store, store, unflushed,
};
use crate::error::{Error, Result};
use crate::home::create_private;
use crate::state::Stored;
use crate::text::sample;

pub struct Prepared {
    pub record: Record,
    /// Set if the project has yet to be listed, as of this moment.
    pub since: Option<Moment>,
    pub warnings: Vec<String>,
    pub is_new: bool,
}

/// The caller holds the sandbox's lock.
pub fn prepare(setup: &Setup, stored: &Stored, max_bytes: u64) -> Result<Prepared> {
    let form = setup.form.unwrap_or(Form::InPlace);
    let prepared = match Record::read(stored)? {
        None => create(setup, form, stored)?,
        Some(earlier) => resume(setup, form, earlier, stored, max_bytes)?,
    };
    if form.has_layer() {
        durable::mark_in_use(stored)?;
    }
    if prepared.is_new {
        prepared.record.write_unflushed(stored)?
    } else {
        prepared.record.write(stored)?
    }
    if form.is_in_guest() {
        Flag::Behind.set(stored, true)?;
        // A guest's `fsync` reaches the disk, which is of no use unless what it rests on is there too.
        durable::flush_layer(stored)?;
    } else if stored.record.persistent {
        durable::flush_records(stored)?;
    }
    Ok(prepared)
}

fn create(setup: &Setup, form: Form, stored: &Stored) -> Result<Prepared> {
    let name = |tree: &Project| Project { sandbox: stored.record.name.to_string(), ..tree.clone() };
    let mut record =
        Record { version: FORMAT_VERSION, form, trees: setup.trees.iter().map(name).collect(), copied_bytes: 0 };
    // An earlier life may have been cut off while it cleared up.
    clear_litter(stored)?;
    if form == Form::InPlace {
        // The sandbox's own work keeps changing the project, so no file that is set aside can have an earlier base than
        // the project as it is at the review.
        record.trees.truncate(1);
        record.trees[0].started = setup.started.in_a_century();
        return Ok(Prepared { record, since: None, warnings: Vec::new(), is_new: true });
    }
    durable::keep_reserve(stored);
    pin(setup, stored)?;
    make_layers(setup, &mut record, stored)?;
    Ok(Prepared { since: (!form.has_copy()).then_some(setup.started), record, warnings: Vec::new(), is_new: true })
}

fn pin(setup: &Setup, stored: &Stored) -> Result<()> {
    for (tree, repositories) in setup.repositories.iter().enumerate() {
        let store = store(stored, tree);
        create_private(&store)?;
        if !repositories.is_empty() {
            repositories.pin(&store, &git::objects_inside(tree), &setup.programs)?;
            repositories.skip_hidden(&store, &setup.trees[0])?;
        }
    }
    Ok(())
}

fn make_layers(setup: &Setup, record: &mut Record, stored: &Stored) -> Result<()> {
    if record.form.has_copy() {
        // Before the copy, so that whatever changes in between is a conflict.
        BaseListing::take(&stored.record.project, setup.started, &Progress::default()).save(&store(stored, 0))?;
    }
    // A guest's layers are on its own disk.
    let layers_on_host = if record.form == Form::Guest { 0 } else { record.trees.len() };
    for tree in 0..layers_on_host {
        let layer = layer(&stored.layer(), tree);
        create_private(&layer)?;
        if record.form.has_copy() {
            copy(setup, tree, stored, &layer)?;
        }
    }
    if record.form.has_copy() {
        record.copied_bytes = chock_keeper::watch::usage::measure(&stored.layer());
    }
    Ok(())
}

/// Under root, the id that calls run as, which must own what they are to change.
fn owner() -> Result<Option<Owner>> {
    let identity = Identity::of_this_process()?;
    Ok(identity.privileged.then_some(Owner { user: identity.outside.uid, group: identity.outside.gid }))
}

fn open(path: &Path) -> Result<File> {
    Ok(File::open(path).doing(format_args!("open {}", path.display()))?)
}

fn copy(setup: &Setup, tree: usize, stored: &Stored, layer: &Path) -> Result<()> {
    let (project, repositories, copy) = (&setup.trees[tree], &setup.repositories[tree], layer.join("copy"));
    create_private(&copy)?;
    let left_out = project.hidden.paths().cloned().chain(repositories.covered()).collect();
    copy_project(open(&project.root)?, open(&copy)?, owner()?, &left_out)?;
    if !repositories.is_empty() {
        copy_project(open(&store(stored, tree).join(PINNED))?, open(&copy)?, owner()?, &Hidden::default())?;
    }
    Ok(record_copy(open(&copy)?, open(layer)?)?)
}

fn resume(setup: &Setup, form: Form, mut record: Record, stored: &Stored, max_bytes: u64) -> Result<Prepared> {
    let (mut since, mut warnings) = (None, Vec::new());
    Flag::Settled.set(stored, false)?;
    if form == Form::InPlace {
        return Ok(Prepared { record, since, warnings, is_new: false });
    }
    let roots = |trees: &[Project]| trees.iter().map(|tree| tree.root.clone()).collect::<Vec<_>>();
    if record.form != form || roots(&record.trees) != roots(&setup.trees) {
        let name = &stored.record.name;
        return Err(Error::state(format_args!(
            "cannot start sandbox {name} again: its changes rest on another git repository, or were made as another user; \
             apply them, then run `chock rm {name}`"
        )));
    }
    let is_lost = record.has_lost_its_layer(stored);
    // From here the sandbox sees the project as it is now, so the project's earlier changes are no conflicts. If the
    // changes cannot be listed, the way to mend that is to start the sandbox.
    let is_new_fork = Flag::Forked.is_set(stored);
    Flag::Forked.set(stored, false)?;
    if (is_lost || !form.has_copy())
        && !is_new_fork
        && !Flag::Behind.is_set(stored)
        && Opened::mark_restarted(stored, &record, max_bytes, setup.started).is_ok()
    {
        since = (!form.has_copy()).then_some(setup.started);
    }
    if !form.has_copy() || record.version < FORMAT_VERSION {
        pin(setup, stored)?;
    }
    if is_lost {
        rebuild(setup, &mut record, stored)?;
        warnings.push(format!(
            "the host went down while this sandbox ran, so it goes on from the last changes that reached the disk; \
             what is left of the later ones, which may be damaged, is in {}",
            unflushed(stored).display()
        ));
    } else if form.has_layer() && !Opened::save_copy(stored, &record, max_bytes).unwrap_or(false) {
        warnings.push(
            "the changes could not be copied to a safe place, so a power cut while it runs would lose them".into(),
        );
    }
    record.version = FORMAT_VERSION;
    for (earlier, now) in record.trees.iter_mut().zip(&setup.trees) {
        let shown: Vec<_> = earlier.hidden.paths().filter(|path| !now.hidden.covers(path)).cloned().collect();
        if form.has_copy() && !shown.is_empty() {
            let paths = sample(shown.iter());
            warnings.push(format!("this sandbox's copy was made without {paths}; `--read PATH` lets such a file in"));
        }
        earlier.hidden_earlier = earlier.hidden_earlier.paths().cloned().chain(shown).collect();
        (earlier.hidden, earlier.rules) = (now.hidden.clone(), now.rules.clone());
    }
    Ok(Prepared { record, since, warnings, is_new: false })
}

/// Puts a layer that cannot be trusted aside, and makes a new one from the stored copy of the changes.
fn rebuild(setup: &Setup, record: &mut Record, stored: &Stored) -> Result<()> {
    create_private(&unflushed(stored))?;
    let aside = (1..).map(|number: u32| unflushed(stored).join(number.to_string())).find(|path| !path.exists());
    aside.iter().try_for_each(|aside| durable::put_aside(stored, aside))?;
    make_layers(setup, record, stored)?;
    for (tree, project) in record.trees.iter().enumerate() {
        let root = layer(&stored.layer(), tree).join(if record.form.has_copy() { "copy" } else { "upper" });
        if !record.form.has_copy() {
            let make = || {
                fs::create_dir(&root)?;
                fs::set_permissions(&root, project.root.metadata()?.permissions())
            };
            make().doing(format_args!("create {}", root.display()))?;
            if let Some(owner) = owner()? {
                std::os::unix::fs::chown(&root, Some(owner.user), Some(owner.group))
                    .doing("hand over the new layer")?;
            }
        }
        let destination = Destination { root: &root, mounter: record.form.mounter(), owner: owner()? };
        open_store(stored, tree, project)?.unpack(destination)?;
    }
    Ok(())
}
