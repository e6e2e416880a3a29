//! x86-64.

use seccompiler::TargetArch;

/// `AUDIT_ARCH_X86_64`, which a filter sees for the system calls of the native ABI.
pub const AUDIT_ARCH: u32 = 0xc000_003e;
/// Numbers from here up are of another ABI with the same [`AUDIT_ARCH`]. That is x32, which sets this bit.
pub const FIRST_FOREIGN_NUMBER: u32 = 0x4000_0000;
pub const SECCOMP_TARGET: TargetArch = TargetArch::x86_64;

/// The length of the `syscall` instruction.
const SYSCALL_BYTES: u64 = 2;

/// libc's constants, and the system calls that it lacks.
#[expect(non_upper_case_globals, reason = "they are named as libc would name them")]
pub mod numbers {
    pub use libc::*;

    pub const SYS_io_pgetevents: i64 = 333;
    pub const SYS_cachestat: i64 = 451;
    pub const SYS_map_shadow_stack: i64 = 453;
    pub const SYS_futex_wake: i64 = 454;
    pub const SYS_futex_wait: i64 = 455;
    pub const SYS_futex_requeue: i64 = 456;
    pub const SYS_open_tree_attr: i64 = 467;
}

/// The registers of a thread that is stopped on its way out of the kernel.
#[derive(Clone, Copy, Debug)]
pub struct Registers(pub(crate) libc::user_regs_struct);

impl Registers {
    pub(crate) fn new(raw: libc::user_regs_struct) -> Self {
        Self(raw)
    }

    /// The system call that the thread is in. It is negative after an interrupt or a fault.
    pub fn number(&self) -> i64 {
        self.0.orig_rax.cast_signed()
    }

    pub fn arguments(&self) -> [u64; 6] {
        let registers = &self.0;
        [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9]
    }

    pub fn result(&self) -> i64 {
        self.0.rax.cast_signed()
    }

    #[must_use]
    pub fn with_result(mut self, result: i64) -> Self {
        self.0.rax = result.cast_unsigned();
        self
    }

    /// Registers with which the thread makes a system call from the same place again.
    #[must_use]
    pub fn repeating(mut self, number: i64, arguments: [u64; 6]) -> Self {
        let registers = &mut self.0;
        [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9] = arguments;
        registers.rax = number.cast_unsigned();
        registers.rip = registers.rip.wrapping_sub(SYSCALL_BYTES);
        self
    }
}

/// At a signal the registers still show the system call that it has cut short, so there is nothing to remember.
#[derive(Debug, Default)]
pub struct SyscallHistory {}

impl SyscallHistory {
    pub const IS_KEPT: bool = false;

    pub fn at_syscall_stop(&mut self, _: Registers) -> Option<Registers> {
        None
    }

    pub fn amend(&mut self, _: Registers) {}

    pub fn catch_up(&mut self, _: Registers, _: impl FnOnce(u64) -> Option<u32>, _: impl FnOnce() -> Option<u64>) {}

    pub fn at_signal(&self, now: Registers) -> Registers {
        now
    }

    pub fn missed_call(&self, _: Registers, _: impl FnOnce(u64) -> Option<u32>) -> Option<Registers> {
        None
    }
}
