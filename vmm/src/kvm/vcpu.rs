//! A virtual processor: its first state, and the loop that runs it.

use std::sync::{Arc, Mutex};

use kvm_bindings::{CpuId, kvm_regs, kvm_segment};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use vm_memory::GuestAddress;

use super::kick::Kick;
use super::{Board, boot, layout, registers};
use crate::bus::Bus;
use crate::error::{During, Error};
use crate::lock::lock;
use crate::memory::Memory;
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

pub(crate) struct Vcpu {
    /// Its thread holds this for as long as it runs.
    pub(super) fd: Mutex<VcpuFd>,
    pub(super) kick: Kick,
    gate: Arc<Mutex<()>>,
    index: u8,
    bus: Arc<Bus>,
    /// KVM disconnects the interrupts when this is closed.
    _vm: Arc<VmFd>,
    _memory: Memory,
}

impl Vcpu {
    pub(super) fn new(board: &Board, index: u8, features: &CpuId, bus: Arc<Bus>) -> Result<Self, Error> {
        let fd = board.vm.create_vcpu(index.into()).during("create a vCPU")?;
        fd.set_cpuid2(features).during("set a vCPU's features")?;
        registers::write_msrs(&fd, &MSRS)?;
        let (gate, _vm, _memory) = (Arc::clone(&board.gate), Arc::clone(&board.vm), board.memory.clone());
        Ok(Self { kick: Kick::new(&fd)?, fd: Mutex::new(fd), gate, index, bus, _vm, _memory })
    }

    pub(super) fn enter_long_mode(&self, entry: GuestAddress) -> Result<(), Error> {
        enter_long_mode(&lock(&self.fd), entry).during("set the boot processor's registers")
    }

    pub fn run(&self) -> Result<Stop, Error> {
        self.kick.aim_at_this_thread();
        loop {
            drop(lock(&self.gate));
            if let Some(stop) = self.run_until_kicked(&mut lock(&self.fd))? {
                return Ok(stop);
            }
        }
    }

    fn run_until_kicked(&self, fd: &mut VcpuFd) -> Result<Option<Stop>, Error> {
        let cause = loop {
            match fd.run() {
                Ok(VcpuExit::IoOut(KEYBOARD_COMMAND_PORT, [PULSE_RESET])) => return Ok(Some(Stop::Reboot)),
                Ok(VcpuExit::IoIn(KEYBOARD_COMMAND_PORT, status)) => status.fill(0),
                Ok(VcpuExit::IoOut(port, data)) => {
                    if let (Some(register), &[value]) = (serial_register(port), data)
                        && let Some(stop) = lock(&self.bus.console).write(register, value)
                    {
                        return Ok(Some(stop));
                    }
                }
                Ok(VcpuExit::IoIn(port, data)) => match (serial_register(port), data) {
                    (Some(register), [value]) => *value = lock(&self.bus.console).read(register),
                    (_, nothing) => nothing.fill(0xff),
                },
                Ok(VcpuExit::MmioWrite(address, data)) => self.bus.write(address, data)?,
                Ok(VcpuExit::MmioRead(_, nothing)) => nothing.fill(0xff),
                Ok(VcpuExit::Shutdown) => return Ok(Some(Stop::TripleFault)),
                Ok(VcpuExit::InternalError) => break "KVM could not emulate an instruction or deliver an event".into(),
                Ok(VcpuExit::FailEntry(reason, _)) => {
                    break format!("the processor refused to enter the guest (reason {reason:#x})");
                }
                Ok(other) => break format!("KVM made the unexpected exit {other:?}"),
                Err(error) if error.errno() == libc::EINTR && self.kick.take() => return Ok(None),
                Err(error) if [libc::EINTR, libc::EAGAIN].contains(&error.errno()) => {}
                Err(error) => break format!("KVM cannot run it: {error}"),
            }
        };
        Err(Error::Vcpu { index: self.index, cause })
    }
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
