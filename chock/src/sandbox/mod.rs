//! The supervisor: it starts a sandbox, runs calls in it and writes its log. Whatever the inside says is hostile.
//!
//! Each part owns its data, is handed what it needs, and uses only the parts above it in this table.
//!
//! | Module | Job |
//! |---|---|
//! | [`control`], [`keeper`], [`streams`] | the channel to the keeper, and the machine that it runs on |
//! | [`stdio`] | copying a call's standard streams |
//! | [`calls`], [`edits`] | the table of calls that run; keeping them up with the host |
//! | [`gate`] | asking the approver |
//! | [`call`], [`detached`], [`ending`] | starting a call, waiting for it, and explaining its end |
//! | [`owners`], [`trace`], [`network`] | logging what the tracer and the broker report |
//! | [`saved`], [`event_loop`] | the thread that hears from the inside, and what a checkpoint keeps of it |
//! | [`spec`], [`restoring`], [`inside`] | what an inside is built from, and building one |
//! | [`supervisor`] | the public [`Sandbox`] |
//! | [`command`], [`checkpoint`], [`fork`], [`grant`] | the rest of its methods |

mod call;
mod calls;
mod checkpoint;
mod command;
mod control;
pub(crate) mod detached;
mod edits;
mod ending;
mod event_loop;
mod fork;
mod gate;
mod grant;
mod inside;
mod keeper;
mod network;
mod owners;
mod restoring;
mod saved;
mod spec;
mod stdio;
mod streams;
mod supervisor;
mod trace;

pub(crate) use self::call::{CallHandle, Running};
pub(crate) use self::command::CommandSpec;
pub use self::command::{Child, Command, Handle, Output, Stdio};
pub(crate) use self::gate::Admitted;
pub use self::supervisor::Sandbox;
