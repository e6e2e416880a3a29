//! Container images, in the formats of the Open Container Initiative and of Docker. An image and its registry are hostile.
//!
//! [`fetch`] checks an image's blobs into a [`Store`]. [`unpack`] turns them into files, in a jail.

#![deny(clippy::unwrap_used, clippy::panic, clippy::indexing_slicing)]

mod digest;
mod fetch;
mod local;
mod login;
mod manifest;
mod progress;
mod registry;
mod source;
mod store;
pub mod unpack;

pub use digest::Digest;
pub use fetch::fetch;
pub use manifest::{Image, Layer, Platform};
pub use progress::Progress;
pub use store::{Named, Store};

/// An error that has no cause beneath it. The caller names the operation.
fn refusal(cause: impl std::fmt::Display) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, cause.to_string())
}
