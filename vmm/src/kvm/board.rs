//! An assembled machine, as KVM holds it: pausing it, reading its state and putting that into another.

#![expect(unsafe_code, reason = "hands memory to KVM")]

use std::sync::{Arc, MutexGuard};

use chock_common::{Context as _, lock};
use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use kvm_ioctls::{VcpuFd, VmFd};
use vm_memory::{GuestAddress, GuestMemory, GuestMemoryRegion};

use super::vcpu::{Hardware, Vcpu};
use crate::arch::{self, State, StateAccess};
use crate::error::Error;
use crate::memory::Memory;
use crate::pages::{PAGE_BYTES, PageSet};

pub(crate) struct Board {
    pub vcpus: Vec<Arc<Vcpu>>,
    pub(super) hardware: Hardware,
    pub(super) state_access: StateAccess,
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
        self.vcpus.first().map_or(Ok(()), |first| arch::start_at(&lock(&first.fd), entry))
    }

    pub fn pause(&self) -> Paused<'_> {
        let gate = lock(&self.hardware.gate);
        for vcpu in &self.vcpus {
            vcpu.kick.send();
        }
        Paused { board: self, vcpus: self.vcpus.iter().map(|vcpu| lock(&vcpu.fd)).collect(), _gate: gate }
    }

    /// For a machine whose threads have not started.
    pub fn restore(&self, state: State) -> Result<(), Error> {
        let vcpus: Vec<_> = self.vcpus.iter().map(|vcpu| lock(&vcpu.fd)).collect();
        state.write(&self.state_access, &self.hardware.vm, &vcpus.iter().map(|fd| &**fd).collect::<Vec<_>>())
    }

    /// From here KVM notes each page that a vCPU writes, at the price of huge pages.
    pub fn log_writes(&self) -> Result<(), Error> {
        add_slots(&self.hardware.vm, 0, &self.hardware.memory, KVM_MEM_LOG_DIRTY_PAGES)
    }

    /// Adds the pages that the vCPUs have written since it was last asked.
    pub fn take_writes(&self, written: &mut PageSet) -> Result<(), Error> {
        for (slot, region) in (0..).zip(self.hardware.memory.iter()) {
            let bitmap = self.hardware.vm.get_dirty_log(slot, region.size()).doing("ask KVM what the guest wrote")?;
            written.add_bitmap(region.start_addr().0 / PAGE_BYTES, bitmap);
        }
        Ok(())
    }
}

impl Paused<'_> {
    pub fn state(&self) -> Result<State, Error> {
        let vcpus: Vec<&VcpuFd> = self.vcpus.iter().map(|fd| &**fd).collect();
        State::read(&self.board.state_access, &self.board.hardware.vm, &vcpus)
    }
}

/// Gives each region a slot, from `first` on, or changes the flags of those that it has.
pub(super) fn add_slots(vm: &VmFd, first: u32, memory: &Memory, flags: u32) -> Result<(), Error> {
    for (slot, region) in (first..).zip(memory.iter()) {
        let region = kvm_userspace_memory_region {
            slot,
            flags,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
        };
        // SAFETY: the regions do not overlap, and every vCPU holds a reference that keeps them mapped.
        unsafe { vm.set_user_memory_region(region) }.doing("give the guest its memory")?;
    }
    Ok(())
}
