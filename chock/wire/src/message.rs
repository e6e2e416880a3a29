//! What supervisor and keeper say to each other. Both ends are the same executable, so nothing here is stored or promised.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::time::Duration;

use chock_policy::plan::{Amendment, Enforced, Ids, Limits, Node, Plan, Scratch};
use chock_policy::{Trace, User};
use serde::{Deserialize, Serialize};

use crate::Message;
use crate::agent::Freshness;

/// The most bytes of a standard stream in one message.
pub const CHUNK_BYTES: usize = 64 * 1024;
/// The most bytes of one standard stream that may be on their way at once.
pub const WINDOW_BYTES: usize = 512 * 1024;
/// What may follow beyond the window once a call has ended, so that a stalled reader cannot hold up its exit record.
pub const TAIL_BYTES: usize = 1024 * 1024 + CHUNK_BYTES;
/// The most calls that a sandbox runs at once.
pub const MAX_CALLS: usize = 512;

/// Where the guest's init mounts the shares, and the scratch disk's directories.
pub const GUEST_SHARES: &str = "/shares";
pub const GUEST_LAYER: &str = "/disk/layer";
pub const GUEST_KEPT: &str = "/disk/kept";
pub const GUEST_SCRATCH: &str = "/disk/scratch";
/// Where a guest's keeper has the share of later grants.
pub const GUEST_RESERVE: &str = "/.chock/closed/grants";

/// Issued by the host, and never used twice in a sandbox's life.
pub type CallId = u32;
/// What the eBPF tracer reports as the call of every shared process. The supervisor follows the forks to find the real one.
pub const ANY_CALL: CallId = CallId::MAX;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToKeeper {
    Setup(Box<Setup>),
    /// With its time limit. The keeper keeps that too, since the user may stop the supervisor with Ctrl-Z.
    Call(CallId, Box<Call>, Option<Duration>),
    /// Gives a running call another time limit, from now.
    SetTimeout(CallId, Option<Duration>),
    Input(CallId, #[serde(with = "serde_bytes")] Vec<u8>),
    InputEnd(CallId),
    /// So many bytes have been passed on, and as many more may be sent.
    OutputTaken(CallId, Stream, u32),
    /// Nobody reads this stream any more.
    OutputClosed(CallId, Stream),
    Signal(CallId, i32),
    Resize(CallId, WindowSize),
    Kill(CallId),
    Stop,
    /// It takes effect for the calls that run, and before any later one starts.
    Amend(Vec<Amendment>),
    /// The host has changed the project, and the calls that run should see that.
    Refresh,
    /// Answered with [`FromKeeper::Processes`].
    ListProcesses,
    /// Answered with [`FromKeeper::Extended`].
    Extend(Box<Extension>),
}

/// What `chock grant` adds to a sandbox that runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extension {
    /// The whole private root from now on.
    pub nodes: Vec<Node>,
    /// Its new nodes that lie beneath no other new one. Each but a link has a mount waiting on [`link::MOUNTS`](crate::link::MOUNTS).
    pub added: Vec<Node>,
    /// The earlier mounts that a new one would cover. Each is put back on top.
    pub covered: Vec<PathBuf>,
    /// In a guest, the mounts are not sent. They lie in this directory of the [reserve](chock_policy::plan::Content::Reserve).
    pub in_reserve: Option<PathBuf>,
    /// More loopback addresses that lead to the host.
    pub host_ports: Vec<SocketAddrV4>,
}

/// A process of a call, or of a job that a call has left.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub call: CallId,
    /// As the call sees it.
    pub pid: u32,
    /// The start of its command line, with a NUL after each argument.
    #[serde(with = "serde_bytes")]
    pub arguments: Vec<u8>,
    /// Whether it has an inotify instance.
    pub watches_files: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromKeeper {
    /// The inside is up, and has seen nothing of any project yet.
    Hello,
    Ready(Box<Enforced>),
    /// The sandbox could not be built, or cannot go on.
    Failed(Failure),
    Output(CallId, Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    InputTaken(CallId, u32),
    /// The relay's resolver gave a name this stand-in address.
    Named(Ipv4Addr, String),
    /// Whole raw events of the tracer's, for `chock_audit::Decoder`.
    Events(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The filter stopped a process at a forbidden system call, and the keeper killed it.
    Forbidden(CallId, Forbidden),
    /// With shared processes: the call's command has this id. It comes before any event of that command.
    Started(CallId, u32),
    /// The command has ended, and all its output has been sent. So has every other process, unless there are jobs.
    Ended(CallId, Ended),
    /// The last of the processes that an ended call had left is gone.
    JobsEnded(CallId),
    Processes(Vec<ProcessInfo>),
    Extended(Result<(), Failure>),
    /// The relay of a closed network did not start. The sandbox goes on, with loopback only.
    NoRelay(Failure),
    /// The keeper is done. Its end now waits for the host's disk, as an overlay that honours `fsync` is unmounted.
    Unmounting,
    /// From a native sandbox with one call: its processes have ended, and every event is sent. Only the keeper's exit and
    /// the unmounts remain.
    Finished,
}

impl Message for ToKeeper {
    const MAX_BYTES: usize = 64 << 20;
}

impl Message for FromKeeper {
    const MAX_BYTES: usize = 1 << 20;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setup {
    pub plan: Plan,
    pub trace: Trace,
    pub network: NetworkSetup,
    /// No second call will come, so nothing need be made ready for one.
    pub has_one_call: bool,
    /// A guest's disk may have been kept for its home directory alone, and then its earlier layer must go.
    pub is_workspace_new: bool,
    /// Whether it can stop and start again. Then `chock grant` may add to it, and its root and home outlast a power cut.
    pub stays: bool,
    /// For a guest's clock and its random numbers.
    pub freshness: Freshness,
    /// `None` where the changes are on a disk of the right size.
    pub disk_cap: Option<DiskCap>,
}

/// The part of a [`Setup`] that follows from the policy alone. A native sandbox is begun with it while its plan is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outline {
    pub trace: Trace,
    pub limits: Limits,
    /// Whether the setup will have a [`DiskCap`].
    pub has_disk_cap: bool,
    /// In a sandbox with all users, where their block of ids starts on the host.
    pub others: Option<Ids>,
}

/// The nodes that a native sandbox's plan will most likely have. Its keeper mounts them while it waits for the plan.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LikelyRoot {
    pub nodes: Vec<Node>,
    pub scratch: Scratch,
    /// As [`Setup::stays`].
    pub stays: bool,
}

impl Setup {
    pub fn outline(&self, others: Option<Ids>) -> Outline {
        Outline { trace: self.trace, limits: self.plan.limits, has_disk_cap: self.disk_cap.is_some(), others }
    }
}

/// The most that a directory of the host's may take up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskCap {
    pub layer: PathBuf,
    /// The directory that holds a named home, which counts too.
    pub home: Option<PathBuf>,
    pub bytes: u64,
}

/// All that the relay needs. The rules stay with the supervisor.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkSetup {
    /// Nothing is allowed, in either direction.
    pub is_closed: bool,
    /// Loopback addresses that lead to the host, each with the `HOST:PORT` to ask the broker for.
    pub host_ports: Vec<(SocketAddrV4, String)>,
    pub published: Vec<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// The program, then its arguments.
    pub args: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
    pub terminal: Option<Terminal>,
    /// Another user than the sandbox's own.
    pub user: Option<User>,
}

impl Call {
    /// With no variables, terminal or user of its own.
    pub fn new(args: Vec<OsString>, directory: impl Into<OsString>) -> Self {
        Self { args, environment: Vec::new(), directory: directory.into(), terminal: None, user: None }
    }
}

/// A private terminal for standard output, and perhaps for the other two streams. The rest are pipes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terminal {
    pub size: WindowSize,
    pub input: bool,
    pub errors: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Output,
    Errors,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Output, Self::Errors];

    pub fn of<T>(self, [output, errors]: &mut [T; 2]) -> &mut T {
        match self {
            Self::Output => output,
            Self::Errors => errors,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub layer: String,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forbidden {
    /// As the call's own pid namespace numbers it.
    pub pid: u32,
    pub comm: Vec<u8>,
    pub number: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    pub how: How,
    /// Whether the sandbox's cap on memory killed a process while the call ran.
    pub hit_memory: bool,
    /// Whether its cap on processes refused one.
    pub hit_pids: bool,
    /// Whether /tmp had no room left at the end.
    pub scratch_is_full: bool,
    /// The limit at which the keeper killed the call.
    pub killed_at: Option<Limit>,
    /// How many processes the command left behind that were killed at its end.
    pub killed_processes: u32,
    /// With shared processes, whether some go on. [`FromKeeper::JobsEnded`] then follows.
    pub has_jobs: bool,
    /// Whether the filter refused a new namespace.
    pub wanted_namespace: bool,
    /// Whether the host gave the filter no listener.
    pub lacked_listener: bool,
}

impl Ended {
    /// An end at which nothing else happened.
    pub fn plain(how: How) -> Self {
        let (hit_memory, hit_pids, scratch_is_full, has_jobs, wanted_namespace) = Default::default();
        Self {
            how,
            hit_memory,
            hit_pids,
            scratch_is_full,
            killed_at: None,
            killed_processes: 0,
            has_jobs,
            wanted_namespace,
            lacked_listener: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    Time,
    Disk,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum How {
    Exited(u8),
    Signalled(u8),
    /// The command's own process was killed at a forbidden system call.
    Forbidden,
    /// A layer could not be applied, and the command did not run.
    Refused(Failure),
}
