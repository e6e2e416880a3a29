//! The way to `chock approve`: a socket in the state directory, which no policy can grant.
//!
//! The question is not put on the terminal that the sandbox writes to, where a call could draw over it or make the
//! terminal type. A connection carries one question and one answer, and closing it withdraws the question.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::{GLANCE, MAX_ANSWER_BYTES, Patience};
use crate::files::socket_address;
use crate::home::Home;
use crate::state::Stored;

const DIRECTORY: &str = "approval";

pub fn directory(home: &Home) -> PathBuf {
    home.state.join(DIRECTORY)
}

/// The same, from a sandbox's own place in the state directory.
fn directory_for(stored: &Stored) -> PathBuf {
    stored.path.ancestors().nth(2).unwrap_or(&stored.path).join(DIRECTORY)
}

pub fn socket_in(directory: &File) -> PathBuf {
    socket_address(directory, "socket")
}

fn connect(directory: &Path) -> io::Result<UnixStream> {
    UnixStream::connect(socket_in(&File::open(directory)?))
}

/// Whether somebody runs `chock approve`, which holds the directory's lock.
pub fn is_attended(stored: &Stored) -> bool {
    File::open(directory_for(stored)).is_ok_and(|directory| directory.try_lock_shared().is_err())
}

pub(super) fn ask(stored: &Stored, mut question: &[u8], patience: &Patience) -> Result<Vec<u8>, String> {
    let directory = directory_for(stored);
    let stream = loop {
        match connect(&directory) {
            Ok(stream) => break stream,
            Err(_) => patience.check().map_err(|why| format!("{why}, and `chock approve` is not running"))?,
        }
        std::thread::sleep(GLANCE);
    };
    while !question.is_empty() {
        patience.wait_for(&stream, PollFlags::OUT)?;
        match rustix::net::send(&stream, question, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(count) => question = &question[count..],
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => break,
        }
    }
    patience.wait_for(&stream, PollFlags::RDHUP)?;
    let mut answer = Vec::new();
    _ = stream.take(MAX_ANSWER_BYTES).read_to_end(&mut answer);
    if answer.is_empty() { Err("`chock approve` ended without an answer".into()) } else { Ok(answer) }
}
