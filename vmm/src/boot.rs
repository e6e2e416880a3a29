//! The parts of booting Linux that every architecture has.

use std::fs::File;
use std::io::Seek;
use std::ops::Range;

use vm_memory::{GuestAddress, GuestMemory, GuestMemoryRegion, ReadVolatile};

use crate::error::Error;
use crate::memory::Memory;
use crate::pages::PAGE_BYTES;

const MAX_COMMAND_LINE_BYTES: usize = 2047;

const KERNEL_ARGS: &[&str] = &[
    // Each byte on the console costs two exits, so only errors go there.
    "console=ttyS0",
    "quiet",
    // A panic resets at once.
    "panic=-1",
    // Booting waits for many RCU grace periods, and this makes each short.
    "rcupdate.rcu_expedited=1",
    // No device is limited to low addresses, so no bounce buffer is needed above 4 GiB.
    "swiotlb=noforce",
];

pub(crate) fn command_line(architecture_args: &[&str], init_args: &str) -> Result<String, Error> {
    let ours = [KERNEL_ARGS, architecture_args].concat().join(" ") + " ";
    let room = MAX_COMMAND_LINE_BYTES - ours.len();
    if init_args.len() > room || init_args.contains('\0') {
        return Err(Error::Config(format!("the arguments for init must be at most {room} bytes, with no NUL")));
    }
    Ok(ours + init_args)
}

pub(crate) fn bad_kernel(error: impl ToString) -> Error {
    Error::Image { what: "kernel", cause: error.to_string().to_lowercase() }
}

/// Puts it at the top of `free`, which must lie below 4 GiB, and returns its address and size.
pub(crate) fn load_initramfs(memory: &Memory, mut file: File, free: Range<u64>) -> Result<(u32, u32), Error> {
    let unreadable = |cause: &dyn ToString| Error::Image { what: "initramfs", cause: cause.to_string() };
    file.rewind().map_err(|error| unreadable(&error))?;
    let size = file.metadata().map_err(|error| unreadable(&error))?.len();
    let start = free.end.saturating_sub(size) / PAGE_BYTES * PAGE_BYTES;
    let (true, Ok(address), Ok(size)) = (start >= free.start, u32::try_from(start), u32::try_from(size)) else {
        let bottom = memory.iter().next().map_or(0, |region| region.start_addr().0);
        let needed = (free.start.saturating_sub(bottom).saturating_add(size) >> 20) + 1;
        return Err(Error::Config(format!("the guest image alone needs {needed} MiB; give the guest more memory")));
    };
    let mut target = memory.get_slice(GuestAddress(start), size as usize).map_err(|error| unreadable(&error))?;
    file.read_exact_volatile(&mut target).map_err(|error| unreadable(&error))?;
    Ok((address, size))
}
