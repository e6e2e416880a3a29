//! The supervisor's end of the stream to the guest agent.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use chock_common::{Context as _, lock};
use chock_wire::agent::{DONE, Request};

use crate::driver::interface::scaled;
use crate::error::{Error, Result};
use crate::spawner::Launcher;

const ANSWER: Duration = Duration::from_secs(120);
/// How often to look whether the sandbox has ended, while its agent has not connected.
const LOOK: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub struct Agent {
    stream: Mutex<Option<UnixStream>>,
    connected: Condvar,
}

impl Agent {
    /// The guest's end of a new stream, which replaces the last.
    pub fn accept(&self) -> Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair().doing("create a socket pair")?;
        *lock(&self.stream) = Some(ours);
        self.connected.notify_all();
        Ok(theirs.into())
    }

    /// Returns once it is done. The request is made only when it can be sent, as it may hold the time.
    pub fn ask(&self, monitor: &Launcher, purpose: &str, request: impl Fn() -> io::Result<Request>) -> Result<()> {
        let (Agent { stream, connected }, deadline) = (self, Instant::now() + scaled(ANSWER));
        let exchange = |mut stream: &UnixStream| {
            let mut answer = [0];
            stream.set_read_timeout(Some(scaled(ANSWER)))?;
            stream.set_write_timeout(Some(scaled(ANSWER)))?;
            stream.write_all(&request()?.to_bytes()?)?;
            stream.read_exact(&mut answer).map(|()| answer == [DONE])
        };
        // A stream can be one that the guest has given up on, and then another comes.
        let mut tries = 0;
        while tries < 3 && !monitor.has_ended() && Instant::now() < deadline {
            let waited = connected.wait_timeout_while(lock(stream), LOOK, |stream| stream.is_none());
            let Some(taken) = waited.unwrap_or_else(PoisonError::into_inner).0.take() else { continue };
            if exchange(&taken).is_ok_and(|is_done| is_done) {
                lock(stream).get_or_insert(taken);
                return Ok(());
            }
            tries += 1;
        }
        Err(Error::in_layer("guest", format_args!("the guest did not {purpose}")))
    }
}
