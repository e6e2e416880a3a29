//! The Python client. One interpreter times each contestant itself, so its own start is in nobody's time.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use chock_bench::{
    Bench, Comparison, Contestant, Place, Podman, Project, Registry, is_trial, proportional_memory, run_to_end,
};
use serde_json::{Value, json};

/// Runs `sdk/python/benchmarks/turns.py`.
struct Python(Child, BufReader<ChildStdout>, Project);

impl Python {
    fn start() -> Result<Rc<RefCell<Self>>> {
        let project = Project::of_an_ordinary_user()?;
        // The checkout may be closed to that user.
        let sources = ["../sdk/python/src/chock_sandbox", "../sdk/python/benchmarks/turns.py"];
        run_to_end(Command::new("cp").arg("-R").args(sources).arg(project.path.with_file_name("")))?;
        let (chock, mut python) = (project.chock(&[]), project.command("/usr/bin/python3")?);
        python
            .args(["-B", "../turns.py"])
            .env("CHOCK_EXECUTABLE", chock.get_program())
            .env("CHOCK_HOME", &project.state);
        let mut child = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(child.stdout.take().context("no output")?);
        Ok(Rc::new(RefCell::new(Self(child, answers, project))))
    }

    fn ask(&mut self, turn: &Value) -> Result<f64> {
        writeln!(self.0.stdin.as_ref().context("no input")?, "{turn}")?;
        let mut answer = String::new();
        self.1.read_line(&mut answer)?;
        answer.trim().parse().context("the turn failed")
    }
}

impl Drop for Python {
    fn drop(&mut self) {
        _ = self.0.wait();
    }
}

/// `turn` is a function's name, and its arguments.
fn contestant(python: &Rc<RefCell<Python>>, name: &str, turn: Value) -> Contestant<'static> {
    let python = Rc::clone(python);
    Contestant::self_timed(name, move || python.borrow_mut().ask(&turn).map(Duration::from_secs_f64))
}

fn main() -> Result<()> {
    chock_testkit::lend_ids()?;
    let mut bench = Bench::from_arguments();
    bench.compare("client/run", Place::Host, || {
        let python = Python::start()?;
        let comparison = Comparison::new(contestant(&python, r#"box.run("true")"#, json!(["call"]))).beside(
            contestant(
                &python,
                "subprocess.run in the same shell",
                json!(["spawn", ["/bin/bash", "-c", "true"], {}, null]),
            )
            .target(2.0),
        );
        Ok(comparison.pausing(Duration::from_millis(5)).counting(move || {
            let count = if is_trial() { 2 } else { 200 };
            let server = python.borrow_mut().ask(&json!(["idle", count]))?;
            let kibibytes = proportional_memory(server.to_string())? / count;
            python.borrow_mut().ask(&Value::Null)?;
            Ok([(format!("KiB for each of {count} idle sandboxes, by PSS"), kibibytes)].into())
        }))
    })?;
    bench.compare("client/image", Place::Host, || {
        let (python, podman) = (Python::start()?, Podman(Project::of_an_ordinary_user()?));
        let registry = Registry::start(&podman.0)?;
        run_to_end(python.borrow().2.chock(&["pull", &registry.image]).stderr(Stdio::null()))?;
        podman.pull(&registry.image)?;
        let theirs = podman.run_true(&registry.image)?;
        let words: Vec<_> =
            [theirs.get_program()].into_iter().chain(theirs.get_args()).map(|word| word.to_str()).collect();
        let variables: serde_json::Map<_, _> = theirs
            .get_envs()
            .map(|(name, value)| (name.display().to_string(), json!(value.and_then(|it| it.to_str()))))
            .collect();
        let theirs =
            contestant(&python, "podman run --rm, from Python", json!(["spawn", words, variables, podman.0.path]));
        Ok(Comparison::new(contestant(&python, "create, run and remove", json!(["whole_life", registry.image])))
            .beside(theirs.target(0.1))
            .pausing(Duration::from_millis(50))
            .keeping(podman))
    })
}
