//! Built kernels on disk.
//!
//! ```text
//! images/KEY/vmlinux, manifest.json    KEY hashes the source and the configuration
//! images/current-CONFIGURATION -> KEY  the latest build of one configuration
//! ```
//!
//! The link lets chock find its kernel without the source, and lets several versions of chock share the cache.
//!
//! A start compares the kernel's size and time of modification with the manifest, and hashes it only if the time
//! differs. That finds accidents, not an attacker who can write the cache. A build always hashes it, and replaces a
//! damaged image. The last build's output is in `images/build.log`.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use chock_common::Context as _;
use serde::{Deserialize, Serialize};

use crate::arch::Architecture;
use crate::error::{Error, Result};

const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
pub(crate) const KERNEL: &str = "vmlinux";
const PACKAGED: &str = "lib/chock/images";
const LINK_PREFIX: &str = "current-";
/// Hexadecimal digits of a hash that go into a file name. The manifest has the rest.
const NAME_LENGTH: usize = 16;

#[derive(Debug, Serialize, Deserialize)]
struct Manifest {
    v: u32,
    linux: String,
    source: String,
    configuration: String,
    size: u64,
    /// Seconds since 1970. Whole ones survive any filesystem or archive, and a later write still differs.
    modified: u64,
    blake3: String,
}

/// A guest kernel that was built with this chock's configuration and has not changed since.
#[derive(Debug)]
pub struct Image {
    kernel: File,
    path: PathBuf,
    manifest: Manifest,
    architecture: Architecture,
}

/// `chock/images` in the XDG cache.
pub fn cache_directory() -> Result<PathBuf> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    Ok(base.ok_or(Error::NoCache)?.join("chock/images"))
}

/// Where a package that holds this program as `PREFIX/bin/NAME` has its image, if that directory exists.
pub fn packaged_directory() -> Option<PathBuf> {
    let program = std::env::current_exe().ok()?;
    let prefix = program.parent()?.parent()?;
    // npm puts the kernel's package beside the program's.
    let beside = prefix.ends_with("node_modules/chock-sandbox").then(|| prefix.with_file_name("chock-sandbox-kernel"));
    Some(beside.as_deref().unwrap_or(prefix).join(PACKAGED)).filter(|directory| directory.is_dir())
}

impl Image {
    /// Opens the image in [`cache_directory`], or else in [`packaged_directory`]. The kernel is read only if its time of
    /// modification has changed.
    pub fn open() -> Result<Self> {
        match cache_directory().and_then(|cache| Self::open_in(&cache)) {
            Err(absent @ (Error::Missing { .. } | Error::Mismatched { .. } | Error::NoCache)) => {
                packaged_directory().map_or(Err(absent), |packaged| Self::open_in(&packaged))
            }
            opened => opened,
        }
    }

    /// Copies the image to where a program in `prefix/bin` finds it.
    pub fn package(&self, prefix: &Path) -> Result<()> {
        let directory = prefix.join(PACKAGED);
        let (entry, staged) =
            (Entry::new(&directory, self.manifest.source.clone(), self.architecture), directory.join("staged"));
        fs::create_dir_all(&staged).doing_to("fill", staged.display())?;
        fs::copy(&self.path, staged.join(KERNEL)).doing_to("fill", staged.display())?;
        entry.fill(&staged, self.manifest.linux.clone())?;
        entry.select().map(drop)
    }

    /// `tarball` and that file's BLAKE3 hash, or `tree of` and a version.
    pub fn source(&self) -> &str {
        &self.manifest.source
    }

    /// Whether it was built from exactly this tarball.
    pub fn is_built_from(&self, tarball: &Path) -> bool {
        tarball.is_file() && crate::builder::identify(tarball).is_ok_and(|source| source == self.source())
    }

    pub fn open_in(cache: &Path) -> Result<Self> {
        Self::open_for(Architecture::NATIVE, cache)
    }

    pub fn open_for(architecture: Architecture, cache: &Path) -> Result<Self> {
        let link = cache.join(link_name(architecture));
        match fs::read_link(&link) {
            Ok(key) => Self::open_entry(architecture, cache, &cache.join(key)),
            // Wheels and npm's packages cannot hold a link.
            Err(_) if link.is_dir() => Self::open_entry(architecture, cache, &link),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Ok(Err(error).doing_to("open the guest image", link.display())?)
            }
            Err(_) if has_any_image(cache) => Err(Error::Mismatched { cache: cache.into() }),
            Err(_) => Err(Error::Missing { cache: cache.into() }),
        }
    }

    fn open_entry(architecture: Architecture, cache: &Path, entry: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            v: u32,
        }
        let damaged = |name: &str, cause: &dyn std::fmt::Display| Error::Damaged {
            path: entry.into(),
            cause: format!("{name}: {cause}"),
        };
        let text = fs::read(entry.join(MANIFEST)).map_err(|error| damaged(MANIFEST, &error))?;
        let Versioned { v } = serde_json::from_slice(&text).map_err(|error| damaged(MANIFEST, &error))?;
        if v != FORMAT {
            return Err(Error::Mismatched { cache: cache.into() });
        }
        let manifest: Manifest = serde_json::from_slice(&text).map_err(|error| damaged(MANIFEST, &error))?;
        if manifest.configuration != architecture.configuration_hash() {
            return Err(Error::Mismatched { cache: cache.into() });
        }
        let path = entry.join(KERNEL);
        let kernel = open_unchanged(&path, &manifest).map_err(|error| damaged(KERNEL, &error))?;
        Ok(Self { kernel, path, manifest, architecture })
    }

    /// The very file that was checked: an ELF file on x86-64, and a flat `Image` on aarch64.
    pub fn into_kernel(self) -> File {
        self.kernel
    }

    pub fn kernel_path(&self) -> &Path {
        &self.path
    }

    /// Such as `6.12.122`.
    pub fn linux_version(&self) -> &str {
        &self.manifest.linux
    }

    /// The kernel's BLAKE3 hash, in hexadecimal.
    pub fn id(&self) -> &str {
        &self.manifest.blake3
    }
}

fn open_unchanged(path: &Path, manifest: &Manifest) -> io::Result<File> {
    let mut kernel = File::open(path)?;
    let metadata = kernel.metadata()?;
    if metadata.len() != manifest.size {
        return Err(io::Error::other(format!("{} bytes where {} were written", metadata.len(), manifest.size)));
    }
    let modified = UNIX_EPOCH.checked_add(Duration::from_secs(manifest.modified)).unwrap_or(UNIX_EPOCH);
    if metadata.modified()? != modified {
        if hash_of(&kernel)? != manifest.blake3 {
            return Err(io::Error::other("its content has changed"));
        }
        kernel.rewind()?;
        // It was only copied or touched. If the cache is writable, spare the next start the reading.
        let _ = kernel.set_modified(modified);
    }
    Ok(kernel)
}

pub(crate) fn hash_of(file: &File) -> io::Result<String> {
    Ok(blake3::Hasher::new().update_reader(file)?.finalize().to_string())
}

fn link_name(architecture: Architecture) -> String {
    format!("{LINK_PREFIX}{}", &architecture.configuration_hash()[..NAME_LENGTH])
}

fn has_any_image(cache: &Path) -> bool {
    let mut entries = fs::read_dir(cache).into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().to_string_lossy().starts_with(LINK_PREFIX))
}

/// The place in the cache for a build of one source. Its user holds the cache's lock.
pub(crate) struct Entry<'a> {
    cache: &'a Path,
    source: String,
    key: String,
    architecture: Architecture,
}

impl<'a> Entry<'a> {
    pub fn new(cache: &'a Path, source: String, architecture: Architecture) -> Self {
        let hash = blake3::hash(format!("{FORMAT} {source} {}", architecture.configuration_hash()).as_bytes());
        Self { cache, source, key: hash.to_hex()[..NAME_LENGTH].into(), architecture }
    }

    /// Whether it is built. Unlike a start, this reads the whole kernel, so that a new build mends any damage.
    pub fn is_sound(&self) -> bool {
        let image = Image::open_entry(self.architecture, self.cache, &self.cache.join(&self.key));
        image.is_ok_and(|image| hash_of(&image.kernel).is_ok_and(|hash| hash == image.manifest.blake3))
    }

    /// Moves in `staged`, a directory that holds [`KERNEL`]. A guest that runs keeps the kernel that it opened.
    pub fn fill(&self, staged: &Path, linux: String) -> Result<()> {
        self.write_manifest(staged, linux).doing_to("write the manifest in", staged.display())?;
        let entry = self.cache.join(&self.key);
        if entry.exists() {
            fs::remove_dir_all(&entry).doing_to("replace", entry.display())?;
        }
        Ok(fs::rename(staged, &entry).doing_to("publish", entry.display())?)
    }

    fn write_manifest(&self, staged: &Path, linux: String) -> io::Result<()> {
        let kernel = File::open(staged.join(KERNEL))?;
        let metadata = kernel.metadata()?;
        // A second early, so that not even a write in this same second can match it.
        let modified = metadata.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().saturating_sub(1);
        kernel.set_modified(UNIX_EPOCH + Duration::from_secs(modified))?;
        let (source, configuration, blake3) =
            (self.source.clone(), self.architecture.configuration_hash(), hash_of(&kernel)?);
        let manifest = Manifest { v: FORMAT, linux, source, configuration, size: metadata.len(), modified, blake3 };
        let file = File::create(staged.join(MANIFEST))?;
        serde_json::to_writer_pretty(&file, &manifest)?;
        [kernel, file, File::open(staged)?].iter().try_for_each(File::sync_all)
    }

    /// Makes this the entry that [`Image::open`] finds.
    pub fn select(&self) -> Result<Image> {
        let (draft, link) = (self.cache.join("link.new"), self.cache.join(link_name(self.architecture)));
        let _ = fs::remove_file(&draft);
        symlink(&self.key, &draft).doing_to("publish", link.display())?;
        fs::rename(&draft, &link).doing_to("publish", link.display())?;
        Image::open_for(self.architecture, self.cache)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn publish(cache: &Path, kernel: &str) -> Image {
        let staged = tempfile::tempdir_in(cache).unwrap();
        fs::write(staged.path().join(KERNEL), kernel).unwrap();
        let entry = Entry::new(cache, "test".into(), Architecture::NATIVE);
        entry.fill(staged.path(), "6.12.0".into()).unwrap();
        entry.select().unwrap()
    }

    #[test]
    fn an_empty_cache_and_a_foreign_image_are_different_errors() {
        let cache = tempfile::tempdir().unwrap();
        assert!(matches!(Image::open_in(&cache.path().join("absent")), Err(Error::Missing { .. })));
        assert!(matches!(Image::open_in(cache.path()), Err(Error::Missing { .. })));
        symlink("elsewhere", cache.path().join("current-0000")).unwrap();
        assert!(matches!(Image::open_in(cache.path()), Err(Error::Mismatched { .. })));
    }

    #[test]
    fn every_kind_of_damage_is_found_and_a_new_build_mends_it() {
        let cache = tempfile::tempdir().unwrap();
        let damages: [fn(&Path) -> io::Result<()>; 5] = [
            |entry| fs::write(entry.join(KERNEL), "short"),
            |entry| fs::write(entry.join(KERNEL), "KERNEL"),
            |entry| fs::remove_file(entry.join(KERNEL)),
            |entry| fs::write(entry.join(MANIFEST), "{"),
            |entry| fs::remove_dir_all(entry),
        ];
        for damage in damages {
            damage(publish(cache.path(), "kernel").kernel_path().parent().unwrap()).unwrap();
            assert!(matches!(Image::open_in(cache.path()), Err(Error::Damaged { .. })));
        }
    }

    #[test]
    fn a_touched_kernel_is_accepted_and_read_from_its_start() {
        let cache = tempfile::tempdir().unwrap();
        publish(cache.path(), "kernel").into_kernel().set_modified(UNIX_EPOCH).unwrap();
        let mut kernel = Image::open_in(cache.path()).unwrap().into_kernel();
        let mut content = String::new();
        kernel.read_to_string(&mut content).unwrap();
        assert_eq!(content, "kernel");
        assert_ne!(kernel.metadata().unwrap().modified().unwrap(), UNIX_EPOCH);
    }

    #[test]
    fn a_version_1_manifest_opens_and_other_versions_or_configurations_do_not() {
        let cache = tempfile::tempdir().unwrap();
        let manifest = publish(cache.path(), "").kernel_path().with_file_name(MANIFEST);
        let foreign = include_str!("../tests/fixtures/manifest-v1.json");
        let ours = foreign.replace("CONFIGURATION", &Architecture::NATIVE.configuration_hash());
        fs::write(&manifest, &ours).unwrap();
        assert_eq!(Image::open_in(cache.path()).unwrap().linux_version(), "6.12.122");
        for text in [foreign, r#"{"v": 2}"#] {
            fs::write(&manifest, text).unwrap();
            assert!(matches!(Image::open_in(cache.path()), Err(Error::Mismatched { .. })));
        }
    }
}
