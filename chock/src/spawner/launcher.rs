//! A process that the spawner has forked for a sandbox.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, pidfd_send_signal};

/// Its pidfd. Dropping it ends the process and all beneath it, and waits until they have gone.
#[derive(Debug)]
pub struct Launcher(pub(super) OwnedFd);

impl Launcher {
    /// The launcher kills its child and clears up before it ends.
    pub fn kill(&self) {
        _ = pidfd_send_signal(&self.0, Signal::TERM);
        // A launcher that someone has stopped would never act on the first signal.
        _ = pidfd_send_signal(&self.0, Signal::CONT);
    }

    pub fn wait(&self) {
        _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None));
    }

    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }
}

/// Readable once it has ended.
impl AsFd for Launcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.kill();
        self.wait();
    }
}
