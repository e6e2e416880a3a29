//! Change sets: what a sandbox did to its copy of the project.
//!
//! [`export`] turns a workspace into a stream, wherever the workspace is. On the host a [`Store`] keeps the stream,
//! checks it, and compares it with the project. The resulting [`Review`] is shown with a [`Diff`] and brought in with
//! [`Store::apply`].

#![deny(clippy::unwrap_used, clippy::panic, clippy::indexing_slicing)]

mod apply;
mod base_listing;
mod content;
mod copy;
mod error;
mod escape;
mod export;
mod flush;
mod format;
mod git;
mod hard_links;
mod hidden;
mod in_place;
mod ledger;
mod moment;
mod path;
mod render;
mod replica;
mod review;
mod self_running;
mod set;
mod shown;
mod store;
mod stream;
pub mod transfer;
mod tree;
mod unpack;

pub use apply::{Choice, History, Outcome, Recovery, Undone};
pub use base_listing::{BaseListing, Progress, has_foreign_clock};
use chock_common::Context as _;
pub use copy::{Owner, copy_project, copy_with_holes};
pub use error::{Aftermath, Error, Result};
pub use export::{Mounter, Overlay, Workspace, carry_record, export, is_unchanged, record_copy};
pub use flush::{flush_tree, flush_tree_except};
pub use git::Repository;
pub use git::carried::shared_git_files;
pub use git::commits::Commits;
pub use git::head::Head;
pub use git::hiding::{HistorySearch, tracked_among};
pub use git::pin::{Borrowed, Checkout, KEPT_OBJECTS, PINNED, Repositories};
pub use git::programs::Programs;
pub use git::secrets::without_secrets;
pub use hard_links::HardLinks;
pub use hidden::{Found, Hidden, HideNames, HideRules, Hider};
pub use in_place::{Author, Findings, Guard, Scope, configuration_files, is_configuration, risk_of_grant};
pub use moment::Moment;
pub use path::RelativePath;
pub use render::{Diff, Medium, write_no_changes};
pub use replica::{Copies, Replicator};
pub use review::{Change, Hold, Review, State};
pub use self_running::{Risk, risk_within};
pub use store::{Project, Store, has_stored_set, receive, receive_nothing};
pub use stream::Omission;
pub use unpack::Destination;

/// A name that the sandbox cannot have guessed.
fn random_name() -> Result<String> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()).doing_to("get", "random bytes")?;
    Ok(format!("{:016x}", u64::from_le_bytes(bytes)))
}
