//! The file tools, with no sandbox around them.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::{Value, json};

struct Project(tempfile::TempDir);

impl Project {
    fn with(files: &[(&str, &[u8])]) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        for (name, content) in files {
            let path = project.0.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        project
    }

    fn tool(&self, name: &str, path: &str, mut arguments: Value) -> Result<String, String> {
        let top = format!("{}/", self.0.path().canonicalize().unwrap().display());
        arguments["path"] = path.into();
        let answer = chock_mcp::inside::perform(
            name,
            &format!("{top}{path}"),
            json!({ "project": top, "arguments": arguments }),
        );
        answer.map(|text| text.replace(&top, "")).map_err(|text| text.replace(&top, ""))
    }

    fn content(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }
}

#[test]
fn a_file_is_read_in_bounded_pages() {
    let long = "é".repeat(1 << 20) + "\nnext";
    let many = "a line of some length, over and over\n".repeat(5000);
    let project = Project::with(&[
        ("short", b"one\r\ntw\xffo\nthree"),
        ("long", long.as_bytes()),
        ("many", many.as_bytes()),
        ("empty", b""),
        ("binary", b"\0"),
    ]);
    let read = |path, arguments| project.tool("read_file", path, arguments);
    assert_eq!(read("short", json!({})).unwrap(), "1\tone\n2\ttw\u{fffd}o\n3\tthree\n");
    assert!(
        read("short", json!({ "offset": 2, "limit": 1 }))
            .unwrap()
            .ends_with("o\n[chock: there is more; read on with offset 3]")
    );
    assert_eq!(read("short", json!({ "offset": u64::MAX })).unwrap(), "[chock: the file has 3 lines]");
    assert_eq!(read("empty", json!({})).unwrap(), "[chock: the file has 0 lines]");
    assert!(read("long", json!({})).unwrap().ends_with("é [chock: the line goes on]\n2\tnext\n"));
    let page = read("many", json!({})).unwrap();
    assert!(page.len() < 50_000 && page.ends_with(&format!("offset {}]", page.lines().count())));
    assert!(read("binary", json!({})).unwrap_err().contains("not UTF-8 text"));
    assert!(read("", json!({})).unwrap_err().contains("use `list`"));
    rustix::fs::mkfifoat(rustix::fs::CWD, project.0.path().join("pipe"), rustix::fs::Mode::RWXU).unwrap();
    assert!(read("pipe", json!({})).unwrap_err().contains("not a regular file"));
}

#[test]
fn a_missing_path_is_told_from_one_that_leaves_the_project() {
    let project = Project::with(&[]);
    symlink("../no-such-place", project.0.path().join("link")).unwrap();
    assert_eq!(
        project.tool("read_file", "a/b", json!({})).unwrap_err(),
        "cannot read a/b: the sandbox has no such path"
    );
    for path in ["../no-such-place", "a/../../no-such-place", "link", "link/beneath"] {
        assert!(project.tool("read_file", path, json!({})).unwrap_err().contains("is not in the sandbox"), "{path}");
    }
}

#[test]
fn a_write_makes_directories_and_keeps_the_mode() {
    let project = Project::with(&[("script", b"a longer text")]);
    let script = project.0.path().join("script");
    fs::set_permissions(&script, fs::Permissions::from_mode(0o750)).unwrap();
    for (path, content) in
        [("new/deep/file", "text"), ("script", "short"), ("script", "now the longest"), ("script", "")]
    {
        project.tool("write_file", path, json!({ "content": content })).unwrap();
        assert_eq!(project.content(path), content.as_bytes());
    }
    assert_eq!(script.metadata().unwrap().permissions().mode() & 0o777, 0o750);
}

#[test]
fn an_edit_changes_exactly_what_it_names_or_nothing() {
    let edit = |before: &[u8], old: &str, new: &str, all: bool| {
        let project = Project::with(&[("file", before)]);
        let edited = project.tool("edit_file", "file", json!({ "old_text": old, "new_text": new, "replace_all": all }));
        assert!(edited.is_ok() || project.content("file") == before);
        edited.map(|_| project.content("file"))
    };
    assert_eq!(edit(b"\xff one two", "one", "1", false).unwrap(), b"\xff 1 two");
    assert_eq!(edit(b"a a a", "a", "aa", true).unwrap(), b"aa aa aa");
    assert_eq!(edit(b"a\r\nb\r\n", "a\nb", "c\nd", false).unwrap(), b"c\r\nd\r\n");
    assert_eq!(edit(b"a\r\nb\r\n", "b", "b\nc", false).unwrap(), b"a\r\nb\r\nc\r\n");
    assert_eq!(edit(b"a\r\nb\nc\n", "b\nc", "d\ne", false).unwrap(), b"a\r\nd\ne\n");
    for (before, old, words) in
        [("a a", "a", "more than once"), ("aaa", "aa", "more than once"), ("a", "b", "is not in"), ("a", "", "empty")]
    {
        assert!(edit(before.as_bytes(), old, "x", false).unwrap_err().contains(words), "{before} {old}");
    }
    assert!(edit(&[b'a'; 1000], "a", &"b".repeat(100_000), true).unwrap_err().contains("over 64 MiB"));
}

#[test]
fn listing_and_searching_leave_out_what_git_ignores() {
    let project = Project::with(&[
        (".git/config", b"needle"),
        (".gitignore", b"built\n"),
        ("built/out.rs", b"needle"),
        ("data.bin", b"needle\0"),
        ("src/a.rs", "one\nNeedle café\n".as_bytes()),
        ("src/b.txt", b"needle\r\n"),
    ]);
    symlink("src", project.0.path().join("link")).unwrap();
    let list = |path, arguments| project.tool("list", path, arguments).unwrap();
    assert_eq!(list("", json!({})), ".git/\n.gitignore\nbuilt/\ndata.bin\nlink -> src\nsrc/\n");
    assert_eq!(list("", json!({ "depth": 2 })), ".gitignore\ndata.bin\nlink -> src\nsrc/\nsrc/a.rs\nsrc/b.txt\n");
    assert_eq!([list("", json!({ "glob": "*.rs" })), list("", json!({ "glob": "./src/*.{rs,c}" }))], ["src/a.rs\n"; 2]);
    assert_eq!(list("link", json!({})), "link/a.rs\nlink/b.txt\n");

    let search = |path, arguments| project.tool("search", path, arguments);
    assert_eq!(search("", json!({ "pattern": "needle$" })).unwrap(), "src/b.txt:1:needle\n");
    let found = search("", json!({ "pattern": r"\bneedle\s\w+é", "ignore_case": true, "glob": "*.rs" }));
    assert_eq!(found.unwrap(), "src/a.rs:2:Needle café\n");
    assert_eq!(search("built/out.rs", json!({ "pattern": "n" })).unwrap(), "built/out.rs:1:needle\n");
    assert_eq!(search("", json!({ "pattern": "absent" })).unwrap(), "[chock: nothing found]\n");
    assert!(search("", json!({ "pattern": "(" })).unwrap_err().contains("unclosed group"));
    assert!(search("", json!({ "pattern": "a", "glob": "[" })).unwrap_err().contains("not a glob"));
    let huge = json!({ "glob": "?*".repeat(100_000) });
    assert!(project.tool("list", "", huge).unwrap_err().contains("too complex"));
}
