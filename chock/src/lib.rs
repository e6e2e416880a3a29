//! A sandbox for coding agents' tool calls that proves what it does.
//!
//! A [`Sandbox`] is a throwaway copy of a project, an empty network and an audit log. Each [`Command`] in it runs under
//! namespaces, Landlock, seccomp and limits of its own. If any of them cannot be applied, the command does not run.
//!
//! ```no_run
//! fn main() -> Result<(), chock::Error> {
//!     chock::init()?;
//!     let policy = chock::Policy::builder().set("timeout", "30s").load()?;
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
//! Every type can be sent to another thread, and a [`Sandbox`] can be shared between them. Calls into the library block,
//! so an async program makes them through `spawn_blocking` or the like. It calls [`init`] in a plain `main`, and builds
//! its runtime afterwards: `#[tokio::main]` starts threads too early.

#![deny(missing_docs)]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("Chock runs on x86-64 Linux only");

mod approval;
mod audit;
mod background;
mod changes;
mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod connect;
mod driver;
mod error;
mod events;
mod exit;
mod files;
mod home;
mod plan;
mod policy;
mod protocol;
mod retention;
mod root;
mod sandbox;
mod state;
mod text;
mod workspace;

pub use changes::{Changes, Summary};
pub use checkpoint::Checkpoint;
pub use error::{Error, ErrorKind, Result};
pub use events::{Event, Events};
pub use exit::Exit;
pub use policy::{Policy, PolicyBuilder};
pub use sandbox::{Child, Command, Handle, Output, Sandbox, Stdio};

/// Call this first in `main`, before any thread starts or any secret is read.
///
/// It forks a small process from which every sandbox is forked in turn, so that none inherits this program's memory,
/// environment or locks. A microVM runs this same executable as its init, and there this function does not return.
///
/// # Errors
/// [`ErrorKind::NotInitialised`] if this process has a second thread already.
pub fn init() -> Result<()> {
    if chock_guest::init::is_this_process() {
        chock_guest::init::run();
    }
    connect::take_over_inside();
    driver::spawner::start()
}
