//! The broker's life in the supervisor: set up at once, running from its first stream, and drained at the end.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use chock_common::lock;
use chock_policy::network::{Destination, Network};
use chock_stream::MAX_STREAMS;
use nix::sys::signal::SigSet;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::approval::Approval;
use crate::process::Worker;
use crate::protocol::Setup;
use crate::publish::Listeners;
use crate::secrets::{self, Secrets};
use crate::shared::Shared;
use crate::trust::{Trust, TrustFiles};
use crate::{Answer, Certificates, Error, Fault, Outside, Supervisor, session};

/// How long what the sandbox has already sent may take to go out, once it has ended.
const DRAIN_DEADLINE: Duration = Duration::from_secs(1);
/// How long the worker then has to report the connections that it cut.
const STOP_DEADLINE: Duration = Duration::from_secs(10);
const MAX_LOOKUPS_AT_ONCE: usize = 64;
/// For each stream: its own socket, the outside's, and both ends of its channel. The rest is for the whole process.
const WANTED_DESCRIPTORS: u64 = 4 * MAX_STREAMS as u64 + 1024;

/// A stream, and its place among the [`MAX_STREAMS`].
type Admitted = (OwnedFd, OwnedSemaphorePermit);

/// The broker of one sandbox. Dropping it ends every stream, and returns once each has been reported.
pub struct Broker {
    shared: Arc<Shared>,
    placeholders: Vec<(String, String)>,
    certificates: Certificates,
    trust: Trust,
    free_places: Arc<Semaphore>,
    thread: Mutex<Option<Thread>>,
}

/// The thread that decides on streams. A sandbox that opens none never has one.
struct Thread {
    streams: mpsc::UnboundedSender<Admitted>,
    handle: JoinHandle<()>,
}

impl Broker {
    /// Reads the secrets and binds the published ports, so nothing of the sandbox may be forked from this process later.
    pub fn new(
        network: Network,
        outside: impl Outside + 'static,
        supervisor: Arc<dyn Supervisor>,
    ) -> Result<Self, Error> {
        let mut published = BTreeMap::new();
        for port in &network.publish {
            published.insert(*port, Listeners::bind(*port)?);
        }
        let mut secrets = Secrets::default();
        let mut setup = Setup::default();
        let mut trust = Trust::new(&network.ca_files)?;
        if !network.secrets.is_empty() {
            secrets = Secrets::read(&network, &*supervisor)?;
            setup.authorities = trust.authorities()?;
            trust.added.push(secrets.certificates.authority.clone().into());
        }
        if let Some(source) = &network.proxy_credentials {
            setup.proxy_login = Some(secrets::read_value("the proxy's credentials", source, &*supervisor)?);
        }
        let proxy_authorization = setup.proxy_login.as_ref().map(|login| secrets::basic(login.as_bytes()));
        let (secret_hosts, hosts_for_worker) = secrets.hosts.into_iter().unzip();
        setup.secret_hosts = hosts_for_worker;
        let shared = Shared {
            rules: watch::Sender::new(network.into()),
            outside: Box::new(outside),
            worker: Worker::new(setup, Arc::clone(&supervisor)),
            supervisor,
            secret_hosts,
            published,
            proxy_authorization,
            approval: OnceLock::new(),
            is_over: watch::Sender::new(false),
        };
        Ok(Self {
            shared: Arc::new(shared),
            placeholders: secrets.placeholders,
            certificates: secrets.certificates,
            trust,
            free_places: Arc::new(Semaphore::new(MAX_STREAMS)),
            thread: Mutex::new(None),
        })
    }

    /// Has `ask`, which may block, decide on what no rule lists. Deny rules and the checks on addresses still hold.
    pub fn ask_about_unlisted(&self, ask: impl Fn(&Destination) -> Answer + Send + Sync + 'static) {
        _ = self.shared.approval.set(Approval::new(Arc::new(ask)));
    }

    /// For the fork of a guest, whose processes go on trusting them.
    pub fn certificates(&self) -> &Certificates {
        &self.certificates
    }

    /// Each secret's variable, and the placeholder that the sandbox gets in it.
    pub fn placeholders(&self) -> &[(String, String)] {
        &self.placeholders
    }

    /// Whether the sandbox must trust more authorities than the host's.
    pub fn has_own_authorities(&self) -> bool {
        !self.trust.added.is_empty()
    }

    pub fn trust_files(&self) -> TrustFiles {
        self.trust.files()
    }

    /// Later connections are judged by `rules`, and those that they deny end now. Secrets and ports stay as they were.
    pub fn set_rules(&self, rules: Network) {
        self.shared.rules.send_replace(rules.into());
    }

    /// Takes a stream that the sandbox opened, and returns at once.
    pub fn serve(&self, stream: OwnedFd) {
        let Ok(place) = Arc::clone(&self.free_places).try_acquire_owned() else {
            return self.shared.report_unnamed(Fault::Full);
        };
        let mut thread = lock(&self.thread);
        if thread.is_none() {
            match Thread::start(Arc::clone(&self.shared)) {
                Ok(started) => *thread = Some(started),
                Err(error) => self.shared.report_unnamed(Fault::failed("start the broker", error)),
            }
        }
        if let Some(thread) = thread.as_ref() {
            _ = thread.streams.send((stream, place));
        }
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if let Some(Thread { streams, handle }) = self.thread.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            drop(streams);
            _ = handle.join();
        }
    }
}

impl Thread {
    fn start(shared: Arc<Shared>) -> io::Result<Self> {
        let mut limit = getrlimit(Resource::Nofile);
        limit.current = limit.current.map(|now| now.max(WANTED_DESCRIPTORS).min(limit.maximum.unwrap_or(u64::MAX)));
        setrlimit(Resource::Nofile, limit)?;

        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().max_blocking_threads(MAX_LOOKUPS_AT_ONCE).build()?;
        let (streams, admitted) = mpsc::unbounded_channel();
        let handle = thread::Builder::new().name("chock-dialer".into()).spawn(move || {
            // Signals are for the program's own threads.
            _ = SigSet::all().thread_block();
            runtime.block_on(serve_streams(&shared, admitted));
            // An ordinary shutdown would wait for a lookup that hangs.
            runtime.shutdown_background();
        })?;
        Ok(Self { streams, handle })
    }
}

async fn serve_streams(shared: &Arc<Shared>, mut admitted: mpsc::UnboundedReceiver<Admitted>) {
    let mut sessions = JoinSet::new();
    while let Some((stream, place)) = admitted.recv().await {
        while sessions.try_join_next().is_some() {}
        let shared = Arc::clone(shared);
        sessions.spawn(async move {
            session::serve(&shared, stream).await;
            drop(place);
        });
    }
    _ = timeout(DRAIN_DEADLINE, join_all(&mut sessions)).await;
    shared.is_over.send_replace(true);
    shared.worker.stop();
    _ = timeout(STOP_DEADLINE, join_all(&mut sessions)).await;
    sessions.shutdown().await;
}

async fn join_all(sessions: &mut JoinSet<()>) {
    while sessions.join_next().await.is_some() {}
}
