//! Which drivers a rig gets, and the real ones in a guest.

use futures_util::SinkExt;
use rigboot_delivery::link;
use rigboot_formats::pci::PciDevice;
use rigboot_formats::wire::{BootEvent, BootReport, FromAgent, Inventory, Stage, StageOutcome};
use rigboot_lab::{Boot, MachineSpec};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::{
    Data, Site, assert_contains, debian, driver_builds, shared_builds, test_data, wait_until,
};
use serde_json::{Value, json};

/// A card is its PCI vendor, device and class.
pub type Card = (u16, u16, u16);

pub const RTX_4090: Card = (0x10de, 0x2684, 0x0300);
pub const RTX_5090: Card = (0x10de, 0x2b85, 0x0300);
pub const H100: Card = (0x10de, 0x2330, 0x0302);
const NVIDIA_AUDIO: Card = (0x10de, 0x22ba, 0x0403);
const RX_580: Card = (0x1002, 0x67df, 0x0300);
const RYZEN_5600G: Card = (0x1002, 0x1638, 0x0300);
const ASPEED_BMC: Card = (0x1a03, 0x2000, 0x0300);
const MATROX_BMC: Card = (0x102b, 0x0536, 0x0300);
const ATI_BMC: Card = (0x1002, 0x515e, 0x0300);
const ARC_A770: Card = (0x8086, 0x56a0, 0x0300);

const SHIM_GUID: &str = "605dab50-e046-4300-abb6-3dd810dd8b23";

fn device((vendor, device, class): Card) -> PciDevice {
    PciDevice { address: "0000:01:00.0".into(), vendor, device, class, driver: None, fault: None }
}

/// Returns what the head shows of a ready node with these cards, none of which a driver took.
pub fn shown(site: &Site, number: u8, cards: &[Card]) -> Value {
    let node = SimulatedNode::join(site, number, &[]);
    let boot = node.begin_boot();
    let in_slot = |(card, slot): (&Card, u8)| PciDevice {
        address: format!("0000:{slot:02x}:00.0"),
        ..device(*card)
    };
    let pci = Vec::from_iter(cards.iter().zip(1..).map(in_slot));
    node.block_on(async {
        let inventory = Inventory {
            cpu_signature: None,
            machine: None,
            cpu: String::new(),
            memory_bytes: 0,
            nic_mbps: None,
            pci: pci.clone(),
        };
        let mut agent = link::connect(&node.register(&boot, inventory).await).await.unwrap();
        let ready = BootReport {
            is_progressing: false,
            events: vec![BootEvent::new(Stage::Ready, StageOutcome::Reached, "")],
        };
        agent.send(serde_json::to_string(&FromAgent::Report(ready)).unwrap().into()).await.unwrap();
        wait_until("the node is ready", || site.node(node.mac)["stage"] == "ready");
    });
    site.node(node.mac)
}

/// Lists the drivers that a node gets at its next boot.
pub fn plugins_of(node: &Value) -> String {
    let lines = node["next_boot"].as_array().unwrap().iter().filter_map(Value::as_str);
    let plugins = lines.filter_map(|line| line.strip_prefix("plugin ")?.split(':').next());
    Vec::from_iter(plugins.filter(|name| *name != "pog-miner")).join(" ")
}

/// Returns the mirror that the default image was made from.
pub fn debian_mirror(data: &Data) -> String {
    let root = data.blob_path(&data.manifest("images/default")["root"]);
    let sources = data.shell(&format!("unsquashfs -cat {} etc/apt/sources.list", root.display()));
    sources.split_whitespace().nth(1).unwrap().into()
}

fn assert_each_rig_gets_just_its_drivers(site: &Site) {
    let unsupported = |node: &Value| {
        node["gpus"][0]["cause"]
            .as_str()
            .is_some_and(|cause| cause.ends_with("does not support this card"))
    };
    for (number, (cards, expected)) in (1..).zip([
        (&[RTX_4090, NVIDIA_AUDIO][..], "nvidia"),
        (&[ASPEED_BMC, H100], "nvidia"),
        (&[RX_580, RX_580], "amdgpu amdgpu-polaris amdgpu-vulkan"),
        (&[RYZEN_5600G, RTX_4090], "amdgpu amdgpu-vega amdgpu-vulkan nvidia"),
        (&[ASPEED_BMC, MATROX_BMC, ATI_BMC, NVIDIA_AUDIO], ""),
    ]) {
        let node = shown(site, number, cards);
        assert_eq!(plugins_of(&node), expected);
        assert!(!unsupported(&node), "{node:#}");
    }
    assert!(unsupported(&shown(site, 10, &[RTX_5090])));
    assert_contains(&site.data.rigboot(&["node", "list"]), "1 of 1 GPUs without a driver: nvidia ");
    assert_eq!(shown(site, 11, &[ARC_A770])["gpus"][0]["cause"], "release 1 has no plugin for it");
}

#[test]
fn real_cards_call_for_their_own_driver_and_firmware() {
    let mut site = Site::new(Data::new("selection"), "");
    // This takes the real recipe's patterns, and spares the minutes of compiling.
    let real = include_str!("../../../plugins/nvidia/recipe.toml");
    let patterns = real.lines().find(|line| line.starts_with("pci = ")).unwrap();
    site.data.build_plugin(
        "nvidia",
        &format!("{patterns}\nrun = 'echo 10de:2684 10de:2330 >$FACTS/supports'"),
    );
    site.start_head();
    assert_each_rig_gets_just_its_drivers(&site);
}

#[test]
fn each_amd_chip_gets_one_familys_firmware_and_its_own_is_in_it() {
    let data = shared_builds();
    let built = shared_builds().manifest("plugins/amdgpu");
    let mut families = built["parts"].as_array().unwrap().clone();
    families.retain(|part| part["name"] != "amdgpu-vulkan");
    let contents = Vec::from_iter(families.iter().map(|part| {
        data.shell(&format!("tar -tf {}", data.blob_path(&part["archive"]).display()))
    }));
    let chips = std::fs::read_to_string(test_data("amd-chips.txt")).unwrap();
    for (firmware, ids) in chips
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.split_once(' ').unwrap())
    {
        for id in ids.split(' ') {
            let card = device((0x1002, u16::from_str_radix(id, 16).unwrap(), 0x0300));
            let calls_for = |(part, _): &(&Value, &String)| {
                rigboot_formats::pci::covers(
                    &serde_json::from_value::<Vec<_>>(part["pci"].clone()).unwrap(),
                    &card,
                )
            };
            let chosen = Vec::from_iter(families.iter().zip(&contents).filter(calls_for));
            assert!(
                chosen.len() == 1 && chosen[0].1.contains(&format!("/{firmware}_")),
                "{id} needs {firmware}"
            );
        }
    }
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn the_real_drivers_load_side_by_side_under_secure_boot() {
    let data = Data::empty("drivers");
    data.link_from(driver_builds(), "artifacts");
    data.link_from(driver_builds(), "cache/results");
    let mut site = Site::new(data, "[[node]]\nmac = '52:54:00:00:00:01'\nloader = 'shim'");
    site.start_head();
    assert_each_rig_gets_just_its_drivers(&site);

    let data = &site.data;
    assert_eq!(
        data.manifest("plugins/nvidia")["unsigned_modules"],
        json!(["nvidia_uvm", "nvidia"])
    );
    data.shell(&format!(
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=Site -keyout site.key -out site.pem
        cp site.pem /usr/share/OVMF/OVMF_VARS_4M.ms.fd {0}
        chroot {0} virt-fw-vars --input OVMF_VARS_4M.ms.fd --output enrolled.fd --add-mok {SHIM_GUID} site.pem
        mv {0}/enrolled.fd .",
        debian::root_with("trixie", "python3-virt-firmware").display()
    ));
    let [key, certificate] =
        ["site.key", "site.pem"].map(|name| data.path(name).display().to_string());
    let messages = data.messages(&[
        "plugin",
        "build",
        "nvidia",
        "--signing-key",
        &key,
        "--signing-certificate",
        &certificate,
    ]);
    assert_contains(&messages, "plugin nvidia is up to date");
    for recipe in ["amdgpu-opencl", "nvidia-opencl", &test_data("mixed-rig")] {
        data.rigboot(&["plugin", "build", recipe]);
    }
    data.rigboot(&["release", "create", "--promote"]);

    let uefi_variables = Some(data.path("enrolled.fd"));
    let guest = site.power_on(&MachineSpec {
        memory_mb: 4096,
        uefi_variables,
        ..MachineSpec::new(1, Boot::SecureBoot)
    });
    let events = site.wait_for_stage(&guest, "ready")["events"].to_string();
    assert_contains(&events, "Secure Boot refused a kernel module");
    assert_contains(&events, "nvidia-devices.service");
    site.run_in(&guest, &std::fs::read_to_string(test_data("mixed-rig/check.sh")).unwrap());
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn nvidias_open_flavour_builds_and_another_source_adds_its_versions() {
    let data = Data::new("nvidia-open");
    // Its driver is only listed, to spare a second compilation.
    let source = format!("source=deb {} trixie-backports non-free", debian_mirror(&data));
    let offers =
        data.refusal(&["plugin", "build", "nvidia", "--set", "version=55", "--set", &source]);
    assert_contains(&offers, "at version 55, only: nvidia-kernel-dkms=");
    assert_contains(&offers, "~bpo13");

    let open =
        data.json(&["plugin", "build", "nvidia", "--name", "nvidia-open", "--set", "flavour=open"]);
    assert!(open["packages"]["nvidia-open-kernel-dkms"].is_string(), "{open:#}");
    let supports = |pattern: &str| open["supports"].as_array().unwrap().contains(&json!(pattern));
    assert_eq!(
        [supports("10de:2684:*"), supports("10de:1b06:*")],
        [true, false],
        "an RTX 4090, and a GTX 1080 Ti"
    );
}
