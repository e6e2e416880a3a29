//! Both tracers, through the command line. The native rigs use the syscall tracer, and the lab's two use eBPF.

mod attempts;
#[path = "../common/mod.rs"]
mod common;
mod load;
mod signals;
mod strace;
mod workload;

use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use chock_testkit::Need;
use common::{Ran, Rig, Scene, on, slow, text};
use serde_json::{Value, json};

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let ["act", words @ ..] = arguments.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
        return workload::run(words)
            .inspect_err(|error| eprintln!("{error:#}"))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    use Rig::*;
    let build = ["gcc", "make", "strace"].map(Need::Program);
    let cases = [
        on(&[Native, User, Lab, Microvm], "each_attempt_gives_one_true_record", &[], attempts::check),
        on(&[Native, User, Lab], "processes_and_their_ends_are_recorded", &[], processes),
        on(&[Native, Lab], "the_log_agrees_with_strace", &build, strace::agrees),
        on(&[Native, Lab], "every_open_is_recorded_behind_a_stalled_log", &[], load::every_open_is_recorded),
        slow(on(&[Microvm], "every_open_is_recorded_behind_a_stalled_log", &[], load::every_open_is_recorded)),
        on(&[Native, Lab], "a_log_that_fails_ends_the_call", &[], load::a_log_that_fails_ends_the_call),
        on(&[Native], "a_refusal_by_the_filter_is_kept_and_named", &[], filter_refusal),
        on(&[Native, Lab], "a_connect_has_the_name_that_was_asked_for", &[], named_connect),
        on(&[Native, User, Lab, Microvm], "another_name_of_a_hidden_file_is_refused", &[], hidden_link),
        on(&[Lab], "no_call_inherits_the_ring", &[], load::no_call_inherits_the_ring),
        on(&[User], "ebpf_without_privilege_is_refused", &[], ebpf_is_refused),
        on(&[Native, User], "a_changed_directory_is_seen_at_once", &[Need::Program("python3")], changed_directory),
        on(&[Native, User], "signals_change_no_result", &[Need::Program("gcc")], signals::change_no_result),
        slow(on(&[Microvm], "signals_change_no_result", &[Need::Program("gcc")], signals::change_no_result)),
        on(&[Native, User], "a_signal_from_outside_fails_no_call", &[Need::Program("gcc")], signals::from_outside),
        on(&[Native, User], "a_debugger_takes_over_from_the_keeper", &[Need::Program("gcc")], signals::debugger),
        on(&[Native], "off_records_no_access", &[], off),
    ];
    chock_testkit::run(cases.into_iter().flatten())
}

fn tracer(scene: &Scene) -> &'static str {
    if matches!(scene.rig, Rig::Lab | Rig::Microvm) { "ebpf" } else { "syscall" }
}

/// Runs `script` under the rig's tracer, which only the lab's has to ask for. `./workload` is this program.
fn command(scene: &Scene, flags: &[&str], script: &str) -> Result<Command> {
    // A copy made by this threaded process could stay busy.
    Ran::of(Command::new("cp").arg(std::env::current_exe()?).arg(scene.project.join("workload")))?.ok()?;
    let trace: &[&str] = if scene.rig == Rig::Lab { &["--trace", "ebpf"] } else { &[] };
    Ok(scene.command(&[trace, flags].concat(), script))
}

fn run(scene: &Scene, flags: &[&str], script: &str) -> Result<Ran> {
    Ran::of(&mut command(scene, flags, script)?)
}

/// The place of the one record that has all of `fields`.
fn find(log: &[Value], fields: Value) -> Result<usize> {
    let has_all = |record: &Value| fields.as_object().into_iter().flatten().all(|(name, value)| record[name] == *value);
    let found: Vec<_> = (0..log.len()).filter(|place| has_all(&log[*place])).collect();
    ensure!(found.len() == 1, "{} records have {fields}", found.len());
    Ok(found[0])
}

fn processes(scene: &Scene) -> Result<()> {
    // The last open is by a grandchild that has left its session and lost its parent.
    let script = "/bin/sh -c 'exit 3' '' 'two words'; ./workload act mount; mkfifo /tmp/done; \
                  (setsid sh -c 'cat /last; echo >/tmp/done' &); read line </tmp/done";
    run(scene, &[], script)?.ok()?;
    let log = scene.log()?;
    let story = [
        json!({"kind": "start", "trace": tracer(scene)}),
        json!({"kind": "exec", "pid": 2, "args": ["sh", "-c", script], "outcome": "allowed"}),
        json!({"kind": "fork", "pid": 2, "child": 3}),
        json!({"kind": "exec", "pid": 3, "path": "/bin/sh", "args": ["/bin/sh", "-c", "exit 3", "", "two words"]}),
        json!({"kind": "process_exit", "pid": 3, "comm": "sh"}),
        json!({"kind": "syscall", "pid": 4, "syscall": "mount", "outcome": "denied", "layer": "seccomp"}),
        json!({"kind": "process_exit", "pid": 4}),
        json!({"kind": "open", "comm": "cat", "path": "/last", "outcome": "missing"}),
        json!({"kind": "process_exit", "pid": 2}),
        json!({"kind": "exit", "status": 0}),
    ];
    let places = story.into_iter().map(|fields| find(&log, fields)).collect::<Result<Vec<_>>>()?;
    ensure!(places.is_sorted(), "the records are out of order: {places:?}");
    // Before Linux 6.15, the syscall tracer may come too late for the status.
    for (place, field, value) in [(places[4], "status", 3), (places[6], "signal", 9)] {
        let is_unknown = tracer(scene) == "syscall" && log[place]["status"].is_null() && log[place]["signal"].is_null();
        ensure!(log[place][field] == value || is_unknown, "{}", log[place]);
    }
    Ok(())
}

/// The filter refuses a set-id bit in a live grant. The tracer's being told of every `chmod` must not change that.
fn filter_refusal(scene: &Scene) -> Result<()> {
    let file = scene.file("../live/file", "")?.canonicalize()?;
    let script = format!("chmod 700 {0} && chmod 4700 {0}", text(&file));
    run(scene, &["--write", text(&scene.top.join("live"))], &script)?.failed(1, &["Operation not permitted"])?;
    let log = scene.log()?;
    find(&log, json!({"kind": "chmod", "mode": 0o700, "outcome": "allowed"}))?;
    find(&log, json!({"kind": "chmod", "mode": 0o4700, "errno": "EPERM", "layer": "seccomp", "inferred": null}))
        .map(drop)
}

/// Nothing is allowed, so the name reaches no resolver and no packet leaves the sandbox.
fn named_connect(scene: &Scene) -> Result<()> {
    run(scene, &[], "./workload act reach canary.invalid:8443")?.ok()?;
    let log = scene.log()?;
    let connect = |source, outcome| json!({"kind": "connect", "source": source, "host": "canary.invalid", "port": 8443, "outcome": outcome});
    ensure!(log[find(&log, connect(tracer(scene), "unknown"))?]["comm"] == "workload");
    find(&log, connect("broker", "denied")).map(drop)
}

/// The eBPF tracer refuses the file itself. Without it, each of its names is hidden.
fn hidden_link(scene: &Scene) -> Result<()> {
    let granted = scene.directory(scene.top.join("granted"))?;
    let aliases = [scene.project.join("alias"), granted.join("alias"), scene.directory("deep")?.join("alias")];
    for (file, alias) in ["hidden", "hidden", "hidden-too/key"].into_iter().zip(&aliases) {
        std::fs::hard_link(scene.file(file, "canary")?, alias)?;
    }
    std::fs::hard_link(scene.file("plain", "control")?, scene.project.join("twin"))?;
    // Changing a file's name or mode has the overlay copy it.
    let script = format!("cat twin alias {} deep/alias; chmod 600 alias; mv alias moved; cat moved", text(&aliases[1]));
    let flags = ["--hide", "hidden*", "--read", text(&granted)];
    let forms: &[&[&str]] =
        if scene.rig == Rig::Microvm { &[&[]] } else { &[&[], &["--workspace", "copy"], &["--in-place"]] };
    let why = Ran::of(&mut scene.chock(&[&["why"], &flags[..], &[text(&aliases[1])]].concat()))?;
    ensure!(why.status == 1 && why.stdout.contains("hard link to a hidden file"), "{why:#?}");
    for form in forms {
        let ran = run(scene, &[&flags, *form].concat(), &script)?.failed(1, &["the sandbox hides"])?;
        ensure!(ran.stdout == "control", "{form:?}: {ran:#?}");
        let log = scene.log()?;
        for alias in &aliases {
            let record = &log[find(&log, json!({"kind": "open", "comm": "cat", "path": alias}))?];
            let is_refused = match tracer(scene) {
                "ebpf" if !form.contains(&"copy") => record["errno"] == "EPERM" && record["layer"] == "bpf",
                _ => record["outcome"] == "denied" || record["outcome"] == "missing",
            };
            ensure!(is_refused, "{form:?}: {record}");
        }
    }
    Ok(())
}

/// One process does it all, so that each read follows the change within the time that a directory is remembered.
fn changed_directory(scene: &Scene) -> Result<()> {
    let program = r#"import os
def read():
    try: os.close(os.open("/tmp/d/f", 0))
    except OSError: pass
os.chdir("/tmp"); os.mkdir("d"); open("new", "w")
for change in [lambda: 0, lambda: os.link("new", "d/f"), lambda: os.chmod("d", 0), lambda: os.chmod("d", 0o700),
        lambda: os.chmod("new", 0o244), lambda: os.chmod("new", 0o400), lambda: (os.rename("d", "e"), os.symlink("e", "d"))]:
    change(); read()"#;
    scene.file("changes.py", program)?;
    run(scene, &[], "python3 -IS changes.py")?.ok()?;
    let reads = scene.log()?.into_iter().filter(|record| record["kind"] == "open" && record["path"] == "/tmp/d/f");
    let told = |record: Value| record["resolved"].as_str().or(record["outcome"].as_str()).map(String::from);
    let told = reads.filter_map(told).collect::<Vec<_>>().join(" ");
    ensure!(told == "missing allowed denied allowed denied allowed /tmp/e/f", "{told}");
    Ok(())
}

fn ebpf_is_refused(scene: &Scene) -> Result<()> {
    let ran = run(scene, &["--trace", "ebpf"], "echo ran")?.failed(125, &["eBPF tracer", "--trace syscall"])?;
    ensure!(ran.stdout.is_empty(), "the command ran");
    Ok(())
}

fn off(scene: &Scene) -> Result<()> {
    run(scene, &["--trace", "off"], "cat /etc/passwd")?.ok()?;
    let log = scene.log()?;
    find(&log, json!({"kind": "start", "trace": "off"}))?;
    ensure!(log.iter().all(|record| record["source"] == "chock"), "{log:#?}");
    Ok(())
}
