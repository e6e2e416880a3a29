//! Joins a sandbox's broker to its log and its calls.

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::Duration;

use chock_audit::{FIRST_MARK, Source, Subject};
use chock_broker::{Answer, Broker, Caller, Certificates, Decision, Supervisor, System};
use chock_common::lock;
use chock_policy::Trace;
use chock_policy::network::{Destination, Host, Network as Rules};
use chock_wire::NetworkSetup;

use super::calls::Calls;
use super::gate::Gate;
use crate::audit::SharedLog;
use crate::driver::{broker, scaled};
use crate::error::{Error, ErrorKind, Result, printable};
use crate::plan::Resolved;
use crate::policy::{Policy, Secrets};

const MAX_NOTE_CHARACTERS: usize = 1024;
const PROXY_VARIABLES: [&str; 6] = ["https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"];
/// How long a connection waits for the tracer's event of it. After that it goes on, and is logged without its process.
const TRACER_PATIENCE: Duration = Duration::from_millis(500);

/// Dropping it ends the connections that are left, and records them.
pub struct Network {
    broker: Broker,
    setup: Mutex<NetworkSetup>,
    link: Arc<SandboxLink>,
    asking: Arc<Asking>,
}

/// The parts of a running sandbox that the broker reports to.
pub struct Audience {
    pub tracer: Trace,
    pub log: SharedLog,
    pub calls: Arc<Calls>,
    pub gate: Arc<Gate>,
    /// `chock grant NAME`, if the sandbox takes that.
    pub grant_command: Option<String>,
    /// Whether the host has a proxy's variables, and the policy names no proxy.
    pub lacks_proxy: bool,
}

/// The broker's way to the sandbox that it serves.
#[derive(Default)]
struct SandboxLink {
    /// Empty at first: the broker is made before the sandbox, whose files and variables depend on it. A restore
    /// replaces it.
    audience: Mutex<Option<Arc<Audience>>>,
    /// The first failure of the broker's worker.
    failure: OnceLock<Error>,
    placeholder_seed: Option<String>,
    inherited: Option<Certificates>,
    secrets: Secrets,
}

impl SandboxLink {
    fn current(&self) -> Option<Arc<Audience>> {
        lock(&self.audience).clone()
    }
}

impl Supervisor for SandboxLink {
    fn report(&self, decision: &Decision) -> bool {
        self.current().is_some_and(|audience| report(&audience, decision))
    }

    fn identify(&self, tag: Option<u32>, waited: Duration) -> Poll<Option<Caller>> {
        let Some(audience) = self.current() else { return Poll::Ready(None) };
        let traced_tag = tag.filter(|tag| match audience.tracer {
            Trace::Ebpf => true,
            // A socket that this tracer could not mark is known to the relay only by its port.
            Trace::Syscall => *tag >= FIRST_MARK,
            Trace::Off => false,
        });
        let mut log = audience.log.lock();
        match traced_tag.map(|tag| log.connections().claim(tag)) {
            Some(Some(caller)) => Poll::Ready(Some(caller)),
            Some(None) if waited < scaled(TRACER_PATIENCE) => Poll::Pending,
            Some(None) | None => Poll::Ready(Some(log.connections().unattributed())),
        }
    }

    fn placeholder_seed(&self) -> Option<&str> {
        self.placeholder_seed.as_deref()
    }

    fn given_variable(&self, name: &str) -> Option<&str> {
        self.secrets.0.get(name).map(String::as_str)
    }

    fn inherited_certificates(&self) -> Option<Certificates> {
        self.inherited.clone()
    }

    fn start_worker(&self, control: OwnedFd) -> std::result::Result<Box<dyn Send + Sync>, String> {
        match broker::start(&control) {
            Ok(process) => Ok(Box::new(process)),
            Err(error) => Err(error.to_string()),
        }
    }

    fn worker_failed(&self, cause: &str) {
        _ = self.failure.set(Error::in_layer("broker", printable(cause, MAX_NOTE_CHARACTERS)));
        if let Some(audience) = self.current() {
            audience.calls.keeper.wake_event_loop();
        }
    }
}

/// The broker's questions to the approver. None outlives the network.
#[derive(Default)]
struct Asking {
    is_over: AtomicBool,
    turn: Mutex<()>,
}

impl Asking {
    fn ask(&self, audience: Option<&Audience>, to: &Destination) -> Answer {
        let _turn = lock(&self.turn);
        let is_over = || self.is_over.load(Ordering::SeqCst);
        let Some(audience) = audience else { return Answer::Failed("the sandbox is not running".into()) };
        if is_over() {
            return Answer::Failed("the sandbox is not running".into());
        }
        let host = match &to.host {
            Host::Name(name) => name.to_string(),
            Host::Address(address) => address.to_string(),
        };
        let subject = Subject { host: Some(host.into()), port: Some(to.port), ..Subject::default() };
        audience.gate.ask(subject, &is_over)
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.asking.is_over.store(true, Ordering::SeqCst);
        drop(lock(&self.asking.turn));
    }
}

impl std::fmt::Debug for Network {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.setup().fmt(formatter)
    }
}

fn host_ports(rules: &Rules) -> Vec<(SocketAddrV4, String)> {
    rules.host_ports().into_iter().map(|(inside, to)| (inside, to.to_string())).collect()
}

pub fn host_names_a_proxy() -> bool {
    PROXY_VARIABLES.iter().any(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty()))
}

impl Network {
    /// Reads the secrets. The spawner has been forked long before, so no process of the sandbox inherits them.
    pub fn open(policy: &Policy, resolved: &mut Resolved, inherited: Option<Certificates>) -> Result<Self> {
        let asks = policy.settings.approver().is_some();
        let rules = policy.settings.network();
        let setup = NetworkSetup {
            is_closed: rules.is_closed() && !asks,
            host_ports: host_ports(&rules),
            published: rules.publish.iter().map(|port| port.get()).collect(),
        };
        let link = Arc::new(SandboxLink {
            placeholder_seed: policy.placeholder_seed(),
            inherited,
            secrets: policy.secrets.clone(),
            ..SandboxLink::default()
        });
        let system = System { loads_modules: !chock_confine::sys::is_static() };
        let broker = Broker::new(rules, system, link.clone()).map_err(|error| Error::new(ErrorKind::Policy, error))?;
        let asking = Arc::new(Asking::default());
        if asks {
            let (asking, link) = (Arc::clone(&asking), Arc::clone(&link));
            broker.ask_about_unlisted(move |to| asking.ask(link.current().as_deref(), to));
        }
        // A network that is closed for good needs no authorities, and reading them takes longer than a whole start.
        // An image has its own.
        let has_image = policy.settings.image().is_some();
        let trust = if (setup.is_closed && !policy.stays || has_image) && !broker.has_own_authorities() {
            None
        } else {
            Some(broker.trust_files())
        };
        resolved.add_network(&broker, trust.as_ref(), has_image);
        Ok(Self { broker, setup: Mutex::new(setup), link, asking })
    }

    pub fn certificates(&self) -> Certificates {
        self.broker.certificates().clone()
    }

    pub fn setup(&self) -> NetworkSetup {
        lock(&self.setup).clone()
    }

    /// The loopback addresses that lead to the host under `rules`, and do not yet.
    pub fn new_host_ports(&self, rules: &Rules) -> Vec<(SocketAddrV4, String)> {
        let setup = self.setup();
        host_ports(rules)
            .into_iter()
            .filter(|(inside, _)| setup.host_ports.iter().all(|(known, _)| known != inside))
            .collect()
    }

    /// Takes effect at once, and ends the connections that are now denied.
    pub fn set_rules(&self, rules: Rules) {
        let added = self.new_host_ports(&rules);
        let mut setup = lock(&self.setup);
        setup.is_closed &= added.is_empty();
        setup.host_ports.extend(added);
        self.broker.set_rules(rules);
    }

    pub fn report_to(&self, audience: Audience) {
        *lock(&self.link.audience) = Some(Arc::new(audience));
    }

    /// Fails once the broker's worker has, which must end the sandbox.
    pub fn check_broker(&self) -> Result<()> {
        match self.link.failure.get() {
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
    }

    /// The inside's end of a new stream to the broker.
    pub fn open_stream(&self) -> io::Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        self.broker.serve(ours.into());
        Ok(theirs.into())
    }
}

/// Returns whether the record is in the file.
fn report(audience: &Audience, decision: &Decision) -> bool {
    let is_recorded = audience.log.record_now(Source::Broker, decision.to_event()).is_ok();
    if !is_recorded {
        // Its next flush fails too, and ends the sandbox.
        audience.calls.keeper.wake_event_loop();
    }
    if let Some(mut note) = decision.explain(audience.grant_command.as_deref()) {
        if audience.lacks_proxy && decision.has_found_no_route() {
            note.push_str("; this host has proxy variables, which Chock does not follow: name the proxy with --proxy");
        }
        // Calls share one network, so every call that is running hears of it.
        audience.calls.note_to_all(&printable(&note, MAX_NOTE_CHARACTERS));
    }
    is_recorded
}
