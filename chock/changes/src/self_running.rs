//! Files that the host's git, editor, agent or shell would later run or obey without being asked.

use std::os::fd::BorrowedFd;
use std::path::Path;

use crate::git::obeyed::Obeyed;
use crate::{RelativePath, tree};

/// Why a change is held back until it is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Risk {
    Git,
    Editor,
    Agent,
    Shell,
    Policy,
    Repository,
    LeavingLink,
}

impl Risk {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Git => "git's configuration or hooks",
            Self::Editor => "editor settings",
            Self::Agent => "agent settings",
            Self::Shell => "loaded by a shell",
            Self::Policy => "chock's policy",
            Self::Repository => "a bare git repository",
            Self::LeavingLink => "a link that leaves the project",
        }
    }
}

#[rustfmt::skip]
const NAMES: &[(Risk, &[&str])] = &[
    (Risk::Git, &[".git", "git~1", ".gitconfig", ".gitmodules", ".githooks", ".husky", ".pre-commit-config.yaml",
        "lefthook.yml", ".lefthook.yml", "lefthook-local.yml", ".hg", ".jj"]),
    (Risk::Editor, &[".vscode", ".idea", ".zed", ".helix", ".devcontainer", ".devcontainer.json", ".dir-locals.el",
        ".exrc", ".vimrc", ".nvimrc", ".nvim.lua", ".lazy.lua"]),
    (Risk::Agent, &[".claude", ".codex", ".cursor", ".gemini", ".windsurf", ".continue", ".opencode", "opencode.json",
        ".mcp.json", ".aider.conf.yml"]),
    (Risk::Shell, &[".envrc", ".direnv", "mise.toml", ".mise.toml", "mise.local.toml", ".profile", ".bashrc",
        ".bash_profile", ".zshrc", ".zshenv", ".zprofile", ".gdbinit"]),
    (Risk::Policy, &["chock.toml"]),
];

/// A name as the most forgiving filesystem reads it: without case, invisible characters, or trailing dots and spaces.
pub(crate) fn fold(name: &[u8]) -> String {
    let name = String::from_utf8_lossy(name);
    let visible = name.chars().filter(|&character| !chock_printable::can_mislead(character));
    let mut folded: String = visible.flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect();
    folded.truncate(folded.trim_end_matches(['.', ' ']).len());
    folded
}

pub(crate) fn risk_of_name(name: &[u8]) -> Option<Risk> {
    let name = fold(name);
    let listed = NAMES.iter().find(|(_, names)| names.contains(&name.as_str())).map(|&(risk, _)| risk);
    listed.or_else(|| name.ends_with(".code-workspace").then_some(Risk::Editor))
}

/// Whether git refuses `path` as one of its own.
pub(crate) fn is_in_git(path: &RelativePath) -> bool {
    path.names().any(|name| matches!(fold(name).as_str(), ".git" | "git~1"))
}

/// Paths that run by themselves whatever they are called, because git's configuration or a link points to them.
pub(crate) fn pointed_to(root: BorrowedFd, project: &Path, git: &Obeyed) -> Vec<(RelativePath, Risk)> {
    let mut pointers = Vec::new();
    for name in tree::names(root, b"").unwrap_or_default() {
        if let (Some(risk), Ok(path)) = (risk_of_name(&name), RelativePath::new(name)) {
            pointers.push((project.join(path.as_path()), risk));
        }
    }
    pointers.extend(git.paths.iter().map(|path| (path.clone(), Risk::Git)));
    let git_directories = git.git_directories.iter().filter_map(|directory| RelativePath::within(project, directory));
    let mut found: Vec<_> = git_directories.map(|path| (path, Risk::Git)).collect();
    for (path, risk) in pointers {
        let entries = std::fs::read_dir(&path).into_iter().flatten().flatten();
        let links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())).map(|it| it.path());
        for path in links.chain([path]) {
            // A link that dangles now leads somewhere as soon as the sandbox supplies its target.
            let spelt = path.read_link().ok().zip(path.parent()).map(|(target, directory)| directory.join(target));
            let places = [path.canonicalize().ok(), spelt, Some(path)].into_iter().flatten();
            found.extend(places.filter_map(|place| RelativePath::within(project, &place)).map(|path| (path, risk)));
        }
    }
    found.retain(|(path, _)| !path.is_root() && path.names().all(|name| risk_of_name(name).is_none()));
    found.sort_by(|(one, _), (other, _)| one.cmp(other));
    found.dedup();
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_that_a_filesystem_could_fold_is_caught() {
        for name in [".GIT", ".git.", ".git ", ".g\u{200c}it", "GIT~1", ".v\u{17f}code", "choc\u{212a}.toml"] {
            assert!(risk_of_name(name.as_bytes()).is_some(), "{name}");
        }
        for name in [".gitignore", ".github", "git", "env"] {
            assert_eq!(risk_of_name(name.as_bytes()), None, "{name}");
        }
    }
}
