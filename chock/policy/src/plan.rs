//! What a policy comes to on one host: plain data from which either driver builds the same layers.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::user::Account;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// Who the calls are inside a sandbox that has one user. The keeper always has these ids.
    pub ids: Ids,
    /// In a sandbox with all users: the one that calls run as unless they name another, and that owns the project.
    pub user: Option<Account>,
    /// The private root. A node comes after any node above it.
    pub nodes: Vec<Node>,
    /// Files among the sources that the eBPF tracer refuses under any name.
    pub withheld: Vec<PathBuf>,
    pub scratch: Scratch,
    pub limits: Limits,
    pub debug: bool,
    pub shares_processes: bool,
    /// The directory in which the home directory and the changes to caches outlast the sandbox, if they do.
    pub kept: Option<PathBuf>,
    /// In a native fork: what its ancestors had changed, the latest first. Each is laid out like the directory above `kept`.
    pub inherited: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
}

impl Ids {
    pub const ROOT: Self = Self { uid: 0, gid: 0 };
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub target: PathBuf,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    /// The writable root that an image's layers make, topmost first. Its target is `/`, and it gets `directory` if it
    /// lacks that.
    Image {
        layers: Vec<PathBuf>,
        directory: PathBuf,
    },
    /// In an image: a read-only directory that holds only later nodes.
    Frame,
    /// In an image: one of its directories, as a mount that no call can move. It gets this mode if it is missing.
    Fixed {
        mode: u32,
    },
    /// A read-only file of Chock's own making.
    File(Vec<u8>),
    Link(PathBuf),
    ReadOnly(Source),
    /// Live: changes reach the source.
    Writable(Source),
    /// A writable view whose changes land in the `upper` directory of `layer`, or in the scratch area.
    Overlay {
        lower: Source,
        layer: Option<PathBuf>,
        /// The entries of `lower` that are not shown, by their relative paths. None lies beneath another.
        cover: Vec<PathBuf>,
        /// A read-only layer above both `cover` and `lower`, with git's state as it was at the start.
        pinned: Option<Source>,
    },
    /// A device node, which must have this major and minor number if one is given.
    Device {
        source: PathBuf,
        number: Option<(u32, u32)>,
    },
    /// An empty writable directory in the scratch area.
    Scratch {
        mode: u32,
    },
    /// A home directory that outlasts the sandbox: a named one of the host's, or else the one in [`Plan::kept`].
    Home(Option<Source>),
    /// A read-only part of the `/sys` of the kernel that runs the calls. It is left out if that kernel lacks it.
    Sysfs,
    /// A read-only directory that starts with the files of this one. Later nodes go beside them, or in their place.
    Base(Source),
    /// In a guest: the share in which later grants appear, for the keeper to bind. Calls cannot enter the directory above it.
    Reserve(PathBuf),
    /// A private set of pseudo-terminals.
    Terminals,
    Proc,
    /// Covers what is at the target with an empty file or directory that nobody may read.
    Mask,
}

/// A change to the private root of a native sandbox that runs. Paths are absolute.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Amendment {
    /// Takes an entry of an overlay's lower tree away. `seen_at` are the paths under which the overlay would show it.
    Whiteout {
        target: PathBuf,
        seen_at: Vec<PathBuf>,
    },
    /// Undoes a whiteout.
    Reveal(PathBuf),
    /// As [`Content::Mask`].
    Mask(PathBuf),
    ReadOnly(PathBuf),
    /// Covers a file with a read-only one of this content.
    Replace {
        target: PathBuf,
        content: Vec<u8>,
    },
}

impl Content {
    /// Whether calls can change it, and nothing of the user's changes with it.
    pub fn is_own_and_writable(&self) -> bool {
        matches!(
            self,
            Self::Image { .. } | Self::Fixed { .. } | Self::Overlay { .. } | Self::Scratch { .. } | Self::Home(_)
        )
    }

    pub fn source(&self) -> Option<&Source> {
        match self {
            Self::Home(Some(source))
            | Self::Base(source)
            | Self::ReadOnly(source)
            | Self::Writable(source)
            | Self::Overlay { lower: source, .. } => Some(source),
            _ => None,
        }
    }

    pub fn source_mut(&mut self) -> Option<&mut Source> {
        match self {
            Self::Home(Some(source))
            | Self::Base(source)
            | Self::ReadOnly(source)
            | Self::Writable(source)
            | Self::Overlay { lower: source, .. } => Some(source),
            _ => None,
        }
    }
}

/// A file or directory outside the sandbox. No part of its path may be a link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub path: PathBuf,
    pub class: Class,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Class {
    /// Mounted as it is, so that under root the calls read only what everybody may read.
    System,
    /// Installed software of the user's. Under root, its owner is mapped to the calls' id.
    Toolchain,
    /// The project or a grant. It is mapped like a toolchain, and may change or hold sockets at any time.
    Granted,
}

/// Where /tmp, the home directory and the changes to caches are kept. They end with the sandbox.
///
/// This is also how the inside knows which side of a hypervisor it is on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scratch {
    /// On the host, whose own files the sources are.
    HostMemory { bytes: u64 },
    /// In a guest, whose sources are shares: an empty directory on its scratch disk, which has a cap of its own.
    GuestDisk(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: Cap,
    pub pids: Cap,
    pub cpu_thousandths: Option<Cap>,
    pub open_files: Cap,
    pub file_bytes: Cap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cap {
    pub value: u64,
    /// A required cap that cannot be enforced is a refusal.
    pub required: bool,
}

/// What really took effect, for the log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enforced {
    pub namespaces: Vec<String>,
    /// The calls' id on the kernel that runs them.
    pub uid: u32,
    pub landlock: LandlockReport,
    pub seccomp: SeccompReport,
    pub limits: Vec<LimitReport>,
    /// Grants in which a socket of the host's could be reached.
    pub reachable_sockets: Vec<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LandlockReport {
    pub abi: u32,
    pub rights: Vec<String>,
    pub scopes: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SeccompReport {
    pub allowed: u32,
    pub by_argument: u32,
    pub refused: u32,
    pub killed: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LimitReport {
    pub limit: String,
    pub value: u64,
    /// What enforces it. An empty list means that nothing on this host does.
    pub by: Vec<String>,
}
