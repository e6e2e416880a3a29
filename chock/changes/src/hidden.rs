//! What a sandbox may not read of its project: what a `hide` pattern matches, and untracked credentials.

mod listings;
mod names;
mod search;

use std::collections::BTreeSet;
use std::path::Path;

use globset::Glob;
use serde::{Deserialize, Serialize};

pub use self::names::{HideNames, HideRules};
pub use self::search::{Found, Hider};
use crate::{RelativePath, Result};

/// The paths of a project that the sandbox may not read. A hidden directory hides all beneath it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hidden(BTreeSet<RelativePath>);

impl Hidden {
    /// What `patterns` match in the project.
    pub fn find<'a>(project: &Path, patterns: impl IntoIterator<Item = &'a Glob>) -> Result<Self> {
        let hide = patterns.into_iter().map(ToString::to_string).collect();
        Ok(Hider::new(project, &HideRules { hide, ..HideRules::default() })?.start()?.by_pattern)
    }

    /// Whether a hidden path lies beneath `directory`.
    fn is_within(&self, directory: &RelativePath) -> bool {
        self.0.range(directory..).next().is_some_and(|hidden| hidden.starts_with(directory))
    }

    pub fn covers(&self, path: &RelativePath) -> bool {
        // No hidden path lies beneath another, so only the nearest one before `path` can hold it.
        self.0.range(..=path).next_back().is_some_and(|hidden| path.starts_with(hidden))
    }

    pub fn paths(&self) -> impl ExactSizeIterator<Item = &RelativePath> {
        self.0.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromIterator<RelativePath> for Hidden {
    fn from_iter<I: IntoIterator<Item = RelativePath>>(paths: I) -> Self {
        let mut paths: Vec<_> = paths.into_iter().filter(|path| !path.is_root()).collect();
        paths.sort_unstable();
        paths.dedup_by(|later, earlier| later.starts_with(earlier));
        Self(paths.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use globset::GlobBuilder;

    use super::search::HIDDEN_AS_ONE;
    use super::*;

    fn find(files: &[&str], pattern: &str) -> Vec<String> {
        let project = tempfile::tempdir().unwrap();
        let root = project.path().canonicalize().unwrap();
        for file in files {
            let (name, target) = file.split_once(" -> ").unwrap_or((file, ""));
            std::fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
            match target {
                "" => std::fs::write(root.join(name), "").unwrap(),
                _ => std::os::unix::fs::symlink(target, root.join(name)).unwrap(),
            }
        }
        let glob = GlobBuilder::new(pattern).literal_separator(true).build().unwrap();
        Hidden::find(&root, [&glob]).unwrap().paths().map(ToString::to_string).collect()
    }

    #[test]
    fn patterns_find_their_files_and_nothing_else() {
        let files = [".env", ".envrc", "a/b/.env", "a/key.pem", "keys/x/y", ".git/.env", ".git/config"];
        assert_eq!(find(&files, "**/.env"), [".env", "a/b/.env"]);
        assert_eq!(find(&files, "*/*.pem"), ["a/key.pem"]);
        assert_eq!(find(&files, "{a/b,c}/.env"), ["a/b/.env"]);
        assert_eq!(find(&files, "keys/**"), ["keys"]);
        assert_eq!(find(&files, ".git/config"), [".git/config"]);
    }

    #[test]
    fn a_hidden_link_takes_its_target_along() {
        assert_eq!(find(&[".env -> conf/prod", "conf/prod", "conf/other"], ".env"), [".env", "conf/prod"]);
    }

    #[test]
    fn a_directory_of_many_matches_is_hidden_as_one() {
        let files: Vec<_> = (0..HIDDEN_AS_ONE).map(|index| format!("data/{index}.csv")).collect();
        assert_eq!(find(&files.iter().map(String::as_str).collect::<Vec<_>>(), "**/*.csv"), ["data"]);
    }
}
