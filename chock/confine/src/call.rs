//! The layers of one call, in the order that they go on.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use chock_policy::plan::Scratch;
use chock_policy::plan::{Class, Content, Enforced, Ids, LimitReport, Limits, Node, Plan};
use chock_policy::user::Account;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::thread::CapabilitySet;

use crate::cgroup::{Birth, Birthplace, Cgroup, Controller, Version};
use crate::process::{self, Child, Namespaces};
use crate::procfs::{self, Proc};
use crate::rlimits::Rlimits;
use crate::seccomp::{CallOptions, Filter, Listener, Mark, Table};
use crate::users::Users;
use crate::{During, Layer, Result, identity, landlock, privileges, root, sys};

pub const HOSTNAME: &str = "chock";

/// What is worked out once for all of a sandbox's calls.
#[derive(Debug)]
pub struct Profile {
    ids: Ids,
    limits: Limits,
    rlimits: Rlimits,
    landlock: landlock::Rules,
    /// The same rules, where one PID 1 has loaded them for all its commands.
    loaded: RefCell<Option<landlock::Loaded>>,
    /// Where the user's grants are.
    granted: Vec<PathBuf>,
    pub filter: CallFilter,
    /// Set once the keeper has made the namespace of a sandbox with all users.
    pub users: Option<Users>,
    /// Whether a call is refused on a host that gives its filter no listener.
    pub needs_listener: bool,
    is_on_host: bool,
    has_read_only_proc: bool,
}

/// The calls' system call filter, and what it was compiled from.
#[derive(Debug)]
pub struct CallFilter {
    options: CallOptions,
    reported: Vec<i64>,
    pub table: Table,
    program: Filter,
    mark: Mark,
}

impl CallFilter {
    /// It holds the system calls in `reported` for its listener.
    pub fn compile(options: CallOptions, reported: Vec<i64>) -> Result<Self> {
        let (table, mark) = (Table::for_call(options), Mark::random().during(Layer::Seccomp, "draw a random number")?);
        let program = table.reporting(&reported, mark).compile_for_listener()?;
        Ok(Self { options, reported, table, program, mark })
    }

    fn is_for(&self, options: CallOptions, reported: &[i64]) -> bool {
        self.options == options && self.reported == reported
    }
}

/// Forks a call's PID 1, which must [`Profile::enter_namespaces`] next.
/// With a `birthplace` the child may start in the sandbox's cgroup, and `body` is told whether it has.
pub fn fork(has_all_users: bool, birthplace: Option<Birthplace>, body: impl FnOnce(Birth) -> i32) -> Result<Child> {
    // With all users, only the command enters the calls' user namespace, which therefore owns none of the others.
    let user = if has_all_users { Namespaces::empty() } else { Namespaces::CLONE_NEWUSER };
    let namespaces =
        user | Namespaces::CLONE_NEWNS | Namespaces::CLONE_NEWPID | Namespaces::CLONE_NEWIPC | Namespaces::CLONE_NEWUTS;
    process::fork_into(namespaces, birthplace, body)
}

/// Whether calls can leave a file where a user of the host could run it.
pub fn writes_to_the_host(nodes: &[Node]) -> bool {
    nodes.iter().any(|node| matches!(&node.content, Content::Writable(source) if source.class == Class::Granted))
}

fn granted_targets(nodes: &[Node]) -> Vec<PathBuf> {
    let is_granted = |node: &&Node| node.content.source().is_some_and(|source| source.class == Class::Granted);
    nodes.iter().filter(is_granted).map(|node| node.target.clone()).collect()
}

impl Profile {
    /// The filter holds the system calls in `reported` for its listener. `likely` was compiled before there was a plan,
    /// and is taken if it fits.
    pub fn new(
        plan: &Plan,
        landlock: landlock::Version,
        cgroup: &Cgroup,
        reported: Vec<i64>,
        likely: CallFilter,
    ) -> Result<Self> {
        // The rlimit on processes is one above the policy's, as it also counts the call's PID 1. Under a cgroup it is two
        // above, so that the cgroup's limit is met first: only a cgroup counts its refusals, which Chock then reports.
        let spare_processes = 1 + u64::from(cgroup.version(Controller::Pids).is_some());
        let options = CallOptions {
            debug: plan.debug,
            refuse_set_id: writes_to_the_host(&plan.nodes),
            has_root: plan.user.is_some(),
        };
        let mut rules = landlock::Rules::for_call(landlock, &plan.nodes, plan.debug);
        // A scope would keep each call from the others' processes and sockets. The namespaces still keep out all else.
        rules.has_scopes = !plan.shares_processes;
        Ok(Self {
            ids: plan.ids,
            limits: plan.limits,
            rlimits: Rlimits::new(&plan.limits, spare_processes)?,
            landlock: rules,
            loaded: RefCell::default(),
            granted: granted_targets(&plan.nodes),
            filter: if likely.is_for(options, &reported) { likely } else { CallFilter::compile(options, reported)? },
            users: None,
            needs_listener: true,
            is_on_host: matches!(plan.scratch, Scratch::HostMemory { .. }),
            has_read_only_proc: !plan.debug
                && plan.nodes.iter().any(|node| matches!(node.content, Content::Image { .. })),
        })
    }

    /// For a keeper that has entered its root, and whose plan has this `owner`.
    pub fn add_users(&mut self, owner: Account) -> Result<()> {
        self.users = Some(Users::create(self.ids, owner, self.rlimits.processes)?);
        Ok(())
    }

    /// A guest's file server gives every file of the host's to the user, whoever makes it.
    fn may_change_ids(&self) -> bool {
        !(self.is_on_host && self.refuses_set_id())
    }

    /// For a confined command: becomes `account`, or else the sandbox's own user.
    pub fn become_user(&self, account: Option<&Account>) -> Result<()> {
        let Some(users) = &self.users else { return Ok(()) };
        users.switch(account.unwrap_or(&users.owner), self.may_change_ids())
    }

    /// Makes the rules for later calls those of a root that has grown to `nodes`.
    pub fn extend(&mut self, nodes: &[Node]) -> Result<()> {
        let options = CallOptions { refuse_set_id: writes_to_the_host(nodes), ..self.filter.options };
        self.filter = CallFilter::compile(options, self.filter.reported.clone())?;
        self.landlock = self.landlock.for_other_nodes(nodes, options.debug);
        self.granted = granted_targets(nodes);
        Ok(())
    }

    pub fn refuses_set_id(&self) -> bool {
        self.filter.options.refuse_set_id
    }

    /// For a call's PID 1. It ends with no capability, closed to inspection, and outside the command's Landlock domain.
    pub fn enter_namespaces(&self, cgroup: &Cgroup, birth: Birth) -> Result<()> {
        self.set_up_namespaces(cgroup, birth)?;
        privileges::drop_all()
    }

    /// The same for the PID 1 that all calls share. It keeps one capability within its own namespaces, with which it gives
    /// each command a cgroup namespace and mounts later grants.
    pub fn enter_shared_namespaces(&self, cgroup: &Cgroup, birth: Birth) -> Result<()> {
        self.set_up_namespaces(cgroup, birth)?;
        privileges::forbid_gaining()?;
        privileges::keep_only(CapabilitySet::SYS_ADMIN)
    }

    fn set_up_namespaces(&self, cgroup: &Cgroup, birth: Birth) -> Result<()> {
        if self.users.is_some() {
            // The kernel does this by itself only for a new user namespace.
            mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
                .during(Layer::Mounts, "detach from the keeper's mounts")?;
        }
        procfs::mount_fresh()?;
        if self.users.is_none() {
            let proc = Proc::open()?;
            identity::map_self(&proc, self.ids, self.ids)?;
            // This limit is the new namespace's own. It stands behind the filter.
            proc.write("sys/user/max_user_namespaces", "0")
                .during(Layer::Namespaces, "forbid nested user namespaces")?;
        }
        procfs::mask(root::EMPTY_DIRECTORY)?;
        if self.has_read_only_proc {
            procfs::make_read_only()?;
        }
        rustix::system::sethostname(HOSTNAME.as_bytes()).during(Layer::Namespaces, "set the host name")?;
        if birth == Birth::Outside {
            cgroup.join()?;
        }
        nix::sched::unshare(Namespaces::CLONE_NEWCGROUP).during(Layer::Namespaces, "create a cgroup namespace")
    }

    /// For the PID 1 that all calls share, whenever its mounts have changed. Where this fails, or a single file is
    /// granted, each command loads the rules for itself.
    pub fn load_rules_for_all(&self) {
        // An amendment may mount a redacted copy over a granted file, and a loaded rule is tied to the old inode.
        let may_be_covered = self.granted.iter().any(|target| target.is_file());
        self.loaded.replace(if may_be_covered { None } else { self.landlock.load().ok() });
    }

    fn enforce_landlock(&self) -> Result<()> {
        self.loaded.take().map_or_else(|| self.landlock.load(), Ok)?.enforce()
    }

    /// For the process that will exec the command.
    pub fn confine_command(&self) -> Result<Option<Listener>> {
        // The filter ignores any later change to this limit.
        crate::rlimits::forbid_core_dumps()?;
        if let Some(users) = &self.users {
            users.join(self.may_change_ids())?;
        }
        self.enforce_landlock()?;
        match self.filter.program.install_with_listener() {
            // The same calls are then allowed and refused, and the kernel kills at a forbidden one by itself.
            Err(error) if !self.needs_listener && matches!(error.errno(), Some(libc::EBUSY | libc::EINVAL)) => {
                self.filter.table.compile()?.install().map(|()| None)
            }
            installed => installed.map(Some),
        }
    }

    /// Sends the listener, and `message`, to whoever will answer it.
    pub fn hand_over(&self, listener: Listener, socket: BorrowedFd<'_>, message: &[u8]) -> io::Result<()> {
        sys::send_marked(socket, message, listener.as_fd(), self.filter.mark.0)
    }

    pub fn grants(&self) -> impl Iterator<Item = landlock::Grant<'_>> {
        self.landlock.grants()
    }

    /// Last before exec, since a low limit on descriptors would stop the set-up itself.
    pub fn limit_command(&self) -> Result<()> {
        self.rlimits.apply()
    }

    /// What a call that got through every step above runs under.
    pub fn report(&self, cgroup: &Cgroup) -> Enforced {
        let limit = |limit: &str, value, controller: Option<Controller>, rlimit: bool| {
            let by_cgroup = controller.and_then(|controller| cgroup.version(controller)).map(|version| match version {
                Version::V1 => "cgroup v1",
                Version::V2 => "cgroup v2",
            });
            let by = by_cgroup.into_iter().chain(rlimit.then_some("rlimit")).map(Into::into).collect();
            LimitReport { limit: limit.into(), value, by }
        };
        let mut limits = vec![
            limit("memory", self.limits.memory_bytes.value, Some(Controller::Memory), false),
            limit("pids", self.limits.pids.value.min(self.rlimits.processes), Some(Controller::Pids), true),
            limit("files", self.rlimits.open_files, None, true),
            limit("file_size", self.rlimits.file_bytes, None, true),
        ];
        for unenforced in limits.iter_mut().filter(|limit| limit.limit == "memory" && limit.by.is_empty()) {
            unenforced.by.push("watched, approximate".into());
        }
        limits
            .extend(self.limits.cpu_thousandths.map(|cap| limit("millicpus", cap.value, Some(Controller::Cpu), false)));
        Enforced {
            namespaces: ["user", "mount", "pid", "ipc", "uts", "cgroup", "network"].map(Into::into).into(),
            landlock: self.landlock.report(),
            seccomp: self.filter.table.report(),
            limits,
            ..Enforced::default()
        }
    }
}
