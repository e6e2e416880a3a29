//! The library's one error type.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What the library's functions return.
pub type Result<T> = std::result::Result<T, Error>;

/// What sort of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The executable could not be run again to start sandboxes from. Call [`init`](crate::init) first in `main`.
    NotInitialised,
    /// The policy is invalid, or grants something that is not there.
    Policy,
    /// A layer could not be applied or kept, so the command did not run or was ended. See [`Error::layer`].
    Layer,
    /// The sandbox does not exist, exists already, or is not running.
    State,
    /// The policy's approver denied the call, failed or did not answer in time. The command did not run.
    Denied,
    /// Nothing was applied, because the project changed the same paths, or the sandbox changed since the last diff.
    Conflict,
    /// Chock could not read or write a file or stream of its own.
    Io,
}

/// It displays as the operation, the cause and, where there is one, the remedy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    layer: Option<String>,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, layer: None, message: message.to_string() }
    }

    pub(crate) fn state(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::State, message)
    }

    pub(crate) fn in_layer(layer: impl fmt::Display, message: impl fmt::Display) -> Self {
        Self { layer: Some(layer.to_string()), ..Self::new(ErrorKind::Layer, message) }
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The layer that failed, as the audit log names it.
    pub fn layer(&self) -> Option<&str> {
        self.layer.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<chock_policy::Error> for Error {
    fn from(error: chock_policy::Error) -> Self {
        Self::new(ErrorKind::Policy, error)
    }
}

impl From<chock_confine::Error> for Error {
    fn from(error: chock_confine::Error) -> Self {
        Self::in_layer(error.layer, error)
    }
}

impl From<chock_audit::LogError> for Error {
    fn from(error: chock_audit::LogError) -> Self {
        Self::in_layer("audit", error)
    }
}

/// Text from inside a sandbox, cut short and with nothing in it that a terminal would obey.
pub(crate) fn printable(text: &str, most_characters: usize) -> String {
    chock_audit::Text::from(text.chars().take(most_characters).collect::<String>()).escaped().into_owned()
}

impl From<chock_wire::Failure> for Error {
    fn from(failure: chock_wire::Failure) -> Self {
        Self::in_layer(printable(&failure.layer, 32), printable(&failure.message, 8192))
    }
}

impl From<chock_common::Failed> for Error {
    fn from(failed: chock_common::Failed) -> Self {
        Self::new(ErrorKind::Io, failed)
    }
}
