//! Works out what a policy comes to on this host: the private root, the limits and the environment.

mod addition;
mod environment;
mod etc;
mod grants;
mod image;
mod links;
mod network;
mod reach;
mod system;
mod toolchains;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use chock_confine::call::writes_to_the_host;
use chock_confine::identity::Identity;
use chock_policy::plan::{Class, Content, Node, Plan, Scratch};
use chock_policy::user::Account;
use chock_policy::{Origin, Processes};
use chock_wire::LikelyRoot;

pub use self::addition::Addition;
pub use self::environment::chosen as chosen_variables;
pub use self::etc::is_packaged_setting;
use crate::driver;
use crate::error::Result;
use crate::policy::Policy;
use crate::root::{Root, source};
use crate::state::{self, NamedHome};

/// A policy, resolved against the host as it is now.
#[derive(Debug)]
pub struct Resolved {
    pub identity: Identity,
    pub root: Root,
    pub workspace: crate::workspace::Setup,
    pub environment: Vec<(OsString, OsString)>,
    /// Where a call starts that names no absolute directory.
    pub directory: PathBuf,
    account: Option<Account>,
    layer: PathBuf,
    /// Where the home directory is inside.
    home: PathBuf,
    /// Only a sandbox that starts has them.
    packaged_settings: Option<etc::Mirror>,
    /// Whether that mirror has the plan's own files too.
    is_etc_complete: bool,
}

/// What the plan will have unless a grant is in the way, guessed with no look at the host. An image goes beneath all else,
/// so then nothing can be mounted early.
pub fn likely_root(policy: &Policy) -> Option<LikelyRoot> {
    let scratch = Scratch::HostMemory { bytes: policy.settings.scratch().bytes() };
    policy.settings.image().is_none().then(|| LikelyRoot { nodes: system::likely(), scratch, stays: policy.stays })
}

impl Resolved {
    /// `layer` is the directory that will hold the changes to the project.
    pub fn new(policy: &Policy, layer: &Path) -> Result<Self> {
        let variables = policy.settings.variables().map(|(variable, origin)| environment::assign(variable, origin));
        Self::with_variables(policy, layer, variables.collect::<Result<_>>()?)
    }

    fn with_variables(policy: &Policy, layer: &Path, variables: Vec<(OsString, OsString)>) -> Result<Self> {
        let identity = driver::of(policy.settings.driver()).identity(&policy.settings)?;
        let (user, has_image) = (system::User::new(policy, identity.inside)?, policy.settings.image().is_some());
        let mut root = Root::default();
        system::add(&mut root);
        if !has_image {
            system::add_host(&mut root, &user);
        }
        let mut workspace = grants::add(&mut root, policy, layer)?;
        let mut environment = if has_image {
            image::add(&mut root, policy, &user, &mut workspace)?
        } else {
            let mut toolchains = toolchains::add(&mut root, policy, &user.home);
            workspace.warnings.append(&mut toolchains.warnings);
            workspace.add_git(&mut root, &policy.project, &user.home);
            links::add(&mut root, policy);
            environment::build(&root, &user, toolchains)
        };
        environment.extend(variables);
        root.drop_covered();
        reach::check(policy, &root)?;
        if identity.others.is_some() && has_image && writes_to_the_host(&root.nodes()) {
            workspace.warnings.push(
                "this sandbox writes to the host, so its root cannot change users or owners, as apt and su need to; \
                 `chock cp` takes files out without that, and `--driver microvm` has no such limit"
                    .into(),
            );
        }
        let directory = match &policy.image {
            _ if policy.has_project() => policy.directory.clone(),
            Some(image) => image::directory(image),
            None => user.home.clone(),
        };
        Ok(Self {
            identity,
            root,
            workspace,
            environment: environment.into_iter().collect(),
            directory,
            account: user.account,
            layer: layer.into(),
            home: user.home,
            packaged_settings: None,
            is_etc_complete: false,
        })
    }

    /// For a policy that is only checked or explained, so that no change is ever kept in its layer.
    pub fn unstarted(policy: &Policy) -> Result<Self> {
        Self::new(policy, &state::layer_in(&state::sandboxes(&policy.home).join("unstarted")))
    }

    /// A sandbox must start on a full disk too, so that its changes can be saved.
    pub fn add_packaged_settings(&mut self, policy: &Policy) {
        if policy.settings.image().is_some() {
            return;
        }
        match etc::Mirror::open(&policy.home) {
            Ok(mirror) => self.packaged_settings = mirror,
            Err(error) => self.workspace.warnings.push(format!("some programs will miss their files in /etc: {error}")),
        }
        // Later grants need an /etc that can grow, and a secret gives each start certificates of its own.
        if policy.stays || !policy.settings.network().secrets.is_empty() || self.root.has(etc::ETC.as_ref()) {
            return;
        }
        let nodes: Vec<_> = self
            .root
            .iter()
            .map(|(target, content, _)| (target, content))
            .filter(|(target, _)| self.is_in_etc(target))
            .collect();
        if let Some(Ok(Some(completed))) = self.packaged_settings.as_ref().map(|mirror| mirror.completed(&nodes)) {
            (self.packaged_settings, self.is_etc_complete) = (Some(completed), true);
        }
    }

    /// Whether `target` is beneath /etc, and in no other node.
    fn is_in_etc(&self, target: &Path) -> bool {
        target.starts_with(etc::ETC) && target.parent().is_some_and(|parent| self.root.holder(parent).is_none())
    }

    /// To the rest of the plan, the home directory is private and /etc holds only what is named, whatever lies behind them.
    fn nodes_of(&self, root: &Root, policy: &Policy) -> Vec<Node> {
        let (mut root, origin) = (root.clone(), Origin::named("system"));
        let named =
            policy.settings.home().map(|name| source(NamedHome::new(&policy.home, name).files(), Class::System));
        if (policy.stays || named.is_some()) && matches!(root.at(&self.home), Some(Content::Scratch { .. })) {
            root.put(&self.home, Content::Home(named), &origin);
        }
        if let Some(mirror) = &self.packaged_settings
            && !root.has(etc::ETC.as_ref())
        {
            // Under root this class has the files belong to the calls' user, without which ssh would refuse its settings.
            let mirror = source(&mirror.path, Class::Toolchain);
            root.put(
                etc::ETC,
                if self.is_etc_complete { Content::ReadOnly(mirror) } else { Content::Base(mirror) },
                &origin,
            );
        }
        if self.is_etc_complete {
            root.retain(|target, content| content.source().is_some() || !self.is_in_etc(target));
        }
        if let Some(image) = &policy.image {
            image::put_beneath(&mut root, image);
        }
        root.nodes()
    }

    /// The plan for the native driver. The microvm driver derives its own from it.
    pub fn plan(&self, policy: &Policy) -> Plan {
        let (settings, inherited) = (&policy.settings, policy.lineage.iter().flat_map(|lineage| &lineage.layers));
        Plan {
            ids: self.identity.inside,
            user: self.account.clone(),
            nodes: self.nodes_of(&self.root, policy),
            withheld: self.workspace.withheld(policy),
            scratch: Scratch::HostMemory { bytes: settings.scratch().bytes() },
            limits: settings.limits(),
            debug: settings.debug(),
            shares_processes: settings.processes() == Processes::Shared,
            kept: (policy.stays || !tmpfs_can_hold_overlays()).then(|| state::kept_in(&self.layer)),
            inherited: inherited.map(|id| state::frozen::layer(&policy.home.state, id)).collect(),
        }
    }

    /// The same with the paths in the sandbox's own directory made relative, so that a fork's equals its parent's.
    pub fn portable_plan(&self, policy: &Policy) -> Plan {
        let (mut plan, own) = (self.plan(policy), self.layer.parent().unwrap_or(&self.layer));
        let shorten = |path: &mut PathBuf| *path = path.strip_prefix(own).unwrap_or(path).into();
        plan.kept.iter_mut().for_each(shorten);
        for Node { content, .. } in &mut plan.nodes {
            if let Content::Overlay { layer, pinned, .. } = content {
                layer.iter_mut().chain(pinned.as_mut().map(|pinned| &mut pinned.path)).for_each(shorten);
            }
            content.source_mut().map(|source| &mut source.path).into_iter().for_each(shorten);
        }
        plan
    }
}

/// Before Linux 6.6, tmpfs has no `user.*` attributes. An overlay that keeps its changes there could not make a directory
/// anew, so those to caches and images go to the disk.
fn tmpfs_can_hold_overlays() -> bool {
    let Ok(file) = rustix::fs::memfd_create("trial", rustix::fs::MemfdFlags::CLOEXEC) else { return true };
    rustix::fs::fsetxattr(file, "user.trial", b"", rustix::fs::XattrFlags::empty()) != Err(rustix::io::Errno::OPNOTSUPP)
}
