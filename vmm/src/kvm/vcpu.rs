//! A virtual processor, and the loop that runs it.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use chock_common::lock;
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};

use super::kick::Kick;
use crate::arch;
use crate::bus::Bus;
use crate::error::Error;
use crate::memory::Memory;
use crate::stop::Stop;

/// What all of a machine's vCPUs hold on to.
#[derive(Clone)]
pub(super) struct Hardware {
    /// KVM disconnects the interrupts when this is closed.
    pub vm: Arc<VmFd>,
    pub memory: Memory,
    pub bus: Arc<Bus>,
    /// Each vCPU passes it before it enters the guest, and after each kick.
    pub gate: Arc<Mutex<()>>,
}

pub(crate) struct Vcpu {
    /// Its thread holds this for as long as it runs.
    pub(super) fd: Mutex<VcpuFd>,
    pub(super) kick: Kick,
    index: u8,
    hardware: Hardware,
}

impl Vcpu {
    pub(super) fn new(fd: VcpuFd, index: u8, hardware: Hardware) -> Result<Self, Error> {
        Ok(Self { kick: Kick::new(&fd)?, fd: Mutex::new(fd), index, hardware })
    }

    pub fn run(&self) -> Result<Stop, Error> {
        self.kick.aim_at_this_thread();
        loop {
            drop(lock(&self.hardware.gate));
            if let Some(stop) = self.run_until_kicked(&mut lock(&self.fd))? {
                return Ok(stop);
            }
        }
    }

    fn run_until_kicked(&self, fd: &mut VcpuFd) -> Result<Option<Stop>, Error> {
        let bus = &self.hardware.bus;
        let cause = loop {
            match fd.run() {
                Ok(mut exit) => match (arch::handle_exit(&mut exit, bus), exit) {
                    (Some(ControlFlow::Continue(())), _) => {}
                    (Some(ControlFlow::Break(stop)), _) => return Ok(Some(stop)),
                    (None, VcpuExit::MmioWrite(address, data)) => bus.write(address, data)?,
                    (None, VcpuExit::MmioRead(address, data)) => bus.read(address, data),
                    (None, VcpuExit::InternalError) => {
                        break "KVM could not emulate an instruction or deliver an event".into();
                    }
                    (None, VcpuExit::FailEntry(reason, _)) => {
                        break format!("the processor refused to enter the guest (reason {reason:#x})");
                    }
                    (None, other) => break format!("KVM made the unexpected exit {other:?}"),
                },
                Err(error) if error.errno() == libc::EINTR && self.kick.take() => return Ok(None),
                Err(error) if [libc::EINTR, libc::EAGAIN].contains(&error.errno()) => {}
                Err(error) => break format!("KVM cannot run it: {error}"),
            }
        };
        Err(Error::Vcpu { index: self.index, cause })
    }
}
