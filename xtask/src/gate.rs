//! The release gate: the escape suite on each driver, and the benchmarks, each beside its committed baseline.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::bench::gate::{self as speed, Form};
use crate::demo::Driver;
use crate::lab::{Lab, Program};
use crate::process::{Run, is_root};
use crate::workspace::Workspace;
use crate::{hook_managers, nobody};

const SUITE: &str = "chock-escape";

#[derive(clap::Args)]
pub struct Arguments {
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
    let workspace = Workspace::find()?;
    let mode = if arguments.accept { Mode::Accept } else { Mode::Judge };
    let escape = |driver| arguments.only != Some(Half::Speed) && arguments.driver.is_none_or(|only| only == driver);
    let has_speed = arguments.only != Some(Half::Escape) && arguments.driver.is_none();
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
    let mut gate = Command::new(workspace.release_directory().join(SUITE));
    for shard in results {
        gate.arg("--results").arg(shard);
    }
    for (flag, extension) in [("--json", "json"), ("--html", "html"), ("--junit", "xml"), ("--sarif", "sarif")] {
        gate.arg(flag).arg(file(extension));
    }
    gate.arg(if matches!(mode, Mode::Accept) { "--save-baseline" } else { "--baseline" });
    gate.arg(workspace.root.join(format!("escape-suite/baselines/{name}.json"))).run()
}

pub fn microvm(workspace: &Workspace, mode: Mode) -> Result<()> {
    workspace.build_programs()?;
    let hook_managers = hook_managers::directories()?;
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
    let prefix = tempfile::tempdir()?;
    nobody::install(&workspace.release_directory(), workspace.program_names(), prefix.path())?;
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
