//! The host's files, served to the lab by virtiofsd from a mount namespace in which they are read-only.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sched::{CloneFlags, unshare};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_bind, mount_bind_recursive, mount_change, unmount};

use crate::packages::VIRTIOFSD;
use crate::process::{Run, Tethered, as_root, become_program, this_program};

/// Where the view is put together: a directory that every host has and that the server does not need.
const VIEW: &CStr = c"/sys";

#[derive(clap::Args)]
pub struct Arguments {
    socket: PathBuf,
    writable: PathBuf,
    userland: Option<PathBuf>,
}

/// Starts the server and connects to it. It also ends when that connection does.
pub fn start(writable: &Path, userland: Option<&Path>, log: &File) -> Result<(Tethered, UnixStream)> {
    let private = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in("/tmp")?;
    let socket = private.path().join("share");
    let mut command = as_root(this_program()?);
    command.arg("lab-share").args([&socket, writable]).args(userland).stdout(log.try_clone()?).stderr(log.try_clone()?);
    let mut server = command.start()?;
    loop {
        if let Ok(connection) = UnixStream::connect(&socket) {
            return Ok((server, connection));
        }
        if let Some(status) = server.0.try_wait()? {
            bail!("the lab's file server ended ({status})");
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Runs as root, and becomes the server.
pub fn main(arguments: &Arguments) -> Result<u8> {
    let program = VIRTIOFSD.iter().find(|path| Path::new(path).exists()).context("virtiofsd is not installed")?;
    let view = Path::new(VIEW.to_str()?);
    build_view(view, arguments).context("make a read-only view of the host's files")?;

    let listener = UnixListener::bind(&arguments.socket)?;
    // The caller may not be root. Its directory keeps everybody else out.
    let _ = fs::set_permissions(&arguments.socket, Permissions::from_mode(0o666));
    fcntl_setfd(&listener, FdFlags::empty())?;
    let mut server = Command::new(program);
    server.arg(format!("--fd={}", listener.as_raw_fd()));
    if program.contains("qemu") {
        server.arg("-o").arg(format!("source={},sandbox=chroot,cache=always,xattr,log_level=warn", view.display()));
    } else {
        server.arg("--shared-dir").arg(view).args([
            "--sandbox=chroot",
            "--cache=always",
            "--xattr",
            "--log-level=warn",
        ]);
    }
    Err(become_program(&mut server))
}

fn build_view(view: &Path, Arguments { writable, userland, .. }: &Arguments) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount_bind_recursive("/", view)?;
    for kernel_interface in ["dev", "proc", "sys"] {
        unmount(view.join(kernel_interface), UnmountFlags::DETACH)?;
    }
    if let Some(userland) = userland {
        for directory in super::userland::DIRECTORIES {
            mount_bind(userland.join(directory), view.join(directory))?;
        }
    }
    crate::sys::make_tree_read_only(VIEW)?;
    Ok(mount_bind(writable, view.join(writable.strip_prefix("/")?))?)
}
