//! One life of a sandbox's other side: its machine, its calls and the thread that serves them. A restore ends one inside
//! and starts another, while the log and the broker go on.

use std::fs::File;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use chock_audit::{Event, Source};
use chock_common::Context as _;
use chock_policy::Timeout;
use chock_policy::plan::{Enforced, LimitReport, Plan};
use chock_vmm::Saved;
use chock_wire::agent::Freshness;
use chock_wire::{DiskCap, Setup, ToKeeper};

use super::call::CallStarter;
use super::calls::{Calls, Cause};
use super::ending::Endings;
use super::event_loop::EventLoop;
use super::gate::Gate;
use super::keeper::Keeper;
use super::network::{Audience, Network, host_names_a_proxy};
use super::restoring::Beginning;
use super::saved::{SaveRequest, SupervisorState};
use super::spec::Spec;
use crate::audit::SharedLog;
use crate::driver::{self, Begun, KnownDisk, Machine, StartRequest, Started};
use crate::error::{Error, Result};
use crate::policy::Policy;
use crate::state::{NamedHome, Stored};
use crate::workspace::Session;

const CALLS_ENDING_PAUSE: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub struct Inside {
    pub starter: CallStarter,
    pub gate: Arc<Gate>,
    saves: mpsc::Sender<SaveRequest>,
    event_loop: Option<JoinHandle<()>>,
}

/// Gets the workspace ready and starts the machine. Returns them with the link.
fn start_machine(
    spec: &Spec,
    stored: &Stored,
    log: &SharedLog,
    beginning: Beginning<'_>,
) -> Result<(Session, Started, std::os::fd::OwnedFd)> {
    let Spec { policy, resolved, .. } = spec;
    let saved = beginning.memory().map(|(saved, _)| saved);
    if let Beginning::Restore(restoring) = beginning {
        log.record_now(Source::Chock, restoring.event())?;
        restoring.put_in_place(spec, stored)?;
    }
    let workspace = Session::begin(&resolved.workspace, stored, policy.settings.disk().value.bytes())?;
    if policy.settings.driver().has_guest() {
        workspace.start_maintenance()?;
    }
    let Begun { link: (link, inner_link), launcher } =
        if let Beginning::Afresh(Some(begun)) = beginning { begun? } else { driver::begin(policy, None)? };
    let request =
        StartRequest { policy, plan: resolved.plan(policy), stored, link: inner_link, begun: launcher, saved };
    let started = driver::of(policy.settings.driver()).start(request)?;
    if let Some(questions) = started.machine.name_filter() {
        workspace.live.answer(questions)?;
    }
    Ok((workspace, started, link))
}

fn setup(policy: &Policy, plan: Plan, network: &Network, stored: &Stored, workspace: &Session) -> Result<Setup> {
    let bytes = policy.settings.disk().value.bytes().saturating_add(workspace.copied_bytes());
    let home = policy.settings.home().map(|name| NamedHome::new(&policy.home, name).directory);
    Ok(Setup {
        plan,
        trace: policy.settings.trace(),
        network: network.setup(),
        is_workspace_new: workspace.is_new,
        stays: policy.stays,
        has_one_call: policy.has_one_call,
        freshness: Freshness::now().doing("get random bytes")?,
        disk_cap: (!driver::abilities(policy).has_own_disk).then(|| DiskCap { layer: stored.layer(), home, bytes }),
    })
}

fn start_event(policy: &Policy, stored: &Stored, mut enforced: Enforced, machine: &dyn Machine) -> Result<Event> {
    let settings = &policy.settings;
    enforced.limits.extend(driver::of(settings.driver()).limits(settings));
    if let Some(timeout) = settings.timeout() {
        let value = timeout.duration().as_millis().try_into().unwrap_or(u64::MAX);
        enforced.limits.push(LimitReport { limit: "milliseconds".into(), value, by: vec!["supervisor".into()] });
    }
    let mut enforced = serde_json::to_value(enforced).doing("describe the sandbox")?;
    machine.describe(&mut enforced);
    if let Some(image) = &policy.image {
        enforced["image"] = image.described.digest.to_string().into();
    }
    if let Some(lineage) = &policy.lineage {
        enforced["parent"] = serde_json::to_value(&lineage.parent).doing("describe the sandbox")?;
    }
    Ok(Event::Start {
        sandbox: stored.record.name.to_string(),
        project: policy.project.as_path().into(),
        driver: settings.driver().to_string(),
        trace: settings.trace().to_string(),
        version: env!("CARGO_PKG_VERSION").into(),
        policy: settings.to_json(),
        enforced,
    })
}

impl Inside {
    /// Returns once calls can start.
    pub fn start(spec: &Spec, stored: &Stored, log: SharedLog, beginning: Beginning<'_>) -> Result<Self> {
        let saved_state = beginning.memory().map(|(_, state)| state);
        let (policy, settings) = (&spec.policy, &spec.policy.settings);
        let network = spec.network.as_ref().ok_or_else(|| Error::state("the sandbox has stopped"))?;
        let (workspace, Started { machine, plan }, link) =
            start_machine(spec, stored, &log, beginning).inspect_err(|error| _ = log.record_error(None, error))?;
        let keeper = Arc::new(Keeper::new(machine)?);
        // Every call has a record before it, so numbers from here on cannot repeat one of an earlier life.
        let earlier_calls = policy.lineage.as_ref().map_or(0, |lineage| lineage.earlier_calls);
        let last_id = (earlier_calls + log.lock().seq()).try_into().doing("number the calls")?;
        let calls = Arc::new(Calls::new(Arc::clone(&keeper), last_id));
        let gate = Arc::new(Gate::new(
            settings,
            spec.resolved.directory.clone(),
            stored.clone(),
            log.clone(),
            Arc::clone(&calls),
        ));
        let grant_command = policy.stays.then(|| format!("chock grant {}", stored.record.name));
        network.report_to(Audience {
            tracer: settings.trace(),
            log: log.clone(),
            calls: Arc::clone(&calls),
            gate: Arc::clone(&gate),
            grant_command: grant_command.clone(),
            lacks_proxy: host_names_a_proxy() && settings.network().proxy.is_none(),
        });
        let timeout = settings.timeout().map(Timeout::duration);
        let starter = CallStarter { calls, log: log.clone(), workspace: Arc::new(workspace), timeout };
        let has_own_disk = driver::abilities(policy).has_own_disk;
        let endings = Endings { settings: settings.clone(), has_own_disk, grant_command, log: log.clone() };
        let (mut event_loop, saves) = EventLoop::new(&starter, link, Arc::clone(network), endings);

        let built = match saved_state {
            Some(state) => event_loop.take_up(state, &starter, stored),
            None => event_loop.boot(|| setup(policy, plan, network, stored, &starter.workspace)),
        };
        let enforced = built.inspect_err(|error| event_loop.close(Some(error.clone())))?;
        let mut inside = Self { starter, gate, saves, event_loop: None };
        if keeper.machine.name_filter().is_none() {
            let keeper = Arc::clone(&keeper);
            let amend = move |amendments| keeper.tell(&ToKeeper::Amend(amendments));
            inside.workspace().live.watch(stored, policy.has_one_call, Box::new(amend))?;
        }
        log.record_now(Source::Chock, start_event(policy, stored, enforced, &*keeper.machine)?)?;
        inside.workspace().settle()?;
        tracing::debug!("the start is logged");
        inside.event_loop = Some(crate::background::spawn("chock-events", || event_loop.run())?);
        if saved_state.is_some()
            && let Some(memory) = keeper.machine.memory()
        {
            memory.refresh()?;
        }
        Ok(inside)
    }

    pub fn calls(&self) -> &Calls {
        &self.starter.calls
    }

    pub fn log(&self) -> &SharedLog {
        &self.starter.log
    }

    pub fn workspace(&self) -> &Session {
        &self.starter.workspace
    }

    pub fn machine(&self) -> &dyn Machine {
        &*self.calls().keeper.machine
    }

    /// Saves the machine's memory and disk into `pages`.
    pub fn save(&self, pages: File) -> Result<(Saved, SupervisorState)> {
        let (reply, replied) = mpsc::channel();
        // If the event loop has ended, the request is dropped, and with it the way to reply.
        _ = self.saves.send(SaveRequest { pages, reply });
        self.calls().keeper.wake_event_loop();
        replied.recv().unwrap_or_else(|_| {
            self.calls().check_open()?;
            Err(Error::state("the sandbox has stopped"))
        })
    }

    /// Ends every call, and waits until none runs. The mounts of a sandbox with one call may still be going.
    pub fn stop(&mut self) {
        self.calls().begin_stop();
        self.join();
    }

    /// Returns once the machine has gone, with its mounts.
    pub fn end_machine(&self) {
        self.calls().keeper.kill();
        self.machine().launcher().wait();
    }

    /// The same before a restore, when nobody wants the changes. Returns what the disk holds, if that is known.
    pub fn abandon(&mut self) -> Option<KnownDisk> {
        let calls = self.calls();
        calls.table().closed.get_or_insert_with(|| Error::state("the sandbox has gone back to a checkpoint"));
        // The calls end first and in the usual way, so that the log gets all that they did.
        calls.end(Cause::Restore, |_, _| true);
        while !calls.table().active.is_empty() && self.event_loop.as_ref().is_some_and(|it| !it.is_finished()) {
            std::thread::sleep(CALLS_ENDING_PAUSE);
        }
        let memory = self.machine().memory();
        let disk = memory.and_then(|memory| memory.abandon());
        calls.begin_stop();
        if memory.is_some() {
            calls.keeper.kill();
        }
        self.join();
        self.workspace().stop_maintenance();
        tracing::debug!("the inside has ended");
        disk
    }

    fn join(&mut self) {
        if let Some(thread) = self.event_loop.take() {
            _ = thread.join();
        }
    }
}

/// For a start that fails halfway. Other parts may still hold the machine, so dropping them would not end it.
impl Drop for Inside {
    fn drop(&mut self) {
        self.end_machine();
        self.join();
    }
}
