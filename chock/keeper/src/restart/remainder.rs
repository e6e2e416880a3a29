//! What is left to do of a system call that a signal has cut short.

use std::time::Duration;

use chock_audit::syscall::read_memory;
use chock_confine::arch::numbers;
use chock_confine::sys::ptrace::Registers;
use rustix::process::Pid;

use super::signals::as_int;

/// The most buffers that the kernel takes in one system call.
const MAX_BUFFERS: u64 = 1024;
/// Where a `struct msghdr` has its buffers and their number.
const BUFFERS_IN_MESSAGE: u64 = 16;

/// One system call for a thread to make.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub number: i64,
    pub arguments: [u64; 6],
    /// How much it is to transfer. `None` for a wait.
    pub length: Option<u64>,
}

/// One of the waits that fail with `EINTR` even when no handler runs.
pub struct Wait {
    pub timeout: Option<Duration>,
    pub result_at_timeout: i64,
}

/// Both a `struct iovec` and a `struct timespec` are two words.
fn read_pairs(thread: Pid, address: u64, count: u64) -> Option<Vec<[u64; 2]>> {
    let mut bytes = vec![0; usize::try_from(count.min(MAX_BUFFERS)).ok()? * size_of::<[u64; 2]>()];
    if read_memory(thread, address, &mut bytes) != Ok(bytes.len()) {
        return None;
    }
    let words: Vec<_> = bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
    Some(words.as_chunks().0.to_vec())
}

fn takes_milliseconds(number: i64) -> bool {
    [numbers::SYS_epoll_wait, numbers::SYS_epoll_pwait].contains(&number)
}

impl Wait {
    pub fn interrupted(thread: Pid, registers: &Registers) -> Option<Self> {
        let (arguments, again) = (registers.arguments(), -i64::from(libc::EAGAIN));
        let (address, result_at_timeout) = match registers.number() {
            _ if registers.result() != -i64::from(libc::EINTR) => return None,
            number if takes_milliseconds(number) => {
                let timeout = u64::try_from(as_int(arguments[3])).ok().map(Duration::from_millis);
                return Some(Self { timeout, result_at_timeout: 0 });
            }
            numbers::SYS_epoll_pwait2 => (arguments[3], 0),
            numbers::SYS_io_getevents => (arguments[4], 0),
            numbers::SYS_semtimedop => (arguments[3], again),
            numbers::SYS_rt_sigtimedwait => (arguments[2], again),
            numbers::SYS_semop => (0, again),
            _ => return None,
        };
        if address == 0 {
            return Some(Self { timeout: None, result_at_timeout });
        }
        let [seconds, nanoseconds] = read_pairs(thread, address, 1)?.pop()?;
        Some(Self {
            timeout: Duration::from_secs(seconds).checked_add(Duration::from_nanos(nanoseconds)),
            result_at_timeout,
        })
    }
}

impl Step {
    pub fn again(registers: &Registers) -> Self {
        Self { number: registers.number(), arguments: registers.arguments(), length: None }
    }

    /// The same wait again. A time-out in the thread's memory stays as it is.
    pub fn wait(registers: &Registers, left: Duration) -> Self {
        let mut step = Self::again(registers);
        if takes_milliseconds(step.number) {
            step.arguments[3] = u64::try_from(left.as_micros().div_ceil(1000)).unwrap_or(step.arguments[3]);
        }
        step
    }
}

/// The steps that finish a transfer which ended early, last first.
pub fn rest_of_transfer(thread: Pid, registers: &Registers) -> Option<Vec<Step>> {
    let mut done = u64::try_from(registers.result()).ok().filter(|done| *done > 0)?;
    let [descriptor, first, second, third, ..] = registers.arguments();
    let in_message = || {
        let [buffers, count] = read_pairs(thread, first.wrapping_add(BUFFERS_IN_MESSAGE), 1)?.pop()?;
        read_pairs(thread, buffers, count)
    };
    let (number, flags, buffers) = match registers.number() {
        numbers::SYS_write => (numbers::SYS_write, 0, vec![[first, second]]),
        numbers::SYS_writev => (numbers::SYS_write, 0, read_pairs(thread, first, second)?),
        numbers::SYS_sendto => (numbers::SYS_sendto, third, vec![[first, second]]),
        numbers::SYS_sendmsg => (numbers::SYS_sendto, second, in_message()?),
        numbers::SYS_recvfrom if as_int(third) == libc::MSG_WAITALL => {
            (numbers::SYS_recvfrom, third, vec![[first, second]])
        }
        numbers::SYS_recvmsg if as_int(second) == libc::MSG_WAITALL => (numbers::SYS_recvfrom, second, in_message()?),
        _ => return None,
    };
    let mut steps = Vec::new();
    for [address, length] in buffers {
        let skipped = done.min(length);
        done -= skipped;
        if skipped < length {
            let arguments = [descriptor, address.wrapping_add(skipped), length - skipped, flags, 0, 0];
            steps.push(Step { number, arguments, length: Some(length - skipped) });
        }
    }
    steps.reverse();
    Some(steps)
}
