//! The interrupt controller. KVM emulates it, and lets its registers be read and written as attributes of a device.

#![expect(unsafe_code, reason = "KVM writes an attribute through a pointer")]

use std::ops::Range;

use chock_common::Context as _;
use kvm_bindings::{
    KVM_DEV_ARM_VGIC_CTRL_INIT, KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS, KVM_DEV_ARM_VGIC_GRP_CTRL,
    KVM_DEV_ARM_VGIC_GRP_DIST_REGS, KVM_DEV_ARM_VGIC_GRP_NR_IRQS, KVM_DEV_ARM_VGIC_GRP_REDIST_REGS,
    KVM_VGIC_V3_ADDR_TYPE_DIST, KVM_VGIC_V3_ADDR_TYPE_REDIST, kvm_create_device, kvm_device_attr,
    kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3,
};
use kvm_ioctls::{DeviceFd, VmFd};

use super::layout;
use crate::error::Error;

/// The 32 that each vCPU has of its own, and 32 for the devices.
const INTERRUPTS: u64 = 64;

/// The distributor's registers for the shared interrupts, in the order of restoring: its revision, which decides how the
/// others behave, then each interrupt's group, trigger, priority and target, then which are enabled, pending and active.
const DISTRIBUTOR: [Range<u64>; 9] =
    [8..12, 0x84..0x88, 0xc08..0xc10, 0x420..0x440, 0x6100..0x6200, 0x104..0x108, 0x204..0x208, 0x304..0x308, 0..4];
/// The same for a vCPU's own interrupts, which its redistributor has in its second frame.
const REDISTRIBUTOR: [Range<u64>; 6] =
    [0x80..0x84, 0xc00..0xc08, 0x400..0x420, 0x100..0x104, 0x200..0x204, 0x300..0x304];
const SECOND_FRAME: u64 = 0x1_0000;
/// A vCPU's interface, as system registers: control, priority mask, binary points, the enables of the two groups, and
/// their active priorities. KVM's guests have the five bits of priority that need only one register of the last kind.
const INTERFACE: [u64; 8] = [0xc664, 0xc230, 0xc643, 0xc663, 0xc666, 0xc667, 0xc644, 0xc648];

#[derive(Clone, Copy)]
struct Attribute {
    group: u32,
    number: u64,
}

pub(super) struct Gic {
    device: DeviceFd,
    vcpus: u8,
}

impl Gic {
    pub fn new(vm: &VmFd, vcpus: u8) -> Result<Self, Error> {
        let mut request = kvm_create_device { type_: kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3, fd: 0, flags: 0 };
        let device = vm.create_device(&mut request).map_err(|error| Error::Unusable {
            cause: format!("KVM cannot give a guest a GICv3 interrupt controller: {error}"),
            remedy: "use `--driver native` on a machine that has only a GICv2, such as a Raspberry Pi",
        })?;
        let gic = Self { device, vcpus };
        for (group, number, value) in [
            (KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_VGIC_V3_ADDR_TYPE_DIST, layout::DISTRIBUTOR),
            (KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_VGIC_V3_ADDR_TYPE_REDIST, layout::REDISTRIBUTORS),
            (KVM_DEV_ARM_VGIC_GRP_NR_IRQS, 0, INTERRUPTS),
            (KVM_DEV_ARM_VGIC_GRP_CTRL, KVM_DEV_ARM_VGIC_CTRL_INIT, 0),
        ] {
            gic.set(Attribute { group, number: number.into() }, value).doing("set the interrupt controller up")?;
        }
        Ok(gic)
    }

    /// No vCPU may be running.
    pub fn read(&self) -> Result<Vec<u64>, Error> {
        Ok(self.registers().map(|it| self.get(it)).collect::<Result<_, _>>().doing("read the interrupt controller")?)
    }

    /// For a new controller, in which nothing is pending or active.
    pub fn write(&self, values: &[u64]) -> Result<(), Error> {
        for (register, value) in self.registers().zip(values) {
            self.set(register, *value).doing("set the interrupt controller")?;
        }
        Ok(())
    }

    fn registers(&self) -> impl Iterator<Item = Attribute> {
        let of_vcpu = |index| {
            let vcpu = layout::affinity(index) << 32;
            let private = words(REDISTRIBUTOR).map(|offset| (KVM_DEV_ARM_VGIC_GRP_REDIST_REGS, SECOND_FRAME + offset));
            let interface = INTERFACE.map(|register| (KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS, register));
            private.chain(interface).map(move |(group, number)| Attribute { group, number: vcpu | number })
        };
        let shared = words(DISTRIBUTOR).map(|number| Attribute { group: KVM_DEV_ARM_VGIC_GRP_DIST_REGS, number });
        shared.chain((0..self.vcpus).flat_map(of_vcpu))
    }

    /// Some attributes have 32 bits. The machine is little-endian, so those are the value's lower half.
    fn get(&self, Attribute { group, number }: Attribute) -> Result<u64, kvm_ioctls::Error> {
        let mut value = 0_u64;
        let mut request = kvm_device_attr { flags: 0, group, attr: number, addr: (&raw mut value) as u64 };
        // SAFETY: no attribute of this device has more than the eight bytes of `value`.
        unsafe { self.device.get_device_attr(&mut request) }?;
        Ok(value)
    }

    fn set(&self, Attribute { group, number }: Attribute, value: u64) -> Result<(), kvm_ioctls::Error> {
        self.device.set_device_attr(&kvm_device_attr { flags: 0, group, attr: number, addr: (&raw const value) as u64 })
    }
}

fn words<const N: usize>(ranges: [Range<u64>; N]) -> impl Iterator<Item = u64> {
    ranges.into_iter().flat_map(|range| range.step_by(4))
}
