//! Moving weights over shaped links, beside a funnel through rank 0 and gloo's all-to-all.

mod funnel;
mod planning;

use std::time::{Duration, Instant};

use rigboot_formats::Mac;
use rigboot_lab::{Network, Process};
use rigboot_tests::swarm::{add_arp_entries, disable_ipv6_and_filters, tune_tcp};
use rigboot_tests::weights::{Tensors, columns, load, noise, save, start, wait_for, with_pytorch};
use rigboot_tests::{TIMEOUT, project_file};

use crate::table::{Table, median};
use crate::usage::machine_cpu_seconds;

/// One more step comes first, and is not counted because it makes the connections.
const TIMED_STEPS: usize = 5;
const MATRICES: usize = 8;
const WIDTH: usize = 3072;

/// Senders have rows and receivers columns, so each sender has as much for each receiver.
#[derive(Clone, Copy)]
struct TransferCase {
    senders: usize,
    receivers: usize,
    /// The rate is low enough for two cores to carry all links at once.
    bits_per_second: u64,
    rows_per_sender: usize,
}

const SMALL: TransferCase =
    TransferCase { senders: 16, receivers: 8, bits_per_second: 100_000_000, rows_per_sender: 320 };
const LARGE: TransferCase =
    TransferCase { senders: 48, receivers: 24, bits_per_second: 40_000_000, rows_per_sender: 160 };

impl TransferCase {
    /// Returns the bytes that go from one sender to one receiver.
    fn pair_bytes(&self) -> usize {
        MATRICES * self.rows_per_sender * WIDTH * 2 / self.receivers
    }

    /// A receiver's link is the busiest. No packet header is counted.
    fn bound_seconds(&self) -> f64 {
        (self.pair_bytes() * self.senders * 8) as f64 / self.bits_per_second as f64
    }

    fn shard(&self, sender: usize) -> Tensors {
        let matrix = |number| {
            let seed = (sender * MATRICES + number) as u64;
            (format!("layer{number}"), noise(seed, &[self.rows_per_sender, WIDTH]))
        };
        (0..MATRICES).map(matrix).collect()
    }
}

/// One switch, with a host for each sender and then for each receiver.
struct Cluster {
    case: TransferCase,
    hosts: Vec<Network>,
    _switch: Network,
}

fn address(host: usize) -> String {
    format!("10.77.1.{}", host + 1)
}

fn mac(host: usize) -> Mac {
    Mac([2, 0, 0, 2, 0, host as u8])
}

impl Cluster {
    fn new(case: TransferCase) -> Self {
        let switch = Network::new(None).unwrap();
        let count = case.senders + case.receivers;
        disable_ipv6_and_filters(&switch);
        let all =
            Vec::from_iter((0..count).map(|host| (address(host).parse().unwrap(), mac(host))));
        let host = |number| {
            let host = Network::new(None).unwrap();
            disable_ipv6_and_filters(&host);
            let port = switch.plug(&host, "eth0", mac(number)).unwrap();
            switch.shape(&port, case.bits_per_second).unwrap();
            host.shape("eth0", case.bits_per_second).unwrap();
            host.run(&format!("ip address add {}/16 dev eth0", address(number))).unwrap();
            tune_tcp(&host, "eth0");
            add_arp_entries(&host, "eth0", &all);
            host
        };
        Self { case, hosts: (0..count).map(host).collect(), _switch: switch }
    }

    /// Returns the seconds from telling the senders to go until the last receiver has said that it is done,
    /// and the share of the machine's CPU meanwhile.
    fn rigboot(&self) -> (f64, f64) {
        let TransferCase { senders, receivers, .. } = self.case;
        let ram = tempfile::tempdir_in("/dev/shm").unwrap();
        let path = |name: String| ram.path().join(name);
        for dimension in [0, 1] {
            let rule = format!("[[tensors]]\nname = '*'\nshard = {dimension}");
            std::fs::write(path(format!("{dimension}.toml")), rule).unwrap();
        }
        (0..senders).for_each(|rank| save(&path(format!("in-{rank}")), &self.case.shard(rank)));
        let mut ranks = Vec::from_iter(self.hosts.iter().enumerate().map(|(rank, host)| {
            let side = if rank < senders {
                "send - --layout 0.toml"
            } else {
                "receive out-{rank} --layout 1.toml"
            };
            let place = format!("--rank {rank} --ranks {} --senders {senders}", self.hosts.len());
            let line = format!("{side} {place} --at {} --provider tcp", address(0));
            start(host, ram.path(), &rank.to_string(), &line)
        }));
        let steps = Vec::from_iter((1..=1 + TIMED_STEPS).map(|version| {
            let started = Instant::now();
            let cpu = machine_cpu_seconds();
            ranks[..senders].iter_mut().for_each(|sender| sender.type_line("in-{rank}").unwrap());
            all_say(&mut ranks, &format!("\"version\":{version}"));
            let seconds = started.elapsed().as_secs_f64();
            eprintln!("rigboot-weights, version {version}: {seconds:.3} s");
            (seconds, (machine_cpu_seconds() - cpu) / seconds)
        }));
        let shards = Vec::from_iter((0..senders).map(|sender| self.case.shard(sender)));
        for rank in 0..receivers {
            let held = load(&path(format!("out-{rank}")));
            for name in shards[0].keys() {
                let parts = shards.iter().map(|shard| columns(&shard[name], rank, receivers));
                assert!(
                    held[name].1 == Vec::from_iter(parts).concat(),
                    "receiver {rank} has a wrong {name}"
                );
            }
        }
        (median(steps[1..].iter().map(|step| step.0)), median(steps[1..].iter().map(|step| step.1)))
    }

    /// Times gloo in the same way. Its buffers are packed beforehand and never unpacked.
    fn gloo(&self) -> f64 {
        let logs = tempfile::tempdir().unwrap();
        let mut ranks = Vec::from_iter(self.hosts.iter().enumerate().map(|(rank, host)| {
            let mut python = host.command(with_pytorch("python"));
            python
                .arg(project_file("tests/src/bin/bench/weights/gloo.py"))
                .arg(logs.path().join("store"));
            python.args(
                [rank, self.case.senders, self.case.receivers, self.case.pair_bytes()]
                    .map(|n| n.to_string()),
            );
            python.env("GLOO_SOCKET_IFNAME", "eth0").env("OMP_NUM_THREADS", "1");
            Process::start(&mut python, &logs.path().join(rank.to_string())).unwrap()
        }));
        let seconds = Vec::from_iter((1..=1 + TIMED_STEPS).map(|step| {
            ranks.iter_mut().for_each(|rank| wait_for(rank, &format!("ready for {step}")));
            let started = Instant::now();
            ranks.iter_mut().for_each(|rank| rank.type_line("go").unwrap());
            all_say(&mut ranks, &format!("done with {step}"));
            eprintln!("gloo, step {step}: {:.3?}", started.elapsed());
            started.elapsed().as_secs_f64()
        }));
        ranks.iter_mut().for_each(|rank| wait_for(rank, &format!("ready for {}", 2 + TIMED_STEPS)));
        median(seconds[1..].iter().copied())
    }
}

fn all_say(ranks: &mut [Process], text: &str) {
    let started = Instant::now();
    for rank in ranks {
        while !rank.log().contains(text) {
            rank.require_running().unwrap();
            assert!(started.elapsed() < TIMEOUT, "{}", rank.tail());
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

/// The cases are `16`, `48` and `plan`, and by default all.
pub fn run(cases: Vec<String>) -> Table {
    let mut table = Table::default();
    let wanted = |name: &str| cases.is_empty() || cases.iter().any(|case| case == name);
    for case in [SMALL, LARGE].into_iter().filter(|case| wanted(&case.senders.to_string())) {
        let name = |what| format!("{} to {}: {what}", case.senders, case.receivers);
        let cluster = Cluster::new(case);
        let bound = case.bound_seconds();
        let (ours, cores) = cluster.rigboot();
        let funnel = funnel::seconds(&cluster);
        table.add(name("the links' bound, s"), bound);
        table.add(name("rigboot-weights, s"), ours);
        table.add(name("cores busy meanwhile"), cores);
        table.add(name("the funnel, s"), funnel);
        table.add(
            name("the funnel's share of its own bound, %"),
            100.0 * bound * case.receivers as f64 / funnel,
        );
        if case.senders == SMALL.senders {
            let gloo = cluster.gloo();
            table.add(name("gloo's all-to-all, s"), gloo);
            table.at_least(name("share of the links' bound, %"), 100.0 * bound / ours, 85.0);
            table.at_least(name("times as fast as the funnel"), funnel / ours, 6.0);
            table.at_most(name("time over gloo's"), ours / gloo, 1.1);
        } else {
            table.add(name("share of the links' bound, %"), 100.0 * bound / ours);
            table.at_least(name("times as fast as the funnel"), funnel / ours, 20.0);
        }
    }
    if wanted("plan") {
        planning::run(&mut table);
    }
    table
}
