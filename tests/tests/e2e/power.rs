//! Waking, outlets, recovery and boot loops.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use rigboot_formats::wire::{self, Inventory};
use rigboot_lab::Process;
use rigboot_tests::{PATIENCE, Site, assert_contains, eventually, project_file};

use rigboot_tests::agent::{QUICK_PROOFS, Rig, register};
use rigboot_tests::stand_in::{StandIn, begin_boot, play};

/// The last byte of the MAC that the next magic packet is for.
fn next_woken(socket: &UdpSocket, other_than: u8) -> u8 {
    let mut packet = [0; 200];
    loop {
        assert_eq!(socket.recv(&mut packet).expect("nothing is woken"), 102);
        assert_eq!(
            packet[..102],
            [&[0xff; 6][..], &[2, 0, 0, 0, 0, packet[11]].repeat(16)].concat()
        );
        if packet[11] != other_than {
            return packet[11];
        }
    }
}

#[test]
fn after_a_power_cut_the_missing_are_woken_in_turn_and_then_cycled_unless_they_answer_or_are_meant_to_be_off()
 {
    let node = |n| {
        format!(
            "[[node]]\nmac = '02:00:00:00:00:0{n}'\nname = 'rig{n}'\noutlet = '127.0.0.1:{n}'\n"
        )
    };
    let power = "[power]\nhook = 'pdu.sh'\nstagger_ms = 1000\nrecover_seconds = 5";
    let mut site = Site::start(
        "power",
        &format!(
            "allow_other_dhcp = true\n{power}\n{}{QUICK_PROOFS}",
            (1..=5).map(node).collect::<String>()
        ),
    );
    let hook = format!(
        "#!/bin/sh\nexport OFF_SECONDS=0 no_proxy=127.0.0.1\nexec {:?} \"$@\"",
        project_file("examples/pdu-hook.sh")
    );
    site.data.write("config/pdu.sh", hook);
    site.data.shell("chmod +x config/pdu.sh; mkdir pdu; touch pdu/cm");
    let listener = site.crowd_host();
    let socket = listener.inside(|| UdpSocket::bind("0.0.0.0:9")).unwrap().unwrap();
    socket.set_read_timeout(Some(PATIENCE / 5)).unwrap();

    let [dead, survivor, off] =
        [1, 2, 3].map(|number| Rig::switch_on(&site, number, Inventory::default()));
    let without_agent = StandIn::join(&site, 4, &[]);
    let boot = begin_boot(&without_agent);
    play(&without_agent, async {
        let report =
            serde_json::json!({"events": [{"stage": "ready", "outcome": "reached", "detail": ""}]});
        let head = register(&without_agent, &boot, Inventory::default()).await;
        head.post::<serde_json::Value>(wire::REPORT_PATH, &report).await.unwrap();
    });
    [&dead, &survivor, &off].iter().for_each(|rig| drop(rig.wait_for_state(&site, "up")));
    assert_contains(&site.data.rigboot(&["node", "poweroff", "rig3"]), "rig3: told to power off");
    off.wait_for_state(&site, "off");

    let mac = dead.mac;
    drop(dead);
    eventually(PATIENCE, || (site.node(mac)["state"] == "offline").then_some(())).unwrap();
    site.kill_head();
    socket.set_nonblocking(true).unwrap();
    while socket.recv(&mut [0; 200]).is_ok() {}
    socket.set_nonblocking(false).unwrap();
    site.start_head();
    let mut httpd = site.network.command("busybox");
    let pdu = Process::start(
        httpd.args(["httpd", "-f", "-vv", "-p", "127.0.0.1:80", "-h"]).arg(site.data.path("pdu")),
        &site.data.path("pdu.log"),
    )
    .unwrap();
    let first = next_woken(&socket, 0);
    assert_eq!(
        [first, next_woken(&socket, first)].iter().product::<u8>(),
        4,
        "rig1 and rig4 are woken"
    );
    site.wait_for_log("rig1: cycled its outlet");
    site.wait_for_log("rig4: its outlet is left alone");
    assert_contains(&pdu.log(), "url:/cm");
    let log = site.head.as_ref().unwrap().log();
    assert!(
        ["rig2: sent", "rig3: sent", "rig5: sent", "rig4: cycled"]
            .iter()
            .all(|line| !log.contains(line)),
        "{log}"
    );

    drop(pdu);
    site.data.rigboot(&["node", "cycle", "rig5"]);
    site.wait_for_log("rig5: cannot cycle it: the hook failed");
    assert_contains(
        &site.data.refusal(&["node", "reboot", "rig[1-2]"]),
        "rig1: it is not connected; wake it",
    );
    survivor.wait_for(&site, |node| node["other_boots"][0].is_object());

    // A pause can only come out longer on a busy machine.
    let asked = Instant::now();
    assert_contains(
        &site.data.rigboot(&["node", "wake", "--state", "off,unseen"]),
        "rig[3,5]: queued",
    );
    let mut asleep = vec![3, 5];
    while !asleep.is_empty() {
        let woken = next_woken(&socket, 0);
        asleep.retain(|&number| number != woken);
    }
    assert!(asked.elapsed() >= Duration::from_secs(1));
    off.wait_for_state(&site, "rebooting");
}

#[test]
fn a_node_that_keeps_booting_is_held_until_it_is_told_to_reboot() {
    let site = Site::start("boot-loop", "allow_other_dhcp = true\n[health]\nboots_per_hour = 2");
    let node = StandIn::join(&site, 1, &[]);
    for _ in 0..2 {
        let report = r#"{"events": [{"stage": "kernel", "outcome": "reached", "detail": ""}]}"#;
        node.curl(&["--json", report], &wire::early_report_path(begin_boot(&node).boot));
    }
    assert_contains(&node.script(), "cannot boot yet");
    eventually(PATIENCE, || {
        site.data
            .rigboot(&["node", "list"])
            .contains("it has booted 2 times within an hour")
            .then_some(())
    })
    .unwrap();
    site.data.rigboot(&["node", "reboot", &node.mac.to_string()]);
    let boot = begin_boot(&node).boot;

    // A loader that cannot start its kernel is sent back once the release has changed.
    let answer = || node.curl(&[], &format!("/boot/v1/boots/{boot}/loader-error/1"));
    assert_eq!(answer(), "#!ipxe\n");
    site.data.rigboot(&["release", "create", "--no-plugins", "--promote"]);
    assert_eq!(answer(), "#!ipxe\nreboot\n");
}
