//! A command's process, under every layer, that waits to be told what to run. Each serves one call.

use std::os::fd::OwnedFd;
use std::rc::Rc;

use chock_confine::process::Child;
use chock_confine::{During, Layer, Result};
use chock_wire::packet;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;

use super::context::CallContext;
use super::reaper;
use super::shared_init::SharedInit;

/// The PID 1 above a command.
pub enum Parent {
    Own(Child),
    /// With the number by which it knows the command.
    Shared(Rc<SharedInit>, u64),
}

impl Parent {
    /// It passes the signal on to the command's process group. `SIGKILL` ends a PID 1 of the call's own, and with that
    /// the kernel kills every process of the call.
    pub fn signal(&self, signal: Signal) {
        match self {
            Self::Own(reaper) => reaper.signal(signal),
            Self::Shared(init, number) => init.signal(*number, signal.as_raw()),
        }
    }
}

pub struct Standby {
    pub(super) parent: Parent,
    pub(super) handshake: OwnedFd,
}

impl Standby {
    /// Returns at once. A layer that then fails is reported to the call that takes it. With `shared`, the command is
    /// forked by that PID 1 and known by that number.
    pub fn open(context: &CallContext<'_>, shared: Option<(Rc<SharedInit>, u64)>) -> Result<Self> {
        let (handshake, inner) = packet::pair().during(Layer::Process, "create a socket pair")?;
        let parent = match shared {
            Some((init, number)) => {
                init.fork_command(number, &inner)?;
                Parent::Shared(init, number)
            }
            None => Parent::Own(chock_confine::call::fork(
                context.profile.users.is_some(),
                context.birthplace.take(),
                |birth| reaper::run(&inner, context, birth),
            )?),
        };
        Ok(Self { parent, handshake })
    }

    /// Its process may have been killed meanwhile, by the memory limit or by another call's job.
    pub fn is_alive(&self) -> bool {
        let mut polled = [PollFd::new(&self.handshake, PollFlags::empty())];
        poll(&mut polled, Some(&Timespec::default())) == Ok(0)
    }

    pub fn discard(self) {
        self.parent.signal(Signal::KILL);
        if let Parent::Own(reaper) = self.parent {
            _ = reaper.wait();
        }
    }
}
