//! What every driver provides.

use std::fmt::Debug;
use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Duration;

use chock_confine::identity::Identity;
use chock_policy::Settings;
use chock_policy::plan::{LimitReport, Node, Plan};
use chock_vmm::{Extents, PageMap, Saved};
use chock_wire::Extension;

use crate::error::{Error, Result};
use crate::policy::Policy;
use crate::spawner::Launcher;
use crate::state::Stored;

/// How long the inside may take to say that it is up.
pub const BOOT: Duration = Duration::from_secs(10);

/// Stretches a deadline by `CHOCK_TIME_SCALE`, for hosts that are emulated or very slow.
pub fn scaled(deadline: Duration) -> Duration {
    let scale = std::env::var("CHOCK_TIME_SCALE").ok().and_then(|scale| scale.parse::<u16>().ok());
    deadline * scale.unwrap_or(1).max(1).into()
}

/// What the rest of Chock may need to know of a driver.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// The changes, /tmp and the home directory are on a disk of the sandbox's own, which the host never reads. Without
    /// one, the changes are a directory of the host's, whose size is watched. A checkpoint of such a disk needs
    /// [`Machine::memory`].
    pub has_own_disk: bool,
    /// The host's files come through a server that can refuse a name, so no mount has to cover it.
    pub filters_by_name: bool,
    /// The device nodes that can be granted, if they are not the host's.
    pub own_devices: Option<&'static [&'static str]>,
    /// The settings with which `chock doctor` tries the driver.
    pub trial: &'static [(&'static str, &'static str)],
}

pub trait Driver: Sync {
    fn abilities(&self) -> Abilities;

    /// The limits that the driver keeps from outside, which the keeper knows nothing of.
    fn limits(&self, settings: &Settings) -> Vec<LimitReport>;

    /// Who the sandbox is to the host's kernel.
    fn identity(&self, _settings: &Settings) -> Result<Identity> {
        Ok(Identity::of_this_process()?)
    }

    /// Starts what needs no plan, so that it gets ready while the plan is made. `link` is the inside's end.
    fn begin(
        &self,
        _policy: &Policy,
        _likely: Option<chock_wire::LikelyRoot>,
        _link: &OwnedFd,
    ) -> Result<Option<Launcher>> {
        Ok(None)
    }

    fn start(&self, request: StartRequest<'_>) -> Result<Started>;
}

pub struct StartRequest<'a> {
    pub policy: &'a Policy,
    pub plan: Plan,
    pub stored: &'a Stored,
    /// The socket on which the inside asks for its streams.
    pub link: OwnedFd,
    /// What [`Driver::begin`] returned.
    pub begun: Option<Launcher>,
    pub saved: Option<SavedMachine<'a>>,
}

/// The machine to go on from, which this driver's [`Memory`] saved.
#[derive(Clone, Copy)]
pub struct SavedMachine<'a> {
    pub pages: &'a File,
    pub saved: &'a Saved,
    /// Whether this sandbox saved it. A fork only reads its parent's pages.
    pub is_own: bool,
}

pub struct Started {
    pub machine: Box<dyn Machine>,
    /// The plan as the keeper is to build it.
    pub plan: Plan,
}

/// The processes that a driver started for one sandbox: the keeper, or the monitor of its guest. They all end with their
/// launcher.
pub trait Machine: Debug + Send + Sync {
    fn launcher(&self) -> &Launcher;

    /// The error for a machine that has ended or been killed. `what` says what was seen from outside.
    fn explain_end(&self, what: &str) -> Error;

    /// The error for a machine that never came up.
    fn explain_failed_boot(&self, error: Error) -> Error {
        error
    }

    /// Adds the driver's own facts to the `enforced` object of the log's `start` record.
    fn describe(&self, _enforced: &mut serde_json::Value) {}

    /// The socket on which the file server asks about names, if the driver [has one](Abilities::filters_by_name).
    fn name_filter(&self) -> Option<&OwnedFd> {
        None
    }

    /// The inside's end of a stream to a port that is this driver's own.
    fn open_stream(&self, _port: u32) -> Result<Option<OwnedFd>> {
        Ok(None)
    }

    /// Makes the mounts of later grants, for the keeper to attach when it is sent the same extension. `nodes` are all
    /// that is new in the private root.
    fn prepare_grants(&self, nodes: Vec<Node>, extension: &mut Extension) -> Result<()>;

    /// Present if a checkpoint can cover the running processes.
    fn memory(&self) -> Option<&dyn Memory> {
        None
    }

    /// Kills the machine, and explains its end.
    fn end_with(&self, what: &str) -> Error {
        self.launcher().kill();
        self.launcher().wait();
        self.explain_end(what)
    }
}

/// What a stopped machine's disk holds: the last save, and the pages that were written since. A restore then rewrites only
/// what differs.
pub type KnownDisk = (Extents, Vec<Range<u64>>);

/// Saving a machine that runs.
pub trait Memory {
    /// Has the machine write its files to its disk and freeze its calls.
    fn freeze(&self) -> Result<()>;

    /// Lets the calls go on. A machine that will not is killed, as its calls would never end.
    fn thaw(&self) -> Result<()>;

    /// Adds what has changed to `pages`. The machine is paused meanwhile.
    fn save(&self, pages: &File) -> Result<Saved>;

    /// Gives a machine that was restored the time and a new random seed, and only then lets its calls go on.
    fn refresh(&self) -> Result<()>;

    /// Whether a new machine with the same plan could go on from its memory. It cannot once later grants have added paths.
    fn can_be_resumed(&self) -> bool;

    /// The parts of the checkpoints' file that the running machine still maps, which must not be freed.
    fn pages_in_use(&self) -> Vec<PageMap>;

    /// Stops the machine for good, and says what its disk holds if that is known.
    fn abandon(&self) -> Option<KnownDisk>;
}

pub fn limit(name: &str, value: u64, by: &str) -> LimitReport {
    LimitReport { limit: name.into(), value, by: vec![by.into()] }
}
