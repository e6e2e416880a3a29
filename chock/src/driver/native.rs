//! The native driver: the keeper runs on the host's kernel.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;

use chock_common::Context as _;
use chock_confine::identity::Identity;
use chock_keeper::grants::MountRequest;
use chock_policy::Settings;
use chock_policy::plan::{LimitReport, Node};
use chock_wire::{Extension, LikelyRoot, Outline, link, packet};

use super::interface::{Abilities, Driver, Machine, StartRequest, Started, limit};
use super::mounts;
use crate::error::{Error, Result};
use crate::home::create_private;
use crate::policy::Policy;
use crate::spawner::Launcher;
use crate::spawner::{self, Role};

/// Its descriptors are the link, on which the keeper asks the supervisor for streams, and a socket that has the outline.
pub const KEEPER: Role = Role { name: "keeper", run: launch };

fn launch(descriptors: Vec<OwnedFd>) {
    if let [link, outline] = descriptors.as_slice()
        && let Ok(((outline, likely), _)) = packet::receive_value::<(_, Option<LikelyRoot>)>(outline)
    {
        chock_keeper::launcher::run_native(link, outline, likely.as_ref());
    }
}

pub struct Native;

impl Driver for Native {
    fn abilities(&self) -> Abilities {
        Abilities { has_own_disk: false, filters_by_name: false, own_devices: None, trial: &[] }
    }

    fn limits(&self, settings: &Settings) -> Vec<LimitReport> {
        vec![limit("disk", settings.disk().value.bytes(), "watched, approximate")]
    }

    fn identity(&self, settings: &Settings) -> Result<Identity> {
        let identity = Identity::of_this_process()?;
        Ok(if settings.has_all_users() { identity.with_all_users()? } else { identity })
    }

    fn begin(&self, policy: &Policy, likely: Option<LikelyRoot>, link: &OwnedFd) -> Result<Option<Launcher>> {
        let (settings, others) = (&policy.settings, self.identity(&policy.settings)?.others);
        let outline = Outline { trace: settings.trace(), limits: settings.limits(), has_disk_cap: true, others };
        let (ours, theirs) = packet::pair().doing("create a socket pair")?;
        packet::send_value(&ours, &(outline, likely), &[]).doing("pass the limits on")?;
        spawner::spawn(KEEPER, &[link.as_fd(), theirs.as_fd()]).map(Some)
    }

    fn start(&self, request: StartRequest<'_>) -> Result<Started> {
        let launcher = request.begun.ok_or_else(|| Error::state("the sandbox's keeper was not started"))?;
        create_private(request.plan.kept.as_ref().unwrap_or(&request.stored.layer()))?;
        Ok(Started { machine: Box::new(HostKeeper { launcher, mounts: OnceLock::new() }), plan: request.plan })
    }
}

#[derive(Debug)]
struct HostKeeper {
    launcher: Launcher,
    /// Where the keeper takes the mounts of later grants.
    mounts: OnceLock<OwnedFd>,
}

impl Machine for HostKeeper {
    fn launcher(&self) -> &Launcher {
        &self.launcher
    }

    fn open_stream(&self, port: u32) -> Result<Option<OwnedFd>> {
        if port != link::MOUNTS {
            return Ok(None);
        }
        let (ours, theirs) = packet::pair().doing("create a socket pair")?;
        // The keeper asks once, before any call has run.
        Ok(self.mounts.set(ours).is_ok().then_some(theirs))
    }

    fn prepare_grants(&self, nodes: Vec<Node>, extension: &mut Extension) -> Result<()> {
        let keeper = self.mounts.get().ok_or_else(|| Error::state("this sandbox takes no later grants"))?;
        mounts::build(&MountRequest::new(nodes, &extension.added, false), keeper)
    }

    fn explain_end(&self, what: &str) -> Error {
        Error::in_layer("keeper", format_args!("the sandbox's keeper {what}"))
    }
}
