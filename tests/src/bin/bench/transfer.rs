//! All that a GPU node fetches, and the RAM that it takes.

use rigboot_formats::pci::PciDevice;
use rigboot_formats::plugin::BuiltPlugin;
use rigboot_formats::release::{Release, ReleasedPlugin};
use rigboot_lab::{Boot, MachineSpec};
use rigboot_tests::{Data, Site, driver_builds};

use crate::boot::bytes_sent_to;
use crate::table::Table;

/// Each card has its name, its vendor, its device, and the most MB that it may fetch.
const CARDS: [(&str, u16, u16, f64); 2] =
    [("RTX 4090", 0x10de, 0x2684, 175.0), ("RX 580", 0x1002, 0x67df, 150.0)];

/// The restart frees the archives that the node would keep for others for five minutes.
const IDLE_KILOBYTES: &str = "systemctl restart rigboot-relay; sync; sleep 5; awk '/^MemTotal/ { total = $2 } /^MemAvailable/ { print total - $2 }' /proc/meminfo";

pub fn run() -> Table {
    let mut table = Table::default();
    for (card, vendor, device, target) in CARDS {
        let mut site = Site::new(Data::empty("bench-transfer"), "");
        site.data.link_from(driver_builds(), "artifacts");
        let release = release_of(&site.data);
        let pci = [PciDevice {
            address: String::new(),
            vendor,
            device,
            class: 0x0300,
            driver: None,
            fault: None,
        }];
        let chosen = release.select(&Default::default(), &pci);
        // QEMU has no such card, so a plugin calls for what the card would.
        let names = Vec::from_iter(chosen.iter().map(|(plugin, _)| plugin.info.name.as_str()));
        site.data.build_plugin("card", &format!("depends = {names:?}"));
        site.start_head();
        let guest =
            site.power_on(&MachineSpec { memory_mb: 4096, ..MachineSpec::new(1, Boot::UefiPxe) });
        let events = site.wait_for_stage(&guest, "proved")["events"].to_string();

        table.add(format!("{card}: image, MB"), release.image.boot_size() as f64 / 1e6);
        for (plugin, _) in chosen {
            table.add(
                format!("{card}: plugin {}, MB", plugin.info.name),
                plugin.archive.size as f64 / 1e6,
            );
        }
        table.at_most(
            format!("{card}: all bytes fetched, with packet headers, MB"),
            bytes_sent_to(&site, &guest) / 1e6,
            target,
        );
        let peak = events.split("peaked at ").nth(1).unwrap().split(' ').next().unwrap();
        table.add(format!("{card}: peak RAM in use, MB"), peak.parse().unwrap());
        let idle: f64 = site.run_in(&guest, IDLE_KILOBYTES).trim().parse().unwrap();
        table.add(format!("{card}: idle RAM in use, MB"), idle * 1024.0 / 1e6);
    }
    table
}

fn release_of(data: &Data) -> Release {
    let built: Vec<BuiltPlugin> = serde_json::from_value(data.json(&["plugin", "list"])).unwrap();
    let plugins = built
        .iter()
        .flat_map(BuiltPlugin::all)
        .map(|plugin| ReleasedPlugin { plugin: plugin.clone(), groups: Vec::new() });
    Release::assemble(
        serde_json::from_value(data.manifest("images/default")).unwrap(),
        plugins.collect(),
    )
    .unwrap()
}
