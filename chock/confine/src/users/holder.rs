//! A process that holds a new user namespace while another writes its maps. A process cannot map more than itself.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;

use rustix::fs::OFlags;
use rustix::process::{DumpableBehavior, Pid, Resource, Rlimit, Signal, getrlimit, set_dumpable_behavior, setrlimit};

use super::LAYER;
use crate::process::{self, Child, Namespaces, USER_NAMESPACE_REMEDY};
use crate::procfs::Proc;
use crate::{During, Error, Layer, Result, sys};

/// The first id inside, the first outside, and how many.
pub(super) type Range = [u32; 3];
/// For users, and for groups.
pub(super) type Maps = [Vec<Range>; 2];

const FILES: [&str; 2] = ["uid_map", "gid_map"];

pub(super) struct Holder(Child);

fn hold(processes: Option<u64>) -> io::Result<()> {
    if let Some(processes) = processes {
        // The kernel caps a namespace's processes at its creator's limit.
        let most = Some(getrlimit(Resource::Nproc).maximum.map_or(processes, |inherited| inherited.min(processes)));
        setrlimit(Resource::Nproc, Rlimit { current: most, maximum: most })?;
    }
    nix::sched::unshare(Namespaces::CLONE_NEWUSER)?;
    process::die_with_parent().map_err(io::Error::other)?;
    // The map files of a process that cannot be inspected belong to root.
    Ok(set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

impl Holder {
    pub fn start(processes: Option<u64>) -> Result<Self> {
        let (mut heard, told) = io::pipe().during(LAYER, "create a pipe")?;
        let holder = Self(process::fork(Namespaces::empty(), move || {
            let errno = hold(processes).map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0);
            _ = rustix::io::write(&told, &errno.to_ne_bytes());
            loop {
                _ = sys::wait_for_signal();
            }
        })?);
        let mut errno = [0; 4];
        heard.read_exact(&mut errno).during(LAYER, "hear from a child")?;
        match i32::from_ne_bytes(errno) {
            0 => Ok(holder),
            errno => Err(io::Error::from_raw_os_error(errno))
                .during(Layer::Namespaces, "create a user namespace")
                .map_err(|error| error.remedy(USER_NAMESPACE_REMEDY)),
        }
    }

    pub fn pid(&self) -> Pid {
        self.0.pid
    }

    pub fn write(&self, proc: &Proc, maps: &Maps) -> Result<()> {
        for (file, map) in FILES.iter().zip(maps) {
            let text: String =
                map.iter().map(|[inside, outside, count]| format!("{inside} {outside} {count}\n")).collect();
            proc.write(&format!("{}/{file}", self.pid()), &text).during(LAYER, "write the id maps")?;
        }
        Ok(())
    }

    /// Returns the namespace, if it has exactly these maps.
    pub fn finish(self, proc: &Proc, maps: &Maps) -> Result<OwnedFd> {
        for (file, map) in FILES.iter().zip(maps) {
            let opened = proc.file(&format!("{}/{file}", self.pid()), OFlags::RDONLY);
            let text = opened.and_then(|it| io::read_to_string(File::from(it))).during(LAYER, "read the id maps")?;
            if !text.split_whitespace().map(str::parse).eq(map.iter().flatten().copied().map(Ok::<u32, _>)) {
                let found = text.split_whitespace().collect::<Vec<_>>().join(" ");
                return Err(Error::new(LAYER, "map the sandbox's users", format!("its {file} came out as `{found}`"))
                    .remedy("install newuidmap and newgidmap again"));
            }
        }
        proc.namespace(&self.pid().to_string(), "user").during(LAYER, "open a user namespace")
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.0.signal(Signal::KILL);
        _ = self.0.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn maps_that_are_not_those_asked_for_are_refused() {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let mut other = std::process::Command::new("unshare").args(["--map-root-user", "sleep", "60"]).spawn().unwrap();
        let pid = Pid::from_child(&other);
        while std::fs::read(format!("/proc/{pid}/comm")).unwrap() != b"sleep\n" {
            std::thread::yield_now();
        }
        let holder = Holder(Child::of(pid).unwrap());
        let refusal = holder.finish(&Proc::open().unwrap(), &[vec![[0, uid, 1]], vec![[1, gid, 1]]]).unwrap_err();
        assert!(refusal.to_string().contains("its gid_map came out as `0 "), "{refusal}");
        _ = other.wait();
    }
}
