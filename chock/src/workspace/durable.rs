//! Whether a workspace can be trusted after a power cut, and getting it onto the disk.
//!
//! On the native driver the changes to the project never wait for the disk while calls run, since an overlay that honoured
//! `fsync` would flush the host's whole filesystem at every stop. A cut can therefore leave any file in the layer empty or
//! stale, apart from those in [`SYNCED`]. The link `changes/layer` says whether that can have happened:
//!
//! | It leads to | The layer |
//! |---|---|
//! | `flushed` | is on the disk |
//! | this boot and this attachment of the disk | is whole, as the kernel still has what it has not written yet |
//! | anything else, or is missing | is never trusted. The last stored copy of the changes stands in for it |

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use chock_common::Context as _;
use chock_keeper::watch::usage::free_bytes;
use rustix::fs::FallocateFlags;

use super::{changes, layer};
use crate::error::Result;
use crate::home::create_private;
use crate::state::{Stored, kept_in};

const FLUSHED: &str = "flushed";
/// The kept directories in which a sandbox that stays has `fsync` honoured: its home, a fork's changes to the home, and
/// the changes to an image. No copy could stand in for those.
const SYNCED: [&str; 3] = ["home", "home-changes", "root"];
/// Enough for the journal, the ledger and the commits of a small apply.
const RESERVE_BYTES: u64 = 1 << 20;

fn marker(stored: &Stored) -> PathBuf {
    changes(stored).join("layer")
}

/// What must stay the same for the kernel to still have a filesystem's unwritten pages: the boot, the device, and the
/// number that the kernel gives a disk each time that it is attached.
fn witness(stored: &Stored) -> io::Result<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let device = stored.path.metadata()?.dev();
    let block = format!("/sys/dev/block/{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
    // A partition has the number of its disk. A filesystem with no block device has none.
    let attachment =
        ["diskseq", "../diskseq"].iter().find_map(|file| fs::read_to_string(Path::new(&block).join(file)).ok());
    Ok(format!("{}:{device}:{}", boot.trim(), attachment.unwrap_or_default().trim()))
}

pub fn is_flushed(stored: &Stored) -> bool {
    marker(stored).read_link().is_ok_and(|mark| mark == Path::new(FLUSHED))
}

/// Whether the layer holds all that was written to it.
pub fn is_whole(stored: &Stored) -> bool {
    let (Ok(mark), Ok(now)) = (marker(stored).read_link(), witness(stored)) else { return is_flushed(stored) };
    let mark = mark.to_string_lossy();
    // A container may have no /sys, so the attachment counts only where both sides know it.
    let agree = |one: &str, other: &str| one == other || one.ends_with(':') && other.starts_with(one);
    mark == FLUSHED || agree(&mark, &now) || agree(&now, &mark)
}

fn mark(stored: &Stored, target: &str) -> io::Result<()> {
    let draft = marker(stored).with_extension("new");
    _ = fs::remove_file(&draft);
    std::os::unix::fs::symlink(target, &draft)?;
    fs::rename(draft, marker(stored))
}

fn flush_entry(path: &Path) -> Result<()> {
    match File::open(path) {
        // The state's own parent may be closed to its user, who then cannot have created the state in it.
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => Ok(()),
        opened => Ok(opened.and_then(|entry| entry.sync_all()).doing(format_args!("flush {}", path.display()))?),
    }
}

/// Notes that calls are about to write to the layer.
pub fn mark_in_use(stored: &Stored) -> Result<()> {
    let was_flushed = is_flushed(stored);
    witness(stored)
        .and_then(|witness| mark(stored, &witness))
        .doing(format_args!("mark {}", stored.layer().display()))?;
    // A new mark that is lost in a cut is as good as one that is kept. An old `flushed` must not come back.
    if was_flushed { flush_entry(&changes(stored)) } else { Ok(()) }
}

/// For a layer that is on the disk, and in which nothing runs.
pub fn mark_flushed(stored: &Stored) -> Result<()> {
    mark(stored, FLUSHED).doing(format_args!("mark {}", stored.layer().display()))?;
    flush_entry(&changes(stored))
}

/// Gets all that is needed to open the sandbox's changes onto the disk, apart from the layer.
pub fn flush_records(stored: &Stored) -> Result<()> {
    if changes(stored).exists() {
        chock_changes::flush_tree(&changes(stored))?;
    }
    let files = [stored.record_path(), stored.policy(), super::Record::path(stored)];
    // The sandbox's directory, that of all sandboxes and the state's own may each be new.
    files.iter().map(PathBuf::as_path).chain(stored.path.ancestors().take(4)).try_for_each(flush_entry)
}

/// A directory that is missing has none.
fn entries(directory: &Path) -> Result<Vec<PathBuf>> {
    let listed = match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        opened => opened.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()),
    };
    Ok(listed.doing(format_args!("list {}", directory.display()))?)
}

pub fn flush_layer(stored: &Stored) -> Result<()> {
    let top = stored.layer();
    if top.exists() {
        // An overlay's work directory holds nothing of worth. It is closed even to its owner, so to take it along would
        // mean to flush the whole filesystem.
        let kept = entries(&kept_in(&top))?.into_iter();
        let overlays = kept.filter(|path| !path.ends_with("home")).chain([0, 1].map(|tree| layer(&top, tree)));
        let work = overlays.filter_map(|overlay| Some(overlay.join("work").symlink_metadata().ok()?.ino()));
        chock_changes::flush_tree_except(&top, &work.collect())?;
    }
    flush_records(stored)
}

/// Moves whatever a power cut may have spoilt out of the layer. After another cut it can be done again.
pub fn put_aside(stored: &Stored, aside: &Path) -> Result<()> {
    let (top, kept) = (stored.layer(), kept_in(&stored.layer()));
    let is_sound = |path: &Path| stored.record.persistent && SYNCED.iter().any(|name| path == kept.join(name));
    let all = [entries(&top)?, entries(&kept)?].concat();
    for path in all.into_iter().filter(|path| *path != kept && !is_sound(path)) {
        let target = aside.join(path.strip_prefix(&top).unwrap_or(&path));
        create_private(target.parent().unwrap_or(aside))?;
        fs::rename(&path, &target).doing(format_args!("move {} aside", path.display()))?;
    }
    Ok(())
}

/// How large a copy of the changes may be. It must never be what fills the disk.
pub fn room_for_a_copy(stored: &Stored) -> u64 {
    free_bytes(&stored.path) / 4
}

fn reserve(stored: &Stored) -> PathBuf {
    stored.state_directory().join("reserve")
}

/// Sets a little room aside while there is plenty, so that changes can be applied when the disk is full.
pub fn keep_reserve(stored: &Stored) {
    if !reserve(stored).exists()
        && free_bytes(&stored.path) > 4 * RESERVE_BYTES
        && let Ok(file) = File::create_new(reserve(stored))
    {
        _ = rustix::fs::fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES);
    }
}

/// Gives that room back if it is needed.
pub fn use_reserve(stored: &Stored) {
    if free_bytes(&stored.path) < RESERVE_BYTES && fs::remove_file(reserve(stored)).is_ok() {
        // Some filesystems hand freed blocks out again only once their journal has the removal.
        _ = flush_entry(&stored.state_directory());
    }
}
