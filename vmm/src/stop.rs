//! The ways in which a guest ends.

use std::fmt;

/// How a run ended, when the monitor itself did not fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Reboot,
    /// The guest halted, or tried to power off.
    Halt,
    Panic,
    TripleFault,
    LinkClosed,
}

impl fmt::Display for Stop {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Reboot => "the guest rebooted",
            Self::Halt => "the guest halted",
            Self::Panic => "the guest's kernel panicked",
            Self::TripleFault => "the guest's kernel crashed with a triple fault",
            Self::LinkClosed => "the supervisor closed the link",
        })
    }
}
