//! The microvm driver: the keeper runs in a KVM guest, whose monitor is jailed.

mod agent;
mod guest;
mod later_grants;
mod monitor;
mod name_filter;
mod saving;
mod shares;
mod snapshot;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;

use chock_common::Context as _;
use chock_image::{Image, Snapshot};
use chock_policy::plan::{Cap, LimitReport};
use chock_policy::{Boot, Settings, Trace};

use self::guest::{Origin, spawn_monitor};
pub use self::monitor::MONITOR;
use self::monitor::Shape;
use super::interface::{Abilities, Driver, SavedMachine, StartRequest, Started, limit};
use crate::error::{Error, Result};
use crate::spawner;
use crate::state::Stored;

pub struct Microvm;

impl Driver for Microvm {
    fn abilities(&self) -> Abilities {
        Abilities {
            has_own_disk: true,
            filters_by_name: true,
            own_devices: Some(&["/dev/fuse", "/dev/net/tun", "/dev/hwrng"]),
            trial: &[("driver", "microvm"), ("memory", "256m")],
        }
    }

    fn limits(&self, settings: &Settings) -> Vec<LimitReport> {
        vec![
            limit("guest_memory", settings.memory().value.bytes(), "guest size"),
            limit("vcpus", settings.cpus().map_or(1, |cpus| cpus.value.rounded_up().into()), "guest size"),
            limit("disk", settings.disk().value.bytes(), "scratch disk size"),
        ]
    }

    fn start(&self, request: StartRequest<'_>) -> Result<Started> {
        let StartRequest { policy, mut plan, stored, link, saved, .. } = request;
        let kvm = open_device()?;
        let thousandths = plan.limits.cpu_thousandths.map_or(1000, |cap| cap.value);
        let shape = Shape {
            memory_bytes: plan.limits.memory_bytes.value.next_multiple_of(2 << 20),
            vcpus: thousandths.div_ceil(1000).try_into().unwrap_or(u8::MAX),
            has_tracer: policy.settings.trace() == Trace::Ebpf,
            starts_before_main: !spawner::was_forked_from_main(),
        };
        // Whole processors are capped by the number that the guest has.
        plan.limits.cpu_thousandths =
            (!thousandths.is_multiple_of(1000)).then_some(Cap { value: thousandths, required: true });
        let origin = match saved {
            Some(SavedMachine { pages, saved, is_own }) => {
                let (pages, saved) = (pages.try_clone().doing("open the checkpoint")?, saved.clone());
                if is_own { Origin::Checkpoint { pages, saved } } else { Origin::Fork { pages, saved } }
            }
            None => fresh_origin(policy.settings.boot(), shape, &kvm)?,
        };
        let disk = open_disk(stored, plan.limits.file_bytes.value)?;
        tracing::debug!("the guest's memory and disk are found");
        let mut shares = shares::split(&mut plan);
        shares.note_copied(&stored.path);
        if let Some(image) = &policy.image {
            shares.add_image(&mut plan, image);
        }
        if policy.stays {
            shares.add_reserve(&mut plan);
        }
        let guest = spawn_monitor(shape, origin, shares, !policy.has_one_call, (&kvm, &disk), link)?;
        Ok(Started { machine: Box::new(guest), plan })
    }
}

/// Makes the snapshot if there is none. Where the cache cannot hold one, the guest boots, which is only slower.
fn fresh_origin(boot: Boot, shape: Shape, kvm: &File) -> Result<Origin> {
    let slot = match Image::open() {
        Ok(image) if boot == Boot::Snapshot => snapshot::slot(shape, &image),
        _ => None,
    };
    let Some(slot) = slot else {
        probe(kvm)?;
        return Origin::cold();
    };
    let found = match slot.open() {
        // A snapshot shows that this boot of the host can run a guest, and the probe is not cheap.
        Ok(found) => Some(found),
        Err(_) => {
            probe(kvm)?;
            snapshot::build(&slot, shape, kvm)?
        }
    };
    let Some(Snapshot { pages, state }) = found else { return Origin::cold() };
    Ok(Origin::Snapshot { pages, saved: postcard::from_bytes(&state).doing("read the snapshot")?, slot })
}

/// Opens KVM, and checks that it can run Linux.
pub fn open_kvm() -> Result<File> {
    let kvm = open_device()?;
    probe(&kvm)?;
    Ok(kvm)
}

fn probe(kvm: &File) -> Result<()> {
    chock_vmm::probe(kvm.as_fd()).map_err(|error| Error::in_layer("kvm", error))
}

fn open_device() -> Result<File> {
    File::options().read(true).write(true).open("/dev/kvm").map_err(|error| {
        let remedy = match error.kind() {
            io::ErrorKind::PermissionDenied => {
                "join the `kvm` group with `sudo usermod -aG kvm $USER`, then log in again"
            }
            _ => {
                "turn on virtualisation in the firmware, or nested virtualisation in a VM; pass /dev/kvm to a container"
            }
        };
        Error::in_layer("kvm", format_args!("cannot open /dev/kvm: {error}; {remedy}"))
    })
}

/// The disk of a sandbox that ran before, or a new one.
fn open_disk(stored: &Stored, bytes: u64) -> Result<File> {
    let (path, mut options) = (stored.disk(), File::options());
    let opening = format!("open the scratch disk {}", path.display());
    match options.read(true).write(true).open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        opened => return Ok(opened.doing(opening)?),
    }
    let partial = path.with_extension("partial");
    let disk = options.create(true).truncate(true).mode(0o600).open(&partial).doing(&opening)?;
    chock_image::format_scratch(&disk, bytes).map_err(|error| Error::in_layer("guest", error))?;
    std::fs::rename(partial, path).doing(opening)?;
    Ok(disk)
}
