//! Sandboxes that stay. Each has a supervisor process of its own; there is no system daemon.

mod checkpoint;
mod copy;
mod exec;
mod fork;
mod grant;
mod homes;
mod list;
mod processes;
mod remove;
mod server;
mod start;

pub use self::checkpoint::{Checkpoint, Restore};
pub use self::copy::Copy;
pub use self::exec::Exec;
pub use self::fork::Fork;
pub use self::grant::Grant;
pub use self::homes::Homes;
pub use self::list::List;
pub use self::processes::Processes;
pub use self::remove::{Prune, Remove, Stop, remove, stop};
pub use self::server::{ENDING, Server, first_notes, host, supervise};
pub use self::start::Start;
