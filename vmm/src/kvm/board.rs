//! An assembled machine, as KVM holds it: pausing it, reading its state and putting that into another.

use std::sync::{Arc, Mutex, MutexGuard};

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_MEM_LOG_DIRTY_PAGES, kvm_clock_data,
    kvm_irqchip,
};
use kvm_ioctls::{VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use vm_memory::{GuestAddress, GuestMemory, GuestMemoryRegion};

use super::Vcpu;
use super::registers::Registers;
use crate::error::{During, Error};
use crate::lock::lock;
use crate::memory::Memory;
use crate::pages::{PAGE_BYTES, PageSet};

const CHIPS: [u32; 3] = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC];
/// Before Linux 6.7, KVM takes a counter within a second of a new vCPU's for a request to keep that one.
const LEAST_COUNTER_MILLISECONDS: u64 = 2000;

pub(crate) struct Board {
    pub(super) vm: Arc<VmFd>,
    pub vcpus: Vec<Arc<Vcpu>>,
    /// Each vCPU passes it before it enters the guest, and after each kick.
    pub(super) gate: Arc<Mutex<()>>,
    pub(super) memory: Memory,
    pub(super) msrs: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct BoardState {
    vcpus: Vec<Registers>,
    chips: Vec<kvm_irqchip>,
    clock: u64,
}

/// The vCPUs go on when this is dropped.
pub(crate) struct Paused<'a> {
    board: &'a Board,
    vcpus: Vec<MutexGuard<'a, VcpuFd>>,
    _gate: MutexGuard<'a, ()>,
}

impl Board {
    /// The other processors wait inside KVM until the guest starts them.
    pub fn boot_at(&self, entry: GuestAddress) -> Result<(), Error> {
        self.vcpus.first().map_or(Ok(()), |first| first.enter_long_mode(entry))
    }

    pub fn pause(&self) -> Paused<'_> {
        let gate = lock(&self.gate);
        self.vcpus.iter().for_each(|vcpu| vcpu.kick.send());
        Paused { board: self, vcpus: self.vcpus.iter().map(|vcpu| lock(&vcpu.fd)).collect(), _gate: gate }
    }

    /// The guest's clocks go on from where they were.
    pub fn restore(&self, BoardState { vcpus, chips, clock }: BoardState) -> Result<(), Error> {
        if vcpus.len() != self.vcpus.len() {
            return Err(Error::Saved(format!("it has {} vCPUs", vcpus.len())));
        }
        // One value for all, so that KVM keeps them in step.
        let counter = vcpus.iter().map(|vcpu| vcpu.counter).max().unwrap_or(0);
        for (saved, vcpu) in vcpus.into_iter().zip(&self.vcpus) {
            let fd = lock(&vcpu.fd);
            let least = u64::from(fd.get_tsc_khz().unwrap_or(0)) * LEAST_COUNTER_MILLISECONDS;
            saved.write(&fd, counter.max(least))?;
        }
        chips.iter().try_for_each(|chip| self.vm.set_irqchip(chip)).during("set the interrupt controller")?;
        self.vm.set_clock(&kvm_clock_data { clock, ..kvm_clock_data::default() }).during("set the guest's clock")
    }

    /// From here KVM notes each page that a vCPU writes, at the price of huge pages.
    pub fn log_writes(&self) -> Result<(), Error> {
        super::vm::add_slots(&self.vm, 0, &self.memory, KVM_MEM_LOG_DIRTY_PAGES)
    }

    /// Adds the pages that the vCPUs have written since it was last asked.
    pub fn take_writes(&self, written: &mut PageSet) -> Result<(), Error> {
        for (slot, region) in (0..).zip(self.memory.iter()) {
            let bitmap = self.vm.get_dirty_log(slot, region.size()).during("ask KVM what the guest wrote")?;
            written.add_bitmap(region.start_addr().0 / PAGE_BYTES, bitmap);
        }
        Ok(())
    }
}

impl Paused<'_> {
    pub fn state(&self) -> Result<BoardState, Error> {
        let Board { vm, msrs, .. } = self.board;
        let vcpus = self.vcpus.iter().map(|fd| Registers::read(fd, msrs)).collect::<Result<_, _>>()?;
        let mut chips = CHIPS.map(|chip_id| kvm_irqchip { chip_id, ..kvm_irqchip::default() });
        chips.iter_mut().try_for_each(|chip| vm.get_irqchip(chip)).during("read the interrupt controller")?;
        Ok(BoardState { vcpus, chips: chips.into(), clock: vm.get_clock().during("read the guest's clock")?.clock })
    }
}
