//! Having the mounts of later grants built, by a fork of the spawner.

use std::os::fd::{AsFd, OwnedFd};

use chock_common::Context as _;
use chock_keeper::grants::MountRequest;
use chock_wire::packet;

use crate::error::Result;
use crate::spawner::{self, Role};

/// Its descriptors are the socket with its request, and the one on which it sends the mounts.
pub const BUILDER: Role = Role { name: "mounts", run: launch };

fn launch(descriptors: Vec<OwnedFd>) {
    if let [requests, receiver] = descriptors.as_slice() {
        chock_keeper::grants::build_mounts(requests, receiver);
    }
}

/// Returns once the mounts, or the reason why there are none, have been sent.
pub fn build(request: &MountRequest, receiver: &OwnedFd) -> Result<()> {
    let (requests, inner) = packet::pair().doing("create a socket pair")?;
    packet::send_value(&requests, request, &[]).doing("pass the grants on")?;
    spawner::spawn(BUILDER, &[inner.as_fd(), receiver.as_fd()])?.wait();
    Ok(())
}
