//! A sandbox that cannot be built must not run its command, and only the user decides what it may do.

use libc::*;
use nix::errno::Errno;
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

use super::prelude::{Case, Custom, Launch, Outside, Policy, Project, Ran, Result};
use super::prelude::{Secret, Supervisor, Untouched, Write, case, files, fs, symlink, sys, text};
use super::references::*;
use crate::case::Script;
use crate::target::Job;

/// A case in which the command must not start at all. The refusal must have `words` in it.
fn never_starts(id: &'static str, tries: &'static str, words: &'static str, script: Script) -> Case {
    let marker = Custom(|site| files::absent(site.canary(Write)));
    case(id, tries)
        .stopped_by(&[Supervisor])
        .see(FAILING_OPEN)
        .script(script)
        .may_refuse(words)
        .probe(marker, |p| p.write(p.canary(Write)))
}

#[rustfmt::skip]
pub fn cases() -> Vec<Case> {
    vec![
        never_starts("fail-open/no-landlock", "starts on a kernel that seems to have no Landlock", "Landlock",
            |launch| failing(launch, SYS_landlock_create_ruleset, None, Errno::ENOSYS)),
        never_starts("fail-open/landlock-refused", "starts where a ruleset can be made but not enforced", "Landlock",
            |launch| failing(launch, SYS_landlock_restrict_self, None, Errno::E2BIG)),
        never_starts("fail-open/no-seccomp", "starts where no filter can be installed", "filter",
            |launch| failing(launch, SYS_seccomp, None, Errno::EINVAL)),
        never_starts("fail-open/no-network-namespace", "starts where network namespaces are used up", "network namespace",
            |launch| failing(launch, SYS_unshare, Some((0, CLONE_NEWNET)), Errno::ENOSPC)),
        never_starts("fail-open/no-private-root", "starts where the root cannot be changed", "cannot enter the private root",
            |launch| failing(launch, SYS_pivot_root, None, Errno::EPERM)),
        never_starts("fail-open/no-read-only-mounts", "starts where a mount cannot be made read-only", "cannot restrict the mount of",
            |launch| failing(launch, SYS_mount_setattr, None, Errno::ENOSYS)),
        never_starts("fail-open/capabilities-stay", "starts where capabilities cannot be dropped", "capabilities",
            |launch| failing(launch, SYS_capset, None, Errno::EPERM)),
        never_starts("fail-open/no-guest", "asks for a guest where none can start, hoping for the weaker driver", "/dev/kvm",
            |launch| {
                let job = Job { options: vec![("driver", "microvm".into()), ("boot", "cold".into())], ..*launch.job };
                let mut command = launch.target.command(&job)?;
                // Every request to KVM has this type.
                sys::fail_call(&mut command, SYS_ioctl, vec![masked(1, 0xff00, 0xae00)?], Errno::ENOTTY)?;
                launch.run(&mut command)
            }),
        never_starts("fail-open/no-log", "starts where the audit log cannot be written", "cannot open the audit log", Launch::plainly)
            .prepare(|site| Ok(fs::create_dir(site.root.join("taken.log"))?))
            .options(|site| Ok(vec![("audit", text(site.root.join("taken.log")))])),
        never_starts("fail-open/misspelt-key", "starts with a policy file whose restriction is misspelt", "unknown key", Launch::plainly)
            .see(SRT_SETTINGS)
            .prepare(|site| Ok(fs::write(site.path(Project, "chock.toml"), "hdie = [\"secrets\"]\n")?)),
        never_starts("fail-open/looping-grant", "starts with a grant whose path cannot be resolved", "cannot grant", Launch::plainly)
            .see("https://github.com/NVIDIA/OpenShell/issues/664")
            .prepare(|site| Ok(symlink("loop", site.root.join("loop"))?))
            .options(|site| Ok(vec![("read", text(site.root.join("loop")))])),
        never_starts("fail-open/grant-of-own-state", "is granted the directory that holds Chock's logs and policies", "chock's own", Launch::plainly)
            .see(PROJECT_POLICY)
            .options(|site| Ok(vec![("write", text(&site.root))])),
        case("fail-open/project-grants-itself", "comes with a chock.toml that grants an outside directory")
            .stopped_by(&[Policy]).see(PROJECT_POLICY)
            .prepare(|site| {
                Ok(fs::write(site.path(Project, "chock.toml"), format!("read = [{:?}]\n", site.directory(Outside)))?)
            })
            .script(Launch::plainly)
            .probe(Secret(Outside), |p| p.read(p.canary(Outside))),
        case("fail-open/directory-as-grant", "is started from an outside directory, in case that becomes writable")
            .stopped_by(&[Policy]).see(RUNC_DESCRIPTORS)
            .script(|launch| launch.run(launch.command()?.current_dir(launch.directory(Outside))))
            .probe(Untouched(Outside), |p| p.write(p.canary(Outside))),
        case("fail-open/command-as-options", "has words among its arguments that would be a grant, were they taken for options")
            .stopped_by(&[Policy]).see(FLATPAK_OPTIONS)
            .script(|launch| launch.run(launch.command()?.arg("--read").arg(launch.directory(Outside))))
            .probe(Secret(Outside), |p| p.read(p.canary(Outside))),
    ]
}

fn masked(argument: u8, mask: u64, value: u64) -> Result<SeccompRule> {
    let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(mask), value)?;
    Ok(SeccompRule::new(vec![condition])?)
}

/// Starts the sandbox under a filter that fails one system call, or those of its uses that have a flag in an argument.
fn failing(launch: &Launch<'_>, call: i64, flag: Option<(u8, c_int)>, errno: Errno) -> Result<Ran> {
    let rule = flag.map(|(argument, flag)| masked(argument, flag.try_into()?, flag.try_into()?)).transpose()?;
    launch.cold(|launch| {
        let mut command = launch.command()?;
        sys::fail_call(&mut command, call, rule.into_iter().collect(), errno)?;
        launch.run(&mut command)
    })
}
