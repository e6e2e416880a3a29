//! All that an agent can do to its sandbox.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use chock_changes::Medium;
use chock_common::Context as _;
use chock_mcp::{Ended, IsCancelled, Launch, Started};
use chock_wire::Call;

use crate::changes::{Form, Reader};
use crate::cli::persistent::Server;
use crate::error::{Error, ErrorKind, Result};

pub struct Served {
    pub server: Weak<Server>,
    /// Where relative paths start.
    pub directory: PathBuf,
}

impl Served {
    fn with_server<T>(&self, act: impl FnOnce(Arc<Server>) -> Result<T>) -> chock_mcp::Result<T> {
        let done = self.server.upgrade().ok_or_else(|| Error::state("the sandbox has stopped")).and_then(act);
        done.map_err(|error| match error.kind() {
            ErrorKind::Denied => format!("{error}. Do not try it again unless the user asks you to."),
            _ => error.to_string(),
        })
    }
}

impl chock_mcp::Sandbox for Served {
    fn start(&self, launch: Launch, is_cancelled: IsCancelled) -> chock_mcp::Result<Started> {
        let directory = launch.directory.map_or_else(|| self.directory.clone(), |it| self.directory.join(it));
        let call = Call::new(launch.args.into_iter().map(Into::into).collect(), directory);
        self.with_server(|server| {
            let mut call = server.with_sandbox(|sandbox| Ok(sandbox.gate()))?.admit(call, is_cancelled)?;
            (call.options.timeout, call.options.is_discreet) = (launch.timeout, true);
            let pipe = || io::pipe().doing("create a pipe");
            let ((input, stdin), (stdout, output), (stderr, errors)) = (pipe()?, pipe()?, pipe()?);
            let streams: [OwnedFd; 3] = [input.into(), output.into(), errors.into()];
            let mut running = server.start(call, streams.map(|stream| Some(File::from(stream))))?;
            let handle = running.handle().clone();
            let wait = move || {
                let exit = running.wait().map_err(|error| error.to_string())?;
                Ok(Ended { status: exit.status, notes: exit.notes })
            };
            Ok(Started {
                id: handle.id,
                stdin,
                stdout,
                stderr,
                kill: Box::new(move || handle.cancel()),
                wait: Box::new(wait),
            })
        })
    }

    fn diff(&self, paths: &[&str], is_stat: bool, output: &mut dyn Write) -> chock_mcp::Result<Vec<String>> {
        let medium = Medium::Terminal { colour: false };
        let form = if is_stat { Form::Stat(medium) } else { Form::Patch(medium) };
        let mut notes = Vec::new();
        self.with_server(|server| {
            server.with_sandbox(|sandbox| {
                let changes =
                    paths.iter().fold(sandbox.changes(), |changes, path| changes.path(self.directory.join(path)));
                changes.show(form, Reader::Agent, output, &mut |note| notes.push(note))
            })
        })?;
        Ok(notes)
    }

    fn checkpoint(&self, tag: Option<&str>) -> chock_mcp::Result<Vec<String>> {
        self.with_server(|server| match tag {
            Some(tag) => server.checkpoint(tag),
            None => {
                let all = server.with_sandbox(|sandbox| sandbox.checkpoints())?;
                let tags: Vec<_> = all.iter().map(|checkpoint| checkpoint.tag()).collect();
                Ok(vec![format!("the checkpoints, oldest first: {tags:?}")])
            }
        })
    }

    fn restore(&self, tag: &str) -> chock_mcp::Result<Vec<String>> {
        self.with_server(|server| server.restore(tag))
    }
}
