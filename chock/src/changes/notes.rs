//! Lists of changes, short enough for a person to read.

use chock_changes::Change;

use super::Say;
use crate::text::count;

/// A sandbox can make any number of changes.
const MAX_LISTED: usize = 50;

pub fn list(lines: impl IntoIterator<Item = String>, say: Say) {
    let mut lines = lines.into_iter();
    lines.by_ref().take(MAX_LISTED).for_each(&mut *say);
    if let rest @ 1.. = lines.count() {
        say(format!("and {rest} more; `chock diff --stat` lists them all"));
    }
}

/// Lists held changes, with a held directory as one line.
pub fn list_held(held: &[&Change], say: Say) {
    let same_root = |one: &&Change, other: &&Change| one.hold == other.hold;
    let lines = held.chunk_by(same_root).filter_map(|group| {
        let (first, hold) = group.first().and_then(|first| Some((first, first.hold.as_ref()?)))?;
        let reason = hold.risk.reason();
        Some(match group.len() {
            1 => format!("held back {} ({reason})", first.path),
            2..=4 => format!(
                "held back {} ({reason})",
                group.iter().map(|it| it.path.to_string()).collect::<Vec<_>>().join(", ")
            ),
            number => format!("held back {} in {} ({reason})", count(number, "path"), hold.root),
        })
    });
    list(lines, say);
}
