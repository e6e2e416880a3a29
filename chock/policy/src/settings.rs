//! The merged policy, and its defaults.

use std::path::Path;

use crate::plan::{Cap, Limits};
use crate::{
    ApproveFor, Boot, Cpus, Driver, Entry, Key, Name, Origin, Pattern, Processes, Reference, Setting, Size, Timeout,
    Trace, User, Variable, Workspace,
};

/// A limit. One that was asked for must be enforced; a default holds where the host can enforce it.
#[derive(Clone, Copy, Debug)]
pub struct Limit<'a, T> {
    pub value: T,
    pub asked_at: Option<&'a Origin>,
}

/// Everything that a sandbox may do, validated.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// In order of precedence: for a key that takes one value, the last entry counts.
    pub(crate) entries: Vec<Entry>,
    pub(crate) ignored: Vec<Entry>,
    pub(crate) host: HostSize,
}

/// What the host has, from which a guest is sized unless the policy says otherwise.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostSize {
    pub memory_bytes: u64,
    pub processors: u32,
}

/// Each processor of a guest is a thread to start and a state to restore.
const MOST_DEFAULT_VCPUS: u32 = 16;

/// The values and origins of one kind of setting, in order.
macro_rules! all {
    ($policy:expr, $variant:ident) => {
        $policy.entries.iter().filter_map(|entry| match &entry.setting {
            $crate::Setting::$variant(value) => Some((value, &entry.origin)),
            _ => None,
        })
    };
}
pub(crate) use all;

fn chosen<'a, T: Copy + 'a>(mut values: impl DoubleEndedIterator<Item = (&'a T, &'a Origin)>) -> Option<T> {
    values.next_back().map(|(value, _)| *value)
}

fn limit<'a, T: Copy + 'a>(
    mut values: impl DoubleEndedIterator<Item = (&'a T, &'a Origin)>,
    default: T,
) -> Limit<'a, T> {
    let asked = values.next_back();
    Limit { value: asked.map_or(default, |(value, _)| *value), asked_at: asked.map(|(_, origin)| origin) }
}

impl Settings {
    pub fn driver(&self) -> Driver {
        chosen(all!(self, Driver)).unwrap_or(Driver::Native)
    }

    pub fn trace(&self) -> Trace {
        chosen(all!(self, Trace)).unwrap_or(if self.driver().has_guest() { Trace::Ebpf } else { Trace::Syscall })
    }

    pub fn boot(&self) -> Boot {
        chosen(all!(self, Boot)).unwrap_or(Boot::Snapshot)
    }

    pub fn project(&self) -> Option<(&Path, &Origin)> {
        all!(self, Project).next_back().map(|(path, origin)| (path.as_path(), origin))
    }

    pub fn has_no_project(&self) -> bool {
        chosen(all!(self, NoProject)).unwrap_or(false)
    }

    pub fn image(&self) -> Option<(&Reference, &Origin)> {
        all!(self, Image).next_back()
    }

    pub fn user(&self) -> Option<(&User, &Origin)> {
        all!(self, User).next_back()
    }

    /// Whether the sandbox has a root and other users. Without that it has one ordinary user.
    pub fn has_all_users(&self) -> bool {
        self.image().is_some() || self.user().is_some()
    }

    pub fn name(&self) -> Option<&Name> {
        all!(self, Name).next_back().map(|(name, _)| name)
    }

    pub fn workspace(&self) -> Workspace {
        chosen(all!(self, Workspace)).unwrap_or(Workspace::Overlay)
    }

    pub fn in_place(&self) -> bool {
        chosen(all!(self, InPlace)).unwrap_or(false)
    }

    pub fn processes(&self) -> Processes {
        chosen(all!(self, Processes)).unwrap_or(Processes::Separate)
    }

    /// The named home directory, if the sandbox does not have one of its own.
    pub fn home(&self) -> Option<&Name> {
        all!(self, Home).next_back().map(|(name, _)| name)
    }

    pub fn approve_for(&self) -> ApproveFor {
        chosen(all!(self, ApproveFor)).unwrap_or(ApproveFor::All)
    }

    pub fn reads(&self) -> impl Iterator<Item = (&Path, &Origin)> {
        all!(self, Read).map(|(path, origin)| (path.as_path(), origin))
    }

    pub fn writes(&self) -> impl Iterator<Item = (&Path, &Origin)> {
        all!(self, Write).map(|(path, origin)| (path.as_path(), origin))
    }

    pub fn devices(&self) -> impl Iterator<Item = (&Path, &Origin)> {
        all!(self, Device).map(|(path, origin)| (path.as_path(), origin))
    }

    pub fn hidden(&self) -> impl Iterator<Item = (&Pattern, &Origin)> {
        all!(self, Hide)
    }

    /// What the user lets in of the files that are hidden by default. It does not undo `hide`.
    pub fn shown(&self) -> impl Iterator<Item = (&Pattern, &Origin)> {
        all!(self, Show)
    }

    /// The names that the policy adds to the [table of credentials](crate::credentials).
    pub fn credentials(&self) -> impl Iterator<Item = (&Pattern, &Origin)> {
        all!(self, Credential)
    }

    pub fn variables(&self) -> impl Iterator<Item = (&Variable, &Origin)> {
        all!(self, Env)
    }

    pub fn toolchains(&self) -> bool {
        chosen(all!(self, Toolchains)).unwrap_or(true)
    }

    pub fn debug(&self) -> bool {
        chosen(all!(self, Debug)).unwrap_or(false)
    }

    pub fn memory(&self) -> Limit<'_, Size> {
        // A guest fills what it has with its page cache, so it gets no more than half of the host's.
        let gibibytes = if self.driver().has_guest() { (self.host.memory_bytes >> 31).clamp(2, 8) } else { 8 };
        limit(all!(self, Memory), Size::mebibytes(gibibytes * 1024))
    }

    pub fn pids(&self) -> Limit<'_, u32> {
        limit(all!(self, Pids), 4096)
    }

    /// `None` leaves a native sandbox all of the host's processors.
    pub fn cpus(&self) -> Option<Limit<'_, Cpus>> {
        let cpus = limit(all!(self, Cpus), Cpus::whole(self.host.processors.clamp(1, MOST_DEFAULT_VCPUS)));
        (cpus.asked_at.is_some() || self.driver().has_guest()).then_some(cpus)
    }

    pub fn disk(&self) -> Limit<'_, Size> {
        limit(all!(self, Disk), Size::mebibytes(16 * 1024))
    }

    /// The most that /tmp and the home directory hold. On the native driver they are memory, so the default is less.
    pub fn scratch(&self) -> Size {
        let disk = self.disk();
        if disk.asked_at.is_none() && !self.driver().has_guest() { Size::mebibytes(4 * 1024) } else { disk.value }
    }

    pub fn files(&self) -> Limit<'_, u32> {
        limit(all!(self, Files), 65_536)
    }

    /// The limits that the keeper applies.
    pub fn limits(&self) -> Limits {
        fn cap<T>(limit: Limit<'_, T>, value: impl Fn(T) -> u64) -> Cap {
            Cap { required: limit.asked_at.is_some(), value: value(limit.value) }
        }
        Limits {
            memory_bytes: cap(self.memory(), Size::bytes),
            pids: cap(self.pids(), u64::from),
            cpu_thousandths: self.cpus().map(|limit| cap(limit, |cpus| cpus.thousandths().into())),
            open_files: cap(self.files(), u64::from),
            file_bytes: cap(self.disk(), Size::bytes),
        }
    }

    pub fn timeout(&self) -> Option<Timeout> {
        chosen(all!(self, Timeout))
    }

    pub fn audit(&self) -> Option<(&Path, &Origin)> {
        all!(self, Audit).next_back().map(|(path, origin)| (path.as_path(), origin))
    }

    /// How long the logs of finished runs stay. `None` is for ever.
    pub fn keep_logs(&self) -> Option<(Timeout, &Origin)> {
        all!(self, KeepLogs).next_back().map(|(time, origin)| (*time, origin))
    }

    /// What an untrusted file asked for and did not get.
    pub fn ignored(&self) -> &[Entry] {
        &self.ignored
    }

    pub(crate) fn entries_of(&self, key: &'static Key) -> impl DoubleEndedIterator<Item = &Entry> {
        self.entries.iter().filter(move |entry| std::ptr::eq(entry.key, key))
    }

    /// The value in force of each key that has a default.
    pub(crate) fn in_force(&self, key: &Key) -> Option<Setting> {
        Some(match key.name {
            "driver" => Setting::Driver(self.driver()),
            "trace" => Setting::Trace(self.trace()),
            "boot" => Setting::Boot(self.boot()),
            "approve-timeout" => Setting::ApproveTimeout(self.approval_timeout()),
            "workspace" => Setting::Workspace(self.workspace()),
            "processes" => Setting::Processes(self.processes()),
            "approve-for" => Setting::ApproveFor(self.approve_for()),
            "in-place" => Setting::InPlace(self.in_place()),
            "toolchains" => Setting::Toolchains(self.toolchains()),
            "debug" => Setting::Debug(self.debug()),
            "memory" => Setting::Memory(self.memory().value),
            "pids" => Setting::Pids(self.pids().value),
            "cpus" => Setting::Cpus(self.cpus()?.value),
            "disk" => Setting::Disk(self.disk().value),
            "files" => Setting::Files(self.files().value),
            _ => return None,
        })
    }
}
