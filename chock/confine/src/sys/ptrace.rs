//! The ptrace requests that the keeper uses. nix's wrappers cannot name a real-time signal.

use std::io;
use std::mem::MaybeUninit;

use rustix::process::Pid;

use super::checked;
pub use crate::arch::Registers;

/// With `PTRACE_O_TRACESYSGOOD`, this is the signal of a stop at the entry or the exit of a system call.
const SYSCALL_TRAP: i32 = libc::SIGTRAP | 0x80;
/// The `si_code` of a stop that a filter has asked for.
const FILTER_TRAP: i32 = libc::SIGTRAP | libc::PTRACE_EVENT_SECCOMP << 8;

/// A thread that this process traces, or is about to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tracee(pub Pid);

/// What `waitpid` says of a tracee.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It is about to be given this signal.
    Signal(i32),
    /// It enters or leaves a system call.
    Syscall,
    /// Job control has stopped its process.
    Group,
    /// It has a new program. A thread that was not the leader had another id before.
    Exec,
    /// It is new, has made a child, or was [interrupted](Tracee::interrupt).
    Other,
    Gone,
}

#[derive(Clone, Copy, Debug)]
pub struct SignalInfo(libc::siginfo_t);

impl SignalInfo {
    pub fn signal(&self) -> i32 {
        self.0.si_signo
    }

    pub fn is_from_kernel(&self) -> bool {
        self.0.si_code == libc::SI_KERNEL
    }
}

/// The next tracee that has stopped or ended. It never reaps a child that this process forked.
pub fn next_stop() -> Option<(Tracee, Stop)> {
    let mut status = 0;
    // `__WCLONE` leaves out the children that end with SIGCHLD, and the kernel ignores it for tracees.
    // SAFETY: the kernel writes one `int`.
    let thread = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::__WCLONE) };
    let tracee = Tracee(Pid::from_raw(thread.max(0))?);
    if !libc::WIFSTOPPED(status) {
        return Some((tracee, Stop::Gone));
    }
    let stop = match (status >> 16, libc::WSTOPSIG(status)) {
        (0, SYSCALL_TRAP) => Stop::Syscall,
        (0, signal) => Stop::Signal(signal),
        (libc::PTRACE_EVENT_EXEC, _) => Stop::Exec,
        (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => Stop::Group,
        _ => Stop::Other,
    };
    Some((tracee, stop))
}

impl Tracee {
    /// For the requests that take a number and touch no memory.
    fn request(self, request: libc::c_uint, number: i32) -> io::Result<()> {
        // SAFETY: each caller names a request that takes its data by value.
        checked(unsafe { libc::ptrace(request, self.0.as_raw_pid(), 0_usize, libc::c_long::from(number)) }).map(drop)
    }

    /// # Safety
    /// `request` must write exactly one `T`, for which all zeros must be a value.
    unsafe fn get<T>(self, request: libc::c_uint, address: usize) -> io::Result<T> {
        let mut value = MaybeUninit::<T>::zeroed();
        // SAFETY: the caller has promised that the kernel writes no more than `value` holds.
        checked(unsafe { libc::ptrace(request, self.0.as_raw_pid(), address, value.as_mut_ptr()) })?;
        // SAFETY: it was zeroed, and then filled by the kernel.
        Ok(unsafe { value.assume_init() })
    }

    /// # Safety
    /// `request` must only read, and no more than one `T`.
    unsafe fn set<T>(self, request: libc::c_uint, address: usize, value: &T) -> io::Result<()> {
        // SAFETY: the caller has promised that the kernel only reads `value`.
        checked(unsafe { libc::ptrace(request, self.0.as_raw_pid(), address, std::ptr::from_ref(value)) }).map(drop)
    }

    /// Traces the thread, and the threads and processes that it makes, without stopping it.
    pub fn seize(self) -> io::Result<()> {
        let children = libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEVFORK;
        self.request(libc::PTRACE_SEIZE, children | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACESYSGOOD)
    }

    /// Has the thread stop soon. Until then the kernel treats it as one with a pending signal.
    pub fn interrupt(self) -> io::Result<()> {
        self.request(libc::PTRACE_INTERRUPT, 0)
    }

    /// Lets a stopped thread go on, and gives it `signal` unless that is 0.
    pub fn resume(self, signal: i32) -> io::Result<()> {
        self.request(libc::PTRACE_CONT, signal)
    }

    /// The same, until it next enters or leaves a system call.
    pub fn resume_until_syscall(self, signal: i32) -> io::Result<()> {
        self.request(libc::PTRACE_SYSCALL, signal)
    }

    /// Leaves the thread stopped until its process is sent SIGCONT.
    pub fn listen(self) -> io::Result<()> {
        self.request(libc::PTRACE_LISTEN, 0)
    }

    pub fn detach(self) -> io::Result<()> {
        self.request(libc::PTRACE_DETACH, 0)
    }

    /// At a [`Stop::Exec`], the id that the thread had before.
    pub fn former_self(self) -> Option<Self> {
        // SAFETY: the request writes one `unsigned long`.
        let id: libc::c_ulong = unsafe { self.get(libc::PTRACE_GETEVENTMSG, 0) }.ok()?;
        Pid::from_raw(id.try_into().ok()?).map(Self)
    }

    /// Reads or writes the general registers. `PTRACE_GETREGS` and `PTRACE_SETREGS` are not on every architecture.
    fn transfer_registers(self, request: libc::c_uint, registers: &mut libc::user_regs_struct) -> io::Result<()> {
        let mut buffer =
            libc::iovec { iov_len: size_of_val(registers), iov_base: std::ptr::from_mut(registers).cast() };
        let set = libc::c_long::from(libc::NT_PRSTATUS);
        // SAFETY: the kernel touches only `buffer` and the bytes that it describes, which are all integers.
        checked(unsafe { libc::ptrace(request, self.0.as_raw_pid(), set, &raw mut buffer) }).map(drop)
    }

    pub fn registers(self) -> io::Result<Registers> {
        // SAFETY: a `user_regs_struct` is all integers.
        let mut registers = unsafe { std::mem::zeroed() };
        self.transfer_registers(libc::PTRACE_GETREGSET, &mut registers)?;
        Ok(Registers::new(registers))
    }

    pub fn set_registers(self, registers: &Registers) -> io::Result<()> {
        let mut copy = registers.0;
        self.transfer_registers(libc::PTRACE_SETREGSET, &mut copy)
    }

    /// At a [`Stop::Signal`], the first argument of the last system call, which no register of aarch64 shows any more.
    ///
    /// The kernel still has it, but tells it only at a stop that the signal's details mark as a filter's. So they are
    /// marked like that for a moment.
    pub fn last_first_argument(self) -> io::Result<u64> {
        let original = self.signal_info()?;
        let mut marked = original;
        marked.0.si_code = FILTER_TRAP;
        self.set_signal_info(&marked)?;
        // SAFETY: the request writes at most as many bytes as its address says, and they are all integers.
        let told = unsafe { self.get(libc::PTRACE_GET_SYSCALL_INFO, size_of::<libc::ptrace_syscall_info>()) };
        self.set_signal_info(&original)?;
        let told: libc::ptrace_syscall_info = told?;
        if told.op != libc::PTRACE_SYSCALL_INFO_SECCOMP {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // SAFETY: every member of the union is all integers.
        Ok(unsafe { told.u.seccomp.args[0] })
    }

    pub fn signal_info(self) -> io::Result<SignalInfo> {
        // SAFETY: the request writes one `siginfo_t`, which is all integers.
        unsafe { self.get(libc::PTRACE_GETSIGINFO, 0) }.map(SignalInfo)
    }

    pub fn set_signal_info(self, info: &SignalInfo) -> io::Result<()> {
        // SAFETY: the request reads one `siginfo_t`.
        unsafe { self.set(libc::PTRACE_SETSIGINFO, 0, &info.0) }
    }

    pub fn blocked_signals(self) -> io::Result<u64> {
        // SAFETY: the request writes as many bytes as its address says.
        unsafe { self.get(libc::PTRACE_GETSIGMASK, size_of::<u64>()) }
    }

    pub fn set_blocked_signals(self, mask: u64) -> io::Result<()> {
        // SAFETY: the request reads as many bytes as its address says.
        unsafe { self.set(libc::PTRACE_SETSIGMASK, size_of::<u64>(), &mask) }
    }
}
