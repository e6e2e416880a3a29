//! Nothing is lost under load, and nothing runs unrecorded.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use chock_testkit::eventually;

use crate::common::processes::{descendants, outer_init};
use crate::common::{Rig, Scene, spawn_until_ready, text};
use crate::{command, tracer};

const PROCESSES: usize = 4;
/// Far less than the log of either load.
const MAX_RESIDENT_KIBIBYTES: u64 = 64 << 10;

fn opens_from_several_processes(each: usize, padding: usize) -> String {
    format!("{} wait; echo finished", format!("./workload act open {each} {padding} & ").repeat(PROCESSES))
}

fn fifo(scene: &Scene) -> Result<std::path::PathBuf> {
    let path = scene.top.join("log");
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU)?;
    Ok(path)
}

/// The process and its descendants: the supervisor, the keeper or the monitor, and a native call.
fn family(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    children.split_whitespace().flat_map(str::parse).flat_map(family).chain([pid]).collect()
}

fn status(pid: u32, key: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

/// Processor time so far, in ticks.
fn work_done(pids: &[u32]) -> u64 {
    let ticks = |pid: &u32| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        Some(stat.rsplit(')').next()?.split_whitespace().skip(11).take(2).flat_map(str::parse::<u64>).sum::<u64>())
    };
    pids.iter().filter_map(ticks).sum()
}

/// The log is a pipe that nobody reads until everything has come to rest, as behind a disk that has stalled.
pub fn every_open_is_recorded(scene: &Scene) -> Result<()> {
    // Emulation is too slow for a million. With their long name, these still fill every buffer on the way twice.
    let total = match std::env::var("CHOCK_TEST_OPENS") {
        Ok(total) => total.parse()?,
        Err(_) if tracer(scene) == "ebpf" || std::env::var_os("CHOCK_LAB").is_some() => 2_000,
        Err(_) => 1_000_000,
    };
    let padding = if total < 100_000 { 1_500 } else { 0 };
    let (log, output) = (fifo(scene)?, scene.top.join("output"));
    let mut chock =
        command(scene, &["--audit", text(&log)], &opens_from_several_processes(total / PROCESSES, padding))?;
    let mut chock = chock.stdout(File::create(&output)?).spawn()?;
    let mut lines =
        BufReader::new(File::open(&log)?).lines().map_while(Result::ok).filter(|line| line.contains("/counted\""));
    lines.next().context("the log has no open")?;

    // Chock's own processes never rest, as they watch the disk. A guest's calls show only in its monitor's time.
    let is_watched = |pid: &u32| {
        scene.rig == Rig::Microvm || fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"workload\n")
    };
    let mut last = 0;
    eventually("the sandbox waits for the log", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        let now = work_done(&family(chock.id()).into_iter().filter(is_watched).collect::<Vec<_>>());
        now <= std::mem::replace(&mut last, now) + u64::from(scene.rig == Rig::Microvm) * 20
    })?;
    ensure!(fs::read(&output)?.is_empty(), "the call ran to its end while the log was stalled");

    let (mut count, mut peak) = (1, 0);
    for _ in lines {
        count += 1;
        if count % (total / 20) == 0 {
            // A monitor's memory is its guest's.
            let pids = if scene.rig == Rig::Microvm { vec![chock.id()] } else { family(chock.id()) };
            peak = pids.into_iter().filter_map(|pid| status(pid, "VmHWM:")).fold(peak, u64::max);
        }
    }
    ensure!(chock.wait()?.success() && fs::read(&output)? == b"finished\n", "the call failed");
    ensure!(count == total, "{total} opens gave {count} records");
    ensure!((1..MAX_RESIDENT_KIBIBYTES).contains(&peak), "a process grew to {peak} KiB");
    Ok(())
}

pub fn a_log_that_fails_ends_the_call(scene: &Scene) -> Result<()> {
    let log = fifo(scene)?;
    let mut chock = command(scene, &["--audit", text(&log)], &opens_from_several_processes(1_000_000, 0))?;
    let mut chock = chock.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let is_counted = |line: &String| line.contains("/counted\"");
    BufReader::new(File::open(Path::new(&log))?).lines().map_while(Result::ok).find(is_counted).context("no open")?;

    let mut said = String::new();
    chock.stdout.take().context("no pipe")?.chain(chock.stderr.take().context("no pipe")?).read_to_string(&mut said)?;
    let status = chock.wait()?;
    ensure!(status.code() == Some(125) && said.contains("cannot write the audit log"), "{status}: {said}");
    ensure!(!said.contains("finished"), "the call went on");
    Ok(())
}

pub fn no_call_inherits_the_ring(scene: &Scene) -> Result<()> {
    let mut chock = spawn_until_ready(&mut command(scene, &[], "echo up; cat")?)?;
    let has_ring = |pid: &u32| fs::read_to_string(format!("/proc/{pid}/maps")).is_ok_and(|it| it.contains("bpf-map"));
    let keeper = outer_init(chock.id())?;
    let beneath = descendants(keeper);
    ensure!(has_ring(&keeper) && beneath.len() >= 2, "the control failed");
    ensure!(!beneath.iter().any(has_ring), "a process of the call has the ring");
    drop(chock.stdin.take());
    ensure!(chock.wait()?.success());
    Ok(())
}
