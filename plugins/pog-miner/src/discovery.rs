//! Which GPUs this machine has.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use rigboot_formats::pci::{PciDevice, SYSFS_DEVICES};

use crate::{cuda, vulkan};

fn cards() -> impl Iterator<Item = PciDevice> {
    PciDevice::scan(Path::new(SYSFS_DEVICES)).into_iter().filter(PciDevice::can_compute)
}

pub fn card_at(address: &str) -> Option<PciDevice> {
    PciDevice::scan(Path::new(SYSFS_DEVICES)).into_iter().find(|card| card.address == address)
}

/// Asks the drivers, which may hang.
pub fn offered_here() -> BTreeSet<String> {
    cuda::addresses().into_iter().chain(vulkan::addresses()).collect()
}

/// All on the bus, so that one which no driver offers fails. But a container sees its host's bus,
/// and there only those count that it was given.
pub fn gpus() -> Vec<String> {
    let on_bus = BTreeSet::from_iter(cards().map(|card| card.address));
    if !on_bus.is_empty()
        && ["/.dockerenv", "/run/.containerenv"].iter().all(|marker| !Path::new(marker).exists())
    {
        return on_bus.into_iter().collect();
    }
    let ask = |program| {
        Command::new("timeout").args(["--signal=KILL", "90"]).arg(program).arg("offered").output()
    };
    let listing =
        std::env::current_exe().and_then(ask).map(|output| output.stdout).unwrap_or_default();
    let offered = Vec::from_iter(String::from_utf8_lossy(&listing).lines().map(String::from));
    if offered.is_empty() { on_bus.into_iter().collect() } else { offered }
}

/// With this in `CUDA_VISIBLE_DEVICES`, a process neither starts nor waits for the other cards.
pub fn nvidia_uuid(address: &str) -> Option<String> {
    let text =
        std::fs::read_to_string(format!("/proc/driver/nvidia/gpus/{address}/information")).ok()?;
    let uuid = text.lines().find_map(|line| line.strip_prefix("GPU UUID:"))?.trim();
    (!uuid.contains('?')).then(|| uuid.into())
}
