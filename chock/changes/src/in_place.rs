//! Guarding the self-running files of a checkout that a sandbox works on directly.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use crate::error::Context;
use crate::git::ignored::IgnoreRules;
use crate::git::is_repository;
use crate::git::obeyed::Obeyed;
use crate::self_running::{fold, pointed_to, risk_of_name};
use crate::{Error, Moment, RelativePath, Result, Risk, tree};

/// Each costs a mount or two.
const MAX_GUARDED: usize = 2000;
/// The entries of a git directory that name commands or another git directory. Commits need none of them written.
const GIT_CONTROLS: [&str; 5] = ["config", "config.worktree", "hooks", "commondir", "gitdir"];
/// Git must be able to write these, and they can hold commands, so they are only reported.
const GIT_SCRIPTS: [&str; 1] = ["rebase-merge"];

/// The self-running files of a tree at one time.
#[derive(Debug)]
pub struct Guard {
    root: PathBuf,
    survey: Survey,
}

#[derive(Debug, Default)]
struct Survey {
    /// The places that exist and can be mounted over.
    guarded: BTreeSet<RelativePath>,
    /// Every file and link in a self-running place, with its inode and change time.
    stamps: BTreeMap<RelativePath, (Risk, u64, Moment)>,
    /// Ignored directories, which are not searched.
    skipped: BTreeSet<RelativePath>,
    /// The directories that have a `.git`.
    checkouts: Vec<RelativePath>,
    /// Those of the checkouts, which are guarded part by part, whatever their names.
    git_directories: BTreeSet<PathBuf>,
    pointed_to: Vec<(RelativePath, Risk)>,
    /// Directories that could not be searched.
    closed: BTreeSet<RelativePath>,
}

impl Guard {
    /// Searches `root`, apart from the directories that git ignores.
    pub fn new(root: &Path) -> Result<Self> {
        let no_replacements = BTreeMap::new();
        let mut rules = IgnoreRules::new(root, &no_replacements);
        let survey = Survey::take(root, None, &mut |directory| rules.ignores(directory, true))?;
        if survey.guarded.len() > MAX_GUARDED {
            let (what, remedy) = ("the number of self-running files", "choose a smaller project, or drop --in-place");
            return Err(Error::Ceiling { what, ceiling: MAX_GUARDED as u64, remedy });
        }
        Ok(Self { root: root.to_owned(), survey })
    }

    /// What to mount read-only. None lies beneath another.
    pub fn read_only(&self) -> impl Iterator<Item = &RelativePath> {
        let guarded = &self.survey.guarded;
        guarded.iter().filter(|path| !path.ancestors().skip(1).any(|ancestor| guarded.contains(&ancestor)))
    }

    /// The directories above those. As mount points they cannot be renamed to make room for a replacement.
    pub fn pinned(&self) -> BTreeSet<RelativePath> {
        self.read_only().flat_map(|path| path.ancestors().skip(1)).collect()
    }

    /// The self-running files that have appeared or changed, and with no risk the directories that were made unreadable.
    ///
    /// It skips what was ignored at the start, whatever the sandbox has made of the rules since.
    pub fn changed(&self) -> Result<Vec<(RelativePath, Option<Risk>)>> {
        let before = &self.survey;
        let now = Survey::take(&self.root, Some(before), &mut |directory| before.skipped.contains(directory))?;
        let changed = now.stamps.into_iter().filter(|(path, stamp)| before.stamps.get(path) != Some(stamp));
        let closed = now.closed.difference(&before.closed).map(|path| (path.clone(), None));
        Ok(changed.map(|(path, (risk, ..))| (path, Some(risk))).chain(closed).collect())
    }
}

type IsSkipped<'a> = &'a mut dyn FnMut(&RelativePath) -> bool;

impl Survey {
    fn take(root_path: &Path, before: Option<&Self>, is_skipped: IsSkipped) -> Result<Self> {
        let root = tree::open_root(root_path).during("open", root_path.display())?;
        let mut survey = Self::default();
        survey.search(root.as_fd(), &RelativePath::ROOT, is_skipped)?;
        // Only the repositories from the start count as such. A later one is reported, and exempts nothing.
        let checkouts = before.unwrap_or(&survey).checkouts.iter().map(|path| root_path.join(path.as_path()));
        let git = Obeyed::find(root_path, checkouts);
        let mut places = pointed_to(root.as_fd(), root_path, &git);
        survey.git_directories = git.git_directories;
        let exempt = &before.unwrap_or(&survey).git_directories;
        places.retain(|(path, _)| !exempt.contains(&root_path.join(path.as_path())));
        places.extend(before.into_iter().flat_map(|before| before.pointed_to.iter().cloned()));
        for (path, risk) in &places {
            survey.guard(root.as_fd(), path, *risk)?;
        }
        survey.pointed_to = places;
        Ok(survey)
    }

    fn search(&mut self, root: BorrowedFd, directory: &RelativePath, is_skipped: IsSkipped) -> Result<()> {
        let entries = self.list(root, directory)?;
        let has = |name: &str| entries.iter().any(|(entry, _)| entry.eq_ignore_ascii_case(name.as_bytes()));
        let is_git = fold(directory.name()) == ".git" || is_repository(has);
        // A checkout that is dressed up as a repository still has its own files.
        let is_only_git = is_git && directory.names().any(|name| fold(name) == ".git");
        self.checkouts.extend(has(".git").then(|| directory.clone()));
        for (name, kind) in &entries {
            let Ok(path) = directory.join(name) else {
                self.closed.insert(directory.clone());
                continue;
            };
            let (folded, is_directory) = (fold(name), *kind == FileType::Directory);
            if is_git && GIT_CONTROLS.contains(&folded.as_str()) {
                self.guard(root, &path, Risk::Git)?;
            } else if is_git && GIT_SCRIPTS.contains(&folded.as_str()) {
                self.stamp(root, &path, Risk::Git)?;
            } else if let Some(risk) = risk_of_name(name).filter(|_| !(is_directory && folded == ".git")) {
                self.guard(root, &path, risk)?;
            } else if is_directory && (!is_only_git || matches!(folded.as_str(), "modules" | "worktrees")) {
                if is_skipped(&path) {
                    self.skipped.insert(path);
                } else {
                    self.search(root, &path, is_skipped)?;
                }
            }
        }
        Ok(())
    }

    fn guard(&mut self, root: BorrowedFd, path: &RelativePath, risk: Risk) -> Result<()> {
        if matches!(self.stamp(root, path, risk)?, Some(FileType::Directory | FileType::RegularFile)) {
            self.guarded.insert(path.clone());
        }
        Ok(())
    }

    fn stamp(&mut self, root: BorrowedFd, path: &RelativePath, risk: Risk) -> Result<Option<FileType>> {
        let Ok(Some(status)) = tree::status(root, path.as_bytes()) else { return Ok(None) };
        if status.is_directory() {
            for (name, _) in self.list(root, path)? {
                match path.join(name) {
                    Ok(entry) => _ = self.stamp(root, &entry, risk)?,
                    Err(_) => _ = self.closed.insert(path.clone()),
                }
            }
        } else {
            self.stamps.insert(path.clone(), (risk, status.0.stx_ino, status.changed()));
        }
        Ok(Some(status.kind()))
    }

    fn list(&mut self, root: BorrowedFd, directory: &RelativePath) -> Result<Vec<(Vec<u8>, FileType)>> {
        let mut entries = Vec::new();
        let listed = tree::open_directory(root, directory.as_bytes())
            .and_then(|opened| tree::for_each_entry(opened, |name, kind| entries.push((name.to_vec(), kind))));
        match tree::if_present(listed) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => _ = self.closed.insert(directory.clone()),
            listed => _ = listed.during("list", directory)?,
        }
        Ok(entries)
    }
}
