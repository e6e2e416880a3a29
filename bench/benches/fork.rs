//! What forks cost, in time, on the disk and in memory.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use chock_bench::{Bench, Comparison, Contestant, Place, Project, Staying, is_trial, run_to_end};

/// Times the making of so many forks, and looks at them before they are removed.
fn with_forks<T>(
    parent: &Staying,
    source: &str,
    count: usize,
    look: impl FnOnce(&[&str]) -> Result<T>,
) -> Result<(Duration, T)> {
    let names: Vec<_> = (0..count).map(|number| format!("fork-{number}")).collect();
    let (names, began): (Vec<_>, _) = (names.iter().map(String::as_str).collect(), Instant::now());
    let made = run_to_end(&mut parent.0.chock(&[&["fork", source], &names[..]].concat()));
    let outcome = made.map(|()| began.elapsed()).and_then(|time| Ok((time, look(&names)?)));
    run_to_end(&mut parent.0.chock(&[&["rm", "--force"], &names[..]].concat())).and(outcome)
}

fn kibibytes_on_disk(parent: &Staying) -> Result<u64> {
    let said = std::process::Command::new("du").arg("-sk").arg(&parent.0.state).output()?.stdout;
    Ok(String::from_utf8(said)?.split('\t').next().context("du said nothing")?.parse()?)
}

fn native() -> Result<Comparison<'static>> {
    let (count, source) = (if is_trial() { 2 } else { 20 }, "bench@ready");
    let [large, small] = [if is_trial() { 2 } else { 1024 }, 1].map(|mebibytes| {
        let parent = Staying::start(Project::of_an_ordinary_user()?, &[])?;
        parent.run(&format!("head -c {mebibytes}M /dev/urandom | split -b 1M -a 3"))?;
        parent.chock("checkpoint", &["ready"])?;
        // At once, since a running sandbox soon stores a copy of its own changes, for after a power cut.
        let before = kibibytes_on_disk(&parent)?;
        let added = with_forks(&parent, source, count, |_| kibibytes_on_disk(&parent))?.1.saturating_sub(before);
        let name = format!("{count} forks of a checkpoint with {mebibytes} MiB");
        anyhow::Ok((Contestant::self_timed(name, move || Ok(with_forks(&parent, source, count, |_| Ok(()))?.0)), added))
    });
    let ((large, added), (small, _)) = (large?, small?);
    Ok(Comparison::new(large)
        .beside(small.target(1.5))
        .counting(move || Ok([("KiB that the forks add to the disk".into(), added)].into())))
}

fn guest() -> Result<Comparison<'static>> {
    let options = ["--driver", "microvm", "--memory", if is_trial() { "384m" } else { "1g" }, "--processes", "shared"];
    let parent = Rc::new(Staying::start(Project::new()?, &options)?);
    // A file would be on the guest's disk, even in /dev/shm. `tail` holds it all in memory while its reader sleeps.
    parent.run(&format!(
        "(head -c {}M /dev/zero | tr '\\0' x | tail -c 1G | (head -c 1 >/tmp/held; sleep 1d)) >/dev/null 2>&1 &
        until test -s /tmp/held; do sleep 1; done",
        if is_trial() { 1 } else { 256 }
    ))?;
    let (same, project) = (Rc::clone(&parent), Project::new()?);
    let fork = Contestant::self_timed("a fork of a running guest", move || {
        Ok(with_forks(&same, Staying::NAME, 1, |_| Ok(()))?.0)
    });
    let start = Contestant::self_timed("chock start, from the snapshot", move || {
        let began = Instant::now();
        let time =
            run_to_end(&mut project.chock(&[&["start", "new"], &options[..]].concat())).map(|()| began.elapsed())?;
        run_to_end(&mut project.chock(&["rm", "--force", "new"])).map(|()| time)
    });
    Ok(Comparison::new(fork).beside(start.target(1.0)).counting(move || {
        let (count, memory) = (if is_trial() { 1 } else { 8 }, |name: &str| parent.0.proportional_memory(name));
        let own = memory(Staying::NAME)?;
        let (_, all) = with_forks(&parent, Staying::NAME, count, |names| names.iter().copied().map(memory).sum())?;
        Ok(BTreeMap::from([
            ("KiB of the parent, by PSS".into(), own),
            (format!("KiB of {count} idle forks, by PSS"), all),
        ]))
    }))
}

fn main() -> Result<()> {
    let mut bench = Bench::from_arguments();
    bench.compare("fork/native", Place::Host, native)?;
    bench.compare("fork/guest", Place::Guest, guest)
}
