//! The head under load, killed, and out of disk.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::ops::Range;
use std::process::Command;
use std::time::{Duration, Instant};

use rigboot_lab::{Network, output_of};
use rigboot_tests::{Data, HEAD_ADDRESS, PATIENCE, Site, assert_contains, crowd, peers, program};

const RANGE: &str = "range = '10.77.1.0-10.77.99.0'";

fn lease(
    host: &Network,
    clients: Range<u32>,
    at_once: usize,
    patience: Duration,
) -> BTreeMap<u32, Ipv4Addr> {
    let started = Instant::now();
    host.inside(|| crowd::lease(clients, at_once, |_| started.elapsed() > patience)).unwrap()
}

#[test]
fn killing_the_head_in_a_storm_loses_no_lease_and_gives_no_address_twice() {
    let mut site = Site::start("killed", RANGE);
    let host = site.crowd_host();
    let mut promised = BTreeMap::new();
    for (round, kill_after) in [(1, 1), (2, 377), (3, 1500)] {
        let mut killed_at = None;
        let give_up = |leased| {
            if leased >= kill_after && killed_at.is_none() {
                site.kill_head();
                killed_at = Some(Instant::now());
            }
            killed_at.is_some_and(|then| then.elapsed() > Duration::from_millis(300))
        };
        promised.extend(
            host.inside(|| crowd::lease(round * 2000..round * 2000 + 2000, 64, give_up)).unwrap(),
        );
        site.start_head();
    }
    // Newcomers go first, and would take any address that the head had forgotten.
    let everyone = lease(&host, 0..8000, 64, PATIENCE);
    assert_eq!(BTreeSet::from_iter(everyone.values()).len(), 8000);
    assert!(
        promised.len() >= 1878
            && promised.iter().all(|(client, address)| everyone[client] == *address)
    );
}

#[test]
fn every_ack_follows_a_sync() {
    let mut site = Site::new(Data::new("synced"), RANGE);
    let trace = site.data.path("trace");
    let mut strace = site.network.command("strace");
    strace.args(["-f", "-xx", "-s", "243", "-e", "trace=fsync,fdatasync,sendto", "-o"]).arg(&trace);
    site.start_head_as(
        strace.args(["setpriv", "--pdeathsig", "KILL"]).arg(program("rigboot")).arg("serve"),
    );
    assert_eq!(lease(&site.crowd_host(), 0..20, 1, PATIENCE).len(), 20);
    let step = |line: &str| match line {
        _ if line.contains(r#"\x35\x01\x02""#) => Some('O'),
        _ if line.contains(r#"\x35\x01\x05""#) => Some('A'),
        _ => (line.contains("sync") && line.ends_with("= 0")).then_some('s'),
    };
    let steps: String = fs::read_to_string(trace).unwrap().lines().filter_map(step).collect();
    assert!(
        steps.matches("sA").count() >= 20 && !steps.contains("OA") && !steps.contains("AA"),
        "{steps}"
    );
}

#[test]
fn a_full_disk_stops_the_acks_until_there_is_room() {
    struct Mounted(std::path::PathBuf);
    impl Drop for Mounted {
        fn drop(&mut self) {
            let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
        }
    }
    let mut site = Site::new(Data::new("full-disk"), RANGE);
    let state = Mounted(site.data.path("state"));
    fs::create_dir(&state.0).unwrap();
    output_of(Command::new("mount").args(["-t", "tmpfs", "-o", "size=8m", "small"]).arg(&state.0))
        .unwrap();
    site.start_head();
    let host = site.crowd_host();
    assert!(fs::write(state.0.join("ballast"), vec![1; 9 << 20]).is_err());

    assert_eq!(lease(&host, 0..50, 8, Duration::from_secs(3)).len(), 0);
    site.wait_for_log("database or disk is full");
    site.data.rigboot(&["node", "list"]);
    fs::remove_file(state.0.join("ballast")).unwrap();
    assert_eq!(lease(&host, 0..50, 8, PATIENCE).len(), 50);
}

#[test]
fn a_thousand_transfers_finish_beside_junk_and_idle_connections_and_real_clients_lease() {
    let site = Site::start("crowded", RANGE);
    let host = site.crowd_host();
    let loader = fs::read(
        site.data.blob_path(&site.data.manifest("images/default")["loaders"]["undionly.kpxe"]),
    )
    .unwrap();
    let storm = || {
        let _idle = Vec::from_iter(
            (0..100).map(|_| std::net::TcpStream::connect((HEAD_ADDRESS, 8470)).unwrap()),
        );
        let (junk, mut random) =
            (UdpSocket::bind("0.0.0.0:0").unwrap(), fastrand::Rng::with_seed(1));
        for port in [67, 69, 514, 4011, 8472].repeat(200) {
            let packet = Vec::from_iter((0..random.usize(..600)).map(|_| random.u8(..7)));
            junk.send_to(&packet, (HEAD_ADDRESS, port)).unwrap();
        }
        crowd::fetch_by_tftp(1000, "undionly.kpxe", &loader)
    };
    assert_eq!(host.inside(storm).unwrap(), 1000);

    let perfdhcp = output_of(&mut peers::command(
        &host,
        &format!("perfdhcp -4 -l eth0 -R 200 --scenario avalanche {HEAD_ADDRESS}"),
    ));
    assert_contains(&perfdhcp.unwrap(), "to provision 200 clients");
    let dhclient = "timeout 5 dhclient -d -1 -sf /bin/true -lf /dev/null --no-pid eth0";
    let output = peers::command(&site.neighbour("02:00:00:00:00:09".parse().unwrap()), dhclient)
        .output()
        .unwrap();
    assert_contains(&String::from_utf8_lossy(&output.stderr), "bound to 10.77.1.");
}
