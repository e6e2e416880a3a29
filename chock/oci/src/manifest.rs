//! The documents that describe an image, as far as Chock reads them, and what it keeps of them.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::str::FromStr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Digest, refusal};

/// Registries refuse larger manifests too.
const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
/// About twice what Docker can build.
const MAX_LAYERS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    pub fn of_this_host() -> Self {
        let architecture = if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" };
        Self { os: "linux".into(), architecture: architecture.into(), variant: None }
    }

    /// Whether an image for `other` will do. Without a variant, only the one that every such processor runs does.
    pub fn takes(&self, other: &Self) -> bool {
        let is_baseline = matches!(other.variant.as_deref(), None | Some("" | "v1" | "v8"));
        (&self.os, &self.architecture) == (&other.os, &other.architecture)
            && (self.variant == other.variant || self.variant.is_none() && is_baseline)
    }
}

impl FromStr for Platform {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split('/').collect::<Vec<_>>()[..] {
            [os, architecture] => Ok(Self { os: os.into(), architecture: architecture.into(), variant: None }),
            [os, architecture, variant] => {
                Ok(Self { os: os.into(), architecture: architecture.into(), variant: Some(variant.into()) })
            }
            _ => Err("write OS/ARCHITECTURE[/VARIANT], such as linux/arm64"),
        }
    }
}

impl std::fmt::Display for Platform {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)?;
        self.variant.iter().try_for_each(|variant| write!(f, "/{variant}"))
    }
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

/// An index, which has `manifests`, or one image's manifest.
#[derive(Debug, Deserialize)]
pub(crate) struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Defaults>,
    rootfs: RootFs,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Defaults {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
}

#[derive(Debug, Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

/// What the store keeps of an image.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Image {
    /// Of its manifest. An archive of Docker's has none, and then it is of the configuration.
    pub digest: Digest,
    pub platform: Platform,
    /// The lowest comes first.
    pub layers: Vec<Layer>,
    /// Each as `NAME=VALUE`.
    pub environment: Vec<String>,
    /// Empty for root.
    pub user: String,
    pub directory: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layer {
    pub blob: Digest,
    pub bytes: u64,
    /// Of the archive in the blob, once that is decompressed.
    pub content: Digest,
}

impl Image {
    /// `blobs` are the layers' digests and sizes.
    pub(crate) fn new(digest: Digest, configuration: Configuration, blobs: Vec<(Digest, u64)>) -> io::Result<Self> {
        let Configuration { platform, config, rootfs } = configuration;
        let (Defaults { env, user, working_dir }, contents) =
            (config.unwrap_or_default(), rootfs.diff_ids.unwrap_or_default());
        if blobs.len() != contents.len() {
            return Err(refusal("its manifest and its configuration list different layers; build it again"));
        }
        if !(1..=MAX_LAYERS).contains(&blobs.len()) {
            return Err(refusal(format_args!(
                "it has {} layers, and an image needs from 1 to {MAX_LAYERS}",
                blobs.len()
            )));
        }
        Ok(Self {
            digest,
            platform,
            layers: blobs
                .into_iter()
                .zip(contents)
                .map(|((blob, bytes), content)| Layer { blob, bytes, content })
                .collect(),
            environment: env.unwrap_or_default(),
            user: user.unwrap_or_default(),
            directory: working_dir.unwrap_or_default(),
        })
    }

    /// What the files are known by that the first `count` layers make.
    pub fn chain(&self, count: usize) -> Digest {
        Digest::of(self.layers.iter().take(count).map(|layer| layer.content.hex()).collect::<String>().as_bytes())
    }
}

pub(crate) fn read_document(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if reader.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_DOCUMENT_BYTES {
        return Err(refusal(format_args!("one of its documents is over {} MiB", MAX_DOCUMENT_BYTES >> 20)));
    }
    Ok(bytes)
}

pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> io::Result<T> {
    serde_json::from_slice(bytes).map_err(|cause| refusal(format_args!("its {what} is not valid: {cause}")))
}
