//! The sandbox's side of `chock cp`, and of the file streams of `chock serve`. It runs inside a call, with the files on its standard input or output.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use chock_changes::{RelativePath, transfer};
use chock_common::Context as _;

use crate::error::{Error, Result};
use crate::exit::REFUSED;
use crate::files::unnamed_file;
use crate::home::resolve;

fn beneath_root(path: &Path) -> Result<RelativePath> {
    RelativePath::within("/".as_ref(), &Path::new("/").join(path))
        .ok_or_else(|| Error::state("the path is too long; choose a shorter one"))
}

/// `place` is where the host will put it.
pub fn send(source: &Path, place: &Path) -> Result<()> {
    let real = source.canonicalize().doing_to("open", source.display())?;
    transfer::send(&real, &beneath_root(place)?, io::stdout().lock())?;
    Ok(())
}

/// Where `cp` would put a source called `name`. The name `.` stands for what is in a directory.
pub fn destination(target: &Path, name: &OsStr) -> Result<PathBuf> {
    let whole = std::path::absolute(target).doing_to("find", target.display())?;
    if whole.is_dir() {
        return Ok(if name == "." { resolve(&whole) } else { resolve(&whole).join(name) });
    }
    if name != "." && target.as_os_str().as_bytes().ends_with(b"/") {
        let target = target.display();
        return Err(Error::state(format_args!("{target} is not a directory; create it, or drop the last slash")));
    }
    Ok(whole)
}

/// `name` is for a `target` that is a directory.
pub fn receive(target: &Path, name: &OsStr) -> Result<()> {
    let mut received = unnamed_file("/tmp".as_ref()).doing("make room for the copy")?;
    io::copy(&mut io::stdin().lock(), &mut received).doing("take the copy")?;
    let target = resolve(&destination(target, name)?);
    Ok(transfer::receive_from_host(received, &beneath_root(&target)?)?)
}

pub fn get(path: &Path) -> io::Result<()> {
    let output = io::stdout().as_fd().try_clone_to_owned().map(File::from)?;
    copy(File::open(path)?, |bytes| (&output).write_all(bytes))
}

/// In place, so that the file keeps its mode and its other names.
pub fn put(path: &Path) -> io::Result<()> {
    path.parent().filter(|parent| !parent.exists()).map_or(Ok(()), fs::create_dir_all)?;
    let file = File::create(path)?;
    copy(io::stdin().lock(), |bytes| (&file).write_all(bytes))
}

pub fn exit_with_errno(verb: &str, path: &Path, access: fn(&Path) -> io::Result<()>) -> ! {
    let Err(error) = access(path) else { std::process::exit(0) };
    _ = writeln!(io::stderr(), "cannot {verb} {}: {error}", path.display());
    std::process::exit(error.raw_os_error().unwrap_or(REFUSED.into()))
}

/// `io::copy` would splice, and a splice that waits holds the pipe's lock against its other end.
pub fn copy(mut from: impl Read, mut write: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(count) => write(&buffer[..count])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
