//! Who a sandbox is to the kernel. Never root: an id mapped from root reads root-only files and has no process limit.

use std::os::fd::OwnedFd;

use chock_policy::plan::Ids;
use chock_policy::user::ID_COUNT;
use rustix::process::{DumpableBehavior, Gid, Signal, Uid, getegid, geteuid, set_dumpable_behavior};
use rustix::thread::{CapabilitiesSecureBits, CapabilitySet, set_capabilities_secure_bits};
use serde::{Deserialize, Serialize};

use crate::process::{Namespaces, USER_NAMESPACE_REMEDY, fork};
use crate::procfs::Proc;
use crate::{During, Error, Layer, Result, sys, users};

/// The id that root's sandboxes take. No distribution hands out ids from this part of the range.
const RESERVED: u32 = 0x7000_c0c0;
/// Its stand-in where a container maps only a few ids.
const NOBODY: u32 = 65_534;
/// What root appears as inside. Programs that believe they are root try things that fail.
const ORDINARY: Ids = Ids { uid: 1000, gid: 1000 };

/// To mount, to hand files to the calls' id, to change to that id, and to end its processes.
const NEEDED_BY_ROOT: CapabilitySet = CapabilitySet::SYS_ADMIN
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::KILL);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The ids that the calls see.
    pub inside: Ids,
    /// The ids that they have outside every namespace of Chock's.
    pub outside: Ids,
    /// Whether set-up starts as real root, and gives that up.
    pub privileged: bool,
    /// In a sandbox with [all users](crate::users): where their block of ids starts outside.
    pub others: Option<Ids>,
}

/// The id outside this process's user namespace that `id` stands for.
fn mapped(map: &str, id: u32) -> Option<u64> {
    map.lines().find_map(|line| {
        let fields: Vec<u64> = line.split_whitespace().map_while(|field| field.parse().ok()).collect();
        let [inside, outside, count] = fields[..] else { return None };
        u64::from(id).checked_sub(inside).filter(|offset| *offset < count).map(|offset| outside + offset)
    })
}

/// A container's root has fewer capabilities than its id promises, and each missing one would fail in its own way.
fn require(needed: CapabilitySet) -> Result<()> {
    let held = rustix::thread::capabilities(None).during(Layer::Identity, "read this process's capabilities")?;
    let missing: Vec<_> = (needed - held.effective).iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
    if missing.is_empty() {
        return Ok(());
    }
    Err(Error::new(Layer::Identity, "build a sandbox as root", format!("this root lacks {}", missing.join(", ")))
        .remedy("run chock as an ordinary user, or give the container what it lacks"))
}

impl Identity {
    pub fn of_this_process() -> Result<Self> {
        let own = Ids { uid: geteuid().as_raw(), gid: getegid().as_raw() };
        if own.uid != 0 {
            return Ok(Self { inside: own, outside: own, privileged: false, others: None });
        }
        let map = std::fs::read_to_string("/proc/self/uid_map").during(Layer::Identity, "read /proc/self/uid_map")?;
        // The root of a rootless container is an ordinary user to the kernel.
        if mapped(&map, 0).is_some_and(|outside| outside != 0) {
            require(CapabilitySet::SETFCAP)?;
            return Ok(Self { inside: ORDINARY, outside: own, privileged: false, others: None });
        }
        require(NEEDED_BY_ROOT)?;
        let id = [RESERVED, NOBODY].into_iter().find(|id| mapped(&map, *id).is_some()).ok_or_else(|| {
            Error::new(Layer::Identity, "give up root", "this user namespace has no unprivileged id to change to")
                .remedy(format!("map id {NOBODY} into the container, or start it as an ordinary user"))
        })?;
        Ok(Self { inside: ORDINARY, outside: Ids { uid: id, gid: id }, privileged: true, others: None })
    }

    /// The same for a sandbox with a root and other users.
    pub fn with_all_users(self) -> Result<Self> {
        if !self.privileged {
            return Ok(Self { others: Some(users::first_ids(self.outside.uid)?), ..self });
        }
        let map = std::fs::read_to_string("/proc/self/uid_map").during(Layer::Identity, "read /proc/self/uid_map")?;
        if mapped(&map, users::OTHERS.uid + ID_COUNT).is_none() {
            let cause = "this user namespace has no ids to spare";
            return Err(Error::new(Layer::Identity, "give the sandbox a root and other users", cause)
                .remedy("run chock as an ordinary user who has subordinate ids, or use `--driver microvm`"));
        }
        Ok(Self { others: Some(users::OTHERS), ..self })
    }

    /// Leaves root for the outside ids. Capabilities stay until a user namespace is entered, since some hosts let only
    /// the capable create one.
    pub(crate) fn leave_root(&self) -> Result<()> {
        let (uid, gid) = (Uid::from_raw(self.outside.uid), Gid::from_raw(self.outside.gid));
        let changing = format!("change from root to user {}", self.outside.uid);
        set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP).during(Layer::Identity, &changing)?;
        rustix::thread::set_thread_groups(&[]).during(Layer::Identity, &changing)?;
        rustix::thread::set_thread_res_gid(gid, gid, gid).during(Layer::Identity, &changing)?;
        rustix::thread::set_thread_res_uid(uid, uid, uid).during(Layer::Identity, &changing)
    }
}

fn write_maps(proc: &Proc, process: &str, inside: Ids, outside: Ids) -> std::io::Result<()> {
    proc.write(&format!("{process}/setgroups"), "deny")?;
    proc.write(&format!("{process}/uid_map"), &format!("{} {} 1", inside.uid, outside.uid))?;
    proc.write(&format!("{process}/gid_map"), &format!("{} {} 1", inside.gid, outside.gid))
}

/// Gives this process its ids in the user namespace that it has just entered, and closes it to inspection.
pub fn map_self(proc: &Proc, inside: Ids, outside: Ids) -> Result<()> {
    // The map files of a process that cannot be inspected belong to root.
    set_dumpable_behavior(DumpableBehavior::Dumpable).during(Layer::Identity, "open the id maps")?;
    write_maps(proc, "self", inside, outside)
        .during(Layer::Namespaces, "write the id maps")
        .map_err(|error| error.remedy(USER_NAMESPACE_REMEDY))?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable).during(Layer::Identity, "close a process to inspection")
}

/// A user namespace for an id-mapped mount, through which files of `owner` belong to `to`. Needs root.
pub(crate) fn owner_map(proc: &Proc, owner: Ids, to: Ids) -> Result<OwnedFd> {
    let holder = fork(Namespaces::CLONE_NEWUSER, || {
        loop {
            _ = sys::wait_for_signal();
        }
    })?;
    let process = holder.pid.as_raw_nonzero().to_string();
    let namespace = write_maps(proc, &process, owner, to).and_then(|()| proc.namespace(&process, "user"));
    holder.signal(Signal::KILL);
    holder.wait()?;
    namespace.during(Layer::Identity, format_args!("map the files of user {}", owner.uid))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_found_in_their_range() {
        let rootless = "         0       1000          1\n         1     100000      65536\n";
        assert_eq!((mapped(rootless, 0), mapped(rootless, NOBODY)), (Some(1000), Some(165_533)));
        assert_eq!(mapped(rootless, RESERVED), None);
        assert_eq!(mapped("0 0 4294967295\n", RESERVED), Some(RESERVED.into()));
    }
}
