//! A sandbox with a root and other users.
//!
//! One of its users, the *owner*, has the ids that the only user of any other sandbox has, and so owns the project. The
//! others have a block of ids that belong to nobody else. Two user namespaces make that so:
//!
//! | Namespace | Has | Owns |
//! |---|---|---|
//! | the keeper's | the keeper's ids, and the block from [`OTHERS`] on | the network, the mounts and every other namespace |
//! | the calls' | the ids from 0 to 65535 | nothing |
//!
//! So root's capabilities count only for files and processes of those ids.

mod holder;
mod subordinate;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use chock_policy::plan::Ids;
use chock_policy::user::{Account, ID_COUNT};
use rustix::process::{DumpableBehavior, Gid, Pid, Uid, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, LinkNameSpaceType};

use self::holder::{Holder, Range};
pub(crate) use self::subordinate::first_ids;
use crate::identity::Identity;
use crate::procfs::Proc;
use crate::{During, Error, Layer, Result, privileges};

const LAYER: Layer = Layer::Identity;
/// Where the block starts in the keeper's namespace, in a guest, and on the host when root runs Chock.
pub const OTHERS: Ids = Ids { uid: 0x7001_0000, gid: 0x7001_0000 };
/// Chock's own processes that the limit on all users together counts too.
const SPARE_PROCESSES: u64 = 8;

const OVER_FILES: CapabilitySet = CapabilitySet::DAC_OVERRIDE.union(CapabilitySet::FOWNER).union(CapabilitySet::KILL);
/// With these, root could give a file of the host's to an id from which the user cannot take it back.
const OVER_IDS: CapabilitySet =
    CapabilitySet::CHOWN.union(CapabilitySet::FSETID).union(CapabilitySet::SETUID).union(CapabilitySet::SETGID);

/// What the ids `inside` are to a keeper that has the ids `own`.
pub fn to_keeper(inside: Ids, owner: Ids, own: Ids) -> Ids {
    Ids {
        uid: if inside.uid == owner.uid { own.uid } else { OTHERS.uid + inside.uid },
        gid: if inside.gid == owner.gid { own.gid } else { OTHERS.gid + inside.gid },
    }
}

fn join(namespace: BorrowedFd<'_>) -> Result<()> {
    thread::move_into_link_name_space(namespace, Some(LinkNameSpaceType::User)).during(LAYER, "enter a user namespace")
}

/// Moves this process, which must have one thread, into a new namespace like the keeper's. Root gives up root for that.
pub fn enter(identity: Identity, proc: &Proc) -> Result<()> {
    let Identity { inside, outside, privileged, others } = identity;
    let others = others.ok_or_else(|| Error::new(LAYER, "map the sandbox's users", "it has only one"))?;
    let maps = [
        [[inside.uid, outside.uid, 1], [OTHERS.uid, others.uid, ID_COUNT]].to_vec(),
        [[inside.gid, outside.gid, 1], [OTHERS.gid, others.gid, ID_COUNT]].to_vec(),
    ];
    let holder = Holder::start(None)?;
    if privileged {
        holder.write(proc, &maps)?;
    } else {
        subordinate::have_written(holder.pid(), &maps)?;
    }
    let namespace = holder.finish(proc, &maps)?;
    if privileged {
        identity.leave_root()?;
    }
    join(namespace.as_fd())?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable).during(LAYER, "close a process to inspection")
}

/// The calls' user namespace.
#[derive(Debug)]
pub struct Users {
    namespace: OwnedFd,
    pub owner: Account,
    /// The keeper's ids.
    own: Ids,
}

/// Who has made a system call, as the keeper sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// It has the keeper's ids, and no capability.
    Owner,
    Root,
    Other(Ids),
}

impl Users {
    /// For a keeper that has the ids `own`, in its own root. `processes` caps those of all users together.
    pub fn create(own: Ids, owner: Account, processes: u64) -> Result<Self> {
        let around = |owner: u32, own: u32, others: u32| -> Vec<Range> {
            let ranges = [[0, others, owner], [owner, own, 1], [owner + 1, others + owner + 1, ID_COUNT - owner - 1]];
            ranges.into_iter().filter(|[.., count]| *count > 0).collect()
        };
        let maps = [around(owner.ids.uid, own.uid, OTHERS.uid), around(owner.ids.gid, own.gid, OTHERS.gid)];
        let (proc, holder) = (Proc::open()?, Holder::start(Some(processes + SPARE_PROCESSES))?);
        holder.write(&proc, &maps)?;
        let namespace = holder.finish(&proc, &maps)?;
        // This limit holds for all beneath the keeper's namespace. It stands behind the filter.
        proc.write("sys/user/max_user_namespaces", "0").during(Layer::Namespaces, "forbid nested user namespaces")?;
        Ok(Self { namespace, owner, own })
    }

    /// For the process that will exec a command. Afterwards it has no power beyond what [`Self::switch`] needs.
    pub(crate) fn join(&self, may_change_ids: bool) -> Result<()> {
        join(self.namespace.as_fd())?;
        privileges::forbid_gaining_beyond(if may_change_ids { OVER_FILES | OVER_IDS } else { OVER_FILES })?;
        privileges::keep_only(OVER_FILES | OVER_IDS)
    }

    /// Becomes that user, and gives it the standard streams so that it can open `/dev/stdout`.
    pub(crate) fn switch(&self, account: &Account, may_change_ids: bool) -> Result<()> {
        let changing = format!("change to user {}", account.name);
        if !may_change_ids && account.ids != self.owner.ids {
            return Err(Error::new(LAYER, changing, "it would make files on the host that are not yours")
                .remedy("drop `--in-place` and the `write` grants, or use `--driver microvm`"));
        }
        let (uid, gid) = (Uid::from_raw(account.ids.uid), Gid::from_raw(account.ids.gid));
        let groups: Vec<_> =
            if may_change_ids { account.groups.iter().copied().map(Gid::from_raw).collect() } else { Vec::new() };
        let change = || {
            for stream in [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()] {
                rustix::fs::fchown(stream, Some(uid), Some(gid))?;
            }
            thread::set_thread_groups(&groups)?;
            thread::set_thread_res_gid(gid, gid, gid)?;
            thread::set_thread_res_uid(uid, uid, uid)?;
            // A change of ids closes a process to the tracer.
            set_dumpable_behavior(DumpableBehavior::Dumpable)
        };
        change().during(LAYER, changing)?;
        privileges::keep_only(match (uid.is_root(), may_change_ids) {
            (true, true) => OVER_FILES | OVER_IDS,
            (true, false) => OVER_FILES,
            (false, _) => CapabilitySet::empty(),
        })
    }

    pub fn caller(&self, thread: Pid) -> Caller {
        // This directory has the thread's effective ids, even where the files in it do not.
        let Ok(status) = rustix::fs::stat(format!("/proc/{thread}")) else { return Caller::Owner };
        match (Ids { uid: status.st_uid, gid: status.st_gid }) {
            ids if ids.uid == to_keeper(Ids::ROOT, self.owner.ids, self.own).uid => Caller::Root,
            ids if ids == self.own => Caller::Owner,
            ids => Caller::Other(ids),
        }
    }
}

impl AsFd for Users {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }
}

impl Caller {
    /// Runs `act` with the caller's ids as the real ones, which access(2) judges by. Changing the others would undo the
    /// keeper's tie to its parent.
    pub fn lend_ids<T>(self, act: impl FnOnce() -> T) -> Result<T> {
        let Self::Other(ids) = self else { return Ok(act()) };
        let set = |uid: Uid, gid: Gid| {
            thread::set_thread_res_gid(gid, None, None)?;
            thread::set_thread_res_uid(uid, None, None)
        };
        set(Uid::from_raw(ids.uid), Gid::from_raw(ids.gid)).during(LAYER, "take a caller's ids")?;
        let outcome = act();
        set(rustix::process::geteuid(), rustix::process::getegid()).during(LAYER, "give a caller's ids back")?;
        Ok(outcome)
    }
}
