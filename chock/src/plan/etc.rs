//! The files of /etc that are exactly as a package installed them.
//!
//! Those are public, since anybody can download the package. A file that somebody has edited may hold a password, and stays
//! out. Finding them takes too long for each start, so they are copied once to `etc/` in the state directory, and again
//! when the packages change.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use chock_common::Context as _;
use chock_policy::credentials::OF_SYSTEM;
use chock_policy::plan::Content;
use md5::{Digest, Md5};
use serde::Serialize;

use crate::error::Result;
use crate::files::remove_tree;
use crate::home::{Home, create_private};

pub const ETC: &str = "/etc";
const PACKAGES: &str = "/var/lib/dpkg/status";
/// A login shell would replace the call's PATH with these, and the user's own profile is not there to mend that.
const LOGIN_SCRIPTS: &[&str] = &["/etc/profile", "/etc/profile.d", "/etc/zsh/zprofile", "/etc/csh.login"];

/// In the name of a [completed](Mirror::completed) mirror.
const COMPLETED: &str = "+";
const MAX_MIRRORS: usize = 16;

/// What a node comes to in a completed mirror.
#[derive(Serialize)]
enum Entry<'a> {
    File(&'a [u8]),
    Link(&'a Path),
    Directory,
}

impl<'a> Entry<'a> {
    fn of(content: &'a Content) -> Option<Self> {
        match content {
            Content::File(bytes) => Some(Self::File(bytes)),
            Content::Link(text) => Some(Self::Link(text)),
            Content::ReadOnly(source) if source.path.is_dir() => Some(Self::Directory),
            Content::ReadOnly(_) => Some(Self::File(b"")),
            _ => None,
        }
    }

    fn put(&self, mirror: &Path, path: &Path) -> io::Result<()> {
        let mut place = mirror.to_owned();
        for name in path {
            place.push(name);
            let is_directory = place != mirror.join(path) || matches!(self, Self::Directory);
            if is_directory && place.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                continue;
            }
            // A file here is shared with the plain mirror, and a link leads to the host's files. Neither may be written to.
            remove_tree(&place)?;
            match self {
                _ if is_directory => make_directory(&place)?,
                Self::File(bytes) => {
                    fs::write(&place, bytes)?;
                    fs::set_permissions(&place, fs::Permissions::from_mode(0o644))?;
                }
                Self::Link(text) => std::os::unix::fs::symlink(text, &place)?,
                Self::Directory => {}
            }
        }
        Ok(())
    }
}

fn make_directory(path: &Path) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o755))
}

fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    make_directory(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let copy = to.join(entry.file_name());
        if entry.file_type()?.is_dir() { link_tree(&entry.path(), &copy)? } else { fs::hard_link(entry.path(), copy)? }
    }
    Ok(())
}

/// A copy of those files. It is not removed while this lives.
#[derive(Debug)]
pub struct Mirror {
    pub path: PathBuf,
    _lock: File,
}

/// Each file that dpkg's database lists as a package's setting, with the MD5 of what the package had.
fn listed(status: &str) -> impl Iterator<Item = (&Path, &str)> {
    status.lines().filter(|line| line.starts_with(" /etc/")).filter_map(|line| {
        // A line for a file that its package no longer has ends in one more word, and then no digest matches.
        let (path, digest) = line.trim_start().rsplit_once(' ')?;
        Some((Path::new(path), digest))
    })
}

fn is_left_out(path: &Path) -> bool {
    OF_SYSTEM.iter().chain(LOGIN_SCRIPTS).any(|place| path.starts_with(place))
}

/// The content and the mode of a file that everybody may read, if it has that digest.
fn unchanged(path: &Path, digest: &str) -> Option<(Vec<u8>, u32)> {
    let status = path.symlink_metadata().ok().filter(|status| status.is_file() && status.mode() & 0o004 != 0)?;
    let content = fs::read(path).ok()?;
    let found = u128::from_be_bytes(Md5::digest(&content).into());
    (u128::from_str_radix(digest, 16) == Ok(found)).then_some((content, status.mode() & 0o555))
}

fn fill(mirror: &Path) -> io::Result<()> {
    let in_mirror = |path: &Path| mirror.join(path.strip_prefix(ETC).unwrap_or(path));
    let status = fs::read(PACKAGES)?;
    let mut directories = BTreeSet::from([PathBuf::from(ETC)]);
    fs::DirBuilder::new().create(mirror)?;
    for (path, digest) in listed(&String::from_utf8_lossy(&status)).filter(|(path, _)| !is_left_out(path)) {
        let (Some((content, mode)), Some(parent)) = (unchanged(path, digest), path.parent()) else { continue };
        if !directories.contains(parent) {
            fs::DirBuilder::new().recursive(true).mode(0o755).create(in_mirror(parent))?;
            directories.extend(parent.ancestors().take_while(|above| above.starts_with(ETC)).map(PathBuf::from));
        }
        fs::write(in_mirror(path), content)?;
        fs::set_permissions(in_mirror(path), fs::Permissions::from_mode(mode | 0o200))?;
    }
    for directory in &directories {
        fs::set_permissions(in_mirror(directory), fs::Permissions::from_mode(0o755))?;
        // The database does not list links. One that leads to a package's file holds nothing of this host's.
        for link in fs::read_dir(directory)
            .into_iter()
            .flatten()
            .flatten()
            .filter(|it| it.file_type().is_ok_and(|kind| kind.is_symlink()))
        {
            let (link, Ok(real)) = (link.path(), link.path().canonicalize()) else { continue };
            let is_public = real.starts_with("/usr") || real.starts_with(ETC) && in_mirror(&real).exists();
            if is_public && !is_left_out(&link) && !in_mirror(&link).exists() {
                std::os::unix::fs::symlink(real, in_mirror(&link))?;
            }
        }
    }
    Ok(())
}

impl Mirror {
    /// `None` on a host without dpkg.
    pub fn open(home: &Home) -> Result<Option<Self>> {
        let Ok(packages) = fs::metadata(PACKAGES) else { return Ok(None) };
        // The copy is never flushed, so one from before a restart is not trusted.
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").doing("identify this boot")?;
        let all = home.state.join("etc");
        let path = all.join(format!("{}-{}.{}", boot.trim(), packages.mtime(), packages.mtime_nsec()));
        if let Some(mirror) = Self::lock(&path) {
            return Ok(Some(mirror));
        }
        create_private(&all)?;
        Ok(Self::make(&path, |_, _| true, fill)
            .doing(format_args!("copy the packages' settings to {}", all.display()))?)
    }

    /// A mirror that has the plan's own files in it already, and a place for each of its mounts, so that /etc needs no
    /// overlay. `nodes` are those beneath /etc. `None` if one is of a kind that cannot be made ready.
    pub fn completed(&self, nodes: &[(&Path, &Content)]) -> io::Result<Option<Self>> {
        let Some(entries) =
            nodes.iter().map(|(path, content)| Some((*path, Entry::of(content)?))).collect::<Option<Vec<_>>>()
        else {
            return Ok(None);
        };
        let key = blake3::hash(&postcard::to_stdvec(&entries).map_err(io::Error::other)?).to_hex();
        let path = PathBuf::from(format!("{}{COMPLETED}{key:.32}", self.path.display()));
        if let Some(known) = Self::lock(&path) {
            return Ok(Some(known));
        }
        let is_spare =
            |all: &[PathBuf], old: &Path| all.len() > MAX_MIRRORS && old.to_string_lossy().contains(COMPLETED);
        Self::make(&path, is_spare, |draft| {
            link_tree(&self.path, draft)?;
            entries.iter().try_for_each(|(path, entry)| entry.put(draft, path.strip_prefix(ETC).unwrap_or(path)))
        })
    }

    fn lock(path: &Path) -> Option<Self> {
        let lock = File::open(path).ok()?;
        lock.lock_shared().ok()?;
        // It may have been removed while this waited for the lock.
        (lock.metadata().ok()?.nlink() > 0).then(|| Self { path: path.into(), _lock: lock })
    }

    /// First it removes those of the others that are not in use and that `is_spare` picks, given the list of all.
    fn make(
        path: &Path,
        is_spare: fn(&[PathBuf], &Path) -> bool,
        fill: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<Option<Self>> {
        let draft = path.with_file_name("draft");
        let directory = path.parent().unwrap_or(path);
        let turn = File::open(directory)?;
        turn.lock()?;
        if !path.exists() {
            let all: Vec<_> = fs::read_dir(directory)?.flatten().map(|entry| entry.path()).collect();
            for old in all.iter().filter(|old| **old == draft || is_spare(&all, old)) {
                let unused = File::open(old)?;
                if unused.try_lock().is_ok() {
                    remove_tree(old)?;
                }
            }
            fill(&draft).inspect_err(|_| _ = remove_tree(&draft))?;
            fs::rename(draft, path)?;
        }
        Ok(Self::lock(path))
    }
}

/// Whether a sandbox has the host's `path` by this rule.
pub fn is_packaged_setting(home: &Home, path: &Path) -> bool {
    let Ok(inside) = path.strip_prefix(ETC) else { return false };
    let is_there = |mirror: Mirror| mirror.path.join(inside).symlink_metadata().is_ok_and(|found| !found.is_dir());
    Mirror::open(home).is_ok_and(|mirror| mirror.is_some_and(is_there))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn completing_a_mirror_changes_neither_it_nor_what_its_links_lead_to() {
        let (state, host) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let plain = state.path().join("plain");
        fs::create_dir(&plain).unwrap();
        fs::write(plain.join("hosts"), "packaged").unwrap();
        std::os::unix::fs::symlink(host.path(), plain.join("ssl")).unwrap();
        let mirror = Mirror::lock(&plain).unwrap();
        let complete = |text: &str| {
            let file = Content::File(text.into());
            mirror.completed(&[("/etc/hosts".as_ref(), &file), ("/etc/ssl/own".as_ref(), &file)]).unwrap().unwrap()
        };
        let (first, again, other) = (complete("one"), complete("one"), complete("two"));
        assert_eq!(first.path, again.path);
        let hosts = [&first, &other, &mirror].map(|it| fs::read_to_string(it.path.join("hosts")).unwrap());
        assert_eq!(hosts, ["one", "two", "packaged"]);
        assert_eq!(fs::read_dir(&host).unwrap().count(), 0);
    }

    #[test]
    fn only_a_public_file_with_its_package_s_digest_is_taken() {
        let status = "Conffiles:\n /etc/a b 900150983cd24fb0d6963f7d28e17f72\n /etc/old 900150983cd24fb0d6963f7d28e17f72 obsolete\n";
        let listed: Vec<_> = listed(status).collect();
        assert_eq!(listed[0].0, Path::new("/etc/a b"));
        let file = tempfile::NamedTempFile::new().unwrap();
        let is_taken = |content: &str, mode, digest| {
            fs::write(&file, content).unwrap();
            fs::set_permissions(&file, fs::Permissions::from_mode(mode)).unwrap();
            unchanged(file.path(), digest).is_some()
        };
        assert!(is_taken("abc", 0o644, listed[0].1));
        assert!(!is_taken("abc, and a password", 0o644, listed[0].1));
        assert!(!is_taken("abc", 0o640, listed[0].1));
        assert!(!is_taken("abc", 0o644, listed[1].1));
    }
}
