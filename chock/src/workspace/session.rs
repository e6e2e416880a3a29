//! The workspace of a sandbox that runs: getting it ready, and putting it away.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use chock_changes::{Guard, Moment, Owner, Project, copy_project, record_copy};
use chock_confine::identity::Identity;

use super::inbox::Inbox;
use super::{Flag, Form, Opened, Record, Setup, hints, in_place, layer};
use crate::error::{Doing, Result};
use crate::files::{remove_tree, usage};
use crate::home::create_private;
use crate::state::Stored;

#[derive(Debug)]
pub struct Session {
    started: Moment,
    pub(super) stored: Stored,
    /// The most that a change set may hold.
    pub(super) max_bytes: u64,
    record: Option<Record>,
    guards: Arc<[Guard]>,
    pub(super) inbox: Inbox,
    /// For the user, before anything runs.
    pub warnings: Vec<String>,
}

impl Session {
    /// Makes what the mounts need. The caller holds the sandbox's lock.
    pub fn begin(setup: &Setup, stored: &Stored, max_bytes: u64) -> Result<Self> {
        let record = match (setup.form, Record::read(stored)?) {
            (None, _) => None,
            (Some(form), None) => Some(create(setup, form, stored)?),
            (Some(form), Some(earlier)) => Some(resume(setup, form, earlier, stored, max_bytes)?),
        };
        if let Some(record) = &record {
            record.write(stored)?;
            if record.form.is_in_guest() {
                Flag::Behind.set(stored, true)?;
            }
        }
        Ok(Self {
            started: setup.started,
            stored: stored.clone(),
            max_bytes,
            record,
            guards: Arc::clone(&setup.guards),
            inbox: Inbox::default(),
            warnings: setup.warnings.clone(),
        })
    }

    /// Returns once any later change to the project can be told from an earlier one. Call it before the first call.
    pub fn settle(&self) {
        if self.record.is_some() {
            self.started.settle();
        }
    }

    /// What was in the sandbox's directory before any call wrote to it.
    pub fn copied_bytes(&self) -> u64 {
        self.record.as_ref().map_or(0, |record| record.copied_bytes)
    }

    /// How many trees the guest has to send.
    pub(super) fn trees_in_guest(&self) -> usize {
        self.record.as_ref().filter(|record| record.form.is_in_guest()).map_or(0, |record| record.trees.len())
    }

    /// A note for the user, if this piece of a call's output complains of a limit of the workspace.
    pub fn hint(&self, output: &[u8]) -> Option<String> {
        hints::for_output(self.record.as_ref().map(|record| record.form), &self.stored.record.project, output)
    }

    /// Notes on what calls have left in a checkout that they work on in place.
    pub fn after_call(&self) -> Vec<String> {
        self.guards.iter().flat_map(in_place::report).collect()
    }

    /// For a sandbox that has stopped: records the base of each change while it is fresh, and says what there is.
    /// `None` means that nothing would be lost with the workspace.
    pub fn end(&self) -> Option<String> {
        let stored = &self.stored;
        self.record.as_ref().filter(|record| !record.is_untouched(stored))?;
        let name = &stored.record.name;
        let summary = match self.inbox.take_failure() {
            Some(failure) if Flag::Behind.is_set(stored) => Err(failure),
            _ => Opened::at_rest(stored, self.max_bytes).and_then(|mut opened| {
                opened.make_independent()?;
                Ok(opened.summary())
            }),
        };
        summary.unwrap_or_else(|error| {
            Some(format!(
                "sandbox {name} keeps its changes, but they were not listed: {error}{}",
                super::why_behind(stored)
            ))
        })
    }
}

fn create(setup: &Setup, form: Form, stored: &Stored) -> Result<Record> {
    let name = |tree: &Project| Project { sandbox: stored.record.name.to_string(), ..tree.clone() };
    let mut record =
        Record { version: super::FORMAT_VERSION, form, trees: setup.trees.iter().map(name).collect(), copied_bytes: 0 };
    // An earlier life may have been cut off while it cleared up.
    for litter in [stored.layer(), stored.disk(), super::changes(stored)] {
        remove_tree(&litter).doing(format_args!("clear {}", litter.display()))?;
    }
    for (number, tree) in record.trees.iter().enumerate().filter(|_| form != Form::Guest) {
        let layer = layer(&stored.layer(), number);
        create_private(&layer)?;
        if form.has_copy() {
            copy(setup, tree, &layer)?;
        }
    }
    if form.has_copy() {
        record.copied_bytes = usage::measure(&stored.layer());
    }
    Ok(record)
}

fn copy(setup: &Setup, tree: &Project, layer: &Path) -> Result<()> {
    let identity = Identity::of_this_process()?;
    let owner = identity.privileged.then_some(Owner { user: identity.outside.uid, group: identity.outside.gid });
    let open = |path: &Path| File::open(path).doing(format_args!("open {}", path.display()));
    let copy = layer.join("copy");
    create_private(&copy)?;
    copy_project(open(&tree.root)?, open(&copy)?, owner, &tree.hidden)?;
    for (path, content) in &setup.indexes {
        let index = path.strip_prefix(&tree.root).map(|path| copy.join(path));
        // The project may have changed since it was read, and a link in the copy would lead out of it.
        if let Some(index) = index.ok().filter(|index| index.canonicalize().is_ok_and(|real| real == *index)) {
            fs::write(&index, content).doing(format_args!("write {}", index.display()))?;
        }
    }
    Ok(record_copy(open(&copy)?, open(layer)?)?)
}

fn resume(setup: &Setup, form: Form, mut record: Record, stored: &Stored, max_bytes: u64) -> Result<Record> {
    let roots = |trees: &[Project]| trees.iter().map(|tree| tree.root.clone()).collect::<Vec<_>>();
    if record.form != form || roots(&record.trees) != roots(&setup.trees) {
        let name = &stored.record.name;
        return Err(crate::Error::state(format_args!(
            "cannot start sandbox {name} again: its changes rest on another git repository, or were made as another user; \
             apply them, then run `chock rm {name}`"
        )));
    }
    // From here an overlay shows the project as it is now, so the project's earlier changes are no conflicts.
    if !form.has_copy() && !Flag::Behind.is_set(stored) {
        // If the changes cannot be listed, the way to mend that is to start the sandbox.
        _ = Opened::at_rest(stored, max_bytes).and_then(|mut opened| opened.mark_restarted(setup.started));
    }
    Flag::Applied.set(stored, false)?;
    for (earlier, now) in record.trees.iter_mut().zip(&setup.trees) {
        // What was hidden once was never seen, so its absence in the sandbox is no deletion.
        earlier.hidden = earlier.hidden.paths().chain(now.hidden.paths()).cloned().collect();
    }
    Ok(record)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use chock_wire::changes::Opening;

    use super::*;

    #[test]
    fn the_user_hears_why_a_guest_did_not_send_its_last_changes() {
        let (state, project) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let record = serde_json::from_str(include_str!("../../tests/fixtures/sandbox-v1/sandbox.json")).unwrap();
        let stored = Stored { path: state.path().into(), record };
        let mut record: Record = serde_json::from_str(include_str!("../../tests/fixtures/workspace-v1.json")).unwrap();
        record.trees.truncate(1);
        (record.form, record.trees[0].root) = (Form::Guest, project.path().into());
        record.write(&stored).unwrap();
        let (started, record, guards, inbox) = (Moment::now(), Some(record), Arc::default(), Inbox::default());
        let session =
            Arc::new(Session { started, stored, max_bytes: 1 << 20, record, guards, inbox, warnings: Vec::new() });
        let send = |opening: Opening, bytes: &[u8]| {
            let mut stream = UnixStream::from(session.accept_stream(drop).unwrap().unwrap());
            stream.write_all(&[&[opening.to_byte()], bytes].concat()).unwrap();
            stream.shutdown(std::net::Shutdown::Write).unwrap();
            _ = stream.read(&mut [0]);
        };
        for breaks_off in [false, true] {
            Flag::Behind.set(&session.stored, true).unwrap();
            if breaks_off {
                send(Opening::Tree { tree: 0, is_last: true, is_unchanged: false, has_renames: false }, b"cut");
            }
            send(Opening::Failed, b"cannot open \x1b");
            let said = session.end().unwrap();
            assert!(said.contains(r"(the guest says: cannot open \x1b)"), "{said}");
        }
    }
}
