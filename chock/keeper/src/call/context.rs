//! What all of a sandbox's calls share.

use std::cell::Cell;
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
