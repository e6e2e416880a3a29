//! The inside's end of the control channel. It never blocks on a write, so the supervisor always can write.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use chock_confine::{During, Error, Layer, Result};
use chock_wire::{CHUNK_BYTES, Channel, Failure, FromKeeper, Setup, ToKeeper, link};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags};

use crate::streams::Streams;

const LAYER: Layer = Layer::Keeper;

/// An error in the form that the supervisor is told.
pub fn to_failure(error: &Error) -> Failure {
    Failure { layer: error.layer.to_string(), message: error.to_string() }
}

pub struct Control {
    pub streams: Streams,
    socket: OwnedFd,
    channel: Channel<FromKeeper, ToKeeper>,
    buffer: Vec<u8>,
}

impl Control {
    /// Connects, and says that the inside is up.
    pub fn open(streams: Streams) -> Result<Self> {
        let socket = streams.open(link::CONTROL).during(LAYER, "reach the supervisor")?;
        let mut control =
            Self { streams, socket, channel: Channel::default(), buffer: Vec::with_capacity(2 * CHUNK_BYTES) };
        control.send(&FromKeeper::Hello)?;
        Ok(control)
    }

    /// The same on the host. Without a supervisor there is nobody to tell why it failed.
    pub fn over(link: &OwnedFd) -> Option<Self> {
        Self::open(Streams::Link(link.try_clone().ok()?)).ok()
    }

    /// Queues a message for the next [`Self::write`].
    pub fn send(&mut self, message: &FromKeeper) -> Result<()> {
        self.channel.send(message).map_err(|cause| Error::new(LAYER, "write to the supervisor", cause))
    }

    pub fn next_message(&mut self) -> Result<Option<ToKeeper>> {
        self.channel.receive().map_err(|cause| Error::new(LAYER, "read from the supervisor", cause))
    }

    pub fn backlog_bytes(&self) -> usize {
        self.channel.backlog_bytes()
    }

    pub fn interest(&self) -> PollFlags {
        if self.channel.unwritten().is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT }
    }

    /// A reset cuts a guest's streams. Where the supervisor has gone instead, this fails.
    fn reconnect(&mut self) -> Result<()> {
        self.socket = self.streams.open(link::CONTROL).during(LAYER, "reach the supervisor again")?;
        self.channel.restart();
        Ok(())
    }

    /// Writes as much as the socket takes now.
    pub fn write(&mut self) -> Result<()> {
        while !self.channel.unwritten().is_empty() {
            match rustix::net::send(&self.socket, self.channel.unwritten(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) => self.channel.mark_written(count),
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(_) => self.reconnect()?,
            }
        }
        Ok(())
    }

    /// Reads what has arrived, for [`Self::next`].
    pub fn read(&mut self) -> Result<()> {
        self.buffer.clear();
        match rustix::net::recv(&self.socket, rustix::buffer::spare_capacity(&mut self.buffer), RecvFlags::DONTWAIT) {
            Ok((1.., _)) => self.channel.feed(&self.buffer),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(_) | Err(_) => self.reconnect()?,
        }
        Ok(())
    }

    fn wait_for(&self, events: PollFlags) -> Result<()> {
        retry_on_intr(|| poll(&mut [PollFd::new(&self.socket, events)], None))
            .map(drop)
            .during(LAYER, "wait for the supervisor")
    }

    pub fn wait_for_setup(&mut self) -> Result<Setup> {
        match self.wait_for_message()? {
            ToKeeper::Setup(setup) => Ok(*setup),
            _ => Err(Error::new(LAYER, "read the sandbox's plan", "the supervisor sent something else first")),
        }
    }

    fn wait_for_message(&mut self) -> Result<ToKeeper> {
        loop {
            if let Some(message) = self.next_message()? {
                return Ok(message);
            }
            self.write()?;
            self.wait_for(self.interest())?;
            self.read()?;
        }
    }

    /// Blocks until everything queued has been written.
    pub fn flush(&mut self) -> Result<()> {
        self.write()?;
        while !self.channel.unwritten().is_empty() {
            self.wait_for(PollFlags::OUT)?;
            self.write()?;
        }
        Ok(())
    }

    /// Ends the stream, and waits until the supervisor has read all of it and closed its end.
    pub fn linger(&self) {
        _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
        while matches!(rustix::io::read(&self.socket, &mut [0; 4096]), Ok(1..) | Err(Errno::INTR)) {}
    }

    /// The last word. If it cannot be said, the supervisor still sees the sandbox end.
    pub fn fail(&mut self, error: &Error) {
        if self.send(&FromKeeper::Failed(to_failure(error))).is_ok() {
            _ = self.flush();
        }
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
