//! Names that the sandbox chose: any bytes, written so that they are safe to print and can be read back exactly.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::FromStr;

use chock_printable::can_mislead;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A byte string.
///
/// Its written form, in the log and from `Display`, is the text itself except that a backslash is doubled, a newline
/// and a tab are `\n` and `\t`, and each byte of any other control character, invisible character or invalid UTF-8 is
/// `\xNN`.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Text(Vec<u8>);

impl Text {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    /// The written form.
    pub fn escaped(&self) -> Cow<'_, str> {
        let is_plain = self.0.iter().all(|byte| matches!(byte, b' '..=b'~') && *byte != b'\\');
        match str::from_utf8(&self.0) {
            Ok(text) if is_plain => Cow::Borrowed(text),
            _ => Cow::Owned(escape(&self.0)),
        }
    }
}

fn escape(bytes: &[u8]) -> String {
    fn push_hex(out: &mut String, bytes: &[u8]) {
        for byte in bytes {
            let _infallible = write!(out, "\\x{byte:02x}");
        }
    }
    let mut out = String::with_capacity(bytes.len() + 8);
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\\' => out.push_str("\\\\"),
                '\n' => out.push_str("\\n"),
                '\t' => out.push_str("\\t"),
                _ if can_mislead(character) => push_hex(&mut out, character.encode_utf8(&mut [0; 4]).as_bytes()),
                _ => out.push(character),
            }
        }
        push_hex(&mut out, chunk.invalid());
    }
    out
}

#[derive(Debug, thiserror::Error)]
#[error(r"a backslash must start `\\`, `\n`, `\t` or `\xNN`")]
pub struct BadEscape;

/// Reads the written form.
impl FromStr for Text {
    type Err = BadEscape;

    fn from_str(mut written: &str) -> Result<Self, BadEscape> {
        let mut bytes = Vec::with_capacity(written.len());
        while let Some((plain, escape)) = written.split_once('\\') {
            bytes.extend_from_slice(plain.as_bytes());
            let digit = |digit: &u8| char::from(*digit).to_digit(16).and_then(|value| u8::try_from(value).ok());
            let (byte, length) = match escape.as_bytes() {
                [b'\\', ..] => (b'\\', 1),
                [b'n', ..] => (b'\n', 1),
                [b't', ..] => (b'\t', 1),
                [b'x', high, low, ..] => (digit(high).ok_or(BadEscape)? << 4 | digit(low).ok_or(BadEscape)?, 3),
                _ => return Err(BadEscape),
            };
            bytes.push(byte);
            written = escape.get(length..).ok_or(BadEscape)?;
        }
        bytes.extend_from_slice(written.as_bytes());
        Ok(Self(bytes))
    }
}

impl fmt::Display for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.escaped())
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "\"{self}\"")
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.escaped())
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl From<Vec<u8>> for Text {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl From<&[u8]> for Text {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }
}

impl From<String> for Text {
    fn from(text: String) -> Self {
        Self(text.into_bytes())
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}

impl From<&OsStr> for Text {
    fn from(text: &OsStr) -> Self {
        text.as_bytes().into()
    }
}

impl From<&Path> for Text {
    fn from(path: &Path) -> Self {
        path.as_os_str().into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn hostile_bytes_are_spelled_out_and_ordinary_text_is_kept() {
        let text = Text::from(&b"caf\xc3\xa9 \\x41\n\x1b[2J\xff\xe2\x80\xae"[..]);
        assert_eq!(text.to_string(), r"café \\x41\n\x1b[2J\xff\xe2\x80\xae");
    }

    #[test]
    fn variation_selectors_and_invisible_vowels_are_spelled_out() {
        assert!(Text::from("\u{fe00}\u{fe0f}\u{17b4}\u{17b5}\u{180b}\u{180d}").to_string().is_ascii());
    }

    #[test]
    fn a_broken_escape_is_refused() {
        for written in ["\\", r"\q", r"\x4", r"\x+f", r"\xé"] {
            assert!(written.parse::<Text>().is_err(), "{written}");
        }
    }

    proptest! {
        #[test]
        fn any_bytes_come_back(bytes in prop_oneof![any::<Vec<u8>>(), "[\\\\xnt0-9\\n\\PC]*".prop_map(String::into_bytes)]) {
            let text = Text::from(bytes);
            prop_assert!(!text.to_string().chars().any(can_mislead));
            prop_assert_eq!(serde_json::from_str::<Text>(&serde_json::to_string(&text)?)?, text);
        }
    }
}
