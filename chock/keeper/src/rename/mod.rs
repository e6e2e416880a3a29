//! Renaming a directory of the project or of an image without root.
//!
//! An overlay that an ordinary user mounted, an image's and a fork's cannot rename a directory that its lower layer has, and answers `EXDEV`. So
//! the filter holds each rename. If it is one of those, a helper first moves the whole directory into the upper layer, and
//! then lets the system call go on.
//!
//! The keeper acts only within an overlay, in which calls may do as they like. So a call that changes the paths after they
//! were read gains nothing.

mod copy_up;

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use chock_confine::arch::numbers;
use chock_confine::identity::Identity;
use chock_confine::privileges::without_capabilities;
use chock_confine::process::{self, Child, Namespaces};
use chock_confine::seccomp::{Listener, Notification};
use chock_confine::users::Caller;
use chock_confine::{During, Layer, Result};
use chock_policy::plan::{Content, Node, Plan, Scratch};
use rustix::fs::{Access, AtFlags, CWD, Dev, FileType, Mode, OFlags, RenameFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;
use rustix::process::Pid;

pub const SYSTEM_CALLS: [i64; 3] = [numbers::SYS_rename, numbers::SYS_renameat, numbers::SYS_renameat2];
const PATH_MAX: usize = 4096;

/// A name in a directory.
struct Entry {
    parent: OwnedFd,
    name: OsString,
}

#[derive(Default)]
pub struct Renamer {
    /// The overlays that may need this help.
    overlays: Vec<Dev>,
    helpers: Vec<Child>,
}

/// The path that a thread means by a directory descriptor and the address of a string.
fn path_of(thread: Pid, directory: i32, address: u64) -> Option<PathBuf> {
    let mut buffer = [0; PATH_MAX];
    let length = chock_audit::syscall::read_memory(thread, address, &mut buffer).ok()?;
    let path = Path::new(OsStr::from_bytes(std::ffi::CStr::from_bytes_until_nul(&buffer[..length]).ok()?.to_bytes()));
    // The kernel refuses to rename `.`, and `Path` would drop that part.
    if path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').find(|part| !part.is_empty())? == b"." {
        return None;
    }
    if path.is_absolute() {
        return Some(path.into());
    }
    let base = if directory == libc::AT_FDCWD {
        format!("/proc/{thread}/cwd")
    } else {
        format!("/proc/{thread}/fd/{directory}")
    };
    // A call's root has the same paths as the keeper's.
    Some(std::fs::read_link(base).ok()?.join(path))
}

impl Entry {
    fn at(path: &Path) -> Option<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let parent =
            rustix::fs::openat2(CWD, path.parent()?, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS).ok()?;
        Some(Self { parent, name: path.file_name()?.into() })
    }

    fn is_directory(&self) -> bool {
        let status = rustix::fs::statat(&self.parent, &self.name, AtFlags::SYMLINK_NOFOLLOW);
        status.is_ok_and(|status| FileType::from_raw_mode(status.st_mode).is_dir())
    }

    fn has_entries(&self) -> bool {
        let names = copy_up::open(&self.parent, &self.name).and_then(|directory| copy_up::names(&directory));
        names.is_ok_and(|names| !names.is_empty())
    }

    /// The filesystem and the mount that it is on.
    fn place(&self) -> Option<(Dev, u64)> {
        let status = rustix::fs::statx(&self.parent, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID).ok()?;
        Some((rustix::fs::makedev(status.stx_dev_major, status.stx_dev_minor), status.stx_mnt_id))
    }

    /// Whether the user who has this process's real ids may add or remove this name.
    fn may_be_changed(&self) -> bool {
        let is_foreign = rustix::fs::statat(&self.parent, &self.name, AtFlags::SYMLINK_NOFOLLOW)
            .is_ok_and(|status| status.st_uid != rustix::process::getuid().as_raw());
        let is_sticky = rustix::fs::fstat(&self.parent).is_ok_and(|status| status.st_mode & libc::S_ISVTX != 0);
        let access = rustix::fs::accessat(&self.parent, ".", Access::WRITE_OK | Access::EXEC_OK, AtFlags::empty());
        access.is_ok() && !(is_sticky && is_foreign)
    }
}

impl Renamer {
    pub fn is_needed(identity: Identity, plan: &Plan) -> bool {
        let lacks_redirects = |node: &Node| match node.content {
            Content::Overlay { .. } => !identity.privileged || !plan.inherited.is_empty(),
            Content::Image { .. } => matches!(plan.scratch, Scratch::HostMemory { .. }),
            _ => false,
        };
        plan.nodes.iter().any(lacks_redirects)
    }

    /// For a keeper that has entered the root made of `nodes`.
    pub fn new(nodes: &[Node]) -> Result<Self> {
        let mut overlays = Vec::new();
        let may_be_one = |node: &&Node| {
            matches!(node.content, Content::Overlay { .. } | Content::Image { .. } | Content::Home(None))
        };
        for Node { target, .. } in nodes.iter().filter(may_be_one) {
            if rustix::fs::statfs(target).during(Layer::Mounts, "find an overlay")?.f_type
                == libc::OVERLAYFS_SUPER_MAGIC
            {
                overlays.push(rustix::fs::stat(target).during(Layer::Mounts, "find an overlay")?.st_dev);
            }
        }
        Ok(Self { overlays, helpers: Vec::new() })
    }

    /// The two names and the flags, if this renames a directory within one of the overlays.
    fn parse(&self, held: &Notification) -> Option<(Entry, Entry, RenameFlags)> {
        if self.overlays.is_empty() {
            return None;
        }
        #[expect(clippy::cast_possible_truncation, reason = "the kernel reads only the low half of an `int`")]
        let int = |argument: u64| argument as i32;
        let [first, second, third, fourth, fifth, _] = held.arguments;
        let (old, new, flags) = match held.number {
            numbers::SYS_rename => ((libc::AT_FDCWD, first), (libc::AT_FDCWD, second), 0),
            numbers::SYS_renameat => ((int(first), second), (int(third), fourth), 0),
            numbers::SYS_renameat2 => ((int(first), second), (int(third), fourth), int(fifth)),
            _ => return None,
        };
        let (thread, flags) = (held.thread?, RenameFlags::from_bits_retain(flags.cast_unsigned()));
        let old = Entry::at(&path_of(thread, old.0, old.1)?)?;
        let is_exchange = flags.contains(RenameFlags::EXCHANGE);
        if !old.is_directory() && !is_exchange {
            return None;
        }
        let (new, place) = (Entry::at(&path_of(thread, new.0, new.1)?)?, old.place()?);
        (self.overlays.contains(&place.0) && new.place() == Some(place)).then_some((old, new, flags))
    }

    /// Lets a held system call go on, with help if it needs any. Says whether its thread was still there.
    pub fn release(&mut self, listener: &Listener, held: &Notification, caller: Caller) -> bool {
        let Some((old, new, flags)) = self.parse(held) else { return listener.answer(held, None) };
        // Only a try tells whether the overlay can do it, and most renames are of directories that a call has made.
        let rename = || rustix::fs::renameat_with(&old.parent, &old.name, &new.parent, &new.name, flags);
        let tried = match caller {
            Caller::Owner => without_capabilities(rename),
            Caller::Other(_) if !old.may_be_changed() || !new.may_be_changed() => return listener.answer(held, None),
            Caller::Root | Caller::Other(_) => Ok(rename()),
        };
        match tried {
            Ok(Ok(())) => return listener.answer(held, Some(0)),
            // The overlay looks for this fault only later, and a rename that fails should copy nothing.
            Ok(Err(Errno::XDEV)) if !flags.contains(RenameFlags::EXCHANGE) && new.has_entries() => {
                return listener.answer(held, Some(libc::ENOTEMPTY));
            }
            Ok(Err(Errno::XDEV)) => {}
            // The kernel gives the call the same error.
            _ => return listener.answer(held, None),
        }
        self.helpers.retain(|helper| !helper.has_ended() || helper.wait().is_err());
        // A large tree takes long, and the keeper has other calls to serve.
        let help = || {
            let moved = [Some(&old), flags.contains(RenameFlags::EXCHANGE).then_some(&new)];
            let mut directories = moved.into_iter().flatten().filter(|entry| entry.is_directory());
            let copied = directories.try_for_each(|entry| copy_up::directory(&entry.parent, &entry.name));
            listener.answer(held, copied.err().filter(|errno| *errno == Errno::NOSPC).map(Errno::raw_os_error));
            0
        };
        match process::fork(Namespaces::empty(), help) {
            Ok(helper) => {
                self.helpers.push(helper);
                true
            }
            Err(_) => listener.answer(held, None),
        }
    }

    /// Waits for the helpers, so that no directory is left halfway.
    pub fn finish(&mut self) {
        for helper in self.helpers.drain(..) {
            _ = helper.wait();
        }
    }
}
