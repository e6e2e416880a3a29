//! Overlays: the throwaway copy of a tree, and the seal on a read-only grant.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::io::Errno;

use super::scratch::{ScratchArea, give_to_calls, open_directory};
use super::tree::is_directory;
use crate::identity::Identity;
use crate::mounting::{NO_PRIVILEGE, READ_ONLY, new_filesystem};

pub(super) const REMEDY: &str = "an overlay cannot keep its changes on another overlay or on NFS; \
    pass `--workspace copy`, or set CHOCK_HOME to a local disk";

/// Names a layer by descriptor, which also keeps commas and colons out of the options.
fn by_descriptor(directory: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", directory.as_raw_fd())
}

/// How an overlay records a directory that was renamed or made anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Marks {
    /// All that an ordinary user may have, and what an image's layers have. A lower directory cannot be renamed.
    User,
    /// Root's, with which it can.
    Redirects,
    /// Root's, with no new redirects. Whoever reads a fork's changes could not follow one into its inherited layers.
    NoNewRedirects,
}

/// An overlay on `layers`, topmost first. It keeps its changes in the `upper` directory of `layer`, and takes up those
/// already there.
pub(super) fn writable(
    layers: &[&OwnedFd],
    layer: &OwnedFd,
    identity: Identity,
    marks: Marks,
    volatile: bool,
) -> io::Result<OwnedFd> {
    let lowest = layers.last().ok_or(io::ErrorKind::InvalidInput)?;
    // The top of the overlay takes its owner and mode from the upper layer.
    match rustix::fs::mkdirat(layer, "upper", (rustix::fs::fstat(lowest)?.st_mode & 0o777 | 0o700).into()) {
        Ok(()) => give_to_calls(layer, "upper", identity)?,
        Err(Errno::EXIST) => {}
        Err(errno) => return Err(errno.into()),
    }
    // A volatile overlay leaves a mark in its work directory that would refuse the next mount.
    if let Err(errno) = rustix::fs::mkdirat(layer, "work", 0o700.into()) {
        if errno != Errno::EXIST {
            return Err(errno.into());
        }
        std::fs::remove_dir_all(Path::new(&by_descriptor(layer)).join("work"))?;
        rustix::fs::mkdirat(layer, "work", 0o700.into())?;
    }
    let (upper, work) = (open_directory(layer, "upper")?, open_directory(layer, "work")?);
    // An option's value has at most 255 bytes, so each layer goes by its bare number.
    rustix::process::chdir("/proc/self/fd")?;
    let lower = layers.iter().map(|layer| layer.as_raw_fd().to_string()).collect::<Vec<_>>().join(":");
    let (upper, work) = (by_descriptor(&upper), by_descriptor(&work));
    let mut options =
        vec![("lowerdir", &*lower), ("upperdir", &*upper), ("workdir", &*work), ("index", "off"), ("metacopy", "off")];
    options.push(match marks {
        Marks::User => ("userxattr", ""),
        Marks::Redirects => ("redirect_dir", "on"),
        Marks::NoNewRedirects => ("redirect_dir", "follow"),
    });
    // Otherwise the unmount would sync the whole of the host's filesystem.
    options.extend(volatile.then_some(("volatile", "")));
    new_filesystem("overlay", &options, NO_PRIVILEGE)
}

pub(super) enum Seal {
    /// The grant is one regular file, so no socket or pipe can be reached through it.
    Needless,
    Made(OwnedFd),
    Impossible,
}

/// A read-only overlay on `grant`. Its sockets and pipes are new inodes, which no process of the host's is behind.
pub(super) fn seal(grant: &OwnedFd, scratch: &ScratchArea, has_submounts: bool) -> io::Result<Seal> {
    if !is_directory(grant)? {
        return Ok(Seal::Needless);
    }
    if has_submounts {
        return Ok(Seal::Impossible);
    }
    let empty = scratch.empty()?;
    let layers = format!("{}:{}", by_descriptor(grant), by_descriptor(&empty));
    match new_filesystem("overlay", &[("lowerdir", &layers), ("userxattr", "")], READ_ONLY) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(Seal::Impossible),
        made => made.map(Seal::Made),
    }
}
