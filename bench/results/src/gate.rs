//! Whether a run is worse than its baseline. Only ratios and counts are judged, since times follow the machine.

use anyhow::Result;

use crate::{Figures, Results, Summary, three_digits};

/// On a quiet machine a peer's p99 is within this many of its medians.
const QUIET_SPREAD: f64 = 2.0;
/// Chance passes and a regression stays, so a comparison fails only if it is worse in this many quiet runs.
const QUIET_RUNS: usize = 3;
/// After this many runs the machine is not expected to become quiet.
const MOST_RUNS: usize = 6;

/// How far a figure may rise above the baseline's, as a part of it.
#[derive(Clone, Copy, Debug)]
pub struct Margins {
    pub ratio: f64,
    pub count: f64,
    /// Whether the ratio of the best times may stand in for that of the medians.
    best_times: bool,
}

impl Margins {
    /// Under the slowdown of 30% that it has to catch, and above what repeated runs differ by.
    pub const FULL: Self = Self { ratio: 0.15, count: 0.10, best_times: false };
    /// For short runs on a shared machine.
    pub const QUICK: Self = Self { ratio: 0.60, count: 0.15, best_times: false };

    /// Ratios and counts carry over to another processor, kernel or user only roughly.
    #[must_use]
    pub fn for_another_machine(self) -> Self {
        Self { ratio: self.ratio + 0.60, count: self.count + 0.35, ..self }
    }

    /// Noise costs the contestant with more processes more, so it moves a ratio too. It moves no count.
    fn for_a_noisy_machine(self) -> Self {
        Self { ratio: self.ratio + 0.60, best_times: true, ..self }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Regression {
    pub comparison: String,
    pub what: String,
}

impl std::fmt::Display for Regression {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}: {}", self.comparison, self.what)
    }
}

/// The ratio of the best times.
fn best_ratio(summary: &Summary, peer: &Figures) -> Option<f64> {
    Some(summary.contestants.first()?.min_ms / peer.min_ms)
}

fn worse(before: &Summary, now: &Summary, margins: Margins) -> Vec<String> {
    let ratios = before.contestants.iter().filter_map(|peer| {
        let was = peer.ratio?;
        let again = now.contestants.iter().find(|other| other.name == peer.name);
        let holds = |(was, is): (f64, f64)| is <= was * (1.0 + margins.ratio);
        let best = best_ratio(before, peer).zip(again.and_then(|again| best_ratio(now, again)));
        match again.and_then(|again| again.ratio) {
            Some(is) if holds((was, is)) || (margins.best_times && best.is_some_and(holds)) => None,
            Some(is) => {
                Some(format!("the ratio to {} rose from {} to {}", peer.name, three_digits(was), three_digits(is)))
            }
            None => Some(format!("{} did not take part", peer.name)),
        }
    });
    let counts = before.counts.iter().filter_map(|(what, was)| {
        let float = |count: u64| f64::from(u32::try_from(count).unwrap_or(u32::MAX));
        match now.counts.get(what) {
            Some(is) if float(*is) <= float(*was) * (1.0 + margins.count) => None,
            Some(is) => Some(format!("{what} rose from {was} to {is}")),
            None => Some(format!("{what} were not counted")),
        }
    });
    ratios.chain(counts).collect()
}

/// What `run` has lost of `baseline`. A figure that has vanished is lost too.
fn regressions(baseline: &[Summary], run: &Results, margins: Margins) -> Vec<Regression> {
    let judge = |before: &Summary| {
        let now = run.comparisons.iter().find(|now| now.name == before.name);
        let faults = now.map_or_else(|| vec!["it did not run".into()], |now| worse(before, now, margins));
        faults.into_iter().map(|what| Regression { comparison: before.name.clone(), what }).collect::<Vec<_>>()
    };
    baseline.iter().flat_map(judge).collect()
}

/// Judged by the peers alone, so that a change to chock cannot pass for noise. One outlier is not noise.
fn is_noisy(run: &Results) -> bool {
    let peers = || run.comparisons.iter().flat_map(|comparison| comparison.contestants.iter().skip(1));
    let scattered = peers().filter(|peer| peer.p99_ms > peer.median_ms * QUIET_SPREAD).count();
    scattered > 0 && 2 * scattered >= peers().count()
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Passes,
    /// Too few runs were quiet to tell, and these are within the margins for a noisy machine.
    PassesRoughly(Vec<Regression>),
    Fails(Vec<Regression>),
}

/// Takes runs from `measure` until it can tell. A comparison that is within its margins in one run has passed.
pub fn judge(baseline: &[Summary], margins: Margins, mut measure: impl FnMut() -> Result<Results>) -> Result<Verdict> {
    let keep_worse = |comparisons: &mut Vec<Summary>, run: &Results, margins: Margins| {
        let found = regressions(comparisons, run, margins);
        comparisons.retain(|comparison| found.iter().any(|regression| regression.comparison == comparison.name));
        found
    };
    let (mut in_doubt, mut far_off) = (baseline.to_vec(), baseline.to_vec());
    let (mut runs, mut quiet_runs) = (0, 0);
    loop {
        let run = measure()?;
        runs += 1;
        quiet_runs += usize::from(!is_noisy(&run));
        let found = keep_worse(&mut in_doubt, &run, margins);
        let gross = keep_worse(&mut far_off, &run, margins.for_a_noisy_machine());
        if found.is_empty() {
            return Ok(Verdict::Passes);
        } else if quiet_runs == QUIET_RUNS {
            return Ok(Verdict::Fails(found));
        } else if runs == MOST_RUNS {
            return Ok(if gross.is_empty() { Verdict::PassesRoughly(found) } else { Verdict::Fails(gross) });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const QUIET: f64 = 1.3;
    const NOISY: f64 = 5.0;

    /// The committed baseline is also this format's fixture.
    fn baseline() -> Results {
        Results::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../baseline.json")).unwrap()
    }

    /// The baseline with one comparison changed, and with every peer's p99 at `spread` medians.
    fn run(spread: f64, change: impl Fn(&mut Summary)) -> Results {
        let mut run = baseline();
        let peers = run.comparisons.iter_mut().flat_map(|one| &mut one.contestants[1..]);
        peers.for_each(|peer| peer.p99_ms = peer.median_ms * spread);
        run.comparisons.iter_mut().filter(|one| one.name == "call/run").for_each(change);
        run
    }

    /// With the number of runs that it took. The last of `runs` repeats.
    fn verdict(runs: &[Results]) -> (Verdict, usize) {
        let mut taken = 0;
        let verdict = judge(&baseline().comparisons, Margins::FULL, || {
            taken += 1;
            Ok(runs[taken.min(runs.len()) - 1].clone())
        });
        (verdict.unwrap(), taken)
    }

    fn after(change: impl Fn(&mut Summary)) -> Vec<String> {
        match verdict(&[run(QUIET, change)]) {
            (Verdict::Passes, 1) => Vec::new(),
            (Verdict::Fails(found), QUIET_RUNS) => found.into_iter().map(|found| found.what).collect(),
            other => panic!("{other:?}"),
        }
    }

    fn slowed(by: f64) -> impl Fn(&mut Summary) {
        move |summary| summary.contestants[1].ratio = summary.contestants[1].ratio.map(|ratio| ratio * by)
    }

    #[test]
    fn a_slower_machine_and_small_changes_pass() {
        assert!(after(|summary| summary.contestants.iter_mut().for_each(|one| one.median_ms *= 3.0)).is_empty());
        assert!(after(slowed(1.1)).is_empty() && after(slowed(0.2)).is_empty());
    }

    #[test]
    fn a_higher_ratio_or_count_fails() {
        assert!(after(slowed(1.3))[0].contains("the ratio to bubblewrap rose"));
        assert!(after(|summary| summary.counts.values_mut().for_each(|count| *count *= 2))[0].contains("rose from"));
    }

    #[test]
    fn a_noisy_run_does_not_count_against_a_comparison() {
        let (noisy, slow) = (run(NOISY, slowed(1.3)), run(QUIET, slowed(1.3)));
        let then = |last: Results| verdict(&[noisy.clone(), noisy.clone(), noisy.clone(), last]);
        assert_eq!(then(run(QUIET, slowed(1.0))), (Verdict::Passes, 4));
        assert!(matches!(then(slow), (Verdict::Fails(_), 6)));
    }

    #[test]
    fn a_machine_that_stays_noisy_fails_only_on_counts_and_gross_slowdowns() {
        let noisy = |median: f64, best: f64| {
            let change = |summary: &mut Summary| {
                slowed(median)(summary);
                summary.contestants[0].min_ms *= best;
            };
            verdict(&[run(NOISY, change)]).0
        };
        assert!(matches!(noisy(1.5, 2.0), Verdict::PassesRoughly(_)));
        assert!(matches!(noisy(3.0, 1.5), Verdict::PassesRoughly(_)));
        assert!(matches!(noisy(2.0, 2.0), Verdict::Fails(_)));
        let more_work = run(NOISY, |summary| summary.counts.values_mut().for_each(|count| *count += *count / 5));
        assert!(matches!(verdict(&[more_work]).0, Verdict::Fails(_)));
    }

    #[test]
    fn one_outlier_is_not_noise_and_nor_is_chock_s_own_spread() {
        assert!(!is_noisy(&run(QUIET, |summary| summary.contestants[1].p99_ms *= 9.0)));
        let mut scattered = run(QUIET, |_| ());
        scattered.comparisons.iter_mut().for_each(|one| one.contestants[0].p99_ms *= 9.0);
        assert!(!is_noisy(&scattered));
    }

    #[test]
    fn a_figure_that_vanishes_fails() {
        assert_eq!(after(|summary| summary.name.clear()), ["it did not run"]);
        assert_eq!(after(|summary| summary.contestants.truncate(1)), ["bubblewrap did not take part"]);
        assert!(after(|summary| summary.counts.clear())[0].contains("not counted"));
    }
}
