//! The guest agent: the process that does, as root in the guest, what a checkpoint and a restore need.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::time::Duration;

use chock_confine::Result;
use chock_confine::process::{self, Namespaces};
use chock_confine::sys;
use chock_keeper::streams::Streams;
use chock_wire::agent::{DONE, Freshness, PORT, REQUEST_BYTES, Request};
use rustix::time::{ClockId, clock_settime};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Sets the clock, and makes every later random number depend on the host's seed. The kernel cannot tell by itself that
/// it runs from saved memory.
pub(crate) fn refresh(Freshness { since_epoch, seed }: &Freshness) -> io::Result<()> {
    sys::reseed_kernel(&File::open("/dev/urandom")?, seed)?;
    Ok(clock_settime(ClockId::Realtime, (*since_epoch).try_into().map_err(io::Error::other)?)?)
}

/// Forks the guest agent, which runs until the guest ends.
pub(crate) fn start(disk: &'static str, cgroups: &'static str) -> Result<()> {
    let serve = || {
        loop {
            match Streams::Vsock.open(PORT) {
                Ok(stream) => _ = answer_requests(stream.into(), disk, cgroups),
                Err(_) => std::thread::sleep(PAUSE_AFTER_FAILURE),
            }
        }
    };
    process::fork(Namespaces::empty(), serve).map(drop)
}

/// Only calls are in a cgroup beneath the top one. Once this has returned, a frozen process runs no further instruction
/// of its own, so there is no need to wait until each has come to rest.
fn set_frozen(cgroups: &str, is_frozen: bool) -> io::Result<()> {
    for entry in fs::read_dir(cgroups)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            fs::write(entry.path().join("cgroup.freeze"), if is_frozen { "1" } else { "0" })?;
        }
    }
    Ok(())
}

/// Until the stream is lost, as it is in a restore.
fn answer_requests(mut stream: File, disk: &str, cgroups: &str) -> io::Result<()> {
    let mut request = [0; REQUEST_BYTES];
    loop {
        stream.read_exact(&mut request)?;
        let request = Request::from_bytes(&request).ok_or(io::ErrorKind::InvalidData)?;
        match &request {
            Request::Freeze => rustix::fs::syncfs(File::open(disk)?)?,
            Request::Thaw => {}
            Request::Refresh(freshness) => refresh(freshness)?,
        }
        set_frozen(cgroups, matches!(request, Request::Freeze))?;
        stream.write_all(&[DONE])?;
    }
}
