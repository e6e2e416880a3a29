//! The QEMU machine, from the host's side.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Result, anyhow, bail};
use chock_image::Architecture;
use rustix::io::{FdFlags, fcntl_setfd};

use super::kernel::Kernel;
use super::message::{self, Job, Report};
use super::share;
use crate::process::{Run, Tethered};

const MEMORY: &str = "4G";
const TIMED_OUT: u8 = 124;
const LOG_LINES_SHOWN: usize = 60;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    /// The host's KVM, which passes its virtualisation extensions on, with the module that drives them.
    HostKvm(&'static str),
    /// QEMU's emulator, which provides AMD-V or Arm's EL2 on any host.
    Emulator,
}

impl Engine {
    /// The host's KVM, if it has hardware behind it and lets a guest have guests. `/dev/kvm` alone proves neither.
    pub fn host_kvm() -> Option<Self> {
        let nests = |module: &&str| {
            let setting = fs::read_to_string(format!("/sys/module/{module}/parameters/nested"));
            setting.is_ok_and(|setting| ["Y", "1"].contains(&setting.trim()))
        };
        if host_runs_guests() { ["kvm_intel", "kvm_amd"].into_iter().find(nests).map(Self::HostKvm) } else { None }
    }

    pub fn kvm_module(self) -> &'static str {
        match self {
            Self::HostKvm(module) => module,
            Self::Emulator => "kvm_amd",
        }
    }

    /// How much longer than on real hardware things may take.
    pub fn time_scale(self) -> u32 {
        if self == Self::Emulator { 10 } else { 2 }
    }
}

/// Whether this user can use a KVM that has hardware behind it.
pub fn host_runs_guests() -> bool {
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    (Architecture::NATIVE == Architecture::Aarch64
        || processor.split_whitespace().any(|flag| flag == "vmx" || flag == "svm"))
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

/// What a machine is made of.
pub struct Parts {
    pub architecture: Architecture,
    pub kernel: Kernel,
    pub boot_arguments: &'static str,
    /// xtask, built for the architecture.
    pub init: PathBuf,
    pub userland: Option<PathBuf>,
}

/// A lab that has proved itself and is running its job.
pub struct Machine {
    port: UnixStream,
    /// The kernel's console, and what QEMU and the file server have to say.
    log: File,
    _processes: [Tethered; 2],
}

impl Machine {
    pub fn start(engine: Engine, parts: &Parts, mut job: Job) -> Result<Self> {
        let log = tempfile::tempfile()?;
        let (server, files) =
            share::start(&job.output, parts.userland.as_deref(), &log).map_err(|error| with_log(&error, &log))?;
        let (port, far_end) = UnixStream::pair()?;
        let mut qemu = qemu(engine, parts, &files, &far_end, &log)?;
        let initramfs = parts.kernel.initramfs(&parts.init)?;
        let qemu = qemu.args(initramfs.iter().flat_map(|file| ["-initrd".as_ref(), file.path()])).start()?;
        drop((files, far_end));
        let machine = Self { port, log, _processes: [qemu, server] };

        let deadline = Instant::now() + Duration::from_secs(30) * engine.time_scale();
        loop {
            match machine.next_report(deadline)? {
                Some(Report::Booted) => {
                    job.since_epoch = SystemTime::now().duration_since(UNIX_EPOCH)?;
                    message::send(&machine.port, &job)?;
                }
                Some(Report::Ready) => return Ok(machine),
                _ => return Err(with_log(&anyhow!("the lab did not come up"), &machine.log)),
            }
        }
    }

    /// Passes the job's output on, and returns its status.
    pub fn finish(self, limit: Duration) -> Result<u8> {
        let deadline = Instant::now() + limit;
        loop {
            match self.next_report(deadline)? {
                Some(Report::Stdout(bytes)) => {
                    io::stdout().write_all(&bytes)?;
                    io::stdout().flush()?;
                }
                Some(Report::Stderr(bytes)) => io::stderr().write_all(&bytes)?,
                Some(Report::Exited(status)) => return Ok(status),
                Some(_) => bail!("the lab started twice"),
                None => {
                    let error = anyhow!("stopped after {} s; --deadline allows more", limit.as_secs());
                    eprintln!("lab: {}", with_log(&error, &self.log));
                    return Ok(TIMED_OUT);
                }
            }
        }
    }

    /// `None` once the deadline has passed.
    fn next_report(&self, deadline: Instant) -> Result<Option<Report>> {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Ok(None);
        }
        self.port.set_read_timeout(Some(left))?;
        match message::receive(&self.port) {
            Ok(Report::Failed(cause)) => Err(with_log(&anyhow!("in the lab: {cause}"), &self.log)),
            Ok(report) => Ok(Some(report)),
            Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::WouldBlock) => Ok(None),
            Err(error) => Err(with_log(&error.context("the lab died"), &self.log)),
        }
    }
}

fn with_log(error: &anyhow::Error, mut log: &File) -> anyhow::Error {
    let mut bytes = Vec::new();
    if log.rewind().is_ok() {
        _ = log.read_to_end(&mut bytes);
    }
    let text = String::from_utf8_lossy(&bytes);
    let last = text.lines().skip(text.lines().count().saturating_sub(LOG_LINES_SHOWN));
    anyhow!("{error:#}{}", last.map(|line| format!("\n  | {line}")).collect::<String>())
}

fn qemu(engine: Engine, parts: &Parts, files: &UnixStream, port: &UnixStream, log: &File) -> Result<Command> {
    let mut qemu = Command::new(format!("qemu-system-{}", parts.architecture));
    let (board, processor, settings) = match parts.architecture {
        Architecture::X86_64 => {
            ("q35,sata=off,smbus=off,i8042=off", "max", "console=ttyS0 tsc=reliable no_timer_check")
        }
        // Newer processors authenticate pointers, which the emulator is very slow at.
        Architecture::Aarch64 => ("virt,virtualization=on,gic-version=3", "cortex-a72", "console=ttyAMA0"),
    };
    match engine {
        Engine::HostKvm(_) => qemu.args(["-accel", "kvm", "-cpu", "host", "-smp", "2"]),
        // With two, one processor can keep a stale translation of kernel code that the other has patched, as happens
        // whenever a first guest starts, and the kernel panics. Two on one thread hang under a nested guest.
        Engine::Emulator => qemu.args(["-accel", "tcg", "-cpu", processor, "-smp", "1"]),
    };
    qemu.args(["-machine", &format!("{board},memory-backend=memory"), "-m", MEMORY]);
    qemu.args(["-object", &format!("memory-backend-memfd,id=memory,size={MEMORY},share=on")]);
    qemu.args(["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot", "-serial", "stdio"]);
    for (id, socket) in [("files", files), ("port", port)] {
        fcntl_setfd(socket, FdFlags::empty())?;
        qemu.args(["-chardev", &format!("socket,id={id},fd={}", socket.as_raw_fd())]);
    }
    qemu.args(["-device", "vhost-user-fs-pci,chardev=files,tag=host"]);
    qemu.args(["-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=port"]);
    // The host's tree is the root filesystem from the start, and xtask in it is init.
    let Parts { kernel, boot_arguments: more, init, .. } = parts;
    let boot = format!("{settings} quiet panic=-1 mitigations=off cryptomgr.notests");
    let root = format!("rootfstype=virtiofs root=host rw init=\"{}\" -- lab-init", init.display());
    qemu.arg("-kernel").arg(&kernel.image).arg("-append").arg(format!("{boot} {more} {root}"));
    qemu.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    Ok(qemu)
}
