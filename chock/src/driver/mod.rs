//! The drivers, each of which starts a keeper in its own way.
//!
//! Code outside this module asks what a driver can do, through [`Abilities`], and never which one it is. Only
//! `chock doctor` knows each driver, to check what that needs of the host.
//!
//! A new driver is a module that implements [`Driver`] and [`Machine`], a word in [`chock_policy::Driver`], and a line in
//! [`of`] and in [`ROLES`]. [`native`] is the model for one on the host's kernel. [`microvm`] is the model for one with a
//! guest: its `start` rewrites the plan so that each source is a numbered share, and the guest's init, in `guest/`, expects
//! those shares over virtio-fs, a scratch disk, and vsock for its streams.

pub mod broker;
mod fingerprint;
mod interface;
pub mod microvm;
mod mounts;
pub mod name_questions;
mod native;

use std::os::fd::OwnedFd;

use chock_common::Context as _;

pub use self::fingerprint::fingerprint;
pub use self::interface::{
    Abilities, BOOT, Driver, KnownDisk, Machine, Memory, SavedMachine, StartRequest, Started, scaled,
};
use crate::spawner::{Launcher, Role};

pub fn of(name: chock_policy::Driver) -> &'static dyn Driver {
    match name {
        chock_policy::Driver::Native => &native::Native,
        chock_policy::Driver::Microvm => &microvm::Microvm,
    }
}

/// What the policy's driver can do.
pub fn abilities(policy: &crate::Policy) -> Abilities {
    of(policy.settings.driver()).abilities()
}

/// A machine that is on its way, though its plan may not be made yet. Dropping it ends what was started.
pub struct Begun {
    /// The socket on which the inside asks for its streams: the supervisor's end, and the inside's.
    pub link: (OwnedFd, OwnedFd),
    pub launcher: Option<Launcher>,
}

pub fn begin(policy: &crate::Policy, likely: Option<chock_wire::LikelyRoot>) -> crate::Result<Begun> {
    let link = chock_wire::packet::pair().doing("create a socket pair")?;
    Ok(Begun { launcher: of(policy.settings.driver()).begin(policy, likely, &link.1)?, link })
}

/// What the spawner forks for the drivers.
pub const ROLES: &[Role] = &[native::KEEPER, mounts::BUILDER, microvm::MONITOR, broker::WORKER];
