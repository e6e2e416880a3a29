//! What the caller gives the monitor, and what the monitor asks of its jail.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use crate::fs::Filter;
use crate::saving::Saved;

/// As many as the guest kernel is built for.
pub const MAX_VCPUS: u8 = 32;

#[derive(Debug)]
pub struct Config {
    /// `/dev/kvm`, open for reading and writing.
    pub kvm: OwnedFd,
    pub start: Start,
    /// Rounded up to a multiple of 2 MiB.
    pub memory_bytes: u64,
    pub vcpus: u8,
    /// The guest's `/dev/vda`, as large as the file is now.
    pub disk: Option<File>,
    /// A pipe for the serial log. What does not fit is dropped.
    pub console: File,
    /// A `SOCK_SEQPACKET` socket. For each vsock connection the monitor sends the port (four bytes, little-endian) and
    /// is answered, in order, with the same bytes and a Unix stream socket, or with no descriptor to refuse.
    pub link: OwnedFd,
    pub shares: Shares,
}

#[derive(Debug)]
pub enum Start {
    Boot {
        /// An uncompressed `vmlinux`.
        kernel: File,
        initramfs: File,
        /// Appended to the kernel's command line.
        init_args: String,
    },
    /// Goes on from a saved machine of the same size, with every vsock connection reset. The guest still takes its disk
    /// to be as large as that machine's.
    Resume {
        /// The saved memory. The machine maps this file copy-on-write, and then closes it.
        pages: File,
        saved: Saved,
        /// Whether the disk is as it was saved, and later saves go to this file and build on what is there.
        continues: bool,
    },
}

/// The host's files that the guest can reach, under the virtio-fs tag `chock`.
#[derive(Debug)]
pub struct Shares {
    /// A directory whose entry `i`, in decimal, is share `i`: a directory or a regular file.
    pub root: OwnedFd,
    /// The same directory by name, which is all that inotify takes.
    pub root_path: PathBuf,
    pub list: Vec<Share>,
    /// Files that cannot be opened, under whatever name or in whichever share they appear.
    pub withheld: Vec<OwnedFd>,
    pub filter: Option<Box<dyn Filter>>,
    /// The owner that the guest sees on every file. The host kernel still judges access.
    pub uid: u32,
    pub gid: u32,
    pub image: Option<ImageOwners>,
    /// The shares that may be copies of those that a saved machine had. Their files are found again by name alone.
    pub copied: Vec<usize>,
}

/// The owners and modes of an image's files, which on the host are all one user's.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct ImageOwners {
    pub share: usize,
    /// Each user, group and mode. The nanoseconds of a file's time of modification are its place in this list.
    pub table: Vec<[u32; 3]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub writable: bool,
    /// How long the guest may go without seeing a change that the host made.
    pub cache: Duration,
    /// For a read-only share beneath an overlay, which cannot follow a name to a new file. A file or directory that the
    /// host replaces stays the same node, as if it had been changed in place.
    pub by_name: bool,
}

impl Share {
    /// For files that change only when packages are upgraded.
    pub const LONG_CACHE: Duration = Duration::from_secs(300);
    /// For files that someone may be editing.
    pub const SHORT_CACHE: Duration = Duration::from_secs(1);

    /// Whether the guest can ask for [`news`](crate::news) of it.
    pub(crate) fn is_watched(&self) -> bool {
        self.by_name && !self.writable && self.cache < Self::LONG_CACHE
    }
}

/// A system call or an `ioctl` request that [`Machine::run`](crate::Machine::run) makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Needed {
    pub number: u32,
    pub name: &'static str,
    pub reason: &'static str,
}

macro_rules! ioctls {
    ($($name:ident = $number:literal: $reason:literal,)*) => {
        &[$(Needed { number: $number, name: stringify!($name), reason: $reason }),*]
    };
}
pub(crate) use ioctls;
