//! Every check that a change must pass.

mod agents;

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Result, ensure};
use chock_image::Architecture;
use clap::ValueEnum;

use crate::demo::Driver;
use crate::gate::{self, Mode};
use crate::lab::{Lab, Program};
use crate::packages::{self, Purpose};
use crate::process::{Run, is_root, this_program};
use crate::workspace::{Executable, Workspace};
use crate::{bench, demo, image};

/// The whole suite has steps of its own, so the demos run one case of it.
const DEMO_CASES: &str = "symlink/read";
/// These keep one processor busy each, so they run two at a time.
const SIDE_BY_SIDE: [Step; 7] =
    [Step::Weaken, Step::Bench, Step::Projects, Step::Dist, Step::Clients, Step::Demo, Step::Consumers];

/// The tests of the code that differs between architectures.
const ARM_TESTS: [&str; 2] = ["boot", "tracers"];

const LAST_QUICK_STEP: Step = Step::Speed;
/// `--all` leaves these out, as their slow forms repeat all of them.
const WITHIN_SLOW_STEPS: [Step; 3] = [Step::Lab, Step::EscapeMicrovm, Step::Weaken];

#[derive(clap::Args)]
pub struct Arguments {
    /// The steps to run [default: those up to `speed`, in this order]
    steps: Vec<Step>,
    /// The slow steps too, and the tests that are skipped as slow in an emulated lab
    #[arg(long, conflicts_with = "steps")]
    all: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Step {
    /// Install the system packages that are missing
    Packages,
    /// rustfmt
    Format,
    /// clippy on all targets, with warnings denied
    Lint,
    /// The same for aarch64
    LintArm,
    /// The dependencies' licences, duplicates and sources
    Dependencies,
    /// The committed eBPF objects are what their sources build
    Ebpf,
    /// Build the programs, tests and benchmarks, once, in the release profile
    Build,
    /// The tests that need nothing of the lab
    Host,
    /// Build the guest image unless it is cached
    Image,
    /// The other tests, shared between a few labs
    Lab,
    /// The gate on the native driver, as root and as an ordinary user
    EscapeNative,
    /// The gate on the microvm driver, in the lab
    EscapeMicrovm,
    /// The cases escape when the guard that they test is weakened, on the native driver
    Weaken,
    /// Each benchmark that needs no guest once, untimed
    Bench,
    /// Real projects from the registries give the same results inside as outside
    Projects,
    /// The tarball and the .deb work for a new user
    Dist,
    /// The Python and TypeScript clients: their linters, type checkers and tests
    Clients,
    /// The demo on both drivers
    Demo,
    /// Others' software accepts the log's exports, and the manual's queries work
    Consumers,
    /// The quick form of the speed gate
    Speed,
    /// Slow: the manual's recipes with the real Claude Code and Codex
    Agents,
    /// Slow: from a registry's Debian image, through apt, to the best of twenty forks
    Debian,
    /// Slow: the suites of Inspect AI and deepagents, a task of Harbor's, and three Ray nodes
    Harnesses,
    /// Slow: the lab's tests again, with those that an emulator takes long over
    SlowLab,
    /// Slow: the same for the gate on the microvm driver
    SlowEscape,
    /// Slow: the gate on both drivers, and the tests of the monitor and the tracers, in the Arm lab
    Arm,
    /// Slow: the other benchmarks once
    SlowBench,
    /// Slow: hundreds of kills and power cuts
    Faults,
    /// Slow: 10,000 calls and a gigabyte through one sandbox
    Soak,
    /// Slow: the weakenings that need a guest too
    WeakenAll,
    /// Slow: the native suite on other kernels and settings
    Hosts,
    /// Slow: five minutes of each fuzz target
    Fuzz,
}

/// A step's line in the summary.
struct Verdict {
    passed: bool,
    line: String,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let workspace = Workspace::find()?;
    let mut steps = arguments.steps.clone();
    if steps.is_empty() {
        let is_wanted =
            |step: &&Step| if arguments.all { !WITHIN_SLOW_STEPS.contains(step) } else { **step <= LAST_QUICK_STEP };
        steps.extend(Step::value_variants().iter().filter(is_wanted));
    }
    let began = Instant::now();
    let (mut verdicts, mut _kernel_build) = (Vec::new(), None);
    // A failure does not stop the later steps, so that one long run shows everything that is wrong.
    for group in steps.chunk_by(|one, next| SIDE_BY_SIDE.contains(one) && SIDE_BY_SIDE.contains(next)) {
        verdicts.extend(run_group(&workspace, group));
        if group == [Step::Packages] && steps.contains(&Step::Image) {
            // The image step reports whatever keeps it from starting.
            _kernel_build = image::start_early().ok();
        }
    }
    let summary: String = verdicts.iter().map(|verdict| verdict.line.as_str()).collect();
    eprintln!("\n{summary}{:<15}{:>5} s", "total", began.elapsed().as_secs());
    Ok(verdicts.iter().any(|verdict| !verdict.passed).into())
}

fn run_group(workspace: &Workspace, steps: &[Step]) -> Vec<Verdict> {
    if let [step] = steps {
        return vec![step.judge(workspace)];
    }
    let next = AtomicUsize::new(0);
    let lane = || -> Vec<_> {
        let taken = std::iter::from_fn(|| steps.get(next.fetch_add(1, Ordering::Relaxed)));
        taken.map(|step| step.judge(workspace)).collect()
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(lane);
        lane().into_iter().chain(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}

impl Step {
    fn judge(self, workspace: &Workspace) -> Verdict {
        let name = self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        eprintln!("\n==> {name}");
        let began = Instant::now();
        let outcome = self.run(workspace);
        let words = outcome.as_ref().map_or_else(|error| format!("FAILED: {error:#}"), |()| "ok".into());
        let line = format!("{name:<15}{:>5} s  {words}\n", began.elapsed().as_secs());
        eprint!("<== {line}");
        Verdict { passed: outcome.is_ok(), line }
    }

    fn run(self, workspace: &Workspace) -> Result<()> {
        let mut cargo = workspace.cargo();
        match self {
            Self::Packages => {
                use Purpose::*;
                packages::ensure(&[Tests, KernelTools, Lab, Cross, Ebpf, Benchmarks, Dist])?;
                // Two steps that run side by side need it.
                crate::sdk::python(workspace).map(drop)
            }
            Self::Format => cargo.args(["fmt", "--all", "--check"]).run().and(crate::fuzz::check_format(workspace)),
            Self::Lint => cargo.args(["clippy", "--workspace", "--all-targets", "--", "--deny", "warnings"]).run(),
            Self::LintArm => crate::cross::lint(),
            Self::Dependencies => crate::deny::check(workspace),
            Self::Ebpf => task(&["ebpf", "--check"]),
            Self::Host => {
                cargo.args(["test", "--release", "--workspace", "--no-fail-fast"]).envs(strictly("host")).run()
            }
            Self::Build => cargo.args(["build", "--release", "--workspace", "--all-targets"]).run(),
            Self::Image => image::ensure(workspace.architecture).map(drop),
            Self::Lab => lab_tests(workspace, false),
            Self::EscapeNative => gate::native(workspace, Mode::Judge),
            Self::EscapeMicrovm => gate::microvm(workspace, Mode::Judge),
            Self::Projects => crate::projects::check_all(workspace),
            Self::Consumers => crate::consumers::check(workspace),
            Self::Demo => [Driver::Native, Driver::Microvm]
                .into_iter()
                .try_for_each(|driver| succeeded(demo::run(workspace, driver, Some(DEMO_CASES))?)),
            Self::Dist => crate::dist::trial::packages(workspace, &crate::dist::build(workspace)?),
            Self::Bench => bench::smoke_test(workspace, "host"),
            Self::SlowBench => bench::smoke_test(workspace, "guest"),
            Self::Speed => bench::gate::judge(workspace, bench::gate::Form::Quick),
            Self::Agents => agents::check(workspace),
            Self::Debian => crate::debian::check(workspace),
            Self::Clients => crate::sdk::check(workspace),
            Self::Harnesses => crate::sdk::check_harnesses(workspace),
            Self::SlowLab => lab_tests(workspace, true),
            Self::SlowEscape => {
                let mut gate = Command::new(this_program()?);
                gate.args(["gate", "--driver", "microvm"]).env("CHOCK_TEST_SLOW", "1").run()
            }
            Self::Arm => arm(),
            Self::Faults => task(&["faults"]),
            Self::Soak => task(&["soak"]),
            Self::Weaken => task(&["weaken", "--quick"]),
            Self::WeakenAll => task(&["weaken"]),
            Self::Hosts => task(&["hosts"]),
            Self::Fuzz => task(&["fuzz"]),
        }
    }
}

fn arm() -> Result<()> {
    let workspace = Workspace::for_architecture(Architecture::Aarch64)?;
    let (native, microvm) = (gate::native(&workspace, Mode::Judge), gate::microvm(&workspace, Mode::Judge));
    let tests = workspace.build_executables("test", &ARM_TESTS.map(String::from))?;
    let run_share = |mut lab: Lab<'_>, share, labs| {
        lab.environment.insert("CHOCK_TEST_SHARE".into(), format!("{share}/{labs}").into());
        lab.deadline *= 2;
        succeeded(lab.run(tests.iter().map(|test| Program::of(test, &[])).collect())?)
    };
    Lab::side_by_side(&workspace, run_share).and(native).and(microvm)
}

/// Runs another of xtask's tasks.
fn task(words: &[&str]) -> Result<()> {
    Command::new(this_program()?).args(words).run()
}

fn succeeded(status: u8) -> Result<()> {
    ensure!(status == 0, "status {status}");
    Ok(())
}

/// What `chock-testkit` reads to run one place's cases and to fail on a skip.
pub fn strictly(place: &'static str) -> [(&'static str, &'static str); 2] {
    [("CHOCK_TEST_PLACE", place), ("CHOCK_TEST_ROOT", if is_root() { "host" } else { "lab" })]
}

fn tests_for_the_lab(workspace: &Workspace) -> Result<Vec<Executable>> {
    let targets = workspace.testkit_targets()?;
    let names: Vec<_> = targets.iter().map(|(_, name)| name.clone()).collect();
    let mut tests = workspace.build_executables("test", &names)?;
    // Another package may have an ordinary test of the same name.
    tests.retain(|test| targets.contains(&(test.directory.clone(), test.name.clone())));
    Ok(tests)
}

fn lab_tests(workspace: &Workspace, with_slow: bool) -> Result<()> {
    workspace.build_programs()?;
    let tests = tests_for_the_lab(workspace)?;
    let run_share = |mut lab: Lab<'_>, share, labs| {
        lab.environment.extend(strictly("lab").map(|(name, value)| (name.into(), value.into())));
        lab.environment.insert("CHOCK_TEST_SHARE".into(), format!("{share}/{labs}").into());
        if with_slow {
            lab.environment.insert("CHOCK_TEST_SLOW".into(), "1".into());
            lab.deadline *= 6;
        }
        succeeded(lab.run(tests.iter().map(|test| Program::of(test, &[])).collect())?)
    };
    Lab::side_by_side(workspace, run_share).map(drop)
}
