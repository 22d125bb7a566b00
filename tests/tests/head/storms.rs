//! The head under load, and killed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream, UdpSocket};
use std::ops::Range;
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use rigboot_formats::image::Image;
use rigboot_formats::wire;
use rigboot_lab::Network;
use rigboot_tests::filler::Filler;
use rigboot_tests::load::{self, LeaseProgress};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::{
    Data, HEAD_ADDRESS, Site, TIMEOUT, assert_contains, eventually, program, wait_until,
};

const RANGE: &str = "range = '10.77.32.0-10.77.250.0'";

fn lease(host: &Network, clients: Range<u32>, at_once: usize) -> BTreeMap<u32, Ipv4Addr> {
    let started = Instant::now();
    host.inside(|| load::lease(clients, at_once, |_| started.elapsed() > TIMEOUT)).unwrap()
}

#[test]
fn killing_the_head_in_a_storm_loses_no_lease_and_gives_no_address_twice() {
    let mut site = Site::start_with_filler("killed", RANGE);
    let host = site.relay_host();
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
    assert_eq!(lease(&site.relay_host(), 0..20, 1).len(), 20);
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
fn a_flood_of_strangers_keeps_no_known_node_waiting_and_leaves_little_behind() {
    let settings = format!("{RANGE}\nknown_only = true\n[[node]]\nmac = '02:00:00:00:00:01'");
    let site = Site::start_with_filler("strangers", &settings);
    let host = site.relay_host();
    let is_listed = |client| !site.node(load::mac(client)).is_null();
    host.inside(|| load::flood(0..6000)).unwrap();
    let known = SimulatedNode::firmware(&site, 1, "PXEClient", 0);
    assert_eq!(known.address.to_string(), load::POOL[0], "no stranger has had an address");
    wait_until("the first wave is on record", || is_listed(5999));
    assert!(is_listed(0));

    host.inside(|| load::flood(6000..12_000)).unwrap();
    wait_until("the first strangers are forgotten", || is_listed(11_999) && !is_listed(0));
    assert!(fs::read_dir(site.data.path("state/logs")).unwrap().count() <= 8193);
    assert!(site.data.path("state/logs/02-00-00-00-00-01").exists());
    assert_contains(&known.script(), "kernel --name vmlinuz");
}

#[test]
fn clients_that_read_slowly_do_not_hold_back_a_fast_one() {
    let data = Data::with_filler("slow-clients");
    let mut filler = Filler::new(&data);
    let kernel = filler.random_blob(12_000_000);
    let image: Image = serde_json::from_value(data.manifest("images/default")).unwrap();
    filler.add_image(&Image { kernel, ..image });
    let mut site = Site::new(data, "");
    site.start_head();
    let (host, path) = (site.client_host(), wire::blob_path(kernel.hash));
    let request = format!("GET {path} HTTP/1.1\r\nHost: head\r\n\r\n");
    let connect = |_| {
        let mut stream = TcpStream::connect((HEAD_ADDRESS, 8470)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream.set_nonblocking(true).unwrap();
        stream
    };
    let mut slow = host.inside(|| Vec::from_iter((0..40).map(connect))).unwrap();
    let mut most_read = 0;
    std::thread::scope(|scope| {
        let mut fast = None;
        // Each round lets a slow client read 20 kB, which makes 200 kB a second.
        while fast.as_ref().is_none_or(|fast: &ScopedJoinHandle<'_, _>| !fast.is_finished()) {
            most_read +=
                slow.iter_mut().flat_map(|own| own.read(&mut [0; 20_000])).max().unwrap_or(0);
            if most_read > 300_000 && fast.is_none() {
                fast = Some(
                    scope.spawn(|| host.inside(|| load::fetch_by_http(1, &path, kernel.size))),
                );
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        assert_eq!(fast.unwrap().join().unwrap().unwrap(), 1);
    });
    assert!(
        most_read < 3_000_000,
        "the fast client waited while a slow one read {most_read} bytes"
    );
}

#[test]
fn a_thousand_transfers_finish_beside_junk_and_idle_connections() {
    let site = Site::start_with_filler("many-transfers", RANGE);
    let host = site.relay_host();
    let loader = site.data.loader("undionly.kpxe");
    let storm = || {
        let _idle =
            Vec::from_iter((0..100).map(|_| TcpStream::connect((HEAD_ADDRESS, 8470)).unwrap()));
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
