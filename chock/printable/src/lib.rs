//! The characters that Chock never prints as they are. The log, the diff and the policy each spell them out in their own way.

#![deny(clippy::unwrap_used, clippy::panic, clippy::indexing_slicing)]

use std::borrow::Cow;

/// Whether the character drives a terminal, reorders its neighbours or takes no room.
pub fn can_mislead(character: char) -> bool {
    character.is_control()
        || matches!(character,
            '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{115f}' | '\u{1160}' | '\u{17b4}' | '\u{17b5}'
            | '\u{180b}'..='\u{180f}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}'
            | '\u{3164}' | '\u{fe00}'..='\u{fe0f}' | '\u{feff}' | '\u{ffa0}' | '\u{fff9}'..='\u{fffb}'
            | '\u{e0000}'..='\u{e0fff}')
}

pub fn is_printable_ascii(text: &str) -> bool {
    // With no early exit, this is vectorised.
    text.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'~'))
}

/// The same JSON value, with each character that could mislead a terminal's reader spelt as an escape.
pub fn printable_json(json: &str) -> Cow<'_, str> {
    if is_printable_ascii(json) {
        return json.into();
    }
    let mut safe = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            // Valid JSON has these only between values.
            '\n' => safe.push('\n'),
            '\t' | '\r' => safe.push(' '),
            _ if can_mislead(character) => {
                safe.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            }
            _ => safe.push(character),
        }
    }
    safe.into()
}
