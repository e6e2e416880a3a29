//! The keeper: PID 1 of the sandbox's outer namespaces. It has one thread, since it forks every call.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use chock_audit::ebpf;
use chock_confine::call::{CallFilter, Profile};
use chock_confine::cgroup::{Birthplace, Cgroup};
use chock_confine::identity::Identity;
use chock_confine::root::{Amender, Entered, Extender, Layout, Seal};
use chock_confine::seccomp::CallOptions;
use chock_confine::{During, Error, Layer, Result};
use chock_confine::{landlock, outer, rlimits, sys};
use chock_policy::plan::{Amendment, Class, Content, Node, Scratch};
use chock_wire::{CallId, Ended, Extension, FromKeeper, How, LikelyRoot, Limit, Outline, Setup, ToKeeper, link};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, kill_process};

use crate::burst::{self, Burst};
use crate::call::{self, Call, CallContext, Services, Supply, Watch};
use crate::control::{Control, to_failure};
use crate::grants::{Grants, seal_on_host};
use crate::network::Network;
use crate::processes;
use crate::refresh::Refresher;
use crate::rename::Renamer;
use crate::trace::{self, Trace};
use crate::watch::{Verdict, Watchers};

/// The log lists this many grants whose sockets could be reached.
const MAX_LISTED_GRANTS: usize = 64;
/// After calls that are shorter than this, the overlay has cached too few names to be worth dropping early.
const BUSY_SPELL: Duration = Duration::from_millis(10);

enum Ready {
    Control,
    Network,
    Trace,
    Tracee,
    /// By its place among the [`Watchers`].
    Watcher(usize),
    Call(CallId, Watch),
}

struct Keeper<'a> {
    control: &'a mut Control,
    context: CallContext<'a>,
    calls: BTreeMap<CallId, Call>,
    supply: Supply,
    renamer: Renamer,
    /// Only a sandbox that stays takes later grants.
    grants: Option<Grants>,
    has_one_call: bool,
    is_on_host: bool,
    /// When the first of the calls that run began.
    busy_since: Option<Instant>,
    /// Whether it may have an overlay whose unmount flushes the host's disk.
    is_slow_to_unmount: bool,
    refresher: Refresher,
    /// A guest has none, as its file server goes by name.
    amender: Option<Amender>,
    watchers: Watchers,
    network: Network,
    trace: Trace<'a>,
    stopping: bool,
}

/// What the launcher has made for the keeper.
pub struct Given<'a> {
    pub identity: Identity,
    pub cgroup: &'a Cgroup,
    pub birthplace: Option<Birthplace>,
    pub tracer: Option<&'a mut ebpf::Tracer>,
    /// The socket on which the launcher does for the keeper what takes root.
    pub launcher: Option<OwnedFd>,
    pub watchers: Watchers,
}

/// How a keeper gets its plan.
pub enum Supervisor<'a> {
    /// It is still making the plan. This is the link.
    Planning(&'a OwnedFd, Option<&'a LikelyRoot>),
    Waiting(&'a mut Control, &'a Setup),
}

/// What is done before the plan has come.
struct HeadStart<'a> {
    outer: outer::Begun<'a>,
    landlock: landlock::Version,
    likely_filter: CallFilter,
}

impl<'a> HeadStart<'a> {
    fn make(identity: Identity, outline: Outline, root: Option<&'a LikelyRoot>) -> Result<Self> {
        let (mut outer, landlock) = (outer::begin(identity)?, landlock::Version::of_this_kernel()?);
        if let Some(LikelyRoot { nodes, scratch, stays }) = root {
            let fixed = Layout::fixed(nodes, scratch, identity, Seal::Nothing);
            outer = outer.with_draft(Layout { is_extensible: *stays, ..fixed });
        }
        // Root has not left the host's network yet.
        if !identity.privileged {
            Network::prepare()?;
        }
        let reported = trace::reported(outline.trace, !identity.privileged);
        let options = CallOptions { has_root: identity.others.is_some(), ..CallOptions::default() };
        Ok(Self { outer, landlock, likely_filter: CallFilter::compile(options, reported)? })
    }
}

/// Builds the sandbox and serves it. Returns the keeper's exit status.
pub fn run(supervisor: &mut Supervisor<'_>, outline: Outline, given: Given<'_>) -> i32 {
    let likely_root = if let Supervisor::Planning(_, likely) = supervisor { *likely } else { None };
    let head_start = HeadStart::make(given.identity, outline, likely_root);
    let serve = |control: &mut Control, setup: Result<&Setup>| {
        let served = setup.and_then(|setup| Keeper::enter(control, setup, head_start?, given)?.serve());
        served.inspect_err(|error| control.fail(error)).is_err().into()
    };
    match supervisor {
        Supervisor::Waiting(control, setup) => serve(control, Ok(setup)),
        Supervisor::Planning(link, _) => {
            let Some(mut control) = Control::over(link) else { return 1 };
            match control.wait_for_setup() {
                Ok(setup) => serve(&mut control, Ok(&setup)),
                Err(error) => serve(&mut control, Err(error)),
            }
        }
    }
}

impl<'a> Keeper<'a> {
    #[expect(unsafe_code, reason = "a forked child closes the descriptors that it inherited")]
    fn enter(control: &'a mut Control, setup: &Setup, head_start: HeadStart<'_>, given: Given<'a>) -> Result<Self> {
        let HeadStart { outer, landlock, likely_filter } = head_start;
        let Given { identity, cgroup, birthplace, tracer, launcher, watchers } = given;
        let plan = &setup.plan;
        let mut keep: Vec<_> =
            cgroup.descriptors().chain([control.as_fd()]).chain(control.streams.descriptor()).collect();
        keep.extend(tracer.iter().flat_map(|tracer| tracer.descriptors()));
        keep.extend(launcher.as_ref().map(AsFd::as_fd));
        keep.extend(watchers.descriptors().chain(birthplace.as_ref().map(AsFd::as_fd)).chain(outer.descriptors()));
        // SAFETY: this is a fresh fork. All that it goes on to use is in `keep`, and the rest belongs to the launcher's frames.
        unsafe { sys::close_all_except(&keep) }.during(Layer::Process, "close inherited descriptors")?;

        let helps_renames = Renamer::is_needed(identity, plan);
        let mut profile =
            Profile::new(plan, landlock, cgroup, trace::reported(setup.trace, helps_renames), likely_filter)?;
        profile.needs_listener = setup.trace == chock_policy::Trace::Syscall;
        rlimits::raise_open_files()?;
        let is_on_host = matches!(plan.scratch, Scratch::HostMemory { .. });
        let layout = Layout {
            nodes: &plan.nodes,
            scratch: &plan.scratch,
            identity,
            // A guest's shares carry no socket of the host's.
            seal: if is_on_host { seal_on_host(landlock) } else { Seal::Nothing },
            kept: plan.kept.as_deref(),
            inherited: &plan.inherited,
            is_extensible: setup.stays,
            is_durable: setup.stays,
        };
        let Entered { mut unsealed, covers, writable } = outer.enter(layout)?;
        if let Some(owner) = &plan.user {
            profile.add_users(owner.clone())?;
        }
        let amender = if is_on_host { Some(Amender::new(&plan.nodes, covers, identity)?) } else { None };
        let mut grants = None;
        if layout.is_extensible {
            // The relay will share the link, and only one process may ask on it at a time.
            let mounts = if is_on_host {
                Some(control.streams.open(link::MOUNTS).during(Layer::Keeper, "reach the supervisor")?)
            } else {
                Extender::take_over_mounts()?;
                None
            };
            grants = Some(Grants::new(&plan.nodes, writable, mounts)?);
        }
        if identity.privileged {
            Network::prepare()?;
        }
        let mut trace = Trace::start(setup.trace, tracer, &profile, helps_renames)?;
        let network = Network::start(&setup.network, &control.streams, &trace.names)?;

        unsealed.truncate(MAX_LISTED_GRANTS);
        let mut enforced = profile.report(cgroup);
        (enforced.uid, enforced.reachable_sockets) = (identity.outside.uid, unsealed);
        control.send(&FromKeeper::Ready(enforced.into()))?;
        control.write()?;

        let capped = plan.nodes.iter().find(|node| matches!(node.content, Content::Scratch { .. }));
        let mut context = CallContext {
            profile,
            cgroup,
            birthplace: birthplace.into(),
            scratch: capped.map(|node| PathBuf::from(&node.target)),
        };
        let mut supply = Supply::new(plan.shares_processes);
        supply.prepare(true, &mut context, &mut trace);
        watchers.begin(setup, context.scratch.as_deref())?;
        Ok(Self {
            refresher: Refresher::new(plan, launcher)?,
            supply,
            renamer: if helps_renames { Renamer::new(&plan.nodes)? } else { Renamer::default() },
            grants,
            control,
            context,
            calls: BTreeMap::new(),
            has_one_call: setup.has_one_call,
            is_on_host,
            busy_since: None,
            is_slow_to_unmount: is_on_host && layout.is_durable,
            amender,
            watchers,
            network,
            trace,
            stopping: false,
        })
    }
}

impl Keeper<'_> {
    fn serve(mut self) -> Result<()> {
        let mut streak = 0;
        loop {
            self.network.report(self.control)?;
            while let Some(message) = self.control.next_message()? {
                self.obey(message)?;
            }
            if self.stopping && self.is_idle() {
                self.renamer.finish();
                self.trace.catch_up(self.control)?;
                if self.is_slow_to_unmount {
                    self.control.send(&FromKeeper::Unmounting)?;
                }
                self.control.flush()?;
                self.network.finish();
                if self.is_on_host && self.has_one_call {
                    self.control.send(&FromKeeper::Finished)?;
                }
                return self.control.flush();
            }
            self.control.write()?;
            self.watchers.update(self.calls.keys().next_back().copied())?;
            if !self.has_one_call && !self.stopping {
                self.supply.prepare(self.is_idle(), &mut self.context, &mut self.trace);
                self.forget_names_ahead();
            }
            let all_ready = self.wait()?;
            streak = if matches!(all_ready[..], [Ready::Call(_, Watch::Filter)]) { streak + 1 } else { 0 };
            for ready in all_ready {
                match ready {
                    Ready::Control => self.control.read()?,
                    Ready::Network => self.network.tend(&self.control.streams, &self.trace.names)?,
                    Ready::Trace => self.trace.tend(self.control)?,
                    Ready::Tracee => self.trace.restarter.tend(),
                    Ready::Watcher(place) => self.enforce(self.watchers.hear(place)?),
                    Ready::Call(id, _) if streak > burst::AFTER_SYSTEM_CALLS => {
                        streak = 0;
                        self.serve_burst(id)?;
                    }
                    Ready::Call(id, watch) => self.tend(id, watch)?,
                }
            }
        }
    }

    /// The overlay takes over a millisecond to forget each thousand names, which the next call need not wait for. It still forgets
    /// again as that call starts, and a failure is reported then.
    fn forget_names_ahead(&mut self) {
        let spell = self.busy_since.take_if(|_| self.calls.is_empty()).map(|since| since.elapsed());
        if self.is_on_host && spell.is_some_and(|spell| spell > BUSY_SPELL) {
            _ = self.refresher.refresh(false);
        }
    }

    /// Whether no command runs. Jobs may.
    fn is_idle(&self) -> bool {
        self.calls.values().all(Call::has_only_jobs)
    }

    /// Answers one call's filter until there is anything else to do.
    fn serve_burst(&mut self, id: CallId) -> Result<()> {
        let is_other = |owner: &Ready| !matches!(owner, Ready::Call(call, Watch::Filter) if *call == id);
        let others = self.watches().filter(|(owner, ..)| is_other(owner));
        let (burst, backlog) =
            (Burst::beside(others.map(|(_, it, events)| (it, events))), self.control.backlog_bytes());
        loop {
            self.tend(id, Watch::Filter)?;
            if self.control.backlog_bytes() != backlog {
                return Ok(());
            }
            let filter = self.calls.get(&id).and_then(Call::filter);
            if !filter.zip(burst.as_ref().ok()).is_some_and(|(filter, burst)| burst.goes_on(filter)) {
                return Ok(());
            }
        }
    }

    fn watches(&self) -> impl Iterator<Item = (Ready, BorrowedFd<'_>, PollFlags)> {
        let takes_events = !Trace::must_wait(self.control);
        let network = self.network.watches().into_iter().map(|it| (Ready::Network, it, PollFlags::IN));
        let trace = self.trace.watches().filter(move |_| takes_events).map(|it| (Ready::Trace, it, PollFlags::IN));
        let calls = self.calls.iter().flat_map(move |(id, call)| {
            call.watches(takes_events).map(|(watch, descriptor, events)| (Ready::Call(*id, watch), descriptor, events))
        });
        [(Ready::Control, self.control.as_fd(), self.control.interest())]
            .into_iter()
            .chain(network)
            .chain(trace)
            .chain(self.trace.restarter.watch().map(|it| (Ready::Tracee, it, PollFlags::IN)))
            .chain(
                self.watchers.descriptors().enumerate().map(|(place, it)| (Ready::Watcher(place), it, PollFlags::IN)),
            )
            .chain(calls)
    }

    fn wait(&self) -> Result<Vec<Ready>> {
        let (owners, mut descriptors): (Vec<_>, Vec<_>) =
            self.watches().map(|(owner, it, events)| (owner, PollFd::from_borrowed_fd(it, events))).unzip();
        retry_on_intr(|| poll(&mut descriptors, None)).during(Layer::Keeper, "wait for the calls")?;
        Ok(owners
            .into_iter()
            .zip(&descriptors)
            .filter(|(_, polled)| !polled.revents().is_empty())
            .map(|(owner, polled)| match owner {
                Ready::Call(id, Watch::Filter) if !polled.revents().contains(PollFlags::IN) => {
                    Ready::Call(id, Watch::FilterUnused)
                }
                owner => owner,
            })
            .collect())
    }

    fn tend(&mut self, id: CallId, watch: Watch) -> Result<()> {
        let Some(call) = self.calls.get_mut(&id) else { return Ok(()) };
        let mut services = Services {
            ends_with_call: self.is_on_host && self.has_one_call,
            context: &self.context,
            trace: &mut self.trace,
            control: self.control,
            renamer: &mut self.renamer,
        };
        if call.tend(watch, &mut services)?.is_break() {
            self.calls.remove(&id);
        }
        Ok(())
    }

    fn enforce(&mut self, verdict: Verdict) {
        match verdict {
            Verdict::OverDisk { latest_call } => {
                for (_, call) in self.calls.range_mut(..=latest_call) {
                    call.kill_at(Limit::Disk);
                }
            }
            Verdict::OverMemory { process } => {
                if Pid::from_raw(process).is_some_and(|process| kill_process(process, Signal::KILL).is_ok()) {
                    for call in self.calls.values_mut() {
                        call.hit_memory = true;
                    }
                }
            }
        }
    }

    fn obey(&mut self, message: ToKeeper) -> Result<()> {
        match message {
            ToKeeper::Call(id, request, timeout) => match self.start(id, *request, timeout) {
                Ok(call) => _ = self.calls.insert(id, call),
                Err(error) => {
                    self.control.send(&FromKeeper::Ended(id, Ended::plain(How::Refused(to_failure(&error)))))?
                }
            },
            ToKeeper::Refresh => self.refresh()?,
            ToKeeper::ListProcesses => {
                let marks = self.calls.iter().filter_map(|(id, call)| Some((call.mark()?, *id))).collect();
                self.control.send(&FromKeeper::Processes(processes::list(&marks)))?;
            }
            ToKeeper::Extend(extension) => {
                let outcome = self.extend(&extension).map_err(|error| to_failure(&error));
                self.control.send(&FromKeeper::Extended(outcome))?;
            }
            ToKeeper::SetTimeout(id, timeout) => {
                if let Some(call) = self.calls.get_mut(&id) {
                    call.timer = call::timer(timeout)?;
                }
            }
            ToKeeper::Stop => {
                self.stopping = true;
                self.calls.values().for_each(Call::kill);
                self.supply.end_shared_processes(&mut self.trace)?;
            }
            // A file that cannot be hidden or guarded ends the sandbox.
            ToKeeper::Amend(amendments) => self.amend(amendments)?,
            ToKeeper::Setup(_) => return Err(Error::new(Layer::Keeper, "take a second plan", "it already has one")),
            ToKeeper::Input(id, bytes) => self.with(id, |call, trace| call.accept_input(bytes, trace)),
            ToKeeper::InputEnd(id) => self.with(id, |call, _| call.stdio.end_input()),
            ToKeeper::OutputTaken(id, stream, count) => self.with(id, |call, _| call.stdio.credit(stream, count)),
            ToKeeper::OutputClosed(id, stream) => self.with(id, |call, trace| call.close_output(stream, trace)),
            ToKeeper::Resize(id, size) => self.with(id, |call, _| call.stdio.resize(size)),
            ToKeeper::Signal(id, signal) => self.with(id, |call, trace| call.signal(signal, trace)),
            ToKeeper::Kill(id) => self.with(id, |call, _| call.kill()),
        }
        Ok(())
    }

    fn amend(&mut self, amendments: Vec<Amendment>) -> Result<()> {
        let Some(amender) = &mut self.amender else {
            return Err(Error::new(Layer::Keeper, "amend the mounts", "it is in a guest"));
        };
        let has_whiteouts = amendments.iter().any(|amendment| matches!(amendment, Amendment::Whiteout { .. }));
        for amendment in amendments {
            amender.apply(amendment)?;
        }
        if has_whiteouts { self.refresh() } else { Ok(()) }
    }

    /// Brings the view of the project up to date.
    fn refresh(&mut self) -> Result<()> {
        if let Some(amender) = self.amender.as_mut()
            && self.calls.is_empty()
        {
            amender.lift_stopgaps();
        }
        self.refresher.refresh(!self.calls.is_empty())?;
        if let Some(amender) = &mut self.amender {
            amender.mask_what_still_shows()?;
        }
        Ok(())
    }

    fn extend(&mut self, extension: &Extension) -> Result<()> {
        let Extension { nodes, added, covered, host_ports, .. } = extension;
        if let Some(grants) = &self.grants
            && !added.is_empty()
        {
            let mounts = grants.receive(extension)?;
            self.check_set_id(nodes, added)?;
            let mounted = grants.attach(added, mounts, covered)?;
            self.context.profile.extend(nodes)?;
            self.trace.extend(&self.context.profile)?;
            self.supply.extend(nodes, &mounted)?;
        }
        self.network.add_host_ports(host_ports, &self.control.streams, &self.trace.names)
    }

    /// A new mount inside the project or an earlier grant also appears in the calls that run. Without the filter's rule
    /// against set-id modes, those must not get one that writes to the host.
    fn check_set_id(&self, nodes: &[Node], added: &[Node]) -> Result<()> {
        let is_nested = |new: &Node| {
            let mut above = nodes.iter().filter(|old| old.target != new.target && new.target.starts_with(&old.target));
            above.any(|old| old.content.source().is_some_and(|source| source.class == Class::Granted))
        };
        let is_first_write = !self.context.profile.refuses_set_id() && chock_confine::call::writes_to_the_host(nodes);
        if is_first_write && !self.calls.is_empty() && added.iter().any(is_nested) {
            let error =
                Error::new(Layer::Seccomp, "grant a write inside the project or another grant", "calls are running");
            return Err(error.remedy("try again when they have ended"));
        }
        Ok(())
    }

    fn start(&mut self, id: CallId, request: chock_wire::Call, timeout: Option<Duration>) -> Result<Call> {
        let prepared = if self.has_one_call { self.supply.take_prepared() } else { None };
        let standby = match prepared {
            Some(prepared) => prepared?,
            None => {
                self.refresh()?;
                self.supply.take(&mut self.context, &mut self.trace)?
            }
        };
        self.busy_since.get_or_insert_with(Instant::now);
        Call::start(id, request, timeout, standby, &self.context)
    }

    /// A message may cross the news that its call has ended.
    fn with(&mut self, id: CallId, act: impl FnOnce(&mut Call, &mut Trace<'_>)) {
        if let Some(call) = self.calls.get_mut(&id) {
            act(call, &mut self.trace);
        }
    }
}
