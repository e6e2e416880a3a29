//! The Python and TypeScript clients: their tools, their checks, and the harnesses' own suites.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::lab::{Lab, Program};
use crate::process::{Run, as_root, find_program};
use crate::workspace::{Workspace, cache_directory};

/// Ray and the harnesses send things out unasked, so they run where there is no way out.
const WITHOUT_A_NETWORK: [&str; 6] = ["unshare", "--net", "sh", "-ec", r#"ip link set lo up; exec "$@""#, "sh"];
const QUIET: [&str; 4] =
    ["HARBOR_TELEMETRY=0", "LANGSMITH_TRACING=false", "LITELLM_LOCAL_MODEL_COST_MAP=True", "RAY_USAGE_STATS_ENABLED=0"];
const PYTEST: [&str; 5] = ["-m", "pytest", "-ra", "-p", "no:cacheprovider"];

/// pyenv puts a program on `PATH` for every version that it has, but only the selected one runs.
fn working_python(version: &str) -> Option<Command> {
    let python = || {
        let mut python = Command::new(format!("python{version}"));
        python.env("PYENV_VERSION", version);
        python
    };
    python().arg("--version").output().is_ok_and(|output| output.status.success()).then(python)
}

/// The interpreter of an environment with `requirements-test.txt`, which is made once for each machine.
pub fn python(workspace: &Workspace) -> Result<PathBuf> {
    let (prefix, client) = (cache_directory()?.join("python"), workspace.root.join("sdk/python"));
    let (python, stamp) = (prefix.join("bin/python"), prefix.join("installed"));
    let wanted = fs::read_to_string(client.join("requirements-test.txt"))? + &client.to_string_lossy();
    if fs::read_to_string(&stamp).is_ok_and(|installed| installed == wanted) {
        return Ok(python);
    }
    if !python.exists() {
        // Harbor needs Python 3.12.
        match ["3.12", "3.13"].into_iter().find_map(working_python) {
            Some(mut own) => own.args(["-m", "venv"]).arg(&prefix).run()?,
            None => {
                let mut micromamba =
                    Command::new(find_program("micromamba").context("install Python 3.12, or micromamba")?);
                micromamba
                    .args(["create", "-qy", "--override-channels", "-c", "conda-forge", "python=3.12", "pip", "-p"])
                    .arg(&prefix)
                    .run()?;
            }
        }
    }
    Command::new(&python).args(["-m", "pip", "install", "--quiet", "uv"]).run()?;
    let mut uv = Command::new(prefix.join("bin/uv"));
    uv.args(["pip", "install", "--quiet", "--requirement=requirements-test.txt", "--editable=.", "--python"]);
    uv.arg(&python).current_dir(&client).run()?;
    Command::new(&python).arg(client.join("tests/offline.py")).run()?;
    fs::write(stamp, wanted)?;
    Ok(python)
}

/// Runs npm on a copy of the TypeScript client, which is built by the time this returns. Several steps may do so at once.
pub fn built_typescript(workspace: &Workspace) -> Result<tempfile::TempDir> {
    let copy = tempfile::tempdir()?;
    Command::new("cp").arg("-RT").arg(workspace.root.join("sdk/typescript")).arg(copy.path()).run()?;
    let build = "npm ci --silent --prefer-offline --ignore-scripts --no-audit --no-fund; npm run --silent build";
    Command::new("sh").args(["-ec", build]).current_dir(&copy).run().map(|()| copy)
}

pub fn check(workspace: &Workspace) -> Result<()> {
    workspace.build_programs()?;
    let (python, chock) = (python(workspace)?, workspace.release_directory().join("chock"));
    let (typescript, mypy_cache) = (built_typescript(workspace)?, cache_directory()?.join("mypy"));
    let in_python = |words: &[&str]| {
        let mut command = Command::new(&python);
        command
            .args(words)
            .env("CHOCK_EXECUTABLE", &chock)
            .env("MYPY_CACHE_DIR", &mypy_cache)
            .env("PYTHONDONTWRITEBYTECODE", "1");
        command.current_dir(workspace.root.join("sdk/python")).run()
    };
    let npm = |script| {
        Command::new("npm").args(["run", script]).env("CHOCK_EXECUTABLE", &chock).current_dir(&typescript).run()
    };
    let outcomes = [
        in_python(&["-m", "ruff", "format", "--check", "--no-cache"]),
        in_python(&["-m", "ruff", "check", "--no-cache"]),
        in_python(&["-m", "mypy"]),
        in_python(&[&PYTEST[..], &["tests", "--ignore=tests/harnesses"]].concat()),
        npm("lint"),
        npm("test"),
    ];
    outcomes.into_iter().collect()
}

/// The words that run Python for the harnesses.
fn harness_words(workspace: &Workspace, variable: String, arguments: &[&str]) -> Result<Vec<std::ffi::OsString>> {
    workspace.build_programs()?;
    let chock = format!("CHOCK_EXECUTABLE={}", workspace.release_directory().join("chock").display());
    let words = WITHOUT_A_NETWORK.into_iter().chain(["env", &chock, &variable]).chain(QUIET).map(Into::into);
    Ok(words.chain([python(workspace)?.into()]).chain(arguments.iter().map(Into::into)).collect())
}

pub fn check_harnesses(workspace: &Workspace) -> Result<()> {
    let (debian, directory) = (crate::debian::copy()?, workspace.root.join("sdk/python"));
    let pytest = |tests: &[&str]| {
        harness_words(workspace, format!("CHOCK_TEST_DEBIAN={}", debian.path().display()), &[&PYTEST, tests].concat())
    };
    let words = pytest(&["tests/harnesses"])?;
    as_root(&words[0]).args(&words[1..]).current_dir(&directory).run()?;
    let words = pytest(&["tests/harnesses/test_inspect.py", "-k", "self_check"])?;
    let mut lab = Lab::new(workspace);
    // The lab keeps in view a path that a variable names.
    lab.environment.insert("CHOCK_TEST_DEBIAN".into(), debian.path().into());
    let status = lab.run(vec![Program { words, directory }])?;
    ensure!(status == 0, "Inspect's checks failed in a guest (status {status})");
    Ok(())
}

pub fn bench_cluster(workspace: &Workspace) -> Result<()> {
    let state = tempfile::tempdir()?;
    let words = harness_words(workspace, format!("CHOCK_HOME={}", state.path().display()), &["benchmarks/cluster.py"])?;
    let mut python = as_root("env");
    python.arg("PYTHONPATH=tests").args(words).current_dir(workspace.root.join("sdk/python")).run()
}
