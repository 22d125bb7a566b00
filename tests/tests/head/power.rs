//! Waking, outlets, recovery and boot loops.

use std::net::UdpSocket;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use rigboot_formats::Mac;
use rigboot_formats::clock::unix_ms;
use rigboot_formats::wire::{self, Inventory};
use rigboot_lab::{Network, Process};
use rigboot_spool::Spool;
use rigboot_spool::cluster::{Occupancy, SlurmReport};
use rigboot_tests::agent::{QUICK_PROOFS, Rig};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::{
    Data, Site, TIMEOUT, assert_contains, project_file, wait_for_text, wait_until,
};

/// A machine on the head's network that hears Wake-on-LAN packets.
struct WakeListener {
    socket: UdpSocket,
    _host: Network,
}

impl WakeListener {
    fn start(site: &Site) -> Self {
        let host = site.client_host();
        let socket = host.inside(|| UdpSocket::bind("0.0.0.0:9")).unwrap().unwrap();
        socket.set_read_timeout(Some(TIMEOUT / 5)).unwrap();
        Self { socket, _host: host }
    }

    /// Returns the number of the next node to be woken, apart from these. The head repeats its
    /// packets, so a test lists the nodes that it has heard of already.
    fn next_other_than(&self, heard: &[u8]) -> u8 {
        let mut packet = [0; 200];
        loop {
            assert_eq!(self.socket.recv(&mut packet).expect("nothing is woken"), 102);
            let number = packet[11];
            assert_eq!(
                packet[..102],
                [&[0xff; 6][..], &[2, 0, 0, 0, 0, number].repeat(16)].concat()
            );
            if !heard.contains(&number) {
                return number;
            }
        }
    }
}

/// Starts a head whose nodes `rig1` to `rig5` have outlets on the example's PDU.
fn start_with_outlets(name: &str) -> Site {
    let node = |n| {
        format!(
            "[[node]]\nmac = '02:00:00:00:00:0{n}'\nname = 'rig{n}'\noutlet = '127.0.0.1:{n}'\n"
        )
    };
    let nodes: String = (1..=5).map(node).collect();
    let power =
        "[power]\nhook = 'pdu.sh'\nstagger_ms = 1000\nrecover_seconds = 5\npost_seconds = 5";
    let site = Site::start_with_filler(
        name,
        &format!("allow_other_dhcp = true\n{power}\n{nodes}{QUICK_PROOFS}"),
    );
    let hook = format!(
        "#!/bin/sh\nexport OFF_SECONDS=0 no_proxy=127.0.0.1\nexec {:?} \"$@\"",
        project_file("examples/pdu-hook.sh")
    );
    site.data.write("config/pdu.sh", hook);
    site.data.shell("chmod +x config/pdu.sh");
    site
}

fn start_pdu(site: &Site) -> Process {
    site.data.write("pdu/cm", "");
    let mut httpd = site.network.command("busybox");
    httpd.args(["httpd", "-f", "-vv", "-p", "127.0.0.1:80", "-h"]).arg(site.data.path("pdu"));
    Process::start(&mut httpd, &site.data.path("pdu.log")).unwrap()
}

fn boot_rig(site: &Site, number: u8) -> Rig {
    let rig = Rig::switch_on(site, number, Inventory::default());
    rig.wait_for_state(site, "up");
    rig
}

fn cut_power(site: &Site, rig: Rig) {
    let mac = rig.mac;
    drop(rig);
    wait_until("the node is offline", || site.node(mac)["state"] == "offline");
}

fn power_off(site: &Site, rig: &Rig) {
    assert_contains(
        &site.data.rigboot(&["node", "poweroff", &rig.mac.to_string()]),
        ": told to power off",
    );
    rig.wait_for_state(site, "off");
}

#[test]
fn after_a_power_cut_the_missing_are_woken_and_then_cycled_unless_they_answer_or_are_meant_to_be_off()
 {
    let mut site = start_with_outlets("recovery");
    let pdu = start_pdu(&site);
    let [dead, _survivor, off] = [1, 2, 3].map(|number| boot_rig(&site, number));
    let without_agent = SimulatedNode::join(&site, 4, &[]);
    let boot = without_agent.begin_boot();
    without_agent.block_on(async {
        let report =
            serde_json::json!({"events": [{"stage": "ready", "outcome": "reached", "detail": ""}]});
        let head = without_agent.register(&boot, Inventory::default()).await;
        head.post::<serde_json::Value>(wire::REPORT_PATH, &report).await.unwrap();
    });
    power_off(&site, &off);
    cut_power(&site, dead);
    site.kill_head();
    let listener = WakeListener::start(&site);
    site.start_head();

    let first = listener.next_other_than(&[]);
    let mut woken = [first, listener.next_other_than(&[first])];
    woken.sort_unstable();
    assert_eq!(woken, [1, 4]);
    // Cycling is the second step of a recovery, so any node that was due has been woken by now.
    site.wait_for_log("rig1: cycled its outlet");
    site.wait_for_log("rig4: its outlet is left alone");
    assert_contains(&pdu.log(), "url:/cm");
    let log = site.head_log();
    assert_contains(&log, "rig1: sent");
    for line in ["rig2: sent", "rig3: sent", "rig5: sent", "rig4: cycled"] {
        assert!(!log.contains(line), "{line} in {log}");
    }
}

#[test]
fn a_hook_that_fails_is_reported() {
    let site = start_with_outlets("no-pdu");
    site.data.rigboot(&["node", "cycle", "rig5"]);
    site.wait_for_log("rig5: cannot cycle it: the hook failed");
}

#[test]
fn a_reboot_reaches_the_connected_nodes_and_names_the_others() {
    let site = start_with_outlets("reboot");
    let [dead, survivor] = [1, 2].map(|number| boot_rig(&site, number));
    cut_power(&site, dead);
    assert_contains(
        &site.data.refusal(&["node", "reboot", "rig[1-2]"]),
        "rig1: it is not connected; wake it",
    );
    survivor.wait_for(&site, |node| node["other_boots"][0].is_object());
}

/// Reports in Slurm's place that it has drained a node, until it is dropped.
pub struct SlurmStandIn {
    busy: Sender<bool>,
}

impl SlurmStandIn {
    /// The node starts with a job.
    fn start(site: &Site, node: &str) -> Self {
        let (spool, node) = (Spool::in_data_dir(site.data.layout()), node.to_owned());
        let report = move |busy| {
            let occupancy = Occupancy { busy, drained: true, ..Occupancy::default() };
            spool.put_slurm_report(&SlurmReport {
                format: Default::default(),
                written_ms: unix_ms(),
                // The report answers whichever list of members the head writes.
                roll_ms: 1 << 50,
                nodes: [(node.clone(), occupancy)].into(),
            })
        };
        report(true).unwrap();
        let (sender, changes) = channel();
        std::thread::spawn(move || {
            let mut busy = true;
            loop {
                match changes.recv_timeout(Duration::from_secs(10)) {
                    Ok(changed) => busy = changed,
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                report(busy).unwrap();
            }
        });
        Self { busy: sender }
    }

    fn end_the_job(&self) {
        self.busy.send(false).unwrap();
    }
}

/// Gives the node a Slurm job. A head reads Slurm's report as it starts, so this needs no wait.
#[must_use]
pub fn restart_with_a_job_on(site: &mut Site, node: &str) -> SlurmStandIn {
    site.release_empty_slurm_plugin();
    site.kill_head();
    let slurm = SlurmStandIn::start(site, node);
    site.start_head();
    slurm
}

#[test]
fn a_reboot_waits_for_slurm_jobs_across_a_restart_of_the_head_but_not_across_a_restore() {
    let mut site = start_with_outlets("reboot-waits");
    let [busy, idle] = [1, 2].map(|number| boot_rig(&site, number));
    let slurm = restart_with_a_job_on(&mut site, "rig1");
    busy.wait_for_state(&site, "up");
    idle.wait_for_state(&site, "up");
    site.data.rigboot(&["node", "poweroff", "rig1"]);
    assert_eq!(site.data.rigboot(&["node", "cancel", "--all"]), "rig1: called off\n");
    assert_eq!(site.data.rigboot(&["node", "pending"]), "no order is waiting\n");
    assert_eq!(
        site.data.rigboot(&["node", "reboot", "rig[1-2]"]),
        "rig2: told to reboot\nrig1: the head drains it, and waits for its Slurm jobs to end\n"
    );
    idle.wait_for(&site, |node| node["other_boots"][0].is_object() && node["state"] == "up");

    let backup = site.data.path("backup").display().to_string();
    site.data.rigboot(&["backup", &backup]);
    let messages = Data::empty("reboot-waits-restored").messages(&["restore", &backup]);
    assert_contains(&messages, "1 waiting reboots, power-offs or power cycles are called off");

    site.kill_head();
    site.start_head();
    assert!(busy.wait_for_state(&site, "up")["other_boots"][0].is_null());
    assert_contains(&site.data.rigboot(&["node", "pending"]), "its Slurm jobs to end");
    assert_contains(&site.data.messages(&["node", "list"]), "rig1: `node reboot` waits for its");
    slurm.end_the_job();
    busy.wait_for(&site, |node| node["other_boots"][0].is_object() && node["state"] == "up");
}

#[test]
fn waking_takes_back_an_order_to_power_off() {
    let site = start_with_outlets("wake");
    let listener = WakeListener::start(&site);
    let off = boot_rig(&site, 3);
    power_off(&site, &off);
    assert_contains(
        &site.data.rigboot(&["node", "wake", "--state", "off,unseen"]),
        "rig[1-5]: queued",
    );
    let mut woken = Vec::new();
    while woken.len() < 5 {
        woken.push(listener.next_other_than(&woken));
    }
    off.wait_for_state(&site, "rebooting");
}

#[test]
fn the_second_node_of_a_subnet_waits_out_the_stagger() {
    let settings = |stagger_ms: u32| {
        let node = |(number, address): (u8, &str)| {
            format!(
                "[[node]]\nmac = '02:00:00:00:00:0{number}'\nname = 'rig{number}'\naddress = '{address}'\n"
            )
        };
        let nodes = [(1, "10.77.0.5"), (2, "10.77.0.6"), (3, "10.79.0.5")].map(node).concat();
        format!(
            "allow_other_dhcp = true\n[[network]]\ninterface = 'second'\nallow_other_dhcp = true
            [power]\nstagger_ms = {stagger_ms}\n{nodes}"
        )
    };
    let mut site = Site::new(Data::with_filler("stagger"), &settings(600_000));
    let second = Network::new(None).unwrap();
    second.plug(&site.network, "second", Mac([2, 0, 0, 0, 1, 2])).unwrap();
    site.network.run("ip address add 10.79.0.1/24 dev second").unwrap();
    let listener = WakeListener::start(&site);
    site.start_head();

    // One command would send both orders at once, and either could be the first.
    site.data.rigboot(&["node", "wake", "rig1"]);
    site.data.rigboot(&["node", "wake", "rig2"]);
    assert_eq!(listener.next_other_than(&[]), 1);
    // Each subnet has its own pace. The head gets to this later order only by passing over rig2's.
    site.data.rigboot(&["node", "wake", "rig3"]);
    site.wait_for_log("rig3: sent Wake-on-LAN");
    assert!(!site.head_log().contains("rig2: sent"), "{}", site.head_log());

    site.configure(&settings(0));
    assert_eq!(listener.next_other_than(&[1]), 2);
    site.wait_for_log("rig2: sent Wake-on-LAN");
}

#[test]
fn a_node_that_keeps_booting_is_held_until_it_is_told_to_reboot() {
    let site = Site::start_with_filler(
        "boot-loop",
        "allow_other_dhcp = true\n[health]\nboots_per_hour = 2",
    );
    let node = SimulatedNode::join(&site, 1, &[]);
    for _ in 0..2 {
        let report = r#"{"events": [{"stage": "kernel", "outcome": "reached", "detail": ""}]}"#;
        node.curl(&["--json", report], &wire::early_report_path(node.begin_boot().boot));
    }
    assert_contains(&node.script(), "cannot boot yet");
    wait_for_text("it has booted 2 times within an hour", || site.data.rigboot(&["node", "list"]));
    site.data.rigboot(&["node", "reboot", &node.mac.to_string()]);
    assert_contains(&node.script(), "\nkernel ");
}

#[test]
fn a_loader_that_cannot_start_its_kernel_is_rebooted_once_the_release_has_changed() {
    let site = Site::start_with_filler("loader-error", "allow_other_dhcp = true");
    let node = SimulatedNode::join(&site, 1, &[]);
    let boot = node.begin_boot().boot;
    let answer = || node.curl(&[], &format!("/boot/v1/boots/{boot}/loader-error/1"));
    assert_eq!(answer(), "#!ipxe\n");
    site.data.rigboot(&["release", "create", "--no-plugins", "--promote"]);
    assert_eq!(answer(), "#!ipxe\nreboot\n");
}
