//! Deciding which changes are held back.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::path::Path;

use rustix::fs::FileType;

use super::State;
use crate::git::obeyed::Obeyed;
use crate::git::{REPOSITORY_PARTS, is_repository};
use crate::self_running::{Risk, fold, pointed_to, risk_of_name};
use crate::set::{ChangeSet, Seen};
use crate::stream::Entry;
use crate::{RelativePath, tree};

/// As many as the kernel follows.
const MAX_LINK_HOPS: u32 = 40;

/// A change stays out until `root`, or something beneath it, is named.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hold {
    pub root: RelativePath,
    pub risk: Risk,
}

pub(super) struct Holds<'a> {
    set: &'a ChangeSet,
    root: BorrowedFd<'a>,
    /// By folded path.
    places: BTreeMap<Vec<String>, Risk>,
}

fn folded(path: &RelativePath) -> Vec<String> {
    path.names().map(fold).collect()
}

impl<'a> Holds<'a> {
    pub(super) fn new(set: &'a ChangeSet, root: BorrowedFd<'a>, project: &Path) -> Self {
        let may_be_directories = set.entries().filter(|(_, entry)| !matches!(entry, Entry::File { .. }));
        let is_checkout = |path: &&RelativePath| path.join(".git").is_ok_and(|it| tree::exists(root, it.as_bytes()));
        let checkouts = may_be_directories.map(|(path, _)| path).filter(is_checkout);
        let git = Obeyed::find(project, checkouts.map(|path| project.join(path.as_path())));
        let places = pointed_to(root, project, &git).into_iter().map(|(path, risk)| (folded(&path), risk)).collect();
        let mut holds = Self { set, root, places };
        holds.find_bare_repositories();
        holds
    }

    /// Git takes any directory with a `HEAD` and objects for a repository, and obeys its configuration.
    fn find_bare_repositories(&mut self) {
        let mut parts_made = BTreeMap::from([(RelativePath::ROOT, Vec::new())]);
        for (path, entry) in self.set.entries().filter(|(_, entry)| **entry != Entry::Removed) {
            let name = fold(path.name());
            if let Some(parts) = parts_made.get_mut(&path.parent()) {
                parts.extend(REPOSITORY_PARTS.into_iter().find(|part| part.eq_ignore_ascii_case(&name)));
            }
            if matches!(entry, Entry::Directory { .. }) {
                parts_made.insert(path.clone(), Vec::new());
            }
        }
        for (directory, made) in parts_made {
            let on_host = |part| directory.join(part).is_ok_and(|path| tree::exists(self.root, path.as_bytes()));
            if !is_repository(|part| made.contains(&part) || on_host(part)) {
                continue;
            }
            if directory.is_root() {
                let parts = ["head", "commondir", "config", "config.worktree", "hooks"];
                self.places.extend(parts.map(|part| (vec![part.to_owned()], Risk::Repository)));
            } else {
                self.places.insert(folded(&directory), Risk::Repository);
            }
        }
    }

    pub(super) fn of(&self, path: &RelativePath, new: &State) -> Option<Hold> {
        let names = folded(path);
        let mut roots: Vec<_> = path.ancestors().collect();
        roots.reverse();
        let by_place = roots.into_iter().enumerate().find_map(|(depth, root)| {
            let risk = risk_of_name(root.name()).or_else(|| self.places.get(names.get(..=depth)?).copied())?;
            Some(Hold { root, risk })
        });
        by_place.or_else(|| {
            let State::Link { target } = new else { return None };
            // A link in place of a directory above a held place would redirect that place.
            let redirected = self.places.range(names.clone()..).next().filter(|(place, _)| place.starts_with(&names));
            let leaves = || self.resolve(path.parent(), target, &mut { MAX_LINK_HOPS }).is_none();
            let risk = redirected.map(|(_, &risk)| risk).or_else(|| leaves().then_some(Risk::LeavingLink))?;
            Some(Hold { root: path.clone(), risk })
        })
    }

    /// Where `target` leads from `place`, if it stays in the project whichever other changes are applied.
    fn resolve(&self, mut place: RelativePath, target: &[u8], hops: &mut u32) -> Option<RelativePath> {
        *hops = hops.checked_sub(1).filter(|_| !target.starts_with(b"/"))?;
        let mut has_descended = false;
        for name in target.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b".")) {
            if name == b".." {
                // Where `name/..` leads changes as soon as `name` becomes a link.
                place = (!has_descended && !place.is_root()).then(|| place.parent())?;
                continue;
            }
            has_descended = true;
            let next = place.join(name).ok()?;
            let is_host_link =
                tree::status(self.root, next.as_bytes()).ok()?.is_some_and(|it| it.kind() == FileType::Symlink);
            let on_host = match is_host_link {
                true => self.resolve(place.clone(), &tree::link_target(self.root, next.as_bytes()).ok()?, hops)?,
                false => next.clone(),
            };
            place = match self.set.seen_at(&next) {
                Seen::Own(Entry::Link { target }) => self.resolve(place, target, hops)?,
                Seen::Own(_) | Seen::Nothing => next,
                Seen::Project => on_host,
            };
        }
        Some(place)
    }
}
