//! Turns several sources into one policy, and checks what only shows in the whole.

use std::collections::{HashMap, HashSet};

use crate::settings::all;
use crate::{
    ApproveFor, Boot, Driver, Entry, Error, HostSize, Layer, Processes, Setting, Settings, Size, Trace, Workspace,
};

const MAX_VCPUS: u32 = 32;
/// Each takes up to two mounts, of which Linux allows 100,000 unless told otherwise.
const MAX_GRANTS: usize = 20_000;
const MAX_SETTINGS: usize = 100_000;
const LEAST_GUEST_MEMORY: Size = Size::mebibytes(128);

/// A policy's sources. Lists add up; for any other key, a later source wins.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// The user's own file, then a named or trusted one.
    pub trusted: Vec<Layer>,
    /// A file that came with the project. It can only narrow.
    pub untrusted: Layer,
    pub flags: Layer,
    pub host: HostSize,
}

impl Settings {
    pub fn merge(sources: Sources) -> Result<Self, Error> {
        let Sources { trusted, untrusted, flags, host } = sources;
        let mut policy =
            Self { entries: trusted.into_iter().flat_map(|layer| layer.entries).collect(), ignored: vec![], host };
        let first_flag = policy.entries.len();
        policy.entries.extend(flags.entries);

        // Defaults depend on the driver, so it is settled before anything is compared with them.
        let (drivers, others): (Vec<_>, Vec<_>) =
            untrusted.entries.into_iter().partition(|entry| matches!(entry.setting, Setting::Driver(_)));
        for batch in [drivers, others] {
            let (narrowing, ignored): (Vec<_>, Vec<_>) =
                batch.into_iter().partition(|entry| policy.is_narrowed_by(&entry.setting));
            policy.entries.splice(first_flag..first_flag, narrowing);
            policy.ignored.extend(ignored);
        }
        policy.check()?;
        Ok(policy)
    }

    /// Whether the setting takes something away, or changes nothing. A new key is refused until it is listed here.
    fn is_narrowed_by(&self, setting: &Setting) -> bool {
        match setting {
            Setting::Driver(driver) => *driver == Driver::Microvm || *driver == self.driver(),
            Setting::Trace(trace) => *trace == Trace::Ebpf || *trace == self.trace() || self.trace() == Trace::Off,
            Setting::Boot(boot) => *boot == Boot::Cold || *boot == self.boot(),
            Setting::Workspace(_) => !self.in_place(),
            Setting::Hide(_) | Setting::Credential(_) | Setting::Deny(_) => true,
            Setting::Processes(kind) => *kind == Processes::Separate || *kind == self.processes(),
            Setting::ApproveFor(what) => *what == ApproveFor::All || *what == self.approve_for(),
            Setting::InPlace(on) => !on || self.in_place(),
            Setting::Toolchains(on) => !on || self.toolchains(),
            Setting::Debug(on) => !on || self.debug(),
            Setting::Memory(size) => *size <= self.memory().value,
            // `disk` also sizes /tmp, whose default is smaller. A value between the two defaults would make /tmp larger.
            Setting::Disk(size) => *size <= self.scratch(),
            Setting::Pids(count) => *count <= self.pids().value,
            Setting::Files(count) => *count <= self.files().value,
            Setting::Cpus(cpus) => self.cpus().is_none_or(|limit| *cpus <= limit.value),
            Setting::Timeout(timeout) => self.timeout().is_none_or(|limit| *timeout <= limit),
            _ => false,
        }
    }

    /// Adds a setting of Chock's own making, such as the name that it chose.
    pub fn add(&mut self, layer: Layer) {
        self.entries.extend(layer.entries);
    }

    /// Drops the settings that `is_dropped` picks.
    pub fn remove(&mut self, is_dropped: impl Fn(&Setting) -> bool) {
        self.entries.retain(|entry| !is_dropped(&entry.setting));
    }

    /// These settings with more on top, as `chock grant` adds them. A path that has both grants is writable.
    pub fn extended(&self, layer: Layer) -> Result<Self, Error> {
        let mut extended = self.clone();
        extended.add(layer);
        let writes: HashSet<_> = extended.writes().map(|(path, _)| path.to_owned()).collect();
        extended.entries.retain(|entry| !matches!(&entry.setting, Setting::Read(path) if writes.contains(path)));
        extended.check()?;
        Ok(extended)
    }

    /// The settings in force, and those that a later source replaced.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    fn check(&self) -> Result<(), Error> {
        if let Some(entry) = self.entries.get(MAX_SETTINGS) {
            return Err(entry
                .origin
                .error(format!("there are more than {MAX_SETTINGS} settings"), "shorten the lists"));
        }
        if let Some((_, origin)) = self.reads().chain(self.writes()).nth(MAX_GRANTS) {
            return Err(origin.error(format!("there are more than {MAX_GRANTS} grants"), "grant parent directories"));
        }
        let writes: HashMap<_, _> = self.writes().collect();
        if let Some((path, read, write)) = self.reads().find_map(|(path, read)| Some((path, read, writes.get(path)?))) {
            let cause = format!("{} is granted read-only here, and writable at {write}", path.display());
            return Err(read.error(cause, "keep one of the two"));
        }
        if let (true, Some((Workspace::Copy, origin))) = (self.in_place(), all!(self, Workspace).next_back()) {
            return Err(origin.error("a sandbox that works in place has no copy", "drop `in-place` or `workspace`"));
        }
        if let (true, Some((true, origin))) = (self.in_place(), all!(self, NoProject).next_back()) {
            return Err(origin.error("there is no project to work on in place", "drop `in-place` or `no-project`"));
        }
        self.check_network()?;
        if self.driver().has_guest() {
            self.check_guest()?;
        }
        Ok(())
    }

    fn check_guest(&self) -> Result<(), Error> {
        if let Some((_, origin)) = all!(self, Memory).next_back().filter(|(size, _)| **size < LEAST_GUEST_MEMORY) {
            return Err(
                origin.error("a guest cannot boot in so little memory", format!("give {LEAST_GUEST_MEMORY} or more"))
            );
        }
        if let Some((_, origin)) = all!(self, Cpus).next_back().filter(|(cpus, _)| cpus.rounded_up() > MAX_VCPUS) {
            return Err(origin.error(format!("a guest has at most {MAX_VCPUS} processors"), "ask for fewer"));
        }
        Ok(())
    }
}
