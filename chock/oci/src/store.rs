//! The store of images. Whatever has its final name is whole and on the disk.
//!
//! | Entry | Holds |
//! |---|---|
//! | `blobs/HEX` | a layer as it was pulled; `HEX.partial` is one that a later pull goes on with |
//! | `images/HEX.json` | an [`Image`] |
//! | `names/HEX.json` | a reference, and the image that it stood for when it was last pulled |
//! | `trees/CHAIN-FORM/` | unpacked files; `.draft` is one that is being made |
//!
//! Each user of the store holds a shared lock on it, and whoever removes anything an exclusive one.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use chock_policy::Reference;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Digest, Image, Platform, refusal};

const FORMAT_VERSION: u32 = 1;
const PARTS: [&str; 4] = ["names", "images", "trees", "blobs"];

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Named {
    pub reference: String,
    /// The one that was asked for.
    pub platform: Platform,
    pub digest: Digest,
}

#[derive(Debug)]
pub struct Store {
    path: PathBuf,
    lock: File,
}

fn read<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read?,
    };
    if serde_json::from_slice::<Versioned<serde_json::Value>>(&bytes)?.version > FORMAT_VERSION {
        return Err(refusal(format_args!("a newer chock made {}; upgrade chock", path.display())));
    }
    Ok(Some(serde_json::from_slice(&bytes)?))
}

fn write(path: &Path, content: &impl Serialize) -> io::Result<()> {
    let bytes = serde_json::to_vec_pretty(&Versioned { version: FORMAT_VERSION, content })?;
    if fs::read(path).is_ok_and(|stored| stored == bytes) {
        return Ok(());
    }
    let (_turn, draft) = (Store::take_turn(path)?, path.with_extension("draft"));
    let mut file = File::create(&draft)?;
    file.write_all(&bytes)?;
    Store::publish(&file, &draft, path)
}

impl Store {
    pub fn open(path: &Path) -> io::Result<Self> {
        if !path.join("blobs").exists() {
            // Unpacked files may be set-id, so no other user may reach them.
            PARTS.iter().try_for_each(|part| DirBuilder::new().recursive(true).mode(0o700).create(path.join(part)))?;
        }
        let lock = File::open(path)?;
        lock.lock_shared()?;
        Ok(Self { path: path.into(), lock })
    }

    pub fn blob(&self, digest: &Digest) -> PathBuf {
        self.path.join("blobs").join(digest.hex())
    }

    /// Where the files are, or will be, that an image's first `count` layers make in that form.
    pub fn tree(&self, image: &Image, count: usize, form: &str) -> PathBuf {
        self.path.join("trees").join(format!("{}-{form}", image.chain(count).hex()))
    }

    fn image_path(&self, digest: &Digest) -> PathBuf {
        self.path.join("images").join(digest.hex()).with_extension("json")
    }

    fn name_path(&self, reference: &str, platform: &Platform) -> PathBuf {
        let key = Digest::of(format!("{reference} {platform}").as_bytes());
        self.path.join("names").join(key.hex()).with_extension("json")
    }

    /// Waits until no other process is making `path`, and keeps them from it until the result is closed.
    pub fn take_turn(path: &Path) -> io::Result<File> {
        let turn = File::create(path.with_extension("lock"))?;
        turn.lock().map(|()| turn)
    }

    pub(crate) fn publish(file: &File, draft: &Path, path: &Path) -> io::Result<()> {
        file.sync_data()?;
        fs::rename(draft, path)?;
        File::open(path.parent().unwrap_or(path))?.sync_all()
    }

    pub(crate) fn check_room(&self, bytes: u64) -> io::Result<()> {
        let room = rustix::fs::fstatvfs(&self.lock)?;
        if bytes <= room.f_bavail.saturating_mul(room.f_frsize) {
            return Ok(());
        }
        Err(refusal(format_args!(
            "a layer of {} does not fit on the disk; free some space",
            indicatif::HumanBytes(bytes)
        )))
    }

    pub fn image(&self, digest: &Digest) -> io::Result<Option<Image>> {
        read(&self.image_path(digest))
    }

    pub fn find(&self, reference: &Reference, platform: &Platform) -> io::Result<Option<Image>> {
        let named = read::<Named>(&self.name_path(&reference.to_string(), platform))?;
        named.map_or(Ok(None), |named| self.image(&named.digest))
    }

    /// For an image whose layers have been unpacked, and so have passed every check.
    pub fn record(&self, reference: &Reference, platform: &Platform, image: &Image) -> io::Result<()> {
        let named =
            Named { reference: reference.to_string(), platform: platform.clone(), digest: image.digest.clone() };
        write(&self.image_path(&image.digest), image)?;
        write(&self.name_path(&named.reference, platform), &named)
    }

    fn entries(&self, part: &str) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(self.path.join(part))?.map(|entry| Ok(entry?.path())).collect()
    }

    pub fn names(&self) -> io::Result<Vec<Named>> {
        let mut all = Vec::new();
        for path in self.entries("names")?.iter().filter(|path| path.extension().is_some_and(|it| it == "json")) {
            all.extend(read::<Named>(path)?);
        }
        all.sort_by(|one, other| one.reference.cmp(&other.reference));
        Ok(all)
    }

    /// Waits until no other process uses the store, and keeps them out.
    pub fn take_whole(&self) -> io::Result<()> {
        self.lock.lock()
    }

    /// The same without waiting. After a failure this process has no lock at all.
    pub fn try_take_whole(&self) -> bool {
        self.lock.try_lock().is_ok()
    }

    pub fn forget(&self, named: &Named) -> io::Result<()> {
        fs::remove_file(self.name_path(&named.reference, &named.platform))?;
        File::open(self.path.join("names"))?.sync_all()
    }

    /// For the holder of the whole store: all that no name and none of the images `in_use` needs, in a safe order of removal.
    pub fn garbage(&self, in_use: &[Digest]) -> io::Result<Vec<PathBuf>> {
        let (names, mut needed, mut chains) = (self.names()?, HashSet::new(), HashSet::new());
        needed.extend(names.iter().map(|named| self.name_path(&named.reference, &named.platform)));
        for digest in names.iter().map(|named| &named.digest).chain(in_use) {
            let Some(image) = self.image(digest)? else { continue };
            needed.extend(image.layers.iter().map(|layer| self.blob(&layer.blob)).chain([self.image_path(digest)]));
            chains.extend((1..=image.layers.len()).map(|count| image.chain(count).hex().to_owned()));
        }
        let is_needed_tree = |path: &Path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            path.extension().is_none() && name.split_once('-').is_some_and(|(chain, _)| chains.contains(chain))
        };
        let all = PARTS.iter().map(|part| self.entries(part)).collect::<io::Result<Vec<_>>>()?;
        Ok(all.into_iter().flatten().filter(|path| !needed.contains(path) && !is_needed_tree(path)).collect())
    }
}
