//! x86-64.

/// Where `struct pt_regs` has the system call's number: `orig_ax`.
pub const NUMBER_OFFSET: u64 = 120;
/// Which of its words are the arguments, a byte for each: `di`, `si`, `dx`, `r10`, `r8` and `r9`.
pub const ARGUMENT_WORDS: u64 = u64::from_le_bytes([14, 13, 12, 7, 9, 8, 0, 0]);
/// The kernel's field that says whether a system call is of the 32-bit ABI.
pub const FOREIGN_FIELD: &str = "task_struct.thread_info.status";
/// The bit in it: `TS_COMPAT`.
pub const FOREIGN_FLAG: u32 = 1 << 1;

/// Picks this architecture's number for a system call.
pub const fn number(x86_64: u32, _aarch64: u32) -> u32 {
    x86_64
}
