//! Declarations of secrets: where a value comes from and may go. Never the value itself.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use super::{Destination, HTTPS_PORT, Host, Name, bad_value};
use crate::BadValue;
use crate::Context;

/// `NAME@HOST[:PORT]`: a variable that holds a placeholder in the sandbox, which the broker swaps on the way to `host`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Secret {
    pub name: Variable,
    pub host: SecretHost,
}

impl FromStr for Secret {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        if let Some((name, _)) = text.split_once('=') {
            let why = "a value must not be written here; export it and write NAME@HOST";
            return Err(bad_value("secret", &format!("{name}=..."), why));
        }
        // The text is not repeated: someone may have passed the value itself.
        let no_host = || bad_value("secret", "...", "it names no host; write NAME@HOST");
        let (name, host) = text.split_once('@').ok_or_else(no_host)?;
        Ok(Self { name: name.parse()?, host: host.parse()? })
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.host)
    }
}

/// Where the supervisor reads a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Env(Variable),
    File(PathBuf),
    /// A shell command, run on the host, that prints the value.
    Command(String),
}

impl Source {
    pub fn parse(text: &str, context: &Context) -> Result<Self, BadValue> {
        match text.split_once(':') {
            Some(("env", name)) => name.parse().map(Self::Env),
            Some(("file", path)) => context.path(path).map(Self::File),
            Some(("command", line)) if !line.trim().is_empty() => Ok(Self::Command(line.trim().into())),
            _ => Err(bad_value("source", "...", "it is of no known kind; write env:NAME, file:PATH or command:LINE")),
        }
    }

    /// The form for logs and messages. Any part of a command but its program may hold a secret, and only a first word
    /// that the shell takes as it stands is sure to be that.
    pub fn shown(&self) -> String {
        let is_plain = |word: &&str| word.chars().all(|it| it.is_alphanumeric() || "/._-+~$".contains(it));
        match self {
            Self::Command(line) => match line.split_ascii_whitespace().next().filter(is_plain) {
                Some(program) => format!("command:{program} ..."),
                None => "command:...".into(),
            },
            other => other.to_string(),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Env(name) => write!(f, "env:{name}"),
            Self::File(path) => write!(f, "file:{}", path.display()),
            Self::Command(line) => write!(f, "command:{line}"),
        }
    }
}

/// `NAME=SOURCE`, for a secret whose value is not in the host's variable of the same name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretFrom {
    pub name: Variable,
    pub source: Source,
}

impl SecretFrom {
    pub fn parse(text: &str, context: &Context) -> Result<Self, BadValue> {
        let no_name = || bad_value("source", "...", "it names no secret; write it as API_KEY=file:PATH");
        let (name, source) = text.split_once('=').ok_or_else(no_name)?;
        Ok(Self { name: name.parse()?, source: Source::parse(source, context)? })
    }
}

impl fmt::Display for SecretFrom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.source)
    }
}

/// The name of an environment variable.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variable(String);

impl Variable {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Variable {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let starts_well = text.starts_with(|first: char| !first.is_ascii_digit());
        if starts_well && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            return Ok(Self(text.into()));
        }
        Err(bad_value("secret name", text, "it is no variable name; use letters, digits and `_`, as in API_KEY"))
    }
}

impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One name and port that a secret may be sent to, over TLS.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SecretHost {
    pub name: Name,
    pub port: u16,
}

impl SecretHost {
    pub fn destination(&self) -> Destination {
        Destination { host: Host::Name(self.name.clone()), port: self.port }
    }
}

impl FromStr for SecretHost {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let invalid = |why| Err(bad_value("secret host", text, why));
        if text.contains('*') {
            return invalid("a wildcard would let the sandbox choose who gets the value; name each host");
        }
        match Destination::with_default_port(text, HTTPS_PORT)? {
            Destination { host: Host::Name(name), port } => Ok(Self { name, port }),
            _ => invalid("it is an address; use the name in the server's certificate, and pin it with --resolve"),
        }
    }
}

impl fmt::Display for SecretHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.port)
    }
}

/// `METHOD HOST/path`. The method may be `*`; in the path, `*` is any one segment and a final `**` is any number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestRule {
    pub host: SecretHost,
    method: String,
    path: String,
}

impl RequestRule {
    /// `path` is as the client sent it, without the query.
    pub fn matches(&self, method: &str, path: &str) -> bool {
        if (self.method != "*" && self.method != method) || !is_plain(path) {
            return false;
        }
        let mut segments = path.split('/');
        for wanted in self.path.split('/') {
            match (wanted, segments.next()) {
                ("**", _) => return true,
                ("*", Some(segment)) if !segment.is_empty() => {}
                (_, Some(segment)) if segment == wanted => {}
                _ => return false,
            }
        }
        segments.next().is_none()
    }
}

/// Servers differ on what dot segments, parameters and encoded separators mean, so a path with one matches no rule.
fn is_plain(path: &str) -> bool {
    let lower = path.to_ascii_lowercase();
    path.starts_with('/')
        && !path.split('/').any(|segment| segment == "." || segment == "..")
        && !["//", "\\", ";", "%2e", "%2f", "%5c", "%25", "%00"].iter().any(|odd| lower.contains(odd))
}

impl FromStr for RequestRule {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let invalid = |why| Err(bad_value("request rule", text, why));
        let (method, target) = text.split_once(' ').unwrap_or_default();
        let (host, path) = target.split_at(target.find('/').unwrap_or(target.len()));
        if method != "*" && (method.is_empty() || !method.bytes().all(|byte| byte.is_ascii_uppercase())) {
            return invalid(
                "it does not start with a method in capitals or `*`; write it as \"GET example.com/v1/**\"",
            );
        }
        if !is_plain(path) || !path.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#".contains(&byte)) {
            return invalid("no request can match that path; write HOST/PATH, with no scheme, query or `..`");
        }
        if path.strip_suffix("/**").unwrap_or(path).split('/').any(|segment| segment.contains('*') && segment != "*") {
            return invalid(
                "`*` must be a whole segment and `**` the last; write it as \"GET example.com/*/issues/**\"",
            );
        }
        Ok(Self { host: host.parse()?, method: method.into(), path: path.into() })
    }
}

impl fmt::Display for RequestRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.method, self.host, self.path)
    }
}
