//! Forking, and shedding what a fork inherits.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, sigprocmask};
use rustix::process::Pid;

use super::checked;

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Unsharing the thread group does nothing, except fail where there is a second thread.
fn require_one_thread() -> io::Result<()> {
    let alone = match nix::sched::unshare(CloneFlags::CLONE_THREAD) {
        Ok(()) => true,
        Err(nix::Error::EINVAL) => false,
        // A container's filter may refuse `unshare` outright.
        Err(_) => std::fs::read_dir("/proc/self/task")?.count() == 1,
    };
    if alone { Ok(()) } else { Err(io::Error::other("this process has more than one thread")) }
}

/// Forks into new namespaces, and into a cgroup. The parent gets the child's id and a descriptor for it, and the child gets `None`.
pub fn clone(namespaces: CloneFlags, cgroup: Option<BorrowedFd<'_>>) -> io::Result<Option<(Pid, OwnedFd)>> {
    let allowed = CloneFlags::CLONE_NEWUSER
        | CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWPID
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWUTS
        | CloneFlags::CLONE_NEWCGROUP;
    if !allowed.contains(namespaces) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    require_one_thread()?;
    let flags = u64::from((namespaces.bits() | libc::CLONE_PIDFD).cast_unsigned());
    let (mut pidfd, on_exit): (libc::c_int, _) = (-1, u64::from(libc::SIGCHLD.cast_unsigned()));
    let pid = checked(match cgroup {
        // SAFETY: nothing is shared with the child, which goes on with a copy of this stack as after fork(2). There is
        // no other thread, so no lock is held in the copy.
        None => unsafe { libc::syscall(libc::SYS_clone, flags | on_exit, 0usize, &raw mut pidfd, 0usize, 0usize) },
        Some(cgroup) => {
            let (place, cgroup) = ((&raw mut pidfd).expose_provenance() as u64, cgroup.as_raw_fd().unsigned_abs());
            // The kernel's `clone_args`: flags, pidfd, two thread ids, signal, stack and its size, TLS, chosen ids, cgroup.
            let arguments = [flags | CLONE_INTO_CGROUP, place, 0, 0, on_exit, 0, 0, 0, 0, 0, cgroup.into()];
            // SAFETY: as above. The kernel reads the arguments, and writes only `pidfd`.
            unsafe { libc::syscall(libc::SYS_clone3, arguments.as_ptr(), size_of_val(&arguments)) }
        }
    })?;
    let pid = Pid::from_raw(pid.try_into().map_err(io::Error::other)?);
    // SAFETY: in the parent, the kernel has just made this descriptor and nothing else owns it.
    Ok(pid.map(|pid| (pid, unsafe { OwnedFd::from_raw_fd(pidfd) })))
}

/// Ends a forked child without running the exit handlers or flushing the buffers that it shares with its parent.
pub fn exit(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

fn close_range(first: u32, last: u32, flags: libc::c_uint) -> io::Result<()> {
    // SAFETY: this touches no memory. Marking descriptors harms no owner, and `close_all_except` states what its
    // callers owe to the owners of those that it closes.
    checked(unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) }).map(drop)
}

/// Closes every descriptor above the standard three but those in `keep`, behind the back of whatever owns them.
///
/// # Safety
/// The process must have one thread, and must never again use or drop a value that owns or borrows a closed descriptor,
/// since its number may be another file's by then. A forked child meets that for values in its parent's frames, to which
/// it never returns, but not for those that it made or had moved to it.
pub unsafe fn close_all_except(keep: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut kept: Vec<u32> = keep.iter().map(|fd| fd.as_raw_fd().unsigned_abs()).collect();
    kept.sort_unstable();
    let mut next = 3;
    for fd in kept {
        if fd > next {
            close_range(next, fd - 1, 0)?;
        }
        next = next.max(fd + 1);
    }
    close_range(next, u32::MAX, 0)
}

/// Marks descriptors to close at exec, which leaves their owners valid until then.
pub fn close_on_exec_from(first: u32) -> io::Result<()> {
    close_range(first, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
}

pub fn block_signals() -> io::Result<()> {
    Ok(sigprocmask(SigmaskHow::SIG_SETMASK, Some(&SigSet::all()), None)?)
}

pub fn unblock_signals() -> io::Result<()> {
    Ok(sigprocmask(SigmaskHow::SIG_SETMASK, Some(&SigSet::empty()), None)?)
}

/// Has a program start with no signal blocked, whatever the thread that starts it blocks.
pub fn unblock_signals_in(command: &mut std::process::Command) -> &mut std::process::Command {
    // SAFETY: between fork and exec this only fills a set on the stack and calls `sigprocmask`, which is signal-safe.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command, unblock_signals) }
}

/// Restores each signal's default action. An ignored signal would otherwise stay so, even across exec.
pub fn restore_default_actions() -> io::Result<()> {
    // The kernel's `sigaction`: handler, flags, restorer and mask. All zero is the default action.
    let default = [0u64; 4];
    for signal in (1..=64).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(signal)) {
        // SAFETY: the kernel reads the 32 bytes of `default`, and the default action runs no code of ours.
        checked(unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), 0usize, 8usize) })?;
    }
    Ok(())
}

pub fn is_ignored(signal: Signal) -> bool {
    let mut action = std::mem::MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action this only fills `action`, for which zeroed bytes are valid too.
    unsafe {
        libc::sigaction(signal as i32, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Whether a signal that this thread blocks is waiting.
pub fn is_pending_signal(signal: Signal) -> bool {
    let mut pending = *SigSet::empty().as_ref();
    // SAFETY: both calls get a valid set.
    unsafe { libc::sigpending(&raw mut pending) == 0 && libc::sigismember(&raw const pending, signal as i32) == 1 }
}

/// Waits for a blocked signal. Returns its number and its sender, which is 0 from outside this pid namespace.
pub fn wait_for_signal() -> io::Result<(i32, i32)> {
    let mut info = std::mem::MaybeUninit::<libc::siginfo_t>::zeroed();
    // SAFETY: both pointers are valid for the call.
    let signal = unsafe { libc::sigwaitinfo(SigSet::all().as_ref(), info.as_mut_ptr()) };
    checked(signal.into())?;
    // SAFETY: zeroed bytes are a valid `siginfo_t`, and the field is a plain integer for every kind of signal.
    Ok((signal, unsafe { info.assume_init().si_pid() }))
}

/// Overwrites the arguments and environment that this process was started with, and names it `title`.
pub fn wipe_inheritance(title: &str) -> io::Result<()> {
    require_one_thread()?;
    let stat = crate::proc_files::PROC.parse::<crate::proc_files::Stat>("self/stat");
    let bounds = stat.map(|stat| {
        [stat.arg_start, stat.arg_end, stat.env_start, stat.env_end]
            .map(|address| address.and_then(|it| it.try_into().ok()))
    });
    let Some([Some(arguments @ 1..), Some(arguments_end), Some(environment @ 1..), Some(environment_end)]) = bounds
    else {
        return Err(io::Error::other("/proc/self/stat does not say where the environment is"));
    };
    let area =
        |start: usize, end: usize| (std::ptr::with_exposed_provenance_mut::<u8>(start), end.saturating_sub(start));
    let (arguments, environment) = (area(arguments, arguments_end), area(environment, environment_end));
    // SAFETY: the kernel says that both areas are this process's own initial stack. There is one thread, and the
    // standard library copies from them on demand, holding no reference.
    unsafe {
        libc::clearenv();
        environment.0.write_bytes(0, environment.1);
        arguments.0.write_bytes(0, arguments.1);
        arguments.0.copy_from_nonoverlapping(title.as_ptr(), title.len().min(arguments.1.saturating_sub(1)));
    }
    Ok(())
}
