//! `chock approve`: the operator answers the questions of sandboxes with `--approve prompt`, one at a time.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use chock_audit::Text;
use chock_common::Context as _;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::termios::{QueueSelector, tcflush};

use super::say;
use crate::approval::{Question, prompt};
use crate::error::{Error, Result};
use crate::home::{Home, create_private};

/// More than the longest command line comes to with every byte escaped.
const MAX_QUESTION_BYTES: u64 = 64 << 20;
/// A sandbox may hold the lock for a moment, only to see whether anybody answers.
const LOCK_PAUSE: Duration = Duration::from_millis(100);

pub fn perform() -> Result<u8> {
    if !io::stdin().is_terminal() {
        return Err(Error::state("`chock approve` needs a terminal; a program answers with `--approve command:LINE`"));
    }
    let path = prompt::directory(&Home::find()?);
    create_private(&path)?;
    let directory = File::open(&path).doing(format_args!("open {}", path.display()))?;
    if directory.try_lock().inspect_err(|_| std::thread::sleep(LOCK_PAUSE)).or_else(|_| directory.try_lock()).is_err() {
        return Err(Error::state("`chock approve` is running already; answer there, or end it first"));
    }
    _ = fs::remove_file(prompt::socket_in(&directory));
    let listener = UnixListener::bind(prompt::socket_in(&directory)).doing("listen for questions")?;
    say("waiting for questions; Ctrl-D or Ctrl-C ends this");
    loop {
        if wait(&listener, PollFlags::IN)? {
            let (stream, _) = listener.accept().doing("take a question")?;
            if !attend(&stream)? {
                return Ok(0);
            }
        } else if read_line().is_empty() {
            return Ok(0);
        }
    }
}

/// Waits for `socket` or for a typed line, and says whether it was the socket.
fn wait(socket: &impl std::os::fd::AsFd, events: PollFlags) -> Result<bool> {
    let terminal = io::stdin();
    let mut polled = [PollFd::new(socket, events), PollFd::new(&terminal, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut polled, None)).doing("wait for the terminal")?;
    Ok(!polled[0].revents().is_empty())
}

/// Past std's buffer, in which a line could outlive the flush. It is empty at the end of input.
fn read_line() -> Vec<u8> {
    let mut line = [0; 4096];
    let length = rustix::io::retry_on_intr(|| rustix::io::read(io::stdin(), &mut line)).unwrap_or(0);
    line[..length].into()
}

/// Whether the asker writes to this terminal, as a `chock run` in the background of the same shell does.
fn shares_terminal(asker: rustix::process::Pid) -> bool {
    let device = |process: &dyn std::fmt::Display, stream| {
        let node = fs::metadata(format!("/proc/{process}/fd/{stream}")).ok()?;
        node.file_type().is_char_device().then(|| (node.dev(), node.rdev()))
    };
    let own = device(&"self", 0);
    own.is_some() && [1, 2].into_iter().any(|stream| device(&asker.as_raw_nonzero(), stream) == own)
}

fn quoted(word: &Text) -> String {
    let word = word.escaped();
    let is_plain = !word.is_empty() && word.chars().all(|it| it.is_alphanumeric() || "/._-=:@%+,".contains(it));
    if is_plain { word.into() } else { format!("\"{}\"", word.replace('"', "\\\"")) }
}

fn describe(Question { sandbox, project, subject, .. }: &Question) -> String {
    let words = |words: &[Text]| words.iter().map(quoted).collect::<Vec<_>>().join(" ");
    let mut text = format!("\nSandbox {} of {project} asks to ", Text::from(sandbox.as_str()));
    match subject.host.as_ref().zip(subject.port) {
        Some((host, port)) => text += &format!("connect to\n  {host} port {port}\n"),
        None => text += &format!("run\n  {}\n", words(&subject.args)),
    }
    text.extend(subject.directory.iter().map(|directory| format!("in {directory}\n")));
    text.extend(subject.user.iter().map(|user| format!("as {user}\n")));
    if !subject.variables.is_empty() {
        text += &format!("with the variables {}\n", words(&subject.variables));
    }
    // The start of a long command scrolls out of sight.
    let length: usize = subject.args.iter().map(|word| word.as_bytes().len()).sum();
    if length > 1000 {
        text += &format!("The command is {length} bytes long.\n");
    }
    text
}

/// Returns whether the operator is still there.
fn attend(mut stream: &UnixStream) -> Result<bool> {
    let asker = rustix::net::sockopt::socket_peercred(stream).doing("identify the asker")?;
    let mut line = Vec::new();
    _ = BufReader::new(stream.take(MAX_QUESTION_BYTES)).read_until(b'\n', &mut line);
    if asker.uid != rustix::process::geteuid() {
        return Ok(true);
    }
    let Ok(question) = serde_json::from_slice::<Question>(&line) else { return Ok(true) };
    if shares_terminal(asker.pid) {
        _ = stream.write_all(b"deny the sandbox writes to the terminal of `chock approve`; run that in another");
        return Ok(true);
    }
    // What was typed before the question is no answer to it.
    tcflush(io::stdin(), QueueSelector::IFlush).doing("clear the terminal's input")?;
    write!(io::stderr(), "{}Allow? [y/N] ", describe(&question)).doing("show the question")?;
    if wait(stream, PollFlags::RDHUP)? {
        _ = writeln!(io::stderr(), "withdrawn");
        // An answer that was on its way must not land on the next question.
        std::thread::sleep(Duration::from_secs(1));
        return Ok(true);
    }
    let typed = read_line();
    let is_allowed = matches!(typed.trim_ascii().to_ascii_lowercase().as_slice(), b"y" | b"yes");
    _ = stream.write_all(if is_allowed { b"allow" } else { b"deny" });
    Ok(!typed.is_empty())
}
