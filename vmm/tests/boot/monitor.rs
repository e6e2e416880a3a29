//! The monitor's process, as a supervisor would make it: unprivileged, and held to the crate's table of system calls.
//!
//! Standard input is the link, standard output the console, and standard error gets the outcome.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use chock_vmm::{Config, IOCTLS, Machine, SYSCALLS, Share, Shares};
use nix::unistd::{Gid, Uid, geteuid, setgid, setgroups, setuid};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

const NOBODY: u32 = 65534;
const OWNER: u32 = 1000;

/// Runs in the rig's directory. Shares 0 and 1 are read-only, and share 2 is writable.
pub fn main(memory_mib: &str, vcpus: &str) -> Result<()> {
    let writable = |path| File::options().read(true).write(true).open(path);
    let list = [(false, Share::LONG_CACHE), (false, Share::LONG_CACHE), (true, Share::SHORT_CACHE)];
    let list = list.map(|(writable, cache)| Share { writable, cache, by_name: false }).into();
    let config = Config {
        kvm: writable("/dev/kvm")?.into(),
        start: chock_vmm::Start::Boot {
            kernel: File::open("kernel")?,
            initramfs: File::open("initramfs")?,
            init_args: format!("greeting=hello {}", std::env::var("CHOCK_TEST_KERNEL_ARGS").unwrap_or_default()),
        },
        memory_bytes: memory_mib.parse::<u64>()? << 20,
        vcpus: vcpus.parse()?,
        disk: Some(writable("disk")?),
        console: io::stdout().as_fd().try_clone_to_owned()?.into(),
        link: io::stdin().as_fd().try_clone_to_owned()?,
        shares: Shares {
            root: File::open("shares")?.into(),
            root_path: "shares".into(),
            list,
            withheld: Vec::new(),
            filter: None,
            uid: OWNER,
            gid: OWNER,
            image: None,
            copied: Vec::new(),
        },
    };
    if geteuid().is_root() {
        setgroups(&[])?;
        setgid(Gid::from_raw(NOBODY))?;
        setuid(Uid::from_raw(NOBODY))?;
    }
    chock_vmm::probe(config.kvm.as_fd())?;
    let machine = Machine::new(config)?;
    confine().context("install the filter")?;
    match machine.run() {
        Ok(stop) => eprint!("{stop:?}"),
        Err(error) => eprint!("{error}"),
    }
    std::process::exit(0)
}

fn confine() -> Result<()> {
    let argument = |index, operator, value| {
        SeccompRule::new(vec![SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, value)?])
    };
    let mut allowed: BTreeMap<i64, _> = SYSCALLS.iter().map(|call| (call.number.into(), vec![])).collect();
    let requests = IOCTLS.iter().map(|request| argument(1, SeccompCmpOp::Eq, request.number.into()));
    allowed.insert(libc::SYS_ioctl, requests.collect::<Result<_, _>>()?);
    let thread = libc::CLONE_THREAD as u64;
    allowed.insert(libc::SYS_clone, vec![argument(0, SeccompCmpOp::MaskedEq(thread), thread)?]);
    allowed.insert(libc::SYS_clone3, vec![]);

    let absent = BTreeMap::from([(libc::SYS_clone3, vec![])]);
    for (rules, otherwise, action) in [
        (absent, SeccompAction::Allow, SeccompAction::Errno(libc::ENOSYS as u32)),
        (allowed, SeccompAction::KillProcess, SeccompAction::Allow),
    ] {
        let filter = SeccompFilter::new(rules, otherwise, action, std::env::consts::ARCH.try_into()?)?;
        seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?;
    }
    Ok(())
}
