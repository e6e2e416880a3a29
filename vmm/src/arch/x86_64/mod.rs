//! x86-64: no firmware, the legacy interrupt controllers, and a serial port and a reset line on I/O ports.

mod boot;
mod cpuid;
mod layout;
mod mptable;
mod registers;
mod state;
mod vcpu;

use std::arch::x86_64::__cpuid;

use chock_common::Context as _;
use kvm_bindings::{KVM_CAP_PMU_CAPABILITY, KVM_MAX_CPUID_ENTRIES, KVM_PMU_CAP_DISABLE, kvm_enable_cap};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};

pub(crate) use self::boot::load;
pub(crate) use self::layout::{DEVICE_WINDOW, FIRST_DEVICE_IRQ, SERIAL_IRQ, memory_ranges};
pub(crate) use self::state::{SAVING_IOCTLS, State, StateAccess};
pub(crate) use self::vcpu::{handle_exit, start_at};
use crate::error::Error;

/// The host's page, which is the unit of KVM's log of writes and of a save.
pub(crate) const PAGE_BYTES: u64 = 4096;
/// The guest reads the devices' registers from memory, with no exit.
pub(crate) const MAPS_DEVICE_WINDOW: bool = true;
/// What KVM must offer besides what every architecture needs.
pub(crate) const CAPABILITIES: &[Cap] = &[Cap::SetTssAddr, Cap::ExtCpuid, Cap::TscDeadlineTimer];

pub(crate) fn check_processor() -> Result<(), Error> {
    // Software backends offer the whole interface without either, then fail half a minute into the boot.
    let (vmx, svm) = (__cpuid(1).ecx & 1 << 5 != 0, __cpuid(0x8000_0001).ecx & 1 << 2 != 0);
    if vmx || svm {
        return Ok(());
    }
    Err(Error::Unusable {
        cause: "/dev/kvm opens, but the processor has no hardware virtualisation (neither vmx nor svm)".into(),
        remedy: "enable it in the firmware, or nested virtualisation if this is a virtual machine, or use `--driver native`",
    })
}

/// Creates the interrupt controller and the vCPUs. They are made together, since KVM's order for the two differs between
/// architectures.
pub(crate) fn create_processors(kvm: &Kvm, vm: &VmFd, count: u8) -> Result<(Vec<VcpuFd>, StateAccess), Error> {
    // On AMD a guest has four performance counters whatever CPUID says. KVM offers this unless it has none to give.
    if vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()).cast_unsigned() & KVM_PMU_CAP_DISABLE != 0 {
        let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
        vm.enable_cap(&kvm_enable_cap { cap: KVM_CAP_PMU_CAPABILITY, args, ..kvm_enable_cap::default() })
            .doing("turn the performance counters off")?;
    }
    vm.set_tss_address(layout::TSS).doing("place the task state segment")?;
    vm.create_irq_chip().doing("create the interrupt controller")?;
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).doing("ask KVM for its CPU features")?;
    let vcpus = (0..count).map(|index| vcpu::create(vm, index, &cpuid::for_vcpu(&supported, index, count)));
    Ok((vcpus.collect::<Result<_, _>>()?, StateAccess::of(kvm)?))
}
