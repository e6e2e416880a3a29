//! The manual's examples, run as the pages have them. Those that need a registry or an account are checked for their
//! commands and flags only.

mod common;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use chock_testkit::Need;
use common::{Ran, Rig, Scene, on, text};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn pages() -> Result<Vec<(PathBuf, String)>> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(root())?.chain(fs::read_dir(root().join("docs"))?) {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "md") {
            pages.push((path.clone(), fs::read_to_string(path)?));
        }
    }
    Ok(pages)
}

/// The page's first fenced block that has `words` in it.
fn example(page: &str, words: &str) -> Result<String> {
    let content = fs::read_to_string(root().join(page))?;
    let block = content.split("```").skip(1).step_by(2).find(|block| block.contains(words));
    let (_language, lines) = block.and_then(|block| block.split_once('\n')).with_context(|| format!("no {words}"))?;
    Ok(lines.into())
}

/// Returns what the script printed on either stream.
fn shell(scene: &Scene, script: &str) -> Result<String> {
    let programs = scene.executable.parent().context("no directory")?;
    let script = format!("exec 2>&1; PATH={}:$PATH\n{script}", text(programs));
    Ran::of(scene.host("sh").args(["-ec", &script]))?.ok()
}

fn checkout(scene: &Scene) -> Result<()> {
    scene.file("Makefile", "test:\n\techo passed >result\nclean:\n\trm -r src\n")?;
    scene.file("src/a", "content\n")?;
    scene.file(scene.home.join(".gitconfig"), "[user]\nname = Test\nemail = test@example.test\n")?;
    shell(scene, "git init -qb main; git add -A; git commit -qm First").map(drop)
}

fn the_readme_gets_a_user_running(scene: &Scene) -> Result<()> {
    checkout(scene)?;
    let lines = example("README.md", "chock doctor")?;
    // No test may reach a host that it did not start.
    let lines: Vec<_> = lines
        .lines()
        .filter(|line| line.starts_with("chock ") && !line.contains("--allow") && !line.contains("--image"))
        .collect();
    ensure!(shell(scene, &lines.join("\n"))?.contains("+passed"));
    ensure!(fs::read_to_string(scene.project.join("result"))? == "passed\n");
    Ok(())
}

fn getting_started_ends_where_it_began(scene: &Scene) -> Result<()> {
    checkout(scene)?;
    ensure!(shell(scene, &example("docs/getting-started.md", "chock undo")?)?.contains("applied 1 changed path"));
    ensure!(!scene.project.join("result").exists());
    Ok(())
}

fn a_server_answers_the_next_call(scene: &Scene) -> Result<()> {
    checkout(scene)?;
    let printed = shell(scene, &format!("trap 'chock rm dev' EXIT\n{}", example("docs/day.md", "--detach")?))?;
    ensure!(printed.contains("Makefile"), "{printed}");
    Ok(())
}

fn a_restore_undoes_a_call(scene: &Scene) -> Result<()> {
    checkout(scene)?;
    let lines = example("docs/checkpoints.md", "chock restore")?;
    let printed = shell(scene, &format!("trap 'chock rm --force dev' EXIT\n{lines}chock exec dev -- cat src/a"))?;
    ensure!(printed.contains("rm -r src\n") && printed.contains("content\n"), "{printed}");
    Ok(())
}

fn a_fork_is_applied(scene: &Scene) -> Result<()> {
    checkout(scene)?;
    shell(
        scene,
        &format!("trap 'chock rm --force base first second' EXIT\n{}", example("docs/checkpoints.md", "chock fork")?),
    )?;
    ensure!(fs::read_to_string(scene.project.join("src/a"))? == "better\n");
    Ok(())
}

fn a_pipeline_checks_its_log(scene: &Scene) -> Result<()> {
    checkout(scene)?;
    ensure!(shell(scene, &example("docs/audit-log.md", "--fail-on")?)?.contains("result  (create; write)"));
    Ok(())
}

fn transcripts_are_what_chock_prints(scene: &Scene) -> Result<()> {
    checkout(scene)?;
    for (page, words) in [("docs/workspace.md", "$ chock apply"), ("docs/audit-log.md", "$ chock why")] {
        let (shown, mut printed) = (example(page, words)?, String::new());
        for command in shown.lines().filter_map(|line| line.strip_prefix("$ ")) {
            printed += &format!("$ {command}\n{}", shell(scene, command)?);
        }
        ensure!(printed.replace(text(&scene.project), "/src/app") == shown, "{page} should have:\n{printed}");
    }
    Ok(())
}

fn policy_files_load(scene: &Scene) -> Result<()> {
    scene.directory(scene.home.join("datasets"))?;
    scene.directory(scene.top.join("shared-library"))?;
    for (page, words, key) in
        [("docs/policy.md", "version = 1", "datasets"), ("docs/network.md", "secret =", "API_KEY")]
    {
        scene.file("example.toml", example(page, words)?)?;
        ensure!(shell(scene, "CI=1 chock policy show --policy example.toml")?.contains(key), "{page}");
    }
    Ok(())
}

/// The words after each `chock` that starts a command, in a block or in a line of text.
fn command_lines(page: &str) -> impl Iterator<Item = Vec<&str>> {
    let code = page.split('`').skip(1).step_by(2).flat_map(|code| code.split(['\n', '|', '&', ';']));
    let commands = code.filter_map(|command| command.trim_start_matches([' ', '$']).strip_prefix("chock "));
    commands.map(|words| words.split_whitespace().take_while(|word| !["--", "#"].contains(word)).collect())
}

fn every_command_and_flag_exists(scene: &Scene) -> Result<()> {
    let mut helps = BTreeMap::new();
    for (path, page) in pages()? {
        for words in command_lines(&page) {
            let depth = if matches!(words.first(), Some(&("policy" | "image"))) { 2 } else { 1 };
            let names = words.iter().take(depth).take_while(|word| !word.starts_with('-'));
            let command = names.copied().collect::<Vec<_>>().join(" ");
            if !helps.contains_key(&command) {
                let help = shell(scene, &format!("chock {command} --help")).with_context(|| text(&path).to_owned())?;
                helps.insert(command.clone(), help);
            }
            let known: Vec<_> = helps[&command].split([' ', '\n', ',', '=', '[']).collect();
            for flag in words.iter().map(|word| word.trim_matches(['[', ']'])).filter(|word| word.starts_with("--")) {
                let flag = flag.split_once('=').map_or(flag, |(name, _)| name);
                ensure!(known.contains(&flag), "{}: `chock {command}` has no {flag}", text(&path));
            }
        }
    }
    ensure!(helps.len() > 20, "only found {:?}", helps.keys());
    Ok(())
}

fn every_link_leads_somewhere(_: &Scene) -> Result<()> {
    let anchor = |heading: &str| -> String {
        let kept =
            heading.trim_start_matches(['#', ' ']).chars().filter(|it| it.is_alphanumeric() || " -_".contains(*it));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    for (path, page) in pages()? {
        let links = page.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_section = |page: String| page.lines().any(|line| line.starts_with('#') && anchor(line) == section);
            let found =
                if section.is_empty() { target.exists() } else { fs::read_to_string(target).is_ok_and(has_section) };
            ensure!(found, "{}: {link} leads nowhere", text(&path));
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    let (native, needs) = (&[Rig::Native], &["git", "make", "curl", "python3"].map(Need::Program));
    let cases = [
        on(native, "the_readme_gets_a_user_running", needs, the_readme_gets_a_user_running),
        on(native, "getting_started_ends_where_it_began", needs, getting_started_ends_where_it_began),
        on(native, "a_server_answers_the_next_call", needs, a_server_answers_the_next_call),
        on(native, "a_restore_undoes_a_call", needs, a_restore_undoes_a_call),
        on(native, "a_fork_is_applied", needs, a_fork_is_applied),
        on(native, "a_pipeline_checks_its_log", needs, a_pipeline_checks_its_log),
        on(native, "transcripts_are_what_chock_prints", needs, transcripts_are_what_chock_prints),
        on(native, "policy_files_load", &[], policy_files_load),
        on(native, "every_command_and_flag_exists", &[], every_command_and_flag_exists),
        on(native, "every_link_leads_somewhere", &[], every_link_leads_somewhere),
    ];
    chock_testkit::run(cases.into_iter().flatten())
}
