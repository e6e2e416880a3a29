//! aarch64: no firmware, a device tree, a GICv3, KVM's own PSCI for starting and stopping, and a serial port in memory.

mod boot;
mod device_tree;
mod gic;
mod layout;
mod state;
mod vcpu;

use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};

pub(crate) use self::boot::load;
use self::gic::Gic;
pub(crate) use self::layout::{DEVICE_WINDOW, FIRST_DEVICE_IRQ, SERIAL_IRQ, memory_ranges};
pub(crate) use self::state::{SAVING_IOCTLS, State, StateAccess};
pub(crate) use self::vcpu::{handle_exit, start_at};
use crate::error::Error;

/// The host's page, which is the unit of KVM's log of writes and of a save.
pub(crate) const PAGE_BYTES: u64 = 4096;
/// The guest reads a device's registers past the cache, where it would miss what the monitor has written through it. So
/// each read is an exit.
pub(crate) const MAPS_DEVICE_WINDOW: bool = false;
/// What KVM must offer besides what every architecture needs.
pub(crate) const CAPABILITIES: &[Cap] = &[Cap::ArmPsci02, Cap::DeviceCtrl, Cap::OneReg, Cap::MpState];

pub(crate) fn check_processor() -> Result<(), Error> {
    let page = rustix::param::page_size() as u64;
    if page == PAGE_BYTES {
        return Ok(());
    }
    Err(Error::Unusable {
        cause: format!("this kernel has pages of {} KiB, and the monitor needs 4 KiB", page >> 10),
        remedy: "boot a kernel with 4 KiB pages, or use `--driver native`",
    })
}

/// Creates the vCPUs and then the interrupt controller, which must know them all.
pub(crate) fn create_processors(_: &Kvm, vm: &VmFd, count: u8) -> Result<(Vec<VcpuFd>, StateAccess), Error> {
    let vcpus = (0..count).map(|index| vcpu::create(vm, index)).collect::<Result<Vec<_>, _>>()?;
    let access = StateAccess::of(&vcpus, Gic::new(vm, count)?)?;
    Ok((vcpus, access))
}
