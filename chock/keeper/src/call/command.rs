//! The process that becomes the command: the last layers, then exec.

use std::ffi::{CString, OsStr};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use chock_confine::call::Profile;
use chock_confine::sys;
use chock_confine::{During, Error, Layer, Result};
use chock_policy::User;
use chock_policy::user::Account;
use chock_wire::Call;
use nix::errno::Errno;
use rustix::fs::Access;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::exec_request::ExecRequest;
use super::handshake::{self, Place, Report};

const LAYER: Layer = Layer::Process;
pub const REFUSED: i32 = 125;
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;
const MAX_TABLE_BYTES: u64 = 16 << 20;

pub fn run(handshake: &OwnedFd, profile: &Profile) -> i32 {
    match confine(handshake, profile).and_then(|()| take_request(handshake, profile)) {
        Ok(call) => {
            let (status, cause) = match exec(&call) {
                Errno::ENOENT | Errno::ENOTDIR => (NOT_FOUND, "not found in the sandbox; `--read` grants a directory"),
                errno => (CANNOT_RUN, errno.desc()),
            };
            _ = writeln!(
                io::stderr(),
                "chock: cannot run {:?}: {cause}",
                call.args.first().map_or(OsStr::new(""), AsRef::as_ref)
            );
            status
        }
        Err(error) => {
            _ = handshake::send(handshake, &Report::from(error));
            REFUSED
        }
    }
}

/// All that does not depend on the command, so that it can be done before there is one.
fn confine(handshake: &OwnedFd, profile: &Profile) -> Result<()> {
    rustix::process::setsid().during(LAYER, "start a session")?;
    sys::close_on_exec_from(3).during(LAYER, "close inherited descriptors")?;
    let inode = |kind: &str| rustix::fs::stat(format!("/proc/self/ns/{kind}")).map(|namespace| namespace.st_ino);
    let place = Place {
        pid_namespace: inode("pid").during(LAYER, "find the call's pid namespace")?,
        cgroup_namespace: inode("cgroup").during(LAYER, "find the call's cgroup namespace")?,
        pid: rustix::process::getpid().as_raw_nonzero().get().unsigned_abs(),
    };
    let listener = profile.confine_command()?;
    handshake::hand_over(handshake, place, listener, profile).during(Layer::Seccomp, "hand the filter to the keeper")
}

fn take_request(handshake: &OwnedFd, profile: &Profile) -> Result<Call> {
    let exec_request = ExecRequest::receive(handshake);
    // The exec would do this, but the syscall tracer has to read its arguments first.
    set_dumpable_behavior(DumpableBehavior::Dumpable).during(LAYER, "open the command to the tracer")?;
    let ExecRequest { mut call, stdio: [input, output, errors] } =
        exec_request.during(LAYER, "hear from the keeper")?;
    rustix::stdio::dup2_stdin(input).during(LAYER, "connect the standard streams")?;
    rustix::stdio::dup2_stdout(&output).during(LAYER, "connect the standard streams")?;
    rustix::stdio::dup2_stderr(errors).during(LAYER, "connect the standard streams")?;
    if call.terminal.is_some() {
        rustix::process::ioctl_tiocsctty(output).during(LAYER, "take the terminal")?;
    }
    let account = call.user.as_ref().map(look_up).transpose()?;
    if let Some(Account { name, home, .. }) = &account {
        for (variable, value) in [("HOME", home), ("USER", name), ("LOGNAME", name)] {
            if call.environment.iter().all(|(set, _)| set != variable) {
                call.environment.push((variable.into(), value.into()));
            }
        }
    }
    profile.become_user(account.as_ref())?;
    std::env::set_current_dir(&call.directory)
        .during(LAYER, format_args!("enter {:?} in the sandbox", call.directory))?;
    profile.limit_command()?;
    sys::unblock_signals().during(LAYER, "unblock signals")?;
    Ok(call)
}

/// The tables are read as they are now, since an earlier call may have added the user.
fn look_up(user: &User) -> Result<Account> {
    let table = |path: &str| {
        let mut bytes = Vec::new();
        _ = std::fs::File::open(path).map(|file| file.take(MAX_TABLE_BYTES).read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    };
    user.resolve(&table("/etc/passwd"), &table("/etc/group")).map_err(|bad| Error::in_layer(Layer::Identity, bad))
}

/// Finds the program as a shell would, without an exec attempt in the log for each directory of PATH.
fn find(program: &OsStr, call: &Call) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let path = &call.environment.iter().rev().find(|(name, _)| name == "PATH")?.1;
    let files = || {
        std::env::split_paths(path)
            .map(|directory| Path::new(".").join(directory).join(program))
            .filter(|file| file.is_file())
    };
    files().find(|file| rustix::fs::access(file, Access::EXEC_OK).is_ok()).or_else(|| files().next())
}

/// Returns only if the program could not be started.
fn exec(call: &Call) -> Errno {
    let attempt = || {
        let c_string = |bytes: Vec<u8>| CString::new(bytes).map_err(|_| Errno::EINVAL);
        let program = call.args.first().and_then(|program| find(program, call)).ok_or(Errno::ENOENT)?;
        let program = c_string(program.into_os_string().into_vec())?;
        let mut args = call.args.iter().map(|arg| c_string(arg.as_bytes().into())).collect::<nix::Result<Vec<_>>>()?;
        let assignments =
            call.environment.iter().map(|(name, value)| c_string([name.as_bytes(), b"=", value.as_bytes()].concat()));
        let environment = assignments.collect::<nix::Result<Vec<_>>>()?;
        match nix::unistd::execve(&program, &args, &environment) {
            // A script with no `#!` line is the shell's, as execvp(3) has it.
            Err(Errno::ENOEXEC) => {
                args.splice(..1, [c"sh".into(), program]);
                nix::unistd::execve(c"/bin/sh", &args, &environment)
            }
            failed => failed,
        }
    };
    let Err(errno) = attempt();
    errno
}
