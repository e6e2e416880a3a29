//! The release gate: the escape suite on each driver, and the benchmarks, each beside its committed baseline.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use chock_image::Architecture;

use crate::bench::gate::{self as speed, Form};
use crate::demo::Driver;
use crate::lab::{Lab, Program};
use crate::process::{Run, is_root};
use crate::workspace::Workspace;
use crate::{hook_managers, newcomer, nobody};

const SUITE: &str = "chock-escape";
/// The runs that have baselines for aarch64.
const IN_THE_ARM_LAB: [&str; 2] = ["native-user", "microvm"];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: crate::cross::Target,
    /// Only this half of the gate [default: both]
    #[arg(long)]
    only: Option<Half>,
    /// Only the escape suite, on this driver
    #[arg(long, conflicts_with = "only")]
    driver: Option<Driver>,
    /// Accept the results as the new baselines
    #[arg(long)]
    accept: bool,
    /// Measure speed briefly, with wider margins
    #[arg(long, conflicts_with = "accept")]
    quick: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Half {
    Escape,
    Speed,
}

#[derive(Clone, Copy)]
pub enum Mode {
    Judge,
    Accept,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let workspace = Workspace::for_architecture(arguments.target.arch)?;
    let mode = if arguments.accept { Mode::Accept } else { Mode::Judge };
    let escape = |driver| arguments.only != Some(Half::Speed) && arguments.driver.is_none_or(|only| only == driver);
    let has_speed = arguments.only != Some(Half::Escape) && arguments.driver.is_none() && !workspace.is_foreign();
    let outcomes = [
        escape(Driver::Native).then(|| native(&workspace, mode)),
        escape(Driver::Microvm).then(|| microvm(&workspace, mode)),
        has_speed.then(|| match mode {
            Mode::Accept => speed::accept(&workspace),
            Mode::Judge => speed::judge(&workspace, if arguments.quick { Form::Quick } else { Form::Full }),
        }),
    ];
    let failures = outcomes.into_iter().flatten().filter_map(Result::err);
    Ok((failures.inspect(|error| eprintln!("xtask: {error:#}")).count() > 0).into())
}

/// Keeps a run's results, with its reports, in `target/gate`, and compares them with the baseline of that name.
fn judge(workspace: &Workspace, name: &str, results: &[PathBuf], mode: Mode) -> Result<()> {
    let kept = workspace.target_directory.join("gate");
    fs::create_dir_all(&kept)?;
    let file = |extension: &str| kept.join(format!("{name}.{extension}"));
    // Results are the same on any architecture, so the host's program compares them.
    let host = Workspace::find()?;
    host.build_programs()?;
    let mut gate = Command::new(host.release_directory().join(SUITE));
    for shard in results {
        gate.arg("--results").arg(shard);
    }
    for (flag, extension) in [("--json", "json"), ("--html", "html"), ("--junit", "xml"), ("--sarif", "sarif")] {
        gate.arg(flag).arg(file(extension));
    }
    gate.arg(if matches!(mode, Mode::Accept) { "--save-baseline" } else { "--baseline" });
    let has_its_own = workspace.architecture == Architecture::Aarch64 && IN_THE_ARM_LAB.contains(&name);
    gate.arg(
        workspace
            .root
            .join("escape-suite/baselines")
            .join(if has_its_own { "aarch64" } else { "" })
            .join(format!("{name}.json")),
    )
    .run()
}

pub fn microvm(workspace: &Workspace, mode: Mode) -> Result<()> {
    workspace.build_programs()?;
    let hook_managers = if workspace.is_foreign() { Vec::new() } else { hook_managers::directories()? };
    let results = Lab::side_by_side(workspace, |mut lab, number, labs| {
        lab.more_programs.clone_from(&hook_managers);
        let results = lab.output.join(format!("microvm-{number}.json"));
        _ = fs::remove_file(&results);
        let words = [SUITE, "--driver", "microvm", "--shard", &format!("{number}/{labs}"), "--json"].map(Into::into);
        let words = words.into_iter().chain([results.clone().into()]).collect();
        // An escape that the baseline accepts still gives a status of 1, so the results decide.
        lab.run(vec![Program { words, directory: "/tmp".into() }]).map(|_| results)
    })?;
    judge(workspace, "microvm", &results, mode)
}

pub fn native(workspace: &Workspace, mode: Mode) -> Result<()> {
    workspace.build_programs()?;
    let prefix = nobody::open_directory()?;
    nobody::install(&workspace.release_directory(), workspace.program_names(), prefix.path())?;
    if workspace.is_foreign() {
        return native_in_the_lab(workspace, prefix.path(), mode);
    }
    let programs = prefix.path().join("bin");
    let path = hook_managers::path_with_copies(prefix.path())?;
    let suite = |name: &str, as_nobody: bool, policy: Option<&str>| {
        eprintln!("--> {name}");
        let home = tempfile::tempdir()?;
        let results = home.path().join("results.json");
        let mut suite = Command::new(programs.join(SUITE));
        suite
            .args(["--driver", "native", "--json"])
            .arg(&results)
            .current_dir(&home)
            .env_clear()
            .env("HOME", home.path());
        suite.env("PATH", &path);
        if let Some(policy) = policy {
            fs::write(home.path().join("policy.toml"), policy)?;
            suite.args(["--policy", "policy.toml"]);
        }
        if as_nobody {
            nobody::run_as(&mut suite, &[home.path()])?;
        }
        suite.status()?;
        judge(workspace, name, &[results], mode)
    };
    if !is_root() {
        eprintln!("--> native-root and root-inside are skipped, as they need root");
        return suite("native-user", false, None);
    }
    let all = || {
        chock_testkit::lend_ids()?;
        let as_root = suite("native-root", false, None);
        let root_inside = suite("root-inside", false, Some("user = 'root'\n"));
        suite("native-user", true, None).and(as_root).and(root_inside)
    };
    // The ids are lent to one thread.
    std::thread::scope(|scope| scope.spawn(all).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// As an ordinary user, who cannot write to the host's files, so the results come on standard output.
fn native_in_the_lab(workspace: &Workspace, prefix: &Path, mode: Mode) -> Result<()> {
    let results = Lab::side_by_side(workspace, |lab, number, labs| {
        let results = lab.output.join(format!("native-{number}.json"));
        let script = format!("{SUITE} --shard {number}/{labs} --json ../results >&2 || true; cat ../results");
        let mut program = newcomer::program(workspace, prefix, &script)?;
        program.words.splice(..0, ["sh".into(), "-c".into(), r#""$@" >"$0""#.into(), results.clone().into()]);
        lab.run(vec![program]).map(|_| results)
    })?;
    judge(workspace, "native-user", &results, mode)
}
