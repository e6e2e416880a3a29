//! The part of a root that nearly every plan has, built while the plan is still being made.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use chock_policy::plan::Node;
use rustix::mount::MountPropagationFlags;

use super::{Builder, Entered, Layout, detach_from_the_host};
use crate::Result;
use crate::mountinfo::{self, Mount};

/// Nothing can see it until it is entered. An unused one is unmounted with the old root, at the pivot.
pub struct Draft<'a> {
    likely: Layout<'a>,
    /// A failure counts only if the plan does have these nodes.
    built: Result<Builder<'a>>,
}

/// Whether placing `early` first, and then the rest of `plan`, gives the root that `plan` describes.
fn is_start_of(early: &[Node], plan: &[Node]) -> bool {
    let on_the_way: HashSet<&Path> = early.iter().flat_map(|node| node.target.ancestors()).collect();
    plan.iter().filter(|node| on_the_way.contains(node.target.as_path())).eq(early)
}

/// The plan's lookups may have triggered it only after the tree above it was copied.
fn has_automount(early: &[Node], mounts: &[Mount]) -> bool {
    let sources = || early.iter().filter_map(|node| node.content.source());
    mounts.iter().any(|mount| mount.kind == "autofs" && sources().any(|source| mount.point.starts_with(&source.path)))
}

impl<'a> Draft<'a> {
    /// The nodes of `likely` must be the system's own, as they are placed with no seal and no owner mapped.
    pub fn build(likely: Layout<'a>) -> Self {
        let build = || {
            // The plan's own lookups may have the host mount a grant's filesystem, and that must still arrive here.
            detach_from_the_host(MountPropagationFlags::DOWNSTREAM)?;
            let mut builder = Builder::new(likely)?;
            builder.place_all(likely.nodes).map(|()| builder)
        };
        Self { likely, built: build() }
    }

    /// What the process must keep open until it has entered.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.built.iter().flat_map(|builder| [builder.tree.root(), builder.scratch.as_fd()])
    }

    /// As [`enter`](super::enter), which starts from nothing if the guess was wrong.
    pub fn enter(self, layout: Layout<'_>) -> Result<Entered> {
        let Self { likely, built } = self;
        let is_alike = (likely.scratch, likely.is_extensible) == (layout.scratch, layout.is_extensible);
        detach_from_the_host(MountPropagationFlags::PRIVATE)?;
        let mounts = mountinfo::read()?;
        if !is_alike || !is_start_of(likely.nodes, layout.nodes) || has_automount(likely.nodes, &mounts) {
            return Builder::new(layout)?.finish(&mounts, layout.nodes);
        }
        Builder { layout, ..built? }.finish(&mounts, layout.nodes.iter().filter(|node| !likely.nodes.contains(node)))
    }
}

#[cfg(test)]
mod tests {
    use chock_policy::plan::{Class, Content, Source};

    use super::*;

    #[test]
    fn an_automount_counts_only_beneath_what_was_copied() {
        let content = Content::ReadOnly(Source { path: "/usr".into(), class: Class::System });
        let early = [Node { target: "/usr".into(), content }];
        let counts = |point: &str, kind: &str| {
            let table = format!("40 20 0:30 / {point} rw,relatime shared:9 - {kind} systemd-1 rw\n");
            has_automount(&early, &mountinfo::parse(table.as_bytes()))
        };
        assert!(counts("/usr/local", "autofs"));
        assert!(!counts("/usr/local", "ext4") && !counts("/proc/sys/fs/binfmt_misc", "autofs"));
    }

    #[test]
    fn a_draft_is_used_only_if_the_plan_has_all_of_it_and_nothing_above() {
        let node = |target: &str, mode| Node { target: target.into(), content: Content::Scratch { mode } };
        let [tmp, inner, var, var_tmp] = ["/tmp", "/tmp/project", "/var", "/var/tmp"].map(|target| node(target, 0o777));
        let fits = |plan: &[&Node]| {
            is_start_of(&[tmp.clone(), var_tmp.clone()], &plan.iter().copied().cloned().collect::<Vec<_>>())
        };
        assert!(fits(&[&tmp, &var_tmp]) && fits(&[&node("/home", 0), &tmp, &inner, &var_tmp]));
        assert!(!fits(&[&tmp]));
        assert!(!fits(&[&node("/tmp", 0o700), &var_tmp]));
        assert!(!fits(&[&tmp, &var, &var_tmp]));
        assert!(!fits(&[&node("/", 0), &tmp, &var_tmp]));
    }
}
