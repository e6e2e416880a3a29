//! All that depends on the processor's architecture. Each has a module with the same items. The rest of the crate,
//! [`crate::kvm`] included, is the same for all.

#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
mod native;

pub(crate) use self::native::*;
