//! Numbers and lists, as notes for the user spell them.

use std::fmt::Display;

/// How many items one line of a note names.
const SAMPLE: usize = 5;

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn sample(items: impl Iterator<Item = impl Display>) -> String {
    let mut items = items.map(|item| item.to_string());
    let shown = items.by_ref().take(SAMPLE).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        rest => format!("{shown} and {rest} more"),
    }
}
