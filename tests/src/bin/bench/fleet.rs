//! The head with 5,000 simulated nodes, and with ten times as many.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rigboot_formats::Mac;
use rigboot_lab::Process;
use rigboot_tests::{Site, debian, load};
use serde_json::Value;

use crate::fleet_node::{EVENTS, Node};
use crate::table::{Table, median};
use crate::usage::{cpu_seconds, kilobytes};

const SIZES: [u32; 2] = [5000, 50_000];
const SETTINGS: &str = "range = '10.77.32.0-10.77.250.0'\nallow_other_dhcp = true";
const BOOTING_AT_ONCE: usize = 240;
/// This covers three heartbeats and one reading of every node.
const IDLE_TIME: Duration = Duration::from_secs(60);
const SETTLING_TIME: Duration = Duration::from_secs(15);
const SPARE_FILES: u64 = 1000;
const FETCHES: usize = 15;

const NGINX: &str = "daemon off; master_process off; events {}
    http { access_log off; sendfile on; server { listen 127.0.0.1:8080; root /srv/fleet; } }";

/// Returns the seconds taken. The answer goes into `answer`, whose room is kept between calls.
fn fetch(port: u16, path: &str, token: &str, answer: &mut Vec<u8>) -> f64 {
    answer.clear();
    let started = Instant::now();
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let request = format!(
        "GET {path} HTTP/1.1\r\nHost: head\r\nAuthorization: Bearer {token}\r\nConnection: close\r\n\r\n"
    );
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_end(answer).unwrap();
    assert!(answer.starts_with(b"HTTP/1.1 200"), "{}", String::from_utf8_lossy(answer));
    started.elapsed().as_secs_f64()
}

/// Returns the median seconds of the head and of nginx for the same bytes, and the number of bytes.
fn beside_nginx(site: &Site, route: &str, token: &str, nodes: u32) -> (f64, f64, usize) {
    let path = format!("/api/v1/{route}?limit={nodes}");
    let served = debian::tools_root().join("srv/fleet");
    let mut answer = Vec::new();
    let measure = || {
        fetch(8473, &path, token, &mut answer);
        let body =
            answer.split_off(answer.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4);
        let page: std::collections::HashMap<String, Option<Vec<serde::de::IgnoredAny>>> =
            serde_json::from_slice(&body).unwrap();
        assert_eq!(page["items"].as_ref().unwrap().len(), nodes as usize);
        std::fs::write(served.join(route), &body).unwrap();
        let pair = |_| {
            (
                fetch(8473, &path, token, &mut answer),
                fetch(8080, &format!("/{route}"), token, &mut answer),
            )
        };
        let (ours, nginx): (Vec<_>, Vec<_>) = (0..FETCHES).map(pair).unzip();
        (median(ours), median(nginx), body.len())
    };
    site.network.inside(measure).unwrap()
}

/// Counts the nodes' boot events that the stream's reader never got.
fn lost_events(stream: &Process, nodes: u32) -> usize {
    let mut seen = HashSet::new();
    for (line, id) in stream.log().lines().zip(1..) {
        let event: Value = serde_json::from_str(line).unwrap();
        assert_eq!(event["id"], id, "the stream skips or repeats");
        seen.extend(
            (event["kind"] == "boot" && event["what"] != "note")
                .then(|| format!("{} {}", event["mac"], event["what"])),
        );
    }
    nodes as usize * EVENTS - seen.len()
}

/// Returns each cost's name, and that cost for one node.
fn measure(nodes: u32, most_links: u32, table: &mut Table) -> Vec<(&'static str, f64)> {
    let site = Site::start(&format!("bench-fleet-{nodes}"), SETTINGS);
    let host = site.relay_host();
    let pid = site.head.as_ref().unwrap().id();
    let linked = nodes.min(most_links);
    let token = site.data.rigboot(&["token", "create", "bench"]);
    let events = Process::start(
        &mut site.data.command(&["--json", "events", "--after", "0"]),
        &site.data.path("events.log"),
    )
    .unwrap();
    let _nginx = Process::start(
        &mut debian::tool(&site.network, "nginx -c /srv/fleet.conf"),
        &site.data.path("nginx.log"),
    )
    .unwrap();

    let started = Instant::now();
    let leases = host.inside(|| load::lease(0..nodes, 64, |_| false)).unwrap();
    // Any earlier, the head would find these addresses in use.
    for subnet in load::POOL_SUBNETS {
        host.run(&format!("ip route add local {subnet} dev lo")).unwrap();
    }
    // Threads that are started inside the namespace stay there.
    let runtime = host
        .inside(|| {
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()
        })
        .unwrap()
        .unwrap();
    let boot = move |(client, address): (u32, _)| async move {
        let [a, b, c, d] = client.to_be_bytes();
        let node = Node::boot(Mac([2, 1, a, b, c, d]), address).await.unwrap();
        (client >= nodes - linked).then(|| tokio::spawn(node.idle()))
    };
    let all = stream::iter(leases)
        .map(move |lease| tokio::spawn(boot(lease)))
        .buffer_unordered(BOOTING_AT_ONCE)
        .collect::<Vec<_>>();
    let links = Vec::from_iter(
        runtime.block_on(runtime.spawn(all)).unwrap().into_iter().filter_map(Result::unwrap),
    );
    let boot_seconds = started.elapsed().as_secs_f64();
    let boot_cpu = cpu_seconds(pid);

    std::thread::sleep(SETTLING_TIME);
    let before = cpu_seconds(pid);
    std::thread::sleep(IDLE_TIME);
    let idle_percent = 100.0 * (cpu_seconds(pid) - before) / IDLE_TIME.as_secs_f64();
    let megabytes = kilobytes(pid, "VmRSS") as f64 * 1024.0 / 1e6;
    let [list, map] = ["nodes", "map"].map(|route| beside_nginx(&site, route, token.trim(), nodes));
    assert!(!links.iter().any(|link| link.is_finished()), "a node lost its link");

    let name = |what: &str| format!("{nodes} nodes: {what}");
    let with_target = |table: &mut Table, what: &str, measured, target| match nodes == SIZES[0] {
        true => table.at_most(name(what), measured, target),
        false => table.add(name(what), measured),
    };
    table.at_least(
        name("that keep their link, as the limit on open files allows"),
        linked.into(),
        nodes.into(),
    );
    table.add(name("all boot and are judged, s"), boot_seconds);
    table.add(name("the head's CPU for that, s"), boot_cpu);
    table.at_most(name("events lost"), lost_events(&events, nodes) as f64, 0.0);
    with_target(table, "idle, % of a core", idle_percent, 10.0);
    with_target(table, "idle, resident MB", megabytes, 200.0);
    for (what, (ours, nginx, bytes)) in [("list", list), ("map", map)] {
        table.add(name(&format!("the {what}, MB")), bytes as f64 / 1e6);
        table.add(name(&format!("the {what}, ms")), ours * 1e3);
        with_target(
            table,
            &format!("the {what}'s time over nginx's for its bytes"),
            ours / nginx,
            10.0,
        );
    }
    let all = f64::from(nodes);
    let linked = f64::from(linked);
    vec![
        ("CPU to boot a node", boot_cpu / all),
        ("idle CPU a link", idle_percent / linked),
        ("memory a node", megabytes / all),
        ("the list's time a node", list.0 / all),
        ("the map's time a node", map.0 / all),
    ]
}

/// The case `5000` leaves the larger fleet out.
pub fn run(cases: Vec<String>) -> Table {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    std::fs::create_dir_all(debian::tools_root().join("srv/fleet")).unwrap();
    std::fs::write(debian::tools_root().join("srv/fleet.conf"), NGINX).unwrap();
    let mut table = Table::default();
    let most_links = u32::try_from(most_files - SPARE_FILES).unwrap_or(u32::MAX);
    let small = measure(SIZES[0], most_links, &mut table);
    if cases == [SIZES[0].to_string()] {
        return table;
    }
    let large = measure(SIZES[1], most_links, &mut table);
    for ((what, small), (_, large)) in small.into_iter().zip(large) {
        table.at_most(
            format!("{what} at {}, over that at {}", SIZES[1], SIZES[0]),
            large / small,
            1.0,
        );
    }
    table
}
