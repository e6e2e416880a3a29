//! `chock start`: it runs itself again as the sandbox's supervisor, and returns once that is ready.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use chock_common::Context as _;
use chock_policy::Name;

use super::server;
use crate::cli::options::Options;
use crate::cli::say;
use crate::error::{Error, Result};
use crate::exit::REFUSED;
use crate::home::Home;
use crate::sandbox::Sandbox;
use crate::state::Stored;

#[derive(Debug, clap::Args)]
pub struct Start {
    /// A new name, or that of a stopped sandbox, which starts again with its changes and, given no flags, its policy
    #[arg(id = "sandbox", value_name = "NAME")]
    sandbox: Name,
    #[command(flatten)]
    options: Options,
    /// Start again without the hides and denials of earlier starts
    #[arg(long)]
    reset_policy: bool,
    #[arg(long, hide = true)]
    supervise: bool,
    #[arg(long, hide = true, requires = "supervise")]
    restore: Option<String>,
}

impl Start {
    pub fn perform(self) -> Result<u8> {
        if self.supervise { server::serve(self.open()?) } else { launch(&self.sandbox, std::env::args_os().skip(2)) }
    }

    fn open(mut self) -> Result<Sandbox> {
        let home = Home::find()?;
        let has_flags = !self.options.builder.is_empty() || self.reset_policy;
        self.options.builder = self.options.builder.set("name", self.sandbox.as_str());
        let tag = self.restore.as_deref();
        match Stored::find(&home, &self.sandbox)? {
            Some(mut stored) if has_flags => {
                let mut policy = self.options.load()?;
                if !self.reset_policy {
                    policy.keep_restrictions_of(&stored.load_policy(home)?).into_iter().for_each(say);
                }
                Sandbox::resume(&policy, &mut stored, tag)
            }
            Some(mut stored) => Sandbox::resume(&stored.load_policy(home)?, &mut stored, tag),
            None => Sandbox::create(&self.options.load()?, true),
        }
    }
}

pub(super) fn is_running(name: &Name) -> String {
    format!("sandbox {name} is running; use it with `chock exec {name} -- COMMAND`")
}

/// Runs `chock start --supervise ARGUMENTS`, and returns once the sandbox is ready.
pub(super) fn launch(name: &Name, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<u8> {
    // The supervisor must not keep open whatever the caller's shell left here.
    chock_confine::sys::close_on_exec_from(3).doing("close inherited descriptors")?;
    let mut supervisor = Command::new(std::env::current_exe().doing("find chock's executable")?);
    supervisor.arg0("chock").args(["start", "--supervise"]).args(arguments).stdout(Stdio::piped());
    let mut supervisor = supervisor.spawn().doing("start the supervisor")?;
    let mut ready = Vec::new();
    supervisor
        .stdout
        .take()
        .map_or(Ok(0), |mut said| said.read_to_end(&mut ready))
        .doing("hear from the supervisor")?;
    if ready == server::READY {
        say(is_running(name));
        return Ok(0);
    }
    match supervisor.wait().doing("wait for the supervisor")? {
        // The supervisor has already printed why it refused to start.
        status if status.code() == Some(REFUSED.into()) => Ok(REFUSED),
        status => Err(Error::state(format_args!("the supervisor ended before the sandbox was ready: {status}"))),
    }
}
