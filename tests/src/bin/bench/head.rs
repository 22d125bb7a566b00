//! The head's DHCP, TFTP and HTTP, each beside well-known servers under the same load.

use std::fs;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rigboot_formats::command::output_of;
use rigboot_lab::{Network, Process};
use rigboot_tests::load::POOL;
use rigboot_tests::{Data, HEAD_ADDRESS, Site, debian, load};

use crate::table::{Table, median};
use crate::usage::{cpu_seconds, kilobytes};

const CLIENTS: u32 = 5000;
/// A peer is left alone for this long, so that none of its start-up counts as its cost.
const PEER_START_UP: Duration = Duration::from_secs(1);
const GIVE_UP: Duration = Duration::from_secs(120);
const LINK_BITS_PER_SECOND: f64 = 1e9;

const KEA: &str = r#"{"Dhcp4": {
    "interfaces-config": {"interfaces": ["lab0"], "dhcp-socket-type": "udp"},
    "lease-database": {"type": "memfile", "persist": true, "name": "/var/lib/kea/leases.csv"},
    "subnet4": [{"id": 1, "subnet": "10.77.0.0/16", "pools": [{"pool": "POOL"}]}],
    "loggers": [{"name": "kea-dhcp4", "severity": "ERROR"}]}}"#;

const NGINX: &str = "daemon off; master_process off; events { worker_connections 1024; }
    http { access_log off; sendfile off; server { listen 8470; location /boot/v1/blobs/ { alias /srv/bench/; } } }";

/// What one server spent on one load.
struct Cost {
    seconds: f64,
    cpu_seconds: f64,
    /// This counts resident memory that no file backs, and so leaves out cached artifacts.
    peak_megabytes: f64,
}

struct Bench {
    site: Site,
    host: Network,
    /// This is `None` while the head itself serves.
    peer: Option<Process>,
    table: Table,
    head_peak_megabytes: f64,
}

impl Bench {
    /// Starts a server with no leases, in the place of the one before.
    fn start(&mut self, server: &str) {
        eprintln!("{server}");
        self.site.kill_head();
        self.peer = None;
        let own = ["state", "services"].map(|part| self.site.data.path(part));
        for state in own.into_iter().chain([debian::tools_root().join("var/lib/kea")]) {
            let _ = fs::remove_dir_all(&state);
            fs::create_dir_all(state).unwrap();
        }
        let line = match server {
            "rigboot" => return self.site.start_head(),
            "Kea" => "kea-dhcp4 -c /srv/kea.json".into(),
            "dnsmasq" => format!(
                "dnsmasq -d -8 /dev/null --quiet-dhcp --quiet-tftp --port=0 --no-ping --dhcp-leasefile=/var/lib/kea/dnsmasq --dhcp-lease-max=60000 \
                 --dhcp-range={},{} --enable-tftp --tftp-root=/srv/bench --tftp-max=4096",
                POOL[0], POOL[1]
            ),
            "atftpd" => {
                "atftpd --daemon --no-fork --user root.root --maxthread 4096 /srv/bench".into()
            }
            _ => "nginx -c /srv/nginx.conf".into(),
        };
        let mut peer = Process::start(
            &mut debian::tool(&self.site.network, &line),
            &self.site.data.path("peer.log"),
        )
        .unwrap();
        std::thread::sleep(PEER_START_UP);
        peer.require_running().unwrap();
        self.peer = Some(peer);
    }

    fn measure<T: Send>(&mut self, load: impl FnOnce(&Network) -> T + Send) -> (T, Cost) {
        let pid = self.peer.as_ref().or(self.site.head.as_ref()).unwrap().id();
        let done = AtomicBool::new(false);
        let peak = AtomicU64::new(0);
        let started = Instant::now();
        let cpu_before = cpu_seconds(pid);
        let (result, seconds) = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    peak.fetch_max(kilobytes(pid, "RssAnon"), Ordering::Relaxed);
                    std::thread::sleep(Duration::from_millis(20));
                }
            });
            let result = self.host.inside(|| load(&self.host)).unwrap();
            done.store(true, Ordering::Relaxed);
            (result, started.elapsed().as_secs_f64())
        });
        let cost = Cost {
            seconds,
            cpu_seconds: cpu_seconds(pid) - cpu_before,
            peak_megabytes: peak.into_inner() as f64 * 1024.0 / 1e6,
        };
        if let Some(Err(error)) = self.peer.as_mut().map(Process::require_running) {
            eprintln!("{error}");
        }
        if self.peer.is_none() {
            self.head_peak_megabytes = self.head_peak_megabytes.max(cost.peak_megabytes);
        }
        (result, cost)
    }

    /// Adds the rows that all loads have, and returns the rate.
    fn report(&mut self, what: &str, unit: &str, amount: f64, cost: &Cost) -> f64 {
        self.table.add(format!("{what}: {unit} a second"), amount / cost.seconds);
        self.table.add(format!("{what}: CPU, s"), cost.cpu_seconds);
        self.table.add(format!("{what}: peak memory, MB"), cost.peak_megabytes);
        amount / cost.seconds
    }

    /// Returns the median rate of each load, and its CPU time for each lease. A run lasts a
    /// fraction of a second, so the loads take turns.
    fn lease<const N: usize>(&mut self, loads: [(&str, u32); N], rounds: usize) -> [(f64, f64); N] {
        let mut runs = loads.map(|load| (load, Vec::new()));
        for _ in 0..rounds {
            for ((server, clients), outcomes) in &mut runs {
                self.start(server);
                let started = Instant::now();
                let clients = *clients;
                outcomes.push(self.measure(|_| {
                    load::lease(0..clients, 64, |_| started.elapsed() > GIVE_UP).len() as f64
                }));
            }
        }
        runs.map(|((server, clients), mut outcomes)| {
            outcomes.sort_by(|(_, a), (_, b)| a.seconds.total_cmp(&b.seconds));
            let (leased, cost) = &outcomes[rounds / 2];
            let rate = self.report(
                &format!("{clients} leases, 64 at a time, {server}"),
                "leases",
                *leased,
                cost,
            );
            (rate, median(outcomes.iter().map(|(leased, cost)| cost.cpu_seconds / leased)))
        })
    }

    /// Returns the resends, unless some client never got its lease.
    fn avalanche(&mut self, server: &str) -> Option<f64> {
        self.start(server);
        let line = format!(
            "timeout {} perfdhcp -4 -l eth0 -R {CLIENTS} --scenario avalanche {HEAD_ADDRESS}",
            GIVE_UP.as_secs()
        );
        let (report, cost) =
            self.measure(|host| output_of(&mut debian::tool(host, &line)).unwrap_or_default());
        let resends =
            report.split("Requests resent: ").nth(1)?.split_whitespace().next()?.parse().ok()?;
        let what = format!("avalanche of {CLIENTS}, {server}");
        self.report(&what, "leases", CLIENTS.into(), &cost);
        self.table.add(format!("{what}: resends"), resends);
        Some(resends)
    }

    /// Returns the rate, and the number that failed.
    fn tftp(&mut self, server: &str, loader: &[u8]) -> (f64, f64) {
        self.start(server);
        let (whole, cost) =
            self.measure(|_| load::fetch_by_tftp(1000, "snponly.efi", loader) as f64);
        let what = format!("1000 TFTP transfers, {server}");
        self.table.add(format!("{what}: completed"), whole);
        (self.report(&what, "transfers", whole, &cost), 1000.0 - whole)
    }

    fn http(&mut self, what: &str, blob: &serde_json::Value) -> Cost {
        let path = format!("/boot/v1/blobs/{}", blob["hash"].as_str().unwrap());
        let size = blob["size"].as_u64().unwrap();
        let (whole, cost) = self.measure(|_| load::fetch_by_http(240, &path, size));
        assert_eq!(whole, 240, "{what}");
        self.report(what, "MB", 240.0 * size as f64 / 1e6, &cost);
        cost
    }
}

pub fn run() -> Table {
    let site = Site::new(Data::new("bench-head"), &format!("range = '{}-{}'", POOL[0], POOL[1]));
    let image = site.data.manifest("images/default");
    let served = debian::tools_root().join("srv");
    let loader = fs::read(site.data.blob_path(&image["loaders"]["snponly.efi"])).unwrap();
    for directory in ["bench", "../run/kea"] {
        fs::create_dir_all(served.join(directory)).unwrap();
    }
    fs::write(served.join("kea.json"), KEA.replace("POOL", &format!("{} - {}", POOL[0], POOL[1])))
        .unwrap();
    fs::write(served.join("nginx.conf"), NGINX).unwrap();
    fs::write(served.join("bench/snponly.efi"), &loader).unwrap();
    fs::copy(
        site.data.blob_path(&image["root"]),
        served.join("bench").join(image["root"]["hash"].as_str().unwrap()),
    )
    .unwrap();
    let mut bench = Bench {
        host: site.relay_host(),
        site,
        peer: None,
        table: Table::default(),
        head_peak_megabytes: 0.0,
    };

    let [(ours, cpu_each), (kea, _), (_, cpu_each_of_many)] =
        bench.lease([("rigboot", CLIENTS), ("Kea", CLIENTS), ("rigboot", 10 * CLIENTS)], 7);
    bench.lease([("dnsmasq", CLIENTS)], 1);
    bench.table.at_least("lease rate over Kea's", ours / kea, 1.0);
    bench.table.at_most(
        "CPU a lease at 50,000 over that at 5,000",
        cpu_each_of_many / cpu_each,
        1.0,
    );

    let [ours, kea, _] = ["rigboot", "Kea", "dnsmasq"].map(|server| bench.avalanche(server));
    bench.table.at_most(
        "resends in the avalanche, against a tenth of Kea's",
        ours.expect("not all were leased"),
        kea.unwrap() / 10.0,
    );

    let [(ours, failed), (dnsmasq, _), (atftpd, _)] =
        ["rigboot", "dnsmasq", "atftpd"].map(|server| bench.tftp(server, &loader));
    bench.table.at_most("TFTP transfers that failed", failed, 0.0);
    bench.table.at_least("TFTP rate over the faster peer's", ours / dnsmasq.max(atftpd), 1.0);

    let [nginx, ours] = ["nginx", "rigboot"].map(|server| {
        bench.start(server);
        bench.http(&format!("240 clients fetch the root, {server}"), &image["root"]).cpu_seconds
    });
    bench.table.at_most("CPU a byte over nginx's without sendfile", ours / nginx, 1.2);
    let shape = format!(
        "tc qdisc add dev {} root tbf rate {LINK_BITS_PER_SECOND}bit burst 1mb latency 50ms",
        Network::BRIDGE
    );
    bench.site.network.run(&shape).unwrap();
    let shaped = bench.http("240 clients fetch the kernel at 1 Gbit/s, rigboot", &image["kernel"]);
    let ideal = 240.0 * 8.0 * image["kernel"]["size"].as_f64().unwrap() / LINK_BITS_PER_SECOND;
    bench.table.at_most(
        "time on that link over the payload's at line rate",
        shaped.seconds / ideal,
        1.1,
    );
    bench.table.at_most(
        "the head's peak memory under any load, MB",
        bench.head_peak_megabytes,
        150.0,
    );
    bench.table
}
