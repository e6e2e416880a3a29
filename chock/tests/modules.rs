//! The crate's top-level modules depend on each other one way, in the order that the architecture states.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

const LIBRARY: &str = include_str!("../src/lib.rs");
const ARCHITECTURE: &str = include_str!("../../docs/architecture.md");

fn stated_order() -> Vec<&'static str> {
    let rows =
        ARCHITECTURE.lines().skip_while(|line| !line.starts_with("| Modules |")).map_while(|row| row.split('|').nth(1));
    rows.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect()
}

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| sources(entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty())
}

/// The first name of each path from `crate::`, outside comments.
fn first_names(source: &str) -> Vec<String> {
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n");
    let mut names = Vec::new();
    for rest in code.split("crate::").skip(1) {
        let group = rest.strip_prefix('{').and_then(|group| group.split(';').next());
        let mut depth = 0;
        let paths = group.unwrap_or(rest).split(|it| {
            depth += i32::from(it == '{') - i32::from(it == '}');
            it == ',' && depth == 0 && group.is_some()
        });
        names.extend(paths.filter_map(|path| words(path).next()).map(String::from));
    }
    names
}

/// The module that a name is, or that the library takes it from.
fn module_of(name: &str) -> &str {
    let mut exports = LIBRARY.lines().filter_map(|line| line.strip_prefix("pub use ")?.split_once("::"));
    exports.find(|(_, items)| words(items).any(|item| item == name)).map_or(name, |(module, _)| module)
}

#[test]
fn paths_are_found_in_groups_and_through_exports() {
    let names = first_names("use crate::{Sandbox, plan::{a, b}};\n// crate::cli\nfn f() { crate::state::g(x, y); }");
    assert_eq!(names.iter().map(|name| module_of(name)).collect::<Vec<_>>(), ["sandbox", "plan", "state"]);
}

#[test]
fn a_module_uses_only_those_after_it() {
    let order = stated_order();
    let declared =
        LIBRARY.lines().filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'));
    assert_eq!(declared.collect::<BTreeSet<_>>(), order.iter().copied().collect());
    for (rank, module) in order.iter().enumerate() {
        for file in sources(Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module)) {
            for name in first_names(&fs::read_to_string(&file).unwrap()) {
                assert!(
                    !order[..rank].contains(&module_of(&name)),
                    "{} uses crate::{name}, which is above it",
                    file.display()
                );
            }
        }
    }
}
