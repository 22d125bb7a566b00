//! Which GPUs this machine has.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use rigboot_formats::command::{CommandFailure, output_of};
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

/// Asks the drivers in a child process, which is killed if they hang.
fn offered_by_child_process() -> Option<Vec<String>> {
    let mut command = Command::new("timeout");
    command.args(["--signal=KILL", "90"]).arg(std::env::current_exe().ok()?).arg("offered");
    let listing = match output_of(&mut command).map_err(|error| error.cause) {
        // A driver may crash as the child exits, after the list has been printed.
        Ok(stdout) | Err(CommandFailure::Exited { stdout, .. }) => stdout,
        Err(_) => return None,
    };
    Some(listing.lines().map(String::from).collect())
}

/// Lists all GPUs on the PCI bus, so that a card which no driver offers fails its check. A
/// container sees its host's bus, so there only the cards that the drivers offer are listed.
pub fn gpus() -> Vec<String> {
    let on_bus = BTreeSet::from_iter(cards().map(|card| card.address));
    if !on_bus.is_empty()
        && ["/.dockerenv", "/run/.containerenv"].iter().all(|marker| !Path::new(marker).exists())
    {
        return on_bus.into_iter().collect();
    }
    let offered = offered_by_child_process().unwrap_or_default();
    if offered.is_empty() { on_bus.into_iter().collect() } else { offered }
}

/// With the card's UUID in `CUDA_VISIBLE_DEVICES`, a process neither starts nor waits for the other
/// cards.
pub fn nvidia_uuid(address: &str) -> Option<String> {
    let text =
        std::fs::read_to_string(format!("/proc/driver/nvidia/gpus/{address}/information")).ok()?;
    let uuid = text.lines().find_map(|line| line.strip_prefix("GPU UUID:"))?.trim();
    (!uuid.contains('?')).then(|| uuid.into())
}
