//! Keeps what the supervisor runs or reads on the host out of the calls' reach.

use std::path::{Path, PathBuf};

use chock_policy::network::{SecretFrom, Source};
use chock_policy::plan::{Class, Content};
use chock_policy::{Approver, Context, Origin, Setting};

use crate::error::Result;
use crate::home::resolve;
use crate::policy::Policy;
use crate::root::Root;

pub fn check(policy: &Policy, root: &Root) -> Result<()> {
    let context = Context { home: policy.home.user.clone(), directory: "/".into() };
    if let Some((Approver::Command(line), origin)) = policy.settings.approver() {
        check_command(line, "the approver", &context, root, origin)?;
    }
    for entry in policy.settings.entries() {
        if let Setting::SecretFrom(SecretFrom { source, .. }) | Setting::ProxyCredentials(source) = &entry.setting {
            match source {
                Source::Command(line) => check_command(line, "the secret's command", &context, root, &entry.origin)?,
                Source::File(path) => check_secret_file(path, root, &entry.origin)?,
                Source::Env(_) => {}
            }
        }
    }
    Ok(())
}

/// A call that could rewrite a command of the host's would run there. This finds the paths that the line spells out.
fn check_command(line: &str, user: &str, context: &Context, root: &Root, origin: &Origin) -> Result<()> {
    let words = line.split(|character: char| character.is_whitespace() || "\"'=;|&<>()`".contains(character));
    let quoted = line.split(['"', '\'']);
    let named = quoted.chain(words).filter_map(|word| context.path(word).ok());
    let is_live =
        |path: &PathBuf| matches!(root.holder(path), Some(Content::Writable(source)) if source.class == Class::Granted);
    match named.flat_map(|path| [resolve(&path), path]).find(is_live) {
        None => Ok(()),
        Some(path) => {
            let cause = format!("calls could change {}, which {user} uses", path.display());
            Err(origin.error(cause, "move it out of every `write` grant, and of a project that is in place").into())
        }
    }
}

/// A secret that calls could read from its file would be no secret. A real copy shows what its target holds.
fn check_secret_file(path: &Path, root: &Root, origin: &Origin) -> Result<()> {
    let Ok(real) = path.canonicalize() else { return Ok(()) };
    let mut shown = root.iter().filter_map(|(target, content, _)| Some([target, &content.source()?.path])).flatten();
    if shown.any(|shown| real.starts_with(shown)) {
        let cause = format!("the sandbox could read the secret's file {}", real.display());
        return Err(origin.error(cause, "move it out of the project and of every grant").into());
    }
    Ok(())
}
