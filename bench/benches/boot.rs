//! How long a guest takes to start, beside QEMU's microvm machine and Firecracker on the same kernel, and from a snapshot.

use std::env;
use std::fs::{self, File};
use std::io::{self, BufRead};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use chock_bench::{Bench, Comparison, Contestant, Place, Project, Staying, find, is_trial, monitor_memory};
use chock_image::{Image, format_scratch, initramfs_of_this_program};
use chock_vmm::{Config, Machine, Shares};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use serde_json::json;
use tempfile::NamedTempFile;

const MEMORY_MIB: u64 = 512;
const SCRATCH_BYTES: u64 = 16 << 30;
const FIRECRACKER: &str = "firecracker";
const REACHED_INIT: &str = "reached init";
const AS_MONITOR: &str = "--as-monitor";
/// What our monitor passes, so that QEMU's guest is no worse tuned. It has no keyboard controller to reset through.
const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 quiet panic=-1 tsc=reliable rcupdate.rcu_expedited=1 swiotlb=noforce reboot=t";

fn main() -> Result<()> {
    match env::args().collect::<Vec<_>>().as_slice() {
        [name, ..] if name == "/init" => return as_init(),
        [_, flag, initramfs, disk] if flag == AS_MONITOR => return as_monitor(initramfs, disk),
        _ => {}
    }
    let mut bench = Bench::from_arguments();
    bench.compare("boot/init", Place::Guest, || {
        let (ours, theirs) = (Guest::new()?, Guest::new()?);
        let comparison = Comparison::new(ours.under_chock()?).beside(theirs.under_qemu()?.target(0.6));
        Ok(comparison.beside_if_installed(FIRECRACKER, || theirs.under_firecracker())?.keeping((ours, theirs)))
    })?;
    bench.compare("boot/run", Place::Guest, || {
        let (project, guest) = (Project::new()?, Guest::new()?);
        let options = ["--driver", "microvm", "--memory", if is_trial() { "384m" } else { "512m" }];
        let cold = project.chock_run(&[&options[..], &["--boot", "cold"]].concat(), &["true"]);
        let count = project.counter(&[&["run"], &options[..], &["--", "true"]].concat());
        let comparison = Comparison::new(project.chock_run(&options, &["true"])).beside(cold.target(0.25));
        let comparison = comparison.beside_if_installed(FIRECRACKER, || Ok(guest.under_firecracker()?.target(0.3)))?;
        Ok(comparison.keeping(project).counting(move || {
            let mut counts = count()?;
            let idle = Staying::start(Project::new()?, &options)?;
            counts.insert("KiB that the idle monitor holds".into(), idle.monitor_memory()?);
            if find(FIRECRACKER).is_some() {
                let (_, mut firecracker) = reach_init(&mut guest.firecracker()?)?;
                let held = monitor_memory(&firecracker.id().to_string());
                firecracker.kill()?;
                firecracker.wait()?;
                counts.insert("KiB that an idle Firecracker holds".into(), held?);
            }
            Ok(counts)
        }))
    })?;
    bench.compare("boot/format", Place::Host, || {
        let (ours, theirs) = (tempfile::tempfile()?, NamedTempFile::new()?);
        theirs.as_file().set_len(SCRATCH_BYTES)?;
        let mut mkfs = Command::new("/sbin/mkfs.ext4");
        mkfs.args(["-qF", "-E", "lazy_itable_init,lazy_journal_init,nodiscard"]).arg(theirs.path());
        let format = Contestant::new("format_scratch", move || Ok(format_scratch(&ours, SCRATCH_BYTES)?));
        Ok(Comparison::new(format).beside(Contestant::command("mkfs.ext4", mkfs)).keeping(theirs))
    })
}

/// A guest with one vCPU, a disk and an entropy device, whose init is this program.
struct Guest {
    initramfs: NamedTempFile,
    disk: NamedTempFile,
    configuration: NamedTempFile,
}

impl Guest {
    fn new() -> Result<Self> {
        let mut guest = Self {
            initramfs: NamedTempFile::new()?,
            disk: NamedTempFile::new()?,
            configuration: NamedTempFile::new()?,
        };
        io::copy(&mut initramfs_of_this_program()?, &mut guest.initramfs)?;
        format_scratch(guest.disk.as_file(), SCRATCH_BYTES)?;
        Ok(guest)
    }

    fn under_chock(&self) -> Result<Contestant<'static>> {
        let mut monitor = Command::new(env::current_exe()?);
        monitor.arg(AS_MONITOR).args([self.initramfs.path(), self.disk.path()]);
        Ok(until_init("chock's monitor, to init", monitor))
    }

    fn under_qemu(&self) -> Result<Contestant<'static>> {
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args(["-machine", "microvm,acpi=off", "-accel", "kvm", "-cpu", "host", "-m", &MEMORY_MIB.to_string()]);
        qemu.args(["-nodefaults", "-no-user-config", "-nic", "none", "-display", "none", "-no-reboot"]);
        qemu.args(["-serial", "stdio", "-append", KERNEL_ARGUMENTS]);
        qemu.args(["-drive", &format!("id=disk,if=none,format=raw,file={}", self.disk.path().display())]);
        qemu.args(["-device", "virtio-blk-device,drive=disk", "-device", "virtio-rng-device"]);
        qemu.args([Path::new("-kernel"), Image::open()?.kernel_path(), Path::new("-initrd"), self.initramfs.path()]);
        Ok(until_init("QEMU microvm, to init", qemu))
    }

    fn firecracker(&self) -> Result<Command> {
        let (kernel, initramfs) = (Image::open()?.kernel_path().to_owned(), self.initramfs.path());
        let configuration = json!({
            "boot-source": { "kernel_image_path": kernel, "initrd_path": initramfs, "boot_args": KERNEL_ARGUMENTS },
            "drives": [{ "drive_id": "disk", "path_on_host": self.disk.path(), "is_root_device": false, "is_read_only": false }],
            "machine-config": { "vcpu_count": 1, "mem_size_mib": MEMORY_MIB },
            "entropy": {},
        });
        fs::write(&self.configuration, configuration.to_string())?;
        let mut firecracker = Command::new(FIRECRACKER);
        firecracker.args(["--no-api", "--config-file"]).arg(self.configuration.path());
        Ok(firecracker)
    }

    fn under_firecracker(&self) -> Result<Contestant<'static>> {
        Ok(until_init("Firecracker, to init", self.firecracker()?))
    }
}

/// Spawns a monitor, and returns when init's first line is on the console.
fn reach_init(monitor: &mut Command) -> Result<(Duration, Child)> {
    let began = Instant::now();
    let mut child = monitor.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut seen = Vec::new();
    for line in child.stdout.iter_mut().flat_map(|console| io::BufReader::new(console).lines().map_while(Result::ok)) {
        if line.contains(REACHED_INIT) {
            return Ok((began.elapsed(), child));
        }
        seen.push(line);
    }
    child.wait()?;
    bail!("the guest did not reach init; its console:\n{}", seen.join("\n"))
}

fn until_init(name: &str, mut monitor: Command) -> Contestant<'static> {
    Contestant::self_timed(name, move || {
        let (time, mut child) = reach_init(&mut monitor)?;
        child.kill()?;
        Ok(child.wait().map(|_| time)?)
    })
}

/// It then rests until its monitor is killed.
fn as_init() -> Result<()> {
    println!("{REACHED_INIT}");
    loop {
        std::thread::park();
    }
}

/// The monitor alone, without the jail that `chock run` puts it in.
fn as_monitor(initramfs: &str, disk: &str) -> Result<()> {
    let read_write = |path| File::options().read(true).write(true).open(path);
    let (link, _supervisor) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let root = File::open(env::temp_dir())?.into();
    let machine = Machine::new(Config {
        kvm: read_write("/dev/kvm")?.into(),
        start: chock_vmm::Start::Boot {
            kernel: Image::open()?.into_kernel(),
            initramfs: File::open(initramfs)?,
            init_args: String::new(),
        },
        memory_bytes: MEMORY_MIB << 20,
        vcpus: 1,
        disk: Some(read_write(disk)?),
        console: rustix::io::dup(io::stdout())?.into(),
        link,
        shares: Shares {
            root,
            root_path: "/".into(),
            list: Vec::new(),
            withheld: Vec::new(),
            filter: None,
            uid: 0,
            gid: 0,
            image: None,
            copied: Vec::new(),
        },
    })?;
    machine.run()?;
    Ok(())
}
