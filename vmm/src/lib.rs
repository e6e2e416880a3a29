//! Chock's virtual machine monitor: a machine with no firmware, no PCI and no network device.
//!
//! [`Machine::new`] takes descriptors and builds everything. The caller then confines the process to [`SYSCALLS`] and
//! [`IOCTLS`], and calls [`Machine::run_serving`]. The guest, its kernel included, is assumed to be hostile.
//!
//! # The machine
//!
//! | Part | Detail |
//! |---|---|
//! | Boot | An uncompressed kernel and an initramfs. No firmware, ACPI, PCI or PIT |
//! | Processors | 1 to 32, in an MP table on x86-64, and in a device tree with a GICv3 and PSCI on aarch64. No nested virtualisation and no performance counters |
//! | Memory | 64 MiB to 1 TiB. The host pays only for what the guest touches, in huge pages where it has them |
//! | Serial port | The kernel's errors. The log is capped at 1 MiB, and is dropped when nobody reads it |
//! | vsock | Streams from the guest to the supervisor |
//! | File server | virtio-fs: every grant, as a numbered share |
//! | Block | The scratch disk. A discard punches a hole in its file, and the guest cannot grow it |
//! | Balloon | Only takes reports of free memory: a block of 2 MiB that stays free goes back to the host within seconds. The guest's file cache is not free memory |
//! | Entropy | The host's `getrandom` |
//!
//! There is no network device. The devices use virtio-mmio, with one thread each. KVM turns notifications into eventfds,
//! and on x86-64 the registers are mapped read-only into the guest, so after set-up a vCPU leaves the kernel only for the
//! serial port. The price is one departure from the virtio specification: the interrupt status register never clears.
//!
//! A run ends when the guest reboots, halts, panics or triple-faults, or when the supervisor goes away. It also ends,
//! with the cause, when KVM fails, a thread of the monitor panics, or a driver breaks the rules of virtio: a looping
//! chain, say, or a buffer outside memory. A request that is merely bad gets an error.
//!
//! The monitor builds the machine before it is jailed. `SYSCALLS` and `IOCTLS` list what it needs afterwards, each with
//! its reason; a sandbox that can be checkpointed, unlike a `chock run`, adds `SAVING_SYSCALLS` and `SAVING_IOCTLS`. It
//! can neither execute a program nor create a socket: for each vsock connection it asks the supervisor, which hands
//! over one end of a socket pair or refuses.
//!
//! # Limits
//!
//! | What the guest can grow | Ceiling | Beyond it |
//! |---|---|---|
//! | A descriptor chain | 512 descriptors, 16 MiB; a report of free memory, 128 MiB | The machine ends |
//! | vsock connections | 4,096 | Refused |
//! | Data waiting for a slow host | 256 KiB on each of 32 connections, 16 KiB on the others | The guest's writes block |
//! | The inode table | A third of the guest's memory size, which an honest guest runs out of first | `ENFILE` |
//! | Watched directories | 8,192 | The guest's cache lasts 1 second there |
//! | Cached descriptors | 256 | The oldest is closed |
//! | Files open after being unlinked | 1,024 | `ESTALE` |
//! | Depth of a shared tree | 4,096 directories | `ENAMETOOLONG` |

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing)]

mod arch;
mod balloon;
mod block;
mod boot;
mod bus;
mod config;
mod console;
mod entropy;
mod error;
mod fs;
mod kvm;
mod machine;
mod memory;
mod pages;
mod saving;
mod signal;
mod stop;
mod sys;
mod virtio;
mod vsock;

pub use config::{Config, ImageOwners, MAX_VCPUS, Needed, Share, Shares, Start};
pub use error::{Error, Fault};
pub use fs::{Change, Filter, View, news};
pub use kvm::{IOCTLS, SAVING_IOCTLS, SAVING_SYSCALLS, SYSCALLS, probe};
pub use machine::Machine;
pub use pages::{Extents, free_unused, rewind_disk};
pub use saving::{PageMap, Saved, Saver};
pub use stop::Stop;

/// The devices one by one, for a caller that drives them without KVM, as `chock-vmm-fake` does.
pub mod devices {
    pub use crate::block::Block;
    pub use crate::entropy::Entropy;
    pub use crate::fs::{FileServer, MAX_CACHED, MAX_PINNED, MAX_WATCHES};
    pub use crate::memory::{Memory, allocate};
    pub use crate::signal::Signal;
    pub use crate::virtio::{Device, Next, Transport};
    pub use crate::vsock::{MAX_CONNECTIONS, Vsock, packet};
}

/// The system calls that a monitor's filter must allow, as number, name and reason, and the `ioctl` requests.
pub fn needs(can_save: bool) -> (Vec<(i64, &'static str, &'static str)>, Vec<u32>) {
    let needed = |always: &'static [Needed], to_save: &'static [Needed]| {
        always.iter().chain(to_save.iter().filter(move |_| can_save))
    };
    let calls = needed(SYSCALLS, SAVING_SYSCALLS).map(|call| (call.number.into(), call.name, call.reason));
    let requests = needed(IOCTLS, SAVING_IOCTLS).chain(needed(&[], arch::SAVING_IOCTLS));
    (calls.collect(), requests.map(|request| request.number).collect())
}
