//! Where things are in the guest's physical address space, and which interrupt lines they use.

use vm_memory::GuestAddress;

pub const DISTRIBUTOR: u64 = 0x0800_0000;
pub const DISTRIBUTOR_BYTES: u64 = 0x1_0000;
/// One for each vCPU.
pub const REDISTRIBUTORS: u64 = 0x0810_0000;
pub const REDISTRIBUTOR_BYTES: u64 = 0x2_0000;
pub const SERIAL: u64 = 0x0900_0000;
pub const SERIAL_BYTES: u64 = 8;
pub const DEVICE_WINDOW: u64 = 0x0a00_0000;

pub const MEMORY: u64 = 1 << 30;
pub const DEVICE_TREE: u64 = MEMORY;
/// Linux wants a multiple of 2 MiB.
pub const KERNEL: u64 = MEMORY + (2 << 20);
/// Linux wants the initramfs near the kernel.
pub const INITRAMFS_LIMIT: u64 = 3 << 30;

/// KVM and the device tree both count from the first shared interrupt.
pub const SERIAL_IRQ: u32 = 0;
/// Each device takes the next line.
pub const FIRST_DEVICE_IRQ: u32 = 1;

#[expect(clippy::cast_possible_truncation, reason = "usize has 64 bits on this platform")]
pub fn memory_ranges(bytes: u64) -> Vec<(GuestAddress, usize)> {
    vec![(GuestAddress(MEMORY), bytes as usize)]
}

/// The MPIDR by which KVM knows a vCPU: sixteen to a cluster.
pub fn affinity(index: u8) -> u64 {
    u64::from(index / 16) << 8 | u64::from(index % 16)
}
