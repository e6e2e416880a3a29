//! The speed gate: the comparisons of the committed baseline, measured again.

use anyhow::{Result, bail};
use chock_bench_results::gate::{self, Margins, Regression, Verdict};
use chock_bench_results::{Results, Summary};

use super::measure;
use crate::workspace::Workspace;

const BASELINE: &str = "bench/baseline.json";
/// The comparisons that every call pays for, and that are steady enough to judge.
const GATED: &str = "^call/(run|run_traced|library|library_traced)$";
/// A baseline takes each comparison's middle run of this many.
const BASELINE_RUNS: usize = 5;

#[derive(Clone, Copy)]
pub enum Form {
    Full,
    Quick,
}

fn run(workspace: &Workspace, form: Form) -> Result<Results> {
    let seconds = if matches!(form, Form::Quick) { "0.5" } else { "3" };
    measure(workspace, "bench-gate", &["--bench", "--quiet", "--measurement-time", seconds], Some(GATED))
}

pub fn judge(workspace: &Workspace, form: Form) -> Result<()> {
    let Results { machine, comparisons, .. } = Results::read(&workspace.root.join(BASELINE))?;
    let mut margins = if matches!(form, Form::Quick) { Margins::QUICK } else { Margins::FULL };
    if machine != super::this_machine()? {
        eprintln!("xtask: the margins are wider here, as the baseline is from {machine}");
        margins = margins.for_another_machine();
    }
    let verdict = gate::judge(&comparisons, margins, || {
        run(workspace, form).inspect(|results| println!("\n{}\n", results.table()))
    })?;
    let list = |found: &[Regression]| found.iter().for_each(|regression| eprintln!("xtask: {regression}"));
    match verdict {
        Verdict::Passes => eprintln!("xtask: the speed gate passes"),
        Verdict::PassesRoughly(found) => {
            list(&found);
            eprintln!("xtask: the speed gate passes on wider margins, as this machine is too noisy for the usual ones");
        }
        Verdict::Fails(found) => {
            list(&found);
            bail!("slower than {BASELINE}; if that is meant, run `cargo xtask gate --only speed --accept`");
        }
    }
    Ok(())
}

pub fn accept(workspace: &Workspace) -> Result<()> {
    let mut baseline = run(workspace, Form::Full)?;
    let others = (1..BASELINE_RUNS).map(|_| run(workspace, Form::Full)).collect::<Result<Vec<_>>>()?;
    let first_ratio = |summary: &Summary| summary.contestants.iter().find_map(|peer| peer.ratio).unwrap_or_default();
    for comparison in &mut baseline.comparisons {
        let repeats = others.iter().flat_map(|run| &run.comparisons).filter(|other| other.name == comparison.name);
        let mut runs: Vec<_> = repeats.chain([&*comparison]).cloned().collect();
        runs.sort_by(|a, b| first_ratio(a).total_cmp(&first_ratio(b)));
        *comparison = runs.swap_remove(runs.len() / 2);
    }
    println!("\n{}\n", baseline.table());
    baseline.write(&workspace.root.join(BASELINE))
}
