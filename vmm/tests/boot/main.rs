//! Real guests on real KVM. Every monitor here runs under the crate's table of system calls.

mod guest;
mod monitor;
mod rig;

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use chock_testkit::{Case, Need};

use crate::rig::Rig;

fn main() -> Result<ExitCode> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--as-monitor", memory_mib, vcpus] => return monitor::main(memory_mib, vcpus).map(|()| ExitCode::SUCCESS),
        ["--as-guest", task] => return guest::main(task).map(|()| ExitCode::SUCCESS),
        _ => {}
    }
    let boot = |name, body: fn() -> Result<()>| Case::new(name, body).needs([Need::Kvm, Need::Program("busybox")]);
    Ok(chock_testkit::run([
        Case::new("probe_refuses_what_is_not_kvm", probe_refuses_what_is_not_kvm),
        boot("every_device_works", every_device_works),
        boot("two_vcpus_and_high_memory_then_power_off", two_vcpus_and_high_memory_then_power_off),
        boot("a_panic_ends_the_run", a_panic_ends_the_run),
        #[cfg(target_arch = "x86_64")]
        boot("a_triple_fault_ends_the_run", a_triple_fault_ends_the_run),
        boot("closing_the_link_ends_the_run", closing_the_link_ends_the_run),
        boot("a_bad_machine_is_refused", a_bad_machine_is_refused),
    ]))
}

fn probe_refuses_what_is_not_kvm() -> Result<()> {
    let error = chock_vmm::probe(File::open("/dev/null")?.as_fd()).err().context("/dev/null passed")?;
    ensure!(error.to_string().contains("use `--driver native`"), "{error}");
    Ok(())
}

const EVERY_DEVICE: &str = r#"
same "$greeting" hello
same "$(ls /sys/class/net)" lo
same "$(head -c 64 /dev/hwrng | wc -c)" 64

same "$(cat /sys/block/vda/size)" 32768
dd if=/busybox of=/dev/vda bs=1M count=1 seek=1 conv=fsync 2>/dev/null
dd if=/busybox of=/dev/vda bs=1M count=1 seek=8 conv=fsync 2>/dev/null
blkdiscard -o 8388608 -l 1048576 /dev/vda
dd if=/dev/vda bs=1M count=1 skip=1 iflag=direct 2>/dev/null | cmp -n 1048576 - /busybox

mount -t virtiofs chock /host
same "$(echo /host/*)" "/host/0 /host/1 /host/2"
same "$(cat /host/1)" "a single file"
same "$(stat -c %u:%g /host/0/source/file)" 1000:1000
same "$(cat /host/0/source/link)" lower
fails touch /host/0/new
grep -q Read-only /tmp/error
fails sh -c 'echo more >>/host/1'

mkdir /tmp/layers /tmp/merged
mount -t tmpfs tmpfs /tmp/layers
mkdir /tmp/layers/upper /tmp/layers/work
mount -t overlay -o lowerdir=/host/0,upperdir=/tmp/layers/upper,workdir=/tmp/layers/work overlay /tmp/merged
echo upper >>/tmp/merged/source/file
same "$(cat /tmp/merged/source/link | tr '\n' ' ')" "lower upper "

cd /host/2
mkdir -p made/deep
cp /busybox made/deep/busybox
mv made moved
same "$(moved/deep/busybox echo ran)" ran
ln moved/deep/busybox hard
rm -r moved
chmod 4751 hard
touch -d @1000000000 hard
ln -s hard soft
mkfifo pipe
chmod 600 pipe
fails mknod device c 1 3
fallocate -l 4096 allocated
sync . allocated
stat -f . >/dev/null
this_test files
this_test streams
echo finished
reboot -f
"#;

fn every_device_works() -> Result<()> {
    let rig = Rig::new()?;
    rig.share_this_test()?;
    fs::create_dir(rig.path("shares/0/source"))?;
    fs::write(rig.path("shares/0/source/file"), "lower\n")?;
    symlink("file", rig.path("shares/0/source/link"))?;
    let console = rig.boot(EVERY_DEVICE, "Reboot")?;
    ensure!(console.trim_start().starts_with("finished"), "the console has more than the script's words:\n{console}");

    let (busybox, disk) = (fs::read(rig.path("shares/2/soft"))?, fs::read(rig.path("disk"))?);
    ensure!(busybox == fs::read(chock_testkit::find_program("busybox").context("busybox is missing")?)?);
    ensure!(disk[1 << 20..2 << 20] == busybox[..1 << 20] && disk[2 << 20..].iter().all(|&byte| byte == 0));
    ensure!(fs::metadata(rig.path("disk"))?.blocks() * 512 < 2 << 20, "the discarded space was not given back");
    let hard = fs::metadata(rig.path("shares/2/hard"))?;
    ensure!((hard.mode(), hard.mtime(), hard.nlink()) == (0o100_751, 1_000_000_000, 1), "{hard:?}");
    ensure!(fs::read(rig.path("shares/2/mapped"))? == b"mapped" && fs::read(rig.path("shares/2/object"))? == b"object");
    ensure!(fs::metadata(rig.path("shares/2/object"))?.permissions().mode() == 0o100_444);
    ensure!(fs::read(rig.path("shares/0/source/file"))? == b"lower\n");
    Ok(())
}

fn two_vcpus_and_high_memory_then_power_off() -> Result<()> {
    let mut rig = Rig::new()?;
    (rig.vcpus, rig.memory_mib) = (2, 3200);
    let script = r#"
        same "$(nproc)" 2
        same "$(cat /sys/devices/system/cpu/cpu1/topology/core_siblings_list)" 0-1
        grep -q -e '-107ffffff : System RAM' /proc/iomem
        same "$(ls /sys/bus/event_source/devices | grep -e ^cpu -e ^arm)" ""
        if [ "$(uname -m)" = x86_64 ]; then
            fails grep -qw -e vmx -e svm /proc/cpuinfo
            grep -q '^model name.*[A-Z][A-Z]' /proc/cpuinfo
            same "$(cat /sys/devices/system/clocksource/clocksource0/current_clocksource)" kvm-clock
        fi
        mount -t virtiofs chock /host
        same "$(taskset 2 cat /host/1)" "a single file"
        poweroff -f"#;
    rig.boot(script, "Halt").map(drop)
}

fn a_panic_ends_the_run() -> Result<()> {
    let console = Rig::new()?.boot("exit 3", "Panic")?;
    ensure!(console.contains("Attempted to kill init"), "{console}");
    Ok(())
}

#[cfg(target_arch = "x86_64")]
fn a_triple_fault_ends_the_run() -> Result<()> {
    let rig = Rig::new()?;
    fs::remove_file(rig.path("kernel"))?;
    fs::write(rig.path("kernel"), kernel_of_one_invalid_instruction())?;
    rig.boot("", "TripleFault").map(drop)
}

/// An ELF file with one segment, at 16 MiB.
#[cfg(target_arch = "x86_64")]
fn kernel_of_one_invalid_instruction() -> Vec<u8> {
    const UD2: [u8; 2] = [0x0f, 0x0b];
    let start = 16 << 20;
    let header = [0x0001_0102_464c_457f, 0, 0x1_003e_0002, start, 64, 0, 0x38_0040 << 32, 1];
    let segment = [1, 120, start, start, 2, 2, 0];
    header.into_iter().chain(segment).flat_map(u64::to_le_bytes).chain(UD2).collect()
}

fn closing_the_link_ends_the_run() -> Result<()> {
    let rig = Rig::new()?;
    rig.share_this_test()?;
    rig.boot("mount -t virtiofs chock /host; this_test hang-up; sleep 1000", "LinkClosed").map(drop)
}

fn a_bad_machine_is_refused() -> Result<()> {
    let mut rig = Rig::new()?;
    for (vcpus, memory_mib, cause) in [(0, 128, "ask for 1 to 32"), (33, 128, "ask for 1 to 32"), (1, 8, "64 MiB")] {
        (rig.vcpus, rig.memory_mib) = (vcpus, memory_mib);
        rig.boot("", cause)?;
    }
    rig.memory_mib = 64;
    rig.boot(&"#".repeat(60 << 20), "give the guest more memory")?;
    fs::remove_file(rig.path("kernel"))?;
    fs::write(rig.path("kernel"), [0; 4096])?;
    rig.boot("", "cannot load the guest's kernel").map(drop)
}
