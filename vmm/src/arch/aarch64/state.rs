//! What is saved of the processors, their timers and the interrupt controller.

use chock_common::Context as _;
use kvm_bindings::{RegList, kvm_mp_state};
use kvm_ioctls::{VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::gic::Gic;
use crate::config::{Needed, ioctls};
use crate::error::Error;

/// The most that kvm-bindings can list.
const MAX_REGISTERS: usize = 500;
/// Linux counts time by the virtual counter. Setting the physical one would make KVM trap it on most processors.
const PHYSICAL_COUNTER: u64 = 0x6030_0000_0013_df01;

pub(crate) const SAVING_IOCTLS: &[Needed] = ioctls! {
    KVM_GET_MP_STATE = 0x8004_ae98: "save a vCPU",
    KVM_GET_ONE_REG = 0x4010_aeab: "save a vCPU",
    KVM_GET_DEVICE_ATTR = 0x4018_aee2: "save the interrupt controller",
};

#[derive(Serialize, Deserialize)]
pub(crate) struct State {
    vcpus: Vec<Registers>,
    gic: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
struct Registers {
    run_state: u32,
    /// Each with KVM's name for it. Without SVE, none is larger than a vector of 128 bits.
    values: Vec<(u64, u128)>,
}

/// Which registers this host's KVM has, asked before the monitor's filter would refuse that, and the controller.
pub(crate) struct StateAccess {
    registers: Vec<u64>,
    gic: Gic,
}

impl StateAccess {
    pub(super) fn of(vcpus: &[VcpuFd], gic: Gic) -> Result<Self, Error> {
        const LISTING: &str = "ask KVM for its registers";
        let mut list = RegList::new(MAX_REGISTERS).map_err(std::io::Error::other).doing(LISTING)?;
        if let Some(first) = vcpus.first() {
            first.get_reg_list(&mut list).doing(LISTING)?;
        }
        Ok(Self { registers: list.as_slice().iter().copied().filter(|id| *id != PHYSICAL_COUNTER).collect(), gic })
    }
}

impl State {
    /// No vCPU may be running.
    pub fn read(access: &StateAccess, _: &VmFd, vcpus: &[&VcpuFd]) -> Result<Self, Error> {
        let vcpus = vcpus.iter().map(|fd| Registers::read(fd, &access.registers)).collect::<Result<_, _>>();
        Ok(Self { vcpus: vcpus.doing("read a vCPU's registers")?, gic: access.gic.read()? })
    }

    /// For a new machine. The virtual counter is among the registers, so the guest's clocks go on from where they were.
    pub fn write(self, access: &StateAccess, _: &VmFd, vcpus: &[&VcpuFd]) -> Result<(), Error> {
        if self.vcpus.len() != vcpus.len() {
            return Err(Error::Saved(format!("it has {} vCPUs", self.vcpus.len())));
        }
        for (saved, fd) in self.vcpus.iter().zip(vcpus) {
            saved.write(fd).doing("set a vCPU's registers")?;
        }
        access.gic.write(&self.gic)
    }
}

impl Registers {
    fn read(fd: &VcpuFd, ids: &[u64]) -> Result<Self, kvm_ioctls::Error> {
        let mut values = Vec::new();
        for &id in ids {
            let mut bytes = [0; size_of::<u128>()];
            fd.get_one_reg(id, &mut bytes)?;
            values.push((id, u128::from_le_bytes(bytes)));
        }
        Ok(Self { run_state: fd.get_mp_state()?.mp_state, values })
    }

    fn write(&self, fd: &VcpuFd) -> Result<(), kvm_ioctls::Error> {
        for (id, value) in &self.values {
            fd.set_one_reg(*id, &value.to_le_bytes())?;
        }
        fd.set_mp_state(kvm_mp_state { mp_state: self.run_state })
    }
}
