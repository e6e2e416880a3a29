//! `chock ls`.

use std::time::Duration;

use chock_audit::Timestamp;
use serde_json::json;

use crate::cli::table;
use crate::error::Result;
use crate::home::Home;
use crate::state::{Life, Stored};
use crate::{retention, workspace};

#[derive(Debug, clap::Args)]
pub struct List {
    /// Also finished runs that left only their log
    #[arg(long, short)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn age(stored: &Stored) -> Duration {
    Duration::from_micros(Timestamp::now().unix_micros().saturating_sub(stored.record.created.unix_micros()))
}

fn roughly(age: Duration) -> String {
    let (unit, seconds) = [("d", 86_400), ("h", 3600), ("m", 60)]
        .into_iter()
        .find(|(_, each)| age.as_secs() >= *each)
        .unwrap_or(("s", 1));
    format!("{}{unit}", age.as_secs() / seconds)
}

impl List {
    pub fn perform(self) -> Result<u8> {
        let all = Stored::all(&Home::find()?)?;
        let shown = all.iter().map(|stored| (stored, stored.life(), workspace::has_changes(stored)));
        let shown = shown.filter(|(stored, life, _)| {
            self.all || stored.record.lasting || *life != Life::Stopped || retention::holds_work(stored)
        });
        if self.json {
            let describe = |(stored, life, changed): (&Stored, Life, bool)| {
                let record = &stored.record;
                json!({
                    "name": record.name, "state": life, "driver": record.driver, "changes": changed, "lasting": record.lasting,
                    "created": record.created, "project": record.project, "log": stored.log().to_string_lossy(),
                })
            };
            return table::print_json(&json!({ "sandboxes": shown.map(describe).collect::<Vec<_>>() })).map(|()| 0);
        }
        let rows = shown.map(|(stored, life, changed)| {
            let record = &stored.record;
            let changes = if changed { "yes" } else { "no" };
            let state = format!("{life:?}").to_lowercase();
            [
                record.name.to_string(),
                state,
                record.driver.to_string(),
                changes.into(),
                roughly(age(stored)),
                record.project.display().to_string(),
            ]
        });
        table::print_rows(["NAME", "STATE", "DRIVER", "CHANGES", "AGE", "PROJECT"], rows).map(|()| 0)
    }
}
