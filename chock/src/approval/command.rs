//! An approver that is a command on the host.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::event::PollFlags;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

use super::{MAX_ANSWER_BYTES, Patience};

/// It runs in `/`, so that a relative path picks up nothing of the project.
fn start(line: &str, question: &[u8]) -> io::Result<Child> {
    // A file, so that an approver that does not read its question cannot stall the writing.
    let mut input = File::from(memfd_create("question", MemfdFlags::CLOEXEC)?);
    input.write_all(question)?;
    input.rewind()?;
    let mut shell = Command::new("/bin/sh");
    chock_confine::sys::unblock_signals_in(&mut shell);
    shell.args(["-c", line]).current_dir("/").stdin(input).stdout(Stdio::piped()).process_group(0).spawn()
}

pub(super) fn ask(line: &str, question: &[u8], patience: &Patience) -> Result<Vec<u8>, String> {
    let failed = |error: io::Error| format!("cannot run the approver: {error}");
    let mut child = start(line, question).map_err(failed)?;
    let pid = Pid::from_child(&child);
    let ended = pidfd_open(pid, PidfdFlags::empty()).map_err(|errno| failed(errno.into()));
    let ended = ended.and_then(|ended| patience.wait_for(ended, PollFlags::IN));
    if ended.is_err() {
        _ = kill_process_group(pid, Signal::KILL);
        _ = child.kill();
    }
    let output = child.stdout.take();
    let status = child.wait().map_err(failed)?;
    ended?;
    if !status.success() {
        return Err(format!("the approver failed with {status}"));
    }
    let mut answer = Vec::new();
    // Something that the approver left running may hold the pipe open.
    if let Some(output) = output.filter(|output| rustix::io::ioctl_fionbio(output, true).is_ok()) {
        _ = output.take(MAX_ANSWER_BYTES).read_to_end(&mut answer);
    }
    Ok(answer)
}
