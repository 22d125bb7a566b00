//! Guests that meet something bad, and must say so.

use std::fs;

use rigboot_delivery::files;
use rigboot_lab::{Boot, MachineSpec};
use rigboot_tests::{Data, Site, assert_contains, program};
use serde_json::Value;

fn problem(node: &Value) -> &str {
    node["problem"].as_str().unwrap_or_default()
}

#[test]
fn a_damaged_plugin_holds_the_boot_until_it_is_mended_and_a_dishonest_worker_is_wrong() {
    let site =
        Site::start("dishonest", "[[group]]\nname = 'suspects'\nmacs = ['52:54:00:00:00:04']");
    let worker = program("faulty-worker");
    let recipe = format!(
        "name = 'dishonest'\nversion = '1'\ndepends = ['pog-miner']\n[[files]]\npath = '/usr/bin/rigboot-pog'\nsource = {worker:?}"
    );
    let plugin = site.data.json(&["plugin", "build", &site.data.write("dishonest.toml", recipe)]);
    site.data.rigboot(&[
        "release",
        "create",
        "--plugin",
        "pog-miner",
        "--plugin",
        "dishonest@suspects",
        "--promote",
    ]);
    let path = site.data.blob_path(&plugin["archive"]);
    let whole = fs::read(&path).unwrap();
    files::replace(&path, 0o444, &whole[..whole.len() - 1]).unwrap();

    let guest = site.power_on(&MachineSpec::new(4, Boot::UefiPxe));
    let cause = "plugin dishonest: the head does not serve it";
    let node = site.wait_for_node(&guest, |node| problem(node).starts_with(cause));
    assert_contains(problem(&node), "is damaged");
    assert_eq!(node["stage"], "root");
    assert_contains(&guest.console.log(), &format!("rigboot: FAILED: {cause}"));

    files::replace(&path, 0o444, whole).unwrap();
    let node = site
        .wait_for_node(&guest, |node| node["proofs"][0].is_object() && node["problem"].is_string());
    assert_eq!(node["stage"].as_str(), Some("ready"));
    assert_eq!(node["proofs"][0]["verdict"].as_str(), Some("wrong"));
    assert_contains(problem(&node), "is 0, and should be");
    assert_contains(&site.data.rigboot(&["node", "list"]), "FAILED");
    site.run_in(&guest, "[ \"$(systemctl is-active rigboot-work.target)\" = inactive ]");
}

#[test]
fn a_node_stops_at_an_unsigned_release_or_a_plugin_too_big_and_reboots_when_the_head_has_better() {
    let mut site = Site::new(Data::new("stuck"), "");
    site.start_head();
    fs::File::create(site.data.path("zeros")).unwrap().set_len(1_100_000_000).unwrap();
    let recipe = "name = 'huge'\nversion = '1'\n[[files]]\npath = '/opt/zeros'\nsource = 'zeros'";
    site.data.rigboot(&["plugin", "build", &site.data.write("huge.toml", recipe)]);
    site.data.rigboot(&["release", "create"]);
    site.kill_head();
    let database = rusqlite::Connection::open(site.data.layout().database()).unwrap();
    let forge = "UPDATE releases SET signature = (SELECT signature FROM releases WHERE number = 2) WHERE number = 1";
    database.execute(forge, []).unwrap();
    site.start_head();

    let guest = site.power_on(&MachineSpec::new(5, Boot::UefiPxe));
    let node = site.wait_for_node(&guest, |node| node["problem"].is_string());
    assert_contains(problem(&node), "is not signed with the head's key");
    assert_eq!(node["stage"], "kernel");

    site.data.rigboot(&["release", "promote", "2"]);
    let node =
        site.wait_for_node(&guest, |node| node["release"] == 2 && node["problem"].is_string());
    assert_contains(problem(&node), "plugin huge: it needs 1234.");
    assert_eq!(node["stage"], "root");
    let console = guest.console.log();
    assert_contains(&console, "FAILED: plugin huge: it needs 1234.");
    assert!(
        !console.contains("Kernel panic") && !console.contains("Welcome to Debian"),
        "{console}"
    );
}
