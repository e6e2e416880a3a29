//! `chock mcp`: the supervisor of a sandbox that stays, which also serves an agent on its standard streams.

mod instructions;
mod served;

use std::sync::mpsc;

use chock_common::Context as _;
use chock_mcp::Setting;
use rustix::process::{Signal, getpid, kill_process};

use self::served::Served;
use super::options::Options;
use super::persistent;
use crate::connect::{FILE_TOOL, INNER_EXECUTABLE};
use crate::error::Result;
use crate::policy::Policy;
use crate::sandbox::Sandbox;
use crate::state::Stored;

#[derive(Debug, clap::Args)]
#[command(after_help = "With --name, a sandbox of that name that has stopped starts again with its changes.")]
pub struct Mcp {
    #[command(flatten)]
    options: Options,
}

fn open(policy: &mut Policy) -> Result<Sandbox> {
    let Some(name) = policy.settings.name() else { return Sandbox::start(policy) };
    match Stored::find(&policy.home, name)? {
        Some(mut stored) => {
            let earlier = stored.load_policy(policy.home.clone())?;
            policy.keep_restrictions_of(&earlier).into_iter().for_each(super::say);
            Sandbox::resume(policy, &mut stored, None)
        }
        None => Sandbox::create(policy, true),
    }
}

impl Mcp {
    pub fn perform(self) -> Result<u8> {
        let mut policy = self.options.load()?;
        let sandbox = open(&mut policy)?;
        super::say(format_args!("serving sandbox {} over MCP on standard input and output", sandbox.name()));
        policy.directory = sandbox.directory().into();
        let setting = Setting {
            project: policy.project.clone(),
            instructions: instructions::for_model(&policy, sandbox.name()),
            shell: sandbox.shell().into(),
            file_tool: vec![INNER_EXECUTABLE.into(), FILE_TOOL.into()],
        };
        let (report, outcome) = mpsc::channel();
        persistent::supervise(sandbox, |server| {
            let served = Served { server, directory: policy.directory.clone() };
            let serve = move || {
                _ = report.send(chock_mcp::serve(Box::new(served), setting));
                // As `chock stop` does.
                _ = kill_process(getpid(), Signal::TERM);
            };
            crate::background::spawn("chock-mcp", serve).map(drop)
        })?;
        Ok(outcome.try_recv().unwrap_or(Ok(())).doing("serve the MCP client").map(|()| 0)?)
    }
}
