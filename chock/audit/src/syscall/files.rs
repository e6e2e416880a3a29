//! Works out how an operation on a path will end, by making the kernel's checks in the kernel's order.
//!
//! `access` asks with this process's real ids and without its capabilities, which is what a call has. For the sandbox's
//! root it asks with them. Nothing here changes a file, or opens one that could block.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use chock_ebpf::event::layer;
use chock_ebpf::maps::right;
use rustix::fs::{self, Access, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatVfsMountFlags, Statx};
use rustix::io::Errno;

use super::caller::{Origin, own_link};
use super::forecast::{Failure, Forecast, fail_if};
use super::name::Name;
use super::shortcut::Shortcut;

const OVERLAYFS: fs::FsWord = 0x794c_7630;
const PIPEFS: fs::FsWord = 0x5049_5045;

/// What an open or exec will reach.
#[derive(Default)]
pub struct Reached {
    /// Where that is not plain from the name.
    pub file: Option<Origin>,
    pub is_created: bool,
}

/// The last component of a name, in its directory.
struct Entry {
    parent: OwnedFd,
    parent_path: Vec<u8>,
    name: Vec<u8>,
    existing: Option<Statx>,
}

fn stat(directory: impl AsFd, name: &[u8]) -> Result<Statx, Errno> {
    let wanted = fs::StatxFlags::TYPE | fs::StatxFlags::UID | fs::StatxFlags::INO | fs::StatxFlags::MNT_ID;
    fs::statx(directory, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH, wanted)
}

fn kind(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}

fn is_mounted(file: impl AsFd, flag: StatVfsMountFlags) -> bool {
    fs::fstatvfs(file).is_ok_and(|mount| mount.f_flag.contains(flag))
}

fn writable_mount(file: impl AsFd) -> Forecast {
    fail_if(is_mounted(file, StatVfsMountFlags::RDONLY), Errno::ROFS)
}

fn is_on(file: impl AsFd, filesystem: fs::FsWord) -> bool {
    fs::fstatfs(file).is_ok_and(|stat| stat.f_type == filesystem)
}

thread_local! {
    /// Whether the system call that is being judged is root's. It stands beside the thread's own ids, and changes with them.
    static IS_ROOT: Cell<bool> = const { Cell::new(false) };
}

fn as_caller() -> AtFlags {
    if IS_ROOT.get() { AtFlags::EACCESS } else { AtFlags::empty() }
}

/// A handle on a file, and its real path unless that is the one that was asked for.
fn locate(directory: BorrowedFd<'_>, route: &[u8], flags: OFlags) -> Result<(OwnedFd, Option<Origin>), Errno> {
    let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
    if !route.windows(2).any(|pair| pair == b"..") {
        match fs::openat2(directory, route, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
            Err(Errno::LOOP) => {}
            direct => return Ok((direct?, None)),
        }
    }
    let mut origin = Origin::of(fs::openat(directory, route, flags, Mode::empty())?);
    Ok((origin.descriptor.take().ok_or(Errno::BADF)?, Some(origin)))
}

impl Name {
    fn access(&self, access: Access) -> Result<(), Errno> {
        self.flaw.map_or_else(|| fs::accessat(self.directory(), &self.route, access, as_caller()), Err)
    }

    fn locate(&self, flags: OFlags) -> Result<(OwnedFd, Option<Origin>), Errno> {
        self.flaw.map_or_else(|| locate(self.directory(), &self.route, flags), Err)
    }

    fn entry(&self) -> Result<Entry, Errno> {
        self.flaw.map_or(Ok(()), Err)?;
        let route = self.route.get(..=self.route.iter().rposition(|byte| *byte != b'/').unwrap_or(0)).unwrap_or(b"");
        let (parent, name) = match route.iter().rposition(|byte| *byte == b'/') {
            Some(slash) => route.split_at(slash + 1),
            None => (&b"."[..], route),
        };
        fs::accessat(self.directory(), parent, Access::EXEC_OK, as_caller())?;
        let (parent, real) = locate(self.directory(), parent, OFlags::DIRECTORY)?;
        let existing = match stat(&parent, name) {
            Err(Errno::NOENT) => None,
            found => Some(found?),
        };
        Ok(Entry {
            parent,
            parent_path: real.map_or_else(|| self.spelled(), |real| real.path),
            name: name.into(),
            existing,
        })
    }
}

impl Entry {
    fn is_directory(&self) -> bool {
        self.existing.is_some_and(|stat| kind(&stat).is_dir())
    }

    fn is_free(&self) -> Forecast {
        fail_if(self.existing.is_some(), Errno::EXIST)?;
        // procfs fails the lookup itself, where others find that there is room for the name.
        fail_if(is_on(&self.parent, fs::PROC_SUPER_MAGIC), Errno::NOENT)?;
        writable_mount(&self.parent)
    }

    fn mount(&self) -> Result<u64, Errno> {
        Ok(stat(&self.parent, b"")?.stx_mnt_id)
    }

    /// Whether what is there can be taken away by an operation that is about a directory, or is not.
    fn can_go(&self, as_directory: bool) -> Forecast {
        let Some(existing) = self.existing else { return Ok(()) };
        fail_if(as_directory && !self.is_directory(), Errno::NOTDIR)?;
        fail_if(!as_directory && self.is_directory(), Errno::ISDIR)?;
        fail_if(existing.stx_mnt_id != self.mount()?, Errno::BUSY)?;
        if !as_directory {
            return Ok(());
        }
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let entries = fs::Dir::new(fs::openat(&self.parent, &self.name, flags, Mode::empty())?)?;
        fail_if(entries.map_while(Result::ok).nth(2).is_some(), Errno::NOTEMPTY)
    }
}

pub struct Files {
    /// Landlock's rules, as [`right`]s.
    grants: HashMap<PathBuf, u32>,
    shortcut: RefCell<Shortcut>,
}

impl Files {
    pub fn new(grants: HashMap<PathBuf, u32>) -> Self {
        Self { grants, shortcut: Shortcut::new().into() }
    }

    /// For a caller who is another than the last, and whose ids this process has taken unless it is root.
    pub fn change_caller(&self, is_root: bool) {
        IS_ROOT.set(is_root);
        self.shortcut.borrow_mut().change_user(rustix::process::getuid().as_raw());
    }

    /// For an operation that may move, remove or close a directory.
    pub fn forget_directories(&self) {
        self.shortcut.borrow_mut().forget();
    }

    fn read_plainly(&self, name: &Name) -> Option<Forecast> {
        if name.flaw.is_some() || !name.route.starts_with(b"/") {
            return None;
        }
        self.shortcut.borrow_mut().read(&name.route, |directory| {
            self.landlock(directory, right::READ).is_ok()
                && !directory.windows(2).any(|pair| pair == b"..")
                && fs::accessat(CWD, directory, Access::EXEC_OK, as_caller()).is_ok()
                && locate(CWD, directory, OFlags::DIRECTORY).is_ok_and(|(_, real)| real.is_none())
        })
    }

    fn landlock(&self, path: &[u8], needed: u32) -> Forecast {
        let mut granted = 0;
        let mut above = Path::new(OsStr::from_bytes(path)).ancestors();
        let is_granted = above.any(|directory| {
            granted |= self.grants.get(directory).copied().unwrap_or(0);
            granted & needed == needed
        });
        if is_granted { Ok(()) } else { Err(Failure::Refused(Errno::ACCESS, layer::SECURITY_MODULE)) }
    }

    fn landlock_on(&self, name: &Name, file: &OwnedFd, real: Option<&Origin>, needed: u32) -> Forecast {
        let path = real.map_or_else(|| name.spelled(), |real| real.path.clone());
        self.landlock(&path, needed).or_else(|refusal| match () {
            () if kind(&stat(file, b"")?).is_dir() => self.landlock(&path, right::LIST),
            () if is_on(file, PIPEFS) || path.starts_with(b"/memfd:") => Ok(()),
            () if !path.starts_with(b"/") => Err(Failure::Unknown),
            () => Err(refusal),
        })
    }

    fn may_change(&self, entry: &Entry) -> Forecast {
        self.landlock(&entry.parent_path, right::WRITE)?;
        Ok(fs::accessat(&entry.parent, ".", Access::WRITE_OK | Access::EXEC_OK, as_caller())?)
    }

    pub fn open(&self, name: &Name, flags: OFlags, reached: &mut Reached) -> Forecast {
        let lookup = flags & (OFlags::DIRECTORY | OFlags::NOFOLLOW);
        if flags.contains(OFlags::PATH) {
            return Ok(name.locate(lookup).map(drop)?);
        }
        let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC);
        if !writes
            && !flags.intersects(OFlags::CREATE | OFlags::DIRECTORY)
            && let Some(forecast) = self.read_plainly(name)
        {
            return forecast;
        }
        let (mut access, mut needed) = (Access::EXISTS, 0);
        if !flags.contains(OFlags::WRONLY) {
            (access, needed) = (Access::READ_OK, right::READ);
        }
        if writes {
            (access, needed) = (access | Access::WRITE_OK, needed | right::WRITE);
        }
        if flags.contains(OFlags::CREATE) {
            let entry = name.entry()?;
            fail_if(name.text.ends_with(b"/"), Errno::ISDIR)?;
            fail_if(entry.existing.is_some() && flags.contains(OFlags::EXCL), Errno::EXIST)?;
            fail_if(entry.is_directory(), Errno::ISDIR)?;
            if entry.existing.is_none() {
                entry.is_free()?;
                self.may_change(&entry)?;
                reached.is_created = true;
                return Ok(());
            }
        }
        let permitted = match name.access(access) {
            // The open will follow a link that leads nowhere, and make a file there.
            Err(Errno::NOENT) if flags.contains(OFlags::CREATE) => return Err(Failure::Unknown),
            Err(errno @ (Errno::NOENT | Errno::NOTDIR)) if !flags.contains(OFlags::NOFOLLOW) => {
                return Err(errno.into());
            }
            permitted => permitted,
        };
        let (file, real) = name.locate(lookup)?;
        if flags.contains(OFlags::TMPFILE) {
            writable_mount(&file)?;
        } else if writes || flags.contains(OFlags::NOFOLLOW) {
            let kind = kind(&stat(&file, b"")?);
            fail_if(kind.is_symlink(), Errno::LOOP)?;
            fail_if(kind.is_dir() && writes, Errno::ISDIR)?;
            if kind.is_file() && flags.contains(OFlags::TRUNC) {
                writable_mount(&file)?;
            }
        }
        permitted?;
        reached.file = real;
        self.landlock_on(name, &file, reached.file.as_ref(), needed)?;
        // It fails unless the pipe has a reader, and asking would wake one.
        if flags.contains(OFlags::WRONLY | OFlags::NONBLOCK) && kind(&stat(&file, b"")?).is_fifo() {
            return Err(Failure::Unknown);
        }
        Ok(())
    }

    pub fn exec(&self, name: &Name, reached: &mut Reached) -> Forecast {
        let (file, real) = name.locate(OFlags::empty())?;
        if is_mounted(&file, StatVfsMountFlags::NOEXEC) {
            return Err(Failure::Refused(Errno::ACCESS, layer::MOUNT));
        }
        fail_if(!kind(&stat(&file, b"")?).is_file(), Errno::ACCESS)?;
        name.access(Access::EXEC_OK)?;
        reached.file = real;
        self.landlock_on(name, &file, reached.file.as_ref(), right::READ | right::EXECUTE)?;

        let mut start = Vec::with_capacity(256);
        fs::open(own_link(file.as_fd()), OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
            .and_then(|readable| rustix::io::read(readable, rustix::buffer::spare_capacity(&mut start)))
            .map_err(|_| Failure::Unknown)?;
        let Some(line) = start.strip_prefix(b"#!") else {
            return fail_if(!start.starts_with(b"\x7fELF"), Errno::NOEXEC);
        };
        match line.trim_ascii_start().split(|byte| b" \t\n".contains(byte)).next() {
            Some(interpreter @ [b'/', ..]) => Ok(fs::accessat(CWD, interpreter, Access::EXEC_OK, as_caller())?),
            _ => Err(Failure::Unknown),
        }
    }

    /// A new directory, node or symbolic link.
    pub fn make(&self, name: &Name) -> Forecast {
        let entry = name.entry()?;
        entry.is_free()?;
        self.may_change(&entry)
    }

    pub fn remove(&self, name: &Name, as_directory: bool) -> Forecast {
        let entry = name.entry()?;
        fail_if(as_directory && entry.name == b".", Errno::INVAL)?;
        writable_mount(&entry.parent)?;
        fail_if(entry.existing.is_none(), Errno::NOENT)?;
        self.may_change(&entry)?;
        entry.can_go(as_directory)
    }

    pub fn rename(&self, old: &Name, new: &Name, flags: fs::RenameFlags) -> Forecast {
        let (old, new) = (old.entry()?, new.entry()?);
        fail_if(old.mount()? != new.mount()?, Errno::XDEV)?;
        writable_mount(&old.parent)?;
        let is_exchange = flags.contains(fs::RenameFlags::EXCHANGE);
        fail_if(old.existing.is_none() || is_exchange && new.existing.is_none(), Errno::NOENT)?;
        fail_if(new.existing.is_some() && flags.contains(fs::RenameFlags::NOREPLACE), Errno::EXIST)?;
        self.may_change(&old)?;
        self.may_change(&new)?;
        if !is_exchange {
            new.can_go(old.is_directory())?;
        }
        // An overlay moves a directory only if its lower layer does not have it, which it does not tell.
        if old.is_directory() && is_on(&old.parent, OVERLAYFS) { Err(Failure::Unknown) } else { Ok(()) }
    }

    pub fn link(&self, old: &Name, new: &Name, follows: bool) -> Forecast {
        let (file, _) = old.locate(if follows { OFlags::empty() } else { OFlags::NOFOLLOW })?;
        let (file, new) = (stat(&file, b"")?, new.entry()?);
        new.is_free()?;
        // A handle that came through /proc is on the call's own copy of the mount.
        fail_if(file.stx_mnt_id != new.mount()? && !old.route.starts_with(b"/proc/"), Errno::XDEV)?;
        self.may_change(&new)?;
        fail_if(kind(&file).is_dir(), Errno::PERM)
    }

    pub fn truncate(&self, name: &Name) -> Forecast {
        let (file, real) = name.locate(OFlags::empty())?;
        let kind = kind(&stat(&file, b"")?);
        fail_if(kind.is_dir(), Errno::ISDIR).and(fail_if(!kind.is_file(), Errno::INVAL))?;
        if truncate_checks_the_mount_first() {
            writable_mount(&file)?;
        }
        name.access(Access::WRITE_OK)?;
        self.landlock_on(name, &file, real.as_ref(), right::WRITE)
    }
}

/// From Linux 6.14 on, it checks the file's permissions first.
fn truncate_checks_the_mount_first() -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).take(2).lt([6, 14])
}

pub fn truncate_open(file: &OwnedFd) -> Forecast {
    let is_writable = fs::fcntl_getfl(file)?.intersects(OFlags::WRONLY | OFlags::RDWR);
    fail_if(!is_writable || !kind(&stat(file, b"")?).is_file(), Errno::INVAL)
}

pub fn chmod(name: &Name) -> Forecast {
    let (file, _) = name.locate(OFlags::empty())?;
    writable_mount(&file)?;
    let is_own = IS_ROOT.get() || stat(&file, b"")?.stx_uid == rustix::process::getuid().as_raw();
    fail_if(!is_own || is_on(&file, fs::PROC_SUPER_MAGIC), Errno::PERM)
}

/// What a connection to a socket's path meets before the socket itself.
pub fn reach_socket(name: &Name) -> Forecast {
    let (file, _) = name.locate(OFlags::empty())?;
    name.access(Access::WRITE_OK).or_else(|errno| if errno == Errno::ROFS { Ok(()) } else { Err(errno) })?;
    fail_if(!kind(&stat(&file, b"")?).is_socket(), Errno::CONNREFUSED)?;
    Err(Failure::Unknown)
}
