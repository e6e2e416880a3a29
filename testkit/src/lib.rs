//! The harness for tests that need something of the machine.
//!
//! A test target sets `harness = false` and hands its cases to [`run`]. A case whose [`Need`] is not met is shown as
//! skipped, with the reason. `CHOCK_TEST_PLACE` makes a run strict, and `cargo xtask test` runs both places:
//!
//! | Value | Runs | A skip |
//! |---|---|---|
//! | unset | every case | is reported |
//! | `host` | the cases that need nothing of the lab | fails |
//! | `lab` | the other cases | fails |
//!
//! `CHOCK_TEST_ROOT=lab` moves the cases that need root to the lab as well, for a caller who is not root.
//! `CHOCK_TEST_SHARE=1/2` runs every second case, so that several labs can share the work.

mod ids;
mod need;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

pub use ids::lend_ids;
pub use need::{Need, find_program};

type Body = Box<dyn FnOnce() -> anyhow::Result<()> + Send>;

/// One test, and what it needs.
pub struct Case {
    name: String,
    needs: Vec<Need>,
    is_slow: bool,
    body: Body,
}

impl Case {
    pub fn new(name: impl Into<String>, body: impl FnOnce() -> anyhow::Result<()> + Send + 'static) -> Self {
        Self { name: name.into(), needs: Vec::new(), is_slow: false, body: Box::new(body) }
    }

    #[must_use]
    pub fn needs(mut self, needs: impl IntoIterator<Item = Need>) -> Self {
        self.needs.extend(needs);
        self
    }

    /// For a case that takes an emulated lab minutes. It is skipped there, which is no failure, unless asked for.
    #[must_use]
    pub fn slow_when_emulated(mut self) -> Self {
        self.is_slow = true;
        self
    }

    fn place(&self) -> &'static str {
        if self.needs.iter().any(Need::is_met_by_the_lab) { "lab" } else { "host" }
    }

    fn into_trial(self, strict: bool) -> Trial {
        let is_emulated = std::env::var_os("CHOCK_LAB").is_some_and(|lab| lab == "emulated");
        let is_left_out = self.is_slow && is_emulated && std::env::var_os("CHOCK_TEST_SLOW").is_none();
        Trial::ignorable_test(self.name, move || match self.needs.iter().find_map(Need::unmet) {
            Some(reason) if strict => Err(Failed::from(format!("unexpected skip: {reason}"))),
            Some(reason) => Ok(Completion::ignored_with(reason)),
            None if is_left_out => Ok(Completion::ignored_with("takes minutes when emulated; set CHOCK_TEST_SLOW=1")),
            None => {
                let began = Instant::now();
                let outcome = (self.body)();
                if is_emulated {
                    // A lab runs one case at a time, so this stands on the case's own line.
                    print!("{} s, ", began.elapsed().as_secs());
                }
                outcome.map(|()| Completion::Completed).map_err(|error| format!("{error:#}").into())
            }
        })
    }
}

/// Runs the cases under libtest's command line.
pub fn run(cases: impl IntoIterator<Item = Case>) -> ExitCode {
    let place = std::env::var("CHOCK_TEST_PLACE").ok();
    if let Some(unknown) = place.as_deref().filter(|place| !["host", "lab"].contains(place)) {
        eprintln!("CHOCK_TEST_PLACE is `{unknown}`; set it to `host` or `lab`, or unset it");
        return ExitCode::FAILURE;
    }
    let Some((share, shares)) = std::env::var("CHOCK_TEST_SHARE").map_or(Some((1, 1)), |text| parse_share(&text))
    else {
        eprintln!("CHOCK_TEST_SHARE is not a share; write it as `1/2`, or unset it");
        return ExitCode::FAILURE;
    };
    let cases: Vec<_> =
        cases.into_iter().filter(|case| place.as_deref().is_none_or(|place| place == case.place())).collect();
    // Many targets have one case here, and the same lab should not get them all.
    let first = cases.first().map_or(0, |case| case.name.len());
    let ours = (first..).zip(cases).filter(|(number, _)| number % shares + 1 == share);
    let trials = ours.map(|(_, case)| case.into_trial(place.is_some())).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn parse_share(text: &str) -> Option<(usize, usize)> {
    let (share, shares) = text.split_once('/')?;
    Some((share.parse().ok()?, shares.parse().ok()?)).filter(|(share, shares)| (1..=*shares).contains(share))
}

/// Stretches a deadline by `CHOCK_TIME_SCALE`, which the emulated lab sets.
pub fn scaled(deadline: Duration) -> Duration {
    deadline * scale(std::env::var("CHOCK_TIME_SCALE").ok().as_deref())
}

/// Reads `CHOCK_TIME_SCALE` as chock itself does.
fn scale(text: Option<&str>) -> u32 {
    text.and_then(|text| text.parse::<u16>().ok()).unwrap_or(1).max(1).into()
}

/// Polls until `condition` holds. The deadline only bounds a failure; it measures nothing.
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) -> anyhow::Result<()> {
    let deadline = Instant::now() + scaled(Duration::from_secs(30));
    while !condition() {
        anyhow::ensure!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_scale_shortens_a_deadline() {
        assert_eq!([None, Some("0"), Some("-1"), Some("10")].map(super::scale), [1, 1, 1, 10]);
    }
}
