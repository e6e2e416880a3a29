//! Reading a directory tree by descriptor. Nothing here follows a link or waits on a special file.

use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RawDir, ResolveFlags, Statx, StatxFlags, StatxTimestamp, Timespec, Timestamps,
};
use rustix::io::Errno;

use crate::Moment;

const WANTED: StatxFlags = StatxFlags::BASIC_STATS.union(StatxFlags::BTIME).union(StatxFlags::MNT_ID);

/// What `statx` says about an entry itself.
#[derive(Clone, Copy)]
pub(crate) struct Status(pub(crate) Statx);

impl Status {
    pub(crate) fn of(file: impl AsFd) -> io::Result<Self> {
        Ok(Self(rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, WANTED)?))
    }

    pub(crate) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.0.stx_mode.into())
    }

    pub(crate) fn is_directory(&self) -> bool {
        self.kind() == FileType::Directory
    }

    pub(crate) fn is_whiteout(&self) -> bool {
        self.kind() == FileType::CharacterDevice && (self.0.stx_rdev_major, self.0.stx_rdev_minor) == (0, 0)
    }

    /// The permission bits, without set-id and sticky bits.
    pub(crate) fn permissions(&self) -> Mode {
        Mode::from_raw_mode(u32::from(self.0.stx_mode) & 0o777)
    }

    pub(crate) fn is_executable(&self) -> bool {
        self.permissions().contains(Mode::XUSR)
    }

    pub(crate) fn changed(&self) -> Moment {
        moment(self.0.stx_ctime)
    }

    pub(crate) fn times(&self) -> Timestamps {
        let time = |stamp: StatxTimestamp| Timespec { tv_sec: stamp.tv_sec, tv_nsec: stamp.tv_nsec.into() };
        Timestamps { last_access: time(self.0.stx_atime), last_modification: time(self.0.stx_mtime) }
    }

    pub(crate) fn born(&self) -> Option<Moment> {
        StatxFlags::from_bits_retain(self.0.stx_mask).contains(StatxFlags::BTIME).then(|| moment(self.0.stx_btime))
    }
}

fn moment(stamp: StatxTimestamp) -> Moment {
    Moment::from_parts(stamp.tv_sec, stamp.tv_nsec.into())
}

pub(crate) fn open(directory: impl AsFd, path: &[u8], flags: OFlags) -> io::Result<OwnedFd> {
    let path = if path.is_empty() { b"." } else { path };
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(rustix::fs::openat2(directory, path, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty(), resolve)?)
}

pub(crate) fn open_directory(directory: impl AsFd, path: &[u8]) -> io::Result<OwnedFd> {
    open(directory, path, OFlags::DIRECTORY)
}

/// Opens a directory of the host whose path was made canonical earlier, so a link in it means that it was swapped.
pub(crate) fn open_root(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

pub(crate) fn open_file(directory: impl AsFd, path: &[u8]) -> io::Result<File> {
    let file = open(directory, path, OFlags::NONBLOCK | OFlags::NOCTTY)?;
    match Status::of(&file)?.kind() {
        FileType::RegularFile => Ok(file.into()),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

pub(crate) fn create_file(directory: impl AsFd, name: &[u8], mode: Mode) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(directory, name, flags, mode)?.into())
}

/// Turns "nothing is there" into `None`. A path that leads through a link or a file has nothing there.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

pub(crate) fn status(directory: impl AsFd, path: &[u8]) -> io::Result<Option<Status>> {
    // A single name can lead through no link, so it need not be opened first.
    if !matches!(path, b"" | b"..") && !path.contains(&b'/') {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
        return if_present(rustix::fs::statx(directory, path, flags, WANTED).map(Status).map_err(io::Error::from));
    }
    if_present(open(directory, path, OFlags::PATH))?.map(Status::of).transpose()
}

pub(crate) fn exists(directory: impl AsFd, path: &[u8]) -> bool {
    matches!(status(directory, path), Ok(Some(_)))
}

pub(crate) fn link_target(directory: impl AsFd, path: &[u8]) -> io::Result<Vec<u8>> {
    Ok(rustix::fs::readlinkat(open(directory, path, OFlags::PATH)?, "", Vec::new())?.into_bytes())
}

/// The content of a regular file of at most `ceiling` bytes.
pub(crate) fn read(directory: impl AsFd, path: &[u8], ceiling: u64) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    open_file(directory, path)?.take(ceiling.saturating_add(1)).read_to_end(&mut content)?;
    if content.len() as u64 > ceiling { Err(Errno::FBIG.into()) } else { Ok(content) }
}

/// Calls `visit` with the name, kind and inode number of each entry of a freshly opened directory, in no order, while it
/// says to go on. Says whether it always did.
pub(crate) fn visit_entries(
    directory: impl AsFd,
    mut visit: impl FnMut(&[u8], FileType, u64) -> bool,
) -> io::Result<bool> {
    let mut buffer = [MaybeUninit::uninit(); 32 * 1024];
    let mut entries = RawDir::new(&directory, &mut buffer);
    while let Some(entry) = entries.next().transpose()? {
        let name = entry.file_name().to_bytes();
        let kind = match (name, entry.file_type()) {
            (b"." | b"..", _) => continue,
            (_, FileType::Unknown) => status(&directory, name)?.map_or(FileType::Unknown, |status| status.kind()),
            (_, kind) => kind,
        };
        if !visit(name, kind, entry.ino()) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Calls `visit` with each entry of a freshly opened directory, in no order.
pub(crate) fn for_each_entry(directory: impl AsFd, mut visit: impl FnMut(&[u8], FileType)) -> io::Result<()> {
    let all = |name: &[u8], kind, _| {
        visit(name, kind);
        true
    };
    visit_entries(directory, all).map(drop)
}

/// The names in a directory, sorted.
pub(crate) fn names(directory: impl AsFd, path: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let mut names = Vec::new();
    for_each_entry(open_directory(directory, path)?, |name, _| names.push(name.to_vec()))?;
    names.sort_unstable();
    names.dedup();
    Ok(names)
}
