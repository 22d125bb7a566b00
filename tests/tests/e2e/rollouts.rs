//! Rollouts: among stand-ins, which reboot in a second, and among real guests.

use rigboot_lab::{Boot, Machine, MachineSpec, output_of};
use rigboot_tests::{Data, PATIENCE, Site, assert_contains, eventually, program};
use serde_json::{Value, json};

use rigboot_tests::agent::{QUICK_PROOFS, Rig, with_cards};

/// Returns the number of a release with `pog-miner` and this plugin.
fn release_with(data: &Data, plugin: &str, recipe: &str) -> String {
    data.build_plugin(plugin, recipe);
    data.json(&["release", "create", "--plugin", "pog-miner", "--plugin", plugin])["number"]
        .to_string()
}

fn marked_release(data: &Data, plugin: &str) -> String {
    release_with(data, plugin, &format!("[[files]]\npath = '/etc/{plugin}'\ntext = ''"))
}

/// Each node's release, state, and number of boots.
fn fleet(site: &Site) -> Vec<String> {
    let describe = |node: &Value| {
        let boots = 1 + site.node(node["mac"].as_str().unwrap().parse().unwrap())["other_boots"]
            .as_array()
            .unwrap()
            .len();
        format!("{} {} {boots}", node["release"], node["state"].as_str().unwrap())
    };
    site.data.json(&["node", "list"]).as_array().unwrap().iter().map(describe).collect()
}

#[track_caller]
fn wait_for_fleet(site: &Site, wanted: &[&str]) {
    eventually(PATIENCE / 2, || (fleet(site) == wanted).then_some(()));
    assert_eq!(fleet(site), wanted);
}

fn current_release(site: &Site) -> Value {
    let releases = site.data.json(&["release", "list"]);
    releases
        .as_array()
        .unwrap()
        .iter()
        .find(|release| release["current_for"] == json!(["default"]))
        .unwrap()["number"]
        .clone()
}

fn rollout<'a>(release: &'a str, more: &[&'a str]) -> Vec<&'a str> {
    // Rates on a shared machine say nothing.
    let slower: &[&str] = if more.contains(&"--slower") { &[] } else { &["--slower", "100"] };
    [&["release", "rollout", release, "--canaries", "1"], slower, more].concat()
}

#[test]
fn a_good_release_passes_its_canaries_and_waves_across_a_restart_and_each_bad_one_turns_back() {
    let mut site = Site::start("rollouts", &format!("allow_other_dhcp = true\n{QUICK_PROOFS}"));
    let models: [&[u16]; 5] = [&[0x2335], &[0x2335], &[0x2684], &[], &[]];
    let mut rigs = Vec::from_iter(
        (1..).zip(models).map(|(number, cards)| Rig::switch_on(&site, number, with_cards(cards))),
    );
    wait_for_fleet(&site, &["1 up 1"; 5]);
    site.data.rigboot(&["node", "poweroff", &rigs[4].mac.to_string()]);
    rigs.pop().unwrap().wait_for_state(&site, "off");

    let good = marked_release(&site.data, "good");
    let changes = site.data.rigboot(&["release", "diff", "1", &good]);
    ["plugin   good", "plugin   amdgpu", "package  amdgpu/firmware-amd-graphics"]
        .iter()
        .for_each(|row| assert_contains(&changes, row));
    assert!(!changes.contains("pog-miner") && !changes.contains("kernel "), "{changes}");
    site.data.rigboot(&rollout(&good, &["--wave", "1", "--settle", "6", "--detach"]));
    wait_for_fleet(&site, &["2 up 2", "1 up 1", "2 up 2", "1 up 1", "1 off 1"]);
    assert_contains(
        &site.data.refusal(&["release", "promote", "1"]),
        "release 2 is being rolled out",
    );
    assert_eq!(current_release(&site), 1);
    let backup = site.data.path("backup").display().to_string();
    site.kill_head();
    site.data.rigboot(&["backup", &backup]);
    let mut restored = Site::new(Data::empty("rollouts-restored"), "");
    restored.data.shell("rm -r config");
    restored.data.rigboot(&["restore", &backup]);
    restored.start_head();
    assert_contains(&restored.data.rigboot(&["release", "status"]), "restored from a backup");
    site.start_head();
    let done = site.data.json(&["release", "status", "--follow"]);
    assert_eq!(
        [&done["state"], &done["wave"], &done["passed"]],
        [&json!("done"), &json!(3), &json!(4)]
    );
    assert_eq!(fleet(&site), ["2 up 2", "2 up 2", "2 up 2", "2 up 2", "1 off 1"]);
    assert_eq!(current_release(&site), 2);

    for (plugin, options, cause) in [
        ("computes-wrongly", &[][..], "0000:01:00.0: wrong"),
        ("crash-loops", &[], "miner.service is crash-looping"),
        ("dawdles", &["--slower", "60"], "% of its earlier rate"),
        ("never-boots", &[], "it started over after stage root"),
    ] {
        let bad = marked_release(&site.data, plugin);
        assert_contains(&site.data.refusal(&rollout(&bad, options)), cause);
        let status = site.data.rigboot(&["release", "status"]);
        assert_contains(&status, "ROLLED BACK from wave 1");
        rigs.iter()
            .for_each(|rig| assert_eq!(rig.wait_for_state(&site, "up")["release"], 2, "{status}"));
        assert_eq!(
            [&fleet(&site)[1], &fleet(&site)[3]],
            ["2 up 2"; 2],
            "only canaries have met {plugin}"
        );
    }

    site.data.rigboot(&rollout("1", &["--detach"]));
    rigs[0].wait_for(&site, |node| node["release"] == 1);
    site.data.rigboot(&["release", "abort"]);
    assert_contains(
        &site.data.refusal(&["release", "status", "--follow"]),
        "the operator aborted it",
    );
    assert_contains(&site.data.refusal(&rollout("2", &[])), "there is nothing to go back to");

    // Without a rollout, too, a node that cannot boot a release returns to its last good one.
    let name = rigs[3].mac.to_string();
    site.data.rigboot(&["release", "promote", "6"]);
    site.data.rigboot(&["node", "reboot", &name]);
    let node = rigs[3].wait_for_state(&site, "degraded");
    assert_eq!(
        (&node["release"], &node["warnings"]),
        (&json!(2), &json!(["it fell back, since release 6 did not boot"]))
    );

    // The node that is off holds release 1, and the pointer 2 and 6.
    let archive = site.data.blob_path(&site.data.manifest("plugins/crash-loops")["archive"]);
    site.data.rigboot(&["plugin", "remove", "crash-loops"]);
    let planned = site.data.json(&["release", "gc", "--keep", "0", "--dry-run"]);
    assert!(archive.exists());
    assert_eq!(site.data.json(&["release", "gc", "--keep", "0"]), planned);
    assert_eq!(planned["removed"], json!([3, 4, 5]));
    assert!(!archive.exists());
    site.data.rigboot(&["release", "create"]);
}

fn wait_until_up(site: &Site, guest: &Machine) -> Value {
    site.wait_for_node(guest, |node| node["state"] == "up" || node["state"] == "degraded")
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn guests_take_a_good_release_turn_back_from_two_bad_ones_and_return_from_a_hang() {
    let site = Site::start("rollout-guests", "[health]\nstall_seconds = 600");
    let spec = |number| MachineSpec::new(number, Boot::Bios);
    let guests = [1, 2].map(|number| site.power_on(&spec(number)));
    let good = marked_release(&site.data, "good");
    let replace = |path: &str, by: String| {
        format!("depends = ['pog-miner']\n[[files]]\npath = '{path}'\nmode = '755'\n{by}")
    };
    let wrong = release_with(
        &site.data,
        "wrong",
        &replace("/usr/bin/rigboot-pog", format!("source = {:?}", program("faulty-worker"))),
    );
    // The kernel panics when its init ends.
    let dead = release_with(
        &site.data,
        "dead",
        &replace("/usr/lib/systemd/systemd", "text = \"#!/bin/sh\\nexit 1\\n\"".into()),
    );
    guests.iter().for_each(|guest| drop(wait_until_up(&site, guest)));

    site.data.rigboot(&rollout(&good, &["--settle", "20"]));
    assert_eq!(fleet(&site), ["2 up 2"; 2]);
    guests.iter().for_each(|guest| drop(site.run_in(guest, "[ -e /etc/good ]")));

    // The second guest is no canary, and meanwhile hangs with its interrupts off.
    let hang =
        "echo 0 >/proc/sys/kernel/panic; (sleep 2; echo c >/proc/sysrq-trigger) >/dev/null 2>&1 &";
    output_of(&mut site.ssh(&guests[1], hang)).unwrap();
    site.wait_for_console(&guests[1], "Kernel panic");
    assert_contains(&site.data.refusal(&rollout(&wrong, &[])), "rig-525400000001: cpu: wrong");
    site.wait_for_node(&guests[1], |node| node["other_boots"].as_array().unwrap().len() == 2);
    assert!(!guests[1].console.log().contains("Rebooting in"));
    wait_for_fleet(&site, &["2 up 4", "2 up 3"]);

    assert_contains(
        &site.data.refusal(&rollout(&dead, &[])),
        "rig-525400000001: it started over after stage plugins",
    );
    assert_contains(&guests[0].console.log(), "Rebooting in 10 seconds");
    wait_until_up(&site, &guests[0]);
    assert_eq!(fleet(&site), ["2 up 6", "2 up 3"]);
    assert_eq!(current_release(&site), 2);
}
