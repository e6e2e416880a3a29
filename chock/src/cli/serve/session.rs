//! Carrying out a client's requests.

use std::collections::HashMap;
use std::io::Seek;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use chock_common::{Context as _, lock};
use chock_wire::{Call, Terminal, WindowSize};

use super::hosting::Hosting;
use super::messages::{
    self, Answer, Choice, Chunk, Command, Create, Failure, FileAccess, Keys, Outcome, Request, Run, StreamId,
};
use super::streams::{Kind, Stream};
use crate::changes::Changes;
use crate::cli::caller::Steer;
use crate::connect::{GET, INNER_EXECUTABLE, PUT};
use crate::error::{Error, ErrorKind, Result};
use crate::files::unnamed_file;
use crate::policy::Policy;
use crate::protocol::{self, Grants, SHELL};

const MAX_STREAMS: usize = 16_384;

pub struct Session {
    pub hosting: Hosting,
    streams: Mutex<HashMap<StreamId, Arc<Stream>>>,
}

/// The part of a request that may take long.
pub type Work = Box<dyn FnOnce(&Session) -> Outcome + Send>;

fn later(work: impl FnOnce(&Session) -> Outcome + Send + 'static) -> Work {
    Box::new(work)
}

fn done(notes: Vec<String>) -> Answer {
    Answer::Done { notes }
}

fn with_user(call: Call, user: Option<String>) -> Result<Call> {
    let user = user.map(|user| user.parse()).transpose().map_err(|bad| Error::new(ErrorKind::Policy, bad))?;
    Ok(Call { user, ..call })
}

fn create(Create { policy, directory, secrets }: Create) -> Outcome<Work> {
    let mut builder = Policy::builder().for_a_client_in(directory);
    for (key, value) in messages::flags(policy)? {
        builder = if key == "policy" { builder.file(value) } else { builder.set(&key, value) };
    }
    Ok(later(|session| Ok(Answer::Opened(session.hosting.create(builder.load()?, secrets)?))))
}

fn grants(policy: Keys, directory: Option<PathBuf>) -> Outcome<protocol::Request> {
    let flags = messages::flags(policy)?;
    let passed = flags.iter().filter(|(key, _)| key == "env").map(|(_, variable)| variable.parse());
    let passed =
        passed.collect::<std::result::Result<Vec<_>, _>>().map_err(|bad| Error::new(ErrorKind::Policy, bad))?;
    let directory = directory.map_or_else(std::env::current_dir, Ok).doing("find the current directory")?;
    Ok(protocol::Request::Grant(Grants { variables: crate::plan::chosen_variables(&passed)?, flags, directory }))
}

impl Session {
    pub fn new(hosting: Hosting) -> Self {
        Self { hosting, streams: Mutex::default() }
    }

    fn open(&self, id: StreamId, make: impl FnOnce() -> Result<Stream>) -> Result<()> {
        let streams = lock(&self.streams);
        if streams.contains_key(&id) || streams.len() >= MAX_STREAMS {
            return Err(Error::state(format_args!("stream {id} is open already, or {MAX_STREAMS} are; close some")));
        }
        drop(streams);
        let stream = Arc::new(make()?);
        lock(&self.streams).insert(id, stream);
        Ok(())
    }

    fn stream(&self, id: StreamId) -> Result<Arc<Stream>> {
        lock(&self.streams).get(&id).cloned().ok_or_else(|| Error::state(format_args!("stream {id} is not open")))
    }

    fn read(&self, id: StreamId, gathers: bool) -> Outcome<Work> {
        let stream = self.stream(id)?;
        Ok(later(move |session| {
            let chunk = stream.read(gathers);
            if !chunk.as_ref().is_ok_and(|chunk| !chunk.last) {
                lock(&session.streams).remove(&id);
            }
            chunk.map(Answer::Chunk)
        }))
    }

    fn first_chunk(&self, id: StreamId, gathers: bool) -> Outcome<Work> {
        if gathers { self.read(id, true) } else { Ok(later(|_| Ok(Answer::Chunk(Chunk::default())))) }
    }

    fn run(&self, run: Run) -> Outcome<Work> {
        let args = match run.command {
            Command::Line(line) => vec![SHELL.into(), "-c".into(), line.into()],
            Command::Words(words) if words.is_empty() => {
                return Err(Failure::of_request(Failure::BAD_PARAMETERS, "the command is empty"));
            }
            Command::Words(words) => words.into_iter().map(Into::into).collect(),
        };
        let timeout = run.timeout.map(Duration::try_from_secs_f64).transpose();
        let timeout = timeout
            .map_err(|error| Failure::of_request(Failure::BAD_PARAMETERS, format!("the timeout is wrong: {error}")))?;
        let terminal = run.terminal.map(|(rows, columns)| Terminal {
            size: WindowSize { rows, columns },
            input: true,
            errors: true,
        });
        let environment = run.env.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let call = with_user(Call { environment, terminal, ..Call::new(args, run.cwd) }, run.user)?;
        self.open(run.stream, || {
            Stream::call(Kind::Command, &self.hosting.find(&run.sandbox)?, call, timeout, run.stdin)
        })?;
        self.first_chunk(run.stream, run.gather)
    }

    /// It is a call like any other, so it has the same view, log and approver.
    fn access(&self, action: &str, access: FileAccess) -> Outcome<Work> {
        let call =
            with_user(Call::new([INNER_EXECUTABLE, action, &access.path].map(Into::into).into(), ""), access.user)?;
        self.open(access.stream, || {
            Stream::call(Kind::FileAccess, &self.hosting.find(&access.sandbox)?, call, None, action == PUT)
        })?;
        self.first_chunk(access.stream, action == GET)
    }

    /// A call that has ended needs no steering, and a client cannot know that it has.
    fn steer(&self, id: StreamId, order: Steer) -> Work {
        _ = self.stream(id).map(|stream| stream.steer(order));
        later(|_| Ok(done(Vec::new())))
    }

    fn changes(&self, sandbox: &str, choice: Choice) -> Result<Changes<'static>> {
        let changes = Changes::new(self.hosting.find(sandbox)?, None).ignored(choice.ignored).held(choice.held);
        Ok(choice.paths.into_iter().fold(changes.skip_conflicts(choice.skip_conflicts), Changes::path))
    }

    fn diff(&self, sandbox: &str, id: StreamId, choice: Choice) -> Outcome {
        let mut patch = unnamed_file(&self.hosting.find(sandbox)?.path).doing("make room for the patch")?;
        let summary = self.changes(sandbox, choice)?.diff(std::io::BufWriter::new(&patch))?;
        patch.rewind().doing("read the patch")?;
        self.open(id, || Ok(Stream::of_file(patch)))?;
        Ok(summary.into())
    }

    /// Does at once whatever a later request may rely on, such as opening a call's stream, and returns the rest.
    pub fn begin(&self, request: Request) -> Outcome<Work> {
        let ask = |sandbox: String, request: protocol::Request| {
            later(move |session| Ok(done(protocol::notes_of(&session.hosting.find(&sandbox)?, &request)?)))
        };
        Ok(match request {
            Request::Hello {} => later(|session| {
                let key = crate::cli::audit::public_key(&session.hosting.home)?.to_string();
                Ok(Answer::Hello { protocol: messages::VERSION, version: env!("CARGO_PKG_VERSION"), key })
            }),
            Request::Create(wish) => create(wish)?,
            Request::Attach { sandbox, secrets } => {
                later(move |Self { hosting, .. }| Ok(Answer::Opened(hosting.attach(hosting.find(&sandbox)?, secrets)?)))
            }
            Request::Run(run) => self.run(run)?,
            Request::ReadFile(access) => self.access(GET, access)?,
            Request::WriteFile(access) => self.access(PUT, access)?,
            Request::Log { sandbox, stream, follow } => {
                self.open(stream, || Stream::log(self.hosting.find(&sandbox)?, follow))?;
                self.first_chunk(stream, false)?
            }
            Request::Read { stream, gather } => self.read(stream, gather)?,
            Request::Write { stream, data, end } => {
                let stream = self.stream(stream)?;
                later(move |_| Ok(stream.write(&data.0, end).map(|()| done(Vec::new()))?))
            }
            Request::Signal { stream, signal } => self.steer(stream, Steer::Signal(signal)),
            Request::Resize { stream, rows, columns } => {
                self.steer(stream, Steer::Resize(WindowSize { rows, columns }))
            }
            Request::Cancel { stream } => self.steer(stream, Steer::Cancel),
            Request::Close { stream } => {
                lock(&self.streams).remove(&stream).inspect(|stream| stream.close());
                later(|_| Ok(done(Vec::new())))
            }
            Request::Grant { sandbox, policy, directory } => ask(sandbox, grants(policy, directory)?),
            Request::Checkpoint { sandbox, tag } => ask(sandbox, protocol::Request::Checkpoint(tag)),
            Request::Restore { sandbox, tag } => ask(sandbox, protocol::Request::Restore(tag)),
            Request::Diff { sandbox, stream, choice } => later(move |session| session.diff(&sandbox, stream, choice)),
            Request::Apply { sandbox, choice } => {
                later(move |session| Ok(session.changes(&sandbox, choice)?.apply()?.into()))
            }
            Request::Undo { sandbox } => {
                later(move |session| Ok(session.changes(&sandbox, Choice::default())?.undo()?.into()))
            }
            Request::Fork { sandbox, count, tag } => later(move |Self { hosting, .. }| {
                let (forks, notes) = hosting.fork(&hosting.find(&sandbox)?, tag.as_deref(), count)?;
                Ok(Answer::Forks { forks, notes })
            }),
            Request::Verify { sandbox } => later(move |session| {
                let found = crate::cli::audit::verify_sandbox(session.hosting.find(&sandbox)?)?;
                Ok(Answer::Verdict {
                    status: format!("{:?}", found.status).to_lowercase(),
                    records: found.records,
                    reason: found.reason,
                })
            }),
            Request::Stop { sandbox } => {
                later(move |Self { hosting, .. }| Ok(done(hosting.stop(&hosting.find(&sandbox)?)?)))
            }
            Request::Release { sandbox } => {
                later(move |session| Ok(done(session.hosting.release(&sandbox.parse().map_err(Error::state)?)?)))
            }
            Request::Remove { sandbox, force } => {
                later(move |Self { hosting, .. }| Ok(done(hosting.remove(&hosting.find(&sandbox)?, force)?)))
            }
        })
    }
}
