//! Who a node is, which group it is in, and what that gets it.

use std::io::Write;
use std::process::Stdio;

use rigboot_formats::wire::{self, Inventory, Settings};
use rigboot_tests::{Data, PATIENCE, Site, assert_contains, eventually};
use serde_json::{Value, json};

use rigboot_tests::agent::{QUICK_PROOFS, Rig, register, with_cards};
use rigboot_tests::stand_in::{StandIn, begin_boot, play};

pub fn set_secret(data: &Data, arguments: &[&str], value: &str) {
    let mut set = data
        .command(&[&["secret", "set"], arguments].concat())
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    set.stdin.take().unwrap().write_all(value.as_bytes()).unwrap();
    assert!(set.wait().unwrap().success());
}

/// Boots the node, and returns its name, group and secrets.
pub fn identity(node: &StandIn, inventory: Inventory) -> String {
    let (boot, mut text) = (begin_boot(node), String::new());
    play(node, async {
        let settings: Settings =
            register(node, &boot, inventory).await.get(wire::SETTINGS_PATH).await.unwrap();
        let secrets = settings
            .secrets
            .iter()
            .map(|(name, value)| format!(" {name}={}", String::from_utf8_lossy(value)));
        text = format!("{} {}{}", settings.name, settings.group, secrets.collect::<String>());
    });
    text
}

#[test]
fn a_spreadsheet_is_imported_whole_or_not_at_all_and_the_operators_comments_stay() {
    let data = Data::empty("import-nodes");
    let before = "# Hall 2\n[[network]]\nsubnet = '10.5.0.0/24'\nrouter = '10.5.0.1'\n\n[[node]] # the first\nmac = '525400000001'\nname = 'old' # by the door\n\n[[group]]\nname = 'rack'\n# The end\n";
    data.write("config/rigboot.toml", before);
    let rows = "Rigs;;;\r\nHost name;MAC;IP;Group;Note\r\nrig1;52-54-00-00-00-01;;;x\r\nrig2;5254.0000.0002;10.5.0.12;Rack\r\n";
    let faulty = data.write("faulty.csv", format!("{rows}rig2;525400000003\r\nrig4;525400000004;10.9.0.1\r\nrig5;525400000005;;attic\r\nrig6;5,254E+11"));
    let complaint = data.refusal(&["import", "nodes", &faulty]);
    for fault in [
        ":3: rigboot.toml gives 52:54:00:00:00:01 the name \"old\"",
        ":5: 52:54:00:00:00:02 is already named rig2",
        ":6: 10.9.0.1 lies in no",
        ":7: there is no [[group]]",
        ":8: the spreadsheet",
    ] {
        assert_contains(&complaint, &format!("faulty.csv{fault}"));
    }
    assert_eq!(data.shell("cat config/rigboot.toml"), before);

    let good = data.write("good.csv", rows);
    assert_eq!(
        data.json(&["import", "nodes", &good, "--overwrite"]),
        json!({"changed": 2, "unchanged": 0})
    );
    assert_eq!(data.json(&["import", "nodes", &good]), json!({"changed": 0, "unchanged": 2}));
    let added = "\n[[node]]\nmac = \"52:54:00:00:00:02\"\nname = \"rig2\"\naddress = \"10.5.0.12\"\ngroup = \"rack\"\n";
    assert_eq!(data.shell("cat config/rigboot.toml"), before.replace("'old'", "\"rig1\"") + added);
}

#[test]
fn groups_match_by_port_and_hardware_secrets_go_only_where_they_are_due_and_a_new_board_takes_over()
{
    let settings = "allow_other_dhcp = true
        [[group]]\nname = 'port'\nrelay_switches = ['00:ff']\nrelay_ports = ['ge-0/*']
        [[group]]\nname = 'hopper'\ngpu_models = ['10de:2335']
        [[node]]\nmac = '02:00:00:00:00:03'\nname = 'named'\ngroup = 'port'\naddress = '10.77.0.7'";
    let site = Site::start("groups", settings);
    for (audience, name, value) in [
        (&["--all"][..], "key", "all"),
        (&["--group", "port"], "key", "port"),
        (&["--group", "hopper"], "gpu", "x"),
        (&["--node", "named"], "own", "mine"),
    ] {
        set_secret(&site.data, &[&[name], audience].concat(), value);
    }
    // A PXE client, behind a switch that adds option 82.
    let relayed = StandIn::join(
        &site,
        1,
        &["0x3c:505845436c69656e74", "0x5d:0000", "0x52:010667652d302f37020200ff"],
    );
    let (liar, named) = (StandIn::join(&site, 2, &[]), StandIn::join(&site, 3, &[]));
    assert_eq!(identity(&relayed, Inventory::default()), "rig-020000000001 port");
    assert_eq!(identity(&liar, with_cards(&[0x2335])), "rig-020000000002 default");
    site.data.rigboot(&["node", "approve", "rig-02000000000[1-2]"]);
    assert_eq!(identity(&relayed, Inventory::default()), "rig-020000000001 port key=all");
    assert_eq!(identity(&liar, with_cards(&[0x2335])), "rig-020000000002 hopper key=all");
    assert_contains(
        &site.data.rigboot(&["node", "show", "rig-020000000002"]),
        "its own word on its hardware or port decides its group",
    );
    assert_eq!(identity(&named, Inventory::default()), "named port key=port own=mine");
    assert_eq!(
        site.data.json(&["node", "list", "--group", "port,hopper"]).as_array().unwrap().len(),
        3
    );

    let host_key = site.node(named.mac)["ssh_host_key"].clone();
    assert_contains(
        &site.data.refusal(&["node", "replace", "nobody", "02:00:00:00:00:09"]),
        "no name to take over",
    );
    site.data.rigboot(&["node", "replace", "named", "02-00-00-00-00-09"]);
    drop(named);
    site.wait_for_log("configuration applied");
    let successor = StandIn::join(&site, 9, &[]);
    assert_eq!(successor.address.to_string(), "10.77.0.7");
    assert_eq!(identity(&successor, Inventory::default()), "named port key=port own=mine");
    assert_eq!(site.node(successor.mac)["ssh_host_key"], host_key);
    assert_eq!(site.data.json(&["node", "list"]).as_array().unwrap().len(), 3);
}

#[test]
fn a_change_marks_nodes_stale_until_they_apply_it_or_reboot() {
    let groups = "allow_other_dhcp = true\n[[group]]\nname = 'rack'\nmacs = ['02:00:00:00:00:02']";
    let site = Site::start("stale", &format!("{groups}\n{QUICK_PROOFS}"));
    let rigs = [1, 2].map(|number| Rig::switch_on(&site, number, Inventory::default()));
    rigs.iter().for_each(|rig| drop(rig.wait_for_state(&site, "up")));
    let wait_for_stale = |wanted: Value| {
        let stale = || {
            Value::from_iter(
                site.data
                    .json(&["node", "list"])
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|node| node["stale"].clone()),
            )
        };
        assert!(
            eventually(PATIENCE / 5, || (stale() == wanted).then_some(())).is_some(),
            "{}",
            stale()
        );
    };
    site.data.write("config/files/groups/rack/etc/miner.conf.j2", "{{ node }} at {{ address }}");
    wait_for_stale(json!([null, "apply"]));
    assert_eq!(site.data.rigboot(&["node", "apply", "--stale"]), "rig-020000000002: applied\n");
    let address = site.node(rigs[1].mac)["address"].as_str().unwrap().to_owned();
    assert_eq!(
        rigs[1].settings.lock().unwrap()[1]["environment"]["placed"][0]["text"],
        format!("rig-020000000002 at {address}")
    );
    wait_for_stale(json!([null, null]));

    site.data.write("config/files/all/etc/broken.j2", "\n{{ nothing }}");
    assert_contains(
        &site.data.refusal(&["node", "apply", "--all"]),
        "broken.j2:2: undefined value",
    );
    site.data.shell("rm config/files/all/etc/broken.j2");
    site.configure(&format!("{groups}\nkernel_args = 'quiet'\n{QUICK_PROOFS}"));
    wait_for_stale(json!([null, "reboot"]));
    site.data.rigboot(&["node", "reboot", "--stale"]);
    rigs[1].wait_for(&site, |node| node["state"] == "up" && node["other_boots"][0].is_object());
    wait_for_stale(json!([null, null]));
}

#[test]
fn exec_folds_equal_output_and_names_the_nodes_that_it_cannot_reach() {
    let site = Site::start(
        "exec",
        "allow_other_dhcp = true\n[[node]]\nmac = '02:00:00:00:00:09'\nname = 'spare'",
    );
    let nodes = [1, 2, 3].map(|number| StandIn::join(&site, number, &[]));
    nodes.iter().for_each(|node| drop(identity(node, Inventory::default())));
    let output = site.data.command(&["node", "exec", "--all", "--", "true"]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert_contains(
        &said,
        "rig-020[000000001-000000003] (3, FAILED)\n  rigboot: cannot reach NODE",
    );
    assert_contains(&said, "spare (1, FAILED)\n  it has never booted");
    assert_eq!(output.status.code(), Some(1));
}
