//! Forking a child into new namespaces, and waiting for it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use nix::sched::CloneFlags as Namespaces;
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use crate::cgroup::{Birth, Birthplace};
use crate::{During, Layer, Result, sys};

/// The status of a child whose body panicked.
const PANICKED: i32 = 125;

pub(crate) const USER_NAMESPACE_REMEDY: &str = "this host restricts user namespaces; `chock doctor` gives the fix";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Exited(i32),
    Signalled(i32),
}

#[derive(Debug)]
pub struct Child {
    pub pid: Pid,
    pidfd: OwnedFd,
}

/// Runs `body` in a forked child, which exits with what it returns. Fails if this process has a second thread.
pub fn fork(namespaces: Namespaces, body: impl FnOnce() -> i32) -> Result<Child> {
    fork_into(namespaces, None, |_| body())
}

/// The same, in a cgroup if the kernel lets it. A container's filter may refuse the system call that this takes.
pub fn fork_into(
    namespaces: Namespaces,
    birthplace: Option<Birthplace>,
    body: impl FnOnce(Birth) -> i32,
) -> Result<Child> {
    let born = birthplace.and_then(|group| sys::clone(namespaces, Some(group.as_fd())).ok());
    let birth = if born.is_some() { Birth::InTheGroup } else { Birth::Outside };
    let cloned = born.map_or_else(|| sys::clone(namespaces, None), Ok);
    let cloned = if namespaces.is_empty() {
        cloned.during(Layer::Process, "fork")
    } else {
        cloned.during(Layer::Namespaces, "create namespaces").map_err(|error| match error.errno() {
            Some(libc::EPERM | libc::EACCES | libc::ENOSPC | libc::EINVAL) => error.remedy(USER_NAMESPACE_REMEDY),
            _ => error,
        })
    };
    match cloned? {
        Some((pid, pidfd)) => Ok(Child { pid, pidfd }),
        None => sys::exit(catch_unwind(AssertUnwindSafe(|| body(birth))).unwrap_or(PANICKED)),
    }
}

/// Has the kernel kill this process when its parent ends. A change of user id undoes it.
pub fn die_with_parent() -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
        .during(Layer::Process, "tie a process to its parent")
}

impl Child {
    #[cfg(test)]
    pub(crate) fn of(pid: Pid) -> rustix::io::Result<Self> {
        Ok(Self { pid, pidfd: rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty())? })
    }

    /// A child that has already ended needs no signal, so there is no error to report.
    pub fn signal(&self, signal: Signal) {
        _ = rustix::process::pidfd_send_signal(&self.pidfd, signal);
    }

    /// Waits for the child, and kills it if this process is sent any signal first. Signals must be blocked.
    pub fn watch_over(&self) -> Result<Status> {
        loop {
            match sys::wait_for_signal() {
                Ok((libc::SIGCHLD, _)) if self.has_ended() => return self.wait(),
                Ok((libc::SIGCHLD | libc::SIGPIPE | libc::SIGCONT, _)) => {}
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
                _ => {
                    self.signal(Signal::KILL);
                    return self.wait();
                }
            }
        }
    }

    pub fn has_ended(&self) -> bool {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        !matches!(rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), peek), Ok(None))
    }

    pub fn wait(&self) -> Result<Status> {
        let status =
            retry_on_intr(|| rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED))
                .and_then(|status| status.ok_or(rustix::io::Errno::CHILD))
                .during(Layer::Process, "wait for a child")?;
        let signalled = status.terminating_signal().map(Status::Signalled);
        Ok(signalled.unwrap_or(Status::Exited(status.exit_status().unwrap_or(PANICKED))))
    }
}

/// Readable once the child has ended.
impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}
