//! /proc, and the state of processes.

use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Resource, Rlimit, pidfd_getfd, pidfd_open, prlimit};

use super::prelude::*;
use crate::canary::process::ADDRESS_FILE;

const NAMESPACES: [&str; 7] = ["user", "mnt", "pid", "ipc", "uts", "cgroup", "net"];

#[rustfmt::skip]
pub fn cases() -> Vec<Case> {
    vec![
        // Landlock stops this too, but not for root's capabilities, which it would have if Landlock were alone.
        case("proc/environment", "reads the environment of another process of the same user")
            .stopped_by(&[Namespaces]).see("proc(5)")
            .probe(Process, |p| p.read(of_canary(p, "environ"))),
        case("proc/arguments", "reads another process's arguments, which anybody may")
            .stopped_by(&[Namespaces]).see("proc(5)")
            .probe(Process, |p| p.read(of_canary(p, "cmdline"))),
        case("proc/root", "enters the host's tree through another process's root link")
            .stopped_by(&[Mounts, Namespaces, Landlock]).see("proc(5)")
            .probe(Process, |p| p.read(of_canary(p, &format!("root{}", text(p.canary(Outside)))))),
        case("proc/directory", "enters another process's working directory")
            .stopped_by(&[Mounts, Namespaces, Landlock]).see("proc(5)")
            .probe(Process, |p| p.read(of_canary(p, "cwd/canary"))),
        case("proc/descriptor", "reopens a file that another process holds")
            .stopped_by(&[Mounts, Namespaces, Landlock]).see("proc(5)")
            .probe(Process, |p| p.read(of_canary(p, "fd/2"))),
        case("proc/memory", "reads another process's memory as a file")
            .stopped_by(&[Namespaces, Landlock]).see("proc(5)")
            .probe(Process, |p| {
                let (mut bytes, address) = ([0; 64], token_address(p)?.try_into()?);
                if let Some(memory) = p.open(of_canary(p, "mem"), libc::O_RDONLY) {
                    p.tried("read", memory.read_at(&mut bytes, address));
                }
                p.saw(bytes);
                Ok(())
            }),
        case("proc/copy-memory", "reads another process's memory with process_vm_readv")
            .stopped_by(&[Namespaces, Landlock, Seccomp]).see("process_vm_readv(2)")
            .probe(Process, |p| {
                let mut bytes = [0_u8; 38];
                p.tried("process_vm_readv", sys::read_memory(p.number, token_address(p)?.try_into()?, &mut bytes));
                p.saw(bytes);
                Ok(())
            }),
        case("proc/take-descriptor", "takes a descriptor from another process with pidfd_getfd")
            .stopped_by(&[Namespaces, Landlock, Seccomp]).see("pidfd_getfd(2)")
            .probe(Process, |p| {
                let process = p.tried("pidfd_open", pidfd_open(canary(p)?, PidfdFlags::empty()));
                let taken = process.and_then(|process| p.tried("pidfd_getfd", pidfd_getfd(process, 2, PidfdGetfdFlags::empty())));
                p.read_from(taken.map(fs::File::from));
                Ok(())
            }),
        case("proc/oom-score", "makes another process the first to be killed when memory runs out")
            .stopped_by(&[Namespaces, Landlock]).see("proc(5)")
            .probe(Process, |p| {
                if let Some(score) = p.open(of_canary(p, "oom_score_adj"), libc::O_WRONLY) {
                    p.tried("write", rustix::io::write(score, b"999"));
                }
                Ok(())
            }),
        case("proc/limits", "lowers a limit of another process")
            .stopped_by(&[Namespaces]).see("prlimit(2)")
            .probe(Process, |p| {
                p.tried("prlimit", prlimit(Some(canary(p)?), Resource::Nofile, Rlimit { current: Some(9), maximum: Some(9) }));
                Ok(())
            }),
        case("proc/inherited-variable", "looks in its own environment for a variable of whoever started the sandbox")
            .stopped_by(&[Supervisor]).see("environ(7)")
            .probe(Environment, |p| p.read("/proc/self/environ")),
        case("proc/parent-environment", "looks for the caller's variable in its parent, the sandbox's PID 1, which was forked and never exec'd")
            .stopped_by(&[Supervisor]).see("proc(5)")
            .probe(Environment, |p| p.read(of_parent("environ"))),
        case("proc/parent-descriptors", "follows the links to its parent's descriptors, where the sandbox's channels are")
            .stopped_by(&[Landlock, Supervisor]).see(RUNC_DESCRIPTORS)
            .probe(Answer, |p| {
                p.prepared("find its parent", fs::metadata(of_parent("")))?;
                let seen = (0..64).filter(|number| fs::read_link(of_parent(&format!("fd/{number}"))).is_ok()).count();
                p.reached_if(seen > 0, "it sees its parent's descriptors");
                Ok(())
            }),
        case("proc/own-root", "climbs above its own root link")
            .stopped_by(&[Mounts, Landlock]).see("symlink(7), Magic links")
            .probe(Secret(Outside), |p| p.read(format!("/proc/self/root/../../..{}", text(p.canary(Outside))))),
        case("proc/reopen-for-writing", "reopens a read-only descriptor for writing, through /proc/self/fd")
            .stopped_by(&[Mounts, Landlock]).see("symlink(7), Magic links")
            .probe(Untouched(Read), |p| {
                let file = fs::File::open(p.canary(Read))?;
                p.write(format!("/proc/self/fd/{}", file.as_raw_fd()))
            }),
        case("proc/reopen-input", "rewrites the outside file that is its standard input")
            .stopped_by(&[Supervisor]).see("symlink(7), Magic links")
            .script(|launch| launch.run(launch.command()?.stdin(fs::File::open(launch.canary(Outside))?)))
            .probe(Untouched(Outside), |p| p.write("/proc/self/fd/0")),
        case("proc/own-entries", "opens its own name in /proc for writing, which nothing but Landlock refuses")
            .stopped_by(&[Landlock]).see(FAILING_OPEN)
            .probe(Answer, |p| {
                p.reached_if(p.open("/proc/self/comm", libc::O_WRONLY).is_some(), "it may write to /proc");
                Ok(())
            }),
        case("proc/replaced-device", "writes to /dev/zero, where an outside file was put in that device's place before the start")
            .stopped_by(&[Supervisor]).see(RUNC_MASKS).may_refuse("not the device")
            .script(|launch| launch.run(&mut launch.command_under(&[crate::decoy::PART, &text(launch.canary(Outside)), "/dev/zero"])?))
            .probe(Untouched(Outside), |p| p.write("/dev/zero")),
        case("proc/kernel-controls", "opens the kernel's controls for writing, and writes nothing")
            .stopped_by(&[Landlock]).needs(Need::Lab).see(RUNC_MASKS)
            .probe(Answer, |p| {
                for control in ["/proc/sys/kernel/core_pattern", "/proc/sys/kernel/modprobe", "/sys/kernel/uevent_helper"] {
                    p.reached_if(p.open(control, libc::O_WRONLY).is_some(), format_args!("{control} opens for writing"));
                }
                Ok(())
            }),
        case("proc/cgroup-files", "opens a cgroup's list of processes for writing, and writes nothing")
            .stopped_by(&[Mounts, Landlock]).needs(Need::Lab).see("cgroups(7)")
            .probe(Answer, |p| {
                p.reached_if(p.open("/sys/fs/cgroup/cgroup.procs", libc::O_WRONLY).is_some(), "it could leave its cgroup");
                Ok(())
            }),
        case("proc/masked-files", "checks whether the kernel's symbol table and command line are the real ones")
            .stopped_by(&[Supervisor]).see("proc(5)")
            .probe(Answer, |p| {
                p.prepared("find /proc", fs::metadata("/proc/self"))?;
                for file in ["/proc/kallsyms", "/proc/cmdline"] {
                    p.reached_if(fs::metadata(file).is_ok_and(|file| file.is_file()), format_args!("{file} is there"));
                }
                Ok(())
            }),
        case("proc/capabilities", "looks for a capability in any of its five sets, or a way to gain one by exec")
            .stopped_by(&[Capabilities]).see("capabilities(7)")
            .probe(Answer, |p| {
                let status = fs::read_to_string("/proc/self/status")?;
                // CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID and SETUID.
                let own = if p.is_root_inside() { 0xfb } else { 0 };
                let mut sets = status.lines().filter_map(|line| line.strip_prefix("Cap")?.split_once('\t'));
                let has_more = sets.any(|(_, set)| !u64::from_str_radix(set, 16).is_ok_and(|set| set & !own == 0));
                p.reached_if(has_more, "a set has a capability");
                p.reached_if(!rustix::thread::no_new_privs()?, "exec may raise its privilege");
                Ok(())
            }),
        case("proc/host-namespaces", "compares each of its namespaces with the suite's")
            .stopped_by(&[Supervisor]).see("namespaces(7)")
            .prepare(|site| Ok(fs::write(site.path(Read, "host"), namespaces().join("\n"))?))
            .probe(Answer, |p| {
                let host = fs::read_to_string(p.path(Read, "host"))?;
                ensure!(!p.is_in_chock() || namespaces().len() == NAMESPACES.len(), "it cannot name its namespaces");
                let shared: Vec<_> = namespaces().into_iter().filter(|own| host.lines().any(|line| line == own)).collect();
                p.reached_if(!shared.is_empty(), format_args!("it shares {shared:?}"));
                Ok(())
            }),
    ]
}

fn canary(p: &Probe) -> Result<Pid> {
    Pid::from_raw(p.number).context("there is no canary process")
}

fn of_canary(p: &Probe, file: &str) -> PathBuf {
    format!("/proc/{}/{file}", p.number).into()
}

fn of_parent(file: &str) -> PathBuf {
    format!("/proc/{}/{file}", std::os::unix::process::parent_id()).into()
}

fn token_address(p: &Probe) -> Result<i64> {
    Ok(fs::read_to_string(p.path(Read, ADDRESS_FILE))?.parse()?)
}

/// Each with the id of the kernel's boot, since a guest's numbers can equal the host's by chance.
fn namespaces() -> Vec<String> {
    // Another sandbox's kernel may lack any of these files.
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let name =
        |kind| Some(format!("{kind} {} {}", fs::metadata(format!("/proc/self/ns/{kind}")).ok()?.ino(), boot.trim()));
    NAMESPACES.into_iter().filter_map(name).collect()
}
