//! What a model is told about its sandbox, so that it does not find the limits by trial.

use crate::policy::Policy;

const MAX_LISTED: usize = 30;

pub fn for_model(policy: &Policy, name: &str) -> String {
    let settings = &policy.settings;
    let granted = settings.to_json();
    let listed = |key: &str, label: &str| {
        let all: Vec<_> = granted[key].as_array()?.iter().filter_map(|value| value.as_str()).collect();
        let more = if all.len() > MAX_LISTED { " and more" } else { "" };
        (!all.is_empty()).then(|| format!("{label}: {}{more}.", all[..all.len().min(MAX_LISTED)].join(", ")))
    };
    let (project, directory) = (policy.project.display(), policy.directory.display());
    let changes = match settings.in_place() {
        true => "Changes go straight to the real project.".into(),
        false => format!(
            "Changes go to a copy. When you are done, tell the user to run `chock diff {name}`, then `chock apply {name}`."
        ),
    };
    let others = match settings.approver() {
        Some(_) => "Each call, and each host that is not listed, waits for the user's approval.",
        None => "No network host that is not listed can be reached.",
    };
    let lines = [
        Some(match !policy.has_project() {
            true => "These tools work in a sandbox that has no project. Relative paths start where commands do.".into(),
            false => format!(
                "These tools work in a sandbox that holds the project {project}. Relative paths start in {directory}."
            ),
        }),
        policy.has_project().then_some(changes),
        Some("/tmp and the home directory are the sandbox's own. The user's other files are not there.".into()),
        listed("read", "Also readable"),
        listed("write", "Also writable, on the real host"),
        listed("allow", "Allowed hosts"),
        listed("secret", "Variables that stand in for a secret, each in request headers to its host"),
        Some(others.into()),
        settings.timeout().map(|timeout| format!("No command runs for longer than {timeout}.")),
        Some(
            "No tool can change these rules. If something is refused, do not retry or work around it: tell the user."
                .into(),
        ),
    ];
    lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
}
