//! The system calls that no crate wraps safely. All of this crate's `unsafe` is here.

#![expect(unsafe_code, reason = "raw system calls")]

mod kernel;
mod names;
mod process;
pub mod ptrace;
mod seccomp;

use std::io;

pub(crate) use kernel::{allow_devices, landlock_abi, landlock_scopes_signals, raise_loopback, set_mount_attributes};
pub use kernel::{ask_file_server, reseed_kernel};
pub use names::{is_static, use_built_in_name_services};
pub(crate) use process::clone;
pub use process::{
    block_signals, close_all_except, close_on_exec_from, exit, is_ignored, is_pending_signal, restore_default_actions,
    unblock_signals, unblock_signals_in, wait_for_signal, wipe_inheritance,
};
pub(crate) use seccomp::{answer, install_with_listener, is_pending, receive_notification, send_marked, wake_in_turn};

fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
