//! The devices as the threads share them.
//!
//! The registers of all devices lie in a window, a page each. On x86-64 the guest maps it, so a read costs no exit.
//! Notifications and acknowledgements end in the host's kernel, and only the writes of set-up reach [`Bus::write`].

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use chock_common::Context as _;
use chock_common::lock;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress};

use crate::console::{Console, SerialRegisters};
use crate::error::{Error, Fault};
use crate::memory::{self, Memory};
use crate::signal::Signal;
use crate::virtio::{Device, Next, REGISTER_BYTES, Transport, TransportState};

pub(crate) const SLOT_BYTES: u32 = 4096;
const _: () = assert!(REGISTER_BYTES <= SLOT_BYTES as usize);

pub(crate) struct Slot {
    pub name: &'static str,
    pub address: u64,
    /// Raised when the driver notifies any queue.
    pub notification: Signal,
    pub interrupt: Signal,
    transport: Mutex<Transport>,
}

impl Slot {
    fn error(&self, fault: Fault) -> Error {
        Error::Device { device: self.name, fault }
    }

    /// The body of the device's thread.
    pub fn serve(&self) -> Result<Infallible, Error> {
        let host_events = lock(&self.transport).model().host_events.clone();
        loop {
            let (next, live) = {
                let mut transport = lock(&self.transport);
                (transport.process().map_err(|fault| self.error(fault))?, transport.is_live())
            };
            let timeout = match next {
                Next::Now => Some(Duration::ZERO),
                Next::Within(time) => Some(time),
                Next::OnEvent => None,
            };
            let timeout = timeout.and_then(|time| Timespec::try_from(time).ok());
            // A device that is not live would leave its events unread, and they would wake it for ever.
            let sources =
                [Some(self.notification.as_fd()), if live { host_events.as_ref().map(AsFd::as_fd) } else { None }];
            let mut sources: Vec<_> =
                sources.into_iter().flatten().map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
            retry_on_intr(|| poll(&mut sources, timeout.as_ref())).doing("wait for the guest")?;
            self.notification.take();
        }
    }

    /// Gives the device one turn on the caller's thread.
    pub fn process(&self) -> Result<Next, Error> {
        lock(&self.transport).process().map_err(|fault| self.error(fault))
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct BusState {
    console: SerialRegisters,
    devices: Vec<TransportState>,
}

pub(crate) struct Bus {
    pub console: Mutex<Console>,
    pub slots: Vec<Arc<Slot>>,
    pub window: Memory,
}

impl Bus {
    pub fn new(console: Console, devices: Vec<Box<dyn Device>>, base: u64, memory: &Memory) -> Result<Self, Error> {
        let window = memory::allocate(&[(GuestAddress(base), devices.len() * SLOT_BYTES as usize)])?;
        let mut bus = Self { console: Mutex::new(console), slots: Vec::new(), window };
        for (device, address) in devices.into_iter().zip((base..).step_by(SLOT_BYTES as usize)) {
            let (notification, interrupt) = (Signal::new()?, Signal::new()?);
            let transport = Transport::new(device, memory.clone(), interrupt.clone());
            let name = transport.model().name;
            let slot = Slot { name, address, notification, interrupt, transport: Mutex::new(transport) };
            bus.publish(&slot, &lock(&slot.transport))?;
            bus.slots.push(Arc::new(slot));
        }
        Ok(bus)
    }

    /// Where there is no device, all bits are set.
    pub fn read(&self, address: u64, data: &mut [u8]) {
        if self.window.read_slice(data, GuestAddress(address)).is_err() {
            data.fill(0xff);
        }
    }

    /// A write that is not a whole register of some device is ignored.
    pub fn write(&self, address: u64, data: &[u8]) -> Result<(), Error> {
        let target = self.slots.iter().find_map(|slot| {
            let offset = u32::try_from(address.checked_sub(slot.address)?).ok()?;
            (offset < SLOT_BYTES).then_some((slot, offset))
        });
        let (Some((slot, offset)), Ok(value)) = (target, data.try_into()) else { return Ok(()) };
        let mut transport = lock(&slot.transport);
        transport.write(offset, u32::from_le_bytes(value)).map_err(|fault| slot.error(fault))?;
        if transport.is_live() {
            slot.notification.raise();
        }
        self.publish(slot, &transport)
    }

    /// A device finishes each request within its turn, so while these are held, none is under way.
    pub fn pause(&self) -> Vec<MutexGuard<'_, Transport>> {
        self.slots.iter().map(|slot| lock(&slot.transport)).collect()
    }

    pub fn state(&self, paused: &[MutexGuard<'_, Transport>]) -> Result<BusState, Error> {
        let devices = paused.iter().map(|transport| transport.state()).collect::<Result<_, _>>()?;
        Ok(BusState { console: lock(&self.console).registers(), devices })
    }

    /// For new devices, once the interrupt controller is as it was.
    pub fn restore(&self, BusState { console, devices }: BusState) -> Result<(), Error> {
        if devices.len() != self.slots.len() {
            return Err(Error::Saved(format!("it has {} devices", devices.len())));
        }
        lock(&self.console).set_registers(console);
        for (slot, state) in self.slots.iter().zip(devices) {
            let mut transport = lock(&slot.transport);
            transport.restore(state)?;
            self.publish(slot, &transport)?;
            // An interrupt may have been on its way through the host's kernel.
            slot.interrupt.raise();
        }
        Ok(())
    }

    fn publish(&self, slot: &Slot, transport: &Transport) -> Result<(), Error> {
        let written = self.window.write_slice(&transport.readable(), GuestAddress(slot.address));
        written.map_err(|_| slot.error(Fault::OutOfRange))
    }
}
