//! Puts Linux in memory, by its 64-bit boot protocol.

use std::fs::File;

use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemory, GuestMemoryRegion};

use super::{layout, mptable};
use crate::boot::{self, bad_kernel, load_initramfs};
use crate::bus::{Bus, SLOT_BYTES};
use crate::error::Error;
use crate::memory::Memory;

const PAGE: u64 = 4096;
const E820_RAM: u32 = 1;

const KERNEL_ARGS: &[&str] = &[
    // The reset line is the keyboard controller's. With `f` the kernel does not first shut down its interrupt controller.
    "reboot=k,f",
    // KVM keeps the vCPUs' counters in step, so the guest need not test or watch them.
    "tsc=reliable",
    // Linux prefers the counter where its rate is constant, but only KVM's clock counts the time that the host sleeps.
    "clocksource=kvm-clock",
];

/// Two unused entries, then the flat code and data segments that the protocol names.
const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
pub(super) const GDT_LIMIT: u16 = 4 * 8 - 1;

/// Returns the kernel's entry point.
pub(crate) fn load(
    memory: &Memory,
    mut kernel: File,
    initramfs: File,
    init_args: &str,
    bus: &Bus,
    vcpus: u8,
) -> Result<GuestAddress, Error> {
    let command_line = command_line(bus, init_args)?;
    let loaded = Elf::load(memory, None, &mut kernel, Some(GuestAddress(layout::HIGH_MEMORY))).map_err(bad_kernel)?;
    let free = loaded.kernel_end..memory.iter().next().map_or(0, GuestMemoryRegion::len);

    let mut params = boot_params::default();
    params.hdr.boot_flag = 0xaa55;
    params.hdr.header = u32::from_le_bytes(*b"HdrS");
    params.hdr.type_of_loader = 0xff;
    params.hdr.cmd_line_ptr = layout::COMMAND_LINE;
    (params.hdr.ramdisk_image, params.hdr.ramdisk_size) = load_initramfs(memory, initramfs, free)?;
    for (entry, (addr, end)) in params.e820_table.iter_mut().zip(usable_ranges(memory)) {
        *entry = boot_e820_entry { addr, size: end - addr, type_: E820_RAM };
        params.e820_entries += 1;
    }

    for (address, bytes) in [
        (layout::GDT, GDT.map(u64::to_le_bytes).as_flattened()),
        (layout::BOOT_PARAMS, params.as_slice()),
        (layout::PAGE_TABLES, &identity_map()),
        (layout::COMMAND_LINE.into(), command_line.as_bytes()),
        (layout::MP_TABLE.into(), &mptable::build(vcpus)),
    ] {
        memory.write_slice(bytes, GuestAddress(address)).map_err(|error| Error::Config(error.to_string()))?;
    }
    Ok(loaded.kernel_load)
}

fn command_line(bus: &Bus, init_args: &str) -> Result<String, Error> {
    let devices = bus.slots.iter().zip(layout::FIRST_DEVICE_IRQ..);
    let devices: Vec<_> =
        devices.map(|(slot, line)| format!("virtio_mmio.device={SLOT_BYTES}@{:#x}:{line}", slot.address)).collect();
    Ok(boot::command_line(&[KERNEL_ARGS, &[&devices.join(" ")]].concat(), init_args)? + "\0")
}

/// All memory but the legacy area below 1 MiB, as starts and ends.
fn usable_ranges(memory: &Memory) -> impl Iterator<Item = (u64, u64)> {
    let regions = memory.iter().map(|region| (region.start_addr().0, region.start_addr().0 + region.len()));
    [(0, layout::MP_TABLE.into())].into_iter().chain(regions.map(|(start, end)| (start.max(layout::HIGH_MEMORY), end)))
}

/// Page tables for the first GiB, which holds all that the kernel touches before it makes its own.
fn identity_map() -> Vec<u8> {
    const PRESENT_WRITABLE: u64 = 0b11;
    const LARGE: u64 = 1 << 7;
    let pointing_to =
        |page: u64| std::iter::once((layout::PAGE_TABLES + page * PAGE) | PRESENT_WRITABLE).chain([0; 511]);
    let pages = (0..512).map(|page| page << 21 | LARGE | PRESENT_WRITABLE);
    pointing_to(1).chain(pointing_to(2)).chain(pages).flat_map(u64::to_le_bytes).collect()
}
