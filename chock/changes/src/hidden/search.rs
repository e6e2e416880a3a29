//! Deciding whether a path of the project is hidden, and finding those that are.

use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use chock_common::Context as _;
use chock_policy::credentials::holds_private_key;
use rustix::fs::FileType;

use super::Hidden;
use super::listings::{Candidates, Listings};
use super::names::{HideNames, HideRules, Suspicion};
use crate::git::ignored::IgnoreRules;
use crate::{Error, RelativePath, Result, tree};

/// Each hidden path costs start-up time.
const MAX_HIDDEN: usize = 10_000;
/// A directory with this many entries, all of them matches, is hidden as one.
pub(super) const HIDDEN_AS_ONE: usize = 64;
/// Reading git's ignore rules takes longer than listing this many directories, so a search of a small project does
/// without them until it meets a credential.
const LISTED_UNASKED: usize = 16;
/// A file that has a private key after its certificates has it within this many bytes.
const KEY_FILE_BYTES: u64 = 1 << 20;

/// The rules for one project, with what git says of its files.
pub struct Hider {
    project: PathBuf,
    root: OwnedFd,
    names: HideNames,
    git: IgnoreRules<'static>,
    /// What was hidden at the start. It stays hidden whatever the host puts there.
    kept: Hidden,
    listings: Listings,
}

/// What a search found.
#[derive(Debug, Default)]
pub struct Found {
    pub by_pattern: Hidden,
    /// Untracked credentials.
    pub by_default: Hidden,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reason {
    Pattern,
    Default,
}

struct Search<'a> {
    found: Vec<(RelativePath, Reason)>,
    listed: usize,
    /// Only at the start can a directory be hidden for what is in it. Later a call may be using it.
    is_first: bool,
    before_listing: &'a mut dyn FnMut(&RelativePath),
}

#[derive(Default)]
struct Listed {
    candidates: Candidates,
    /// How many entries it has, or 0 if the listing was remembered.
    count: usize,
    /// Set if an entry's path is too long to be named.
    unnamed: Option<Error>,
}

impl Found {
    pub fn paths(&self) -> impl Iterator<Item = &RelativePath> {
        self.by_pattern.paths().chain(self.by_default.paths())
    }
}

impl Search<'_> {
    fn finish(self) -> Result<Found> {
        let with =
            |wanted| self.found.iter().filter(move |(_, reason)| *reason == wanted).map(|(path, _)| path.clone());
        let by_pattern: Hidden = with(Reason::Pattern).collect();
        let by_default = with(Reason::Default).filter(|path| !by_pattern.covers(path)).collect();
        let found = Found { by_pattern, by_default };
        if found.paths().count() > MAX_HIDDEN {
            let (what, remedy) =
                ("the number of hidden paths", "hide their directories instead, or let them in with --show");
            return Err(Error::Ceiling { what, ceiling: MAX_HIDDEN as u64, remedy });
        }
        Ok(found)
    }
}

impl Hider {
    pub fn new(project: &Path, rules: &HideRules) -> Result<Self> {
        Ok(Self {
            project: project.to_owned(),
            root: tree::open_root(project).doing_to("open", project.display())?,
            names: HideNames::new(rules)?,
            git: IgnoreRules::of(project),
            kept: Hidden::default(),
            listings: Listings::default(),
        })
    }

    /// Searches the whole project for a sandbox that starts. It lists only the directories in which a rule could match.
    pub fn start(&mut self) -> Result<Found> {
        let mut search = Search { found: Vec::new(), listed: 0, is_first: true, before_listing: &mut |_| () };
        self.search_directory(&RelativePath::ROOT, &mut search)?;
        search.finish()
    }

    /// From now on `hidden` counts as matched by a pattern.
    pub fn keep(&mut self, hidden: Hidden) {
        // A path can be kept whatever its name, so its directory's listing may lack it.
        self.listings.forget(|directory| hidden.is_within(directory));
        self.kept = hidden;
    }

    pub fn kept(&self) -> &Hidden {
        &self.kept
    }

    /// For a sandbox that works in place, which could make a name tracked or ignored before the host uses it.
    pub fn freeze(&mut self) {
        self.git.freeze();
    }

    /// Searches at and beneath each of `paths`, and calls `before_listing` with each directory that it looks into.
    pub fn search(&mut self, paths: &[RelativePath], before_listing: &mut dyn FnMut(&RelativePath)) -> Result<Found> {
        self.git.forget();
        let mut search = Search { found: Vec::new(), listed: 0, is_first: false, before_listing };
        for path in paths {
            let Ok(Some(status)) = tree::status(&self.root, path.as_bytes()) else { continue };
            if let Some(reason) = self.reason(path, status.kind()) {
                self.add(path.clone(), status.kind(), reason, &mut search);
            } else if status.is_directory() {
                self.search_directory(path, &mut search)?;
            }
        }
        search.finish()
    }

    /// As [`HideNames::may_hide`], which is quick.
    pub fn may_hide(&self, path: &RelativePath) -> bool {
        self.names.may_hide(path)
    }

    /// Whether `path` is hidden now. With no `kind` it is judged as what the host has there, or else as a new file.
    pub fn hides(&mut self, path: &RelativePath, kind: Option<FileType>) -> bool {
        self.git.forget();
        let on_host = || tree::status(&self.root, path.as_bytes()).ok().flatten().map(|status| status.kind());
        let kind = kind.or_else(on_host).unwrap_or(FileType::RegularFile);
        self.reason(path, kind).is_some()
            || path.ancestors().skip(1).any(|above| self.reason(&above, FileType::Directory).is_some())
    }

    /// Whether `path` is hidden for no other reason than that it is a credential, and was not so at the start.
    pub fn is_hidden_by_default(&mut self, path: &RelativePath) -> bool {
        let Ok(Some(status)) = tree::status(&self.root, path.as_bytes()) else { return false };
        self.reason(path, status.kind()) == Some(Reason::Default)
    }

    /// Whether anything at or beneath `path` is hidden. A directory that cannot be searched counts as holding something.
    pub fn holds_hidden(&mut self, path: &RelativePath) -> bool {
        !self.search(std::slice::from_ref(path), &mut |_| ()).is_ok_and(|found| found.paths().next().is_none())
    }

    pub fn is_tracked(&mut self, path: &RelativePath) -> bool {
        self.git.tracks(path)
    }

    pub fn is_ignored(&mut self, path: &RelativePath) -> bool {
        self.git.ignores(path, self.project.join(path.as_path()).is_dir())
    }

    /// Why the entry `path` is hidden, leaving aside the directories above it.
    fn reason(&mut self, path: &RelativePath, kind: FileType) -> Option<Reason> {
        if path.is_root() {
            return None;
        }
        if self.kept.covers(path) || self.names.matches_pattern(path) {
            return Some(Reason::Pattern);
        }
        let is_credential = match self.names.suspicion(path)? {
            _ if kind == FileType::Directory => self.names.is_place(path) && !self.names.may_show_within(path),
            // A link named `.env` may lead to a Python environment.
            _ if kind == FileType::Symlink && self.project.join(path.as_path()).is_dir() => self.names.is_place(path),
            Suspicion::Credential => true,
            Suspicion::KeyFile => self.has_private_key(path),
        };
        (is_credential && !self.is_ignored_directory(&path.parent()) && !self.git.tracks(path))
            .then_some(Reason::Default)
    }

    fn is_ignored_directory(&mut self, directory: &RelativePath) -> bool {
        !directory.is_root() && !self.names.is_place(directory) && self.git.ignores(directory, true)
    }

    fn has_private_key(&self, path: &RelativePath) -> bool {
        let real = self.target_in_project(path).unwrap_or_else(|| path.clone());
        let Ok(file) = tree::open_file(&self.root, real.as_bytes()) else { return false };
        let mut content = Vec::new();
        file.take(KEY_FILE_BYTES).read_to_end(&mut content).is_ok() && holds_private_key(&content)
    }

    fn search_directory(&mut self, directory: &RelativePath, search: &mut Search) -> Result<()> {
        let by_pattern = self.names.pattern_enters(directory);
        let is_wanted = by_pattern
            || self.kept.is_within(directory)
            || self.names.credentials_enter(directory)
                && (search.listed < LISTED_UNASKED || !self.is_ignored_directory(directory));
        if !is_wanted {
            return Ok(());
        }
        search.listed += 1;
        (search.before_listing)(directory);
        let listed = match tree::if_present(self.list(directory, search.is_first)) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                // It cannot be listed, but a file in it might still be opened by name.
                search.found.extend(by_pattern.then(|| (directory.clone(), Reason::Pattern)));
                return Ok(());
            }
            listed => listed.doing_to("list", directory)?.unwrap_or_default(),
        };
        if let Some(error) = listed.unnamed.filter(|_| by_pattern) {
            return Err(error);
        }

        let (first_found, mut matches) = (search.found.len(), 0);
        for (path, kind) in listed.candidates {
            if let Some(reason) = self.reason(&path, kind) {
                matches += usize::from(reason == Reason::Pattern);
                self.add(path, kind, reason, search);
            } else if kind == FileType::Directory {
                self.search_directory(&path, search)?;
            }
        }
        if search.is_first && matches == listed.count && matches >= HIDDEN_AS_ONE && !directory.is_root() {
            let targets: Vec<_> =
                search.found.drain(first_found..).filter(|(path, _)| !path.starts_with(directory)).collect();
            search.found.extend(targets);
            search.found.push((directory.clone(), Reason::Pattern));
        }
        Ok(())
    }

    fn list(&mut self, directory: &RelativePath, is_first: bool) -> io::Result<Listed> {
        let opened = tree::open_directory(&self.root, directory.as_bytes())?;
        let mut listed = Listed::default();
        if !is_first && let Some(candidates) = self.listings.recall(directory, &opened) {
            return Ok(Listed { candidates, ..listed });
        }
        let version = if is_first { self.listings.settled_version(&opened) } else { None };
        tree::for_each_entry(opened, |name, kind| {
            listed.count += 1;
            match directory.join(name) {
                Ok(path) if kind == FileType::Directory || self.kept.covers(&path) || self.names.may_hide(&path) => {
                    listed.candidates.push((path, kind));
                }
                Ok(_) => {}
                Err(error) => listed.unnamed = Some(error),
            }
        })?;
        if let Some(version) = version.filter(|_| listed.unnamed.is_none()) {
            self.listings.remember(directory, version, &listed.candidates);
        }
        Ok(listed)
    }

    fn add(&mut self, path: RelativePath, kind: FileType, reason: Reason, search: &mut Search) {
        // Hiding a link alone would leave its content readable under the other name.
        if kind == FileType::Symlink
            && let Some(target) = self.target_in_project(&path)
            && (reason == Reason::Pattern || !self.git.tracks(&target) && !self.names.is_shown(&target))
        {
            search.found.push((target, reason));
        }
        search.found.push((path, reason));
    }

    fn target_in_project(&self, link: &RelativePath) -> Option<RelativePath> {
        RelativePath::within(&self.project, &self.project.join(link.as_path()).canonicalize().ok()?)
    }
}
