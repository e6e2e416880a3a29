//! A virtual processor's first state, and the exits that only x86 has.

use std::ops::ControlFlow;

use chock_common::{Context as _, lock};
use kvm_bindings::{CpuId, kvm_regs, kvm_segment};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use vm_memory::GuestAddress;

use super::{boot, layout, registers};
use crate::bus::Bus;
use crate::error::Error;
use crate::stop::Stop;

/// All that exists of the keyboard controller is its reset line.
const KEYBOARD_COMMAND_PORT: u16 = 0x64;
const PULSE_RESET: u8 = 0xfe;

/// What firmware would have set: fast string operations, and write-back caching as the default memory type.
const MSRS: [(u32, u64); 2] = [(0x1a0, 1), (0x2ff, 1 << 11 | 6)];

const CR0_PROTECTED_PAGING: u64 = 1 << 31 | 1 << 4 | 1;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 10 | 1 << 8;
const RFLAGS_RESERVED: u64 = 1 << 1;

pub(super) fn create(vm: &VmFd, index: u8, features: &CpuId) -> Result<VcpuFd, Error> {
    let fd = vm.create_vcpu(index.into()).doing("create a vCPU")?;
    fd.set_cpuid2(features).doing("set a vCPU's features")?;
    registers::write_msrs(&fd, &MSRS)?;
    Ok(fd)
}

/// Has the boot processor start at the kernel's entry point.
pub(crate) fn start_at(fd: &VcpuFd, entry: GuestAddress) -> Result<(), Error> {
    Ok(enter_long_mode(fd, entry).doing("set the boot processor's registers")?)
}

/// Says whether the guest goes on or has stopped. `None` for an exit that is not particular to this architecture.
pub(crate) fn handle_exit(exit: &mut VcpuExit<'_>, bus: &Bus) -> Option<ControlFlow<Stop>> {
    match exit {
        VcpuExit::IoOut(KEYBOARD_COMMAND_PORT, [PULSE_RESET]) => return Some(ControlFlow::Break(Stop::Reboot)),
        VcpuExit::IoIn(KEYBOARD_COMMAND_PORT, status) => status.fill(0),
        VcpuExit::IoOut(port, data) => {
            if let (Some(register), &[value]) = (serial_register(*port), *data)
                && let Some(stop) = lock(&bus.console).write(register, value)
            {
                return Some(ControlFlow::Break(stop));
            }
        }
        VcpuExit::IoIn(port, data) => match (serial_register(*port), &mut **data) {
            (Some(register), [value]) => *value = lock(&bus.console).read(register),
            (_, nothing) => nothing.fill(0xff),
        },
        VcpuExit::Shutdown => return Some(ControlFlow::Break(Stop::TripleFault)),
        _ => return None,
    }
    Some(ControlFlow::Continue(()))
}

fn serial_register(port: u16) -> Option<u8> {
    u8::try_from(port.checked_sub(layout::SERIAL_PORT)?).ok().filter(|&register| register < 8)
}

/// The state that Linux's 64-bit boot protocol asks for.
fn enter_long_mode(fd: &VcpuFd, entry: GuestAddress) -> Result<(), kvm_ioctls::Error> {
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..kvm_segment::default() };
    let code = kvm_segment { selector: 0x10, type_: 0xb, l: 1, ..flat };
    let data = kvm_segment { selector: 0x18, type_: 0x3, db: 1, ..flat };
    let mut special = fd.get_sregs()?;
    special.cs = code;
    (special.ds, special.es, special.fs, special.gs, special.ss) = (data, data, data, data, data);
    (special.gdt.base, special.gdt.limit) = (layout::GDT, boot::GDT_LIMIT);
    // With no handlers, an early exception is a triple fault.
    special.idt.limit = 0;
    special.cr0 = CR0_PROTECTED_PAGING;
    special.cr3 = layout::PAGE_TABLES;
    special.cr4 = CR4_PAE;
    special.efer = EFER_LONG_MODE;
    fd.set_sregs(&special)?;
    fd.set_regs(&kvm_regs {
        rip: entry.0,
        rsi: layout::BOOT_PARAMS,
        rsp: layout::BOOT_STACK,
        rflags: RFLAGS_RESERVED,
        ..kvm_regs::default()
    })
}
