//! The one table of system packages that the tasks and tests need.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail};

use crate::process::{Run, as_root, find_program};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Building for aarch64 on x86-64.
    Cross,
    /// Making the Debian image.
    Debian,
    Dist,
    Ebpf,
    Fuzz,
    Lab,
    ArmLab,
    X86Lab,
    /// Making another system's files for the lab.
    Userland,
    /// The guest kernel's source, which is large and is needed only while the image is not cached.
    KernelSource,
    KernelTools,
    Tests,
    Benchmarks,
}

struct Package {
    /// Debian's name.
    name: &'static str,
    /// A program on `PATH` or an absolute path. The package is not needed if any of these is there.
    brings: &'static [&'static str],
    purposes: &'static [Purpose],
}

const fn package(name: &'static str, brings: &'static [&'static str], purposes: &'static [Purpose]) -> Package {
    Package { name, brings, purposes }
}

/// QEMU bundled a file server until 8.0; since then it is a package of its own.
pub const VIRTIOFSD: &[&str] = &["/usr/libexec/virtiofsd", "/usr/lib/qemu/virtiofsd", "/usr/lib/virtiofsd"];

const PACKAGES: &[Package] = {
    use Purpose::*;
    &[
        package("bash", &["bash"], &[Tests]),
        package("bc", &["bc"], &[KernelTools]),
        package("binutils", &["objcopy"], &[KernelTools, Dist]),
        package("bison", &["bison"], &[KernelTools]),
        package("bubblewrap", &["bwrap"], &[Tests, Benchmarks]),
        package("busybox-static", &["busybox"], &[Tests, Lab]),
        package("chromium", &["chromium"], &[Tests]),
        package("chromium-headless-shell", &["chromium-headless-shell"], &[Tests]),
        package("curl", &["curl"], &[Tests]),
        package("default-jdk-headless", &["/usr/bin/javac"], &[Tests]),
        package("direnv", &["direnv"], &[Tests]),
        package("docker-registry", &["/usr/bin/docker-registry"], &[Tests, Benchmarks]),
        package("dpkg", &["dpkg-deb"], &[Dist]),
        package("dpkg-dev", &["dpkg-scanpackages"], &[Debian]),
        package("dwarves", &["pahole"], &[KernelTools]),
        package("e2fsprogs", &["e2fsck"], &[Tests, Benchmarks]),
        package("flex", &["flex"], &[KernelTools]),
        package("g++", &["g++"], &[Fuzz]),
        package("gcc", &["gcc"], &[KernelTools, Tests]),
        package("gcc-aarch64-linux-gnu", &["aarch64-linux-gnu-gcc"], &[Cross]),
        package("gdb", &["gdb"], &[Tests]),
        package("git", &["git"], &[Tests]),
        package("git-lfs", &["git-lfs"], &[Tests]),
        package("inotify-tools", &["inotifywait"], &[Tests]),
        package("iproute2", &["ip"], &[Tests]),
        package("jq", &["jq"], &[Tests, Benchmarks]),
        package("libc6-dev-arm64-cross", &["/usr/aarch64-linux-gnu/lib/libc.a"], &[Cross]),
        package("libelf-dev", &["/usr/include/gelf.h"], &[KernelTools]),
        package("libstd-rust-web-dev-bpf", &["/usr/lib/rustlib/bpfel-unknown-none"], &[Ebpf]),
        package("linux-source-6.12", &[chock_image::DEBIAN_SOURCE], &[KernelSource]),
        package("llvm-22-dev", &["/usr/lib/llvm-22/lib/libLLVMCore.a"], &[Ebpf]),
        package("make", &["make"], &[KernelTools, Tests]),
        package("man-db", &["mandb"], &[Dist]),
        package("maven", &["mvn"], &[Tests]),
        package("mmdebstrap", &["mmdebstrap"], &[Debian, Userland]),
        package("musl-tools", &["musl-gcc"], &[Tests]),
        package("nodejs", &["/usr/bin/node"], &[Tests, Benchmarks]),
        package("npm", &["npm"], &[Tests, Benchmarks]),
        package("openssh-client", &["ssh"], &[Tests]),
        package("openssl", &["openssl"], &[Tests]),
        package("perl", &["perl"], &[Tests]),
        package("podman", &["podman"], &[Tests, Benchmarks]),
        package("pre-commit", &["pre-commit"], &[Tests]),
        package("python3", &["/usr/bin/python3"], &[KernelTools, Tests]),
        package("python3-dev", &["python3-config"], &[Tests]),
        package("python3-grpcio", &["/usr/lib/python3/dist-packages/grpc"], &[Tests]),
        package("python3-paramiko", &["/usr/lib/python3/dist-packages/paramiko"], &[Tests]),
        package("python3-pip", &["/usr/lib/python3/dist-packages/pip"], &[Tests]),
        package("python3-venv", &["pyenv", "/usr/share/doc/python3-venv"], &[Tests]),
        package("qemu-system-arm", &["qemu-system-aarch64"], &[ArmLab]),
        package("qemu-system-x86", &["qemu-system-x86_64"], &[X86Lab, Benchmarks]),
        package("runc", &["/usr/sbin/runc"], &[Tests, Benchmarks]),
        package("rust-web-clippy", &["/usr/bin/clippy-driver"], &[Ebpf, Cross]),
        package("rustc-web", &["/usr/bin/rustc"], &[Ebpf, Cross]),
        package("skopeo", &["skopeo"], &[Tests, Benchmarks]),
        package("socat", &["socat"], &[Benchmarks]),
        package("squid", &["/usr/sbin/squid"], &[Tests]),
        package("strace", &["strace"], &[Tests, Benchmarks]),
        package("tmux", &["tmux"], &[Tests]),
        package("uidmap", &["newuidmap"], &[Tests, Benchmarks]),
        package("umoci", &["umoci"], &[Tests, Benchmarks, Debian]),
        package("util-linux", &["setpriv"], &[Tests]),
        package("vim", &["vim"], &[Tests]),
        package("virtiofsd", VIRTIOFSD, &[Lab]),
        package("wget", &["wget"], &[Tests]),
        package("xz-utils", &["xz"], &[Lab, KernelTools]),
        package("zlib1g-dev", &["/usr/include/zlib.h"], &[KernelTools]),
    ]
};

impl Package {
    fn is_present(&self) -> bool {
        let is_there =
            |item: &str| if item.starts_with('/') { Path::new(item).exists() } else { find_program(item).is_some() };
        self.brings.iter().copied().any(is_there)
    }
}

/// Installs whatever these purposes need and the machine lacks.
pub fn ensure(purposes: &[Purpose]) -> Result<()> {
    let missing = || -> Vec<&str> {
        let needed = PACKAGES.iter().filter(|package| package.purposes.iter().any(|one| purposes.contains(one)));
        needed.filter(|package| !package.is_present()).map(|package| package.name).collect()
    };
    let wanted = missing();
    if wanted.is_empty() {
        return Ok(());
    }
    if find_program("apt-get").is_none() {
        bail!("install your distribution's equivalents of these Debian packages: {}", wanted.join(" "));
    }
    eprintln!("xtask: installing with apt-get, as root: {}", wanted.join(" "));
    refresh_index();
    // A package that this release lacks may be part of another; what is still missing afterwards is the error.
    let offered: Vec<_> = wanted.into_iter().filter(|name| is_offered(name)).collect();
    let install = [&["install", "--yes", "--no-install-recommends"], offered.as_slice()].concat();
    let plan = Command::new("apt-get").arg("--simulate").args(&install).read()?;
    for removal in plan.lines().filter_map(|line| line.strip_prefix("Remv ")) {
        eprintln!("xtask: that removes {removal}, which conflicts with them");
    }
    let installed = apt_get().args(install).run();
    if offered.contains(&"squid") {
        turn_off_service("squid");
    }
    installed?;
    match missing().as_slice() {
        [] => Ok(()),
        left => bail!("this release does not offer {}; install them from Debian 12 or 13", left.join(" ")),
    }
}

/// Debian starts a server when it installs it, and again at each boot. The tests start their own.
fn turn_off_service(name: &str) {
    for command in [["invoke-rc.d", name, "stop"], ["update-rc.d", name, "disable"]] {
        if let Err(error) = as_root("env").arg("PATH=/usr/sbin:/usr/bin:/sbin:/bin").args(command).run() {
            eprintln!("xtask: {error:#}; turn the {name} service off yourself");
        }
    }
}

pub fn refresh_index() {
    // One unreachable source fails the update, yet the others may well have what is needed.
    if let Err(error) = apt_get().arg("update").run() {
        eprintln!("xtask: {error:#}; going on with the package lists as they are");
    }
}

fn apt_get() -> Command {
    let mut command = as_root("env");
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]);
    command.stdout(std::io::stderr());
    command
}

fn is_offered(name: &str) -> bool {
    let policy = Command::new("apt-cache").env("LC_ALL", "C").args(["policy", name]).read().unwrap_or_default();
    policy.lines().any(|line| line.trim().strip_prefix("Candidate: ").is_some_and(|version| version != "(none)"))
}
