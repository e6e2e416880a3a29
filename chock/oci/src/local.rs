//! Images on this machine: a layout's directory, or an archive.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use serde::Deserialize;

use crate::manifest::{Descriptor, Manifest, parse, read_document};
use crate::source::Source;
use crate::{Digest, refusal};

const MAX_MEMBERS: usize = 100_000;
const NAME_KEYS: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

pub(crate) enum Files {
    Directory(File),
    /// With each member's offset and size.
    Archive(File, HashMap<PathBuf, (u64, u64)>),
}

/// The path with `.` and `..` worked out.
fn plain(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut plain, part| {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir => _ = plain.pop(),
            _ => {}
        }
        plain
    })
}

impl Files {
    pub fn directory(path: &Path) -> io::Result<Self> {
        Ok(Self::Directory(rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into()))
    }

    pub fn archive(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let (mut members, mut links) = (HashMap::new(), Vec::new());
        let mut list = || -> io::Result<()> {
            for entry in tar::Archive::new(&file).entries_with_seek()?.take(MAX_MEMBERS) {
                let entry = entry?;
                let path = plain(&entry.path()?);
                match entry.link_name()? {
                    // `docker save` stores a layer that is there twice as a link.
                    Some(target) => links.push((plain(&path.with_file_name("").join(target)), path)),
                    None => _ = members.insert(path, (entry.raw_file_position(), entry.size())),
                }
            }
            Ok(())
        };
        list().map_err(|_| refusal("it is not a whole tar archive; if it is compressed, decompress it first"))?;
        for (target, link) in links {
            members.extend(members.get(&target).copied().map(|place| (link, place)));
        }
        Ok(Self::Archive(file, members))
    }

    /// A member from `offset` on.
    pub fn open(&self, name: &str, offset: u64) -> io::Result<io::Take<File>> {
        let missing = || refusal(format_args!("it has no file {name:?}; check the path and the kind of the image"));
        let (mut file, (start, size)) = match self {
            Self::Archive(file, members) => {
                (file.try_clone()?, *members.get(&plain(name.as_ref())).ok_or_else(missing)?)
            }
            Self::Directory(directory) => {
                // A layout may have come with a project, so it must not lead to the host's other files, or block.
                let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
                let opened = rustix::fs::openat2(directory, name, flags, Mode::empty(), ResolveFlags::BENEATH);
                let file = File::from(opened.map_err(|_| missing())?);
                let size = Some(file.metadata()?).filter(|status| status.is_file()).ok_or_else(missing)?.len();
                (file, (0, size))
            }
        };
        file.seek(SeekFrom::Start(start + offset.min(size)))?;
        Ok(file.take(size.saturating_sub(offset)))
    }

    pub fn document(&self, name: &str) -> io::Result<Vec<u8>> {
        read_document(self.open(name, 0)?)
    }
}

/// The one of `all` that goes by `tag`, or else the only one.
fn choose<T>(all: Vec<T>, tag: Option<&str>, names: impl Fn(&T) -> Vec<String>) -> io::Result<T> {
    let listed = all.iter().flat_map(&names).take(20).collect::<Vec<_>>().join(", ");
    let is_named = |name: &String| tag.is_some_and(|tag| name == tag || name.ends_with(&format!("/{tag}")));
    let mut fitting = all.into_iter().filter(|one| tag.is_none() || names(one).iter().any(is_named));
    match (fitting.next(), fitting.next(), tag) {
        (Some(one), None, _) | (Some(one), _, Some(_)) => Ok(one),
        (None, _, Some(tag)) => Err(refusal(format_args!("it has no image {tag}; it has {listed}"))),
        (None, _, None) => Err(refusal("it holds no image")),
        (Some(_), Some(_), None) => Err(refusal(format_args!("it holds several images; add `:` and one of {listed}"))),
    }
}

pub(crate) struct Layout {
    pub files: Files,
    pub tag: Option<String>,
}

fn names_of(descriptor: &Descriptor) -> Vec<String> {
    NAME_KEYS.iter().filter_map(|key| descriptor.annotations.as_ref()?.get(*key).cloned()).collect()
}

impl Source for Layout {
    fn top(&mut self) -> io::Result<Vec<u8>> {
        let index = self.files.document("index.json")?;
        let all = parse::<Manifest>(&index, "index")?.manifests.unwrap_or_default();
        // The index may be that of one image for several platforms.
        if self.tag.is_none() && all.len() > 1 && all.iter().all(|one| names_of(one).is_empty()) {
            return Ok(index);
        }
        let digest = choose(all, self.tag.as_deref(), names_of)?.digest;
        let manifest = self.manifest(&digest)?;
        digest.expect(&Digest::of(&manifest)).map(|()| manifest)
    }

    fn manifest(&mut self, digest: &Digest) -> io::Result<Vec<u8>> {
        read_document(self.blob(digest, 0)?.1)
    }

    fn blob(&mut self, digest: &Digest, offset: u64) -> io::Result<(u64, Box<dyn Read + '_>)> {
        Ok((offset, Box::new(self.files.open(&format!("blobs/sha256/{}", digest.hex()), offset)?)))
    }
}

/// One image in what `docker save` writes. Its parts are named by their paths.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Saved {
    pub config: String,
    repo_tags: Option<Vec<String>>,
    pub layers: Vec<String>,
}

impl Saved {
    pub fn find(files: &Files, tag: Option<&str>) -> io::Result<Self> {
        let all: Vec<Self> = parse(&files.document("manifest.json")?, "manifest.json")?;
        choose(all, tag, |one| one.repo_tags.clone().unwrap_or_default())
    }
}
