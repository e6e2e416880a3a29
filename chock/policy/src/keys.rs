//! The table of options. Flags, `chock.toml` keys and the JSON Schema all come from it.

use crate::network::{SecretFrom, Source};
use crate::quantity::count;
use crate::value::choose;
use crate::{ApproveFor, BadValue, Boot, Context, Driver, Processes, Reference, Setting, Size, Trace, Workspace};

/// An unknown key can be as long as its file.
const MAX_SHOWN_NAME_BYTES: usize = 64;

/// What a key takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Text,
    Choice(&'static [&'static str]),
    Number,
    /// True or false. The flag alone means true.
    Switch,
    /// Strings that add up across sources. The flag repeats.
    List,
}

#[derive(Debug)]
pub struct Key {
    pub name: &'static str,
    pub shape: Shape,
    /// What stands for the value in help text.
    pub placeholder: &'static str,
    pub help: &'static str,
    pub(crate) parse: Parser,
}

type Parser = fn(&str, &Context) -> Result<Setting, BadValue>;

impl Key {
    const fn new(
        name: &'static str,
        shape: Shape,
        placeholder: &'static str,
        help: &'static str,
        parse: Parser,
    ) -> Self {
        Self { name, shape, placeholder, help, parse }
    }

    pub fn named(name: &str) -> Result<&'static Self, BadValue> {
        KEYS.iter().find(|key| key.name == name).ok_or_else(|| {
            let name = &name[..name.floor_char_boundary(MAX_SHOWN_NAME_BYTES)];
            let folded = name.to_ascii_lowercase().replace('_', "-");
            let nearest = KEYS.iter().map(|key| (edit_distance(&folded, key.name), key.name)).min();
            let remedy = match nearest {
                Some((0..=2, key)) => format!("write `{key}`, if that is what you meant"),
                _ => format!("the keys are {}", KEYS.iter().map(|key| key.name).collect::<Vec<_>>().join(", ")),
            };
            BadValue::new(format!("unknown key {name:?}"), remedy)
        })
    }
}

pub(crate) fn edit_distance(left: &str, right: &str) -> usize {
    let mut row: Vec<usize> = (0..=right.len()).collect();
    for (i, left_byte) in left.bytes().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], i + 1);
        for (j, right_byte) in right.bytes().enumerate() {
            let best = (diagonal + usize::from(left_byte != right_byte)).min(row[j] + 1).min(row[j + 1] + 1);
            diagonal = std::mem::replace(&mut row[j + 1], best);
        }
    }
    row[right.len()]
}

fn switch(text: &str) -> Result<bool, BadValue> {
    choose(text, &[("true", true), ("false", false)])
}

fn size(text: &str) -> Result<Size, BadValue> {
    text.parse::<Size>()?.at_least(Size::mebibytes(16))
}

/// Every option, in the order that help and `chock policy show` use.
#[rustfmt::skip]
pub static KEYS: &[Key] = &[
    Key::new("driver", Shape::Choice(Driver::WORDS), "DRIVER", "Build the sandbox on the host's kernel, or in a KVM guest",
        |text, _| text.parse().map(Setting::Driver)),
    Key::new("trace", Shape::Choice(Trace::WORDS), "TRACER", "What records each call's accesses",
        |text, _| text.parse().map(Setting::Trace)),
    Key::new("boot", Shape::Choice(Boot::WORDS), "KIND", "Start a guest from a shared snapshot, or boot it",
        |text, _| text.parse().map(Setting::Boot)),
    Key::new("image", Shape::Text, "REFERENCE", "Use this container image as the root, in place of the host's system",
        |text, context| Reference::parse(text, context).map(Setting::Image)),
    Key::new("user", Shape::Text, "USER[:GROUP]", "Run calls as this user of the sandbox, such as root",
        |text, _| text.parse().map(Setting::User)),
    Key::new("project", Shape::Text, "DIR", "The directory to work on",
        |text, context| context.path(text).map(Setting::Project)),
    Key::new("no-project", Shape::Switch, "BOOL", "Give the sandbox no project",
        |text, _| switch(text).map(Setting::NoProject)),
    Key::new("name", Shape::Text, "NAME", "The sandbox's name",
        |text, _| text.parse().map(Setting::Name)),
    Key::new("workspace", Shape::Choice(Workspace::WORDS), "KIND", "How the throwaway copy of the project is made",
        |text, _| text.parse().map(Setting::Workspace)),
    Key::new("in-place", Shape::Switch, "BOOL", "Work on the real project, not on a copy",
        |text, _| switch(text).map(Setting::InPlace)),
    Key::new("processes", Shape::Choice(Processes::WORDS), "KIND", "Whether calls see each other, and jobs outlive their call",
        |text, _| text.parse().map(Setting::Processes)),
    Key::new("home", Shape::Text, "NAME", "Use a private home directory of this name, which outlasts the sandbox",
        |text, _| text.parse().map(Setting::Home)),
    Key::new("read", Shape::List, "PATH", "Let calls read this file or directory",
        |text, context| context.path(text).map(Setting::Read)),
    Key::new("write", Shape::List, "PATH", "Let calls change this file or directory, live",
        |text, context| context.path(text).map(Setting::Write)),
    Key::new("hide", Shape::List, "GLOB", "Make the project's matching files unreadable",
        |text, _| text.parse().map(Setting::Hide)),
    Key::new("show", Shape::List, "GLOB", "Let in a project file that is hidden by default",
        |text, _| text.parse().map(Setting::Show)),
    Key::new("credential", Shape::List, "GLOB", "Count files of this name as credentials, at any depth",
        |text, _| text.parse().map(Setting::Credential)),
    Key::new("device", Shape::List, "PATH", "Let calls use this device node",
        |text, context| context.path(text).map(Setting::Device)),
    Key::new("env", Shape::List, "NAME[=VALUE]", "Set this variable, or pass on the host's value",
        |text, _| text.parse().map(Setting::Env)),
    Key::new("allow", Shape::List, "HOST:PORT", "Let calls connect to this host, *.domain, address, range or @preset",
        |text, _| text.parse().map(Setting::Allow)),
    Key::new("deny", Shape::List, "HOST[:PORT]", "Refuse this host, whatever allows it",
        |text, _| text.parse().map(Setting::Deny)),
    Key::new("resolve", Shape::List, "NAME=ADDRESS", "Dial this address for an allowed name",
        |text, _| text.parse().map(Setting::Resolve)),
    Key::new("publish", Shape::List, "PORT", "Offer the sandbox's port on the host's loopback",
        |text, _| text.parse().map(Setting::Publish)),
    Key::new("secret", Shape::List, "NAME@HOST", "Give calls a placeholder, and this host the real value",
        |text, _| text.parse().map(Setting::Secret)),
    Key::new("secret-from", Shape::List, "NAME=SOURCE", "Read a secret from env:NAME, file:PATH or command:LINE",
        |text, context| SecretFrom::parse(text, context).map(Setting::SecretFrom)),
    Key::new("secret-request", Shape::List, "METHOD HOST/PATH", "Send a secret's host only such requests",
        |text, _| text.parse().map(Setting::SecretRequest)),
    Key::new("proxy", Shape::Text, "URL", "Connect through this upstream HTTP proxy",
        |text, _| text.parse().map(Setting::Proxy)),
    Key::new("proxy-credentials", Shape::Text, "SOURCE", "Where to read USER:PASSWORD for the proxy",
        |text, context| Source::parse(text, context).map(Setting::ProxyCredentials)),
    Key::new("no-proxy", Shape::List, "HOST[:PORT]", "Dial this host without the proxy",
        |text, _| text.parse().map(Setting::NoProxy)),
    Key::new("ca-file", Shape::List, "FILE", "Also trust the authorities in this PEM file",
        |text, context| context.path(text).map(Setting::CaFile)),
    Key::new("approve", Shape::Text, "APPROVER", "Ask before each call and unlisted host: prompt, or command:LINE",
        |text, _| text.parse().map(Setting::Approve)),
    Key::new("approve-for", Shape::Choice(ApproveFor::WORDS), "WHAT", "What the approver is asked about",
        |text, _| text.parse().map(Setting::ApproveFor)),
    Key::new("approve-timeout", Shape::Text, "TIME", "Deny what the approver takes longer to answer",
        |text, _| text.parse().map(Setting::ApproveTimeout)),
    Key::new("toolchains", Shape::Switch, "BOOL", "Grant the toolchains on PATH, and copies of their caches",
        |text, _| switch(text).map(Setting::Toolchains)),
    Key::new("debug", Shape::Switch, "BOOL", "Let a call debug its own processes, as gdb and sanitizers do",
        |text, _| switch(text).map(Setting::Debug)),
    Key::new("memory", Shape::Text, "SIZE", "Cap the sandbox's memory",
        |text, _| size(text).map(Setting::Memory)),
    Key::new("pids", Shape::Number, "COUNT", "Cap processes and threads",
        |text, _| count(text, 1..=4_000_000).map(Setting::Pids)),
    Key::new("cpus", Shape::Number, "COUNT", "Cap processor time, in processors",
        |text, _| text.parse().map(Setting::Cpus)),
    Key::new("disk", Shape::Text, "SIZE", "Cap what the sandbox may write",
        |text, _| size(text).map(Setting::Disk)),
    Key::new("files", Shape::Number, "COUNT", "Cap each process's open files",
        |text, _| count(text, 8..=1_048_576).map(Setting::Files)),
    Key::new("timeout", Shape::Text, "TIME", "End a call that takes longer",
        |text, _| text.parse().map(Setting::Timeout)),
    Key::new("audit", Shape::Text, "FILE", "Write the audit log here",
        |text, context| context.path(text).map(Setting::Audit)),
    Key::new("keep-logs", Shape::Text, "TIME", "Remove finished runs, with their logs, that are older than this",
        |text, _| text.parse().map(Setting::KeepLogs)),
];
