//! aarch64.

use seccompiler::TargetArch;

/// `AUDIT_ARCH_AARCH64`, which a filter sees for the system calls of the native ABI. Those of 32-bit Arm have another.
pub const AUDIT_ARCH: u32 = 0xc000_00b7;
/// No other ABI has the same [`AUDIT_ARCH`], and no system call has a number from here up.
pub const FIRST_FOREIGN_NUMBER: u32 = 0x4000_0000;
pub const SECCOMP_TARGET: TargetArch = TargetArch::aarch64;

/// `svc #0`, and its length.
const SYSCALL_INSTRUCTION: u32 = 0xd400_0001;
const SYSCALL_BYTES: u64 = 4;
const NUMBER_REGISTER: usize = 8;
/// At a system call's stop, the kernel shows 0 here on the way in and 1 on the way out.
const DIRECTION_REGISTER: usize = 7;
const NO_SYSCALL: i64 = -1;
/// The results for which the kernel sets a thread back to make its system call again, before it looks at a signal.
const RESTARTING: std::ops::RangeInclusive<i64> = -516..=-512;

/// libc's constants, and the system calls that it lacks.
#[expect(non_upper_case_globals, reason = "they are named as libc would name them")]
pub mod numbers {
    pub use libc::*;

    pub const SYS_renameat: i64 = 38;
    pub const SYS_sendfile: i64 = 71;
    pub const SYS_sync_file_range: i64 = 84;
    pub const SYS_getrlimit: i64 = 163;
    pub const SYS_setrlimit: i64 = 164;
    pub const SYS_fadvise64: i64 = 223;
    pub const SYS_io_pgetevents: i64 = 292;
    pub const SYS_cachestat: i64 = 451;
    pub const SYS_fchmodat2: i64 = 452;
    pub const SYS_map_shadow_stack: i64 = 453;
    pub const SYS_futex_wake: i64 = 454;
    pub const SYS_futex_wait: i64 = 455;
    pub const SYS_futex_requeue: i64 = 456;
    pub const SYS_open_tree_attr: i64 = 467;

    macro_rules! absent {
        ($number:expr;) => {};
        ($number:expr; $name:ident $($rest:ident)*) => {
            pub const $name: i64 = $number;
            absent!($number - 1; $($rest)*);
        };
    }
    absent! { -1000;
        SYS_access SYS_alarm SYS_arch_prctl SYS_chmod SYS_chown SYS_creat SYS_dup2 SYS_epoll_create SYS_epoll_wait
        SYS_eventfd SYS_fork SYS_futimesat SYS_getdents SYS_getpgrp SYS_inotify_init SYS_ioperm SYS_iopl SYS_lchown
        SYS_link SYS_lstat SYS_mkdir SYS_mknod SYS_modify_ldt SYS_open SYS_pause SYS_pipe SYS_poll SYS_readlink
        SYS_rename SYS_rmdir SYS_select SYS_signalfd SYS_stat SYS_symlink SYS_time SYS_unlink SYS_uselib SYS_ustat
        SYS_utime SYS_utimes SYS_vfork
    }
}

/// The registers of a thread that is stopped on its way out of the kernel, and the number and first argument of its system
/// call. Only a [`SyscallHistory`] knows those two.
#[derive(Clone, Copy, Debug)]
pub struct Registers(pub(crate) libc::user_regs_struct, i64, u64);

impl Registers {
    pub(crate) fn new(raw: libc::user_regs_struct) -> Self {
        Self(raw, NO_SYSCALL, 0)
    }

    /// These registers, with the system call that they ask for.
    fn entering(self) -> Self {
        Self(self.0, self.0.regs[NUMBER_REGISTER].cast_signed(), self.0.regs[0])
    }

    /// The system call that the thread is in. It is negative after an interrupt or a fault.
    pub fn number(&self) -> i64 {
        self.1
    }

    pub fn arguments(&self) -> [u64; 6] {
        let [_, second, third, fourth, fifth, sixth, ..] = self.0.regs;
        [self.2, second, third, fourth, fifth, sixth]
    }

    pub fn result(&self) -> i64 {
        self.0.regs[0].cast_signed()
    }

    #[must_use]
    pub fn with_result(mut self, result: i64) -> Self {
        self.0.regs[0] = result.cast_unsigned();
        self
    }

    /// Registers with which the thread makes a system call from the same place again.
    #[must_use]
    pub fn repeating(mut self, number: i64, arguments: [u64; 6]) -> Self {
        self.0.regs[..arguments.len()].copy_from_slice(&arguments);
        self.0.regs[NUMBER_REGISTER] = number.cast_unsigned();
        self.0.pc = self.0.pc.wrapping_sub(SYSCALL_BYTES);
        self
    }
}

/// By the time of a signal's stop, the kernel has forgotten the system call that the signal cut short, and the result has
/// replaced the first argument. So a tracer must stop the thread at every system call, and remember the last.
#[derive(Debug, Default)]
pub struct SyscallHistory {
    entered: Option<Registers>,
    left: Option<Registers>,
}

impl SyscallHistory {
    pub const IS_KEPT: bool = true;

    /// If the thread is on its way out, returns its registers with the system call.
    pub fn at_syscall_stop(&mut self, now: Registers) -> Option<Registers> {
        if now.0.regs[DIRECTION_REGISTER] == 0 {
            (self.entered, self.left) = (Some(now.entering()), None);
        } else {
            // A return from a handler brings back the registers of something else.
            let entered = self.entered.filter(|entered| entered.number() != libc::SYS_rt_sigreturn);
            self.left = entered.map(|Registers(_, number, first)| Registers(now.0, number, first));
        }
        self.left
    }

    /// For registers that the tracer has set on the thread's way out.
    pub fn amend(&mut self, registers: Registers) {
        self.left = Some(registers);
    }

    /// At a signal that comes before any system call was seen: learns of the one that the thread has just left, if any.
    pub fn catch_up(
        &mut self,
        now: Registers,
        instruction_at: impl FnOnce(u64) -> Option<u32>,
        first_argument: impl FnOnce() -> Option<u64>,
    ) {
        if self.entered.is_none() && instruction_at(now.0.pc.wrapping_sub(SYSCALL_BYTES)) == Some(SYSCALL_INSTRUCTION) {
            self.left = first_argument().map(|first| Registers(now.0, now.entering().number(), first));
        }
    }

    /// The registers as the last system call left them, unless the thread has run since.
    pub fn at_signal(&self, now: Registers) -> Registers {
        let Some(left) = self.left else { return now };
        let set_back = if RESTARTING.contains(&left.result()) { SYSCALL_BYTES } else { 0 };
        if now.0.pc.wrapping_add(set_back) != left.0.pc {
            return now;
        }
        Registers(libc::user_regs_struct { pc: left.0.pc, ..now.0 }, left.1, left.2).with_result(left.result())
    }

    /// At a signal that comes before any system call was seen: the one that the thread is set to make, or to make again.
    pub fn missed_call(&self, now: Registers, instruction_at: impl FnOnce(u64) -> Option<u32>) -> Option<Registers> {
        (self.entered.is_none() && instruction_at(now.0.pc) == Some(SYSCALL_INSTRUCTION)).then(|| now.entering())
    }
}
