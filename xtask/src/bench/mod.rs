//! Runs the benchmarks, each where it can run, and gathers their results.

pub mod gate;

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use chock_bench_results::{FORMAT, Machine, Results, Summary};

use crate::lab::{Lab, Program, host_runs_guests};
use crate::packages::{self, Purpose};
use crate::process::{Run, files_beneath, search_path};
use crate::workspace::{Executable, Workspace};

#[derive(clap::Args)]
pub struct Arguments {
    /// Run only the comparisons whose names match this regular expression
    filter: Option<String>,
    /// Instead, run 1,000 short tasks on three Ray nodes and on one server
    #[arg(long, conflicts_with = "filter")]
    cluster: bool,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let workspace = Workspace::find()?;
    if arguments.cluster {
        return crate::sdk::bench_cluster(&workspace).map(|()| 0);
    }
    let results = measure(&workspace, "bench", &["--bench"], arguments.filter.as_deref())?;
    println!("\n{}", results.table());
    let [json, html] = ["json", "html"].map(|kind| workspace.target_directory.join(format!("bench/results.{kind}")));
    results.write(&json)?;
    fs::write(&html, results.page())?;
    eprintln!("\nxtask: wrote {} and {}", json.display(), html.display());
    Ok(0)
}

/// Runs every contestant of one place once, to show that the benchmarks still work.
pub fn smoke_test(workspace: &Workspace, place: &str) -> Result<()> {
    for comparison in run(workspace, &workspace.target_directory.join("bench-smoke"), &[place], &["--test"], None)? {
        for (peer, why) in comparison.skipped {
            eprintln!("{}: {peer} was skipped, as {why}", comparison.name);
        }
    }
    Ok(())
}

/// With its numbers, as a hypervisor can give processors of several generations one name.
fn processor(cpuinfo: &str) -> String {
    let fields = || cpuinfo.lines().filter_map(|line| line.split_once(':'));
    let [name, family, model] = ["model name", "cpu family", "model"]
        .map(|wanted| fields().find(|(key, _)| key.trim() == wanted).map_or("unknown", |(_, value)| value.trim()));
    format!("{name} (family {family}, model {model})")
}

fn this_machine() -> Result<Machine> {
    // Without a distribution's suffix.
    let linux = rustix::system::uname().release().to_string_lossy().split(['-', '+']).next().map(Into::into);
    Ok(Machine {
        processor: processor(&fs::read_to_string("/proc/cpuinfo")?),
        cores: std::thread::available_parallelism()?.into(),
        linux: linux.unwrap_or_default(),
        root: crate::process::is_root(),
    })
}

/// `options` are criterion's. Its files go to `directory` in the target directory.
fn measure(workspace: &Workspace, directory: &str, options: &[&str], filter: Option<&str>) -> Result<Results> {
    let comparisons = run(workspace, &workspace.target_directory.join(directory), &["host", "guest"], options, filter)?;
    Ok(Results { v: FORMAT, machine: this_machine()?, comparisons })
}

fn run(
    workspace: &Workspace,
    output: &Path,
    places: &[&str],
    options: &[&str],
    filter: Option<&str>,
) -> Result<Vec<Summary>> {
    packages::ensure(&[Purpose::Benchmarks])?;
    workspace.build_programs()?;
    let benchmarks = workspace.build_executables("bench", &workspace.benchmark_names())?;
    let parts = output.join("comparisons");
    if parts.exists() {
        fs::remove_dir_all(&parts)?;
    }
    fs::create_dir_all(&parts)?;

    let arguments: Vec<OsString> = options.iter().copied().chain(filter).map(Into::into).collect();
    let path = std::env::join_paths([vec![workspace.release_directory()], search_path()].concat())?;
    let state = tempfile::tempdir()?;
    // A trial makes do with a small image, and the gate needs none.
    let mut debian = None;
    for &place in places {
        let variables: [(OsString, OsString); 3] = [
            ("CHOCK_BENCH_PLACE".into(), place.into()),
            ("CHOCK_BENCH_OUTPUT".into(), parts.clone().into()),
            ("CRITERION_HOME".into(), output.join("criterion").into()),
        ];
        let command = |benchmark: &Executable| {
            let mut command = Command::new(&benchmark.path);
            command.current_dir(&benchmark.directory).env("PATH", &path).envs(variables.clone());
            command.env("CHOCK_HOME", state.path()).env_remove("LD_LIBRARY_PATH");
            command
        };
        let mut chosen = Vec::new();
        for benchmark in &benchmarks {
            let listed = command(benchmark).args(["--bench", "--list"]).args(filter).read()?;
            if listed.contains("image") && options.contains(&"--bench") {
                debian = Some(crate::debian::copy()?);
            }
            if !listed.trim().is_empty() {
                chosen.push(benchmark);
            }
        }
        if place == "guest" && !chosen.is_empty() {
            crate::image::ensure(workspace.architecture)?;
            if !host_runs_guests() {
                let mut lab = Lab::new(workspace);
                lab.output = output.into();
                // Ten samples of everything can take an emulator an hour.
                lab.deadline *= 6;
                lab.environment.extend(variables);
                let status = lab.run(chosen.iter().map(|benchmark| Program::of(benchmark, &arguments)).collect())?;
                ensure!(status == 0, "a benchmark failed in the lab (status {status})");
                continue;
            }
        }
        let image = debian.as_ref().map(|copy| ("CHOCK_BENCH_IMAGE", copy.path().join("image")));
        chosen.into_iter().try_for_each(|benchmark| command(benchmark).envs(image.clone()).args(&arguments).run())?;
    }

    let mut files = files_beneath(&parts)?;
    ensure!(!files.is_empty(), "no comparison matches `{}`", filter.unwrap_or_default());
    files.sort();
    let parse = |file: &Path| anyhow::Ok(serde_json::from_slice(&fs::read(file)?)?);
    files.iter().map(|file| parse(file).with_context(|| format!("read {}", file.display()))).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_processor_is_known_by_more_than_its_name() {
        let cpuinfo = "processor\t: 0\ncpu family\t: 25\nmodel name\t: AMD EPYC\nmodel\t\t: 17\n";
        assert_eq!(super::processor(cpuinfo), "AMD EPYC (family 25, model 17)");
    }
}
