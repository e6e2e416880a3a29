//! What the tracers cost: the syscall tracer for an open, beside strace, and each tracer for a compile.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use chock::{Policy, Sandbox};
use chock_bench::{Bench, Comparison, Contestant, Place, Project, run_to_end};

/// So many that a time in milliseconds reads as tenths of a microsecond for each.
const OPENS: usize = 10_000;
/// Makes this program the workload.
const OPEN_MANY: &str = "open-many";

fn main() -> Result<()> {
    if std::env::args().nth(1).as_deref() == Some(OPEN_MANY) {
        let file = std::env::current_dir()?.join("0");
        return Ok((0..OPENS).try_for_each(|_| File::open(&file).map(drop))?);
    }
    chock::init()?;
    let mut bench = Bench::from_arguments();
    bench.compare("trace/open", Place::Host, opens)?;
    bench.compare("trace/native_compile", Place::Host, native_compile)?;
    bench.compare("trace/compile", Place::Guest, compile)
}

fn timed(mut act: impl FnMut() -> Result<()>) -> Result<Duration> {
    let began = Instant::now();
    act().map(|()| began.elapsed())
}

fn sandbox(project: &Project, driver: &str, trace: &str) -> Result<Sandbox> {
    let policy = Policy::builder().set("project", &project.path).set("driver", driver).set("trace", trace);
    Ok(Sandbox::start(&policy.set("memory", "512m").load()?)?)
}

/// It returns once the log has every record of the call.
fn call(sandbox: &Sandbox, program: &str, arguments: &[&str]) -> Result<()> {
    let output = sandbox.command(program).args(arguments).output()?;
    ensure!(output.exit.success(), "the call failed: {output:?}");
    Ok(())
}

/// Each contestant runs the workload with and without its tracer, and reports the difference. Both write a log.
fn opens() -> Result<Comparison<'static>> {
    let project = Project::new()?;
    let workload = project.path.join("workload");
    fs::copy(std::env::current_exe()?, &workload)?;

    let (traced, untraced) = (sandbox(&project, "native", "syscall")?, sandbox(&project, "native", "off")?);
    let chock = Contestant::self_timed(format!("what --trace syscall adds to {OPENS} opens"), move || {
        let [with, without] = [&traced, &untraced].map(|sandbox| timed(|| call(sandbox, "./workload", &[OPEN_MANY])));
        Ok(with?.saturating_sub(without?))
    });

    let (mut traced, mut bare) = (Command::new("strace"), Command::new(&workload));
    traced.args(["-f", "--seccomp-bpf", "-e", "trace=openat", "-o", "../strace.log"]).arg(&workload);
    let strace = Contestant::self_timed("what strace -f --seccomp-bpf adds", {
        for command in [&mut traced, &mut bare] {
            command.arg(OPEN_MANY).current_dir(&project.path);
        }
        move || Ok(timed(|| run_to_end(&mut traced))?.saturating_sub(timed(|| run_to_end(&mut bare))?))
    });
    Ok(Comparison::new(chock).beside(strace.target(0.25)).keeping(project))
}

/// BLAKE3's C library, which comes with a crate that chock depends on.
fn real_sources() -> Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    let metadata = cargo.args(["metadata", "--format-version=1", "--filter-platform=host-tuple"]).output()?;
    ensure!(metadata.status.success(), "cargo metadata failed: {}", String::from_utf8_lossy(&metadata.stderr));
    let metadata: serde_json::Value = serde_json::from_slice(&metadata.stdout)?;
    let package = metadata["packages"].as_array().into_iter().flatten().find(|package| package["name"] == "blake3");
    let manifest = package.and_then(|package| package["manifest_path"].as_str()).context("find blake3's sources")?;
    Ok(PathBuf::from(manifest).with_file_name("c"))
}

/// Every layer and the tracer, against nothing at all.
fn native_compile() -> Result<Comparison<'static>> {
    let project = Project::new()?;
    run_to_end(Command::new("cp").arg("-R").arg(real_sources()?.join(".")).arg(&project.path))?;
    let line = "-O2 -shared -fPIC -o library.so blake3.c blake3_dispatch.c blake3_portable.c blake3_sse2.c";
    let arguments: Vec<_> = line.split(' ').collect();
    // An output in the overlay's lower layer would change it under the sandbox.
    let (bare_project, mut bare) = (Project::new()?, Command::new("gcc"));
    run_to_end(Command::new("cp").arg("-R").arg(project.path.join(".")).arg(&bare_project.path))?;
    bare.args(&arguments).current_dir(&bare_project.path);
    let traced = sandbox(&project, "native", "syscall")?;
    let chock = Contestant::new("gcc -O2 on native, trace syscall", move || call(&traced, "gcc", &arguments));
    let bare = Contestant::command("gcc -O2 unconfined", bare);
    Ok(Comparison::new(chock).beside(bare.target(1.05)).keeping(project).keeping(bare_project))
}

/// In two guests, since the programs of a tracer on the host would also run for the untraced call.
fn compile() -> Result<Comparison<'static>> {
    let project = Project::new()?;
    let headers =
        ["stdio", "stdlib", "string", "math", "pthread", "signal"].map(|name| format!("#include <{name}.h>\n"));
    let functions: String = (1..=8)
        .map(|n| {
            format!("int f{n}(char *s) {{ int h = {n}; while (*s) h = h * 31 + *s++; return printf(\"%d\", h); }}\n")
        })
        .collect();
    fs::write(
        project.path.join("main.c"),
        headers.concat() + &functions + "int main(int n, char **a) { return f1(*a); }\n",
    )?;
    let [traced, untraced] = ["ebpf", "off"].map(|trace| {
        let sandbox = sandbox(&project, "microvm", trace)?;
        let name = format!("gcc -O2 in a guest, trace {trace}");
        anyhow::Ok(Contestant::new(name, move || call(&sandbox, "gcc", &["-O2", "-o", "/tmp/main", "main.c"])))
    });
    Ok(Comparison::new(traced?).beside(untraced?.target(1.05)).keeping(project))
}
