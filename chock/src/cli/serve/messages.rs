//! What a client of `chock serve` asks, and what it gets. These types give the published schema.

use std::collections::BTreeMap;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use crate::error::{Error, ErrorKind};

/// It changes only when a client of the earlier one would break. New methods and fields do not change it.
pub const VERSION: u32 = 1;

/// In base64.
#[derive(Debug, Default, JsonSchema)]
pub struct Bytes(#[schemars(with = "String")] pub Vec<u8>);

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}

/// A number of the client's choice, so that it can close a stream before the request that opens it has an answer.
pub type StreamId = u64;

/// The policy's keys, each with a string, a number, a switch or a list.
pub type Keys = BTreeMap<String, Value>;

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "method", content = "params", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Gives `Hello`.
    Hello {},
    /// Starts a sandbox that ends with this server. Gives `Opened`.
    Create(Create),
    /// Gives `Opened`. A sandbox that has stopped starts again, in this server.
    Attach {
        sandbox: String,
        #[serde(default)]
        secrets: BTreeMap<String, String>,
    },
    /// Starts a call, and gives its first `Chunk`.
    Run(Run),
    /// Opens a stream of a file's content, and gives the first `Chunk`.
    ReadFile(FileAccess),
    /// Opens a stream that replaces a file's content, and makes its directories. Gives an empty `Chunk`.
    WriteFile(FileAccess),
    /// Opens a stream of the log's bytes, with one record a line, and gives an empty `Chunk`.
    Log {
        sandbox: String,
        stream: StreamId,
        #[serde(default)]
        follow: bool,
    },
    /// Gives the next `Chunk`: as soon as there is one, or with `gather` once it is full or the last.
    Read {
        stream: StreamId,
        #[serde(default)]
        gather: bool,
    },
    /// Answers once the call has taken the data, or has ended. With `end`, its input ends. Gives `Done`.
    Write {
        stream: StreamId,
        #[serde(default)]
        data: Bytes,
        #[serde(default)]
        end: bool,
    },
    /// Signals the call's process group. Gives `Done`.
    Signal { stream: StreamId, signal: i32 },
    /// Gives `Done`.
    Resize { stream: StreamId, rows: u16, columns: u16 },
    /// Kills every process of the call. Its stream can be read to the end. Gives `Done`.
    Cancel { stream: StreamId },
    /// The same, and drops the stream. Gives `Done`.
    Close { stream: StreamId },
    /// Adds `read`, `write`, `env`, `allow`, `deny` or `resolve`. Gives `Done`.
    Grant { sandbox: String, policy: Keys, directory: Option<PathBuf> },
    /// Gives `Summary`, and opens a stream of the patch.
    Diff {
        sandbox: String,
        stream: StreamId,
        #[serde(default)]
        choice: Choice,
    },
    /// Gives `Summary`.
    Apply {
        sandbox: String,
        #[serde(default)]
        choice: Choice,
    },
    /// Gives `Summary`.
    Undo { sandbox: String },
    /// Gives `Done`.
    Checkpoint { sandbox: String, tag: String },
    /// Gives `Done`.
    Restore { sandbox: String, tag: String },
    /// Gives `Forks`. They belong to whatever runs their parent.
    Fork { sandbox: String, count: usize, tag: Option<String> },
    /// Checks the log. Gives `Verdict`.
    Verify { sandbox: String },
    /// Stops it, and keeps all that it has. Gives `Done`.
    Stop { sandbox: String },
    /// Stops it if it is this server's. Unless it was given a name, only its log and its changes to the project stay, as of a
    /// `chock run`. This happens to every sandbox when the server's input ends. Gives `Done`.
    Release { sandbox: String },
    /// Stops it, and removes it with its log. Only `force` drops changes and checkpoints. Gives `Done`.
    Remove {
        sandbox: String,
        #[serde(default)]
        force: bool,
    },
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Create {
    /// `policy` among them names a file, as `--policy` does. There is no project unless one is named.
    #[serde(default)]
    pub policy: Keys,
    /// Where relative paths start, if not in the server's directory.
    pub directory: Option<PathBuf>,
    /// Variables that `secret` takes in place of the server's own. They are never stored.
    #[serde(default)]
    pub secrets: BTreeMap<String, String>,
}

/// A line for the sandbox's shell, or a program and its arguments.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Command {
    Line(String),
    Words(Vec<String>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    pub sandbox: String,
    pub stream: StreamId,
    pub command: Command,
    #[serde(default)]
    pub cwd: PathBuf,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    /// In seconds. It cannot extend the policy's.
    pub timeout: Option<f64>,
    /// The rows and columns of a terminal for all three standard streams.
    pub terminal: Option<(u16, u16)>,
    /// Whether `write` will give it input.
    #[serde(default)]
    pub stdin: bool,
    /// As for `read`. Without it, the first chunk is empty and comes at once.
    #[serde(default)]
    pub gather: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileAccess {
    pub sandbox: String,
    pub stream: StreamId,
    pub path: String,
    pub user: Option<String>,
}

/// As the options of `chock diff` and `chock apply`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Choice {
    pub paths: Vec<PathBuf>,
    pub ignored: bool,
    pub held: bool,
    pub skip_conflicts: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Opened {
    pub sandbox: String,
    /// Where calls start.
    pub directory: String,
    pub notes: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Ended {
    pub status: u8,
    pub signal: Option<i32>,
    pub timed_out: bool,
    pub notes: Vec<String>,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct Chunk {
    pub stdout: Bytes,
    pub stderr: Bytes,
    /// After the last one the stream is gone.
    pub last: bool,
    /// With the last chunk of a call.
    pub exit: Option<Ended>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Answer {
    /// `key` is the public key of this machine's seals.
    #[schemars(title = "Hello")]
    Hello {
        protocol: u32,
        version: &'static str,
        key: String,
    },
    Opened(Opened),
    Chunk(Chunk),
    #[schemars(title = "Forks")]
    Forks {
        forks: Vec<Opened>,
        notes: Vec<String>,
    },
    #[schemars(title = "Summary")]
    Summary {
        changed: Vec<String>,
        held: Vec<String>,
        conflicts: Vec<String>,
        notes: Vec<String>,
    },
    /// `status` is `sealed`, `unsealed` or `tampered`.
    #[schemars(title = "Verdict")]
    Verdict {
        status: String,
        records: u64,
        reason: Option<String>,
    },
    #[schemars(title = "Done")]
    Done {
        notes: Vec<String>,
    },
}

impl From<crate::Summary> for Answer {
    fn from(summary: crate::Summary) -> Self {
        let [changed, held, conflicts] = [summary.changed, summary.held, summary.conflicts]
            .map(|paths| paths.iter().map(|path| path.to_string_lossy().into()).collect());
        Self::Summary { changed, held, conflicts, notes: summary.notes }
    }
}

#[derive(Debug, Serialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Cause {
    /// The request is malformed.
    Request,
    Policy,
    /// A layer could not be applied or kept.
    Layer {
        layer: Option<String>,
    },
    /// The sandbox or the stream does not exist, exists already, or has ended.
    State,
    /// The approver said no.
    Denied,
    Conflict,
    /// One of Chock's own files or streams.
    Io,
    /// A file in the sandbox, with Linux's number for the error.
    File {
        errno: u8,
    },
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Failure {
    pub code: i32,
    pub message: String,
    pub data: Cause,
}

impl Failure {
    pub const UNPARSED: i32 = -32700;
    pub const INVALID: i32 = -32600;
    pub const UNKNOWN_METHOD: i32 = -32601;
    pub const BAD_PARAMETERS: i32 = -32602;
    /// For all that is not JSON-RPC's own.
    pub const REFUSED: i32 = 1;

    pub fn of_request(code: i32, message: impl ToString) -> Self {
        Self { code, message: message.to_string(), data: Cause::Request }
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        let data = match error.kind() {
            ErrorKind::Policy => Cause::Policy,
            ErrorKind::Layer => Cause::Layer { layer: error.layer().map(Into::into) },
            ErrorKind::State => Cause::State,
            ErrorKind::Denied => Cause::Denied,
            ErrorKind::Conflict => Cause::Conflict,
            ErrorKind::Io | ErrorKind::NotInitialised => Cause::Io,
        };
        Self { code: Self::REFUSED, message: error.to_string(), data }
    }
}

pub type Outcome<T = Answer> = Result<T, Failure>;

/// Each key with one value, as a flag would have it. A key may have `_` for `-`.
pub fn flags(keys: Keys) -> Outcome<Vec<(String, String)>> {
    let mut flags = Vec::new();
    for (key, value) in keys {
        for value in if let Value::Array(values) = value { values } else { vec![value] } {
            let text = match value {
                Value::String(text) => text,
                Value::Bool(_) | Value::Number(_) => value.to_string(),
                _ => {
                    return Err(Error::new(
                        ErrorKind::Policy,
                        format_args!("{key:?} needs a string, a number or a switch"),
                    )
                    .into());
                }
            };
            flags.push((key.replace('_', "-"), text));
        }
    }
    Ok(flags)
}

pub fn schema() -> Value {
    let mut generator = schemars::SchemaGenerator::default();
    let (request, result, error) = (
        generator.subschema_for::<Request>(),
        generator.subschema_for::<Answer>(),
        generator.subschema_for::<Failure>(),
    );
    json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": format!("The protocol of `chock serve`, version {VERSION}"),
        "description": "JSON-RPC 2.0, one message a line. `request` has a request's `method` and `params`.",
        "properties": { "request": request, "result": result, "error": error },
        "$defs": generator.take_definitions(true),
    })
}
