//! A sandbox's directory.
//!
//! | Entry | Holds |
//! |---|---|
//! | `sandbox.json` | the [`Record`] |
//! | `policy.toml` | the whole policy, with which the sandbox starts again |
//! | `audit.jsonl` | the log, unless the policy puts it elsewhere |
//! | `seals.jsonl` | where the log was sealed |
//! | `workspace.json`, `layer/`, `changes/` | the copy of the project: see [`crate::workspace`] |
//! | `layer/kept/` | native, in a sandbox that stays: its home directory, and its changes to caches and its image |
//! | `disk` | microvm: the scratch disk, which the host never mounts or parses |
//! | `checkpoints/` | see [`crate::checkpoint`] |
//! | `frozen-ID`, `handover/` | a fork: its claim on [frozen] layers; the guest that its first start goes on from |
//! | `control` | the socket of a sandbox that stays |
//! | `output/` | what its detached calls wrote |
//!
//! The supervisor holds a lock on the directory for as long as the sandbox runs.

pub mod frozen;
mod homes;
mod index;
mod lifecycle;
mod summary;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use chock_audit::Timestamp;
use chock_common::Context as _;
use chock_policy::{Driver, Name};
use serde::{Deserialize, Serialize};

pub use self::homes::NamedHome;
pub use self::index::{Index, project_key};
pub use self::lifecycle::{Life, clear_doomed, remove_unrecorded};
use crate::error::{Error, Result};
use crate::files::{read_versioned, remove_tree, write_unflushed};
use crate::home::{Home, create_private};
use crate::policy::{self, Lineage, Policy};

/// From version 2 on, a sandbox may rest on an image or on frozen layers, and cannot start without them.
const FORMAT_VERSION: u32 = 2;
const RECORD: &str = "sandbox.json";
const POLICY: &str = "policy.toml";
const LOG: &str = "audit.jsonl";
const SEALS: &str = "seals.jsonl";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub name: Name,
    pub project: PathBuf,
    pub driver: Driver,
    pub created: Timestamp,
    /// Whether `chock start` made it, rather than `chock run`.
    #[serde(rename = "lasting")]
    pub persistent: bool,
    /// The log, where it is not in the directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audit: Option<PathBuf>,
    /// The `hide` patterns that came from an untrusted file, which the stored policy does not show.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub untrusted_hides: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<chock_oci::Digest>,
    /// Whether its files may belong to a root and other users.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_all_users: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<Lineage>,
    /// What its programs and its saved guests are for, as `uname -m` prints it.
    #[serde(default = "only_architecture_of_version_1")]
    pub architecture: String,
}

fn only_architecture_of_version_1() -> String {
    "x86_64".into()
}

#[derive(Clone, Debug)]
pub struct Stored {
    pub path: PathBuf,
    pub record: Record,
}

/// Proof that no other process runs or removes the sandbox.
#[derive(Debug)]
pub struct Lock(#[expect(dead_code, reason = "closing the file is what unlocks it")] File);

pub fn sandboxes(home: &Home) -> PathBuf {
    home.state.join("sandboxes")
}

pub fn fresh_name() -> Result<Name> {
    let mut random = [0; 4];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::INSECURE).doing("choose a name")?;
    Ok(format!("run-{:08x}", u32::from_ne_bytes(random)).parse().doing("choose a name")?)
}

fn lock(path: &Path) -> io::Result<Option<Lock>> {
    let directory = File::open(path)?;
    match directory.try_lock() {
        Ok(()) => Ok(Some(Lock(directory))),
        Err(fs::TryLockError::WouldBlock) => Ok(None),
        Err(fs::TryLockError::Error(error)) => Err(error),
    }
}

impl Stored {
    pub fn create(policy: &Policy, name: Name, persistent: bool) -> Result<(Self, Lock)> {
        let sandboxes = sandboxes(&policy.home);
        create_private(&sandboxes)?;
        Index::track(
            &sandboxes,
            || Self::create_directory(policy, name, persistent),
            |index, created| created.as_ref().map_or(Ok(()), |(stored, _)| index.add(stored)),
        )
    }

    fn create_directory(policy: &Policy, name: Name, persistent: bool) -> Result<(Self, Lock)> {
        let path = sandboxes(&policy.home).join(name.as_str());
        let creating = format!("create {}", path.display());
        match fs::DirBuilder::new().mode(0o700).create(&path) {
            // With no record, it is what a crash or a power cut left of an earlier try.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && Self::lacks_its_record(&path) => {}
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                return Err(Error::state(format_args!(
                    "sandbox {name} exists; choose another name, or run `chock rm {name}`"
                )));
            }
            created => created.doing(&creating)?,
        }
        let lock = lock(&path)
            .doing(&creating)?
            .ok_or_else(|| Error::state(format_args!("sandbox {name} is starting already")))?;
        let record = Record {
            version: FORMAT_VERSION,
            name,
            project: policy.project.clone(),
            driver: policy.settings.driver(),
            created: Timestamp::now(),
            persistent,
            audit: policy.settings.audit().map(|(path, _)| path.into()),
            untrusted_hides: policy.untrusted_hides.clone(),
            image: policy.image_digest.clone(),
            has_all_users: policy.settings.has_all_users(),
            lineage: policy.lineage.clone(),
            architecture: std::env::consts::ARCH.into(),
        };
        let stored = Self { path, record };
        let write = || -> Result<()> {
            fs::write(stored.policy(), policy.to_stored()?).doing(&creating)?;
            let record = serde_json::to_vec_pretty(&stored.record).doing(&creating)?;
            Ok(write_unflushed(&stored.path.join(RECORD), &record).doing(&creating)?)
        };
        // Without its record, no command would list or remove the directory.
        write().inspect_err(|_| _ = remove_tree(&stored.path))?;
        Ok((stored, lock))
    }

    fn read(path: PathBuf) -> io::Result<Self> {
        Ok(Self { record: read_versioned(&path.join(RECORD), FORMAT_VERSION)?, path })
    }

    fn lacks_its_record(path: &Path) -> bool {
        Self::read(path.into()).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    pub fn find(home: &Home, name: &Name) -> Result<Option<Self>> {
        match Self::read(sandboxes(home).join(name.as_str())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => Ok(read.map(Some).doing(format_args!("read sandbox {name}"))?),
        }
    }

    pub fn open(home: &Home, name: &Name) -> Result<Self> {
        Self::find(home, name)?
            .ok_or_else(|| Error::state(format_args!("there is no sandbox {name}; `chock ls` lists them")))
    }

    /// Every sandbox that can be read, oldest first.
    pub fn all(home: &Home) -> Result<Vec<Self>> {
        Self::all_in(&sandboxes(home))
    }

    /// The same, less finished runs that are known to hold no work.
    pub fn listed(home: &Home) -> Result<Vec<Self>> {
        match Index::open(&sandboxes(home)).and_then(|index| index.listed()) {
            Ok(listed) => Ok(listed),
            Err(_) => Self::all(home),
        }
    }

    fn all_in(directory: &Path) -> Result<Vec<Self>> {
        let entries = match fs::read_dir(directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            listed => listed.doing("list the sandboxes")?,
        };
        let mut all: Vec<_> = entries.flatten().filter_map(|entry| Self::read(entry.path()).ok()).collect();
        all.sort_by_key(|stored| stored.record.created);
        Ok(all)
    }

    /// The sandbox of that name, or without one, the latest of the project that the current directory is in.
    pub fn named_or_latest(home: &Home, name: Option<&Name>) -> Result<Self> {
        if let Some(name) = name {
            return Self::open(home, name);
        }
        let here = std::env::current_dir().doing("find the current directory")?;
        let latest = match Self::latest(home, &here)? {
            None => Self::latest(home, &policy::no_project(&home.state))?,
            found => found,
        };
        latest.ok_or_else(|| {
            Error::state("this project has no sandbox yet; name one from `chock ls`, or use `chock run`")
        })
    }

    /// The newest sandbox of the innermost project that `directory` is in.
    fn latest(home: &Home, directory: &Path) -> Result<Option<Self>> {
        let from_index = Index::open(&sandboxes(home))
            .and_then(|index| directory.ancestors().find_map(|project| index.latest(project).transpose()).transpose());
        if let Ok(latest) = from_index {
            return Ok(latest);
        }
        let ours = Self::all(home)?.into_iter().filter(|stored| directory.starts_with(&stored.record.project));
        Ok(ours.max_by_key(|stored| stored.record.project.components().count()))
    }

    pub fn age(&self) -> Duration {
        Duration::from_micros(Timestamp::now().unix_micros().saturating_sub(self.record.created.unix_micros()))
    }

    /// The size of the log, unless the policy keeps it outside the sandbox's directory.
    pub fn own_log_bytes(&self) -> u64 {
        self.path.join(LOG).metadata().map_or(0, |log| log.len())
    }

    /// Whether this is a run whose directory has nothing but its record, its policy and its log.
    fn holds_only_its_log(&self) -> bool {
        let is_plain = |entry: io::Result<fs::DirEntry>| {
            entry.is_ok_and(|entry| [RECORD, POLICY, LOG, SEALS].iter().any(|name| entry.file_name() == *name))
        };
        !self.record.persistent && fs::read_dir(&self.path).is_ok_and(|mut entries| entries.all(is_plain))
    }

    fn parent(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// `None` while the sandbox runs.
    pub fn try_lock(&self) -> Result<Option<Lock>> {
        let held = lock(&self.path).doing(format_args!("lock sandbox {}", self.record.name))?;
        if held.is_some() && self.layer_aside().exists() && !self.layer().exists() {
            fs::rename(self.layer_aside(), self.layer()).doing("take back a restore that was cut short")?;
        }
        Ok(held)
    }

    pub fn record_path(&self) -> PathBuf {
        self.path.join(RECORD)
    }

    /// The state's top directory, which holds that of all sandboxes.
    pub fn state_directory(&self) -> PathBuf {
        self.parent().parent().unwrap_or(&self.path).into()
    }

    pub fn policy(&self) -> PathBuf {
        self.path.join(POLICY)
    }

    /// The policy under which the sandbox last started.
    pub fn load_policy(&self, home: Home) -> Result<Policy> {
        let policy = Policy::from_stored(&self.policy(), home)?;
        Ok(self.own(Policy { untrusted_hides: self.record.untrusted_hides.clone(), ..policy }))
    }

    /// Adds to a policy what this sandbox rests on.
    pub fn own(&self, policy: Policy) -> Policy {
        Policy { image_digest: self.record.image.clone(), lineage: self.record.lineage.clone(), ..policy }
    }

    /// Where a call starts that this process asks for.
    pub fn start_directory(&self) -> PathBuf {
        policy::start_directory(&self.record.project, &self.state_directory())
    }

    pub fn log(&self) -> PathBuf {
        self.record.audit.clone().unwrap_or_else(|| self.path.join(LOG))
    }

    pub fn layer(&self) -> PathBuf {
        layer_in(&self.path)
    }

    /// Where the changes wait for a moment during a restore, on a filesystem that cannot swap two names.
    pub fn layer_aside(&self) -> PathBuf {
        self.path.join("layer-aside")
    }

    pub fn disk(&self) -> PathBuf {
        self.path.join("disk")
    }
}

/// Where a native sandbox with this layer keeps its home directory and caches.
pub fn kept_in(layer: &Path) -> PathBuf {
    layer.join("kept")
}

pub fn layer_in(sandbox: &Path) -> PathBuf {
    sandbox.join("layer")
}
