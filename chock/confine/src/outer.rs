//! The namespaces around a keeper or a monitor: a private root, no network, and no privilege on the host.

use crate::identity::{self, Identity};
use crate::process::{self, Child, Namespaces, USER_NAMESPACE_REMEDY};
use crate::procfs::Proc;
use crate::root::{self, Draft, Entered, Layout};
use crate::{During, Layer, Result, network, users};
use std::os::fd::{AsFd, BorrowedFd};

/// Forks the PID 1 of a new pid namespace, which must [`begin`] next. Everything in that namespace dies with it.
pub fn fork(identity: Identity, body: impl FnOnce() -> i32) -> Result<Child> {
    // Root needs its privilege to map and mount, so its user namespace comes later.
    let mut user = if identity.privileged { Namespaces::empty() } else { Namespaces::CLONE_NEWUSER };
    if identity.others.is_some() && !identity.privileged {
        // This process enters that namespace too, and so can measure the files of all its users.
        users::enter(identity, &Proc::open()?)?;
        user = Namespaces::empty();
    }
    process::fork(user | Namespaces::CLONE_NEWNS | Namespaces::CLONE_NEWPID, body)
}

/// A child of [`fork`] that has done all that needs no plan.
pub struct Begun<'a> {
    proc: Proc,
    draft: Option<Draft<'a>>,
}

/// An ordinary user's process gets its ids and leaves the network here. Root's does that last, after it has mounted.
pub fn begin(identity: Identity) -> Result<Begun<'static>> {
    process::die_with_parent()?;
    let proc = Proc::open()?;
    if !identity.privileged {
        if identity.others.is_none() {
            identity::map_self(&proc, identity.inside, identity.outside)?;
        }
        network::leave_host()?;
    }
    Ok(Begun { proc, draft: None })
}

impl<'a> Begun<'a> {
    /// Begins the root with a guess. A failure is reported when the root is entered.
    pub fn with_draft(self, likely: Layout<'a>) -> Self {
        Self { draft: Some(Draft::build(likely)), ..self }
    }

    /// What the process must keep open until it has entered.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.draft.iter().flat_map(Draft::descriptors).chain([self.proc.0.as_fd()])
    }

    /// Builds the private root and enters it, and keeps the power to mount there.
    pub fn enter_root(&mut self, layout: Layout<'_>) -> Result<Entered> {
        self.draft.take().map_or_else(|| root::enter(layout), |draft| draft.enter(layout))
    }

    /// The same, and afterwards the process has no network, and capabilities in its own user namespace only.
    pub fn enter(mut self, layout: Layout<'_>) -> Result<Entered> {
        let Identity { inside, outside, privileged, others } = layout.identity;
        let entered = self.enter_root(layout)?;
        if !privileged {
            return Ok(entered);
        }
        if others.is_some() {
            users::enter(layout.identity, &Proc::open()?)?;
        } else {
            layout.identity.leave_root()?;
            nix::sched::unshare(Namespaces::CLONE_NEWUSER)
                .during(Layer::Namespaces, "create a user namespace")
                .map_err(|error| error.remedy(USER_NAMESPACE_REMEDY))?;
            identity::map_self(&self.proc, inside, outside)?;
        }
        process::die_with_parent()?;
        network::leave_host()?;
        Ok(entered)
    }
}
