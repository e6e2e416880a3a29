//! aarch64.

/// Where `struct pt_regs` has the system call's number: `syscallno`.
pub const NUMBER_OFFSET: u64 = 280;
/// Which of its words are the arguments, a byte for each: `orig_x0`, since the result takes `x0`, then `x1` to `x5`.
pub const ARGUMENT_WORDS: u64 = u64::from_le_bytes([34, 1, 2, 3, 4, 5, 0, 0]);
/// The kernel's field that says whether a system call is of the 32-bit ABI.
pub const FOREIGN_FIELD: &str = "task_struct.thread_info.flags";
/// The bit in it: `TIF_32BIT`.
pub const FOREIGN_FLAG: u32 = 1 << 22;

/// Picks this architecture's number for a system call.
pub const fn number(_x86_64: u32, aarch64: u32) -> u32 {
    aarch64
}
