//! `chock verify`: whether a log is what its sandbox wrote.

use chock_audit::{Anchor, Integrity, LogReader, PublicKey, SealKey, Verification};
use chock_common::Context as _;
use serde::Deserialize;

use super::{Found, Which, print};
use crate::audit::{anchors, key_path};
use crate::error::Result;
use crate::home::{Home, create_private, resolve};
use crate::policy::Parent;
use crate::state::Stored;

#[derive(Debug, clap::Args)]
pub struct Keys {
    /// Trust this public key in place of this machine's; `chock verify --show-key` prints it on the other machine
    #[arg(long, value_name = "HEX")]
    key: Vec<PublicKey>,
}

#[derive(Debug, clap::Args)]
#[command(after_help = "Exit status: 0 if the log is sealed; 1 if it was tampered with; 2 if it is unsealed or cut; \
    125 if chock could not check it.")]
pub struct Verify {
    #[command(flatten)]
    which: Which,
    #[command(flatten)]
    keys: Keys,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
    /// Print the public key with which this machine's logs are checked
    #[arg(long, exclusive = true)]
    show_key: bool,
}

/// The seals of the last sandbox that wrote to that file. An earlier one's file may rightly have been replaced.
fn anchors_of_file(home: &Home, found: &Found) -> Result<Vec<Anchor>> {
    let path = resolve(&found.path);
    let writer = Stored::all(home)?.into_iter().rfind(|stored| resolve(&stored.log()) == path);
    writer.as_ref().map_or(Ok(Vec::new()), anchors::read)
}

/// What a log is checked against.
pub struct Trust {
    pub keys: Vec<PublicKey>,
    /// Whether the user named the keys.
    pub is_chosen: bool,
    pub anchors: Vec<Anchor>,
}

impl Keys {
    pub(super) fn trust(&self, found: &Found) -> Result<Trust> {
        let mut trust = Trust { keys: self.key.clone(), is_chosen: !self.key.is_empty(), anchors: Vec::new() };
        if let Some(stored) = &found.stored {
            trust.anchors = anchors::read(stored)?;
        }
        if !trust.is_chosen {
            let home = Home::find()?;
            trust.keys.extend(SealKey::open(&key_path(&home))?.map(|key| key.public()));
            if found.stored.is_none() {
                trust.anchors = anchors_of_file(&home, found)?;
            }
        }
        Ok(trust)
    }

    pub(super) fn verify(&self, found: &Found) -> Result<Verification> {
        let trust = self.trust(found)?;
        Ok(chock_audit::verify(&found.path, &trust.keys, &trust.anchors)?)
    }
}

/// For the log of a fork whose parent is still here: says so if the parent's log lacks the record that it goes on from.
fn break_with_parent(found: &Found) -> Result<Option<String>> {
    if found.stored.is_none() {
        return Ok(None);
    }
    let mut own = LogReader::open(&found.path)?;
    let first =
        own.next_row()?.and_then(|row| serde_json::from_str::<serde_json::Value>(&row.json()).ok()).unwrap_or_default();
    let Ok(link) = Parent::deserialize(&first["enforced"]["parent"]) else { return Ok(None) };
    let is_there = |parent: &Stored| parent.record.created == link.created && link.seq > 0 && parent.log().is_file();
    let Some(parent) = Stored::find(&Home::find()?, &link.sandbox)?.filter(is_there) else { return Ok(None) };
    let mut reader = LogReader::open(&parent.log())?;
    while let Ok(Some(row)) = reader.next_row() {
        if row.seq == link.seq && *row.hash == link.hash {
            return Ok(None);
        }
    }
    Ok(Some(format!("it goes on from record {} of sandbox {}, which that log no longer has", link.seq, link.sandbox)))
}

pub fn public_key(home: &Home) -> Result<PublicKey> {
    create_private(&home.state)?;
    Ok(SealKey::open_or_create(&key_path(home))?.public())
}

fn verify_with_parent(keys: &Keys, found: &Found) -> Result<Verification> {
    let verification = keys.verify(found)?;
    let reason = if verification.status == Integrity::Tampered { None } else { break_with_parent(found)? };
    Ok(match reason {
        Some(_) => Verification { status: Integrity::Tampered, first_bad: Some(1), reason, ..verification },
        None => verification,
    })
}

pub fn verify_sandbox(stored: Stored) -> Result<Verification> {
    verify_with_parent(&Keys { key: Vec::new() }, &Found { path: stored.log(), stored: Some(stored) })
}

impl Verify {
    pub fn perform(self) -> Result<u8> {
        if self.show_key {
            return print(public_key(&Home::find()?)?).map(|()| 0);
        }
        let verification = verify_with_parent(&self.keys, &self.which.find()?)?;
        match self.json {
            true => print(serde_json::to_string(&verification).doing("describe the verdict")?)?,
            false => print(&verification)?,
        }
        Ok(match verification.status {
            Integrity::Sealed => 0,
            Integrity::Tampered => 1,
            Integrity::Unsealed => 2,
        })
    }
}
