//! Limits on a whole sandbox: a cgroup beneath the one that Chock runs in, on v2, or on v1 where the controllers are.

mod delegation;
mod locate;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use chock_policy::plan::{Cap, Limits};

pub use self::locate::Version;
use crate::{During, Layer, Result, mountinfo};

const PREFIX: &str = "chock-";
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    Memory,
    Pids,
    Cpu,
}

impl Controller {
    fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Pids => "pids",
            Self::Cpu => "cpu",
        }
    }

    /// The files that set a cap, each with whether every kernel has it.
    fn settings(self, version: Version, cap: u64) -> Vec<(&'static str, String, bool)> {
        let quota = cap * CPU_PERIOD_MICROSECONDS / 1000;
        match (self, version) {
            (Self::Memory, Version::V1) => {
                vec![
                    ("memory.limit_in_bytes", cap.to_string(), true),
                    ("memory.memsw.limit_in_bytes", cap.to_string(), false),
                ]
            }
            (Self::Memory, Version::V2) => {
                vec![("memory.max", cap.to_string(), true), ("memory.swap.max", "0".into(), false)]
            }
            // A call's PID 1 is Chock's, not the command's.
            (Self::Pids, _) => vec![("pids.max", (cap + 1).to_string(), true)],
            (Self::Cpu, Version::V1) => {
                vec![
                    ("cpu.cfs_period_us", CPU_PERIOD_MICROSECONDS.to_string(), true),
                    ("cpu.cfs_quota_us", quota.to_string(), true),
                ]
            }
            (Self::Cpu, Version::V2) => vec![("cpu.max", format!("{quota} {CPU_PERIOD_MICROSECONDS}"), true)],
        }
    }

    /// The file and line that count how often the cap was hit.
    fn counter(self, version: Version) -> Option<(&'static str, &'static str)> {
        match (self, version) {
            (Self::Memory, Version::V1) => Some(("memory.oom_control", "oom_kill ")),
            (Self::Memory, Version::V2) => Some(("memory.events", "oom_kill ")),
            (Self::Pids, _) => Some(("pids.events", "max ")),
            (Self::Cpu, _) => None,
        }
    }
}

#[derive(Debug)]
struct Group {
    directory: PathBuf,
    /// Opened by whoever made the group. The kernel judges a write by the opener's rights.
    entrance: File,
    /// Holds the lock that tells a live group from an abandoned one.
    _claim: File,
}

#[derive(Debug)]
struct Applied {
    controller: Controller,
    version: Version,
    counter: Option<(File, &'static str)>,
}

/// The groups of one sandbox. Dropping it removes them, which works once their processes have ended.
#[derive(Debug, Default)]
pub struct Cgroup {
    groups: Vec<Group>,
    applied: Vec<Applied>,
}

/// The directory of a v2 group, in which a child can start. To move into one later, a process waits until every processor
/// has been through the scheduler, which takes milliseconds.
///
/// It leads to the host's other groups too, so it is used up before any call runs.
#[derive(Debug)]
pub struct Birthplace(pub(crate) File);

/// Where a child has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Birth {
    InTheGroup,
    Outside,
}

impl AsFd for Birthplace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn write_setting(path: &Path, value: &str) -> io::Result<()> {
    File::options().write(true).open(path)?.write_all(value.as_bytes())
}

/// Removes the groups of launchers that were killed.
fn sweep(parent: &Path) {
    let is_ours = |entry: &fs::DirEntry| {
        entry
            .file_name()
            .to_str()
            .and_then(|name| name.strip_prefix(PREFIX))
            .is_some_and(|id| id.parse::<u64>().is_ok())
    };
    for entry in fs::read_dir(parent).into_iter().flatten().flatten().filter(is_ours) {
        if let Some(_claim) = File::open(entry.path()).ok().filter(|group| group.try_lock().is_ok()) {
            _ = fs::remove_dir(entry.path());
        }
    }
}

impl Group {
    fn create(directory: PathBuf, version: Version) -> io::Result<Self> {
        // Moving one thread takes no global lock, and the process that joins has only one.
        let entrance = directory.join(if version == Version::V1 { "tasks" } else { "cgroup.procs" });
        let mut tries = 0;
        loop {
            fs::create_dir(&directory)?;
            let claimed = File::open(&directory).and_then(|claim| {
                claim.lock()?;
                Ok((claim, File::options().write(true).open(&entrance)?))
            });
            tries += 1;
            match claimed {
                Ok((claim, entrance)) => return Ok(Self { directory, entrance, _claim: claim }),
                // Another sandbox's sweep came between the making and the claim.
                Err(_) if tries < 8 && !directory.exists() => {}
                Err(error) => return fs::remove_dir(&directory).and(Err(error)),
            }
        }
    }
}

impl Cgroup {
    /// Applies each cap that this host lets this user apply.
    pub fn create(limits: &Limits) -> Result<Self> {
        let membership = match fs::read_to_string("/proc/self/cgroup") {
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            read => read.during(Layer::Limits, "read /proc/self/cgroup")?,
        };
        let mounts = mountinfo::read()?;
        let mut id = [0; 8];
        rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::INSECURE)
            .during(Layer::Limits, "name a cgroup")?;
        let name = format!("{PREFIX}{}", u64::from_ne_bytes(id));

        let mut cgroup = Self::default();
        let wanted = [
            // Without a group, the launcher watches it.
            (Controller::Memory, Some(Cap { required: false, ..limits.memory_bytes })),
            // A missing pids controller is no error, since RLIMIT_NPROC enforces the same limit.
            (Controller::Pids, Some(Cap { required: false, ..limits.pids })),
            (Controller::Cpu, limits.cpu_thousandths),
        ];
        for (controller, cap) in wanted.into_iter().filter_map(|(controller, cap)| Some((controller, cap?))) {
            let applying = format_args!("enforce the {} limit", controller.name());
            let place = locate::own_group(&membership, &mounts, controller.name())
                .ok_or_else(|| io::Error::other("this host has no cgroup controller for it"))
                .and_then(|(version, own)| Ok((version, delegation::parent_for(controller.name(), version, own)?)));
            match place {
                Ok((version, parent)) => {
                    cgroup.apply(controller, version, parent.join(&name), cap.value).during(Layer::Limits, applying)?;
                }
                Err(_) if !cap.required => {}
                Err(error) => {
                    return Err(error)
                        .during(Layer::Limits, applying)
                        .map_err(|error| error.remedy(delegation::REMEDY));
                }
            }
        }
        Ok(cgroup)
    }

    fn apply(&mut self, controller: Controller, version: Version, directory: PathBuf, cap: u64) -> io::Result<()> {
        if !self.groups.iter().any(|group| group.directory == directory) {
            self.groups.push(Group::create(directory.clone(), version)?);
        }
        for (file, value, always_there) in controller.settings(version, cap) {
            match write_setting(&directory.join(file), &value) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && !always_there => {}
                written => written?,
            }
        }
        let counter =
            controller.counter(version).map(|(file, line)| File::open(directory.join(file)).map(|file| (file, line)));
        self.applied.push(Applied { controller, version, counter: counter.transpose()? });
        Ok(())
    }

    /// The kernel judges a start in a group by the parent's own rights, so this is of no use to one that gives up root.
    pub fn birthplace(&self) -> Option<Birthplace> {
        let [group] = &self.groups[..] else { return None };
        let is_v2 = self.applied.iter().all(|applied| applied.version == Version::V2);
        if is_v2 { File::open(&group.directory).ok().map(Birthplace) } else { None }
    }

    /// Moves this process, which must have one thread, into the groups.
    pub fn join(&self) -> Result<()> {
        self.groups
            .iter()
            .try_for_each(|group| (&group.entrance).write_all(b"0"))
            .during(Layer::Limits, "join the cgroup")
    }

    pub fn version(&self, controller: Controller) -> Option<Version> {
        self.applied.iter().find(|applied| applied.controller == controller).map(|applied| applied.version)
    }

    /// How often the cap has killed or refused a process so far.
    pub fn hits(&self, controller: Controller) -> u64 {
        let read = || {
            let (file, line) =
                self.applied.iter().find(|applied| applied.controller == controller)?.counter.as_ref()?;
            let mut text = [0; 256];
            let length = file.read_at(&mut text, 0).ok()?;
            str::from_utf8(&text[..length]).ok()?.lines().find_map(|text| text.strip_prefix(line))?.parse().ok()
        };
        read().unwrap_or(0)
    }

    /// What a forked child must keep open to join the groups and read their counters. It names no directory.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let counters = self.applied.iter().filter_map(|applied| Some(applied.counter.as_ref()?.0.as_fd()));
        self.groups.iter().map(|group| group.entrance.as_fd()).chain(counters)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for group in &self.groups {
            // A group that cannot be removed now is swept by the next sandbox to end.
            _ = fs::remove_dir(&group.directory);
            group.directory.parent().map(sweep);
        }
    }
}
