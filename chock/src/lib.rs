//! A sandbox for coding agents' tool calls that proves what it does.
//!
//! A [`Sandbox`] is a throwaway copy of a project, an empty network and an audit log. Each [`Command`] in it runs under
//! namespaces, Landlock, seccomp and limits of its own. If any of them cannot be applied, the command does not run.
//!
//! ```no_run
//! fn main() -> Result<(), chock::Error> {
//!     let policy = chock::Policy::builder().timeout(std::time::Duration::from_secs(30)).load()?;
//!     let sandbox = chock::Sandbox::start(&policy)?;
//!     let output = sandbox.command("git").arg("status").output()?;
//!     println!("{}", String::from_utf8_lossy(&output.stdout));
//!     sandbox.stop()
//! }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | build a policy | [`Policy::builder`] |
//! | run calls, with streamed input and output | [`Sandbox::command`], [`Stdio::Piped`], [`Child`] |
//! | follow the audit log | [`Sandbox::events`] |
//! | review changes and bring them in | [`Sandbox::changes`], [`Changes::of`] |
//! | go back | [`Sandbox::checkpoint`], [`Sandbox::restore`] |
//!
//! # Threads and async
//!
//! Every type can be sent to another thread, and a [`Sandbox`] can be shared between them. These types block; a tokio
//! program uses those in [`tokio`].

#![deny(missing_docs)]

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("Chock runs on Linux only, on x86-64 or aarch64");

mod approval;
mod audit;
mod background;
mod changes;
mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod connect;
mod copying;
mod driver;
mod error;
mod events;
mod exit;
mod files;
mod fork;
mod home;
mod images;
mod plan;
mod policy;
mod protocol;
mod retention;
mod root;
mod sandbox;
mod spawner;
mod state;
mod takeover;
mod text;
pub mod tokio;
mod workspace;

pub use changes::{Changes, Summary};
pub use checkpoint::Checkpoint;
pub use chock_policy::{Driver, Processes, Trace, Workspace};
pub use error::{Error, ErrorKind, Result};
pub use events::{Event, Events};
pub use exit::Exit;
pub use policy::{Policy, PolicyBuilder};
pub use sandbox::{Child, Command, Handle, Output, Sandbox, Stdio};

/// Makes sandboxes start sooner, if it is called first in `main`, before any thread starts or any secret is read.
///
/// It forks the small process from which every sandbox is forked in turn, so that none inherits this program's memory,
/// environment or locks. Without it, or once there are threads, the first sandbox runs this executable again for that.
///
/// # Errors
/// [`ErrorKind::Io`] if the process has run out of descriptors, and [`ErrorKind::Layer`] if it cannot fork.
pub fn init() -> Result<()> {
    if chock_guest::init::is_this_process() {
        chock_guest::init::run();
    }
    chock_common::Context::doing(chock_confine::sys::use_built_in_name_services(), "set up the name services")?;
    spawner::fork(&takeover::roles())
}
