//! The policy's flags, made from the same table as the keys of `chock.toml`.

use std::ffi::OsString;
use std::path::PathBuf;

use chock_policy::{KEYS, Shape};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};

use super::say;
use crate::error::Result;
use crate::policy::{Policy, PolicyBuilder};

const FILE: &str = "policy";

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub builder: PolicyBuilder,
}

impl Options {
    /// Loads the policy, and tells the user what was left out of it.
    pub fn load(self) -> Result<Policy> {
        let policy = self.builder.load()?;
        policy.warnings().iter().for_each(say);
        Ok(Policy { progress: chock_oci::Progress::Shown, ..policy })
    }
}

impl Args for Options {
    fn augment_args(command: Command) -> Command {
        let file = Arg::new(FILE).long(FILE).value_name("FILE").value_parser(value_parser!(PathBuf));
        let flags = KEYS.iter().map(|key| {
            let flag = Arg::new(key.name).long(key.name).value_name(key.placeholder).help(key.help);
            let flag = flag.action(ArgAction::Append).value_parser(value_parser!(OsString));
            match key.shape {
                Shape::Switch => flag.num_args(0..=1).require_equals(true).default_missing_value("true"),
                Shape::Choice(words) => flag.help(format!("{} [{}]", key.help, words.join(", "))),
                Shape::Text | Shape::Number | Shape::List => flag,
            }
        });
        let all = [file.help("Use this file in place of the project's chock.toml")].into_iter().chain(flags);
        command.args(all.map(|flag| flag.help_heading("Policy (each is also a key of chock.toml)")))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Options {
    fn from_arg_matches(matches: &ArgMatches) -> std::result::Result<Self, clap::Error> {
        let mut builder = Policy::builder();
        for key in KEYS {
            for value in matches.get_many::<OsString>(key.name).into_iter().flatten() {
                builder = builder.set(key.name, value);
            }
        }
        if let Some(file) = matches.get_one::<PathBuf>(FILE) {
            builder = builder.file(file);
        }
        Ok(Self { builder })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> std::result::Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|options| *self = options)
    }
}
