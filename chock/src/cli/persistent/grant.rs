//! `chock grant`: more for a sandbox that runs.

use chock_common::Context as _;
use chock_policy::{Context, Layer, Name, Origin, Variable};

use crate::error::{Error, ErrorKind, Result};
use crate::home::Home;
use crate::plan::chosen_variables;
use crate::protocol::{Grants, Request};
use crate::state::Stored;

const KEYS: [&str; 6] = ["read", "write", "env", "allow", "deny", "resolve"];

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("grants").required(true).multiple(true))]
pub struct Grant {
    /// The sandbox
    name: Name,
    /// Let later calls read this file or directory
    #[arg(long, value_name = "PATH", group = "grants")]
    read: Vec<String>,
    /// Let later calls change this file or directory, live
    #[arg(long, value_name = "PATH", group = "grants")]
    write: Vec<String>,
    /// Set a variable for later calls, or pass on your own
    #[arg(long, value_name = "NAME[=VALUE]", group = "grants")]
    env: Vec<Variable>,
    /// Allow a host, at once
    #[arg(long, value_name = "RULE", group = "grants")]
    allow: Vec<String>,
    /// Refuse a host at once, and end its connections
    #[arg(long, value_name = "RULE", group = "grants")]
    deny: Vec<String>,
    /// Use this address for a name, at once
    #[arg(long, value_name = "NAME=ADDRESS", group = "grants")]
    resolve: Vec<String>,
}

/// The supervisor's side.
pub fn parse(grants: &Grants) -> Result<Layer> {
    let (mut layer, context) =
        (Layer::default(), Context { home: Home::find()?.user, directory: grants.directory.clone() });
    for (key, value) in &grants.flags {
        if !KEYS.contains(&key.as_str()) {
            return Err(Error::new(
                ErrorKind::Policy,
                format_args!("a running sandbox takes only {}, not {key:?}", KEYS.join(", ")),
            ));
        }
        layer.set(key, value, &context, Origin::flag(key))?;
    }
    Ok(layer)
}

impl Grant {
    pub fn perform(self) -> Result<u8> {
        let stored = Stored::open(&Home::find()?, &self.name)?;
        // The supervisor has the environment of the start, and the user means today's.
        let variables = chosen_variables(&self.env)?;
        let lists = [
            ("read", self.read),
            ("write", self.write),
            ("env", self.env.iter().map(Variable::to_string).collect()),
            ("allow", self.allow),
            ("deny", self.deny),
            ("resolve", self.resolve),
        ];
        let flags =
            lists.into_iter().flat_map(|(key, values)| values.into_iter().map(move |value| (key.into(), value)));
        let directory = std::env::current_dir().doing("find the current directory")?;
        super::checkpoint::ask(&stored, &Request::Grant(Grants { flags: flags.collect(), directory, variables }))
    }
}
