//! What a fork has of the sandbox that it was made from. It is stored in the fork's record.

use chock_audit::Timestamp;
use chock_policy::Name;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lineage {
    pub parent: Parent,
    /// The frozen layers that lie beneath its own, the latest first.
    pub layers: Vec<String>,
    /// Its calls are numbered from here, since those of its parent may go on in it.
    pub earlier_calls: u64,
    /// Its files may hold its parent's placeholders, so it has the same ones.
    pub placeholder_seed: Option<String>,
}

/// The last record that the parent's log had. Each `start` record of the fork has this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parent {
    pub sandbox: Name,
    /// It tells the parent from a later sandbox of that name.
    pub created: Timestamp,
    pub seq: u64,
    pub hash: String,
    pub checkpoint: Option<String>,
}
