//! Making the sandbox's names and text safe to show.

use std::fmt::Write;

use chock_printable::can_mislead;

/// A file name as it is, or in the C-style quotes that git reads.
pub(crate) fn name(bytes: &[u8]) -> String {
    fn push_octal(quoted: &mut String, bytes: &[u8]) {
        for byte in bytes {
            let _ = write!(quoted, "\\{byte:03o}");
        }
    }
    let mut quoted = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '"' | '\\' | '\t' | '\n' => quoted.extend(character.escape_default()),
                _ if can_mislead(character) => push_octal(&mut quoted, character.encode_utf8(&mut [0; 4]).as_bytes()),
                _ => quoted.push(character),
            }
        }
        push_octal(&mut quoted, chunk.invalid());
    }
    let is_plain = quoted.len() == bytes.len() && !quoted.starts_with(' ') && !quoted.ends_with(' ');
    if is_plain { quoted } else { format!("\"{quoted}\"") }
}

/// One line of content, with everything that a terminal would act on or not show spelt out.
pub(crate) fn line(bytes: &[u8]) -> String {
    let mut shown = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if character != '\t' && can_mislead(character) {
                let _ = write!(shown, "<U+{:04X}>", u32::from(character));
            } else {
                shown.push(character);
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(shown, "<{byte:02X}>");
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_odd_names_are_quoted() {
        assert_eq!(name("src/naïve file.rs".as_bytes()), "src/naïve file.rs");
        assert_eq!(name(b"a\x1b[2J\n\"\xff"), r#""a\033[2J\n\"\377""#);
        assert_eq!(name("a\u{202e}b".as_bytes()), r#""a\342\200\256b""#);
        assert_eq!(name(b"a "), r#""a ""#);
    }

    #[test]
    fn content_cannot_drive_a_terminal() {
        assert_eq!(line(b"\tok\x1b[1A\r\xc2\x9b\xe2\x80\x8b\xff"), "\tok<U+001B>[1A<U+000D><U+009B><U+200B><FF>");
    }
}
