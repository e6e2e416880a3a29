//! What a checkpoint needs of root in the guest. The host writes requests to this stream, and gets a byte for each.

use std::io;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

pub const PORT: u32 = 4;
/// Every request is padded to this length.
pub const REQUEST_BYTES: usize = 64;
/// The answer to a request that went well.
pub const DONE: u8 = 1;

/// What a guest that starts from saved memory must not take from it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Freshness {
    pub since_epoch: Duration,
    pub seed: [u8; 32],
}

impl Freshness {
    pub fn now() -> io::Result<Self> {
        let mut seed = [0; 32];
        rustix::io::retry_on_intr(|| getrandom(&mut seed, GetRandomFlags::empty()))?;
        Ok(Self { since_epoch: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default(), seed })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Write all files to the disk, then freeze the calls. A copy of the guest thus runs none of them before it is fresh.
    Freeze,
    /// Let the calls go on.
    Thaw,
    /// Take the time and a new seed, then let the calls go on.
    Refresh(Freshness),
}

impl Request {
    pub fn to_bytes(&self) -> io::Result<[u8; REQUEST_BYTES]> {
        let mut bytes = [0; REQUEST_BYTES];
        postcard::to_slice(self, &mut bytes).map_err(io::Error::other)?;
        Ok(bytes)
    }

    pub fn from_bytes(bytes: &[u8; REQUEST_BYTES]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}
