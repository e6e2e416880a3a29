//! The socket between the keeper and one watching thread.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use chock_confine::proc_files::ProcFiles;
use chock_wire::{CallId, packet};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const MAX_MESSAGE_BYTES: usize = 32;
/// For the start of a pause, news is left to gather, so that short calls do not each wake the thread twice.
const GATHERING: Duration = Duration::from_millis(10);

/// What the keeper tells a thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    pub latest_call: CallId,
    pub is_busy: bool,
}

/// What a thread tells the keeper.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Verdict {
    /// The changes have grown past the cap. A call that started after this one is not to blame.
    OverDisk { latest_call: CallId },
    /// This process, as the keeper numbers it, has the most of the memory that is over the cap.
    OverMemory { process: i32 },
}

pub fn send(socket: &OwnedFd, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    packet::send(socket, &postcard::to_stdvec(message).map_err(io::Error::other)?, descriptors)
}

pub fn receive<T: DeserializeOwned>(socket: &OwnedFd) -> io::Result<(T, Vec<OwnedFd>)> {
    match packet::receive(socket, &mut [0; MAX_MESSAGE_BYTES])? {
        ([], _) => Err(io::Error::other("the other side has ended")),
        (bytes, descriptors) => Ok((postcard::from_bytes(bytes).map_err(io::Error::other)?, descriptors)),
    }
}

/// A thread's end. Its methods fail once the keeper has gone.
pub struct Line {
    socket: OwnedFd,
    proc: OwnedFd,
    pub scratch: Option<OwnedFd>,
    activity: Cell<Activity>,
}

impl Line {
    /// Waits until the keeper has built the sandbox.
    pub fn open(socket: OwnedFd) -> io::Result<Self> {
        let (activity, shown) = receive(&socket)?;
        let mut shown = shown.into_iter();
        let proc = shown.next().ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { socket, proc, scratch: shown.next(), activity: Cell::new(activity) })
    }

    /// The sandbox's own /proc.
    pub fn proc(&self) -> ProcFiles<'_> {
        ProcFiles::at(self.proc.as_fd())
    }

    pub fn activity(&self) -> Activity {
        self.activity.get()
    }

    /// Waits for that long, or with `None` for ever, unless the keeper has news first. News ends a timed wait only
    /// after [`GATHERING`].
    pub fn wait(&self, time: Option<Duration>) -> io::Result<()> {
        let gathering = time.unwrap_or_default().min(GATHERING);
        if !gathering.is_zero() {
            // This still returns at once if the keeper goes.
            let hang_up = &mut [PollFd::new(&self.socket, PollFlags::empty())];
            retry_on_intr(|| poll(hang_up, Timespec::try_from(gathering).ok().as_ref()))?;
        }
        let mut timeout = time.and_then(|time| Timespec::try_from(time - gathering).ok());
        while retry_on_intr(|| poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], timeout.as_ref()))? > 0 {
            self.activity.set(receive(&self.socket)?.0);
            timeout = Some(Timespec::default());
        }
        Ok(())
    }

    pub fn report(&self, verdict: Verdict) -> io::Result<()> {
        send(&self.socket, &verdict, &[])
    }
}
