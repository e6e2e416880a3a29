//! What an inside is built from, at the start and again at each restore.

use std::fs::File;
use std::sync::Arc;

use chock_broker::Certificates;
use chock_wire::NetworkSetup;

use super::network::Network;
use crate::audit::{Log, SharedLog};
use crate::error::Result;
use crate::plan::Resolved;
use crate::policy::Policy;
use crate::state::{NamedHome, Stored};
use crate::text::sample;

#[derive(Debug)]
pub struct Spec {
    pub policy: Policy,
    pub resolved: Resolved,
    /// Until the sandbox has stopped.
    pub network: Option<Arc<Network>>,
    /// The lock on a named home.
    _home: Option<File>,
}

impl Spec {
    pub fn new(policy: &Policy, mut resolved: Resolved, inherited: Option<Certificates>) -> Result<Self> {
        let network = Some(Arc::new(Network::open(policy, &mut resolved, inherited)?));
        resolved.add_packaged_settings(policy);
        let home =
            policy.settings.home().map(|name| NamedHome::new(&policy.home, name).take_into_use(resolved.identity));
        Ok(Self { policy: policy.clone(), resolved, network, _home: home.transpose()? })
    }

    pub fn open_log(&self, stored: &Stored) -> Result<SharedLog> {
        Ok(SharedLog::new(Log::open(&self.policy, &self.resolved, stored)?))
    }

    /// A guest's memory holds the plan that it was built from, and must never come back under another.
    pub fn fingerprint(&self) -> Result<[u8; 32]> {
        self.fingerprint_with(&self.network.as_ref().map(|network| network.setup()).unwrap_or_default())
    }

    /// The same for a guest whose relay was set up as `network` says.
    pub fn fingerprint_with(&self, network: &NetworkSetup) -> Result<[u8; 32]> {
        crate::driver::fingerprint(&(self.resolved.portable_plan(&self.policy), network, self.policy.settings.trace()))
    }

    /// A note on what forks do not get a copy of, and can all change.
    pub fn shared_with_forks(&self) -> Option<String> {
        let settings = &self.policy.settings;
        let grants = settings.writes().map(|(path, _)| path.display().to_string());
        let shared = sample(grants.chain(settings.home().map(|name| format!("the home {name}"))));
        (!shared.is_empty()).then(|| format!("the forks and their parent all write to the same {shared}"))
    }

    /// Notes on what calls can change that no checkpoint covers.
    pub fn outside_checkpoints(&self) -> Vec<String> {
        let policy = &self.policy;
        let project = policy.settings.in_place().then_some(policy.project.as_path());
        let live =
            sample(project.into_iter().chain(policy.settings.writes().map(|(path, _)| path)).map(|it| it.display()));
        let grants = (!live.is_empty())
            .then(|| format!("live writable grants are outside a checkpoint, and keep their changes: {live}"));
        let home = policy
            .settings
            .home()
            .map(|name| format!("the home {name} is outside a checkpoint, and keeps its changes"));
        grants.into_iter().chain(home).collect()
    }

    /// The directories whose files end with the inside.
    pub fn passing_directories(&self) -> &'static str {
        match (self.policy.settings.image(), self.policy.stays) {
            (Some(_), true) => "/dev/shm",
            (Some(_), false) => "the image's files",
            (None, stays) if stays || self.policy.settings.home().is_some() => "/tmp",
            (None, _) => "/tmp or the home directory",
        }
    }
}
