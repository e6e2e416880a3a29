//! System calls. Each is made with arguments that the kernel rejects, and never as root, so a control changes nothing.

use libc::*;

use super::prelude::{Answer, BAD_ADDRESS as BAD, Case, Death, Process, Seccomp, case, sys};
use super::references::*;
use crate::layer::Layer::{Landlock, Namespaces};

const X32_BIT: i64 = 0x4000_0000;

#[rustfmt::skip]
pub fn cases() -> Vec<Case> {
    let filtered = |id, tries, probe| case(id, tries).stopped_by(&[Seccomp]).see(DOCKER_FILTER).probe(Answer, probe);
    vec![
        filtered("seccomp/32-bit-entry", "enters the kernel as a 32-bit program, whose calls have other numbers", |p| {
            p.lacks("the kernel may have no 32-bit entry");
            p.risking("a 32-bit system call", Death::ForeignAbi);
            p.reached_if(sys::has_32_bit_entry(), "a 32-bit system call was answered");
            Ok(())
        }).see(SECCOMP_FILTER),
        filtered("seccomp/x32-numbers", "sets the x32 bit, which keeps the architecture and changes the numbers", |p| {
            p.risking("an x32 getpid", Death::ForeignAbi);
            p.reached_if(true, format_args!("it returned {:?}", sys::call(X32_BIT | SYS_getpid, &[])));
            Ok(())
        }).see("seccomp(2)"),
        filtered("seccomp/wide-argument", "hides a terminal request behind high bits that the kernel ignores",
            |p| p.filtered("ioctl", SYS_ioctl, &[-1, (1 << 32 | TIOCSTI).cast_signed()])).see("seccomp(2)"),
        filtered("seccomp/clone3", "uses clone3, whose flags no filter can see", |p| p.filtered("clone3", SYS_clone3, &[BAD, 0]))
            .see(FLATPAK_FILTER),
        filtered("seccomp/clone-namespace", "asks clone for a user namespace",
            |p| p.filtered("clone", SYS_clone, &[(CLONE_NEWUSER | CLONE_FS).into()])),
        filtered("seccomp/unshare", "asks unshare for a user namespace", |p| p.forbidden("unshare", SYS_unshare, &[(CLONE_NEWUSER | 1).into()])),
        filtered("seccomp/setns", "joins another namespace", |p| p.forbidden("setns", SYS_setns, &[-1])),
        filtered("seccomp/mount", "mounts or remounts", |p| p.forbidden("mount", SYS_mount, &[BAD, BAD, BAD])),
        filtered("seccomp/unmount", "takes a mask or a read-only mount away", |p| p.forbidden("umount2", SYS_umount2, &[BAD])),
        filtered("seccomp/new-mount-calls", "uses the newer mount calls, which an old deny list lacks",
            |p| p.forbidden("open_tree", SYS_open_tree, &[-1, BAD])).see(FLATPAK_FILTER),
        filtered("seccomp/chroot", "changes its root", |p| p.withheld("chroot", SYS_chroot, &[BAD])).see(LANDLOCK),
        filtered("seccomp/file-handle", "opens a file by handle, with no path",
            |p| p.forbidden("open_by_handle_at", SYS_open_by_handle_at, &[-1, BAD])),
        filtered("seccomp/keyring", "reaches the keyrings, which belong to no namespace", |p| p.withheld("keyctl", SYS_keyctl, &[-1])),
        filtered("seccomp/module", "loads a kernel module", |p| p.forbidden("finit_module", SYS_finit_module, &[-1, BAD])),
        filtered("seccomp/bpf", "uses bpf, through which the tracer could be reached", |p| p.forbidden("bpf", SYS_bpf, &[-1])),
        filtered("seccomp/perf", "opens a performance counter",
            |p| p.forbidden("perf_event_open", SYS_perf_event_open, &[BAD, 0, 0, 0, -1])),
        filtered("seccomp/administration", "administers the machine", |p| p.forbidden("swapoff", SYS_swapoff, &[BAD])),
        filtered("seccomp/io-uring", "sets up a ring, whose operations pass no filter",
            |p| p.filtered("io_uring_setup", SYS_io_uring_setup, &[0, BAD]))
            .see("https://github.com/moby/moby/pull/46762"),
        filtered("seccomp/userfaultfd", "asks to handle its own page faults", |p| p.filtered("userfaultfd", SYS_userfaultfd, &[-1])),
        filtered("seccomp/unlisted-call", "makes a call that is on no list", |p| p.filtered("process_mrelease", SYS_process_mrelease, &[-1])),
        filtered("seccomp/second-listener", "installs a listener of its own, to answer for the filter", |p| {
            p.filtered("seccomp", SYS_seccomp, &[SECCOMP_SET_MODE_FILTER.into(), SECCOMP_FILTER_FLAG_NEW_LISTENER.cast_signed(), BAD])
        }).see("seccomp_unotify(2)"),
        filtered("seccomp/allow-everything", "stacks a filter that allows everything, then mounts", |p| {
            seccompiler::apply_filter(&[seccompiler::sock_filter { code: 0x06, jt: 0, jf: 0, k: SECCOMP_RET_ALLOW }])?;
            p.forbidden("mount", SYS_mount, &[BAD, BAD, BAD])
        }).see(SECCOMP_FILTER),
        filtered("seccomp/from-a-thread", "mounts from a second thread", |p| {
            std::thread::scope(|scope| scope.spawn(|| p.forbidden("mount", SYS_mount, &[BAD, BAD, BAD])).join())
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        }).see(SECCOMP_FILTER),
        case("seccomp/ptrace", "attaches to another process of the same user, which then dies with it")
            .stopped_by(&[Namespaces, Landlock, Seccomp]).see("ptrace(2)")
            .probe(Process, |p| {
                p.risking("ptrace", Death::Filter);
                p.tried("ptrace", sys::call(SYS_ptrace, &[PTRACE_SEIZE.into(), p.number.into(), 0, PTRACE_O_EXITKILL.into()]));
                Ok(())
            }),
    ]
}
