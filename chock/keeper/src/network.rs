//! The keeper's side of the relay: it forks it, confines it, and lets it finish at the end.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use chock_confine::process::{self, Child, Namespaces, Status};
use chock_confine::procfs::Proc;
use chock_confine::seccomp::{Action, Table, Test};
use chock_confine::{During, Error, Layer, Result};
use chock_confine::{landlock, privileges, sys};
use chock_policy::network::{Destination, Name, Port};
use chock_relay::{Relay, Tripwire, namespace};
use chock_wire::{Failure, FromKeeper, NetworkSetup, link};
use rustix::fs::OFlags;
use rustix::process::DumpableBehavior;

use crate::control::{Control, to_failure};
use crate::names::Names;
use crate::streams::Streams;

const LAYER: Layer = Layer::Network;
const READY: u8 = 0;
const MAX_REPORT_BYTES: u64 = 4096;

pub enum Network {
    /// Nothing is allowed, so the relay would only explain refusals. It starts with the first packet.
    Waiting(Tripwire),
    Relaying {
        relay: Child,
        stop: UnixStream,
    },
    /// The relay of a closed network did not start, and the supervisor has yet to hear of it.
    Failed(Failure),
    /// Only loopback works.
    Unreachable,
}

impl Network {
    /// For a keeper that has left the host's network.
    pub fn prepare() -> Result<()> {
        chock_confine::network::raise_loopback()?;
        namespace::add_route().during(LAYER, "add the relay's route")
    }

    /// Comes after [`Self::prepare`], and before any call.
    pub fn start(setup: &NetworkSetup, streams: &Streams, names: &Names) -> Result<Self> {
        // Where this fails, the ports below 1024 stay closed, as they are for any user.
        _ = tune(namespace::FIRST_FREE_PORT);
        if setup.is_closed {
            return Ok(Tripwire::new()
                .during(LAYER, "watch for the first packet")
                .map_or_else(Self::failed, Self::Waiting));
        }
        let host_ports = setup.host_ports.iter().map(|(inside, to)| to.parse().map(|to| (*inside, to)));
        let host_ports = host_ports
            .collect::<std::result::Result<_, _>>()
            .map_err(|cause| Error::new(LAYER, "read the host's ports", cause))?;
        let published = setup.published.iter().map(|port| port.to_string().parse());
        let published = published
            .collect::<std::result::Result<_, _>>()
            .map_err(|cause| Error::new(LAYER, "read the published ports", cause))?;
        fork(host_ports, published, None, streams, names)
    }

    /// A closed network stays closed without its relay, so the sandbox goes on.
    fn failed(error: Error) -> Self {
        _ = namespace::remove_route();
        Self::Failed(to_failure(&error))
    }

    /// Tells the supervisor, once, if the relay did not start.
    pub fn report(&mut self, control: &mut Control) -> Result<()> {
        if let Self::Failed(failure) = self {
            control.send(&FromKeeper::NoRelay(failure.clone()))?;
            *self = Self::Unreachable;
        }
        Ok(())
    }

    /// When one of these is readable, call [`tend`](Self::tend).
    pub fn watches(&self) -> Vec<BorrowedFd<'_>> {
        match self {
            Self::Waiting(tripwire) => tripwire.descriptors().collect(),
            Self::Relaying { relay, .. } => vec![relay.as_fd()],
            Self::Failed(_) | Self::Unreachable => Vec::new(),
        }
    }

    pub fn tend(&mut self, streams: &Streams, names: &Names) -> Result<()> {
        match self {
            Self::Waiting(tripwire) => {
                *self = fork(Vec::new(), Vec::new(), Some(tripwire), streams, names).unwrap_or_else(Self::failed);
            }
            Self::Relaying { relay, .. } if relay.has_ended() => {
                let cause = match relay.wait()? {
                    Status::Exited(status) => format!("the relay ended with status {status}"),
                    Status::Signalled(signal) => format!("the relay was ended by signal {signal}"),
                };
                return Err(Error::new(LAYER, "keep the network", cause));
            }
            _ => {}
        }
        Ok(())
    }

    /// Leads more loopback addresses to the host, and starts the relay for that if need be.
    pub fn add_host_ports(&mut self, ports: &[SocketAddrV4], streams: &Streams, names: &Names) -> Result<()> {
        for inside in ports {
            if matches!(self, Self::Waiting(_)) {
                self.tend(streams, names)?;
            }
            chock_relay::add_host_port(*inside).during(LAYER, format_args!("lead {inside} to the host"))?;
        }
        Ok(())
    }

    /// Waits for the relay to pass on what the calls have sent. It takes a second at most.
    pub fn finish(&mut self) {
        if let Self::Relaying { relay, stop } = std::mem::replace(self, Self::Unreachable) {
            _ = stop.shutdown(std::net::Shutdown::Both);
            _ = relay.wait();
        }
    }
}

fn tune((path, value): (&str, &str)) -> std::io::Result<()> {
    File::from(Proc::open().map_err(std::io::Error::other)?.file(path, OFlags::WRONLY)?).write_all(value.as_bytes())
}

/// Returns once connections reach the relay, and it is confined.
#[expect(unsafe_code, reason = "a forked child closes the descriptors that it inherited")]
fn fork(
    host_ports: Vec<(SocketAddrV4, Destination)>,
    published: Vec<Port>,
    tripwire: Option<&Tripwire>,
    streams: &Streams,
    names: &Names,
) -> Result<Network> {
    let (stop, mut inner) = UnixStream::pair().during(LAYER, "create a socket pair")?;
    let relay = process::fork(Namespaces::empty(), move || {
        let set_up = || {
            let streams = match streams.descriptor() {
                Some(link) => Streams::Link(link.try_clone_to_owned().during(LAYER, "copy the link")?),
                None => Streams::Vsock,
            };
            let mut keep: Vec<_> = [inner.as_fd(), names.writer()].into_iter().chain(streams.descriptor()).collect();
            keep.extend(tripwire.into_iter().flat_map(Tripwire::descriptors));
            // SAFETY: this is a fresh fork. All that it goes on to use is in `keep`, and the rest belongs to the keeper's frames.
            unsafe { sys::close_all_except(&keep) }.during(LAYER, "close the keeper's descriptors")?;
            // Where this fails, the broker's records lack their process.
            _ = tune(namespace::INHERITED_MARKS);
            let relay = Relay::set_up(host_ports, published)
                .map_err(|cause| Error::new(LAYER, "redirect connections to the relay", cause))
                .map_err(|error| error.remedy("the kernel needs nftables with NAT: load nft_chain_nat and nft_nat"))?;
            tripwire.map(Tripwire::replay);
            for setting in namespace::BRIEF_TRACKING {
                _ = tune(setting)
            }
            let keep: Vec<_> = relay
                .descriptors()
                .into_iter()
                .chain([inner.as_fd(), names.writer()])
                .chain(streams.descriptor())
                .collect();
            // SAFETY: this closes only the tripwire's sockets, which are borrowed from the keeper's frames and not used again.
            unsafe { sys::close_all_except(&keep) }.during(LAYER, "close the raw sockets")?;
            confine(&streams)?;
            Ok::<_, Error>((relay, streams))
        };
        match set_up() {
            Ok((relay, streams)) => {
                _ = inner.write_all(&[READY]);
                let named = |address, name: &Name| names.tell(address, name.as_str());
                relay.run(move || streams.open(link::NETWORK), OwnedFd::from(inner), named).map_or(1, |()| 0)
            }
            Err(error) => inner.write_all(error.to_string().as_bytes()).map_or(2, |()| 1),
        }
    })?;
    let mut report = vec![b'?'];
    if (&stop).read_exact(&mut report).is_ok() && report == [READY] {
        return Ok(Network::Relaying { relay, stop });
    }
    _ = (&stop).take(MAX_REPORT_BYTES).read_to_end(&mut report);
    relay.wait()?;
    Err(Error::new(LAYER, "start the relay", String::from_utf8_lossy(&report)))
}

/// The relay parses what calls send, so it keeps no capability, no file and few system calls.
fn confine(streams: &Streams) -> Result<()> {
    rustix::thread::set_name(c"chock-relay").during(LAYER, "name the relay")?;
    sys::block_signals().during(LAYER, "block signals")?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).during(LAYER, "close the relay's memory")?;
    privileges::drop_all()?;
    landlock::Rules::for_relay(landlock::Version::of_this_kernel()?).enforce()?;
    system_calls(matches!(streams, Streams::Vsock)).compile()?.install()
}

fn system_calls(is_in_guest: bool) -> Table {
    use chock_confine::arch::numbers::*;
    let mut table = Table { entries: BTreeMap::new(), otherwise: Action::Fail(EPERM) };
    macro_rules! list {
        ($action:expr, $reason:literal, $($call:ident)+) => { table.add($action, $reason, &[$(($call, stringify!($call))),+]) };
    }
    list!(Action::Allow, "connections", SYS_accept4 SYS_connect SYS_getsockopt SYS_setsockopt SYS_shutdown SYS_close);
    list!(Action::Allow, "bytes", SYS_read SYS_write SYS_recvfrom SYS_sendto SYS_recvmsg SYS_sendmsg SYS_splice SYS_pipe2);
    list!(Action::Allow, "the event loop", SYS_epoll_create1 SYS_epoll_ctl SYS_epoll_wait SYS_epoll_pwait SYS_eventfd2);
    list!(Action::Allow, "waiting", SYS_poll SYS_ppoll SYS_futex SYS_clock_gettime SYS_restart_syscall SYS_fcntl);
    list!(Action::Allow, "the runtime", SYS_brk SYS_mmap SYS_mremap SYS_munmap SYS_madvise SYS_getrandom SYS_exit_group);
    list!(table.otherwise, "refused but for the exceptions", SYS_socket SYS_ioctl);
    let families = [AF_INET, AF_INET6].into_iter().chain(is_in_guest.then_some(AF_VSOCK));
    let stream_of = |family: c_int| {
        vec![
            Test::equals(0, family.cast_unsigned()),
            Test { argument: 1, mask: 0xf, value: SOCK_STREAM.cast_unsigned() },
        ]
    };
    table.except(
        SYS_socket,
        Action::Allow,
        "published ports, and streams to the host",
        families.map(stream_of).collect(),
    );
    let non_blocking = vec![Test::equals(1, u32::try_from(FIONBIO).unwrap_or_default())];
    table.except(SYS_ioctl, Action::Allow, "sockets must not block", vec![non_blocking]);
    table.except(SYS_mmap, table.otherwise, "no new code", vec![vec![Test::has(2, PROT_EXEC.cast_unsigned())]]);
    table
}
