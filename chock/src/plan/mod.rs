//! Works out what a policy comes to on this host: the private root, the limits and the environment.

mod environment;
mod grants;
mod network;
mod reach;
mod system;
mod toolchains;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use chock_confine::identity::Identity;
use chock_policy::plan::{Cap, Class, Content, Limits, Node, Plan, Scratch, Source};
use chock_policy::{Limit, Origin};

use crate::error::Result;
use crate::policy::Policy;

/// The private root, by target. Paths sort with each directory before what is in it.
#[derive(Debug, Default)]
pub struct Root(BTreeMap<PathBuf, (Content, Origin)>);

impl Root {
    /// Replaces whatever was at `target`.
    pub fn put(&mut self, target: impl Into<PathBuf>, content: Content, origin: &Origin) {
        self.0.insert(target.into(), (content, origin.clone()));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Path, &Content, &Origin)> {
        self.0.iter().map(|(target, (content, origin))| (target.as_path(), content, origin))
    }

    /// What the mount that holds `path` is made of.
    pub fn holder(&self, path: &Path) -> Option<&Content> {
        path.ancestors().find_map(|above| Some(&self.0.get(above)?.0))
    }

    /// Whether the host's `path` can be seen inside.
    pub fn shows(&self, path: &Path) -> bool {
        self.holder(path).is_some_and(|content| content.source().is_some())
    }

    /// Chock's own files give way where a grant shows the host's.
    fn drop_covered(&mut self) {
        let is_covered = |(target, (content, _)): (&PathBuf, &(Content, Origin))| {
            let is_own = matches!(content, Content::File(_) | Content::Link(_));
            (is_own && target.parent().is_some_and(|parent| self.shows(parent))).then(|| target.clone())
        };
        for target in self.0.iter().filter_map(is_covered).collect::<Vec<_>>() {
            self.0.remove(&target);
        }
    }
}

/// A policy, resolved against the host as it is now.
#[derive(Debug)]
pub struct Resolved {
    pub identity: Identity,
    pub root: Root,
    pub workspace: crate::workspace::Setup,
    pub environment: Vec<(OsString, OsString)>,
}

pub fn source(path: impl Into<PathBuf>, class: Class) -> Source {
    Source { path: path.into(), class }
}

fn cap<T>(limit: Limit<'_, T>, value: impl Fn(T) -> u64) -> Cap {
    Cap { required: limit.asked_at.is_some(), value: value(limit.value) }
}

impl Resolved {
    /// `layer` is the directory that will hold the changes to the project.
    pub fn new(policy: &Policy, layer: &Path) -> Result<Self> {
        let identity = Identity::of_this_process()?;
        let user = system::User::new(policy.home.user.as_deref(), identity.inside);
        let mut root = Root::default();
        system::add(&mut root, &user);
        let workspace = grants::add(&mut root, policy, layer)?;
        let toolchains = toolchains::add(&mut root, policy, &user.home);
        root.drop_covered();
        reach::check(policy, &root)?;
        let environment = environment::build(policy, &root, &user, toolchains)?;
        Ok(Self { identity, root, workspace, environment })
    }

    /// The plan for the native driver. The microvm driver derives its own from it.
    pub fn plan(&self, policy: &Policy) -> Plan {
        let settings = &policy.settings;
        Plan {
            ids: self.identity.inside,
            nodes: self
                .root
                .iter()
                .map(|(target, content, _)| Node { target: target.into(), content: content.clone() })
                .collect(),
            withheld: self.workspace.withheld(policy),
            scratch: Scratch::Memory { bytes: settings.scratch().bytes() },
            limits: Limits {
                memory_bytes: cap(settings.memory(), |size| size.bytes()),
                pids: cap(settings.pids(), u64::from),
                cpu_thousandths: settings.cpus().map(|limit| cap(limit, |cpus| cpus.thousandths().into())),
                open_files: cap(settings.files(), u64::from),
                file_bytes: cap(settings.disk(), |size| size.bytes()),
            },
            debug: settings.debug(),
        }
    }
}
