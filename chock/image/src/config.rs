//! The guest kernel's configuration.
//!
//! The build appends it to `make tinyconfig`, and fails if a line did not take effect. Changing a setting means a new
//! build, of about 25 processor-minutes; changing a comment does not.

use std::collections::HashMap;

use crate::arch::Architecture;

const SOURCE: &str = include_str!("../../../guest/kernel.config");

impl Architecture {
    /// The lines that are added to the kernel's smallest configuration.
    pub fn kernel_configuration(self) -> String {
        let ours = |line: &'static str| match line.split_once(": ").map(|(name, rest)| (name.parse(), rest)) {
            Some((Ok(only), rest)) => (self == only).then_some(rest),
            _ => Some(line),
        };
        SOURCE.split_inclusive('\n').filter_map(ours).collect()
    }

    pub(crate) fn configuration_hash(self) -> String {
        hash(&self.kernel_configuration())
    }
}

/// Each line that sets or clears an option, with the option's name and its value.
fn settings(text: &str) -> impl Iterator<Item = (&str, &str, Option<&str>)> {
    text.lines().filter_map(|line| {
        if let Some(name) = line.strip_prefix("# CONFIG_").and_then(|rest| rest.strip_suffix(" is not set")) {
            return Some((line, name, None));
        }
        let (name, value) = line.strip_prefix("CONFIG_")?.split_once('=')?;
        Some((line, name, Some(value)))
    })
}

/// Covers the settings alone, so that rewording a comment costs nobody a kernel build.
fn hash(text: &str) -> String {
    let mut hasher = blake3::Hasher::new();
    for (line, ..) in settings(text) {
        hasher.update(line.as_bytes()).update(b"\n");
    }
    hasher.finalize().to_string()
}

/// The lines of `wanted` that `actual` does not honour. Kconfig drops an option in silence if its needs are unmet.
pub fn ignored_lines(wanted: &str, actual: &str) -> Vec<String> {
    let actual: HashMap<_, _> = settings(actual).filter_map(|(_, name, value)| Some((name, value?))).collect();
    settings(wanted)
        .filter(|(_, name, value)| actual.get(name).copied() != *value)
        .map(|(line, ..)| line.into())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_changed_or_forced_option_is_reported() {
        let wanted =
            "CONFIG_KEPT=y\nCONFIG_DROPPED=y\nCONFIG_N=4\n# CONFIG_FORCED is not set\n# CONFIG_GONE is not set";
        let actual = "CONFIG_KEPT=y\n# CONFIG_DROPPED is not set\nCONFIG_N=8\nCONFIG_FORCED=y\n";
        assert_eq!(ignored_lines(wanted, actual), ["CONFIG_DROPPED=y", "CONFIG_N=4", "# CONFIG_FORCED is not set"]);
    }

    #[test]
    fn the_hash_follows_settings_and_not_comments() {
        assert_eq!(hash("# Why.\nCONFIG_A=y\n"), hash("\nCONFIG_A=y\n# Because.\n"));
        assert_ne!(hash("CONFIG_A=y\n"), hash("CONFIG_A=y\n# CONFIG_B is not set\n"));
    }

    #[test]
    fn no_option_in_the_configuration_is_misspelt_into_a_comment() {
        for text in Architecture::ALL.map(Architecture::kernel_configuration) {
            assert_eq!(settings(&text).count(), text.lines().filter(|line| line.contains("CONFIG_")).count());
        }
    }
}
