//! Keeps the state directory bounded. Only finished runs that hold no work are ever removed unasked.

use std::fs;
use std::path::Path;

use crate::checkpoint::Shelf;
use crate::error::Result;
use crate::files::write_atomically;
use crate::state::{Lock, Stored, clear_doomed};
use crate::workspace;

/// How many logs of runs that changed nothing are kept.
pub const KEPT_RUNS: usize = 200;
/// How many sandboxes may be added before the next look, so that one look serves many runs.
const SLACK: usize = 50;
const NEXT_LOOK: &str = ".next-pruning";

/// Whether removing the sandbox would lose changes that were not applied, or checkpoints. In doubt, it would.
pub fn holds_work(stored: &Stored) -> bool {
    workspace::has_changes(stored) || !Shelf::of(stored).is_empty()
}

/// Removes the sandbox with all that it holds, and its log unless that is kept elsewhere. An interrupted apply is put
/// right first, and `say` hears of that.
pub fn remove(stored: &Stored, stopped: Lock, say: impl Fn(String)) -> Result<()> {
    workspace::recover(stored)?.into_iter().for_each(say);
    stored.remove(stopped)
}

/// Run when `ended` has stopped. Whatever fails here is tried again by a later run.
pub fn apply(ended: &Stored) {
    let Some(sandboxes) = ended.path.parent() else { return };
    let count = || fs::read_dir(sandboxes).map_or(0, Iterator::count);
    let next_look = fs::read_to_string(sandboxes.join(NEXT_LOOK)).ok().and_then(|text| text.parse().ok());
    if count() < next_look.unwrap_or(KEPT_RUNS + SLACK) {
        return;
    }
    clear_doomed(sandboxes);
    let all = Stored::all_in(sandboxes).unwrap_or_default();
    // Nobody would hear how an interrupted apply was put right.
    let may_go =
        |stored: &Stored| !stored.record.lasting && !holds_work(stored) && !workspace::has_unfinished_apply(stored);
    for stored in all.iter().rev().filter(|stored| may_go(stored)).skip(KEPT_RUNS) {
        if let Ok(Some(lock)) = stored.try_lock()
            && may_go(stored)
        {
            _ = stored.remove(lock);
        }
    }
    _ = write_atomically(&sandboxes.join(NEXT_LOOK), (count().max(KEPT_RUNS) + SLACK).to_string().as_bytes());
}

/// After sandboxes were removed by hand, the count at which to look again is too high.
pub fn reset(sandboxes: &Path) {
    _ = fs::remove_file(sandboxes.join(NEXT_LOOK));
}
