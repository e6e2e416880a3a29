//! Reads a secret's value on the host. No error repeats any of it.

use std::fs::File;
use std::io::{self, Read};
use std::process::{Command, Stdio};

use chock_policy::network::Source;

use crate::{Error, Supervisor};

const MAX_VALUE_BYTES: usize = 16 * 1024;

pub(crate) fn read_value(what: &str, from: &Source, supervisor: &dyn Supervisor) -> Result<String, Error> {
    let error =
        |cause: &str, remedy| Error::Secret { what: what.into(), from: from.shown(), cause: cause.into(), remedy };
    let bytes = match from {
        Source::Env(name) => supervisor
            .given_variable(name.as_str())
            .map(Into::into)
            .or_else(|| std::env::var_os(name.as_str()))
            .ok_or_else(|| error("it is not set", "export it, or name another source"))?
            .into_encoded_bytes(),
        Source::File(path) => {
            File::open(path).and_then(read_bounded).map_err(|cause| error(&cause.to_string(), "check the path"))?
        }
        Source::Command(line) => run(line).map_err(|cause| error(&cause.to_string(), "run it by hand to see why"))?,
    };
    match chock_policy::text::decode_lossily(&bytes).as_bytes().trim_ascii() {
        _ if bytes.len() > MAX_VALUE_BYTES => Err(error("it is over 16 KiB", "give only the token")),
        [] => Err(error("it is empty", "give it a value")),
        value if value.iter().all(|byte| (b' '..=b'~').contains(byte)) => Ok(String::from_utf8_lossy(value).into()),
        _ => Err(error("no HTTP header can hold it", "give one line of printable ASCII")),
    }
}

fn read_bounded(from: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(MAX_VALUE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Runs in `/`, so that nothing in the project is picked up by a relative path. It gets no standard input,
/// because that belongs to the sandboxed command.
fn run(line: &str) -> io::Result<Vec<u8>> {
    let mut shell = Command::new("/bin/sh");
    let mut child = shell.args(["-c", line]).current_dir("/").stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let printed = child.stdout.take().map_or(Ok(Vec::new()), read_bounded);
    let status = child.wait()?;
    let printed = printed?;
    // A command that printed too much was cut off by its closed pipe, and the length is the error to report.
    if status.success() || printed.len() > MAX_VALUE_BYTES {
        return Ok(printed);
    }
    Err(io::Error::other(format!("it ended with {status}")))
}
