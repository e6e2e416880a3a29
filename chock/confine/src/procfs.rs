//! A handle on /proc that cannot be redirected, and the masked /proc of a call.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{CWD, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, MoveMountFlags, OpenTreeFlags, mount_bind, move_mount, open_tree};

use crate::mounting::{NO_PRIVILEGE, attach, new_filesystem};
use crate::{During, Layer, Result, sys};

pub(crate) const CONTAINER_REMEDY: &str =
    "a container that masks parts of /proc prevents this; `chock doctor` gives the fix";

/// Files that describe the host's kernel, keys or other processes. They read as empty.
const MASKED_FILES: &[&str] =
    &["cmdline", "interrupts", "kallsyms", "kcore", "key-users", "keys", "modules", "sysrq-trigger", "timer_list"];
/// Directories of hardware and driver controls. They list as empty.
const MASKED_DIRECTORIES: &[&str] = &["acpi", "asound", "bus", "irq", "scsi"];

/// The root of a procfs.
#[derive(Debug)]
pub struct Proc(pub(crate) OwnedFd);

impl Proc {
    pub fn open() -> Result<Self> {
        let open = || {
            let root = rustix::fs::open("/proc", OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
            if rustix::fs::fstatfs(&root)?.f_type != PROC_SUPER_MAGIC {
                return Err(io::Error::other("it is not a procfs"));
            }
            Ok(Self(root))
        };
        open().during(Layer::Namespaces, "open /proc")
    }

    /// A procfs of this pid namespace that is mounted nowhere.
    pub(crate) fn private() -> Result<Self> {
        new_procfs().map(Self).during(Layer::Mounts, "create a procfs")
    }

    /// Opens a file with no mount or magic link on the way to it.
    pub fn file(&self, path: &str, flags: OFlags) -> io::Result<OwnedFd> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV | ResolveFlags::NO_MAGICLINKS;
        Ok(rustix::fs::openat2(&self.0, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve)?)
    }

    pub(crate) fn write(&self, path: &str, text: &str) -> io::Result<()> {
        rustix::io::write(self.file(path, OFlags::WRONLY)?, text.as_bytes())?;
        Ok(())
    }

    /// Opens one of a process's namespaces, such as `user` or `pid`.
    pub fn namespace(&self, process: &str, kind: &str) -> io::Result<OwnedFd> {
        let directory = self.file(&format!("{process}/ns"), OFlags::PATH | OFlags::DIRECTORY)?;
        Ok(rustix::fs::openat(directory, kind, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?)
    }
}

/// A procfs of this pid namespace. In a user namespace it must treat access times as the one in view does.
pub(crate) fn new_procfs() -> io::Result<OwnedFd> {
    let in_view = rustix::fs::statvfs("/proc")?.f_flag.bits();
    let has = |flag: libc::c_ulong| in_view & flag != 0;
    let mut attributes = NO_PRIVILEGE | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    attributes.set(MountAttrFlags::MOUNT_ATTR_NODIRATIME, has(libc::ST_NODIRATIME));
    attributes.set(MountAttrFlags::MOUNT_ATTR_NOATIME, has(libc::ST_NOATIME));
    attributes.set(MountAttrFlags::MOUNT_ATTR_STRICTATIME, !has(libc::ST_NOATIME | libc::ST_RELATIME));
    new_filesystem("proc", &[], attributes)
}

/// Mounts this pid namespace's own /proc over the inherited one.
pub fn mount_fresh() -> Result<()> {
    new_procfs()
        .and_then(|proc| Ok(move_mount(proc, "", CWD, "/proc", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?))
        .during(Layer::Mounts, "mount /proc")
        .map_err(|error| error.remedy(CONTAINER_REMEDY))
}

/// Makes the kernel's controls read-only, and covers what tells of the host. `empty` is an empty, read-only directory.
pub fn mask(empty: &str) -> Result<()> {
    let read_only = || {
        let controls = open_tree(CWD, "/proc/sys", OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
        sys::set_mount_attributes(controls.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY, None, false)?;
        attach(&controls, rustix::fs::open("/proc/sys", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
    };
    read_only().during(Layer::Mounts, "make /proc/sys read-only")?;
    let files = MASKED_FILES.iter().map(|name| (name, "/dev/null"));
    for (name, cover) in files.chain(MASKED_DIRECTORIES.iter().map(|name| (name, empty))) {
        match mount_bind(cover, format!("/proc/{name}")) {
            // A kernel can be built without any of these files, and then there is nothing to mask.
            Err(Errno::NOENT) => {}
            masked => masked.during(Layer::Mounts, format_args!("mask /proc/{name}"))?,
        }
    }
    Ok(())
}

/// For a root in which Landlock's right to write passes down to every mount.
pub fn make_read_only() -> Result<()> {
    sys::set_mount_attributes(Proc::open()?.0.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY, None, false)
        .during(Layer::Mounts, "make /proc read-only")
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_write_to_proc_cannot_be_led_to_another_file() {
        let decoy = rustix::fs::memfd_create("decoy", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        let proc = Proc::open().unwrap();
        for path in [&format!("self/fd/{}", decoy.as_raw_fd()), "self/root/dev/null", "../dev/null"] {
            std::fs::write(format!("/proc/{path}"), "plain").unwrap();
            assert!(proc.write(path, "guarded").is_err(), "{path}");
        }
        assert_eq!(std::io::read_to_string(std::fs::File::from(decoy)).unwrap(), "plain");
        assert!(proc.file("self/status", OFlags::RDONLY).is_ok());
    }
}
