//! Has a monitor save its machine. Whatever it answers can spoil only what was saved of its own guest.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use chock_common::lock;
use chock_vmm::{PageMap, Saved};
use chock_wire::packet;
use serde::de::DeserializeOwned;

use super::monitor::Request;
use crate::driver::interface::{KnownDisk, scaled};
use crate::error::{Error, Result, printable};
use crate::spawner::Launcher;

const SAVING: Duration = Duration::from_secs(600);
const STOPPING: Duration = Duration::from_secs(10);
/// The file server's table is most of it, and that is capped at a third of the guest's memory.
const MAX_ANSWER_BYTES: u64 = 1 << 30;

#[derive(Debug)]
pub struct Saver {
    pub socket: OwnedFd,
    /// The pages that the guest's memory was mapped from.
    mapped: PageMap,
    /// What its next save builds on.
    latest: Mutex<Option<PageMap>>,
}

impl Saver {
    /// `continues` is the checkpoint that the guest goes on from.
    pub fn new(socket: OwnedFd, continues: Option<PageMap>) -> Self {
        Self { socket, mapped: continues.clone().unwrap_or_default(), latest: Mutex::new(continues) }
    }

    fn ask<T: DeserializeOwned>(&self, request: Request, file: Option<&File>, time: Duration) -> io::Result<T> {
        let (ours, theirs) = UnixStream::pair()?;
        let descriptors: Vec<_> = [theirs.as_fd()].into_iter().chain(file.map(AsFd::as_fd)).collect();
        packet::send(&self.socket, &[request as u8], &descriptors)?;
        drop(theirs);
        ours.set_read_timeout(Some(scaled(time)))?;
        let mut answer = Vec::new();
        ours.take(MAX_ANSWER_BYTES).read_to_end(&mut answer)?;
        postcard::from_bytes(&answer).map_err(|_| io::Error::other("the monitor gave no answer"))
    }

    pub fn pages_in_use(&self) -> Vec<PageMap> {
        lock(&self.latest).iter().chain([&self.mapped]).cloned().collect()
    }

    pub fn save(&self, pages: &File, monitor: &Launcher) -> Result<Saved> {
        let failed = |cause| Error::in_layer("monitor", format_args!("cannot save the guest: {cause}"));
        match self.ask::<std::result::Result<Saved, String>>(Request::Save, Some(pages), SAVING) {
            Ok(Ok(saved)) => {
                *lock(&self.latest) = Some(saved.map.clone());
                Ok(saved)
            }
            Ok(Err(message)) => Err(failed(printable(&message, 1024))),
            Err(error) => {
                // With no answer, nobody knows what the monitor's next save would build on.
                monitor.kill();
                Err(failed(error.to_string()))
            }
        }
    }

    pub fn abandon(&self) -> Option<KnownDisk> {
        let latest = lock(&self.latest).clone()?;
        Some((latest.disk, self.ask::<Option<_>>(Request::Abandon, None, STOPPING).ok()??))
    }
}
