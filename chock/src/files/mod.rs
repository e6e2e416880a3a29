//! Operations on files that know nothing of sandboxes.

mod remove;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use serde::de::DeserializeOwned;

pub use self::remove::{REMOVER, remove_tree};

/// Readers see the old content or the new, never a part, and so it is after a power cut.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace(path, |file| {
        file.write_all(bytes)?;
        file.sync_data()
    })?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// The same without waiting for the disk. A power cut may leave the file empty.
pub fn write_unflushed(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace(path, |file| file.write_all(bytes))
}

fn replace(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let partial = path.with_extension(format!("{}.partial", std::process::id()));
    let write = || {
        fill(&mut File::create(&partial)?)?;
        fs::rename(&partial, path)
    };
    write().inspect_err(|_| _ = fs::remove_file(&partial))
}

/// Reads JSON that has a `version`. One above `newest` is [`Unsupported`](io::ErrorKind::Unsupported), whatever its shape.
/// A file that a power cut caught before it was flushed has no content or only zeros, and counts as missing.
pub fn read_versioned<T: DeserializeOwned>(path: &Path, newest: u32) -> io::Result<T> {
    let content = fs::read(path)?;
    if content.iter().all(|&byte| byte == 0) {
        return Err(io::ErrorKind::NotFound.into());
    }
    let value: serde_json::Value = serde_json::from_slice(&content)?;
    if value["version"].as_u64().is_some_and(|version| version > newest.into()) {
        return Err(io::Error::new(io::ErrorKind::Unsupported, "a newer chock made it; upgrade chock"));
    }
    Ok(serde_json::from_value(value)?)
}

/// A new file in `directory` that goes when it is closed. Not every filesystem has `O_TMPFILE`.
pub fn unnamed_file(directory: &Path) -> io::Result<File> {
    let since = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    let path = directory.join(format!(".chock-{}-{}", std::process::id(), since.as_nanos()));
    let file = File::options().read(true).write(true).create_new(true).open(&path)?;
    fs::remove_file(path)?;
    Ok(file)
}

/// A socket's address is too short for most paths, so it is reached through its directory's descriptor.
pub fn socket_address(directory: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", directory.as_raw_fd()).into()
}

/// Writes to a file that another program may have made non-blocking.
pub fn write_all(destination: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match retry_on_intr(|| rustix::io::write(&destination, bytes)) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&destination, PollFlags::OUT)], None),
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_version_is_told_from_damage() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |text| {
            fs::write(&file, text).unwrap();
            read_versioned::<std::collections::BTreeMap<String, u32>>(file.path(), 1)
                .map(drop)
                .map_err(|error| error.kind())
        };
        assert_eq!(read(r#"{"version": 1}"#), Ok(()));
        assert_eq!(read(r#"{"version": 2, "new": []}"#), Err(io::ErrorKind::Unsupported));
        assert_eq!(read(r#"{"version": 1, "new": []}"#), Err(io::ErrorKind::InvalidData));
    }
}
