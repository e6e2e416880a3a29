//! Checkpoints, as they are stored. In a sandbox's `checkpoints/`:
//!
//! | Entry | Holds |
//! |---|---|
//! | `TAG/checkpoint.json` | the [`Manifest`] |
//! | `TAG/layer/` | native: a copy of the sandbox's `layer/`, whose unchanged files are links to the last one's |
//! | `TAG/frozen-ID` | native: once forks lie on it, `layer` is a link to these [frozen](crate::state::frozen) layers |
//! | `TAG/map` | microvm: where its disk and its memory are in `.pages` |
//! | `TAG/memory` | microvm: the rest of the machine, and the supervisor's side of it |
//! | `.pages` | microvm: the pages of all checkpoints |
//! | `.restoring` | microvm: a link to the tag that the disk is being rewound to |
//! | `.draft/` | what is being made or removed; it is renamed into place whole, and a crash leaves only this |

mod guest;
mod sharing;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use chock_audit::Timestamp;
use chock_changes::{Copies, Moment};
use chock_common::Context as _;
use chock_policy::Name;
use chock_vmm::PageMap;
use serde::{Deserialize, Serialize};

pub use self::guest::Map;
pub use self::sharing::Handover;
use crate::error::{Error, Result};
use crate::files::{read_versioned, remove_tree};
use crate::home::create_private;
use crate::state::{Stored, frozen};

const FORMAT_VERSION: u32 = 1;
const MANIFEST: &str = "checkpoint.json";
/// Checkpoints do not count against the disk limit, and an agent may be allowed to make them.
const MAX_CHECKPOINTS: usize = 100;

/// A state of a sandbox that [`Sandbox::restore`](crate::Sandbox::restore) can go back to.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(crate) tag: Name,
    pub(crate) manifest: Manifest,
    pub(crate) notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    pub created: Timestamp,
    pub memory: bool,
    /// When the sandbox had last started.
    pub life: Moment,
}

impl Checkpoint {
    /// Its name within the sandbox.
    pub fn tag(&self) -> &str {
        self.tag.as_str()
    }

    /// Whether it covers the running processes as well as the files. After a restore: whether they came back.
    pub fn has_memory(&self) -> bool {
        self.manifest.memory
    }

    /// What the operation that returned this did not cover, for the user. A listed checkpoint has none.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

pub fn parse_tag(tag: &str) -> Result<Name> {
    tag.parse().map_err(|_| {
        Error::state(format_args!(
            "{tag:?} is not a tag; use up to 64 letters, digits, `-` and `_`, starting with a letter or digit"
        ))
    })
}

fn write_durably(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = File::create(path).doing_to("create", path.display())?;
    file.write_all(bytes).doing_to("write", path.display())?;
    Ok(file.sync_data().doing_to("write", path.display())?)
}

fn sync_directory(path: &Path) -> Result<()> {
    Ok(File::open(path).and_then(|it| it.sync_all()).doing(format_args!("write {}", path.display()))?)
}

/// One sandbox's checkpoints. Only the holder of the sandbox's lock changes them, one change at a time.
#[derive(Debug)]
pub struct CheckpointStore {
    sandbox: Name,
    path: PathBuf,
    state: PathBuf,
    /// The files of the last native checkpoint that this process made. The next one links to those that are unchanged.
    pub last_copies: Copies,
}

/// A directory that is removed when this is dropped, unless it has been renamed.
#[derive(Debug)]
pub struct Draft(PathBuf);

impl Draft {
    pub fn layer(&self) -> PathBuf {
        self.0.join("layer")
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        _ = remove_tree(&self.0);
    }
}

impl CheckpointStore {
    pub fn of(stored: &Stored) -> Self {
        Self {
            sandbox: stored.record.name.clone(),
            path: stored.path.join("checkpoints"),
            state: stored.state_directory(),
            last_copies: Copies::default(),
        }
    }

    pub fn directory(&self, tag: &Name) -> PathBuf {
        self.path.join(tag.as_str())
    }

    pub fn layer(&self, tag: &Name) -> PathBuf {
        self.directory(tag).join("layer")
    }

    fn tags(&self) -> Result<Vec<Name>> {
        match fs::read_dir(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            entries => {
                let entries = entries.and_then(Iterator::collect::<io::Result<Vec<_>>>);
                let entries = entries.doing(format_args!("list {}", self.path.display()))?;
                Ok(entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
            }
        }
    }

    /// A directory that cannot be listed counts as holding checkpoints, so that the sandbox is not removed.
    pub fn is_empty(&self) -> bool {
        self.tags().is_ok_and(|tags| tags.is_empty())
    }

    fn expect(&self, tag: &Name) -> Result<PathBuf> {
        let sandbox = &self.sandbox;
        Some(self.directory(tag)).filter(|directory| directory.exists()).ok_or_else(|| {
            Error::state(format_args!(
                "sandbox {sandbox} has no checkpoint {tag}; `chock checkpoint {sandbox}` lists them"
            ))
        })
    }

    fn damaged(&self, tag: &Name, cause: impl std::fmt::Display) -> Error {
        let sandbox = &self.sandbox;
        Error::state(format_args!(
            "checkpoint {tag} is damaged: {cause}; `chock checkpoint {sandbox} {tag} --remove` removes it"
        ))
    }

    pub fn open(&self, tag: &Name) -> Result<Checkpoint> {
        let manifest =
            read_versioned(&self.expect(tag)?.join(MANIFEST), FORMAT_VERSION).map_err(|error| match error.kind() {
                io::ErrorKind::Unsupported => {
                    Error::state(format_args!("a newer chock made checkpoint {tag}; upgrade chock"))
                }
                _ => self.damaged(tag, error),
            })?;
        Ok(Checkpoint { tag: tag.clone(), manifest, notes: Vec::new() })
    }

    /// Oldest first.
    pub fn list(&self) -> Result<Vec<Checkpoint>> {
        let mut all = Vec::new();
        for tag in self.tags()? {
            match self.open(&tag) {
                // It was removed meanwhile.
                Err(_) if !self.directory(&tag).exists() => {}
                opened => all.push(opened?),
            }
        }
        all.sort_by_key(|checkpoint| checkpoint.manifest.created);
        Ok(all)
    }

    pub fn draft(&self) -> Result<Draft> {
        let path = self.path.join(".draft");
        create_private(&self.path)?;
        remove_tree(&path).doing(format_args!("clear {}", path.display()))?;
        create_private(&path).map(|()| Draft(path))
    }

    pub fn check_room_for(&self, tag: &Name) -> Result<()> {
        let (sandbox, tags) = (&self.sandbox, self.tags()?);
        let (cause, old) = match tags.len() {
            _ if tags.contains(tag) => (format!("a checkpoint {tag} already; choose another tag, or"), tag.as_str()),
            MAX_CHECKPOINTS.. => (format!("{MAX_CHECKPOINTS} checkpoints, which is the most;"), "TAG"),
            _ => return Ok(()),
        };
        Err(Error::state(format_args!("sandbox {sandbox} has {cause} run `chock checkpoint {sandbox} {old} --remove`")))
    }

    /// All else in the draft must be on the disk.
    pub fn publish(&self, draft: Draft, tag: Name, life: Moment, memory: bool) -> Result<Checkpoint> {
        let manifest = Manifest { version: FORMAT_VERSION, created: Timestamp::now(), memory, life };
        let storing = format!("store checkpoint {tag}");
        write_durably(&draft.0.join(MANIFEST), &serde_json::to_vec_pretty(&manifest).doing(&storing)?)?;
        sync_directory(&draft.0)?;
        fs::rename(&draft.0, self.directory(&tag)).doing(storing)?;
        sync_directory(&self.path).map(|()| Checkpoint { tag, manifest, notes: Vec::new() })
    }

    /// `in_use` is what a running guest rests on.
    pub fn remove(&self, tag: &Name, in_use: Vec<PageMap>) -> Result<()> {
        if self.unfinished_restore().is_some_and(|target| target == tag.as_str()) {
            let sandbox = &self.sandbox;
            return Err(Error::state(format_args!(
                "sandbox {sandbox} is halfway back to checkpoint {tag}; run `chock start {sandbox}`, or restore another"
            )));
        }
        let (directory, draft) = (self.expect(tag)?, self.draft()?);
        fs::rename(directory, &draft.0).doing(format_args!("remove checkpoint {tag}"))?;
        sync_directory(&self.path)?;
        drop(draft);
        frozen::remove_unclaimed(&self.state)?;
        self.free_pages(in_use)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_of_version_1_is_read() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/checkpoint-v1");
        let checkpoints = CheckpointStore {
            sandbox: "old".parse().unwrap(),
            state: path.clone(),
            path,
            last_copies: Copies::default(),
        };
        let all = checkpoints.list().unwrap();
        let listed: Vec<_> = all.iter().map(|it| (it.tag(), it.has_memory())).collect();
        assert_eq!(listed, [("files", false), ("guest", true)]);

        let (pages, (length, map)) = checkpoints.open_guest(&all[1].tag).unwrap();
        let disk = tempfile::tempfile().unwrap();
        chock_vmm::rewind_disk((&disk, length), &pages, &map.disk, None).unwrap();
        assert_eq!(
            io::read_to_string(disk).unwrap(),
            ["\0".repeat(4096), "disk".repeat(1024), "\0".repeat(4096)].concat()
        );
        assert!(checkpoints.memory::<()>(&all[1].tag, &[1; 32]).unwrap().is_none());
    }
}
