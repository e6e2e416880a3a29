//! What the broker needs from the program that it runs in.

use std::os::fd::OwnedFd;
use std::task::Poll;
use std::time::Duration;

use crate::{Caller, Certificates, Decision};

pub trait Supervisor: Send + Sync {
    /// Writes a decision to the log, and returns whether it is there.
    fn report(&self, decision: &Decision) -> bool;

    /// Whose connection has the relay's `tag`. It is asked again for as long as it answers `Pending`, as the tracer's
    /// event may still be on its way.
    fn identify(&self, _tag: Option<u32>, _waited: Duration) -> Poll<Option<Caller>> {
        Poll::Ready(None)
    }

    /// What to derive the secrets' placeholders from, where a program may have stored them in a home directory that lasts.
    fn placeholder_seed(&self) -> Option<&str> {
        None
    }

    /// What a secret's source takes in place of this process's variable of that name.
    fn given_variable(&self, _name: &str) -> Option<&str> {
        None
    }

    /// The certificates that the sandbox's processes trust already, if it goes on from another's memory.
    fn inherited_certificates(&self) -> Option<Certificates> {
        None
    }

    /// Starts a jailed process that calls [`worker::run`](crate::worker::run) with `control`. Dropping the returned value
    /// must end that process.
    fn start_worker(&self, control: OwnedFd) -> Result<Box<dyn Send + Sync>, String>;

    /// The worker could not start, has died or has broken the protocol, and the sandbox must end. `cause` may hold the
    /// worker's own words, which are not to be trusted.
    fn worker_failed(&self, cause: &str);
}
