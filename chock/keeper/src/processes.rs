//! Finding a call's processes. Each call has a cgroup namespace of its own, which no process can leave, so that
//! namespace marks them even where calls share all the others.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;

use chock_confine::proc_files::PROC;
use chock_wire::{CallId, ProcessInfo};
use rustix::process::{Pid, Signal, kill_process};

/// With these two, the list fits in one message.
const MAX_LISTED: usize = 2000;
const MAX_ARGUMENT_BYTES: u64 = 256;

/// The inode of a process's cgroup namespace. Chock's own processes are closed to this look.
fn mark_of(process: Pid) -> Option<u64> {
    let of_thread = |thread: Pid| Some(rustix::fs::stat(format!("/proc/{thread}/ns/cgroup")).ok()?.st_ino);
    // A first thread that has exited has no namespaces, while the others go on.
    of_thread(process).or_else(|| PROC.threads(process).into_iter().find_map(of_thread))
}

pub fn is_any_marked(mark: u64) -> bool {
    PROC.processes().into_iter().any(|process| mark_of(process) == Some(mark))
}

/// Kills every process that has the mark. A killed one can fork no more, so this ends.
pub fn kill_marked(mark: u64) {
    let mut killed = HashSet::new();
    loop {
        let before = killed.len();
        for process in PROC.processes() {
            if mark_of(process) == Some(mark) && killed.insert(process) {
                _ = kill_process(process, Signal::KILL);
            }
        }
        if killed.len() == before {
            return;
        }
    }
}

fn watches_files(process: Pid) -> bool {
    let descriptors = std::fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    descriptors.filter_map(|entry| entry.path().read_link().ok()).any(|file| file.as_os_str() == "anon_inode:inotify")
}

/// `calls` has each call's number by its mark.
pub fn list(calls: &BTreeMap<u64, CallId>) -> Vec<ProcessInfo> {
    let describe = |process: Pid| {
        let call = *calls.get(&mark_of(process)?)?;
        let pid = PROC.status(process)?.nstgid?.last()?.unsigned_abs();
        let mut arguments = Vec::new();
        PROC.open(&format!("{process}/cmdline"))?.take(MAX_ARGUMENT_BYTES).read_to_end(&mut arguments).ok()?;
        Some(ProcessInfo { call, pid, arguments, watches_files: watches_files(process) })
    };
    PROC.processes().into_iter().filter_map(describe).take(MAX_LISTED).collect()
}
