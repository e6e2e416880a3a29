//! Where an image's parts come from.

use std::io::{self, Read};

use crate::Digest;

pub(crate) trait Source {
    /// The index or the manifest that the reference names.
    fn top(&mut self) -> io::Result<Vec<u8>>;

    fn manifest(&mut self, digest: &Digest) -> io::Result<Vec<u8>>;

    /// A blob from `offset` on, or else from its start. Returns which of the two offsets it is.
    fn blob(&mut self, digest: &Digest, offset: u64) -> io::Result<(u64, Box<dyn Read + '_>)>;
}
