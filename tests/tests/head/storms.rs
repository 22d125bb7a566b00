//! The head under load, killed, and out of disk.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::ops::Range;
use std::process::Command;
use std::time::Instant;

use rigboot_formats::command::output_of;
use rigboot_lab::Network;
use rigboot_tests::load::{self, LeaseProgress};
use rigboot_tests::{Data, HEAD_ADDRESS, Site, TIMEOUT, eventually, program};

const RANGE: &str = "range = '10.77.1.0-10.77.99.0'";

fn lease(host: &Network, clients: Range<u32>, at_once: usize) -> BTreeMap<u32, Ipv4Addr> {
    let started = Instant::now();
    host.inside(|| load::lease(clients, at_once, |_| started.elapsed() > TIMEOUT)).unwrap()
}

#[test]
fn killing_the_head_in_a_storm_loses_no_lease_and_gives_no_address_twice() {
    let mut site = Site::start_with_filler("killed", RANGE);
    let host = site.client_host();
    let mut promised = BTreeMap::new();
    for (round, kill_after) in [(1, 1), (2, 377), (3, 1500)] {
        let mut is_killed = false;
        let give_up = |progress: LeaseProgress| {
            if is_killed {
                return progress.is_drained;
            }
            if progress.leased >= kill_after {
                site.kill_head();
                is_killed = true;
            }
            false
        };
        promised.extend(
            host.inside(|| load::lease(round * 2000..round * 2000 + 2000, 64, give_up)).unwrap(),
        );
        site.start_head();
    }
    // Newcomers go first, and would take any address that the head had forgotten.
    let everyone = lease(&host, 0..8000, 64);
    assert_eq!(BTreeSet::from_iter(everyone.values()).len(), 8000);
    assert!(promised.len() >= 1878, "{}", promised.len());
    for (client, address) in promised {
        assert_eq!(everyone[&client], address);
    }
}

#[test]
fn every_ack_follows_a_sync() {
    let mut site = Site::new(Data::with_filler("synced"), RANGE);
    let trace = site.data.path("trace");
    let mut strace = site.network.command("strace");
    strace.args(["-f", "-xx", "-s", "243", "-e", "trace=fsync,fdatasync,sendto", "-o"]).arg(&trace);
    site.start_head_as(
        strace.args(["setpriv", "--pdeathsig", "KILL"]).arg(program("rigboot")).arg("serve"),
    );
    assert_eq!(lease(&site.client_host(), 0..20, 1).len(), 20);
    // The steps are an OFFER (O), an ACK (A) and a finished sync (s).
    let step = |line: &str| match line {
        _ if line.contains(r#"\x35\x01\x02""#) => Some('O'),
        _ if line.contains(r#"\x35\x01\x05""#) => Some('A'),
        _ => (line.contains("sync") && line.ends_with("= 0")).then_some('s'),
    };
    let read_steps =
        || fs::read_to_string(&trace).unwrap().lines().filter_map(step).collect::<String>();
    // strace may write the last line after the client has got that ACK.
    let complete = eventually(TIMEOUT / 10, || {
        Some(read_steps()).filter(|steps| steps.matches("sA").count() >= 20)
    });
    let steps = complete.unwrap_or_else(|| panic!("{}", read_steps()));
    assert!(!steps.contains("OA") && !steps.contains("AA"), "{steps}");
}

#[test]
fn a_full_disk_stops_the_acks_until_there_is_room() {
    struct Mounted(std::path::PathBuf);
    impl Drop for Mounted {
        fn drop(&mut self) {
            let _ = output_of(Command::new("umount").arg("--lazy").arg(&self.0));
        }
    }
    let mut site = Site::new(Data::with_filler("full-disk"), RANGE);
    let state = Mounted(site.data.path("state"));
    fs::create_dir(&state.0).unwrap();
    output_of(Command::new("mount").args(["-t", "tmpfs", "-o", "size=8m", "small"]).arg(&state.0))
        .unwrap();
    site.start_head();
    let host = site.client_host();
    assert!(fs::write(state.0.join("ballast"), vec![1; 9 << 20]).is_err());

    // The head has had its chance once its write has failed and each client has started over twice.
    let started = Instant::now();
    let give_up = |progress: LeaseProgress| {
        assert!(started.elapsed() < TIMEOUT, "{}", site.head_log());
        progress.resent >= 2 * 8 && site.head_log().contains("database or disk is full")
    };
    assert_eq!(host.inside(|| load::lease(0..50, 8, give_up)).unwrap().len(), 0);
    site.data.rigboot(&["node", "list"]);
    fs::remove_file(state.0.join("ballast")).unwrap();
    assert_eq!(lease(&host, 0..50, 8).len(), 50);
}

#[test]
fn a_thousand_transfers_finish_beside_junk_and_idle_connections() {
    let site = Site::start_with_filler("many-transfers", RANGE);
    let host = site.client_host();
    let loader = site.data.loader("undionly.kpxe");
    let storm = || {
        let _idle = Vec::from_iter(
            (0..100).map(|_| std::net::TcpStream::connect((HEAD_ADDRESS, 8470)).unwrap()),
        );
        let junk = UdpSocket::bind("0.0.0.0:0").unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for port in [67, 69, 514, 4011, 8472].repeat(200) {
            let packet = Vec::from_iter((0..random.usize(..600)).map(|_| random.u8(..7)));
            junk.send_to(&packet, (HEAD_ADDRESS, port)).unwrap();
        }
        load::fetch_by_tftp(1000, "undionly.kpxe", &loader)
    };
    assert_eq!(host.inside(storm).unwrap(), 1000);

    assert_eq!(lease(&host, 0..200, 64).len(), 200, "DHCP still answers after the junk");
}
