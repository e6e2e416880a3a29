//! Chock's network broker: the host's end of every connection that a sandbox makes.
//!
//! The sandbox writes a name and a port on a stream. The [`Broker`] checks the policy, resolves once, checks every
//! answer, dials, and carries the bytes. For the host of a secret it ends TLS, and puts the value where the sandbox
//! wrote a placeholder.

#![deny(clippy::unwrap_used, clippy::panic, clippy::indexing_slicing)]

mod approval;
mod broker;
mod custody;
mod decision;
mod error;
mod inspect;
mod outside;
mod publish;
mod route;
mod session;
mod shared;
mod trust;

pub use approval::Answer;
pub use broker::Broker;
pub use decision::{Carried, Decision, Fault};
pub use error::Error;
pub use inspect::Inspector;
pub use outside::{Outside, Pending, System};
pub use trust::TrustFiles;

/// The most bytes in the head of an HTTP request, or in a TLS ClientHello.
pub const MAX_HEAD_BYTES: usize = 64 * 1024;
/// The most header fields in an HTTP/1 message.
pub const MAX_HEADERS: usize = 128;
