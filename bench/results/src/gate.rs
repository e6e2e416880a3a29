//! Whether a run is worse than its baseline. Only ratios and counts are judged, since times follow the machine.

use crate::{Figures, Results, Summary, three_digits};

/// On a quiet machine a peer's p99 is within this many of its medians.
const QUIET_SPREAD: f64 = 2.0;

/// How far a figure may rise above the baseline's, as a part of it.
#[derive(Clone, Copy, Debug)]
pub struct Margins {
    pub ratio: f64,
    pub count: f64,
}

impl Margins {
    /// Under the slowdown of 30% that it has to catch, and above what repeated runs differ by.
    pub const FULL: Self = Self { ratio: 0.15, count: 0.10 };
    /// For short runs on a shared machine.
    pub const QUICK: Self = Self { ratio: 0.60, count: 0.15 };

    /// Ratios and counts carry over to another processor, kernel or user only roughly.
    #[must_use]
    pub fn for_another_machine(self) -> Self {
        Self { ratio: self.ratio + 0.60, count: self.count + 0.35 }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Regression {
    pub comparison: String,
    pub what: String,
}

/// The ratio of the best times. Noise costs the contestant with more processes more, which moves the ratio of medians.
fn best_ratio(summary: &Summary, peer: &Figures) -> Option<f64> {
    Some(summary.contestants.first()?.min_ms / peer.min_ms)
}

fn worse(before: &Summary, now: &Summary, margins: Margins) -> Vec<String> {
    let ratios = before.contestants.iter().filter_map(|peer| {
        let was = peer.ratio?;
        let again = now.contestants.iter().find(|other| other.name == peer.name);
        let holds = |(was, is): (f64, f64)| is <= was * (1.0 + margins.ratio);
        let noisy = again.filter(|again| again.p99_ms > again.median_ms * QUIET_SPREAD);
        let is_noise = best_ratio(before, peer).zip(noisy.and_then(|again| best_ratio(now, again))).is_some_and(holds);
        match again.and_then(|again| again.ratio) {
            Some(is) if holds((was, is)) || is_noise => None,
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
pub fn regressions(baseline: &[Summary], run: &Results, margins: Margins) -> Vec<Regression> {
    let judge = |before: &Summary| {
        let now = run.comparisons.iter().find(|now| now.name == before.name);
        let faults = now.map_or_else(|| vec!["it did not run".into()], |now| worse(before, now, margins));
        faults.into_iter().map(|what| Regression { comparison: before.name.clone(), what }).collect::<Vec<_>>()
    };
    baseline.iter().flat_map(judge).collect()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    /// The committed baseline is also this format's fixture.
    fn after(change: impl Fn(&mut Summary)) -> Vec<String> {
        let baseline = Results::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../baseline.json")).unwrap();
        let mut run = baseline.clone();
        run.comparisons.iter_mut().filter(|one| one.name == "call/run").for_each(change);
        regressions(&baseline.comparisons, &run, Margins::FULL).into_iter().map(|found| found.what).collect()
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
    fn on_a_noisy_machine_the_best_times_decide() {
        let noisy = |best: f64| {
            move |summary: &mut Summary| {
                slowed(2.0)(summary);
                summary.contestants[0].min_ms *= best;
                summary.contestants[1].p99_ms *= 3.0;
            }
        };
        assert!(after(noisy(1.1)).is_empty());
        assert!(after(noisy(1.3))[0].contains("the ratio to bubblewrap rose"));
    }

    #[test]
    fn a_figure_that_vanishes_fails() {
        assert_eq!(after(|summary| summary.name.clear()), ["it did not run"]);
        assert_eq!(after(|summary| summary.contestants.truncate(1)), ["bubblewrap did not take part"]);
        assert!(after(|summary| summary.counts.clear())[0].contains("not counted"));
    }
}
