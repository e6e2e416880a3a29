//! `chock exec`: one more call in a sandbox that stays.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::path::PathBuf;

use chock_audit::Ending;
use chock_common::Context as _;
use chock_policy::{Name, Timeout, User, Variable};
use chock_wire::Call;
use serde_json::json;

use crate::cli::caller::Caller;
use crate::cli::say;
use crate::error::Result;
use crate::exit::{Exit, REFUSED};
use crate::home::Home;
use crate::plan::chosen_variables;
use crate::protocol::{self, Reply, Request};
use crate::state::Stored;

const RESULT_VERSION: u32 = 1;

#[derive(Debug, clap::Args)]
pub struct Exec {
    /// The sandbox
    name: Name,
    /// Leave the call running, print its number, and keep its output in a file
    #[arg(long)]
    detach: bool,
    /// Set a variable for this call, or pass on your own
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<Variable>,
    /// Start in this directory of the sandbox
    #[arg(long, value_name = "DIRECTORY")]
    cwd: Option<PathBuf>,
    /// Run as this user, in a sandbox that has an image or was started with `--user`
    #[arg(long, value_name = "USER[:GROUP]")]
    user: Option<User>,
    /// End the call after this long; it cannot extend the policy's limit
    #[arg(long, value_name = "TIME")]
    timeout: Option<Timeout>,
    /// Write how the call ended to this file, as JSON
    #[arg(long, value_name = "FILE", conflicts_with = "detach")]
    result: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn describe(ended: &Result<Exit>) -> serde_json::Value {
    let (status, signal, reason, notes) = match ended {
        Ok(exit) => (exit.status, exit.signal, exit.reason, exit.notes.clone()),
        Err(error) => (REFUSED, None, Ending::Error, vec![error.to_string()]),
    };
    json!({ "version": RESULT_VERSION, "status": status, "signal": signal, "reason": reason, "notes": notes })
}

impl Exec {
    pub fn perform(self) -> Result<u8> {
        if self.detach {
            return self.detach();
        }
        // It is made first, so that a bad path stops the call, and an old result is never taken for this one's.
        let result =
            self.result.as_ref().map(|path| File::create(path).doing_to("create", path.display())).transpose()?;
        let ended = self.attach();
        if let Some(mut file) = result {
            writeln!(file, "{}", describe(&ended)).doing("write the result")?;
        }
        let exit = ended?;
        exit.notes().iter().for_each(say);
        Ok(exit.status())
    }

    fn directory(&self, stored: &Stored) -> PathBuf {
        let usual = stored.start_directory();
        self.cwd.as_ref().map_or_else(|| usual.clone(), |chosen| usual.join(chosen))
    }

    fn attach(&self) -> Result<Exit> {
        let stored = Stored::open(&Home::find()?, &self.name)?;
        let (variables, stream) = (chosen_variables(&self.env)?, protocol::connect(&stored)?);
        let mut caller = Caller::attach()?;
        let streams: Vec<_> = caller.stdio()?.into_iter().flatten().collect();
        let mut call = caller.call(self.command.clone(), &self.directory(&stored));
        call.environment.extend(variables);
        call.user.clone_from(&self.user);
        let request = Request::Attach(call, self.timeout.map(Timeout::duration));
        protocol::ask(&stream, &request, &streams.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
        drop(streams);
        // Most calls get no signal, and then need no thread to pass one on.
        let reply = if caller.is_left_alone_until(&stream) {
            protocol::reply(&stream)
        } else {
            let steering = stream.try_clone().doing("copy a socket")?;
            caller.steer_until(move |order| _ = protocol::send(&steering, &order), || protocol::reply(&stream))
        };
        match reply? {
            Reply::Ended(exit) => Ok(exit),
            _ => Err(protocol::unexpected()),
        }
    }

    fn detach(&self) -> Result<u8> {
        let (name, stored) = (&self.name, Stored::open(&Home::find()?, &self.name)?);
        let (environment, directory) = (chosen_variables(&self.env)?, self.directory(&stored));
        let call = Call { environment, user: self.user.clone(), ..Call::new(self.command.clone(), directory) };
        let request = Request::Detach(call, self.timeout.map(Timeout::duration));
        let Reply::Detached { id, output } = protocol::exchange(&stored, &request)? else {
            return Err(protocol::unexpected());
        };
        say(format_args!("call {id} writes to {}; `chock stop {name} --call {id}` ends it", output.display()));
        crate::cli::table::print(format_args!("{id}\n")).map(|()| 0)
    }
}
