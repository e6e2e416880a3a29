//! Loads and attaches the programs.

use std::io;

use aya::maps::Map;
use aya::programs::{FExit, Lsm, Program, ProgramError, RawTracePoint};
use aya::{Btf, Ebpf, EbpfLoader};
use aya_obj::btf::{BtfType, Func, FuncLinkage, Ptr};
use chock_ebpf::kernel::PATHS;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::btf::Types;
use super::error::{Step, TracerError};

const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";

const VERDICT_FUNCTION: &str = "security_file_open";

/// Each program and its hook.
const LSM_PROGRAMS: &[(&str, &str)] = &[
    ("lookup", "inode_permission"),
    ("open", "file_open"),
    ("connect", "socket_connect"),
    ("bind", "socket_bind"),
    ("send", "socket_sendmsg"),
];
pub(super) const TRACEPOINT_PROGRAMS: &[(&str, &str)] = &[
    ("syscall_exit", "sys_exit"),
    ("exec", "sched_process_exec"),
    ("fork", "sched_process_fork"),
    ("exit", "sched_process_exit"),
];

fn object() -> &'static [u8] {
    cfg_select! {
        target_arch = "x86_64" => aya::include_bytes_aligned!("../../../../chock-ebpf/x86_64.bpf.o"),
        target_arch = "aarch64" => aya::include_bytes_aligned!("../../../../chock-ebpf/aarch64.bpf.o"),
    }
}

pub(super) fn attach_all() -> Result<Ebpf, TracerError> {
    let no_types = |cause| TracerError::NoTypes { path: KERNEL_TYPES, cause };
    let raw_types = std::fs::read(KERNEL_TYPES).map_err(no_types)?;
    let types = Types::parse(&raw_types).ok_or_else(|| no_types(io::ErrorKind::InvalidData.into()))?;
    let offsets = types.offsets(PATHS).map_err(TracerError::UnknownKernel)?;

    let mut ebpf = loader_without_types()?
        .override_global("OFFSETS", offsets.as_slice(), true)
        .load(object())
        .step("create its maps")?;

    let types = attach_points(&types)?;
    for (name, hook) in LSM_PROGRAMS {
        attach(&mut ebpf, name, |program: &mut Lsm| {
            program.load(hook, &types)?;
            program.attach().map(drop)
        })?;
    }
    attach(&mut ebpf, "verdict", |program: &mut FExit| {
        program.load(VERDICT_FUNCTION, &types)?;
        program.attach().map(drop)
    })?;
    for (name, tracepoint) in TRACEPOINT_PROGRAMS {
        attach(&mut ebpf, name, |program: &mut RawTracePoint| {
            program.load()?;
            program.attach(tracepoint).map(drop)
        })?;
    }
    attach(&mut ebpf, "add_rule", RawTracePoint::load)?;
    Ok(ebpf)
}

/// aya's loader starts by parsing all of the kernel's types, for relocations that our programs do not have. It does
/// without if it cannot open them.
fn loader_without_types<'a>() -> Result<EbpfLoader<'a>, TracerError> {
    const STEP: &str = "set its limit on open files";
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit }).step(STEP)?;
    let loader = EbpfLoader::new();
    setrlimit(Resource::Nofile, limit).step(STEP)?;
    Ok(loader)
}

/// All that aya needs of the kernel's types: the functions to attach to, each under its id. It is far quicker to make
/// and to search than the whole.
fn attach_points(types: &Types<'_>) -> Result<Btf, TracerError> {
    let hooks = LSM_PROGRAMS.iter().map(|(_, hook)| format!("bpf_lsm_{hook}"));
    let names: Vec<_> = hooks.chain([VERDICT_FUNCTION.into()]).collect();
    let functions = types.functions(&names);
    if functions.len() < names.len() {
        return Err(TracerError::UnknownKernel("CONFIG_BPF_LSM"));
    }
    let (mut btf, mut last) = (Btf::new(), 0);
    for (id, name) in functions {
        for _ in last + 1..id {
            btf.add_type(BtfType::Ptr(Ptr::new(0, 0)));
        }
        let name = btf.add_string(name);
        last = btf.add_type(BtfType::Func(Func::new(name, 0, FuncLinkage::Static)));
    }
    Ok(btf)
}

fn attach<'a, P: 'a>(
    ebpf: &'a mut Ebpf,
    name: &str,
    attach: impl FnOnce(&'a mut P) -> Result<(), ProgramError>,
) -> Result<(), TracerError>
where
    &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
{
    let step = format!("attach its program `{name}`");
    ebpf.program_mut(name).step(&step)?.try_into().and_then(attach).step(&step)?;
    Ok(())
}

pub(super) fn take_map<M: TryFrom<Map, Error = aya::maps::MapError>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> Result<M, TracerError> {
    let step = format!("open its map {name}");
    ebpf.take_map(name).step(&step)?.try_into().step(&step)
}
