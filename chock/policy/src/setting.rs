//! One parsed option.

use std::fmt;
use std::path::PathBuf;

use crate::network::{Allow, Pin, Port, ProxyUrl, RequestRule, Rule, Secret, SecretFrom, Source};
use crate::{
    ApproveFor, Approver, Boot, Cpus, Driver, Name, Pattern, Processes, Reference, Size, Timeout, Trace, User,
    Variable, Workspace,
};

/// The value of one key, or of one item of a list. Paths are absolute.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Setting {
    Driver(Driver),
    Trace(Trace),
    Boot(Boot),
    Image(Reference),
    User(User),
    Project(PathBuf),
    NoProject(bool),
    Name(Name),
    Workspace(Workspace),
    InPlace(bool),
    Processes(Processes),
    Home(Name),
    Read(PathBuf),
    Write(PathBuf),
    Hide(Pattern),
    Show(Pattern),
    Credential(Pattern),
    Device(PathBuf),
    Env(Variable),
    Allow(Allow),
    Deny(Rule),
    Resolve(Pin),
    Publish(Port),
    Secret(Secret),
    SecretFrom(SecretFrom),
    SecretRequest(RequestRule),
    Proxy(ProxyUrl),
    ProxyCredentials(Source),
    NoProxy(Rule),
    CaFile(PathBuf),
    Approve(Approver),
    ApproveFor(ApproveFor),
    ApproveTimeout(Timeout),
    Toolchains(bool),
    Debug(bool),
    Memory(Size),
    Pids(u32),
    Cpus(Cpus),
    Disk(Size),
    Files(u32),
    Timeout(Timeout),
    Audit(PathBuf),
    KeepLogs(Timeout),
}

/// The canonical spelling, which parses back to the same setting.
impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Project(path) | Self::Read(path) | Self::Write(path) | Self::Device(path) | Self::Audit(path) => {
                path.display().fmt(f)
            }
            Self::NoProject(on) | Self::InPlace(on) | Self::Toolchains(on) | Self::Debug(on) => on.fmt(f),
            Self::Memory(size) | Self::Disk(size) => size.fmt(f),
            Self::Pids(count) | Self::Files(count) => count.fmt(f),
            Self::Driver(driver) => driver.fmt(f),
            Self::Trace(trace) => trace.fmt(f),
            Self::Boot(boot) => boot.fmt(f),
            Self::Image(reference) => reference.fmt(f),
            Self::User(user) => user.fmt(f),
            Self::Name(name) | Self::Home(name) => name.fmt(f),
            Self::Processes(processes) => processes.fmt(f),
            Self::ApproveFor(what) => what.fmt(f),
            Self::Workspace(workspace) => workspace.fmt(f),
            Self::Hide(pattern) | Self::Show(pattern) | Self::Credential(pattern) => pattern.fmt(f),
            Self::Env(variable) => variable.fmt(f),
            Self::Allow(allow) => allow.fmt(f),
            Self::Deny(rule) | Self::NoProxy(rule) => rule.fmt(f),
            Self::Resolve(pin) => pin.fmt(f),
            Self::Publish(port) => port.fmt(f),
            Self::Secret(secret) => secret.fmt(f),
            Self::SecretFrom(from) => from.fmt(f),
            Self::SecretRequest(rule) => rule.fmt(f),
            Self::Proxy(url) => url.fmt(f),
            Self::ProxyCredentials(source) => source.fmt(f),
            Self::CaFile(path) => path.display().fmt(f),
            Self::Cpus(cpus) => cpus.fmt(f),
            Self::Approve(approver) => approver.fmt(f),
            Self::Timeout(time) | Self::ApproveTimeout(time) | Self::KeepLogs(time) => time.fmt(f),
        }
    }
}
