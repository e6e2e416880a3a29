//! All that confinement needs to know of the processor's architecture. Each has a module with the same items.
//!
//! The filters' tables name the system calls of every architecture, so a module's `numbers` gives each call that it lacks
//! a negative number, which a table skips.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod native;

pub use self::native::*;
