//! Quoting a file that came with a project, without letting it drive the terminal.

fn acts(character: char) -> bool {
    chock_printable::can_mislead(character) && !"\n\t".contains(character)
}

/// Spells out controls, invisible characters and changes of direction, as TOML does within double quotes.
pub(crate) fn inert(text: &str) -> String {
    let spell = |character: char| match u32::from(character) {
        _ if !acts(character) => character.into(),
        code @ ..=0xffff => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    };
    text.chars().map(spell).collect()
}

/// A TOML string that is safe to print.
pub(crate) fn quoted(text: &str) -> String {
    // Left to itself, toml would write some of them raw, or in quotes that know no escapes.
    if text.contains(acts) {
        inert(&serde_json::Value::from(text).to_string())
    } else {
        toml::Value::from(text).to_string()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn invisible_characters_are_spelt_out_and_read_back() {
        let text = "a\u{200b}\u{fe0f}\u{e0041}\u{1b}\u{7f}\n\"\\";
        let quoted = super::quoted(text);
        assert!(quoted.is_ascii(), "{quoted}");
        assert_eq!(quoted.parse::<toml::Value>().unwrap().as_str(), Some(text));
    }
}
