//! The broker's life: set up at once, running from its first stream, and drained at the end.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use chock_policy::network::{Destination, Network};
use chock_stream::{MAX_STREAMS, Socket};
use nix::sys::signal::SigSet;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::approval::Approval;
use crate::custody::{self, Custody};
use crate::publish::Listeners;
use crate::shared::Shared;
use crate::trust::{Trust, TrustFiles};
use crate::{Answer, Decision, Error, Fault, Outside, session};

/// How long what the sandbox has already sent may take to go out, once it has ended.
const DRAIN_DEADLINE: Duration = Duration::from_secs(1);
const MAX_LOOKUPS_AT_ONCE: usize = 64;
/// Two sockets and two pipes for each stream, and room for the rest of the process.
const WANTED_DESCRIPTORS: u64 = 6 * MAX_STREAMS as u64 + 1024;

type Admitted = (OwnedFd, OwnedSemaphorePermit);

/// The broker of one sandbox. Dropping it ends every stream, and returns once each has been reported.
pub struct Broker {
    shared: Arc<Shared>,
    trust_files: Option<TrustFiles>,
    room: Arc<Semaphore>,
    worker: Mutex<Option<(mpsc::UnboundedSender<Admitted>, JoinHandle<()>)>>,
}

impl Broker {
    /// Reads the secrets and binds the published ports, so nothing of the sandbox may be forked from this process later.
    pub fn new(
        network: Network,
        outside: impl Outside + 'static,
        report: impl Fn(&Decision) -> bool + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let published = network.publish.iter().map(|port| Ok((*port, Listeners::bind(*port)?)));
        let published = published.collect::<Result<_, Error>>()?;
        let (custody, trust_files) = if network.secrets.is_empty() && network.ca_files.is_empty() {
            (Custody::default(), None)
        } else {
            let trust = Trust::load(&network.ca_files)?;
            let custody = Custody::new(&network, &trust)?;
            let files = trust.files(custody.authority.as_ref());
            (custody, Some(files))
        };
        let login = network.proxy_credentials.as_ref().map(|from| custody::read_value("the proxy's credentials", from));
        let proxy_authorization = login.transpose()?.map(|login| custody::basic(login.as_bytes()));
        let (outside, report, approval) = (Box::new(outside), Box::new(report), OnceLock::new());
        Ok(Self {
            shared: Arc::new(Shared { network, outside, report, custody, published, proxy_authorization, approval }),
            trust_files,
            room: Arc::new(Semaphore::new(MAX_STREAMS)),
            worker: Mutex::new(None),
        })
    }

    /// Has `ask`, which may block, decide on what no rule lists. Deny rules and the checks on addresses still hold.
    pub fn ask_about_unlisted(&self, ask: impl Fn(&Destination) -> Answer + Send + Sync + 'static) {
        _ = self.shared.approval.set(Approval::new(Arc::new(ask)));
    }

    /// Each secret's variable, and the placeholder that the sandbox gets in it.
    pub fn placeholders(&self) -> &[(String, String)] {
        &self.shared.custody.placeholders
    }

    /// The authorities for the sandbox to trust, where they are more than the host's.
    pub fn trust_files(&self) -> Option<&TrustFiles> {
        self.trust_files.as_ref()
    }

    /// Takes a stream that the sandbox opened, and returns at once.
    pub fn serve(&self, stream: OwnedFd) {
        let refuse = |fault| _ = (self.shared.report)(&Decision { fault: Some(fault), ..Decision::default() });
        let Ok(permit) = Arc::clone(&self.room).try_acquire_owned() else { return refuse(Fault::Full) };
        let mut worker = self.worker.lock().unwrap_or_else(PoisonError::into_inner);
        if worker.is_none() {
            *worker =
                start(Arc::clone(&self.shared)).map_err(|error| refuse(Fault::failed("start the broker", error))).ok();
        }
        if let Some((streams, _)) = worker.as_ref() {
            _ = streams.send((stream, permit));
        }
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if let Some((streams, thread)) = self.worker.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            drop(streams);
            _ = thread.join();
        }
    }
}

fn start(shared: Arc<Shared>) -> io::Result<(mpsc::UnboundedSender<Admitted>, JoinHandle<()>)> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.current.map(|now| now.max(WANTED_DESCRIPTORS).min(limit.maximum.unwrap_or(u64::MAX)));
    setrlimit(Resource::Nofile, limit)?;

    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(MAX_LOOKUPS_AT_ONCE).build()?;
    let (streams, mut admitted) = mpsc::unbounded_channel::<Admitted>();
    let thread = thread::Builder::new().name("chock-broker".into()).spawn(move || {
        // `splice` raises SIGPIPE, and no other signal is this thread's to take.
        _ = SigSet::all().thread_block();
        runtime.block_on(async {
            let (alive, mut all_ended) = mpsc::channel::<()>(1);
            while let Some((stream, permit)) = admitted.recv().await {
                let (shared, held) = (Arc::clone(&shared), (permit, alive.clone()));
                tokio::spawn(async move {
                    let _held = held;
                    match Socket::new(stream) {
                        Ok(inside) => session::serve(shared, inside).await,
                        Err(error) => {
                            let fault = Some(Fault::failed("take a stream", error));
                            (shared.report)(&Decision { fault, ..Decision::default() });
                        }
                    }
                });
            }
            drop(alive);
            _ = tokio::time::timeout(DRAIN_DEADLINE, all_ended.recv()).await;
        });
        // Drops the streams that are left, without waiting for a lookup that hangs.
        runtime.shutdown_background();
    })?;
    Ok((streams, thread))
}
