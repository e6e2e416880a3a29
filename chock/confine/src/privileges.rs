//! Giving up capabilities for good.

use rustix::io::Errno;
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets};

use crate::{During, Layer, Result};

/// Clears all five capability sets and sets `no_new_privs`, so that no exec brings any back.
pub fn drop_all() -> Result<()> {
    forbid_gaining()?;
    keep_only(CapabilitySet::empty())
}

/// Closes every way in which this process or a descendant could gain a capability.
pub fn forbid_gaining() -> Result<()> {
    thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_ROOT | CapabilitiesSecureBits::NO_ROOT_LOCKED)
        .during(Layer::Capabilities, "drop capabilities")?;
    forbid_gaining_beyond(CapabilitySet::empty())
}

/// The same, except that root keeps those of `bound` that it has when it execs.
pub(crate) fn forbid_gaining_beyond(bound: CapabilitySet) -> Result<()> {
    let forbid = || {
        for bit in (0..u64::BITS).filter(|bit| bound.bits() & 1 << bit == 0) {
            match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
                // The kernel has no more capabilities than this.
                Err(Errno::INVAL) if 1 << bit > CapabilitySet::CHECKPOINT_RESTORE.bits() => break,
                removed => removed?,
            }
        }
        thread::clear_ambient_capability_set()?;
        thread::set_no_new_privs(true)
    };
    forbid().during(Layer::Capabilities, "drop capabilities")
}

pub fn keep_only(kept: CapabilitySet) -> Result<()> {
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, sets).during(Layer::Capabilities, "drop capabilities")
}

/// Runs `act` with no capability in effect, so that the kernel checks files' modes as it does for a call.
pub fn without_capabilities<T>(act: impl FnOnce() -> T) -> Result<T> {
    let held = thread::capabilities(None).during(Layer::Capabilities, "read the capabilities")?;
    let lowered = CapabilitySets { effective: CapabilitySet::empty(), ..held };
    thread::set_capabilities(None, lowered).during(Layer::Capabilities, "lower the capabilities")?;
    let outcome = act();
    thread::set_capabilities(None, held).during(Layer::Capabilities, "raise the capabilities again")?;
    Ok(outcome)
}
