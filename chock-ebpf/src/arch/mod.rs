//! All that the tracers need to know of the processor's architecture. Each has a module with the same items. The BPF
//! programs are built for `bpf`, so `cargo xtask ebpf` sets `bpf_target_arch`.

#[cfg_attr(any(target_arch = "x86_64", bpf_target_arch = "x86_64"), path = "x86_64.rs")]
#[cfg_attr(any(target_arch = "aarch64", bpf_target_arch = "aarch64"), path = "aarch64.rs")]
mod native;

pub use self::native::*;
