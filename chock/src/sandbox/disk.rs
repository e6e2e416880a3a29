//! The native driver's cap on the changes to the project. They are a plain directory, so the cap is watched, and a fast
//! writer can pass it by what it writes between two looks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::call::Cause;
use super::shared::{Shared, lock};
use crate::error::{Doing, Result};
use crate::files::usage::{estimate, free_bytes};

pub const INTERVAL: Duration = Duration::from_millis(100);
/// Looking takes at most one part in this many of a processor.
const REST_PER_LOOK: u32 = 20;

/// Starts a thread that watches until the sandbox has ended.
pub fn watch(shared: &Arc<Shared>) -> Result<()> {
    let cap = shared.settings.disk().value.bytes().saturating_add(shared.workspace.copied_bytes());
    let (layer, shared) = (shared.stored.layer(), Arc::downgrade(shared));
    let watch = move || {
        let (mut before, mut last_seen, free_before) = (0, None, free_bytes(&layer));
        while let Some(shared) = shared.upgrade().filter(|shared| lock(&shared.calls).closed.is_none()) {
            let started = Instant::now();
            let calls = lock(&shared.calls);
            // Nothing changes while no call runs.
            let seen = calls.active.is_empty().then_some(calls.last_id);
            drop(calls);
            if seen.is_none() || std::mem::replace(&mut last_seen, seen) != seen {
                let now = estimate(&layer, free_before);
                // A sandbox that is over its cap may still run a call that deletes.
                if now > cap && now > before {
                    shared.end_calls(Cause::Disk, |_, _| true);
                }
                before = now;
            }
            drop(shared);
            std::thread::sleep(INTERVAL.max(started.elapsed() * REST_PER_LOOK));
        }
    };
    std::thread::Builder::new().name("chock-disk".into()).spawn(watch).map(drop).doing("start a thread")
}
