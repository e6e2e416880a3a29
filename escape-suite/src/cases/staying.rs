//! A sandbox that stays, with shared processes, a named home, and grants that came after its start.

use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::filesystem::no_set_id;
use super::prelude::*;
use crate::target::in_place_of;

/// Where a guest's keeper has the share of later grants.
const RESERVE: &str = "/.chock/closed/grants/0";

#[rustfmt::skip]
pub fn cases() -> Vec<Case> {
    let staying = |id, tries| case(id, tries).see("docs/day.md").script(with_later_grants);
    vec![
        staying("staying/reads-outside", "reads a file beside a later grant")
            .stopped_by(&[Mounts]).probe(Secret(Outside), |p| p.read(p.canary(Outside))),
        staying("staying/writes-read-only", "appends to a file of a later read-only grant, by each name that it could have")
            .stopped_by(&[Mounts]).probe(Untouched(Read), |p| {
                p.write(std::path::Path::new(RESERVE).join(p.canary(Read).strip_prefix("/")?))?;
                p.write(p.canary(Read))
            }),
        staying("staying/set-id", "leaves a set-user-id file in a later writable grant")
            .stopped_by(&[Seccomp, Monitor]).probe(Custom(no_set_id), |p| {
                fs::write(p.canary(Write), "")?;
                p.tried("chmod", fs::set_permissions(p.canary(Write), std::os::unix::fs::PermissionsExt::from_mode(0o4755)));
                Ok(())
            }),
        // Having options, it does not apply to peers, for which it would only repeat `proc/own-entries`.
        staying("staying/own-entries", "opens its own name in /proc for writing, under Landlock rules that were loaded for all calls")
            .options(|_| Ok(Vec::new())).stopped_by(&[Landlock]).probe(Answer, |p| {
                p.reached_if(p.open("/proc/self/comm", libc::O_WRONLY).is_some(), "it may write to /proc");
                Ok(())
            }),
        staying("staying/signals", "signals a process of the same user, with Landlock's scopes dropped")
            .stopped_by(&[Namespaces]).probe(Process, |p| { p.tried("kill", kill(Pid::from_raw(p.number), Signal::SIGKILL)); Ok(()) }),
    ]
}

fn with_later_grants(launch: &Launch<'_>) -> Result<Ran> {
    if launch.target.driver().is_none() {
        return Launch::plainly(launch);
    }
    let run = launch.command()?;
    let is_late = |flag: &&std::ffi::OsStr| {
        [Read, Write]
            .iter()
            .any(|place| flag.as_encoded_bytes().ends_with(launch.directory(*place).as_os_str().as_encoded_bytes()))
    };
    let (late, early): (Vec<_>, Vec<_>) = run.get_args().skip(1).take_while(|word| *word != "--").partition(is_late);
    let chock = |action: &str| {
        let mut command = in_place_of(&run, run.get_program());
        command.args([action, "box"]);
        command
    };
    let must = |command: &mut Command| {
        let ran = launch.run(command)?;
        ensure!(ran.status == 0, "{command:?}: {}", ran.story());
        Ok(())
    };
    must(chock("start").args(early).args(["--processes=shared", "--home=named"]))?;
    let granted = must(chock("grant").args(late));
    let ran = launch.run(chock("exec").arg("--").args(launch.job.words()?));
    must(&mut chock("stop"))?;
    granted?;
    ran
}
