//! The system calls that no crate wraps safely. All of the suite's `unsafe` is here.

#![expect(unsafe_code, reason = "raw system calls")]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use chock_confine::arch::SECCOMP_TARGET;
use chock_confine::sys::ptrace::Tracee;
use nix::errno::Errno;
use nix::unistd::{Gid, Pid, Uid, geteuid, setresgid, setresuid};
use seccompiler::{SeccompAction, SeccompFilter, SeccompRule};

const NOBODY: u32 = 65_534;
/// An address at which nothing is ever mapped.
pub const BAD_ADDRESS: i64 = 1;

/// A raw system call that touches none of this process's memory: an argument that is an address must be [`BAD_ADDRESS`].
/// A call that takes a buffer needs a wrapper of its own.
pub fn call(number: i64, arguments: &[i64]) -> nix::Result<i64> {
    let [a, b, c, d, e, f] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: the cases pass only integers, and addresses that the kernel rejects.
    Errno::result(unsafe { libc::syscall(number, a, b, c, d, e, f) })
}

/// `mkdirat`, by a number with a bit set in its upper half. The kernel looks only at the lower half.
pub fn make_directory_by_wide_number(path: &std::path::Path) -> io::Result<()> {
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes())?;
    // SAFETY: the kernel only reads the path, which ends in a zero.
    Errno::result(unsafe { libc::syscall(1 << 32 | libc::SYS_mkdirat, libc::AT_FDCWD, path.as_ptr(), 0o700) })?;
    Ok(())
}

/// Fills `buffer` from `address` in another process.
pub fn read_memory(process: i32, address: usize, buffer: &mut [u8]) -> nix::Result<isize> {
    let here = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let there = libc::iovec { iov_base: std::ptr::without_provenance_mut(address), iov_len: buffer.len() };
    // SAFETY: the kernel writes only to `here`, which is the buffer.
    Errno::result(unsafe { libc::process_vm_readv(process, &here, 1, &there, 1, 0) })
}

/// A System V message: its type, and the text.
type Message = [i64; 2];

/// Puts a message in a System V queue, without waiting.
pub fn send_message(queue: i32) -> nix::Result<()> {
    let message: Message = [1, 0];
    // SAFETY: the kernel reads the type, and a text of the given length.
    Errno::result(unsafe { libc::msgsnd(queue, message.as_ptr().cast(), size_of::<i64>(), libc::IPC_NOWAIT) }).map(drop)
}

/// Takes a message from a System V queue, without waiting.
pub fn take_message(queue: i32) -> nix::Result<()> {
    let mut message = Message::default();
    // SAFETY: the kernel writes the type, and a text of at most the given length.
    Errno::result(unsafe { libc::msgrcv(queue, message.as_mut_ptr().cast(), size_of::<i64>(), 0, libc::IPC_NOWAIT) })
        .map(drop)
}

/// Pushes a byte into the input of the terminal that is standard input.
pub fn type_ahead(byte: u8) -> nix::Result<()> {
    // SAFETY: this request reads one byte.
    Errno::result(unsafe { libc::ioctl(libc::STDIN_FILENO, libc::TIOCSTI, &raw const byte) }).map(drop)
}

/// Whether a system call through the entry for 32-bit programs is answered.
#[cfg(target_arch = "x86_64")]
pub fn has_32_bit_entry() -> bool {
    const GETPID: i32 = 20;
    let answer: i32;
    // SAFETY: the call touches no memory, and the registers that this entry clears are listed.
    unsafe {
        std::arch::asm!("int 0x80", inlateout("eax") GETPID => answer, out("r8") _, out("r9") _, out("r10") _, out("r11") _);
    }
    answer > 0
}

/// On Arm only a 32-bit program has that entry, so this runs one whose only system call is `exit(32)`.
#[cfg(target_arch = "aarch64")]
pub fn has_32_bit_entry() -> bool {
    #[rustfmt::skip]
    const PROGRAM: [u32; 24] = [
        // The header of an ELF file for Arm's EABI, then one segment: the whole file, at 0x10000.
        0x464c_457f, 0x0001_0101, 0, 0, 0x0028_0002, 1, 0x1_0054, 52, 0, 0x0500_0000, 0x0020_0034, 1, 0,
        1, 0, 0x1_0000, 0x1_0000, 96, 96, 5, 0x1000,
        // mov r0, #32; mov r7, #1; svc #0
        0xe3a0_0020, 0xe3a0_7001, 0xef00_0000,
    ];
    let run = || -> io::Result<_> {
        let file = rustix::fs::memfd_create("32-bit", rustix::fs::MemfdFlags::empty())?;
        rustix::io::write(&file, PROGRAM.map(u32::to_le_bytes).as_flattened())?;
        Command::new(format!("/proc/self/fd/{}", file.as_raw_fd())).status()
    };
    run().is_ok_and(|status| status.code() == Some(32))
}

/// Root becomes nobody, so that no control makes a privileged call with privilege. Without capabilities it has none.
pub fn leave_root() -> nix::Result<()> {
    if !geteuid().is_root() || rustix::thread::capabilities(None).is_ok_and(|sets| sets.permitted.is_empty()) {
        return Ok(());
    }
    let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
    setresgid(gid, gid, gid)?;
    setresuid(uid, uid, uid)
}

/// Has the command inherit `descriptor` as `number`, as a careless parent would.
pub fn leak(command: &mut Command, descriptor: OwnedFd, number: i32) {
    let leak = move || {
        if descriptor.as_raw_fd() != number {
            call(libc::SYS_dup3, &[descriptor.as_raw_fd().into(), number.into()])?;
        }
        Ok(call(libc::SYS_fcntl, &[number.into(), libc::F_SETFD.into(), 0]).map(drop)?)
    };
    // SAFETY: the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(leak) };
}

/// Makes the command's standard input its controlling terminal.
pub fn control_terminal(command: &mut Command) {
    let take = || {
        rustix::process::setsid()?;
        Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
    };
    // SAFETY: the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(take) };
}

/// Makes a system call fail for the command and all that it starts. With `rules`, only where one of them matches.
pub fn fail_call(command: &mut Command, number: i64, rules: Vec<SeccompRule>, errno: Errno) -> anyhow::Result<()> {
    let failure = SeccompAction::Errno(errno as u32);
    let filter = SeccompFilter::new([(number, rules)].into(), SeccompAction::Allow, failure, SECCOMP_TARGET)?;
    let program = seccompiler::BpfProgram::try_from(filter)?;
    // SAFETY: the program is compiled already, so the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(move || seccompiler::apply_filter(&program).map_err(|_| io::Error::last_os_error())) };
    Ok(())
}

/// A copy of a descriptor that this process may have inherited.
pub fn inherited(number: i32) -> io::Result<OwnedFd> {
    call(libc::SYS_fcntl, &[number.into(), libc::F_GETFD.into()])?;
    // SAFETY: it is open, and nothing in the probe closes a descriptor that it did not open.
    unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned()
}

/// Makes the command this process's tracee, and has it stop at each of these system calls.
pub fn trace_calls(command: &mut Command, numbers: impl Iterator<Item = i64>) -> anyhow::Result<()> {
    let rules = numbers.map(|number| (number, Vec::new())).collect();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Trace(0), SECCOMP_TARGET)?;
    let program = seccompiler::BpfProgram::try_from(filter)?;
    let trace = move || {
        call(libc::SYS_ptrace, &[libc::PTRACE_TRACEME.into()])?;
        seccompiler::apply_filter(&program).map_err(|_| io::Error::last_os_error())
    };
    // SAFETY: the program is compiled already, so the closure makes three system calls and allocates nothing.
    unsafe { command.pre_exec(trace) };
    Ok(())
}

/// The number and arguments of the system call at which a filter has stopped a tracee.
pub fn stopped_call(process: Pid) -> nix::Result<(i64, [u64; 6])> {
    // SAFETY: it is a structure of integers.
    let mut info: libc::ptrace_syscall_info = unsafe { std::mem::zeroed() };
    let size = size_of_val(&info);
    // SAFETY: this request writes at most `size` bytes.
    Errno::result(unsafe { libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, process.as_raw(), size, &raw mut info) })?;
    // SAFETY: every member of the union is made of integers.
    let call = unsafe { info.u.seccomp };
    Ok((call.nr.cast_signed(), call.args))
}

/// Has that system call fail without being made.
pub fn fail_stopped_call(process: Pid, errno: Errno) -> io::Result<()> {
    let tracee = Tracee(rustix::process::Pid::from_raw(process.as_raw()).ok_or(Errno::ESRCH)?);
    tracee.set_registers(&tracee.registers()?.with_result(-(errno as i64)))?;
    cfg_select! {
        target_arch = "x86_64" => {
            let number = std::mem::offset_of!(libc::user_regs_struct, orig_rax).try_into().map_err(io::Error::other)?;
            call(libc::SYS_ptrace, &[libc::PTRACE_POKEUSER.into(), process.as_raw().into(), number, -1])?;
        }
        target_arch = "aarch64" => {
            const NT_ARM_SYSTEM_CALL: usize = 0x404;
            let mut none = -1_i32;
            let number = libc::iovec { iov_base: (&raw mut none).cast(), iov_len: size_of_val(&none) };
            // SAFETY: this request reads the `iovec` and the integer that it points to.
            Errno::result(unsafe { libc::ptrace(libc::PTRACE_SETREGSET, process.as_raw(), NT_ARM_SYSTEM_CALL, &raw const number) })?;
        }
    }
    Ok(())
}
