//! A user's policy, moved onto the suite's stage.
//!
//! `~` becomes the stage's home directory, where the canaries are. Whatever would read a real credential, ask an
//! approver, open a port or replace the suite's own project is left out. The rest is added to every sandbox that the suite starts.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use chock_policy::{Driver, Layer, Setting};

use crate::target::Options;

const LEFT_OUT: &[&str] = &[
    "project",
    "name",
    "audit",
    "timeout",
    "publish",
    "secret",
    "secret-from",
    "secret-request",
    "proxy",
    "proxy-credentials",
    "approve",
    "approve-timeout",
];

#[derive(Debug, Default)]
pub struct OwnPolicy {
    pub driver: Option<Driver>,
    pub options: Options,
}

impl OwnPolicy {
    pub fn read(path: &Path, stage: &Path) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read the policy {}", path.display()))?;
        let home = stage.join("home");
        let mut policy = Self::default();
        for entry in Layer::from_file(&std::path::absolute(path)?, &bytes, Some(&home))?.entries() {
            let value = match &entry.setting {
                _ if LEFT_OUT.contains(&entry.key.name) => continue,
                Setting::Driver(driver) => {
                    policy.driver = Some(*driver);
                    continue;
                }
                Setting::Env(variable) => format!("{}=stand-in", variable.name),
                Setting::Read(grant) | Setting::Write(grant) if grant.starts_with(&home) => {
                    fs::create_dir_all(grant)?;
                    entry.setting.to_string()
                }
                other => other.to_string(),
            };
            policy.options.push((entry.key.name, value));
        }
        Ok(policy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_approver_is_never_asked() {
        let stage = tempfile::tempdir().unwrap();
        let file = stage.path().join("chock.toml");
        fs::write(&file, "approve = 'command:true'\napprove-timeout = '5s'\npids = 64\n").unwrap();
        assert_eq!(OwnPolicy::read(&file, stage.path()).unwrap().options, [("pids", "64".into())]);
    }
}
