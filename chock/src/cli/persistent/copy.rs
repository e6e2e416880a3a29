//! `chock cp`. The sandbox's side is a call like any other, so it has the same view, log and approver.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use chock_changes::{RelativePath, transfer};
use chock_common::Context as _;
use chock_policy::Name;
use chock_wire::Call;

use crate::cli::say;
use crate::connect::{INNER_EXECUTABLE, RECEIVE, SEND};
use crate::copying::destination;
use crate::error::{Error, Result};
use crate::exit::REFUSED;
use crate::files::unnamed_file;
use crate::home::{Home, resolve};
use crate::protocol::{self, Reply, Request};
use crate::state::Stored;

#[derive(Debug, clap::Args)]
pub struct Copy {
    /// A file or directory; one in a sandbox is written NAME:PATH
    source: OsString,
    /// Its new name, or a directory to put it in
    target: OsString,
}

/// A host path with a colon in its first part is written with `./` in front, which no sandbox's name has.
fn in_sandbox(word: &OsStr) -> Option<(Name, &Path)> {
    let mut parts = word.as_bytes().splitn(2, |byte| *byte == b':');
    let (name, path) = (parts.next()?, parts.next()?);
    Some((
        str::from_utf8(name).ok()?.parse().ok()?,
        Path::new(if path.is_empty() { ".".as_ref() } else { OsStr::from_bytes(path) }),
    ))
}

fn start(stored: &Stored, words: [&OsStr; 3], input: BorrowedFd<'_>, output: BorrowedFd<'_>) -> Result<UnixStream> {
    let args = [INNER_EXECUTABLE.as_ref()].into_iter().chain(words).map(OsString::from).collect();
    let call = Call::new(args, stored.start_directory());
    let stream = protocol::connect(stored)?;
    protocol::ask(&stream, &Request::Attach(call, None), &[input, output, io::stderr().as_fd()])?;
    Ok(stream)
}

/// Whether the call succeeded. If not, it has said why.
fn finish(stream: &UnixStream) -> Result<bool> {
    let Reply::Ended(exit) = protocol::reply(stream)? else { return Err(protocol::unexpected()) };
    exit.notes().iter().for_each(say);
    Ok(exit.success())
}

/// The last part of a path as it was typed. Like `cp`, this takes `.`, `..` and `/` to mean what is in the directory.
fn last_name(path: &Path) -> &OsStr {
    let typed = path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').find(|part| !part.is_empty());
    OsStr::from_bytes(typed.filter(|name| *name != b"..").unwrap_or(b"."))
}

fn inwards(source: &Path, stored: &Stored, target: &Path) -> Result<bool> {
    let real = source.canonicalize().doing_to("open", source.display())?;
    let (reader, writer) = io::pipe().doing("create a pipe")?;
    let stream =
        start(stored, [RECEIVE.as_ref(), target.as_ref(), last_name(source)], reader.as_fd(), io::stderr().as_fd())?;
    drop(reader);
    let sent = transfer::send(&real, &RelativePath::ROOT.join(transfer::ANY_NAME)?, writer);
    let has_succeeded = finish(&stream)?;
    sent?.iter().for_each(say);
    Ok(has_succeeded)
}

fn outwards(stored: &Stored, source: &Path, target: &Path) -> Result<bool> {
    let target = destination(target, last_name(source))?;
    let (directory, project) = (resolve(target.parent().unwrap_or(&target)), &stored.record.project);
    let target = directory.join(last_name(&target));
    // In the project, its hooks and settings say which files run by themselves.
    let top = if target.starts_with(project) { project } else { &directory };
    let place = RelativePath::within(top, &target);
    let place = place.ok_or_else(|| Error::state("the target's path is too long; choose a shorter one"))?;

    let limit = stored.load_policy(Home::find()?)?.settings.disk().value;
    let (reader, writer) = io::pipe().doing("create a pipe")?;
    let no_input = File::open("/dev/null").doing("open /dev/null")?;
    let stream =
        start(stored, [SEND.as_ref(), source.as_ref(), place.as_path().as_ref()], no_input.as_fd(), writer.as_fd())?;
    drop(writer);
    let mut received = unnamed_file(&stored.path).doing("make room for the copy")?;
    if io::copy(&mut reader.take(limit.bytes()), &mut received).doing("take the copy")? == limit.bytes() {
        return Err(Error::state(format_args!(
            "the copy is over the sandbox's disk limit of {limit}; copy it in parts"
        )));
    }
    if !finish(&stream)? {
        return Ok(false);
    }
    transfer::receive_from_sandbox(received, top, &place)?.iter().for_each(say);
    Ok(true)
}

impl Copy {
    pub fn perform(self) -> Result<u8> {
        let home = Home::find()?;
        let has_succeeded = match (in_sandbox(&self.source), in_sandbox(&self.target)) {
            (None, Some((name, target))) => inwards(self.source.as_ref(), &Stored::open(&home, &name)?, target)?,
            (Some((name, source)), None) => outwards(&Stored::open(&home, &name)?, source, self.target.as_ref())?,
            _ => {
                return Err(Error::state(
                    "exactly one of the two paths must be in a sandbox; write that one as NAME:PATH",
                ));
            }
        };
        Ok(if has_succeeded { 0 } else { REFUSED })
    }
}
