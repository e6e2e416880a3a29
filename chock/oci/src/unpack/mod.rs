//! Turning layers into files. It happens in a [jail](chock_confine::unpacking) whose root is the new tree, so no path or
//! link can lead anywhere else. Those that try are refused all the same.

mod entries;
mod owners;
mod tree;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;

use chock_confine::identity::Identity;
use chock_confine::{unpacking, users};
use chock_policy::plan::Ids;
use serde::{Deserialize, Serialize};

use self::owners::Owners;
use self::tree::Tree;
use crate::digest::Hashing;
use crate::manifest::read_document;
use crate::{Layer, refusal};

/// A layer may expand to this much, and to [`MOST_EXPANSION`] times its size more. Real ones expand about three times.
const FREE_BYTES: u64 = 1 << 30;
const MOST_EXPANSION: u64 = 100;
const BUFFER_BYTES: usize = 256 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub identity: Identity,
    /// Each with the path of its blob, the lowest first.
    pub layers: Vec<(Layer, PathBuf)>,
    /// The files go in its directory `upper`.
    pub draft: PathBuf,
    pub form: Form,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Form {
    /// A layer for an overlay on those `beneath`, topmost first. Its files have their real owners, in a sandbox that belongs
    /// to `owner`.
    Layer { beneath: Vec<PathBuf>, owner: Ids },
    /// One plain tree of the user's, for a guest's file server, which gets the owners from a table.
    Flat,
}

/// What is known of a [flat](Form::Flat) tree.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Facts {
    /// Each user, group and mode. The nanoseconds of a file's time of modification are its place in this list.
    pub owners: Vec<[u32; 3]>,
    pub passwd: String,
    pub group: String,
}

impl Job {
    /// For a process with one thread, which is good for nothing else afterwards.
    pub fn run(self) -> io::Result<Facts> {
        let blobs = self.layers.iter().map(|(_, path)| File::open(path)).collect::<io::Result<Vec<_>>>()?;
        let own = self.identity.inside;
        let owners = match self.form {
            Form::Layer { beneath, owner } => {
                let root = users::to_keeper(Ids::ROOT, owner, own);
                unpacking::enter_overlay(self.identity, &beneath, &self.draft, root).map_err(io::Error::other)?;
                Owners::Real { owner, own }
            }
            Form::Flat => {
                unpacking::enter_directory(self.identity, &self.draft.join("upper")).map_err(io::Error::other)?;
                Owners::table()?
            }
        };
        let mut tree = Tree::new(owners);
        for ((layer, _), blob) in self.layers.iter().zip(blobs) {
            add_layer(&mut tree, layer, blob)?;
        }
        let table = |path: &str| {
            let is_file = std::fs::metadata(path).is_ok_and(|status| status.is_file());
            let bytes = if is_file { File::open(path).and_then(read_document).ok() } else { None };
            String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
        };
        Ok(Facts { owners: tree.owners.into_table(), passwd: table("/etc/passwd"), group: table("/etc/group") })
    }
}

/// Media types are often wrong, and an archive of Docker's has none, so the content says what it is.
fn decompressed(blob: File) -> io::Result<Box<dyn Read>> {
    let mut blob = BufReader::with_capacity(BUFFER_BYTES, blob);
    Ok(match blob.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(blob)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(blob)?)
        }
        _ => Box::new(blob),
    })
}

fn too_large(limit: u64) -> io::Error {
    refusal(format_args!(
        "a layer expands to more than {}, which is 1 GiB and {MOST_EXPANSION} times its size",
        indicatif::HumanBytes(limit)
    ))
}

fn add_layer(tree: &mut Tree, layer: &Layer, blob: File) -> io::Result<()> {
    let limit = FREE_BYTES.saturating_add(blob.metadata()?.len().saturating_mul(MOST_EXPANSION));
    let mut content = BufReader::with_capacity(BUFFER_BYTES, Hashing::new(decompressed(blob)?.take(limit)));
    let added = entries::add_all(tree, &mut content, limit).and_then(|()| io::copy(&mut content, &mut io::sink()));
    if content.get_ref().reader.limit() == 0 {
        return Err(too_large(limit));
    }
    added?;
    layer.content.expect(&content.into_inner().finish()?)
}
