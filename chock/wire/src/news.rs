//! The guest's side of `chock_vmm::news`, by which the file server tells it what the host has changed.

pub const REPLY_BYTES: usize = 4000;
/// The list goes on in the next reply.
pub const MORE: i32 = 1;
/// Names may have come or gone.
pub const NAMES: i32 = 2;
