//! Bounds and escapes what a node reports of itself, and keeps one entry for each device or unit.

use std::collections::HashSet;

use rigboot_formats::pci::PciDevice;
use rigboot_formats::text::printable;
use rigboot_formats::wire::{Inventory, MAX_DETAIL_CHARS, MachineState, Reading, Unit};

use crate::model::hardware::MAX_GPUS;

/// GPUs do not count towards this, so that a NIC's many virtual functions cannot crowd them out.
const MAX_OTHER_DEVICES: usize = 1024;
const MAX_ADDRESS_CHARS: usize = 20;
const MAX_WARNINGS: usize = 20;
const MAX_UNITS: usize = 64;
const MAX_PROBLEMS: usize = 16;
const MAX_MEMORY_BYTES: u64 = 1 << 50;
const MAX_NIC_MBPS: u32 = 10_000_000;
/// The agent sends about a quarter of this at once.
const MAX_LOG_BYTES: usize = 128 << 10;

/// Keeps the first item of each name. Names are compared as they are shown, since two may differ
/// only in what is cut off.
fn distinct<T>(
    items: Vec<T>,
    name: fn(&mut T) -> &mut String,
    max_chars: usize,
) -> impl Iterator<Item = T> {
    let mut seen = HashSet::new();
    items.into_iter().filter_map(move |mut item| {
        let name = name(&mut item);
        *name = printable(name, max_chars);
        seen.insert(name.clone()).then_some(item)
    })
}

fn devices(reported: Vec<PciDevice>) -> Vec<PciDevice> {
    let (mut gpus, mut others) = (0..MAX_GPUS, 0..MAX_OTHER_DEVICES);
    let mut kept = Vec::new();
    for device in distinct(reported, |device| &mut device.address, MAX_ADDRESS_CHARS) {
        let places = if device.gpu_vendor().is_some() { &mut gpus } else { &mut others };
        kept.extend(places.next().map(|_| PciDevice {
            driver: device.driver.map(|driver| printable(&driver, 40)),
            fault: device.fault.map(|fault| printable(&fault, 200)),
            ..device
        }));
    }
    kept
}

fn lines(texts: &[String], most: usize, max_chars: usize) -> Vec<String> {
    texts.iter().take(most).map(|text| printable(text, max_chars)).collect()
}

pub fn sanitise(inventory: Inventory) -> Inventory {
    Inventory {
        cpu: printable(&inventory.cpu, 100),
        memory_bytes: inventory.memory_bytes.min(MAX_MEMORY_BYTES),
        nic_mbps: inventory.nic_mbps.filter(|&speed| speed <= MAX_NIC_MBPS),
        pci: devices(inventory.pci),
        cpu_signature: inventory.cpu_signature,
        machine: inventory.machine.map(|own| MachineState {
            watchdog: own.watchdog.map(|name| printable(&name, 40)),
            warnings: lines(&own.warnings, MAX_WARNINGS, 200),
            ..own
        }),
    }
}

pub fn units(reported: Vec<Unit>) -> Vec<Unit> {
    let units = distinct(reported, |unit| &mut unit.name, 100).take(MAX_UNITS);
    units.map(|unit| Unit { state: printable(&unit.state, 30), ..unit }).collect()
}

pub fn problems(reported: &[String]) -> Vec<String> {
    lines(reported, MAX_PROBLEMS, MAX_DETAIL_CHARS)
}

/// There is room for each GPU, and for the CPU.
pub fn readings(reported: Vec<Reading>) -> Vec<Reading> {
    let credible = |value: Option<f32>| value.filter(|own| (-100.0..=10_000.0).contains(own));
    (distinct(reported, |reading| &mut reading.device, MAX_ADDRESS_CHARS).take(MAX_GPUS + 1))
        .map(|own| Reading { celsius: credible(own.celsius), watts: credible(own.watts), ..own })
        .collect()
}

pub fn log(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_LOG_BYTES)]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(address: String, class: u16) -> PciDevice {
        PciDevice { address, vendor: 0x10de, device: 1, class, driver: None, fault: None }
    }

    #[test]
    fn an_inventory_is_bounded_and_other_devices_crowd_out_no_gpu() {
        let nics = (0..2000).map(|number| device(format!("nic{number}"), 0x0200));
        let gpus = (0..200).map(|number| device(format!("gpu{}", number / 2), 0x0302));
        let pci = nics.chain(gpus).collect();
        let (memory_bytes, nic_mbps) = (u64::MAX, Some(u32::MAX));
        let kept = sanitise(Inventory { pci, memory_bytes, nic_mbps, ..Inventory::default() });
        let gpus = kept.pci[MAX_OTHER_DEVICES..].iter().map(|gpu| gpu.address.clone());
        assert!(gpus.eq((0..MAX_GPUS).map(|number| format!("gpu{number}"))));
        assert_eq!((kept.memory_bytes, kept.nic_mbps), (MAX_MEMORY_BYTES, None));
    }

    #[test]
    fn names_that_differ_only_past_their_limit_are_one_device() {
        let reading = |end: &str, celsius| Reading {
            device: "x".repeat(MAX_ADDRESS_CHARS) + end,
            celsius: Some(celsius),
            watts: Some(f32::INFINITY),
        };
        let kept = readings(vec![reading("1", 40.0), reading("2", 50.0)]);
        assert_eq!(kept, [Reading { watts: None, ..reading("…", 40.0) }]);
    }

    #[test]
    fn a_long_log_is_cut_between_characters() {
        assert_eq!(log(&"€".repeat(MAX_LOG_BYTES)).len(), MAX_LOG_BYTES / 3 * 3);
    }
}
