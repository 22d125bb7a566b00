//! The head without disk space, without its interface, with a broken file and with a jumping clock.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use rigboot_formats::Mac;
use rigboot_formats::command::output_of;
use rigboot_formats::wire::{self, BootEvent, BootReport, Stage, StageOutcome};
use rigboot_lab::Network;
use rigboot_tests::agent::{QUICK_PROOFS, Rig, with_cards};
use rigboot_tests::filler::Filler;
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::{Data, Site, assert_contains, outputs_of, wait_for_text, wait_until};

use crate::browser::Browser;
use crate::webhook;

struct Mounted(PathBuf);

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = output_of(Command::new("umount").arg("--lazy").arg(&self.0));
    }
}

/// Returns what a command writes to its standard error, where the head's faults go.
fn warnings(site: &Site) -> String {
    site.data.messages(&["node", "list"])
}

#[test]
fn on_a_full_disk_known_nodes_boot_and_the_cures_work_and_everyone_is_warned_before() {
    let elsewhere = Data::empty("full-disk-backup");
    let data = Data::with_filler("full-disk");
    data.shell("mv artifacts ../full-disk-backup/");
    output_of(Command::new("mount").args(["-t", "tmpfs", "-o", "size=64m", "small"]).arg(&data.0))
        .unwrap();
    let _disk = Mounted(data.0.clone());
    data.shell("mv ../full-disk-backup/artifacts .");
    let garbage = Filler::new(&data).random_blob(2_000_000);
    let settings = format!("{}\n[[node]]\nmac = '02:00:00:00:00:01'", webhook::settings("http"));
    let mut site = Site::new(data, &settings);
    let receiver = webhook::listen(&site);
    // These clients' files must not lie on the full disk.
    let mut outside = Site::new(elsewhere, "");
    let start = |site: &mut Site, outside: &Site| {
        let mut head = site.network.command("sh");
        let serve = format!(
            "exec {} serve >>{} 2>&1",
            rigboot_tests::program("rigboot").display(),
            outside.data.path("head.log").display()
        );
        site.start_head_as(head.args(["-c", &serve]));
    };
    start(&mut site, &outside);
    wait_until("room is set aside", || {
        fs::metadata(site.data.path("state/rigboot.db")).unwrap().len() > 8_000_000
    });

    let fill_to = |kilobytes| {
        site.data.shell(&format!(
            "fallocate -l $(($(df --output=avail . | tail -1) - {kilobytes}))K ballast-{kilobytes}"
        ))
    };
    fill_to(2000);
    let alert = webhook::receive(webhook::accept(&receiver), 200);
    assert_contains(alert["text"].as_str().unwrap(), "the head has only 2.0 MB of space left");
    assert_contains(&warnings(&site), "rigboot release gc");
    fill_to(0);
    wait_for_text("the head's disk is full", || warnings(&site));
    let metrics =
        "cd state; curl -sSf --noproxy '*' --unix-socket api.sock http://head/api/v1/metrics";
    assert_contains(&site.data.shell(metrics), "rigboot_head_fault{kind=\"disk_full\"} 1");

    site.kill_head();
    start(&mut site, &outside);
    // A clean stop must not give up the room, whether the disk is full then or fills up afterwards.
    for ballast in ["", "ballast-*"] {
        site.data.shell(&format!("rm -f {ballast}"));
        assert!(site.head.take().unwrap().stop().unwrap().success());
        site.data.shell("cat /dev/zero >>ballast-rest || true");
        start(&mut site, &outside);
    }
    std::mem::swap(&mut site.network, &mut outside.network);
    Rig::switch_on(&outside, 1, with_cards(&[])).wait_for_state(&site, "up");
    let backup = outside.data.path("backup.tar.zst");
    site.data.rigboot(&["backup", backup.to_str().unwrap()]);
    let restored = Data::empty("full-disk-restored");
    restored.rigboot(&["restore", backup.to_str().unwrap()]);
    site.data.rigboot(&["release", "gc"]);
    assert!(!site.data.layout().blobs().join(garbage.hash.to_string()).exists());
    wait_until("the disk is no longer full", || !warnings(&site).contains("is full"));
}

#[test]
fn the_head_waits_for_an_interface_and_serves_it_again_after_it_is_made_anew() {
    let settings = "[[network]]\ninterface = 'bond0'\n[[node]]\nmac = '02:00:00:00:00:01'\naddress = '10.79.0.5'";
    let site = Site::start_with_filler("late-interface", settings);
    wait_for_text("the head waits for bond0", || warnings(&site));
    assert_eq!(outputs_of(&mut site.command(&["check"])).code, Some(1));
    assert_eq!(SimulatedNode::join(&site, 9, &[]).address.to_string(), "10.77.0.10");

    let rack = Network::new(None).unwrap();
    for _ in 0..2 {
        rack.plug(&site.network, "bond0", Mac([2, 0, 0, 0, 1, 2])).unwrap();
        site.network.run("ip address add 10.79.0.1/24 dev bond0").unwrap();
        wait_until("the fault is over", || !warnings(&site).contains("bond0"));
        let node = SimulatedNode::join_on(&site, &rack, 1, &[]);
        assert_eq!(node.address.to_string(), "10.79.0.5");
        let mut curl = node.host.command("curl");
        assert_contains(
            &output_of(curl.args([
                "-s",
                "--noproxy",
                "*",
                "http://10.79.0.1:8470/boot/v1/scripts/ipxe/02-00-00-00-00-01",
            ]))
            .unwrap(),
            "rigboot.head=10.79.0.1",
        );
        site.network.run("ip link delete bond0").unwrap();
        wait_for_text("waits for bond0 to be up with the address 10.79.0.1/24", || warnings(&site));
    }
}

#[test]
fn nodes_boot_while_the_dashboards_port_is_taken_and_it_then_shows_the_other_faults() {
    let settings = "[[network]]\ninterface = 'bond0'";
    let mut site = Site::new(Data::with_filler("late-dashboard"), settings);
    let squatter = site.network.inside(|| TcpListener::bind("127.0.0.1:8473")).unwrap().unwrap();
    site.start_head();
    assert_contains(&warnings(&site), "the dashboard is closed");
    Rig::switch_on(&site, 1, with_cards(&[])).wait_for_state(&site, "up");
    drop(squatter);
    wait_until("the dashboard is open", || !warnings(&site).contains("the dashboard is closed"));

    let browser = Browser::open(&site.network, &site.data.0);
    browser.go_to(&format!("http://127.0.0.1:8473/#token={}", site.data.new_token(&["me"])));
    browser.wait_for_text("the head waits for bond0");
    browser.screenshot(&site.data.path("fault.png"));
}

#[test]
fn after_a_faulty_edit_and_a_power_cut_the_head_starts_with_its_last_good_configuration() {
    let good = "[[node]]\nmac = '02:00:00:00:00:01'\nname = 'kept'";
    let mut site = Site::new(Data::with_filler("last-good"), good);
    site.data.write("config/files/all/etc/private", "x");
    site.data.shell("chmod 600 config/files/all/etc/private");
    site.start_head();
    wait_until("a copy is kept", || site.data.layout().last_good_config().exists());
    let file = "config/rigboot.toml";
    for (broken, fault) in [
        ("[[network]\n", "rigboot.toml:1"),
        ("", "is missing or empty"),
        (
            "[[network]]\ninterface = 'lab0'\nrange = '10.7.0.5-10.7.0.9'",
            "10.7.0.5 is no host address",
        ),
    ] {
        site.kill_head();
        site.data.write(file, broken);
        site.start_head();
        site.wait_for_log("the head has started with its last good configuration");
        assert_contains(&warnings(&site), fault);
        let node = SimulatedNode::join(&site, 1, &[]);
        assert_contains(&node.identity(Default::default()), "kept");
        assert_contains(&site.data.rigboot(&["node", "show", "kept"]), "private file /etc/private");
    }
    site.configure(&good.replace("kept", "mended"));
    wait_for_text("mended", || site.data.rigboot(&["node", "list"]));
    assert!(!warnings(&site).contains("last good"));
}

#[test]
fn a_clock_that_jumps_either_way_holds_no_boot_stalls_none_and_delays_no_proof() {
    let settings = format!("[health]\nboots_per_hour = 2\nstall_seconds = 600\n{QUICK_PROOFS}");
    let mut site = Site::new(Data::with_filler("clock"), &settings);
    let offset = site.data.write("offset", "+0");
    let start = |site: &mut Site| {
        let mut head = site.command(&["serve"]);
        head.env("LD_PRELOAD", "/usr/lib/x86_64-linux-gnu/faketime/libfaketimeMT.so.1");
        head.env("FAKETIME_TIMESTAMP_FILE", &offset).env("FAKETIME_NO_CACHE", "1");
        site.start_head_as(head.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").env("NO_FAKE_STAT", "1"));
    };
    start(&mut site);
    let set_clock =
        |days: i32| rigboot_delivery::files::replace(&offset, 0o644, format!("{days:+}d")).unwrap();
    let node = SimulatedNode::join(&site, 1, &[]);
    let start_kernel = || {
        let report = BootReport {
            events: vec![BootEvent::new(Stage::Kernel, StageOutcome::Reached, "")],
            ..Default::default()
        };
        node.curl(
            &["--json", &serde_json::to_string(&report).unwrap()],
            &wire::early_report_path(node.begin_boot().boot),
        );
    };
    for days in [30, 60, 90] {
        start_kernel();
        set_clock(days);
        assert_eq!(site.node(node.mac)["state"], "booting");
    }
    let rig = Rig::switch_on(&site, 2, with_cards(&[]));
    let proofs = |node: &serde_json::Value| node["proofs"].as_array().map_or(0, Vec::len);
    let before = proofs(&rig.wait_for_state(&site, "up"));

    set_clock(-4000);
    start_kernel();
    assert_eq!(site.node(node.mac)["state"], "booting");
    site.kill_head();
    start(&mut site);
    rig.wait_for(&site, |node| proofs(node) > before);
}
