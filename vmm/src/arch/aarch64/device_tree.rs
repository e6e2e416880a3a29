//! The description of the machine that Linux reads at boot.

use vm_fdt::{FdtWriter, FdtWriterResult as Result};

use super::layout;
use crate::bus::{Bus, SLOT_BYTES};

const GIC_HANDLE: u32 = 1;
// An interrupt is its kind, its number and its trigger.
const SHARED: u32 = 0;
const PRIVATE: u32 = 1;
const RISING_EDGE: u32 = 1;
const HIGH_LEVEL: u32 = 4;
/// The secure, physical, virtual and hypervisor timers, on the lines that KVM gives them.
const TIMER_LINES: [u32; 4] = [13, 14, 11, 10];
const SERIAL_HERTZ: u32 = 1_843_200;

pub(super) fn build(
    memory_bytes: u64,
    vcpus: u8,
    bus: &Bus,
    command_line: &str,
    initramfs: (u32, u32),
) -> Result<Vec<u8>> {
    let mut tree = FdtWriter::new()?;
    node(&mut tree, "", |tree| {
        tree.property_string("compatible", "linux,dummy-virt")?;
        tree.property_u32("#address-cells", 2)?;
        tree.property_u32("#size-cells", 2)?;
        tree.property_u32("interrupt-parent", GIC_HANDLE)?;
        node(tree, "chosen", |tree| {
            let (start, size) = initramfs;
            tree.property_string("bootargs", command_line)?;
            tree.property_u32("linux,initrd-start", start)?;
            tree.property_u32("linux,initrd-end", start + size)
        })?;
        node(tree, &format!("memory@{:x}", layout::MEMORY), |tree| {
            tree.property_string("device_type", "memory")?;
            tree.property_array_u64("reg", &[layout::MEMORY, memory_bytes])
        })?;
        processors(tree, vcpus)?;
        interrupts(tree, vcpus)?;
        devices(tree, bus)
    })?;
    tree.finish()
}

fn node(tree: &mut FdtWriter, name: &str, fill: impl FnOnce(&mut FdtWriter) -> Result<()>) -> Result<()> {
    let node = tree.begin_node(name)?;
    fill(tree)?;
    tree.end_node(node)
}

fn processors(tree: &mut FdtWriter, count: u8) -> Result<()> {
    node(tree, "cpus", |tree| {
        tree.property_u32("#address-cells", 2)?;
        tree.property_u32("#size-cells", 0)?;
        for affinity in (0..count).map(layout::affinity) {
            node(tree, &format!("cpu@{affinity:x}"), |tree| {
                tree.property_string("device_type", "cpu")?;
                tree.property_string("compatible", "arm,armv8")?;
                tree.property_string("enable-method", "psci")?;
                tree.property_u64("reg", affinity)
            })?;
        }
        Ok(())
    })?;
    node(tree, "psci", |tree| {
        tree.property_string("compatible", "arm,psci-0.2")?;
        tree.property_string("method", "hvc")
    })
}

fn interrupts(tree: &mut FdtWriter, vcpus: u8) -> Result<()> {
    node(tree, &format!("interrupt-controller@{:x}", layout::DISTRIBUTOR), |tree| {
        let redistributors = [layout::REDISTRIBUTORS, layout::REDISTRIBUTOR_BYTES * u64::from(vcpus)];
        tree.property_string("compatible", "arm,gic-v3")?;
        tree.property_null("interrupt-controller")?;
        tree.property_u32("#interrupt-cells", 3)?;
        tree.property_array_u64(
            "reg",
            [[layout::DISTRIBUTOR, layout::DISTRIBUTOR_BYTES], redistributors].as_flattened(),
        )?;
        tree.property_phandle(GIC_HANDLE)
    })?;
    node(tree, "timer", |tree| {
        tree.property_string("compatible", "arm,armv8-timer")?;
        tree.property_null("always-on")?;
        tree.property_array_u32("interrupts", TIMER_LINES.map(|line| [PRIVATE, line, HIGH_LEVEL]).as_flattened())
    })
}

fn devices(tree: &mut FdtWriter, bus: &Bus) -> Result<()> {
    node(tree, &format!("serial@{:x}", layout::SERIAL), |tree| {
        tree.property_string("compatible", "ns16550a")?;
        tree.property_array_u64("reg", &[layout::SERIAL, layout::SERIAL_BYTES])?;
        tree.property_u32("clock-frequency", SERIAL_HERTZ)?;
        tree.property_array_u32("interrupts", &[SHARED, layout::SERIAL_IRQ, RISING_EDGE])
    })?;
    for (slot, line) in bus.slots.iter().zip(layout::FIRST_DEVICE_IRQ..) {
        node(tree, &format!("virtio@{:x}", slot.address), |tree| {
            tree.property_string("compatible", "virtio,mmio")?;
            tree.property_null("dma-coherent")?;
            tree.property_array_u64("reg", &[slot.address, SLOT_BYTES.into()])?;
            tree.property_array_u32("interrupts", &[SHARED, line, RISING_EDGE])
        })?;
    }
    Ok(())
}
