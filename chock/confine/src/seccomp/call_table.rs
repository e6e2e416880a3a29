//! The system calls of a call. It is an allow list: whatever is not here fails as if the kernel lacked it.

use std::collections::BTreeMap;

use super::Action::{Allow, Fail, Kill};
use super::{Action, Table, Test, calls};
use crate::arch::numbers::*;

const NAMESPACES: u32 =
    (CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP)
        .cast_unsigned();

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallOptions {
    /// Lets a call trace its own processes.
    pub debug: bool,
    /// Set where a call writes straight to the host's files.
    pub refuse_set_id: bool,
    /// Set where a call may be root.
    pub has_root: bool,
}

impl Table {
    pub fn for_call(options: CallOptions) -> Self {
        let mut table = Self { entries: BTreeMap::new(), otherwise: Fail(ENOSYS) };
        table.allow_ordinary_calls();
        table.refuse_probed_calls();
        table.kill_dangerous_calls();
        table.narrow_by_argument();
        table.pin_core_limit();
        if options.debug {
            let tracing = calls!(SYS_ptrace SYS_process_vm_readv SYS_process_vm_writev SYS_kcmp);
            table.add(
                Allow,
                "debuggers; the pid namespace and Landlock keep them to the call's own processes",
                tracing,
            );
        }
        if options.has_root {
            table.refuse_what_root_probes();
        }
        if options.refuse_set_id {
            table.refuse_set_id();
        }
        table
    }

    fn allow_ordinary_calls(&mut self) {
        self.add(Allow, "reads, writes or copies through a descriptor that the call already holds", calls!(
            SYS_read SYS_write SYS_readv SYS_writev SYS_pread64 SYS_pwrite64 SYS_preadv SYS_pwritev SYS_preadv2
            SYS_pwritev2 SYS_lseek SYS_sendfile SYS_splice SYS_tee SYS_vmsplice SYS_copy_file_range SYS_readahead
            SYS_fadvise64 SYS_fallocate SYS_ftruncate SYS_fsync SYS_fdatasync SYS_sync_file_range SYS_syncfs SYS_sync
            SYS_cachestat SYS_getdents SYS_getdents64 SYS_io_setup SYS_io_destroy SYS_io_submit SYS_io_cancel
            SYS_io_getevents SYS_io_pgetevents
        ));
        self.add(
            Allow,
            "manages the process's own descriptors",
            calls!(
                SYS_close SYS_close_range SYS_dup SYS_dup2 SYS_dup3 SYS_fcntl SYS_flock SYS_ioctl SYS_pipe SYS_pipe2
                SYS_memfd_create
            ),
        );
        self.add(Allow, "acts on a path, which the mounts and Landlock judge", calls!(
            SYS_open SYS_openat SYS_openat2 SYS_creat SYS_truncate SYS_mkdir SYS_mkdirat SYS_rmdir SYS_mknod
            SYS_mknodat SYS_link SYS_linkat SYS_symlink SYS_symlinkat SYS_unlink SYS_unlinkat SYS_rename SYS_renameat
            SYS_renameat2 SYS_readlink SYS_readlinkat SYS_chdir SYS_fchdir SYS_getcwd SYS_execve SYS_execveat
        ));
        self.add(
            Allow,
            "reads a file's attributes; what is not granted is not in the root",
            calls!(
                SYS_stat SYS_fstat SYS_lstat SYS_newfstatat SYS_statx SYS_statfs SYS_fstatfs SYS_access SYS_faccessat
                SYS_faccessat2 SYS_getxattr SYS_lgetxattr SYS_fgetxattr SYS_listxattr SYS_llistxattr SYS_flistxattr
                SYS_inotify_init SYS_inotify_init1 SYS_inotify_add_watch SYS_inotify_rm_watch
            ),
        );
        self.add(Allow, "changes a file's attributes, which a read-only mount refuses", calls!(
            SYS_chmod SYS_fchmod SYS_fchmodat SYS_fchmodat2 SYS_chown SYS_fchown SYS_lchown SYS_fchownat SYS_umask
            SYS_utime SYS_utimes SYS_futimesat SYS_utimensat SYS_setxattr SYS_lsetxattr SYS_fsetxattr SYS_removexattr
            SYS_lremovexattr SYS_fremovexattr
        ));
        self.add(Allow, "manages the process's own memory, as allocators and JIT compilers do", calls!(
            SYS_brk SYS_mmap SYS_munmap SYS_mremap SYS_mprotect SYS_madvise SYS_msync SYS_mincore SYS_mlock SYS_mlock2
            SYS_munlock SYS_mlockall SYS_munlockall SYS_mseal SYS_membarrier SYS_pkey_alloc SYS_pkey_free
            SYS_pkey_mprotect SYS_map_shadow_stack SYS_get_mempolicy
        ));
        self.add(
            Allow,
            "starts, waits for or ends processes in the call's pid namespace",
            calls!(
                SYS_clone SYS_fork SYS_vfork SYS_unshare SYS_exit SYS_exit_group SYS_wait4 SYS_waitid SYS_pidfd_open
                SYS_getpid SYS_getppid SYS_gettid SYS_getpgid SYS_getpgrp SYS_setpgid SYS_getsid SYS_setsid
            ),
        );
        self.add(
            Allow,
            "threads and their locks",
            calls!(
                SYS_futex SYS_futex_waitv SYS_futex_wake SYS_futex_wait SYS_futex_requeue SYS_set_robust_list
                SYS_get_robust_list SYS_set_tid_address SYS_rseq SYS_arch_prctl SYS_prctl SYS_personality
            ),
        );
        self.add(
            Allow,
            "signals, which cannot leave the call's pid namespace",
            calls!(
                SYS_kill SYS_tkill SYS_tgkill SYS_pidfd_send_signal SYS_rt_sigaction SYS_rt_sigprocmask SYS_rt_sigreturn
                SYS_rt_sigpending SYS_rt_sigtimedwait SYS_rt_sigqueueinfo SYS_rt_tgsigqueueinfo SYS_rt_sigsuspend
                SYS_sigaltstack SYS_signalfd SYS_signalfd4 SYS_pause SYS_restart_syscall
            ),
        );
        self.add(Allow, "waits for events", calls!(
            SYS_poll SYS_ppoll SYS_select SYS_pselect6 SYS_epoll_create SYS_epoll_create1 SYS_epoll_ctl SYS_epoll_wait
            SYS_epoll_pwait SYS_epoll_pwait2 SYS_eventfd SYS_eventfd2
        ));
        self.add(
            Allow,
            "reads the time, or sets the process's own timers",
            calls!(
                SYS_time SYS_gettimeofday SYS_clock_gettime SYS_clock_getres SYS_nanosleep SYS_clock_nanosleep SYS_alarm
                SYS_getitimer SYS_setitimer SYS_timer_create SYS_timer_settime SYS_timer_gettime SYS_timer_getoverrun
                SYS_timer_delete SYS_timerfd_create SYS_timerfd_settime SYS_timerfd_gettime SYS_times
            ),
        );
        self.add(
            Allow,
            "sockets in a network namespace that has only loopback",
            calls!(
                SYS_bind SYS_listen SYS_accept SYS_accept4 SYS_connect SYS_shutdown SYS_sendto SYS_recvfrom SYS_sendmsg
                SYS_recvmsg SYS_sendmmsg SYS_recvmmsg SYS_getsockname SYS_getpeername SYS_getsockopt SYS_setsockopt
            ),
        );
        self.add(
            Allow,
            "IPC objects of the call's own IPC namespace",
            calls!(
                SYS_shmget SYS_shmat SYS_shmdt SYS_shmctl SYS_semget SYS_semop SYS_semtimedop SYS_semctl SYS_msgget
                SYS_msgsnd SYS_msgrcv SYS_msgctl SYS_mq_open SYS_mq_unlink SYS_mq_timedsend SYS_mq_timedreceive
                SYS_mq_notify SYS_mq_getsetattr
            ),
        );
        self.add(
            Allow,
            "ids and capabilities, among those of the sandbox's own user namespace",
            calls!(
                SYS_getuid SYS_geteuid SYS_getresuid SYS_getgid SYS_getegid SYS_getresgid SYS_getgroups SYS_setuid
                SYS_setreuid SYS_setresuid SYS_setfsuid SYS_setgid SYS_setregid SYS_setresgid SYS_setfsgid SYS_setgroups
                SYS_capget SYS_capset
            ),
        );
        self.add(Allow, "scheduling and limits, which an unprivileged process can only lower", calls!(
            SYS_sched_yield SYS_sched_getaffinity SYS_sched_setaffinity SYS_sched_getparam SYS_sched_setparam
            SYS_sched_getscheduler SYS_sched_setscheduler SYS_sched_getattr SYS_sched_setattr SYS_sched_get_priority_max
            SYS_sched_get_priority_min SYS_sched_rr_get_interval SYS_getpriority SYS_setpriority SYS_ioprio_get
            SYS_ioprio_set SYS_getrlimit SYS_setrlimit SYS_prlimit64 SYS_getrusage SYS_getcpu
        ));
        self.add(Allow, "facts about the machine, and randomness", calls!(SYS_uname SYS_sysinfo SYS_getrandom));
        self.add(
            Allow,
            "lets a program confine itself further",
            calls!(
                SYS_seccomp SYS_landlock_create_ruleset SYS_landlock_add_rule SYS_landlock_restrict_self
            ),
        );
    }

    /// Runtimes try these at start and carry on without them, so they fail rather than kill.
    fn refuse_probed_calls(&mut self) {
        let io_uring = calls!(SYS_io_uring_setup SYS_io_uring_enter SYS_io_uring_register);
        self.add(Fail(ENOSYS), "a ring's operations would pass no filter", io_uring);
        self.add(Fail(ENOSYS), "its flags are in memory, where no filter sees them", calls!(SYS_clone3));
        self.add(
            Fail(ENOSYS),
            "moves memory between nodes",
            calls!(SYS_mbind SYS_set_mempolicy SYS_migrate_pages SYS_move_pages),
        );
        self.add(Fail(EPERM), "lets a process stall the kernel in mid-copy", calls!(SYS_userfaultfd));
        self.add(Fail(EPERM), "reads the host's kernel log", calls!(SYS_syslog));
        self.add(Fail(EPERM), "watches whole filesystems", calls!(SYS_fanotify_init SYS_fanotify_mark));
        self.add(Fail(EPERM), "tunes the host's clock", calls!(SYS_adjtimex SYS_clock_adjtime));
        self.add(
            Fail(EPERM),
            "reaches into another process",
            calls!(
                SYS_process_vm_readv SYS_process_vm_writev SYS_process_madvise SYS_pidfd_getfd SYS_kcmp
            ),
        );
        self.add(Fail(EAFNOSUPPORT), "only the listed kinds of socket exist", calls!(SYS_socket SYS_socketpair));
    }

    /// `su`, `sshd` and the scripts of packages try these as root, and go on without them.
    fn refuse_what_root_probes(&mut self) {
        self.add(Fail(ENOSYS), "keyrings belong to no namespace", calls!(SYS_add_key SYS_request_key SYS_keyctl));
        self.add(Fail(ENOSYS), "a file handle opens a file with no path", calls!(SYS_name_to_handle_at));
        self.add(Fail(EPERM), "changes the root", calls!(SYS_chroot));
    }

    fn kill_dangerous_calls(&mut self) {
        self.add(Kill, "changes the mounts or the root", calls!(
            SYS_mount SYS_umount2 SYS_pivot_root SYS_chroot SYS_open_tree SYS_open_tree_attr SYS_move_mount SYS_fsopen
            SYS_fsconfig SYS_fsmount SYS_fspick SYS_mount_setattr
        ));
        self.add(Kill, "enters another namespace", calls!(SYS_setns));
        self.add(
            Kill,
            "loads code into the kernel",
            calls!(
                SYS_init_module SYS_finit_module SYS_delete_module SYS_kexec_load SYS_kexec_file_load SYS_bpf
            ),
        );
        self.add(Kill, "observes the kernel and other processes", calls!(SYS_perf_event_open SYS_lookup_dcookie));
        self.add(Kill, "keyrings belong to no namespace", calls!(SYS_add_key SYS_request_key SYS_keyctl));
        self.add(Kill, "a file handle opens a file with no path", calls!(SYS_name_to_handle_at SYS_open_by_handle_at));
        self.add(Kill, "administers the machine", calls!(
            SYS_reboot SYS_swapon SYS_swapoff SYS_acct SYS_quotactl SYS_quotactl_fd SYS_settimeofday SYS_clock_settime
            SYS_sethostname SYS_setdomainname SYS_vhangup
        ));
        self.add(Kill, "reaches I/O ports or segment tables", calls!(SYS_iopl SYS_ioperm SYS_modify_ldt));
        self.add(Kill, "an obsolete way to map a library", calls!(SYS_uselib));
        self.add(Kill, "controls another process; `--debug` allows it within the call", calls!(SYS_ptrace));
    }

    fn narrow_by_argument(&mut self) {
        let each_namespace = (0..u32::BITS).map(|bit| 1 << bit).filter(|flag| NAMESPACES & flag != 0);
        let cases = each_namespace.map(|flag| vec![Test::has(0, flag)]).collect::<Vec<_>>();
        self.except(SYS_clone, Fail(EPERM), "a new user namespace would bring capabilities back", cases.clone());
        let with_time = cases.into_iter().chain([vec![Test::has(0, CLONE_NEWTIME.cast_unsigned())]]).collect();
        self.except(SYS_unshare, Kill, "creates namespaces", with_time);

        let requests =
            [TIOCSTI, TIOCLINUX, TIOCSETD, TIOCCONS].into_iter().filter_map(|request| request.try_into().ok());
        let cases = requests.map(|request| vec![Test::equals(1, request)]).collect();
        self.except(SYS_ioctl, Fail(EPERM), "some requests type into a terminal, or take it over", cases);

        let listener = Test::has(1, SECCOMP_FILTER_FLAG_NEW_LISTENER.try_into().unwrap_or(u32::MAX));
        self.except(SYS_seccomp, Fail(EPERM), "a second listener could let a killed call go on", vec![vec![listener]]);

        let is = |argument, value: c_int| Test::equals(argument, value.cast_unsigned());
        let of_type = |kind: c_int| Test { argument: 1, mask: 0xf, value: kind.cast_unsigned() };
        let mut cases = vec![vec![is(0, AF_UNIX)], vec![is(0, AF_NETLINK), is(2, NETLINK_ROUTE)]];
        for family in [AF_INET, AF_INET6] {
            for (kind, protocol) in
                [(SOCK_STREAM, 0), (SOCK_STREAM, IPPROTO_TCP), (SOCK_DGRAM, 0), (SOCK_DGRAM, IPPROTO_UDP)]
            {
                cases.push(vec![is(0, family), of_type(kind), is(2, protocol)]);
            }
        }
        self.except(SYS_socket, Allow, "only Unix, TCP, UDP, and netlink to list interfaces", cases);
        self.except(SYS_socketpair, Allow, "only Unix sockets come in pairs", vec![vec![is(0, AF_UNIX)]]);
    }

    /// Many programs lower it to 0 and stop if that fails, so they are told that it worked.
    fn pin_core_limit(&mut self) {
        const REASON: &str = "only a core limit of exactly 1 keeps a crash from the host's handler, which runs as root";
        const IGNORE: Action = Fail(0);
        self.except(SYS_setrlimit, IGNORE, REASON, vec![vec![Test::equals(0, RLIMIT_CORE)]]);
        self.add(IGNORE, REASON, calls!(SYS_prlimit64));
        // There are 16 resources, and the number of this one is a single bit.
        let other_bits = (0..4).map(|bit| 1 << bit).filter(|bit| *bit != RLIMIT_CORE).map(|bit| Test::has(1, bit));
        let harmless = other_bits.chain([Test::lacks(1, RLIMIT_CORE), Test::is_null(2)]);
        self.except(SYS_prlimit64, Allow, REASON, harmless.map(|test| vec![test]).collect());
    }

    fn refuse_set_id(&mut self) {
        const REASON: &str = "a set-id file in a live grant would run as its owner on the host";
        let set_id = |mode| [S_ISUID, S_ISGID].map(|bit| Test::has(mode, bit));
        for (call, mode) in [
            (SYS_chmod, 1),
            (SYS_fchmod, 1),
            (SYS_fchmodat, 2),
            (SYS_fchmodat2, 2),
            (SYS_creat, 1),
            (SYS_mknod, 1),
            (SYS_mknodat, 2),
        ] {
            self.except(call, Fail(EPERM), REASON, set_id(mode).map(|test| vec![test]).into());
        }
        // The mode is whatever was in the register, unless the flags create a file.
        for (call, flags) in [(SYS_open, 1), (SYS_openat, 2)] {
            let creating = [O_CREAT, O_TMPFILE].map(|flag| Test::has(flags, flag.cast_unsigned()));
            let cases = creating.into_iter().flat_map(|creates| set_id(flags + 1).map(|bit| vec![creates, bit]));
            self.except(call, Fail(EPERM), REASON, cases.collect());
        }
        self.add(Fail(ENOSYS), "its mode is in memory, where no filter sees a set-id bit", calls!(SYS_openat2));
    }
}
