//! What a guest boots from: its kernel, its initramfs and its scratch disk.
//!
//! Only the kernel is slow to make, so [`build`] caches it and [`Image::open`] finds it. The other two are written
//! afresh for each guest, by [`initramfs_of_this_program`] and [`format_scratch`].

mod arch;
mod builder;
mod cache;
mod config;
mod elf;
mod error;
mod ext4;
mod initramfs;
mod progress;
mod snapshots;

pub use arch::Architecture;
pub use builder::{BuildOptions, DEBIAN_SOURCE, build};
pub use cache::{Image, cache_directory, packaged_directory};
pub use error::{Error, Result};
pub use ext4::{SCRATCH_SIZES, format_scratch};
pub use initramfs::initramfs_of_this_program;
pub use progress::{Progress, progress_on_stderr};
pub use snapshots::{Snapshot, SnapshotBuild, SnapshotSlot, snapshot_directory};
