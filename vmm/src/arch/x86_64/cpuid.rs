//! What a vCPU says of itself: all that KVM supports, as one package of single-threaded cores, less what a sandbox
//! should not reach.

use std::arch::x86_64::__cpuid;

use kvm_bindings::CpuId;

// Leaf 1.
const VMX: u32 = 1 << 5;
const PERFORMANCE_CAPABILITIES: u32 = 1 << 15;
/// With this timer and KVM's clock, Linux has nothing to calibrate and needs no PIT.
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const MULTI_CORE: u32 = 1 << 28;
// AMX: its features in leaf 7, and its two parts of the saved state in leaf 0xd. A process must ask for the larger part,
// and the monitor does not. Linux 6.2 and 6.3 then offer the smaller alone, and a guest that enables it crashes.
const AMX_FEATURES: u32 = 1 << 22 | 1 << 24 | 1 << 25;
const AMX_STATE: u32 = 1 << 17 | 1 << 18;
// Leaf 0x8000_0001.
const SVM: u32 = 1 << 2;
const TOPOLOGY_EXTENSIONS: u32 = 1 << 22;
const CORE_COUNTERS: u32 = 1 << 23;
// Leaf 0x4000_0001. A fault that is still on its way cannot be saved.
const ASYNCHRONOUS_FAULTS: u32 = 1 << 4 | 1 << 10 | 1 << 14;

pub(super) fn for_vcpu(supported: &CpuId, index: u8, count: u8) -> CpuId {
    let (id, count) = (u32::from(index), u32::from(count));
    let ids = count.next_power_of_two();
    let mut features = supported.clone();
    for leaf in features.as_mut_slice() {
        match leaf.function {
            1 => {
                leaf.ebx = leaf.ebx & 0xffff | ids << 16 | id << 24;
                leaf.ecx = leaf.ecx & !(VMX | PERFORMANCE_CAPABILITIES) | TSC_DEADLINE | HYPERVISOR;
                leaf.edx |= MULTI_CORE;
            }
            // Intel's caches: the cores share only the third level.
            4 if leaf.eax & 0x1f != 0 => {
                let sharing = if leaf.eax >> 5 & 7 >= 3 { ids } else { 1 };
                leaf.eax = leaf.eax & 0x3fff | (sharing - 1) << 14 | (ids - 1) << 26;
            }
            // No performance counters, and no extended topology, so that the leaves above and below count.
            0xa | 0x8000_0022 => (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, 0, 0, 0),
            0xb | 0x1f => (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, 0, leaf.index, id),
            7 if leaf.index == 0 => leaf.edx &= !AMX_FEATURES,
            0xd if leaf.index == 0 => leaf.eax &= !AMX_STATE,
            0x4000_0001 => leaf.eax &= !ASYNCHRONOUS_FAULTS,
            0x8000_0001 => leaf.ecx &= !(SVM | TOPOLOGY_EXTENSIONS | CORE_COUNTERS),
            // KVM leaves the brand string empty.
            0x8000_0002..=0x8000_0004 => {
                let host = __cpuid(leaf.function);
                (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (host.eax, host.ebx, host.ecx, host.edx);
            }
            0x8000_0008 => leaf.ecx = ids.ilog2() << 12 | (count - 1),
            _ => {}
        }
    }
    features
}

#[cfg(test)]
mod tests {
    use kvm_bindings::kvm_cpuid_entry2;

    use super::*;

    #[test]
    fn half_of_amx_is_not_offered() {
        let state = kvm_cpuid_entry2 { function: 0xd, eax: 0x2_02e7, ..kvm_cpuid_entry2::default() };
        let offered = for_vcpu(&CpuId::from_entries(&[state]).unwrap(), 0, 1);
        assert_eq!(offered.as_slice().first().unwrap().eax, 0x2e7);
    }
}
