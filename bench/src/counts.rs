//! Counts what a command asks of the kernel. Unlike times, these carry over from an emulator to real hardware.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use crate::run_to_end;

/// Waiting takes as many calls as the timing happens to need.
const WAITS: [&str; 5] = ["poll", "futex", "clock_nanosleep", "epoll_wait", "sched_yield"];
/// Chock starts this thread only once a run has lasted a while, so that follows the timing too.
const LATE_THREAD: &str = "PR_SET_NAME, \"chock-disk\"";

/// Runs `command` once more under strace, with every process that it starts.
pub fn count(command: &Command, user: Option<&str>) -> Result<BTreeMap<String, u64>> {
    let log = NamedTempFile::new()?;
    let mut strace = Command::new("strace");
    strace.args(["--follow-forks", "--quiet=all", "--signal=none", "--output"]).arg(log.path());
    strace.args(user.map(|user| format!("--user={user}")));
    strace.arg(command.get_program()).args(command.get_args()).env_clear();
    strace.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    if let Some(directory) = command.get_current_dir() {
        strace.current_dir(directory);
    }
    run_to_end(&mut strace)?;
    Ok(tally(&String::from_utf8_lossy(&std::fs::read(log)?)))
}

/// What a monitor holds besides its guest's memory, in KiB. The pages of its executable count.
pub fn monitor_memory(process: &str) -> Result<u64> {
    const LEAST_GUEST_KIBIBYTES: u64 = 256 << 10;
    let smaps = std::fs::read_to_string(format!("/proc/{process}/smaps"))?;
    let (mut total, mut resident, mut is_the_guests) = (0, 0, false);
    for line in smaps.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Size:", size, _] => is_the_guests |= size.parse::<u64>()? >= LEAST_GUEST_KIBIBYTES,
            ["Rss:", size, _] => resident = size.parse()?,
            // Chock's guest has its memory in many pieces. Those that are not saved pages are left out of core dumps.
            ["VmFlags:", ref flags @ ..] if !is_the_guests && !flags.contains(&"dd") => total += resident,
            [range, ..] if !range.ends_with(':') => is_the_guests = line.ends_with("pages"),
            _ => {}
        }
    }
    Ok(total)
}

/// The PSS of a process and all beneath it, in KiB.
pub fn proportional_memory(top: String) -> Result<u64> {
    let (mut left, mut total) = (vec![top], 0);
    while let Some(process) = left.pop() {
        let sums = std::fs::read_to_string(format!("/proc/{process}/smaps_rollup"))?;
        let own = sums.lines().find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next());
        total += own.context("there is no Pss")?.parse::<u64>()?;
        let children = std::fs::read_to_string(format!("/proc/{process}/task/{process}/children"))?;
        left.extend(children.split_whitespace().map(String::from));
    }
    Ok(total)
}

fn tally(log: &str) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::<String, u64>::new();
    let calls = log.lines().filter_map(|line| line.split_once(' ')?.1.trim_start().split_once('('));
    for (name, arguments) in calls.filter(|(name, _)| !name.starts_with('<') && !WAITS.contains(name)) {
        let also = match name {
            "clone" | "clone3" if arguments.contains("CLONE_THREAD") => Some("threads started"),
            "clone" | "clone3" | "fork" | "vfork" => Some("processes forked"),
            "ioctl" if arguments.contains("KVM_RUN") => Some("exits to the monitor"),
            _ => None,
        };
        for what in also.into_iter().chain(["system calls"]) {
            *counts.entry(what.into()).or_default() += 1;
        }
    }
    if let Some(threads) = counts.get_mut("threads started") {
        *threads = log.matches(LATE_THREAD).fold(*threads, |threads, _| threads.saturating_sub(1));
    }
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_counts_once_and_a_wait_not_at_all() {
        let log = "7     clone(child_stack=NULL, flags=SIGCHLD <unfinished ...>\n\
                   8     ioctl(9, KVM_RUN, 0) = 0\n\
                   7     <... clone resumed>, f(x)) = 8\n\
                   7     clone3({flags=CLONE_VM|CLONE_THREAD}, 88) = 9\n\
                   9     futex(0x1, FUTEX_WAIT, 0) = 0\n";
        let expected =
            [("exits to the monitor", 1), ("processes forked", 1), ("system calls", 3), ("threads started", 1)];
        assert_eq!(tally(log), expected.map(|(what, count)| (what.to_owned(), count)).into());
    }

    #[test]
    fn the_thread_that_only_a_slow_run_starts_is_left_out() {
        let log = "7     clone3({flags=CLONE_VM|CLONE_THREAD}, 88) = 8\n\
                   8     prctl(PR_SET_NAME, \"chock-pump\") = 0\n\
                   8     clone3({flags=CLONE_VM|CLONE_THREAD}, 88) = 9\n\
                   9     prctl(PR_SET_NAME, \"chock-disk\") = 0\n";
        assert_eq!(tally(log)["threads started"], 1);
    }
}
