//! Keeping a process ready for the next call, so that a call costs little more than its exec.

use std::path::PathBuf;
use std::rc::Rc;

use chock_confine::Result;
use chock_policy::plan::Node;
use chock_wire::ANY_CALL;
use rustix::process::Signal;

use super::context::CallContext;
use super::shared_init::SharedInit;
use super::standby::Standby;
use crate::trace::Trace;

pub struct Supply {
    shares_processes: bool,
    shared_init: Option<Rc<SharedInit>>,
    commands_forked: u64,
    next: Option<Result<Standby>>,
}

impl Supply {
    pub fn new(shares_processes: bool) -> Self {
        Self { shares_processes, shared_init: None, commands_forked: 0, next: None }
    }

    /// A standby counts against the limits, so one with a PID 1 and namespaces of its own is made only while no call runs.
    pub fn prepare(&mut self, is_idle: bool, context: &mut CallContext<'_>, trace: &mut Trace<'_>) {
        if self.next.is_none() && (is_idle || self.shares_processes) {
            self.next = Some(self.open(context, trace));
        }
    }

    /// The one that was prepared, whatever has become of it.
    pub fn take_prepared(&mut self) -> Option<Result<Standby>> {
        self.next.take()
    }

    /// What went wrong while the sandbox was idle may be long past, so then this tries again.
    pub fn take(&mut self, context: &mut CallContext<'_>, trace: &mut Trace<'_>) -> Result<Standby> {
        match self.next.take() {
            Some(Ok(standby)) if standby.is_alive() => return Ok(standby),
            Some(Ok(standby)) => standby.discard(),
            Some(Err(_)) | None => {}
        }
        self.open(context, trace)
    }

    fn open(&mut self, context: &mut CallContext<'_>, trace: &mut Trace<'_>) -> Result<Standby> {
        if !self.shares_processes {
            return Standby::open(context, None);
        }
        let init = match &self.shared_init {
            Some(init) if !init.process.has_ended() => Rc::clone(init),
            _ => {
                self.end_shared_processes(trace)?;
                let init = Rc::new(SharedInit::start(context)?);
                trace.watch(ANY_CALL, init.pid_namespace)?;
                Rc::clone(self.shared_init.insert(init))
            }
        };
        self.commands_forked += 1;
        Standby::open(context, Some((init, self.commands_forked)))
    }

    /// Gives later calls the root that has grown to `nodes`, with new mounts at `mounted`.
    pub fn extend(&mut self, nodes: &[Node], mounted: &[PathBuf]) -> Result<()> {
        if let Some(Ok(standby)) = self.next.take() {
            standby.discard();
        }
        match &self.shared_init {
            Some(init) if !init.process.has_ended() => init.extend(nodes, mounted),
            _ => Ok(()),
        }
    }

    /// Kills every process that the calls share, and waits until they are gone.
    pub fn end_shared_processes(&mut self, trace: &mut Trace<'_>) -> Result<()> {
        let Some(init) = self.shared_init.take() else { return Ok(()) };
        init.process.signal(Signal::KILL);
        trace.restarter.tend_until_ended(&init.process);
        trace.unwatch(ANY_CALL)?;
        init.process.wait().map(drop)
    }
}
