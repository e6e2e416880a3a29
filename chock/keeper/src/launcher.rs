//! The privileged start of a sandbox, and the clearing up after it.

use std::os::fd::OwnedFd;

use chock_audit::ebpf::Tracer;
use chock_confine::cgroup::Cgroup;
use chock_confine::identity::Identity;
use chock_confine::outer;
use chock_confine::{During, Layer, Result};
use chock_policy::Trace;
use chock_wire::{LikelyRoot, Outline, Setup, packet};
use rustix::process::Signal;

use crate::control::Control;
use crate::keeper::{self, Supervisor};
use crate::refresh;
pub use crate::refresh::HostChanges;
use crate::{trace, watch};

/// Runs a native sandbox to its end. Signals must be blocked; any that is sent ends the sandbox.
pub fn run_native(link: &OwnedFd, outline: Outline, likely: Option<&LikelyRoot>) {
    let on_host = || {
        let identity = Identity { others: outline.others, ..Identity::of_this_process()? };
        Ok(Launch { identity, tracer: None, host_changes: None })
    };
    // The eBPF tracer is told of the plan's hidden files before the keeper is forked.
    if outline.trace == Trace::Ebpf {
        let Some(mut control) = Control::over(link) else { return };
        if let Err(error) = control.wait_for_setup().and_then(|setup| launch(&mut control, &setup, on_host()?)) {
            control.fail(&error);
        }
    } else if let Err(error) =
        on_host().and_then(|launch| watch_over(Supervisor::Planning(link, likely), outline, launch))
        && let Some(mut control) = Control::over(link)
    {
        control.fail(&error);
    }
}

/// What differs between the places where a launcher runs.
pub struct Launch<'a> {
    pub identity: Identity,
    /// The eBPF tracer, if it was loaded before the plan came.
    pub tracer: Option<&'a mut Tracer>,
    /// Set where the project is a cached view of the host's files, as in a guest.
    pub host_changes: Option<&'a dyn HostChanges>,
}

/// Forks the keeper, which takes over `control`, and waits for it. An error means that there was no keeper.
pub fn launch(control: &mut Control, setup: &Setup, launch: Launch<'_>) -> Result<()> {
    let mut loaded_here = if launch.tracer.is_none() { trace::load(setup.trace)? } else { None };
    let mut tracer = launch.tracer.filter(|_| setup.trace == Trace::Ebpf).or(loaded_here.as_mut());
    let _held = tracer.as_mut().map(|tracer| trace::refuse_hidden_files(tracer, &setup.plan)).transpose()?;
    watch_over(Supervisor::Waiting(control, setup), setup.outline(launch.identity.others), Launch { tracer, ..launch })
}

fn watch_over(mut supervisor: Supervisor<'_>, outline: Outline, launch: Launch<'_>) -> Result<()> {
    let Launch { identity, tracer, host_changes } = launch;
    let cgroup = Cgroup::create(&outline.limits)?;
    let birthplace = if identity.privileged { None } else { cgroup.birthplace() };
    let line = identity.privileged.then(packet::pair).transpose();
    let (own_end, keepers_end) = line.during(Layer::Keeper, "create a socket pair")?.unzip();
    let (threads, watchers) = watch::prepare(outline, &cgroup)?;
    let given = keeper::Given { identity, cgroup: &cgroup, birthplace, tracer, launcher: keepers_end, watchers };
    let keeper = outer::fork(identity, || keeper::run(&mut supervisor, outline, given))?;
    threads.start();
    if refresh::serve(&keeper, own_end, host_changes).is_err() {
        keeper.signal(Signal::KILL);
    }
    _ = keeper.watch_over();
    Ok(())
}
