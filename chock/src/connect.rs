//! `chock connect HOST:PORT`: a stream from the broker, on standard input and output. It runs inside a call.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use chock_common::Context as _;
use chock_common::lock;
use chock_policy::network::Destination;
use chock_relay::{GATEWAY, OWN_ADDRESS};
use chock_stream::{OPEN, Request};

use crate::copying::copy;
use crate::error::{Error, ErrorKind, Result};
use crate::exit::REFUSED;

pub const INNER_DIRECTORY: &str = "/.chock/bin";
/// The executable that started the sandbox, which may be a library user's.
pub const INNER_EXECUTABLE: &str = "/.chock/bin/chock";
/// The command that runs one of the MCP server's file tools.
pub const FILE_TOOL: &str = "tool";
/// The sandbox's side of `chock cp`, outwards and inwards.
pub const SEND: &str = "send";
pub const RECEIVE: &str = "receive";
/// One file's content, for `chock serve`.
pub const GET: &str = "get";
pub const PUT: &str = "put";

/// How long standard input may be silent, once the server has stopped sending, before the command ends.
const INPUT_PATIENCE: Duration = Duration::from_millis(500);

/// Inside a call, whatever program holds the library is `chock connect` or a file tool. Returns anywhere else.
pub fn take_over_inside() {
    let mut arguments = std::env::args_os();
    let is_named_so = arguments.next().is_some_and(|name| Path::new(&name).ends_with("chock"));
    if !is_named_so || !std::env::current_exe().is_ok_and(|path| path == Path::new(INNER_EXECUTABLE)) {
        return;
    }
    // Rust's runtime does this before `main`, and a broken pipe must be an error here too.
    _ = nix::sys::signal::SigSet::from(nix::sys::signal::Signal::SIGPIPE).thread_block();
    let arguments: Vec<_> = arguments.collect();
    let done = match arguments.as_slice() {
        [command, to] if command == "connect" => connect(&to.to_string_lossy()),
        [command, source, place] if command == SEND => crate::copying::send(source.as_ref(), place.as_ref()),
        [command, target, name] if command == RECEIVE => crate::copying::receive(target.as_ref(), name),
        [command, path] if command == GET => {
            crate::copying::exit_with_errno("read", path.as_ref(), crate::copying::get)
        }
        [command, path] if command == PUT => {
            crate::copying::exit_with_errno("write", path.as_ref(), crate::copying::put)
        }
        [command, name, path] if command == FILE_TOOL => {
            std::process::exit(chock_mcp::inside::main(&name.to_string_lossy(), &path.to_string_lossy()).into())
        }
        _ => Err(Error::state("inside a sandbox, the only command is `chock connect HOST:PORT`")),
    };
    let status = done.inspect_err(|error| _ = writeln!(io::stderr(), "chock: {error}")).map_or(REFUSED, |()| 0);
    std::process::exit(status.into());
}

pub fn connect(to: &str) -> Result<()> {
    let to: Destination = to.parse().map_err(|bad| Error::new(ErrorKind::Policy, bad))?;
    // Anywhere else, the gateway's address would be a real one.
    if UdpSocket::bind((OWN_ADDRESS, 0)).is_err() {
        return Err(Error::state(format_args!(
            "cannot connect to {to}: this is not a sandbox; run `chock run --allow {to} -- chock connect {to}`"
        )));
    }
    let mut broker = TcpStream::connect(GATEWAY).doing("reach the broker")?;
    broker.set_nodelay(true).doing("reach the broker")?;
    broker.write_all(&Request::Connect(to.clone()).to_bytes()).doing("reach the broker")?;
    let mut answer = [0];
    if broker.read_exact(&mut answer).is_err() || answer != [OPEN] {
        return Err(Error::in_layer("broker", format_args!("cannot connect to {to}: the broker ended the stream")));
    }
    // Rust's own standard streams buffer, and a protocol cannot wait for the end of a line.
    let unbuffered =
        |stream: &dyn AsFd| stream.as_fd().try_clone_to_owned().map(File::from).doing("copy a standard stream");
    let (input, output) = (unbuffered(&io::stdin())?, unbuffered(&io::stdout())?);
    let outbound = broker.try_clone().doing("copy a socket")?;
    // Held during each write, and holds the time at which the last one ended.
    let last_write = Arc::new(Mutex::new(Instant::now()));
    let written = Arc::clone(&last_write);
    let sender = std::thread::Builder::new().spawn(move || {
        _ = copy(&input, |bytes| {
            let mut written = lock(&written);
            (&outbound).write_all(bytes).map(|()| *written = Instant::now())
        });
        _ = outbound.shutdown(Shutdown::Write);
    });
    let sender = sender.doing("start a thread")?;
    match copy(&broker, |bytes| (&output).write_all(bytes)) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
        copied => copied.doing(format_args!("read from {to}"))?,
    }
    // A server that has stopped sending may still be reading, and nothing tells that from one that has closed.
    while !sender.is_finished() && last_write.lock().is_ok_and(|at| at.elapsed() < INPUT_PATIENCE) {
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
