//! Bounds and escapes the hardware that a node reports.

use rigboot_formats::pci::PciDevice;
use rigboot_formats::text::printable;
use rigboot_formats::wire::{Inventory, MachineState};

const MAX_PCI_DEVICES: usize = 1024;
const MAX_WARNINGS: usize = 20;

pub fn sanitise(inventory: Inventory) -> Inventory {
    let device = |device: PciDevice| PciDevice {
        address: printable(&device.address, 20),
        driver: device.driver.map(|driver| printable(&driver, 40)),
        fault: device.fault.map(|fault| printable(&fault, 200)),
        ..device
    };
    Inventory {
        cpu: printable(&inventory.cpu, 100),
        memory_bytes: inventory.memory_bytes,
        nic_mbps: inventory.nic_mbps,
        pci: inventory.pci.into_iter().take(MAX_PCI_DEVICES).map(device).collect(),
        cpu_signature: inventory.cpu_signature,
        machine: inventory.machine.map(|own| MachineState {
            watchdog: own.watchdog.map(|name| printable(&name, 40)),
            warnings: own
                .warnings
                .iter()
                .take(MAX_WARNINGS)
                .map(|text| printable(text, 200))
                .collect(),
            ..own
        }),
    }
}
