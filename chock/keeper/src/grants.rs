//! Grants that are added while a sandbox runs: the process that builds their mounts, and the keeper's side.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use chock_confine::identity::Identity;
use chock_confine::root::{self, Extender, Layout, Seal};
use chock_confine::{During, Error, Layer, Result, landlock, outer};
use chock_policy::plan::{Content, Node, Scratch};
use chock_wire::{Extension, GUEST_RESERVE, packet};
use serde::{Deserialize, Serialize};

/// Room for the masks.
const SCRATCH: Scratch = Scratch::HostMemory { bytes: 1 << 20 };

/// What the supervisor asks of [`build_mounts`].
#[derive(Debug, Serialize, Deserialize)]
pub struct MountRequest {
    pub nodes: Vec<Node>,
    /// The mounts to hand over, each with all beneath it.
    pub targets: Vec<PathBuf>,
    /// Whether a file server will stand between the calls and the host's sockets.
    pub is_for_guest: bool,
}

impl MountRequest {
    /// `added` are those of the `nodes` that lie beneath no other.
    pub fn new(nodes: Vec<Node>, added: &[Node], is_for_guest: bool) -> Self {
        let mounts = added.iter().filter(|node| !matches!(node.content, Content::Link(_)));
        Self { nodes, targets: mounts.map(|node| node.target.clone()).collect(), is_for_guest }
    }
}

/// Which read-only grants need an overlay in front of them on the host.
pub(crate) fn seal_on_host(landlock: landlock::Version) -> Seal {
    if landlock.guards_sockets() { Seal::BeneathWritable } else { Seal::Everything }
}

/// For a fork of the spawner. It reads a [`MountRequest`] from `requests`, and sends `keeper` one packet for each target.
/// A failure is a packet with its words and no mount.
pub fn build_mounts(requests: &OwnedFd, keeper: &OwnedFd) {
    let tell = |outcome: Result<()>| {
        if let Err(error) = outcome {
            _ = packet::send(keeper, error.to_string().as_bytes(), &[]);
        }
        0
    };
    let forked = Identity::of_this_process()
        .and_then(|identity| outer::fork(identity, || tell(send_mounts(identity, requests, keeper))));
    tell(forked.and_then(|builder| builder.watch_over()).map(drop));
}

fn send_mounts(identity: Identity, requests: &OwnedFd, keeper: &OwnedFd) -> Result<()> {
    let (request, _) = packet::receive_value::<MountRequest>(requests).during(Layer::Mounts, "read the grants")?;
    let seal = if request.is_for_guest { Seal::Nothing } else { seal_on_host(landlock::Version::of_this_kernel()?) };
    chock_confine::rlimits::raise_open_files()?;
    outer::begin(identity)?.enter_root(Layout::fixed(&request.nodes, &SCRATCH, identity, seal))?;
    for target in &request.targets {
        packet::send(keeper, b"mount", &[root::copy_mount(target)?.as_fd()])
            .during(Layer::Mounts, "hand over a grant")?;
    }
    Ok(())
}

/// Takes all that a builder which has ended has sent, so that nothing of a grant that fails is left for the next.
pub fn receive_mounts(socket: &OwnedFd) -> Result<Vec<OwnedFd>> {
    rustix::io::ioctl_fionbio(socket, true).during(Layer::Mounts, "take the grants' mounts")?;
    let (mut mounts, mut failure, mut buffer) = (Vec::new(), None, [0; 16 * 1024]);
    while let Ok((words @ [_, ..], mut descriptors)) = packet::receive(socket, &mut buffer) {
        match descriptors.pop() {
            Some(mount) => mounts.push(mount),
            None => failure = Some(Error::in_layer(Layer::Mounts, String::from_utf8_lossy(words))),
        }
    }
    failure.map_or(Ok(mounts), Err)
}

/// The keeper's side.
pub(crate) struct Grants {
    extender: Extender,
    /// On the host, where the mounts come.
    mounts: Option<OwnedFd>,
}

impl Grants {
    pub fn new(nodes: &[Node], writable: Vec<(PathBuf, OwnedFd)>, mounts: Option<OwnedFd>) -> Result<Self> {
        Ok(Self { extender: Extender::new(nodes, writable)?, mounts })
    }

    /// A mount for each added node that is no link.
    pub fn receive(&self, extension: &Extension) -> Result<Vec<OwnedFd>> {
        let Some(directory) = &extension.in_reserve else {
            return self.mounts.as_ref().map_or(Ok(Vec::new()), receive_mounts);
        };
        // What narrows a grant is on the monitor's side already.
        let copy = |node: &Node| {
            let source =
                Path::new(GUEST_RESERVE).join(directory).join(node.target.strip_prefix("/").unwrap_or(&node.target));
            match node.content {
                Content::Link(_) => None,
                Content::Writable(_) => Some(root::copy_mount(&source)),
                _ => Some(root::copy_read_only(&source)),
            }
        };
        extension.added.iter().filter_map(copy).collect()
    }

    /// Puts the nodes in place, and returns the targets of those that are mounts.
    pub fn attach(&self, added: &[Node], mounts: Vec<OwnedFd>, covered: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let copies = covered.iter().map(|target| root::copy_mount(target)).collect::<Result<Vec<_>>>()?;
        let (mut mounts, mut targets) = (mounts.into_iter(), Vec::new());
        for Node { target, content } in added {
            if let Content::Link(text) = content {
                self.extender.link(target, text)?;
                continue;
            }
            let mount =
                mounts.next().ok_or_else(|| Error::new(Layer::Mounts, "add a grant", "its mount did not come"))?;
            self.extender.mount(&mount, target)?;
            Extender::share(&mount)?;
            targets.push(target.clone());
        }
        for (copy, target) in copies.iter().zip(covered) {
            root::attach_copy(copy.as_fd(), target)?;
        }
        Ok(targets)
    }
}
