//! The platform seam where there is no port yet. No [`Vm`] can be made, so every way in is a refusal.

use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use vm_memory::GuestAddress;

use crate::bus::Bus;
use crate::memory::Memory;
use crate::pages::PageSet;
use crate::signal::Signal;
use crate::{Error, Needed, Stop};

pub const SYSCALLS: &[Needed] = &[];
pub const IOCTLS: &[Needed] = &[];
pub const SAVING_SYSCALLS: &[Needed] = &[];
pub const SAVING_IOCTLS: &[Needed] = &[];

fn refusal() -> Error {
    let cause = format!("the monitor supports only x86-64, and this machine is {}", std::env::consts::ARCH);
    Error::Unusable { cause, remedy: "use `--driver native`" }
}

pub fn probe(_: BorrowedFd<'_>) -> Result<(), Error> {
    Err(refusal())
}

pub(crate) enum Vm {}

impl Vm {
    pub fn new(_: OwnedFd) -> Result<Self, Error> {
        Err(refusal())
    }

    pub fn assemble(self, _: &Memory, _: bool, _: &Arc<Bus>, _: &Signal, _: u8) -> Result<Board, Error> {
        match self {}
    }
}

pub(crate) enum Vcpu {}

impl Vcpu {
    pub fn run(&self) -> Result<Stop, Error> {
        match *self {}
    }
}

pub(crate) struct Board {
    pub vcpus: Vec<Arc<Vcpu>>,
    vm: Vm,
}

pub(crate) type BoardState = ();

impl Board {
    pub fn boot_at(&self, _: GuestAddress) -> Result<(), Error> {
        match self.vm {}
    }

    pub fn pause(&self) -> &Self {
        match self.vm {}
    }

    pub fn state(&self) -> Result<BoardState, Error> {
        match self.vm {}
    }

    pub fn restore(&self, (): BoardState) -> Result<(), Error> {
        match self.vm {}
    }

    pub fn log_writes(&self) -> Result<(), Error> {
        match self.vm {}
    }

    pub fn take_writes(&self, _: &mut PageSet) -> Result<(), Error> {
        match self.vm {}
    }
}

pub(crate) const DEVICE_WINDOW: u64 = 0;

pub(crate) fn memory_ranges(_: u64) -> Vec<(GuestAddress, usize)> {
    Vec::new()
}

pub(crate) fn load(_: &Memory, _: File, _: File, _: &str, _: &Bus, _: u8) -> Result<GuestAddress, Error> {
    Err(refusal())
}
