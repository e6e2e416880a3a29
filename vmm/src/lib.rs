//! Chock's virtual machine monitor: a machine with no firmware, no PCI and no network device.
//!
//! [`Machine::new`] takes descriptors and builds everything. The caller then confines the process to [`SYSCALLS`] and
//! [`IOCTLS`], and calls [`Machine::run`]. The guest, its kernel included, is assumed to be hostile.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing)]

mod balloon;
mod block;
mod bus;
mod config;
mod console;
mod entropy;
mod error;
pub mod fake;
mod fs;
mod machine;
mod memory;
#[cfg_attr(target_arch = "x86_64", path = "kvm/mod.rs")]
#[cfg_attr(not(target_arch = "x86_64"), path = "unsupported.rs")]
mod platform;
mod saving;
mod signal;
mod sys;
mod virtio;
mod vsock;

pub use config::{Config, MAX_VCPUS, Needed, Share, Shares, Start};
pub use error::{Error, Fault};
pub use fs::news;
pub use machine::{Machine, Stop};
pub use platform::{IOCTLS, SAVING_IOCTLS, SAVING_SYSCALLS, SYSCALLS, probe};
pub use saving::{Extents, PageMap, Saved, Saver, free_unused, rewind_disk};
