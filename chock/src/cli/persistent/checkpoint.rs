//! `chock checkpoint` and `restore`.

use chock_policy::Name;
use serde_json::json;

use crate::checkpoint::{CheckpointStore, parse_tag};
use crate::cli::{say, table};
use crate::error::Result;
use crate::home::Home;
use crate::protocol::{self, Request};
use crate::state::{Life, Stored};

#[derive(Debug, clap::Args)]
pub struct Checkpoint {
    /// The sandbox
    name: Name,
    /// A new name for the checkpoint; without it, list those that there are
    tag: Option<String>,
    /// Remove this checkpoint instead
    #[arg(long, requires = "tag")]
    remove: bool,
    /// Print the list as JSON
    #[arg(long, conflicts_with = "tag")]
    json: bool,
}

pub(super) fn ask(stored: &Stored, request: &Request) -> Result<u8> {
    protocol::notes_of(stored, request)?.iter().for_each(say);
    Ok(0)
}

impl Checkpoint {
    pub fn perform(self) -> Result<u8> {
        let stored = Stored::open(&Home::find()?, &self.name)?;
        match self.tag {
            None => list(&stored, self.json).map(|()| 0),
            Some(tag) if !self.remove => ask(&stored, &Request::Checkpoint(tag)),
            Some(tag) if stored.life() == Life::Running => ask(&stored, &Request::RemoveCheckpoint(tag)),
            Some(tag) => stored
                .lock()
                .and_then(|_stopped| CheckpointStore::of(&stored).remove(&parse_tag(&tag)?, Vec::new()))
                .map(|()| 0),
        }
    }
}

fn list(stored: &Stored, as_json: bool) -> Result<()> {
    let all = CheckpointStore::of(stored).list()?;
    if as_json {
        let all =
            all.iter().map(|it| json!({ "tag": it.tag(), "created": it.manifest.created, "memory": it.has_memory() }));
        return table::print_json(&json!({ "checkpoints": all.collect::<Vec<_>>() }));
    }
    let rows = all.iter().map(|it| {
        let covers = if it.has_memory() { "files and memory" } else { "files" };
        [it.tag().into(), it.manifest.created.to_string(), covers.into()]
    });
    table::print_rows(["TAG", "CREATED", "COVERS"], rows)
}

#[derive(Debug, clap::Args)]
pub struct Restore {
    /// The sandbox; if it is not running, it starts
    name: Name,
    /// The checkpoint
    tag: String,
}

impl Restore {
    pub fn perform(self) -> Result<u8> {
        let stored = Stored::open(&Home::find()?, &self.name)?;
        if stored.life() == Life::Running {
            return ask(&stored, &Request::Restore(self.tag));
        }
        super::start::launch(&self.name, [self.name.to_string(), format!("--restore={}", self.tag)])
    }
}
