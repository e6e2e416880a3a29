//! The entries of one layer's archive.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use chock_policy::plan::Ids;
use chock_policy::user::ID_COUNT;
use rustix::fs::{CWD, FileType, Mode};
use tar::{Entry, EntryType};

use super::owners::Attributes;
use super::too_large;
use super::tree::Tree;
use crate::refusal;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";
/// What an entry counts as at least, so that the limit on a layer's size bounds its inodes too.
const LEAST_ENTRY_BYTES: u64 = 4096;
const MAX_PATH_BYTES: usize = 4095;
/// Many images come with these. They are left out, since a sandbox has a /dev of its own.
const USUAL_DEVICES: [&str; 8] = ["console", "full", "null", "ptmx", "random", "tty", "urandom", "zero"];

pub(super) fn add_all(tree: &mut Tree, archive: impl Read, limit: u64) -> io::Result<()> {
    let mut left = limit;
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        left = left.checked_sub(entry.size().max(LEAST_ENTRY_BYTES)).ok_or_else(|| too_large(limit))?;
        add(tree, &mut entry).map_err(|cause| {
            let path: String = String::from_utf8_lossy(&entry.path_bytes()).chars().take(200).collect();
            io::Error::new(cause.kind(), format!("at {path} in a layer: {cause}"))
        })?;
    }
    tree.end_layer()
}

fn from_root(path: &Path) -> io::Result<PathBuf> {
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(refusal("the path leaves the image"));
    }
    if path.as_os_str().len() > MAX_PATH_BYTES {
        return Err(refusal(format_args!("the path is over {MAX_PATH_BYTES} bytes long")));
    }
    Ok(Path::new("/").join(path).components().collect())
}

/// Whether a link in `directory` climbs above the root. One that starts with a slash starts at the image's root.
fn climbs_out(directory: &Path, target: &Path) -> bool {
    let depth = target.components().try_fold(directory.components().count() - 1, |depth, part| match part {
        Component::RootDir => Some(0),
        Component::ParentDir => depth.checked_sub(1),
        Component::Normal(_) => Some(depth + 1),
        Component::CurDir | Component::Prefix(_) => Some(depth),
    });
    depth.is_none()
}

fn attributes(header: &tar::Header) -> io::Result<Attributes> {
    let id = |id: u64| {
        let too_high = || refusal(format_args!("it belongs to id {id}, and a sandbox has those below {ID_COUNT}"));
        u32::try_from(id).ok().filter(|id| *id < ID_COUNT).ok_or_else(too_high)
    };
    // Some builders leave the fields empty that they do not care about.
    let ids = Ids { uid: id(header.uid().unwrap_or(0))?, gid: id(header.gid().unwrap_or(0))? };
    Ok(Attributes { ids, mode: header.mode()? & 0o7777, seconds: header.mtime().unwrap_or(0).cast_signed() })
}

fn add(tree: &mut Tree, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
    let kind = entry.header().entry_type();
    if kind == EntryType::XGlobalHeader {
        return Ok(());
    }
    let (named, attributes) = (from_root(&entry.path()?)?, Some(attributes(entry.header())?));
    let is_directory = kind == EntryType::Directory || entry.path_bytes().ends_with(b"/");
    let (Some(parent), Some(name)) = (named.parent(), named.file_name()) else {
        if !is_directory {
            return Err(refusal("the root is not a directory"));
        }
        return tree.make(&named, FileType::Directory, attributes, |_| Ok(()));
    };
    let directory = tree.directory(parent)?;
    match name.as_bytes().strip_prefix(WHITEOUT) {
        Some(OPAQUE) => return tree.make_opaque(&directory),
        Some(b"" | b"." | b"..") => return Err(refusal("the whiteout leaves its directory")),
        Some(hidden) => return tree.white_out(&directory.join(OsStr::from_bytes(hidden))),
        None => {}
    }
    let (path, target) = (directory.join(name), entry.link_name()?.unwrap_or_default().into_owned());
    match kind {
        _ if is_directory => tree.make(&path, FileType::Directory, attributes, |path| fs::create_dir(path)),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            tree.make(&path, FileType::RegularFile, attributes, |path| fill(File::create_new(path)?, entry))
        }
        EntryType::Symlink if climbs_out(&directory, &target) => Err(refusal("the link leaves the image")),
        EntryType::Symlink => {
            tree.make(&path, FileType::Symlink, attributes, |path| std::os::unix::fs::symlink(&target, path))
        }
        EntryType::Link => {
            let original = from_root(&target)?;
            if original.symlink_metadata().is_err() {
                return Err(refusal("the hard link leads to nothing in the image"));
            }
            tree.make(&path, FileType::RegularFile, None, |path| fs::hard_link(&original, path))
        }
        EntryType::Fifo => tree.make(&path, FileType::Fifo, attributes, |path| {
            Ok(rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::RUSR, 0)?)
        }),
        EntryType::Char if directory == Path::new("/dev") && USUAL_DEVICES.iter().any(|usual| name == *usual) => Ok(()),
        EntryType::Char | EntryType::Block => Err(refusal("it is a device, which no image may have")),
        _ => Err(refusal("it is of an unknown kind")),
    }
}

fn fill(file: File, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
    let size = entry.size();
    let mut output = BufWriter::with_capacity(size.clamp(8 << 10, 256 << 10).try_into().unwrap_or_default(), file);
    if io::copy(entry, &mut output)? != size {
        return Err(refusal("the file is cut short"));
    }
    output.flush()
}
