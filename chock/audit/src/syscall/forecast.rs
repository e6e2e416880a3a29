//! How a system call that has not run yet will end.

use chock_ebpf::event::layer;
use rustix::io::Errno;

/// How an operation will go wrong.
#[derive(Clone, Copy, Debug)]
pub enum Failure {
    Error(Errno),
    /// With one of [`layer`].
    Refused(Errno, u32),
    /// Only trying would tell.
    Unknown,
}

pub type Forecast = Result<(), Failure>;

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        if errno == Errno::ACCESS { Self::Refused(errno, layer::PERMISSIONS) } else { Self::Error(errno) }
    }
}

pub fn fail_if(condition: bool, errno: Errno) -> Forecast {
    if condition { Err(Failure::Error(errno)) } else { Ok(()) }
}
