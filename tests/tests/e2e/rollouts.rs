//! Rollouts among real guests, and reboots under real Slurm.

use rigboot_formats::command::output_of;
use rigboot_formats::wire::Inventory;
use rigboot_lab::{Boot, Machine, MachineSpec};
use rigboot_tests::agent::{QUICK_PROOFS, Rig};
use rigboot_tests::rollouts::{
    current_release, fleet, marked_release, release_with, rollout, wait_for_fleet,
};
use rigboot_tests::{Site, assert_contains, cluster, program};
use serde_json::Value;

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
    for guest in &guests {
        wait_until_up(&site, guest);
    }

    site.data.rigboot(&rollout(&good, &["--settle", "20"]));
    assert_eq!(fleet(&site), ["2 up 2"; 2]);
    for guest in &guests {
        site.run_in(guest, "[ -e /etc/good ]");
    }

    // The second guest is no canary. It hangs with its interrupts off, once this login has ended.
    let hang = "echo 0 >/proc/sys/kernel/panic; (tail --pid=$PPID --follow /dev/null; echo c >/proc/sysrq-trigger) >/dev/null 2>&1 &";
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

#[test]
#[ignore = "slow; make test-full runs it"]
fn a_reboot_waits_until_a_real_slurm_job_has_ended_and_the_node_then_takes_jobs_again() {
    let site = Site::start_with_filler(
        "slurm-reboot",
        &format!("allow_other_dhcp = true\n{}{QUICK_PROOFS}", cluster::node_entries(1)),
    );
    site.release_empty_slurm_plugin();
    let _slurm = site.start_slurm("slurm.log");
    let rig = Rig::switch_on(&site, 1, Inventory::default());
    let _slurmd = site.join_slurm(&rig, "");
    site.wait_for_sinfo("rig1 idle");
    site.as_user("as_ml sbatch --exclusive -D /tmp -o /dev/null --wrap 'sleep infinity'");
    site.wait_for_sinfo("rig1 alloc");

    site.data.rigboot(&["node", "reboot", "rig1"]);
    site.wait_for_sinfo("rig1 drng rigboot: the operator has ordered a reboot");
    site.data.rigboot(&["node", "cancel", "rig1"]);
    site.wait_for_sinfo("rig1 alloc");
    site.data.rigboot(&["node", "reboot", "rig1"]);
    site.wait_for_sinfo("rig1 drng");
    assert!(site.node(rig.mac)["other_boots"][0].is_null());

    site.as_user("scancel --nodelist rig1");
    rig.wait_for(&site, |node| node["other_boots"][0].is_object());
    site.wait_for_sinfo("rig1 idle");
}
