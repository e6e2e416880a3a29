//! One line of the log.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{FileAccess, NetAccess, Outcome, Process, Text, Timestamp, Verdict};

/// The `v` of the records that this version writes.
pub const FORMAT_VERSION: u32 = 1;

/// A record. Its line ends with one more field, `hash`, which [`crate::chain`] adds and checks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Record {
    pub v: u32,
    /// The record's place in the log, from 1.
    pub seq: u64,
    pub time: Timestamp,
    pub source: Source,
    #[serde(flatten)]
    pub event: Event,
}

/// Who reported an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Chock,
    Ebpf,
    Syscall,
    Broker,
}

/// What an approver is asked about: a call, or a host and a port.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Subject {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub directory: Option<Text>,
    /// The names of the variables that the call sets over the policy's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variables: Vec<Text>,
    /// The user that the call names, if it is not to run as the sandbox's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
}

/// Why a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Exited,
    Signal,
    Timeout,
    /// It ran into a limit on memory, disk or the like.
    Limit,
    /// It made a forbidden system call.
    Filter,
    /// Its caller ended it or went away.
    Cancelled,
    /// Chock could not start it or could not go on.
    Error,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Event {
    /// A sandbox started. `enforced` is what really took effect.
    Start {
        sandbox: String,
        project: Text,
        driver: String,
        trace: String,
        version: String,
        policy: Value,
        enforced: Value,
    },
    /// A call started.
    Call {
        call: u32,
        args: Vec<Text>,
        directory: Text,
        /// The user that it named, if it did not run as the sandbox's own.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<Text>,
    },
    /// The approver was asked. `reason` says why it is not `allowed`.
    Approval {
        #[serde(flatten)]
        subject: Subject,
        outcome: Outcome,
        #[serde(skip_serializing_if = "Option::is_none")]
        reason: Option<Text>,
    },
    /// A call ended. `status` is chock's exit status for it.
    Exit {
        call: u32,
        status: i32,
        #[serde(skip_serializing_if = "Option::is_none")]
        signal: Option<i32>,
        reason: Ending,
    },
    /// Chock refused to go on, because `layer` could not be applied or kept.
    Error {
        #[serde(skip_serializing_if = "Option::is_none")]
        call: Option<u32>,
        layer: String,
        message: Text,
    },
    /// The sandbox's state was saved. `memory` says whether its processes were, besides its files.
    Checkpoint {
        tag: String,
        memory: bool,
    },
    /// The sandbox goes back to a checkpoint. A `start` follows, or an `error`.
    Restore {
        tag: String,
        memory: bool,
    },
    /// Copies of the sandbox were made, under the names in `args`. The log of each starts with the hash of this record.
    Copies {
        args: Vec<Text>,
        /// The checkpoint that they are copies of.
        #[serde(skip_serializing_if = "Option::is_none")]
        tag: Option<String>,
    },
    /// The user has added to the policy of a sandbox that runs.
    Grant {
        /// The additions, as flags. A variable's value is left out.
        args: Vec<Text>,
    },
    /// The sandbox ended.
    Stop,
    /// The holder of `key` wrote the records `from` that one to this. `signature` must stay the last field.
    Seal {
        from: u64,
        key: String,
        signature: String,
    },
    Open(FileAccess),
    Exec(FileAccess),
    /// A new file, by `mknod` or by the `open` that is recorded next.
    Create(FileAccess),
    Unlink(FileAccess),
    Rename(FileAccess),
    Link(FileAccess),
    Symlink(FileAccess),
    Mkdir(FileAccess),
    Rmdir(FileAccess),
    Truncate(FileAccess),
    Chmod(FileAccess),
    Connect(NetAccess),
    /// The end of a connection that the broker carried.
    Close(NetAccess),
    Bind(NetAccess),
    /// A message that names its own destination.
    Send(NetAccess),
    /// A process made the process `child`.
    Fork {
        #[serde(flatten)]
        process: Process,
        child: u32,
    },
    /// A process ended.
    ProcessExit {
        #[serde(flatten)]
        process: Process,
        #[serde(skip_serializing_if = "Option::is_none")]
        status: Option<i32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        signal: Option<i32>,
    },
    /// The filter stopped a forbidden system call.
    Syscall {
        #[serde(flatten)]
        process: Process,
        syscall: Text,
        #[serde(flatten)]
        verdict: Verdict,
    },
    /// A call ran into the limit of that name: `memory`, `pids`, `disk` or `time`.
    Limit {
        call: u32,
        limit: String,
    },
    /// At least `count` events are not in the log.
    Loss {
        count: u64,
        reason: Text,
    },
}

impl Event {
    /// The operation on a path, if this is one.
    pub fn file_access(&self) -> Option<&FileAccess> {
        match self {
            Self::Open(access)
            | Self::Exec(access)
            | Self::Create(access)
            | Self::Unlink(access)
            | Self::Rename(access)
            | Self::Link(access)
            | Self::Symlink(access)
            | Self::Mkdir(access)
            | Self::Rmdir(access)
            | Self::Truncate(access)
            | Self::Chmod(access) => Some(access),
            _ => None,
        }
    }

    /// The same, to be changed.
    pub fn file_access_mut(&mut self) -> Option<&mut FileAccess> {
        match self {
            Self::Open(access)
            | Self::Exec(access)
            | Self::Create(access)
            | Self::Unlink(access)
            | Self::Rename(access)
            | Self::Link(access)
            | Self::Symlink(access)
            | Self::Mkdir(access)
            | Self::Rmdir(access)
            | Self::Truncate(access)
            | Self::Chmod(access) => Some(access),
            _ => None,
        }
    }

    /// The process that acted, if the event names one.
    pub fn process_mut(&mut self) -> Option<&mut Process> {
        match self {
            Self::Fork { process, .. } | Self::ProcessExit { process, .. } | Self::Syscall { process, .. } => {
                Some(process)
            }
            Self::Connect(access) | Self::Close(access) | Self::Bind(access) | Self::Send(access) => {
                access.process.as_mut()
            }
            other => other.file_access_mut().map(|access| &mut access.process),
        }
    }
}
