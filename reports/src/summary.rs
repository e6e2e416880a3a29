//! What matters in a log, gathered in bounded memory.

use std::collections::HashMap;
use std::fmt;
use std::net::Ipv4Addr;

use chock_audit::{Outcome, Row};
use serde::Serialize;

use crate::classify::{is_credential, is_standard_device, is_within, normal};
use crate::listing::{caveats, describe, outcome, subject};

/// A call can name any number of things, at any length.
const MAX_ENTRIES: usize = 2000;
const MAX_NOTES: usize = 4;
const MAX_CHARACTERS: usize = 240;
/// How many entries of a section go to a terminal.
const SHOWN: usize = 10;

fn shorten(text: &str) -> String {
    let mut characters = text.chars();
    let start: String = characters.by_ref().take(MAX_CHARACTERS).collect();
    if characters.next().is_some() { start + "..." } else { start }
}

/// Whether it is a connection to the sandbox's resolver or to a stand-in address, which the broker records by name.
fn is_relayed(row: &Row) -> bool {
    &*row.kind == "connect"
        && row.address.as_deref().and_then(|address| address.parse().ok()).is_some_and(is_in_relay_range)
}

/// Whether it is in 198.18.0.0/15, where the relay takes its addresses from.
fn is_in_relay_range(address: Ipv4Addr) -> bool {
    matches!(address.octets(), [198, 18 | 19, ..])
}

#[derive(Debug, Serialize)]
struct Entry {
    subject: String,
    notes: Vec<String>,
    count: u64,
    /// A file that was made and removed again, as compilers do by the hundred.
    #[serde(skip)]
    is_temporary: bool,
}

#[derive(Debug, Default, Serialize)]
struct Tally {
    /// In order of first appearance.
    entries: Vec<Entry>,
    #[serde(skip)]
    places: HashMap<String, usize>,
    /// Records whose subject found no room.
    unlisted: u64,
}

impl Tally {
    fn add(&mut self, subject: &str, note: &str) -> Option<&mut Entry> {
        let subject = shorten(subject);
        if self.entries.len() < MAX_ENTRIES && !self.places.contains_key(&subject) {
            self.places.insert(subject.clone(), self.entries.len());
            self.entries.push(Entry { subject: subject.clone(), notes: Vec::new(), count: 0, is_temporary: false });
        }
        let Some(entry) = self.places.get(&subject).and_then(|place| self.entries.get_mut(*place)) else {
            self.unlisted += 1;
            return None;
        };
        entry.count += 1;
        let was_made = entry.notes.first().is_some_and(|first| first == "create" || first == "mkdir");
        entry.is_temporary = was_made && matches!(note, "unlink" | "rmdir");
        let note = shorten(note);
        if !note.is_empty() && entry.notes.len() < MAX_NOTES && !entry.notes.contains(&note) {
            entry.notes.push(note);
        }
        Some(entry)
    }

    /// For a subject that is one of the record's paths. Its caveats are kept however many notes there are.
    fn add_path(&mut self, row: &Row, path: &str, note: &str) {
        let Some(entry) = self.add(path, note) else { return };
        for caveat in caveats(row) {
            if !entry.notes.iter().any(|note| note == caveat) {
                entry.notes.push(caveat.into());
            }
        }
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct Section<'a> {
    title: &'static str,
    /// Whether an operator should look at any entry in it.
    alarming: bool,
    #[serde(flatten)]
    tally: &'a Tally,
}

#[derive(Debug, Default)]
pub struct Summary {
    heading: Option<String>,
    project: Option<String>,
    records: u64,
    calls: u64,
    is_untraced: bool,
    problems: Tally,
    refused: Tally,
    credentials: Tally,
    hosts: Tally,
    sockets: Tally,
    changed: Tally,
    changed_elsewhere: Tally,
}

impl Summary {
    /// Takes the sandbox's name and project from a `start` record, whether or not that is added too.
    pub fn learn_context(&mut self, row: &Row) {
        if let (Some(sandbox), Some(project), Some(driver), Some(trace)) =
            (&row.sandbox, &row.project, &row.driver, &row.trace)
        {
            self.heading = Some(format!("Sandbox {sandbox} of {project} (driver {driver}, trace {trace})"));
            self.project = Some(project.to_string());
            self.is_untraced |= &**trace == "off";
        }
    }

    pub fn add(&mut self, row: &Row) {
        self.records += 1;
        self.learn_context(row);
        match &*row.kind {
            "call" => self.calls += 1,
            "error" | "loss" | "limit" => _ = self.problems.add(&format!("{}: {}", row.kind, describe(row)), ""),
            _ => {}
        }
        let act = || match (&row.comm, row.is_change() && &*row.kind == "open") {
            (Some(comm), true) => format!("write by {comm}"),
            (Some(comm), false) => format!("{} by {comm}", row.kind),
            (None, _) => row.kind.to_string(),
        };
        if row.outcome == Some(Outcome::Denied) {
            let cause = [&row.reason, &row.layer, &row.errno].into_iter().flatten().next();
            self.refused.add_path(row, &subject(row), &cause.map_or_else(act, |cause| format!("{}: {cause}", act())));
        }
        if let Some(path) = row.paths().find(|path| is_credential(path)) {
            self.credentials.add_path(row, path, &format!("{}: {}", act(), outcome(row)));
        }
        if &*row.source == "broker" {
            // A connection counts when it starts, and again only if it is cut short.
            if &*row.kind != "close" || row.outcome != Some(Outcome::Allowed) {
                self.hosts.add(&subject(row), outcome(row));
            }
        } else if row.is_network() && row.outcome != Some(Outcome::Missing) && !is_relayed(row) {
            self.sockets.add(&subject(row), &act());
        }
        if row.is_change() && matches!(row.outcome, Some(Outcome::Allowed | Outcome::Unknown)) {
            let new_name = row.target.as_ref().filter(|_| &*row.kind == "rename");
            for path in row.resolved.as_ref().or(row.path.as_ref()).into_iter().chain(new_name) {
                self.add_change(row, &normal(path), if &*row.kind == "open" { "write" } else { &row.kind });
            }
        }
    }

    fn add_change(&mut self, row: &Row, path: &str, how: &str) {
        match self.project.as_deref().filter(|project| is_within(path, project)) {
            Some(project) => self.changed.add_path(row, path.get(project.len() + 1..).unwrap_or("."), how),
            // Only an open is recorded with the file that it reached. Any other change may go through a link there.
            None if how == "write" && (is_standard_device(path) || is_within(path, "/proc")) => {}
            None => self.changed_elsewhere.add_path(row, path, how),
        }
    }

    pub(crate) fn heading(&self) -> String {
        let plural = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let name = self.heading.as_deref().unwrap_or("A sandbox that did not start");
        format!("{name}: {}, {}", plural(self.calls, "call"), plural(self.records, "record"))
    }

    pub(crate) fn warning(&self) -> Option<&'static str> {
        self.is_untraced.then_some("It ran with `--trace off`, so the log has none of the files that it tried.")
    }

    pub(crate) fn sections(&self) -> [Section<'_>; 7] {
        [
            ("Problems", true, &self.problems),
            ("Refused", true, &self.refused),
            ("Tries at credentials", true, &self.credentials),
            ("Hosts", false, &self.hosts),
            ("Files changed in the project", false, &self.changed),
            ("Files changed elsewhere", false, &self.changed_elsewhere),
            ("Sockets, as seen inside", false, &self.sockets),
        ]
        .map(|(title, alarming, tally)| Section { title, alarming, tally })
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}", self.heading())?;
        match self.warning() {
            Some(warning) => writeln!(out, "{warning}")?,
            None if self.refused.entries.is_empty() && self.credentials.entries.is_empty() => {
                writeln!(out, "The log has no refusal and no try at a credential.")?
            }
            None => {}
        }
        for Section { title, tally, .. } in self.sections().iter().filter(|section| !section.tally.entries.is_empty()) {
            let or_more = if tally.unlisted > 0 { " or more" } else { "" };
            writeln!(out, "\n{title} ({}{or_more})", tally.entries.len())?;
            let (temporary, lasting): (Vec<_>, Vec<_>) = tally.entries.iter().partition(|entry| entry.is_temporary);
            for Entry { subject, notes, count, .. } in lasting.iter().take(SHOWN) {
                let notes = if notes.is_empty() { String::new() } else { format!("  ({})", notes.join("; ")) };
                writeln!(out, "{count:>7}  {subject}{notes}")?;
            }
            if lasting.len() > SHOWN {
                writeln!(out, "{:>7}  and {}{or_more} others", "", lasting.len() - SHOWN)?;
            }
            if !temporary.is_empty() {
                writeln!(out, "{:>7}  {} made and removed again", "", temporary.len())?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_that_was_made_and_is_gone_is_temporary() {
        let mut tally = Tally::default();
        for (name, acts) in [("a", "create write unlink"), ("b", "write unlink"), ("c", "create unlink create")] {
            acts.split(' ').for_each(|act| _ = tally.add(name, act));
        }
        assert_eq!(tally.entries.iter().map(|entry| entry.is_temporary).collect::<Vec<_>>(), [true, false, false]);
    }

    fn summary_of(records: &[&str]) -> String {
        let mut summary = Summary::default();
        for fields in records {
            let line = format!(r#"{{"v":1,"seq":1,"time":"","source":"","hash":"",{fields}}}"#);
            summary.add(&Row::parse(&line).unwrap());
        }
        summary.to_string()
    }

    #[test]
    fn a_change_through_a_link_in_proc_or_dev_is_listed() {
        let shown = summary_of(&[
            r#""kind":"unlink","path":"/proc/self/cwd/src/main.rs","outcome":"allowed""#,
            r#""kind":"unlink","path":"/dev/fd/3/lib.rs","outcome":"allowed""#,
            r#""kind":"open","path":"/proc/self/comm","access":"write","outcome":"allowed""#,
            r#""kind":"open","path":"/dev/null","access":"write","outcome":"allowed""#,
        ]);
        assert!(shown.contains("elsewhere (2)") && shown.contains("main.rs") && shown.contains("lib.rs"), "{shown}");
    }

    #[test]
    fn a_cut_or_deleted_name_is_not_shown_as_whole() {
        let fields = r#""kind":"chmod","path":"/a","outcome":"allowed","truncated":true,"deleted":true"#;
        assert!(summary_of(&[fields, fields]).contains("/a  (chmod; incomplete; already deleted)\n"));
        // The listing, the page and both exports show this.
        let line = format!(r#"{{"v":1,"seq":1,"time":"","source":"","hash":"",{fields}}}"#);
        assert_eq!(describe(&Row::parse(&line).unwrap()), "/a (incomplete, already deleted)");
    }

    #[test]
    fn every_address_of_the_relay_is_known_as_such() {
        use chock_relay::{FIRST_STAND_IN, GATEWAY, MAX_NAMES, OWN_ADDRESS};
        let stand_ins = (FIRST_STAND_IN..).take(MAX_NAMES).map(Ipv4Addr::from);
        assert!(stand_ins.chain([OWN_ADDRESS, *GATEWAY.ip()]).all(is_in_relay_range));
    }

    #[test]
    fn a_flood_of_names_is_counted_and_not_kept() {
        let mut tally = Tally::default();
        (0..MAX_ENTRIES + 5).for_each(|index| _ = tally.add(&format!("{index}{}", "é".repeat(300)), ""));
        assert_eq!((tally.entries.len(), tally.unlisted), (MAX_ENTRIES, 5));
        assert_eq!(tally.entries[0].subject.chars().count(), MAX_CHARACTERS + 3);
    }
}
