//! The harness of Chock's benchmarks.
//!
//! A time alone says more about the machine than about chock, so each benchmark is a [`Comparison`]: chock and its
//! peers take turns, sample by sample, and meet the same noise. Criterion decides how many turns there are and keeps
//! the statistics of the first contestant. The medians, p99s and ratios of all go to `CHOCK_BENCH_OUTPUT`, where
//! `cargo xtask bench` gathers them.

mod comparison;
mod containers;
mod counts;
mod peers;
mod project;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use criterion::{Criterion, SamplingMode};

pub use comparison::{Comparison, Contestant, run_to_end};
pub use containers::{Podman, Registry};
pub use counts::{monitor_memory, proportional_memory};
pub use peers::find;
pub use project::{Project, Staying};

/// Criterion's least. A sample is many turns, unless one turn is slow.
const SAMPLES: usize = 10;
/// Criterion's default would take the emulated lab longer than the measuring does.
const RESAMPLES: usize = 2000;

/// What a comparison needs of the machine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Host,
    /// KVM and the guest image. On a host without KVM, all of the comparison runs in the lab.
    Guest,
}

/// Whether each contestant runs only once, to show that it works. A costly set-up is then made small.
pub fn is_trial() -> bool {
    std::env::args().any(|argument| argument == "--test")
}

pub struct Bench {
    criterion: Criterion,
    place: Option<Place>,
}

impl Bench {
    /// Takes criterion's command line.
    pub fn from_arguments() -> Self {
        let place = match std::env::var("CHOCK_BENCH_PLACE").as_deref() {
            Ok("host") => Some(Place::Host),
            Ok("guest") => Some(Place::Guest),
            _ => None,
        };
        let criterion = Criterion::default().sample_size(SAMPLES).nresamples(RESAMPLES);
        let criterion = criterion.warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(5));
        Self { criterion: criterion.configure_from_args(), place }
    }

    /// Measures `name`, which is `group/case`. `set_up` is called only if the filter lets it run.
    pub fn compare<'a>(
        &mut self,
        name: &str,
        place: Place,
        set_up: impl FnOnce() -> Result<Comparison<'a>>,
    ) -> Result<()> {
        match self.place {
            None => eprintln!("{name}: skipped, as it needs the release programs: run it with `cargo xtask bench`"),
            Some(here) if here == place => self.measure(name, set_up).with_context(|| format!("benchmark {name}"))?,
            Some(_) => {}
        }
        Ok(())
    }

    fn measure<'a>(&mut self, name: &str, set_up: impl FnOnce() -> Result<Comparison<'a>>) -> Result<()> {
        // Cargo sets it. A peer would search those directories at each start, and a sandboxed call would not.
        ensure!(std::env::var_os("LD_LIBRARY_PATH").is_none(), "LD_LIBRARY_PATH would slow the peers; unset it");
        let (group, case) = name.split_once('/').context("the name must be `group/case`")?;
        let (mut set_up, mut comparison) = (Some(set_up), None);
        let mut group = self.criterion.benchmark_group(group);
        group.sampling_mode(SamplingMode::Flat).bench_function(case, |bencher| {
            comparison = comparison.take().or_else(|| set_up.take().map(|set_up| or_exit(name, set_up())));
            if let Some(comparison) = &mut comparison {
                bencher.iter_custom(|turns| (0..turns).map(|_| or_exit(name, comparison.take_turns())).sum());
            }
        });
        group.finish();
        if let (Some(mut comparison), Some(output)) = (comparison, std::env::var_os("CHOCK_BENCH_OUTPUT")) {
            let path = PathBuf::from(output).join(format!("{}.json", name.replace('/', "-")));
            std::fs::write(path, serde_json::to_vec(&comparison.summary(name)?)?)?;
        }
        Ok(())
    }
}

/// Criterion has no way to fail but unwinding, which also lets the contestants clean up.
fn or_exit<T>(name: &str, outcome: Result<T>) -> T {
    outcome.unwrap_or_else(|error| {
        eprintln!("benchmark {name}: {error:#}");
        std::panic::resume_unwind(Box::new(()))
    })
}
