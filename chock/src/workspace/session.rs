//! The workspace of a sandbox that runs: getting it ready, and putting it away.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use chock_changes::{Moment, Outcome, has_foreign_clock};

use super::follow::Followed;
use super::hints::Hint;
use super::inbox::Inbox;
use super::live::{Live, RunningCall};
use super::maintenance::{Maintenance, State, Work, Writing};
use super::prepare::{Prepared, prepare};
use super::{Flag, Form, Opened, Record, Setup, changes, flush_at_rest, hints, litter, open_store};
use crate::error::Result;
use crate::state::Stored;

/// How long the start of a sandbox that stays waits for the project to be listed.
const LISTING_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Session {
    started: Moment,
    pub(super) stored: Stored,
    /// The most that a change set may hold.
    pub(super) max_bytes: u64,
    pub(super) record: Record,
    pub live: Live,
    pub(super) inbox: Inbox,
    /// `None` in place.
    pub(super) maintenance: Option<Maintenance>,
    pub(super) followed: Mutex<Vec<Followed>>,
    has_one_call: bool,
    /// Whether it holds nothing of an earlier life.
    pub is_new: bool,
    /// What the user is told before the first call runs.
    pub warnings: Vec<String>,
}

/// Stands for a call that runs. It must be dropped when the call has ended, and before its caller hears of that.
#[derive(Debug)]
pub struct CallInProgress {
    _guarded: RunningCall,
    _writing: Option<Writing>,
}

/// The checkouts beneath an overlay. A real copy does not see the host's later files, so it has nothing to follow.
fn to_follow(setup: &Setup, stored: &Stored, record: &Record) -> Result<Vec<Followed>> {
    let mut followed = Vec::new();
    if record.form.has_copy() || record.form == Form::InPlace {
        return Ok(followed);
    }
    for (tree, repositories) in setup.repositories.iter().enumerate().filter(|(_, it)| !it.is_empty()) {
        let store = open_store(stored, tree, &record.trees[tree])?;
        for checkout in repositories.checkouts() {
            let pinned = store.heads(&checkout.directory).first().cloned().unwrap_or_default();
            followed.push(Followed::new(tree, checkout, pinned));
        }
    }
    Ok(followed)
}

impl Session {
    /// Makes what the mounts need. The caller holds the sandbox's lock.
    pub fn begin(setup: &Setup, stored: &Stored, max_bytes: u64) -> Result<Self> {
        let Prepared { record, since, warnings, is_new } = prepare(setup, stored, max_bytes)?;
        let work = || {
            let (stored, record, repositories) = (stored.clone(), record.clone(), setup.repositories.clone());
            Work { stored, record, repositories, max_bytes, since, state: State::default() }
        };
        Ok(Self {
            started: setup.started,
            stored: stored.clone(),
            max_bytes,
            live: Live::new(&setup.rules),
            inbox: Inbox::default(),
            maintenance: (record.form != Form::InPlace).then(work).map(Maintenance::new),
            followed: Mutex::new(to_follow(setup, stored, &record)?),
            has_one_call: setup.has_one_call,
            is_new,
            warnings: setup.warnings.iter().cloned().chain(warnings).collect(),
            record,
        })
    }

    /// Begins the work in the background, unless it has begun. On native it comes after the plan is sent, so that the
    /// listing does not delay that.
    pub fn start_maintenance(&self) -> Result<()> {
        self.maintenance.as_ref().map_or(Ok(()), Maintenance::start)
    }

    /// Returns once any later change to the project can be told from an earlier one. Call it before the first call.
    pub fn settle(&self) -> Result<()> {
        let Some(maintenance) = &self.maintenance else { return Ok(()) };
        // Another machine's clock proves nothing, so there the whole project is listed before anything reads it.
        if File::open(&self.stored.record.project).is_ok_and(has_foreign_clock) {
            maintenance.before_first_call(Duration::MAX);
        } else {
            maintenance.before_first_call(if self.stored.record.persistent {
                LISTING_PATIENCE
            } else {
                Duration::ZERO
            });
        }
        if self.stored.record.persistent {
            // The user goes on at once, perhaps with a `git gc`.
            maintenance.keep_objects()?;
        }
        self.started.settle();
        Ok(())
    }

    /// Stores the listing of the project now, if it is ready, for a review that is about to be made.
    pub fn save_listing(&self) -> Result<()> {
        self.maintenance.as_ref().map_or(Ok(()), Maintenance::save_listing)
    }

    /// Ends the work in the background, before the workspace is replaced or put away.
    pub fn stop_maintenance(&self) {
        self.live.stop();
        if let Some(maintenance) = &self.maintenance {
            maintenance.stop();
        }
    }

    /// What was in the sandbox's directory before any call wrote to it.
    pub fn copied_bytes(&self) -> u64 {
        self.record.copied_bytes
    }

    /// The project, if calls see the host's edits to it and get no event of them.
    pub fn project_without_events(&self) -> Option<&Path> {
        let is_silent = match self.record.form {
            Form::UserOverlay | Form::RootOverlay | Form::Guest => true,
            Form::InPlace => self.stored.record.driver.has_guest(),
            Form::Copy | Form::GuestOverCopy => false,
        };
        is_silent.then_some(&self.stored.record.project)
    }

    /// How many trees the guest has to send.
    pub(super) fn trees_in_guest(&self) -> usize {
        if self.record.form.is_in_guest() { self.record.trees.len() } else { 0 }
    }

    /// A note for the user, if this piece of a call's output complains of a limit of the workspace.
    pub fn hint(&self, output: &[u8]) -> Option<Hint> {
        hints::for_output(
            Some(self.record.form).filter(|form| *form != Form::InPlace),
            &self.stored.record.project,
            output,
        )
    }

    /// Guards later grants, at `targets`, as `extended` would from a start.
    pub fn take_grants(&self, extended: &Setup, targets: &[PathBuf]) {
        self.live.take_grants(&extended.rules, targets);
    }

    /// Hides and guards what the host has made since the last call. After an error the call must not start.
    pub fn before_call(&self) -> Result<CallInProgress> {
        Ok(CallInProgress {
            _guarded: self.live.before_call()?,
            _writing: self.maintenance.as_ref().map(Maintenance::begin_call),
        })
    }

    /// Notes on what calls have left in a checkout that they work on in place, and on what the host did meanwhile.
    pub fn after_call(&self) -> Vec<String> {
        let mut notes = self.live.take_notes();
        if self.has_one_call {
            notes.extend(self.notes_on_moved_branches());
        }
        notes
    }

    /// For a sandbox that has stopped: records the base of each change while it is fresh, gets the changes onto the
    /// disk, and says what there is. `None` means that nothing would be lost with the workspace, which is then flushed
    /// only if it `stays` all the same. `await_unmount` is called before any changes are read.
    pub fn end(&self, stays: bool, await_unmount: impl FnOnce()) -> Option<String> {
        self.stop_maintenance();
        let (stored, name) = (&self.stored, &self.stored.record.name);
        if !stays && self.record.is_untouched(stored) {
            if !stored.record.persistent && self.record.form.mounter().is_some() {
                litter::take(stored, &stored.layer());
                // After a longer run it has links to git's objects, which would keep those from ever being freed.
                if self.maintenance.as_ref().is_some_and(|maintenance| !maintenance.has_kept_objects()) {
                    litter::take(stored, &changes(stored));
                }
            }
            return None;
        }
        await_unmount();
        let error = match self.put_away(stays) {
            Ok(summary) => return summary,
            Err(error) => error,
        };
        Some(match flush_at_rest(stored, &self.record) {
            Ok(()) => format!(
                "sandbox {name} keeps its changes, but they were not listed: {error}{}",
                super::why_behind(stored)
            ),
            Err(flushing) => format!("sandbox {name} has changes that are not safely on the disk: {flushing}"),
        })
    }

    fn put_away(&self, stays: bool) -> Result<Option<String>> {
        if let Some(failure) = self.inbox.take_failure()
            && Flag::Behind.is_set(&self.stored)
        {
            return Err(failure);
        }
        super::durable::use_reserve(&self.stored);
        self.save_listing()?;
        let mut opened = Opened::at_rest(&self.stored, self.max_bytes)?;
        let summary = opened.summary();
        if summary.is_none() && !stays {
            return Ok(None);
        }
        opened.make_independent()?;
        self.maintenance.as_ref().map_or(Ok(()), Maintenance::keep_objects)?;
        opened.flush()?;
        opened.settle(&Outcome::default())?;
        Ok(summary)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;
    use std::sync::Arc;

    use chock_wire::changes::Opening;

    use super::*;
    use crate::home::Home;
    use crate::workspace::live::Rules;

    #[test]
    fn the_user_hears_why_a_guest_did_not_send_its_last_changes() {
        let (state, project) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let record = serde_json::from_str(include_str!("../../tests/fixtures/sandbox-v1/sandbox.json")).unwrap();
        let stored = Stored { path: state.path().into(), record };
        let mut record: Record = serde_json::from_str(include_str!("../../tests/fixtures/workspace-v1.json")).unwrap();
        record.trees.truncate(1);
        (record.form, record.trees[0].root) = (Form::Guest, project.path().into());
        record.write(&stored).unwrap();
        let home = Home { user: None, state: state.path().into(), config: state.path().into() };
        let policy = crate::Policy::of_project(Default::default(), home, project.path().into());
        let hider = chock_changes::Hider::new(project.path(), &Default::default()).unwrap();
        let (rules, _) = Rules::new(&mut Default::default(), &policy, hider, Duration::ZERO).unwrap();
        let session = Arc::new(Session {
            started: Moment::now(),
            stored,
            max_bytes: 1 << 20,
            record,
            live: Live::new(&Arc::new(Mutex::new(rules))),
            inbox: Inbox::default(),
            maintenance: None,
            followed: Mutex::default(),
            has_one_call: true,
            is_new: true,
            warnings: Vec::new(),
        });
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
            let said = session.end(false, || ()).unwrap();
            assert!(said.contains(r"(the guest says: cannot open \x1b)"), "{said}");
        }
    }
}
