//! The commands that read, check and act on the audit log.

mod across;
mod filter;
mod form;
mod gate;
mod learn;
mod log;
mod report;
mod verify;
mod why;

use std::io;
use std::path::{Path, PathBuf};

use chock_audit::{LogReader, Text};
use chock_common::Context as _;

pub use self::learn::Learn;
pub use self::log::Log;
pub use self::report::Report;
pub use self::verify::{Verify, public_key, verify_sandbox};
pub use self::why::Why;
use super::say;
use crate::error::{Error, Result};
use crate::home::Home;
use crate::state::Stored;

#[derive(Debug, clap::Args)]
struct Which {
    /// A sandbox, or a log's file [default: the project's latest sandbox]
    #[arg(value_name = "NAME|FILE")]
    log: Option<PathBuf>,
}

struct Found {
    path: PathBuf,
    /// The sandbox, unless a file was named.
    stored: Option<Stored>,
}

impl Which {
    /// A sandbox's name comes before a file's, since a project can hold a file of any name.
    fn find(&self) -> Result<Found> {
        let stored = match &self.log {
            None => Some(Stored::named_or_latest(&Home::find()?, None)?),
            Some(word) => match word.to_str().and_then(|word| word.parse().ok()).zip(Home::find().ok()) {
                Some((name, home)) => Stored::find(&home, &name)?,
                None => None,
            },
        };
        match (stored, &self.log) {
            (Some(stored), _) => Ok(Found { path: stored.log(), stored: Some(stored) }),
            (None, Some(path)) if path.exists() => Ok(Found { path: path.clone(), stored: None }),
            (None, word) => Err(Error::state(format_args!(
                "there is no sandbox or file {}; `chock ls` lists the sandboxes",
                Text::from(word.as_deref().unwrap_or(Path::new("")))
            ))),
        }
    }
}

fn warn_if_torn(reader: &LogReader) {
    if reader.is_torn() && !reader.has_writer() {
        say("the log ends within a record, which is left out; its sandbox crashed, or it was cut");
    }
}

/// Whether anybody still reads. A reader that has had enough, such as `head`, is no failure.
fn delivered(written: io::Result<()>) -> Result<bool> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true).doing("write to standard output")?),
    }
}

fn print(line: impl std::fmt::Display) -> Result<()> {
    super::table::print(format_args!("{line}\n"))
}
