//! Bringing changes into the project.

use chock_changes::Choice;

use super::notes::{list, list_held};
use super::{Changes, Say, Summary, paths_of};
use crate::error::Result;
use crate::text::count;
use crate::workspace::Opened;

impl Changes<'_> {
    pub(crate) fn bring_in(&self, say: Say) -> Result<Summary> {
        let name = &self.stored.record.name;
        let (opened, paths) = self.open(Opened::open_to_apply, say)?;
        let Some(mut opened) = opened else {
            say(format!("sandbox {name} changed nothing"));
            return Ok(Summary::default());
        };
        opened.make_independent()?;
        let project = &mut opened.project;
        let outcome =
            project.store.apply(&project.review, Choice { paths: &paths, skip_conflicts: self.skips_conflicts })?;
        say(format!("applied {} from sandbox {name}", count(outcome.applied.len(), "changed path")));
        list(outcome.conflicts.iter().map(|it| format!("skipped {}, which the project also changed", it.path)), say);
        list_held(&outcome.held, say);
        if !outcome.held.is_empty() {
            say(format!(
                "read a held path with `chock diff {name} -- PATH`, then name it in `chock apply {name} -- PATH`"
            ));
        }
        let summary = Summary {
            changed: paths_of(&outcome.applied),
            held: paths_of(&outcome.held),
            conflicts: paths_of(&outcome.conflicts),
            notes: Vec::new(),
        };
        let has_all_files = outcome.applied.len() == project.review.changes().count();
        if !paths.is_empty() && opened.commits().next().is_some() {
            return Ok(summary);
        }
        opened.omissions().into_iter().filter(|_| paths.is_empty()).for_each(&mut *say);
        for tree in std::iter::once(&mut opened.project).chain(&mut opened.repository) {
            for commits in &tree.review.commits {
                tree.store.import(commits)?;
                let repository = &commits.repository;
                list(commits.refs.keys().map(|name| format!("commits are on {name} in {repository:?}")), say);
            }
        }
        if has_all_files {
            opened.mark_applied()?;
        }
        Ok(summary)
    }
}
