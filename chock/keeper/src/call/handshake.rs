//! What a call's PID 1 and its command tell the keeper. The socket closes at exec, so the workload never has it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use chock_confine::Error;
use chock_confine::call::Profile;
use chock_confine::seccomp::Listener;
use chock_wire::{Failure, How, packet};
use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};

use crate::control::to_failure;

const MAX_REPORT_BYTES: usize = 16 * 1024;
/// How much of each end of a long message is kept. It starts with the operation, and ends with the cause.
const MESSAGE_END_BYTES: usize = 2048;

/// Where a command is. Namespaces are known by their inodes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Place {
    pub pid_namespace: u64,
    pub cgroup_namespace: u64,
    pub pid: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// Every layer is on. The filter's listener, if it has one, comes with this, and the command waits for its request.
    Confined(Place),
    Failed(Failure),
    /// The command has ended. A PID 1 of its own has by now killed so many other processes.
    Ended {
        how: How,
        killed_processes: u32,
    },
}

impl From<Error> for Report {
    /// The message may quote what a caller gave, so it is cut to fit a packet.
    fn from(error: Error) -> Self {
        let mut failure = to_failure(&error);
        let message = &mut failure.message;
        let start = message.floor_char_boundary(MESSAGE_END_BYTES);
        let end = message.ceil_char_boundary(message.len().saturating_sub(MESSAGE_END_BYTES));
        if start < end {
            message.replace_range(start..end, "...");
        }
        Self::Failed(failure)
    }
}

/// With a plain `send`, which no tracer takes for the workload's.
pub fn send(socket: &OwnedFd, report: &Report) -> io::Result<()> {
    let report = postcard::to_stdvec(report).map_err(io::Error::other)?;
    rustix::io::retry_on_intr(|| rustix::net::send(socket, &report, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Sends [`Report::Confined`], which no filter may hold up.
pub fn hand_over(socket: &OwnedFd, place: Place, listener: Option<Listener>, profile: &Profile) -> io::Result<()> {
    let Some(listener) = listener else { return send(socket, &Report::Confined(place)) };
    let report = postcard::to_stdvec(&Report::Confined(place)).map_err(io::Error::other)?;
    profile.hand_over(listener, socket.as_fd(), &report)
}

/// `None` once the call's processes have all closed their end.
pub fn receive(socket: &OwnedFd) -> io::Result<Option<(Report, Option<OwnedFd>)>> {
    match packet::receive(socket, &mut [0; MAX_REPORT_BYTES]) {
        Ok(([], _)) => Ok(None),
        Ok((bytes, mut descriptors)) => {
            Ok(Some((postcard::from_bytes(bytes).map_err(io::Error::other)?, descriptors.pop())))
        }
        Err(error) if error.kind() == io::ErrorKind::ConnectionReset => Ok(None),
        Err(error) => Err(error),
    }
}
