//! What all of a sandbox's calls share.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use chock_confine::call::Profile;
use chock_confine::cgroup::{Birthplace, Cgroup};

pub struct CallContext<'a> {
    pub profile: Profile,
    pub cgroup: &'a Cgroup,
    /// The first PID 1 takes it.
    pub birthplace: Cell<Option<Birthplace>>,
    /// A directory of the capped scratch area.
    pub scratch: Option<PathBuf>,
}

impl CallContext<'_> {
    /// What a PID 1 that has this socket must keep open.
    pub fn needed_with<'a>(&'a self, socket: &'a OwnedFd) -> Vec<BorrowedFd<'a>> {
        self.profile.users.iter().map(AsFd::as_fd).chain([socket.as_fd()]).collect()
    }
}
