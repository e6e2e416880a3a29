//! The layers of a Chock sandbox, each a separate piece.
//!
//! Every layer acts on the calling process and cannot be undone, so callers [`fork`](process::fork) first. [`outer`],
//! [`call`] and [`jail`] put the layers together for the keeper, a call and the monitor.

pub mod arch;
pub mod call;
pub mod cgroup;
mod error;
pub mod identity;
pub mod jail;
pub mod landlock;
pub mod mountinfo;
mod mounting;
pub mod network;
pub mod outer;
pub mod privileges;
pub mod proc_files;
pub mod process;
pub mod procfs;
pub mod rlimits;
pub mod root;
pub mod seccomp;
pub mod signal_calls;
pub mod sys;
pub mod unpacking;
pub mod users;

pub use error::{During, Error, Layer, Result};
