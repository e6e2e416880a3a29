//! What one call costs: in a new sandbox, beside other sandboxes, and in a running one, beside a bare spawn.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use chock::{Policy, Sandbox};
use chock_bench::{Bench, Comparison, Contestant, Place, Project, Staying};

/// A path, so that no contestant searches a longer `PATH` than another.
const TRUE: &str = "/bin/true";
/// An agent's calls come apart. What one contestant leaves to do after its turn is then in nobody's time.
const PAUSE: Duration = Duration::from_millis(5);

fn main() -> Result<()> {
    chock::init()?;
    let mut bench = Bench::from_arguments();
    new_sandboxes(&mut bench)?;
    running_sandboxes(&mut bench)
}

fn new_sandboxes(bench: &mut Bench) -> Result<()> {
    let traces = [("call/run", ["--trace", "off"].as_slice(), None), ("call/run_traced", &[], Some(1.3))];
    for (name, options, target) in traces {
        bench.compare(name, Place::Host, || {
            let project = Project::of_an_ordinary_user()?;
            Ok(Comparison::new(project.chock_run(options, &[TRUE]))
                .beside(project.bubblewrap(&[TRUE])?.target(target))
                .pausing(PAUSE)
                .counting(project.counter(&[&["run"], options, &["--", TRUE]].concat()))
                .keeping(project))
        })?;
    }
    bench.compare("call/run_beside_others", Place::Host, || {
        let project = Project::new()?;
        Ok(Comparison::new(project.chock_run(&[], &[TRUE]))
            .beside_if_installed("srt", || Ok(project.srt(&[TRUE])?.target(1.0 / 50.0)))?
            .beside_if_installed("runsc", || Ok(project.gvisor(&[TRUE])?.target(1.0 / 12.0)))?
            .pausing(10 * PAUSE)
            .keeping(project))
    })
}

fn running_sandboxes(bench: &mut Bench) -> Result<()> {
    let bare = || Contestant::command("a bare spawn", Command::new(TRUE));
    let traces = [("call/library", [("trace", "off")].as_slice(), Some(2.0)), ("call/library_traced", &[], None)];
    for (name, settings, target) in traces {
        bench.compare(name, Place::Host, || {
            let project = Project::new()?;
            let comparison = Comparison::new(call_in_a_running_sandbox(&project, "native", settings)?);
            Ok(comparison.beside(bare().target(target)).pausing(PAUSE).keeping(project))
        })?;
    }
    bench.compare("call/exec", Place::Host, || {
        let sandbox = Staying::start(Project::of_an_ordinary_user()?, &[])?;
        let exec =
            Contestant::command("chock exec NAME -- /bin/true", sandbox.0.chock(&["exec", Staying::NAME, "--", TRUE]));
        Ok(Comparison::new(exec).beside(sandbox.0.bubblewrap(&[TRUE])?.target(0.6)).pausing(PAUSE).keeping(sandbox))
    })?;
    // With no pause, a call waits for the making of its namespaces and for the end of the last call's.
    bench.compare("call/library_back_to_back", Place::Host, || {
        let project = Project::new()?;
        let chock = call_in_a_running_sandbox(&project, "native", &[("trace", "off")])?;
        let comparison = Comparison::new(chock.repeated(20)).beside(bare().repeated(20));
        Ok(comparison.beside(project.bubblewrap(&[TRUE])?.repeated(20)).pausing(PAUSE).keeping(project))
    })?;
    // Without a pause, what a shared call saves shows: it has no namespaces to wait for.
    bench.compare("call/shared_back_to_back", Place::Host, || {
        let project = Project::new()?;
        let calls = |kind| call_in_a_running_sandbox(&project, "native", &[("processes", kind)]);
        let comparison =
            Comparison::new(calls("shared")?.repeated(20)).beside(calls("separate")?.repeated(20).target(1.0));
        Ok(comparison.beside(bare().repeated(20).target(1.6)).pausing(PAUSE).keeping(project))
    })?;
    bench.compare("call/guest", Place::Guest, || {
        let project = Project::new()?;
        let [guest, native] = ["microvm", "native"].map(|driver| call_in_a_running_sandbox(&project, driver, &[]));
        Ok(Comparison::new(guest?).beside(native?.target(3.0)).pausing(40 * PAUSE).keeping(project))
    })
}

fn call_in_a_running_sandbox(
    project: &Project,
    driver: &str,
    settings: &[(&str, &str)],
) -> Result<Contestant<'static>> {
    let policy = Policy::builder().set("project", &project.path).set("driver", driver).set("toolchains", "false");
    let sandbox = Sandbox::start(&settings.iter().fold(policy, |policy, (key, value)| policy.set(key, value)).load()?)?;
    let shown: String = settings.iter().map(|(key, value)| format!(", {key} {value}")).collect();
    Ok(Contestant::new(format!("a call in a {driver} sandbox{shown}"), move || {
        let output = sandbox.command(TRUE).output()?;
        ensure!(output.exit.success(), "the call failed: {output:?}");
        Ok(())
    }))
}
