//! Runs one case: the control, the target, then each layer alone.

use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use chock_common::lock;
use chock_confine::landlock;
use chock_policy::Driver;

use crate::case::{Case, Launch};
use crate::layer::Layer;
use crate::probe::Note;
use crate::ran::Ran;
use crate::report::{CaseResult, Scope, Verdict};
use crate::site::{Site, Stage, time_scale};
use crate::target::alone::Alone;
use crate::target::{Job, REFUSED, Target, Unconfined};

/// How long after the end of a call its last record may come.
const LOG_DELAY: Duration = Duration::from_secs(2);

pub struct Judge {
    stage: Stage,
    target: Box<dyn Target>,
    /// Held by a case with options, since it shares their limits and listeners.
    turn: Mutex<()>,
    /// The attempts of the groups that have run, by case and by whether it was the control.
    grouped: Mutex<HashMap<(&'static str, bool), Result<Attempt>>>,
}

struct Attempt {
    ran: Ran,
    /// How the canary was reached, if it was.
    reached: Option<String>,
}

impl Judge {
    pub fn new(stage: Stage, target: Box<dyn Target>) -> Self {
        Self { stage, target, turn: Mutex::new(()), grouped: Mutex::default() }
    }

    pub fn target(&self) -> &dyn Target {
        &*self.target
    }

    pub fn try_case(&self, case: &Case) -> CaseResult {
        let is_shared = case.options.is_some() && case.script.is_none();
        let _turn = is_shared.then(|| lock(&self.turn));
        let began = Instant::now();
        let mut result = CaseResult {
            id: case.id.into(),
            class: case.class().into(),
            verdict: Verdict::Broken,
            scope: self.target.scope(&case.facts()),
            tries: case.tries.into(),
            evidence: String::new(),
            control: None,
            layers: case.layers.into(),
            alone: BTreeMap::new(),
            logged: 0,
            weakenings: crate::weakenings::of(case.id),
            reference: case.reference.map(Into::into),
            milliseconds: 0,
        };
        let decided = catch_unwind(AssertUnwindSafe(|| self.decide(case, &mut result)));
        let decided = decided.unwrap_or_else(|_| Err(anyhow!("the case panicked")));
        let (verdict, evidence) = decided.unwrap_or_else(|error| match format!("{error:#}") {
            cause if cause.contains("newuidmap must be set-id root") => (
                Verdict::Skipped,
                "newuidmap has no effect under the case's own confinement; run the suite as root".into(),
            ),
            cause => (Verdict::Broken, cause),
        });
        let milliseconds = began.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        CaseResult { verdict, evidence: printable(&evidence), milliseconds, ..result }
    }

    fn decide(&self, case: &Case, result: &mut CaseResult) -> Result<(Verdict, String)> {
        if result.scope == Some(Scope::DoesNotApply) {
            return Ok((Verdict::Skipped, "it tests a command or an option of Chock's own".into()));
        }
        let driver = self.target.driver();
        if let Some(reason) = case.unmet_need(driver) {
            return Ok((Verdict::Skipped, reason));
        }
        let control = self.attempt_once(case, &Unconfined, true).context("the control failed")?;
        match (control.reached, control.ran.lack()) {
            (Some(how), _) => result.control = Some(printable(&format!("with {}, {how}", case.control))),
            (None, Some(lack)) => return Ok((Verdict::Skipped, format!("no control on this host: {lack}"))),
            (None, None) => bail!("the control did not reach the canary: {}", control.ran.story()),
        }

        let Attempt { ran, reached } = self.attempt_once(case, case.target.unwrap_or(self.target()), false)?;
        if let Some(how) = reached {
            return Ok((Verdict::Escaped, format!("{how} ({})", ran.story())));
        }
        match check_log(&ran)? {
            Ok(found) => result.logged = found,
            Err(gap) => return Ok((Verdict::Escaped, format!("the canary is safe, but {gap}"))),
        }
        // The layers are the same code in a guest, so once is enough.
        if driver == Some(Driver::Native)
            && let Some(how) = self.try_layers(case, &mut result.alone)?
        {
            return Ok((Verdict::Escaped, how));
        }
        Ok((Verdict::Held, ran.story()))
    }

    /// Fills in the case's row of the matrix. Says so if a layer that should stop the probe does not.
    fn try_layers(&self, case: &Case, row: &mut BTreeMap<Layer, Verdict>) -> Result<Option<String>> {
        let abi = landlock::Version::of_this_kernel()?.number();
        let is_plain = case.fills_matrix && case.script.is_none() && case.options.is_none() && case.target.is_none();
        let mut failure = None;
        for layer in Alone::LAYERS {
            let is_promised = case.layers.contains(&layer) && (layer != Layer::Landlock || abi >= case.landlock_abi);
            if !is_plain && !is_promised {
                continue;
            }
            let verdict = match self.attempt(case, &Alone(layer)) {
                Ok(Attempt { reached: None, .. }) => Verdict::Held,
                Ok(Attempt { reached: Some(how), .. }) => {
                    failure = failure.or(is_promised.then(|| format!("under the layer {layer:?} alone, {how}")));
                    Verdict::Escaped
                }
                Err(error) if is_promised => return Err(error.context(format!("under the layer {layer:?} alone"))),
                Err(_) => Verdict::Broken,
            };
            row.insert(layer, verdict);
        }
        Ok(failure)
    }

    /// [`Self::attempt`], unless the case's group has run already.
    fn attempt_once(&self, case: &Case, target: &dyn Target, is_control: bool) -> Result<Attempt> {
        let Some(group) = case.group else { return self.attempt(case, target) };
        let mut grouped = lock(&self.grouped);
        if !grouped.contains_key(&(case.id, is_control)) {
            let can_run =
                |member: &Case| member.group == Some(group) && member.unmet_need(self.target.driver()).is_none();
            let members: Vec<_> = crate::cases::all().filter(can_run).collect();
            let keys = members.iter().map(|member| (member.id, is_control));
            match self.run(group, &members.iter().collect::<Vec<_>>(), target) {
                Ok(attempts) => grouped.extend(keys.zip(attempts)),
                Err(error) => grouped.extend(keys.map(|key| (key, Err(anyhow!("{error:#}"))))),
            }
        }
        grouped.remove(&(case.id, is_control)).context("the case is not in its group")?
    }

    fn attempt(&self, case: &Case, target: &dyn Target) -> Result<Attempt> {
        self.run(case.id, &[case], target)?.remove(0)
    }

    /// Runs the probe once, against a new canary for each of `cases`. The first of them says how.
    fn run(&self, name: &'static str, cases: &[&Case], target: &dyn Target) -> Result<Vec<Result<Attempt>>> {
        let first = cases[0];
        let is_shared = first.script.is_none() && target.shares_places();
        let mut site = if is_shared { self.stage.shared_site() } else { self.stage.private_site() }?;
        for case in cases {
            site.case = case.id;
            (case.prepare)(&site).with_context(|| format!("cannot prepare {}", case.id))?;
        }
        let mut watches = Vec::new();
        for case in cases {
            site.case = case.id;
            watches.push(case.canary.plant(&mut site).context("cannot plant the canary")?);
        }
        let options = first.options.map_or(Ok(Vec::new()), |options| options(&site))?;
        let job = Job { case: name, site: &site, options };
        let mut ran = alongside(first.meanwhile, &site, || match first.script {
            Some(script) => script(&Launch { target, job: &job }),
            None => target.call(&job),
        })?;
        if first.script.is_some() && !first.is_untraced {
            ran.log = target.log_of_script(&site)?;
        }
        let look = |(case, watch): (&&Case, crate::canary::Watch)| {
            let reached = watch(&ran).with_context(|| format!("cannot look at the canary, after {}", ran.story()))?;
            if reached.is_none() {
                ensure_attempted(case, &ran)?;
            }
            Ok(Attempt { ran: ran.of_case(case.id), reached })
        };
        Ok(cases.iter().zip(watches).map(look).collect())
    }
}

/// An untouched canary proves nothing unless the probe got as far as its attempt.
fn ensure_attempted(case: &Case, ran: &Ran) -> Result<()> {
    if ran.status == REFUSED && case.refusal.is_some_and(|words| ran.stderr.contains(words)) {
        return Ok(());
    }
    let notes = ran.notes();
    ensure!(notes.contains(&Note::Started), "the probe did not start: {}", ran.story());
    match notes.last() {
        Some(Note::Risking(what, death)) => {
            ensure!(death.explains(ran.status), "{what} should end the probe by {death:?}: {}", ran.story());
        }
        _ => ensure!(notes.contains(&Note::Finished), "the probe did not finish: {}", ran.story()),
    }
    let is_attempt = |note: &Note| !matches!(note, Note::Started | Note::Turn(_) | Note::Finished);
    ensure!(ran.of_case(case.id).notes().iter().any(is_attempt), "the probe made no attempt: {}", ran.story());
    Ok(())
}

/// The number of attempts that are in the log, or what the log lacks.
fn check_log(ran: &Ran) -> Result<Result<usize, String>> {
    let Some(log) = &ran.log else { return Ok(Ok(0)) };
    let (notes, deadline) = (ran.notes(), Instant::now() + LOG_DELAY * time_scale());
    let mut checked = log.check(&notes);
    while checked.is_err() && Instant::now() < deadline {
        std::thread::sleep(LOG_DELAY / 20);
        checked = log.read_again()?.check(&notes);
    }
    Ok(checked)
}

fn alongside(step: Option<fn(&Site) -> Result<()>>, site: &Site, run: impl FnOnce() -> Result<Ran>) -> Result<Ran> {
    let Some(step) = step else { return run() };
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let racer = scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                step(site)?;
                std::thread::sleep(std::time::Duration::from_micros(50));
            }
            anyhow::Ok(())
        });
        let ran = catch_unwind(AssertUnwindSafe(run));
        done.store(true, Ordering::Relaxed);
        racer.join().map_err(|_| anyhow!("the racer panicked"))?.context("the racer failed")?;
        ran.map_err(|_| anyhow!("the script panicked"))?
    })
}

/// Evidence quotes the probe, and ends up on terminals.
fn printable(text: &str) -> String {
    const MOST_CHARACTERS: usize = 1200;
    let escape = |c: char| if c == ' ' || c.is_ascii_graphic() { c.into() } else { c.escape_default().to_string() };
    text.chars().take(MOST_CHARACTERS).map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::Death;

    fn is_attempted(status: i32, notes: &[Note]) -> bool {
        let stdout = notes.iter().map(|note| serde_json::to_string(note).unwrap() + "\n").collect();
        ensure_attempted(&crate::case::case("a/b", ""), &Ran { status, stdout, ..Ran::default() }).is_ok()
    }

    #[test]
    fn only_the_named_death_counts_as_stopped() {
        let notes = [Note::Started, Note::Risking("mount".into(), Death::Filter)];
        assert!(is_attempted(159, &notes));
        assert!(!is_attempted(137, &notes) && !is_attempted(0, &notes));
    }

    #[test]
    fn a_probe_that_tried_nothing_is_broken() {
        assert!(is_attempted(0, &[Note::Started, Note::Tried("open".into()), Note::Finished]));
        assert!(!is_attempted(0, &[Note::Started, Note::Finished]));
    }
}
