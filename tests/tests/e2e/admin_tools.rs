//! The tools with which an admin looks into a node.

use rigboot_lab::{Boot, Machine, MachineSpec};
use rigboot_tests::plugins::file_in;
use rigboot_tests::{Data, HEAD_ADDRESS, Site, assert_contains};
use serde_json::json;

const USE_THE_PLUGIN: &str = "echo text >/tmp/a; rsync /tmp/a /tmp/b; curl --silent file:///tmp/b
    htop --version; sensors --version; strace --version; tmux -V";

/// Uses the default image's own tools.
pub fn check(site: &Site, guest: &Machine) {
    let script = format!(
        "setpriv --reuid=nobody --regid=nogroup --clear-groups ping -c 1 {HEAD_ADDRESS}
        lspci -k; ethtool --driver $(ip -brief route get {HEAD_ADDRESS} | awk 'NR == 1 {{ print $3 }}')
        less /etc/hostname; editor --version"
    );
    let said = site.run_in(guest, &script);
    for expected in ["1 received", "Virtio network device", "driver: virtio_net", "GNU nano"] {
        assert_contains(&said, expected);
    }
}

#[test]
fn the_plugin_brings_the_tools_that_the_image_lacks() {
    let data = Data::new("admin-tools");
    data.rigboot(&["plugin", "build", "admin-tools"]);
    let rest = format!("depends = ['admin-tools']\nrun = '''({USE_THE_PLUGIN}) >/said'''");
    assert_contains(&file_in(&data, &data.build_plugin("user", &rest), "said"), "text\nhtop");
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn a_guest_has_the_tools_of_plugins_that_were_built_before_the_image_gained_htop() {
    let data = Data::new("admin-tools-guest");
    data.link_shared("cache/results");
    data.rigboot(&["plugin", "remove", "pog-miner"]);
    data.rigboot(&["plugin", "build", "admin-tools"]);
    let before = data.manifest("images/default");
    let profile = "extends = 'default'\npackages = ['htop']\nmodules.keep = ['dummy']";
    let image = data.json(&["image", "build", &data.write("default.toml", profile)]);
    assert_ne!(image["base"], before["base"]);
    assert_eq!(data.json(&["plugin", "rebuild"]), json!([]));

    let mut site = Site::new(data, "");
    site.start_head();
    let spec =
        MachineSpec { memory_mb: 2048, amd_display: true, ..MachineSpec::new(1, Boot::Bios) };
    let guest = site.power_on(&spec);
    site.wait_for_stage(&guest, "ready");
    check(&site, &guest);
    // The driver's own index of modules is older than the image's new module.
    site.run_in(&guest, &format!("{USE_THE_PLUGIN}\nmodinfo --filename amdgpu dummy"));
}
