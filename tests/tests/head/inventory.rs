//! Who a node is, which group it is in, and what that gets it.

use rigboot_formats::wire::Inventory;
use rigboot_tests::{Data, Site, TIMEOUT, assert_contains, eventually, outputs_of};
use serde_json::{Value, json};

use rigboot_tests::agent::{QUICK_PROOFS, Rig, with_cards};
use rigboot_tests::node::SimulatedNode;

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

const NETWORK: &str = "[[network]]\nsubnet = '10.5.0.0/24'\nrouter = '10.5.0.1'\n";

#[test]
fn a_dry_run_shows_the_columns_the_nodes_and_the_faults_of_a_real_run_and_writes_nothing() {
    let data = Data::empty("import-dry-run");
    let good = data.write(
        "good.csv",
        "SERVICE_TAG,HOSTNAME,ADMIN_MAC,ADMIN_IP,BMC_IP\nA1,gpu_1.example.org,020000000001,10.5.0.11,10.5.0.21",
    );
    let state = || data.shell("find . -printf '%p %s %T@\\n' | sort");
    let before = state();
    assert_eq!(
        data.json(&["import", "nodes", &good, "--dry-run"]),
        json!({"changed": 1, "unchanged": 0, "nodes": [
            {"mac": ["02:00:00:00:00:01"], "name": "gpu-1", "address": "10.5.0.11", "changed": true}
        ]})
    );
    let messages = data.messages(&["import", "nodes", &good, "--dry-run"]);
    assert_contains(&messages, "address  from column 4 \"ADMIN_IP\"");
    assert_contains(&messages, "left out: SERVICE_TAG, BMC_IP");
    assert_contains(&messages, "line 2: gpu_1.example.org to gpu-1");
    let by_tag =
        data.rigboot(&["import", "nodes", &good, "--dry-run", "--column", "name=service tag"]);
    assert_contains(&by_tag, "a1    02:00:00:00:00:01  10.5.0.11");
    assert_eq!(state(), before);

    data.write("config/rigboot.toml", NETWORK);
    let faulty = data
        .write("faulty", "020000000001 10.9.0.1\n02000000000O a\n020000000003 b\n020000000004 b");
    let complaint = data.refusal(&["import", "nodes", &faulty, "--dry-run"]);
    for fault in [
        ":1: 10.9.0.1 lies in no",
        ":2: \"02000000000O\" is not a MAC",
        ":4: 02:00:00:00:00:03 is already named b",
    ] {
        assert_contains(&complaint, fault);
    }
    assert_eq!(data.refusal(&["import", "nodes", &faulty]), complaint);
}

#[test]
fn netboxs_interfaces_and_then_its_devices_give_nodes_with_several_macs() {
    let data = Data::empty("import-netbox");
    let listed = format!("{NETWORK}\n[[node]]\nmac = '02:00:00:00:00:02' # the right port\n");
    data.write("config/rigboot.toml", &listed);
    let interfaces = data.write(
        "interfaces.csv",
        "Name,Device,Management Only,MAC Address,IP Addresses\neno1,gpu1,False,020000000001,\n\
         eno2,gpu1,False,020000000002,\nPort 3,gpu1,True,0e0000000001,10.5.0.21/24\n\
         eno1,gpu2,False,020000000003,10.9.0.12/24\neno2,gpu2,False,020000000004,10.5.0.12/24\n\
         eno3,gpu2,False,020000000005,",
    );
    assert_contains(
        &data.refusal(&["import", "nodes", &interfaces]),
        ":2: rigboot.toml lists 02:00:00:00:00:02 without the further MAC 02:00:00:00:00:01",
    );
    data.rigboot(&["import", "nodes", &interfaces, "--overwrite"]);
    let devices = data.write(
        "devices.csv",
        "Name,IP Address,OOB IP\ngpu1,10.5.0.11/24,10.5.0.21/24\nsw1,10.9.0.1/24,",
    );
    assert_eq!(data.json(&["import", "nodes", &devices]), json!({"changed": 1, "unchanged": 0}));
    assert_eq!(data.json(&["import", "nodes", &interfaces]), json!({"changed": 0, "unchanged": 2}));
    let nodes = r#"
[[node]]
mac = ["02:00:00:00:00:02", "02:00:00:00:00:01"] # the right port
name = "gpu1"
address = "10.5.0.11"

[[node]]
mac = ["02:00:00:00:00:04", "02:00:00:00:00:05"]
name = "gpu2"
address = "10.5.0.12"
"#;
    assert_eq!(data.shell("cat config/rigboot.toml"), format!("{NETWORK}{nodes}"));

    for (text, fault) in [
        (
            "mac,name\n020000000001,a\n020000000002,b",
            ":3: rigboot.toml has this and line 2 as NICs of one node",
        ),
        (
            "mac,mac 2\n020000000001,020000000005",
            ":2: rigboot.toml lists 02:00:00:00:00:02 and 02:00:00:00:00:04 as two",
        ),
    ] {
        let file = data.write("clash.csv", text);
        assert_contains(&data.refusal(&["import", "nodes", &file, "--overwrite"]), fault);
    }
}

fn start_with_groups_and_secrets(name: &str) -> Site {
    let settings = "allow_other_dhcp = true
        [[group]]\nname = 'port'\nrelay_switches = ['00:ff']\nrelay_ports = ['ge-0/*']
        [[group]]\nname = 'hopper'\ngpu_models = ['10de:2335']
        [[node]]\nmac = '02:00:00:00:00:03'\nname = 'named'\ngroup = 'port'\naddress = '10.77.0.7'";
    let site = Site::start_with_filler(name, settings);
    for (audience, name, value) in [
        (&["--all"][..], "key", "all"),
        (&["--group", "port"], "key", "port"),
        (&["--group", "hopper"], "gpu", "x"),
        (&["--node", "named"], "own", "mine"),
    ] {
        site.data.set_secret(&[&[name], audience].concat(), value);
    }
    site
}

#[test]
fn groups_match_by_port_and_hardware_and_secrets_go_only_where_they_are_due() {
    let site = start_with_groups_and_secrets("groups");
    // This is a PXE client behind a switch that adds option 82.
    let relayed = SimulatedNode::join(
        &site,
        1,
        &["0x3c:505845436c69656e74", "0x5d:0000", "0x52:010667652d302f37020200ff"],
    );
    let self_reported = SimulatedNode::join(&site, 2, &[]);
    let named = SimulatedNode::join(&site, 3, &[]);
    assert_eq!(relayed.identity(Inventory::default()), "rig-020000000001 port");
    assert_eq!(self_reported.identity(with_cards(&[0x2335])), "rig-020000000002 default");
    site.data.rigboot(&["node", "approve", "rig-02000000000[1-2]"]);
    assert_eq!(relayed.identity(Inventory::default()), "rig-020000000001 port key=all");
    assert_eq!(self_reported.identity(with_cards(&[0x2335])), "rig-020000000002 hopper key=all");
    assert_contains(
        &site.data.rigboot(&["node", "show", "rig-020000000002"]),
        "its own word on its hardware or port decides its group",
    );
    assert_eq!(named.identity(Inventory::default()), "named port key=port own=mine");
    assert_eq!(
        site.data.json(&["node", "list", "--group", "port,hopper"]).as_array().unwrap().len(),
        3
    );
}

#[test]
fn a_new_board_takes_over_the_name_address_secrets_and_host_key_of_the_old() {
    let site = start_with_groups_and_secrets("replace");
    let named = SimulatedNode::join(&site, 3, &[]);
    named.identity(Inventory::default());
    let host_key = site.node(named.mac)["ssh_host_key"].clone();
    assert!(host_key.is_string());
    assert_contains(
        &site.data.refusal(&["node", "replace", "nobody", "02:00:00:00:00:09"]),
        "no name to take over",
    );
    site.data.rigboot(&["node", "replace", "named", "02-00-00-00-00-09"]);
    // A namespace outlives its process while a connection closes, and would still answer ARP.
    named.host.run("ip link set eth0 down").unwrap();
    site.wait_for_log("configuration applied");
    let successor = SimulatedNode::join(&site, 9, &[]);
    assert_eq!(successor.address.to_string(), "10.77.0.7");
    assert_eq!(successor.identity(Inventory::default()), "named port key=port own=mine");
    assert_eq!(site.node(successor.mac)["ssh_host_key"], host_key);
    assert_eq!(site.data.json(&["node", "list"]).as_array().unwrap().len(), 1);
}

#[test]
fn a_change_marks_nodes_stale_until_they_apply_it_or_reboot() {
    let groups = "allow_other_dhcp = true\n[[group]]\nname = 'rack'\nmacs = ['02:00:00:00:00:02']";
    let site = Site::start_with_filler("stale", &format!("{groups}\n{QUICK_PROOFS}"));
    let rigs = [1, 2].map(|number| Rig::switch_on(&site, number, Inventory::default()));
    for rig in &rigs {
        rig.wait_for_state(&site, "up");
    }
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
            eventually(TIMEOUT / 5, || (stale() == wanted).then_some(())).is_some(),
            "{}",
            stale()
        );
    };
    site.data.write("config/files/groups/rack/etc/miner.conf.j2", "{{ node }} at {{ address }}");
    wait_for_stale(json!([null, "apply"]));
    assert_eq!(site.data.rigboot(&["node", "apply", "--stale"]), "rig-020000000002: applied\n");
    let address = site.node(rigs[1].mac)["address"].as_str().unwrap().to_owned();
    assert_eq!(
        rigs[1].settings.lock()[1]["environment"]["placed"][0]["text"],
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
fn exec_groups_equal_output_and_names_the_nodes_that_it_cannot_reach() {
    let site = Site::start_with_filler(
        "exec",
        "allow_other_dhcp = true\n[[node]]\nmac = '02:00:00:00:00:09'\nname = 'spare'",
    );
    let nodes = [1, 2, 3].map(|number| SimulatedNode::join(&site, number, &[]));
    for node in &nodes {
        node.identity(Inventory::default());
    }
    let outputs = outputs_of(&mut site.data.command(&["node", "exec", "--all", "--", "true"]));
    assert_contains(
        &outputs.stdout,
        "rig-020000000001,rig-020000000002,rig-020000000003 (3, FAILED)\n  rigboot: cannot reach NODE",
    );
    assert_contains(&outputs.stdout, "spare (1, FAILED)\n  it has never booted");
    assert_eq!(outputs.code, Some(1));
}
