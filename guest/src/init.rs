//! PID 1 of a guest. The executable that started the sandbox is packed as the guest's `/init`, and comes here.

use std::fs;
use std::io::Write;
use std::mem::ManuallyDrop;

use chock_audit::ebpf::Tracer;
use chock_confine::identity::Identity;
use chock_confine::{During, Layer, Result};
use chock_confine::{sys, users};
use chock_keeper::control::Control;
use chock_keeper::launcher::{self, Launch};
use chock_keeper::streams::Streams;
use chock_wire::{GUEST_LAYER, GUEST_SCRATCH, GUEST_SHARES, Setup};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_move, unmount};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::system::{RebootCommand, reboot};

use crate::export::Exporter;
use crate::host_changes::FileServerChanges;
use crate::{agent, memory};

/// The argument that the guest's kernel passes to init.
pub const ARGUMENT: &str = "chock-guest-init";
/// With this variable, init loads the eBPF tracer before it greets the supervisor, so that a snapshot has it.
pub const EARLY_TRACER: &str = "CHOCK_EARLY_TRACER";
/// With this variable, init takes over before the `main` of the executable that it is part of.
pub const BEFORE_MAIN: &str = "CHOCK_BEFORE_MAIN";

const LAYER: Layer = Layer::Guest;
const DISK: &str = "/disk";
const CGROUPS: &str = "/sys/fs/cgroup";
const MAX_OPEN_FILES: u64 = 1 << 20;

#[derive(PartialEq, Eq)]
enum Disk {
    Needed,
    /// The host is about to remove it, so it need not be left in order.
    Unneeded,
}

/// Whether the kernel started this process as a guest's init.
pub fn is_this_process() -> bool {
    std::process::id() == 1 && std::env::args_os().eq(["/init", ARGUMENT].map(std::ffi::OsString::from))
}

/// Runs the sandbox, then ends the machine.
pub fn run() -> ! {
    let disk = boot_and_serve().unwrap_or_else(|error| {
        _ = writeln!(std::io::stderr(), "chock: {error}");
        Disk::Needed
    });
    if disk == Disk::Needed && unmount(DISK, UnmountFlags::empty()).is_err() {
        rustix::fs::sync();
    }
    _ = reboot(RebootCommand::Restart);
    sys::exit(1)
}

fn mount_on(target: &str, kind: &str, source: &str, flags: MountFlags, options: &std::ffi::CStr) -> Result<()> {
    fs::create_dir_all(target).during(LAYER, format_args!("mount {kind} on {target}"))?;
    mount(source, target, kind, flags | MountFlags::NOSUID, options)
        .during(LAYER, format_args!("mount {kind} on {target}"))
}

/// Everything that is the same for every project.
fn boot() -> Result<()> {
    sys::block_signals().during(LAYER, "reset the signals")?;
    sys::restore_default_actions().during(LAYER, "reset the signals")?;
    // The initial root cannot be pivoted away from.
    mount_on("/mnt", "tmpfs", "root", MountFlags::empty(), c"mode=0755")?;
    rustix::process::chdir("/mnt").during(LAYER, "leave the initial root")?;
    mount_move(".", "/").during(LAYER, "leave the initial root")?;
    rustix::process::chroot(".").during(LAYER, "leave the initial root")?;
    mount_on("/proc", "proc", "proc", MountFlags::NODEV, c"")?;
    mount_on("/sys", "sysfs", "sysfs", MountFlags::NODEV, c"")?;
    mount_on("/dev", "devtmpfs", "devtmpfs", MountFlags::empty(), c"")?;
    // Without `favordynmods`, each call would wait out an RCU grace period to join its group.
    mount_on(CGROUPS, "cgroup2", "cgroup2", MountFlags::NODEV, c"favordynmods")?;
    fs::write(format!("{CGROUPS}/cgroup.subtree_control"), "+memory +pids +cpu")
        .during(LAYER, "enable the cgroup controllers")?;
    // The first group makes the kernel patch its allocators' code. Done here, a snapshot has that, and shares the pages.
    fs::create_dir(format!("{CGROUPS}/first")).during(LAYER, "create the first cgroup")?;
    // The kernel sizes these by the guest's memory. The policy's limits are the ones that count.
    setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(MAX_OPEN_FILES) })
        .during(LAYER, "raise the guest's limits")?;
    setrlimit(Resource::Nproc, Rlimit { current: None, maximum: None }).during(LAYER, "raise the guest's limits")
}

fn boot_and_serve() -> Result<Disk> {
    boot()?;
    // If the tracer fails to load, it is tried again once there is a supervisor to tell.
    let tracer = if std::env::var_os(EARLY_TRACER).is_some() { Tracer::load().ok() } else { None };
    // Detaching it would wait out a grace period for each program, in a machine that is about to end.
    let mut tracer = ManuallyDrop::new(tracer);
    let mut control = Control::open(Streams::Vsock)?;
    let disk = serve(&mut control, tracer.as_mut()).inspect_err(|error| control.fail(error)).unwrap_or(Disk::Needed);
    // A reboot would drop what the socket has not sent yet.
    control.linger();
    Ok(disk)
}

fn serve(control: &mut Control, tracer: Option<&mut Tracer>) -> Result<Disk> {
    let mut setup = control.wait_for_setup()?;
    prepare(&mut setup)?;
    let others = setup.plan.user.is_some().then_some(users::OTHERS);
    let identity = Identity { inside: setup.plan.ids, outside: setup.plan.ids, privileged: true, others };
    if !setup.has_one_call {
        agent::start(DISK, CGROUPS)?;
    }
    let exporter = Exporter::start(&setup.plan)?;
    let host_changes = FileServerChanges::open().during(LAYER, "open the shares")?;
    let launched = launcher::launch(control, &setup, Launch { identity, tracer, host_changes: Some(&host_changes) });
    let is_unchanged = exporter.finish();
    launched.map(|()| if is_unchanged && setup.has_one_call { Disk::Unneeded } else { Disk::Needed })
}

fn prepare_disk(setup: &Setup) -> std::io::Result<()> {
    for stale in [GUEST_SCRATCH].into_iter().chain(setup.is_workspace_new.then_some(GUEST_LAYER)) {
        if fs::exists(stale)? {
            fs::remove_dir_all(stale)?;
        }
    }
    fs::create_dir_all(GUEST_LAYER)?;
    fs::create_dir(GUEST_SCRATCH)?;
    setup.plan.kept.iter().try_for_each(fs::create_dir_all)
}

fn prepare(setup: &mut Setup) -> Result<()> {
    agent::refresh(&setup.freshness).during(LAYER, "set the clock and reseed the random generator")?;
    mount_on(GUEST_SHARES, "virtiofs", "chock", MountFlags::NODEV, c"")?;
    // The disk is sparse, so its inode tables already read as zeros.
    mount_on(DISK, "ext4", "/dev/vda", MountFlags::NODEV, c"noinit_itable,no_prefetch_block_bitmaps,errors=panic")?;
    prepare_disk(setup).during(LAYER, "prepare the scratch disk")?;

    let available = memory::for_calls().during(LAYER, "measure the guest's memory")?;
    let memory = &mut setup.plan.limits.memory_bytes;
    memory.value = memory.value.min(available);
    Ok(())
}
