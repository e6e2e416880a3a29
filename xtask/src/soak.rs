//! The long form of the soak test. `cargo xtask test` runs the same cases with fewer calls and bytes.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::lab::{Lab, Program, host_runs_guests};
use crate::process::Run;
use crate::workspace::Workspace;

#[derive(clap::Args)]
pub struct Arguments {
    /// Run only the cases whose names contain this
    #[arg(default_value = "")]
    filter: String,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let workspace = Workspace::find()?;
    let words = [arguments.filter.as_str().into(), "--test-threads=1".into()];
    let mut has_run = false;
    for test in workspace.build_executables("test", &["soak".into()])? {
        for place in ["host", "lab"] {
            let variables = [("CHOCK_TEST_SOAK", "long"), ("CHOCK_TEST_SLOW", "1"), ("CHOCK_TEST_PLACE", place)];
            let command = || {
                let mut command = Command::new(&test.path);
                command.args(&words).envs(variables);
                command
            };
            if !command().arg("--list").read()?.contains(": test") {
                continue;
            } else if place == "lab" && !host_runs_guests() {
                let mut lab = Lab::new(&workspace);
                // An emulator needs a quarter of an hour for the gigabyte alone.
                lab.deadline *= 4;
                lab.environment.extend(variables.map(|(name, value)| (name.into(), value.into())));
                return lab.run(vec![Program::of(&test, &words)]);
            } else if place == "lab" {
                crate::image::ensure(workspace.architecture)?;
            }
            command().run()?;
            has_run = true;
        }
    }
    ensure!(has_run, "no case's name contains `{}`; leave the filter out to run them all", arguments.filter);
    Ok(0)
}
