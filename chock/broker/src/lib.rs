//! Chock's network broker: the host's end of every connection that a sandbox makes.
//!
//! It has two parts, so that the code that parses the sandbox's traffic has nothing worth taking over.
//!
//! - The [`Broker`] runs in the supervisor. It reads the name and port that start a stream, checks the policy, resolves
//!   once, checks every answer, dials and logs. It reads none of the traffic.
//! - The [`worker`] runs in a jailed process, which can open no file and no socket. It is handed both ends of each
//!   allowed connection and carries the bytes. For the host of a secret it ends TLS, and puts the value where the
//!   sandbox wrote a placeholder.

#![deny(clippy::unwrap_used, clippy::panic, clippy::indexing_slicing)]

mod approval;
mod broker;
mod decision;
mod error;
mod outside;
mod process;
mod protocol;
mod publish;
mod route;
mod secrets;
mod session;
mod shared;
mod supervisor;
mod trust;
pub mod worker;

pub use approval::Answer;
pub use broker::Broker;
pub use decision::{Caller, Carried, Decision, Fault};
pub use error::Error;
pub use outside::{Outside, Pending, System};
pub use secrets::Certificates;
pub use supervisor::Supervisor;
pub use trust::TrustFiles;
pub use worker::inspect::Inspector;

/// The most bytes in the head of an HTTP request, or in a TLS ClientHello.
pub const MAX_HEAD_BYTES: usize = 64 * 1024;
/// The most header fields in an HTTP/1 message.
pub const MAX_HEADERS: usize = 128;
