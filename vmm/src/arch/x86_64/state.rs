//! What is saved of the processors, the interrupt controllers and the clock.

use chock_common::Context as _;
use kvm_bindings::{KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_irqchip};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::registers::{Registers, saved_msrs};
use crate::config::{Needed, ioctls};
use crate::error::Error;

const CHIPS: [u32; 3] = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC];
/// Before Linux 6.7, KVM takes a counter within a second of a new vCPU's for a request to keep that one.
const LEAST_COUNTER_MILLISECONDS: u64 = 2000;

pub(crate) const SAVING_IOCTLS: &[Needed] = ioctls! {
    KVM_GET_CLOCK = 0x8030_ae7c: "save the clock",
    KVM_GET_IRQCHIP = 0xc208_ae62: "save the interrupt controller",
    KVM_GET_MP_STATE = 0x8004_ae98: "save a vCPU",
    KVM_GET_REGS = 0x8090_ae81: "save a vCPU",
    KVM_GET_SREGS = 0x8138_ae83: "save a vCPU",
    KVM_GET_MSRS = 0xc008_ae88: "save a vCPU",
    KVM_GET_LAPIC = 0x8400_ae8e: "save a vCPU",
    KVM_GET_VCPU_EVENTS = 0x8040_ae9f: "save a vCPU",
    KVM_GET_DEBUGREGS = 0x8080_aea1: "save a vCPU",
    KVM_GET_XSAVE = 0x9000_aea4: "save a vCPU",
    KVM_GET_XCRS = 0x8188_aea6: "save a vCPU",
};

#[derive(Serialize, Deserialize)]
pub(crate) struct State {
    vcpus: Vec<Registers>,
    chips: Vec<kvm_irqchip>,
    clock: u64,
}

/// Which registers this host's KVM has. It is asked before the monitor's filter would refuse that.
pub(crate) struct StateAccess {
    msrs: Vec<u32>,
}

impl StateAccess {
    pub fn of(kvm: &Kvm) -> Result<Self, Error> {
        Ok(Self { msrs: saved_msrs(kvm)? })
    }
}

impl State {
    /// No vCPU may be running.
    pub fn read(access: &StateAccess, vm: &VmFd, vcpus: &[&VcpuFd]) -> Result<Self, Error> {
        let vcpus = vcpus.iter().map(|fd| Registers::read(fd, &access.msrs)).collect::<Result<_, _>>()?;
        let mut chips = CHIPS.map(|chip_id| kvm_irqchip { chip_id, ..kvm_irqchip::default() });
        for chip in &mut chips {
            vm.get_irqchip(chip).doing("read the interrupt controller")?;
        }
        Ok(Self { vcpus, chips: chips.into(), clock: vm.get_clock().doing("read the guest's clock")?.clock })
    }

    /// For a new machine. The guest's clocks go on from where they were.
    pub fn write(self, _: &StateAccess, vm: &VmFd, vcpus: &[&VcpuFd]) -> Result<(), Error> {
        if self.vcpus.len() != vcpus.len() {
            return Err(Error::Saved(format!("it has {} vCPUs", self.vcpus.len())));
        }
        // One value for all, so that KVM keeps them in step.
        let counter = self.vcpus.iter().map(|vcpu| vcpu.counter).max().unwrap_or(0);
        for (saved, fd) in self.vcpus.into_iter().zip(vcpus) {
            let least = u64::from(fd.get_tsc_khz().unwrap_or(0)) * LEAST_COUNTER_MILLISECONDS;
            saved.write(fd, counter.max(least))?;
        }
        for chip in &self.chips {
            vm.set_irqchip(chip).doing("set the interrupt controller")?;
        }
        vm.set_clock(&kvm_clock_data { clock: self.clock, ..kvm_clock_data::default() })
            .doing("set the guest's clock")?;
        Ok(())
    }
}
