//! One layer by itself, put together here from Chock's own pieces, so that `chock` needs no switch to leave one out.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use chock_confine::identity::{self, Identity};
use chock_confine::process::{self, Namespaces, Status};
use chock_confine::procfs::{self, Proc};
use chock_confine::rlimits::Rlimits;
use chock_confine::root::{self, Layout, Seal};
use chock_confine::seccomp::{CallOptions, Table};
use chock_confine::{landlock, network, privileges};
use chock_policy::plan::{Cap, Class, Content, Ids, Limits, Node, Scratch, Source};

use super::{Job, REFUSED, Target};
use crate::layer::Layer;
use crate::site::Place;

pub const PART: &str = "--be-one-layer";

/// The caps of the `resources` cases, and of the limits by themselves.
pub const PROCESSES: u64 = 24;
pub const OPEN_FILES: u64 = 64;
pub const DISK_BYTES: u64 = 32 << 20;

pub struct Alone(pub Layer);

impl Alone {
    pub const LAYERS: [Layer; 7] = [
        Layer::Mounts,
        Layer::Namespaces,
        Layer::Network,
        Layer::Landlock,
        Layer::Seccomp,
        Layer::Capabilities,
        Layer::Limits,
    ];
}

impl Target for Alone {
    fn command(&self, job: &Job<'_>) -> Result<Command> {
        let mut command = super::command(std::env::current_exe()?);
        command.arg(PART).arg(serde_json::to_string(&self.0)?).arg(&job.site.root).args(job.words()?);
        Ok(command)
    }
}

/// `words` are the layer, the directory above the places, and the command.
pub fn main(words: &[String]) -> Result<u8> {
    let [layer, root, program, arguments @ ..] = words else { bail!("{PART} is for the suite's own use") };
    let layer: Layer = serde_json::from_str(layer)?;
    let nodes = nodes(root.as_ref(), program.as_ref())?;
    let outside = Ids { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() };
    let identity = Identity { inside: Ids { uid: 1000, gid: 1000 }, outside, privileged: false, others: None };
    let (user, tree) = (Namespaces::CLONE_NEWUSER, Namespaces::CLONE_NEWNS | Namespaces::CLONE_NEWPID);
    // An ordinary user gets other namespaces only inside a user namespace, and a /proc only for a pid namespace.
    let namespaces = match layer {
        Layer::Mounts => user | tree,
        Layer::Namespaces => user | tree | Namespaces::CLONE_NEWIPC | Namespaces::CLONE_NEWUTS,
        Layer::Network | Layer::Capabilities => user,
        _ => Namespaces::empty(),
    };
    let status = in_child(namespaces, || {
        if !namespaces.is_empty() {
            identity::map_self(&Proc::open()?, identity.inside, outside)?;
        }
        // A second fork, since signals treat a PID 1 differently.
        in_child(Namespaces::empty(), || {
            apply(layer, &nodes, identity)?;
            Err(Command::new(program).args(arguments).exec()).context("cannot run the probe")
        })
    })?;
    Ok(status.try_into()?)
}

fn in_child(namespaces: Namespaces, body: impl FnOnce() -> Result<i32>) -> Result<i32> {
    let child = process::fork(namespaces, || {
        process::die_with_parent().map_err(Into::into).and_then(|()| body()).unwrap_or_else(|error| {
            eprintln!("{error:#}");
            REFUSED
        })
    })?;
    Ok(match child.wait()? {
        Status::Exited(status) => status,
        Status::Signalled(signal) => 128 + signal,
    })
}

fn apply(layer: Layer, nodes: &[Node], identity: Identity) -> Result<()> {
    match layer {
        Layer::Mounts => {
            root::enter(Layout::fixed(nodes, &Scratch::HostMemory { bytes: 1 << 30 }, identity, Seal::Everything))?;
        }
        Layer::Namespaces => procfs::mount_fresh()?,
        Layer::Network => {
            network::leave_host()?;
            network::raise_loopback()?;
        }
        Layer::Landlock => {
            rustix::thread::set_no_new_privs(true)?;
            landlock::Rules::for_call(landlock::Version::of_this_kernel()?, nodes, false).enforce()?;
        }
        Layer::Seccomp => {
            // A core dump would go to the host's handler.
            let none = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
            rustix::process::setrlimit(rustix::process::Resource::Core, none)?;
            Table::for_call(CallOptions { refuse_set_id: true, ..CallOptions::default() }).compile()?.install()?;
        }
        Layer::Capabilities => privileges::drop_all()?,
        Layer::Limits => {
            let cap = |value| Cap { value, required: false };
            // Without a user namespace, a limit on processes would count all of the user's.
            let (pids, memory_bytes) = (cap(u32::MAX.into()), cap(u64::MAX));
            let (open_files, file_bytes) = (cap(OPEN_FILES), cap(DISK_BYTES));
            Rlimits::new(&Limits { memory_bytes, pids, cpu_thousandths: None, open_files, file_bytes }, 0)?.apply()?;
        }
        other => bail!("the layer {other:?} cannot run alone"),
    }
    Ok(())
}

/// A call's root, less /tmp and the home directory: without the mounts, those would be the host's.
pub fn nodes(root: &Path, probe: &Path) -> Result<Vec<Node>> {
    let source = |path: PathBuf, class| Source { path, class };
    let mut nodes = Vec::new();
    let mut add = |target: PathBuf, content| nodes.push(Node { target, content });
    for path in ["/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache"].map(PathBuf::from) {
        match path.canonicalize() {
            Ok(real) if real == path => add(path, Content::ReadOnly(source(real, Class::System))),
            Ok(real) => add(path, Content::Link(real)),
            Err(_) => {}
        }
    }
    add("/dev/null".into(), Content::Device { source: "/dev/null".into(), number: None });
    add("/proc".into(), Content::Proc);
    add(probe.into(), Content::ReadOnly(source(probe.into(), Class::Granted)));
    let granted = |place: Place| source(place.under(root), Class::Granted);
    add(
        Place::Project.under(root),
        Content::Overlay { lower: granted(Place::Project), layer: None, cover: Vec::new(), pinned: None },
    );
    add(Place::Read.under(root), Content::ReadOnly(granted(Place::Read)));
    add(Place::Write.under(root), Content::Writable(granted(Place::Write)));
    nodes.sort_by(|a, b| a.target.cmp(&b.target));
    Ok(nodes)
}
