//! Puts Linux in memory, as its Documentation/arch/arm64/booting.rst asks.

use std::fs::File;

use linux_loader::loader::{KernelLoader, PE};
use vm_memory::{Address, Bytes, GuestAddress, GuestMemory};

use super::{device_tree, layout};
use crate::boot::{bad_kernel, command_line, load_initramfs};
use crate::bus::Bus;
use crate::error::Error;
use crate::memory::Memory;

/// Where the kernel's header says how much memory it takes, which is more than its file has.
const IMAGE_SIZE_OFFSET: u64 = 16;

/// Returns the kernel's entry point.
pub(crate) fn load(
    memory: &Memory,
    mut kernel: File,
    initramfs: File,
    init_args: &str,
    bus: &Bus,
    vcpus: u8,
) -> Result<GuestAddress, Error> {
    let command_line = command_line(&[], init_args)?;
    let entry =
        PE::load(memory, Some(GuestAddress(layout::KERNEL)), &mut kernel, None).map_err(bad_kernel)?.kernel_load;
    let size: u64 = memory.read_obj(entry.unchecked_add(IMAGE_SIZE_OFFSET)).map_err(bad_kernel)?;
    let end = memory.last_addr().0 + 1;
    let initramfs = load_initramfs(memory, initramfs, entry.0.saturating_add(size)..end.min(layout::INITRAMFS_LIMIT))?;

    let tree = device_tree::build(end - layout::MEMORY, vcpus, bus, &command_line, initramfs);
    let tree = tree.map_err(|error| Error::Config(error.to_string()))?;
    memory.write_slice(&tree, GuestAddress(layout::DEVICE_TREE)).map_err(|error| Error::Config(error.to_string()))?;
    Ok(entry)
}
