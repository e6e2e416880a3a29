//! What a sandbox's private root is to hold. The plan and the workspace each add their part.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use chock_policy::Origin;
use chock_policy::plan::{Class, Content, Node, Source};

/// The private root, by target. Paths sort with each directory before what is in it.
#[derive(Clone, Debug, Default)]
pub struct Root(BTreeMap<PathBuf, (Content, Origin)>);

impl Root {
    /// Replaces whatever was at `target`.
    pub fn put(&mut self, target: impl Into<PathBuf>, content: Content, origin: &Origin) {
        self.0.insert(target.into(), (content, origin.clone()));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Path, &Content, &Origin)> {
        self.0.iter().map(|(target, (content, origin))| (target.as_path(), content, origin))
    }

    pub fn nodes(&self) -> Vec<Node> {
        self.iter().map(|(target, content, _)| Node { target: target.into(), content: content.clone() }).collect()
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
        self.drop_covered();
    }

    pub fn rename(&mut self, from: &Path, to: impl Into<PathBuf>) {
        if let Some(node) = self.0.remove(from) {
            self.0.insert(to.into(), node);
        }
    }

    /// Removes whatever is at and beneath `top`.
    pub fn clear(&mut self, top: impl AsRef<Path>) {
        self.0.retain(|target, _| !target.starts_with(&top));
    }

    pub fn retain(&mut self, keeps: impl Fn(&Path, &Content) -> bool) {
        self.0.retain(|target, (content, _)| keeps(target, content));
    }

    pub fn at(&self, target: &Path) -> Option<&Content> {
        self.0.get(target).map(|(content, _)| content)
    }

    /// Whether a file or a link of Chock's own can go at `target`.
    pub fn is_free(&self, target: &Path) -> bool {
        let is_in_use = self.0.range(target.to_owned()..).next().is_some_and(|(next, _)| next.starts_with(target));
        !is_in_use && self.holder(target).is_none_or(|holder| matches!(holder, Content::Scratch { .. }))
    }

    /// Whether something was put at exactly `target`.
    pub fn has(&self, target: &Path) -> bool {
        self.0.contains_key(target)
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
    pub fn drop_covered(&mut self) {
        let is_covered = |(target, (content, _)): (&PathBuf, &(Content, Origin))| {
            let is_own = matches!(content, Content::File(_) | Content::Link(_));
            (is_own && target.parent().is_some_and(|parent| self.shows(parent))).then(|| target.clone())
        };
        for target in self.0.iter().filter_map(is_covered).collect::<Vec<_>>() {
            self.0.remove(&target);
        }
    }
}

pub fn source(path: impl Into<PathBuf>, class: Class) -> Source {
    Source { path: path.into(), class }
}
