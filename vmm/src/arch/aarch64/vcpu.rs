//! A virtual processor's first state, and the exits that only Arm has.

use std::ops::ControlFlow;

use chock_common::{Context as _, lock};
use kvm_bindings::{
    KVM_ARM_VCPU_POWER_OFF, KVM_ARM_VCPU_PSCI_0_2, KVM_SYSTEM_EVENT_RESET, KVM_SYSTEM_EVENT_SHUTDOWN, kvm_vcpu_init,
};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use vm_memory::GuestAddress;

use super::layout;
use crate::bus::Bus;
use crate::error::Error;
use crate::stop::Stop;

/// KVM's names for two core registers.
const X0: u64 = 0x6030_0000_0010_0000;
const PC: u64 = 0x6030_0000_0010_0040;

/// A vCPU has only the features that are asked for here, so it has no performance counters and no hypervisor level.
pub(super) fn create(vm: &VmFd, index: u8) -> Result<VcpuFd, Error> {
    let fd = vm.create_vcpu(index.into()).doing("create a vCPU")?;
    let mut init = kvm_vcpu_init::default();
    vm.get_preferred_target(&mut init).doing("ask KVM for its kind of processor")?;
    init.features[0] = 1 << KVM_ARM_VCPU_PSCI_0_2 | u32::from(index != 0) << KVM_ARM_VCPU_POWER_OFF;
    fd.vcpu_init(&init).doing("set a vCPU's features")?;
    Ok(fd)
}

/// Has the boot processor start at the kernel's entry point. KVM has already put it in EL1 with interrupts masked.
pub(crate) fn start_at(fd: &VcpuFd, entry: GuestAddress) -> Result<(), Error> {
    for (register, value) in [(PC, entry.0), (X0, layout::DEVICE_TREE)] {
        fd.set_one_reg(register, &value.to_le_bytes()).doing("set the boot processor's registers")?;
    }
    Ok(())
}

/// Says whether the guest goes on or has stopped. `None` for an exit that is not particular to this architecture.
pub(crate) fn handle_exit(exit: &mut VcpuExit<'_>, bus: &Bus) -> Option<ControlFlow<Stop>> {
    let stop = match exit {
        VcpuExit::MmioWrite(address, [value]) => {
            let register = serial_register(*address)?;
            lock(&bus.console).write(register, *value)
        }
        VcpuExit::MmioRead(address, [value]) => {
            let register = serial_register(*address)?;
            *value = lock(&bus.console).read(register);
            None
        }
        VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_RESET, _) => Some(Stop::Reboot),
        VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_SHUTDOWN, _) => Some(Stop::Halt),
        _ => return None,
    };
    Some(stop.map_or(ControlFlow::Continue(()), ControlFlow::Break))
}

fn serial_register(address: u64) -> Option<u8> {
    address.checked_sub(layout::SERIAL).filter(|register| *register < layout::SERIAL_BYTES)?.try_into().ok()
}
