//! The KVM virtual machine: its memory slots, its interrupt controller and the wires to the devices.

#![expect(unsafe_code, reason = "hands descriptors to KVM")]

use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::Arc;

use chock_common::Context as _;
use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, KVM_MEM_READONLY};
use kvm_ioctls::{IoEventAddress, Kvm, NoDatamatch, VmFd};
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_QUEUE_NOTIFY};
use vmm_sys_util::eventfd::EventFd;

use super::board::{Board, add_slots};
use super::capabilities;
use super::vcpu::{Hardware, Vcpu};
use crate::arch;
use crate::bus::Bus;
use crate::error::Error;
use crate::memory::Memory;
use crate::signal::Signal;

/// Memory has the two slots before it.
const WINDOW_SLOT: u32 = 2;

/// Says whether `kvm`, an open `/dev/kvm`, can run a guest. It makes an empty machine and runs nothing.
pub fn probe(kvm: BorrowedFd<'_>) -> Result<(), Error> {
    Vm::new(kvm.try_clone_to_owned().doing("duplicate the KVM descriptor")?)?;
    Ok(())
}

pub(crate) struct Vm {
    kvm: Kvm,
    vm: VmFd,
}

impl Vm {
    pub fn new(kvm: OwnedFd) -> Result<Self, Error> {
        // SAFETY: the descriptor is open and ownership moves. `check` finds out whether it is KVM's.
        let kvm = unsafe { Kvm::from_raw_fd(kvm.into_raw_fd()) };
        capabilities::check(&kvm)?;
        let vm = loop {
            match kvm.create_vm() {
                // Any signal aborts the creation, even one that only stops the process.
                Err(error) if error.errno() == libc::EINTR => {}
                created => break created,
            }
        };
        let vm = vm.map_err(|error| Error::Unusable {
            cause: format!("KVM refuses to create a machine: {error}"),
            remedy: "stop any other hypervisor, or use `--driver native`",
        })?;
        Ok(Self { kvm, vm })
    }

    /// Wires everything together. The vCPUs keep the machine, its memory and its devices alive.
    pub fn assemble(
        self,
        memory: &Memory,
        logs_writes: bool,
        bus: &Arc<Bus>,
        console_interrupt: &Signal,
        vcpus: u8,
    ) -> Result<Board, Error> {
        // Memory comes first: once there is an interrupt controller, each new slot waits for a grace period.
        add_slots(&self.vm, 0, memory, if logs_writes { KVM_MEM_LOG_DIRTY_PAGES } else { 0 })?;
        if arch::MAPS_DEVICE_WINDOW {
            add_slots(&self.vm, WINDOW_SLOT, &bus.window, KVM_MEM_READONLY)?;
        }
        let (processors, state_access) = arch::create_processors(&self.kvm, &self.vm, vcpus)?;
        self.connect(bus, console_interrupt)?;

        let hardware =
            Hardware { vm: Arc::new(self.vm), memory: memory.clone(), bus: Arc::clone(bus), gate: Arc::default() };
        let mut vcpus = Vec::new();
        for (index, fd) in (0..).zip(processors) {
            vcpus.push(Arc::new(Vcpu::new(fd, index, hardware.clone())?));
        }
        Ok(Board { vcpus, hardware, state_access })
    }

    fn connect(&self, bus: &Bus, console_interrupt: &Signal) -> Result<(), Error> {
        let interrupt =
            |signal, line| Ok::<_, Error>(self.vm.register_irqfd(&lend(signal)?, line).doing("connect an interrupt")?);
        let catch = |signal, address| {
            let address = IoEventAddress::Mmio(address);
            Ok::<_, Error>(
                self.vm.register_ioevent(&lend(signal)?, &address, NoDatamatch).doing("connect a device's register")?,
            )
        };
        interrupt(console_interrupt, arch::SERIAL_IRQ)?;
        let unheard = Signal::new()?;
        for (slot, line) in bus.slots.iter().zip(arch::FIRST_DEVICE_IRQ..) {
            interrupt(&slot.interrupt, line)?;
            catch(&slot.notification, slot.address + u64::from(VIRTIO_MMIO_QUEUE_NOTIFY))?;
            catch(&unheard, slot.address + u64::from(VIRTIO_MMIO_INTERRUPT_ACK))?;
        }
        Ok(())
    }
}

/// The same eventfd, as the type that kvm-ioctls takes.
fn lend(signal: &Signal) -> Result<EventFd, Error> {
    let duplicate = signal.as_fd().try_clone_to_owned().doing("duplicate an eventfd")?;
    // SAFETY: the duplicate is an open eventfd, and ownership moves.
    Ok(unsafe { EventFd::from_raw_fd(duplicate.into_raw_fd()) })
}
