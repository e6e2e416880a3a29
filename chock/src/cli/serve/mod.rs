//! `chock serve`: many sandboxes for one client, which speaks JSON-RPC on the standard streams.

mod hosting;
mod messages;
mod session;
mod streams;
mod transport;

use std::io::{self, BufReader};
use std::sync::Arc;

use chock_common::Context as _;
use nix::sys::signal::SigSet;
use rustix::process::{Signal, getpid, kill_process};

use self::hosting::Hosting;
use self::session::Session;
use super::{persistent, table};
use crate::error::{Error, Result};
use crate::home::Home;

/// Each has a thread.
const MAX_REQUESTS: usize = 16_384;
const BUFFER_BYTES: usize = 256 << 10;

#[derive(Debug, clap::Args)]
pub struct Serve {
    /// Print the protocol's JSON Schema
    #[arg(long)]
    schema: bool,
}

fn attend(session: &Arc<Session>) -> io::Result<()> {
    let mut input = BufReader::with_capacity(BUFFER_BYTES, io::stdin().lock());
    while let Some((id, request)) = transport::receive(&mut input)? {
        let too_many = || Error::state(format_args!("{MAX_REQUESTS} requests are open; wait for an answer"));
        if Arc::strong_count(session) > MAX_REQUESTS {
            transport::answer(id.as_ref(), &Err(too_many().into()));
            continue;
        }
        // A failure is answered on a thread too. This one must go on reading while the client is busy writing.
        let (work, session, own_id) =
            (request.and_then(|request| session.begin(request)), Arc::clone(session), id.clone());
        let finish = move || transport::answer(own_id.as_ref(), &work.and_then(|work| work(&session)));
        if let Err(error) = std::thread::Builder::new().spawn(finish).doing("start a thread") {
            transport::answer(id.as_ref(), &Err(error.into()));
        }
    }
    Ok(())
}

impl Serve {
    pub fn perform(self) -> Result<u8> {
        if self.schema {
            return table::print(format_args!("{:#}\n", messages::schema())).map(|()| 0);
        }
        let ending: SigSet = persistent::ENDING.into_iter().collect();
        ending.thread_block().doing("listen for signals")?;
        chock_confine::rlimits::raise_open_files()?;
        let session = Arc::new(Session::new(Hosting::new(Home::find()?)));
        let attended = Arc::clone(&session);
        crate::background::spawn("chock-serve", move || {
            _ = attend(&attended).doing("read a request").inspect_err(|error| super::say(error));
            _ = kill_process(getpid(), Signal::TERM);
        })?;
        ending.wait().doing("wait for a signal")?;
        session.hosting.release_all();
        Ok(0)
    }
}
