//! SHA-256 digests, by which all of an image's parts are named.

use std::fmt;
use std::io::{self, Read};

use chock_policy::reference::digest_hex;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::refusal;

/// `sha256:` and 64 hexadecimal digits, so it is safe in a path and in a URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::from_hash(Sha256::new_with_prefix(bytes))
    }

    fn from_hash(hash: Sha256) -> Self {
        Self(hash.finalize().iter().fold("sha256:".to_owned(), |text, byte| format!("{text}{byte:02x}")))
    }

    pub fn hex(&self) -> &str {
        digest_hex(&self.0).unwrap_or_default()
    }

    pub(crate) fn expect(&self, found: &Self) -> io::Result<()> {
        if self == found {
            return Ok(());
        }
        Err(refusal(format_args!("the content of {self} has the digest {found}, so it is damaged or forged")))
    }
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match digest_hex(&text) {
            Some(_) => Ok(Self(text)),
            None => Err(format!("{:?} is not a SHA-256 digest", text.chars().take(80).collect::<String>())),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Hashes what is read through it.
pub(crate) struct Hashing<R> {
    pub reader: R,
    hash: Sha256,
}

impl<R: Read> Hashing<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, hash: Sha256::new() }
    }

    /// Goes on with the same hash.
    pub fn then<N>(self, reader: N) -> Hashing<N> {
        Hashing { reader, hash: self.hash }
    }

    /// Reads what is left.
    pub fn finish(mut self) -> io::Result<Digest> {
        io::copy(&mut self, &mut io::sink())?;
        Ok(Digest::from_hash(self.hash))
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.hash.update(buffer.get(..count).unwrap_or_default());
        Ok(count)
    }
}
