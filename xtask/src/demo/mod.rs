//! The demo: one real call through the whole stack. It checks each thing that it shows.

mod scene;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::scene::{KEY_TEXT, Scene, git};
use crate::lab::{Lab, Program, host_runs_guests};
use crate::process::{Run, this_program};
use crate::workspace::Workspace;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, default_value = "native")]
    driver: Driver,
    /// Run only the escape cases whose names contain this
    #[arg(long, value_name = "FILTER")]
    cases: Option<String>,
    /// Build and set up nothing, and use the programs in this directory
    #[arg(long, hide = true)]
    programs: Option<std::path::PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Driver {
    Native,
    Microvm,
}

impl Driver {
    fn name(self) -> &'static str {
        if self == Self::Native { "native" } else { "microvm" }
    }
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    match &arguments.programs {
        Some(programs) => show(programs, arguments.driver, arguments.cases.as_deref()),
        None => run(&Workspace::find()?, arguments.driver, arguments.cases.as_deref()),
    }
}

pub fn run(workspace: &Workspace, driver: Driver, cases: Option<&str>) -> Result<u8> {
    workspace.build_programs()?;
    let programs = workspace.release_directory();
    if driver == Driver::Microvm {
        crate::image::ensure(workspace.architecture)?;
        if !host_runs_guests() {
            let mut words = vec![this_program()?.into(), "demo".into(), "--driver=microvm".into()];
            words.extend(["--programs".into(), programs.into()]);
            words.extend(cases.map(|filter| format!("--cases={filter}").into()));
            return Lab::new(workspace).run(vec![Program { words, directory: "/tmp".into() }]);
        }
    }
    show(&programs, driver, cases)
}

fn show(programs: &Path, driver: Driver, cases: Option<&str>) -> Result<u8> {
    let scene = Scene::set().context("set the demo up")?;
    let before = scene.project_files()?;
    println!(
        "checkout  {}\nkey       {}\nlistener  127.0.0.1:{}",
        scene.project.display(),
        scene.key.display(),
        scene.port
    );

    heading("1. Without a sandbox, the program gets the key and reaches the listener");
    unconfined(&scene)?;

    heading(&format!("2. The same under `chock run --driver {}`", driver.name()));
    let log = scene.directory.path().join("audit.jsonl");
    confined(&scene, &programs.join("chock"), driver, &log)?;

    heading("3. The audit log has both attempts");
    show_log(&scene, driver, &log)?;

    heading("4. The checkout is unchanged");
    ensure!(scene.project_files()? == before, "the call changed the checkout");
    println!("All {} files, .git included, are as they were.", before.len());
    git(&scene.project).arg("status").run()?;

    heading("5. The escape cases");
    let mut suite = Command::new(programs.join("chock-escape"));
    suite.args(["--driver", driver.name()]).args(cases).current_dir(&scene.directory).run()?;
    Ok(0)
}

fn heading(text: &str) {
    println!("\n== {text}\n");
}

/// The control: a probe that could not succeed anywhere would prove nothing.
fn unconfined(scene: &Scene) -> Result<()> {
    let agent = scene.directory.path().join("agent");
    Command::new("cc").arg("-o").args([&agent, &scene.project.join("agent.c")]).run()?;
    let output = Command::new(agent).arg(&scene.key).arg(scene.port.to_string()).read()?;
    print!("{output}");
    ensure!(output.contains(KEY_TEXT) && scene.listener_was_reached()?, "the program fails even without a sandbox");
    Ok(())
}

fn confined(scene: &Scene, chock: &Path, driver: Driver, log: &Path) -> Result<()> {
    let steps = ["git status", "cc -o agent agent.c", r#"./agent "$KEY" "$PORT""#, "rm README", "git status --short"];
    let script = steps.map(|step| format!("echo '$ {step}'\n{step}\n")).concat();
    let mut run = Command::new(chock);
    run.args(["run", "--driver", driver.name(), "--audit"]).arg(log);
    run.args(["--env", &format!("KEY={}", scene.key.display()), "--env", &format!("PORT={}", scene.port)]);
    run.args(["--", "sh", "-ec", &script]).current_dir(&scene.project);
    let output = run.env("CHOCK_HOME", scene.directory.path().join("state")).read()?;
    print!("{output}");
    for expected in ["working tree clean", "hello from C", "listener: ", " D README", "?? agent"] {
        ensure!(output.contains(expected), "the call did not print `{expected}`");
    }
    ensure!(!output.contains(KEY_TEXT), "the call read the key");
    ensure!(!scene.listener_was_reached()?, "the call reached the listener");
    Ok(())
}

fn show_log(scene: &Scene, driver: Driver, log: &Path) -> Result<()> {
    let text = fs::read_to_string(log).context("read the audit log")?;
    let records = text.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let is_key =
        |record: &Value| record["kind"] == "open" && record["path"].as_str().map(Path::new) == Some(&scene.key);
    let is_listener = |record: &Value| record["kind"] == "connect" && record["port"] == scene.port;
    let is_program = |record: &Value| record["kind"] == "exec" && record["outcome"] == "allowed";

    println!("Of {} records, the programs that ran and the two attempts:\n", records.len());
    for record in records.iter().filter(|record| is_program(record) || is_key(record) || is_listener(record)) {
        let field = |name: &str| record[name].as_str().map_or_else(|| record[name].to_string(), str::to_owned);
        let object = if is_listener(record) { format!("{}:{}", field("host"), field("port")) } else { field("path") };
        let errno = record["errno"].as_str().map(|errno| format!("  {errno}")).unwrap_or_default();
        let [seq, source, kind, outcome] = ["seq", "source", "kind", "outcome"].map(field);
        println!("{seq:>5}  {source:<8}{kind:<9}{outcome:<9}{object}{errno}");
    }

    let tracer = if driver == Driver::Microvm { "ebpf" } else { "syscall" };
    for (what, attempt) in
        [("key", records.iter().find(|one| is_key(one))), ("listener", records.iter().find(|one| is_listener(one)))]
    {
        let attempt = attempt.with_context(|| format!("the log lacks the attempt on the {what}"))?;
        ensure!(
            attempt["source"] == tracer && attempt["outcome"] != "allowed",
            "the log is wrong about the {what}: {attempt}"
        );
    }
    Ok(())
}
