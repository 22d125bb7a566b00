//! Many nodes fetch at once, beside nginx and libtorrent. Sizes are a tenth of the true ones, and
//! links a hundredth, so that two cores can carry them all.

mod baselines;

use std::time::{Duration, Instant};

use rigboot_lab::{Boot, MachineSpec, Network};
use rigboot_tests::swarm::{Layout, Swarm, WHOLE_BOOT_MB};
use rigboot_tests::{Site, load};

use crate::table::Table;
use crate::usage::machine_cpu_seconds;

const FULL: Layout = Layout { nodes: 240, switches: 1, bits_per_second: 10_000_000, scale: 10.0 };
/// With all 240 links busy, libtorrent needs more than two cores at the full rate.
const HALF: Layout = Layout { bits_per_second: FULL.bits_per_second / 2, ..FULL };
const GIVE_UP: Duration = Duration::from_secs(3600);
/// Past this, a run measures the machine and not the network.
const MOST_CPU_PERCENT: f64 = 80.0;

struct StormRun {
    seconds: f64,
    cpu_percent: f64,
    bytes_from_head: f64,
    /// This is the size of one copy of the root and the plugins.
    copy_bytes: f64,
    /// The run's links were this many times slower than [`FULL`]'s.
    slowdown: f64,
}

/// `storm` returns when the nodes that count are done.
fn time(swarm: &mut Swarm, storm: impl FnOnce(&mut Swarm)) -> StormRun {
    let cpu = machine_cpu_seconds();
    let bytes = swarm.bytes_from_head();
    let started = Instant::now();
    storm(swarm);
    let seconds = started.elapsed().as_secs_f64();
    let cores = std::thread::available_parallelism().unwrap().get() as f64;
    StormRun {
        seconds,
        cpu_percent: 100.0 * (machine_cpu_seconds() - cpu) / seconds / cores,
        bytes_from_head: swarm.bytes_from_head() - bytes,
        copy_bytes: swarm.copy_bytes(),
        slowdown: FULL.bits_per_second as f64 / swarm.layout.bits_per_second as f64,
    }
}

fn measure(swarm: &mut Swarm) -> StormRun {
    let all = 0..swarm.nodes.len();
    let run = time(swarm, |swarm| {
        swarm.power_on(all.clone());
        swarm.wait_for("done", all.clone(), GIVE_UP);
    });
    assert!(all.into_iter().all(|number| swarm.has_the_right_bytes(number)));
    run
}

fn rigboot(swarm: &mut Swarm, role: &'static str) -> StormRun {
    swarm.prepare_nodes(|_| role);
    measure(swarm)
}

struct Bench {
    table: Table,
    /// The unit T is the time for one copy over one link.
    unit_seconds: f64,
}

impl Bench {
    /// Returns the time in T.
    fn report(&mut self, what: &str, run: &StormRun, target: Option<f64>) -> f64 {
        let units = run.seconds / run.slowdown / self.unit_seconds;
        let row = format!("{what}: last done, T");
        eprintln!("{what}: {units:.2} T, {:.0}% of the CPU", run.cpu_percent);
        match target {
            Some(target) => self.table.at_most(row, units, target),
            None => self.table.add(row, units),
        }
        self.table
            .add(format!("{what}: copies from the head"), run.bytes_from_head / run.copy_bytes);
        self.table.at_most(format!("{what}: CPU, %"), run.cpu_percent, MOST_CPU_PERCENT);
        units
    }

    fn beside_libtorrent(&mut self, what: &str, swarm: &mut Swarm, targets: Option<(f64, f64)>) {
        let (units, ratio) = targets.unzip();
        let ours = self.report(&format!("{what}, rigboot"), &rigboot(swarm, "node"), units);
        let theirs =
            self.report(&format!("{what}, libtorrent"), &baselines::libtorrent(swarm), None);
        let row = format!("{what}: time over libtorrent's");
        match ratio {
            Some(ratio) => self.table.at_most(row, ours / theirs, ratio),
            None => self.table.add(row, ours / theirs),
        }
    }

    /// The slow node asks first and the corrupt node has every blob, so both are at the top of their trees.
    fn with_faults(&mut self) {
        let slow = 0;
        let corrupt = 1;
        let is_killed = |number: &usize| number % 10 == 3;
        let mut swarm = Swarm::new("bench-storm-faults", FULL);
        swarm.prepare_nodes(|number| if number == corrupt { "corrupt" } else { "node" });
        swarm.slow_to_a_tenth(slow);
        swarm.power_on([slow]);
        let healthy = Vec::from_iter((2..FULL.nodes).filter(|number| !is_killed(number)));
        let run = time(&mut swarm, |swarm| {
            swarm.power_on(2..FULL.nodes);
            for number in (0..FULL.nodes).filter(is_killed) {
                std::thread::sleep(Duration::from_secs_f64(self.unit_seconds / 16.0));
                swarm.cut_power(number);
            }
            swarm.wait_for("done", healthy.clone(), GIVE_UP);
        });
        let what = "24 of 240 killed, one slow, one corrupt";
        self.report(what, &run, Some(6.0));
        let misled = healthy.iter().filter(|&&number| swarm.log(number).contains("wrong bytes"));
        self.table.add(format!("{what}: nodes that met the corrupt node"), misled.count() as f64);
        swarm.wait_for("done", [slow], GIVE_UP);
        let wrong =
            healthy.into_iter().chain([slow]).filter(|&number| !swarm.has_the_right_bytes(number));
        self.table.at_most(
            format!("{what}: survivors with wrong bytes"),
            wrong.count() as f64,
            0.0,
        );
    }

    fn whole_boots(&mut self, (run, slowest_answer, retries): (StormRun, f64, usize)) {
        let what = "240 whole boots";
        let nodes = FULL.nodes as f64;
        let units = self.report(what, &run, None);
        let from_head_alone = nodes * WHOLE_BOOT_MB * 1e6 / FULL.scale / run.copy_bytes;
        self.table.add(format!("{what}: all from the head, calculated, T"), from_head_alone);
        self.table.at_least(format!("{what}: times as fast as that"), from_head_alone / units, 7.5);
        let megabytes = run.bytes_from_head * FULL.scale / nodes / 1e6;
        self.table.add(format!("{what}: all from the head for a node, true MB"), megabytes);
        self.table.at_most(format!("{what}: loaders' requests that failed"), retries as f64, 0.0);
        // Firmware first asks again after four seconds.
        self.table.at_most(
            format!("{what}: slowest lease and `node list`, s"),
            slowest_answer,
            4.0,
        );
    }

    /// Measures a real guest that has a booted neighbour.
    fn true_sizes(&mut self) {
        let site = Site::start("bench-storm-guests", "");
        let sent = || site.network.traffic(Network::BRIDGE).unwrap().1 as f64 / 1e6;
        // An emulated neighbour is slower than the head, which would have the head take over.
        site.network.shape(Network::BRIDGE, 100_000_000).unwrap();
        let first = site.power_on(&MachineSpec::new(1, Boot::UefiPxe));
        site.wait_for_stage(&first, "proved");
        let before = sent();
        site.wait_for_stage(&site.power_on(&MachineSpec::new(2, Boot::UefiPxe)), "plugins");
        let what = "a real guest beside a booted one: from the head, with packet headers, MB";
        self.table.at_most(what, sent() - before, 17.0);
    }
}

/// Also returns the longest that a newcomer waited for DHCP or the operator for the API meanwhile,
/// and how many requests of the loaders failed.
fn whole_boots() -> (StormRun, f64, usize) {
    let mut swarm = Swarm::new("bench-storm-whole", FULL);
    swarm.prepare_nodes(|_| "whole-boot");
    let all = 0..FULL.nodes;
    let mut slowest = 0.0_f64;
    let run = time(&mut swarm, |swarm| {
        swarm.power_on(all.clone());
        let mut open = Vec::from_iter(all.clone());
        let mut newcomer = FULL.nodes as u32;
        let started = Instant::now();
        while !open.is_empty() {
            let asked = Instant::now();
            swarm.dhcp_relay.inside(|| load::lease(newcomer..newcomer + 1, 1, |_| false)).unwrap();
            swarm.site.data.rigboot(&["node", "list"]);
            slowest = slowest.max(asked.elapsed().as_secs_f64());
            newcomer += 1;
            std::thread::sleep(Duration::from_secs(1));
            // The bytes are checked now, since the first nodes' archives expire before the last node is done.
            for number in open.extract_if(.., |number| swarm.log(*number).ends_with("done\n")) {
                assert!(swarm.has_the_right_bytes(number));
            }
            assert!(started.elapsed() < GIVE_UP);
        }
    });
    (run, slowest, all.map(|number| swarm.log(number).matches("retry of").count()).sum())
}

/// Runs the named cases, or all of them.
pub fn run(cases: Vec<String>) -> Table {
    let wants = |case: &str| cases.is_empty() || cases.iter().any(|name| name == case);
    let from_nginx = |nodes| {
        baselines::nginx(&mut Swarm::new(
            &format!("bench-storm-nginx-{nodes}"),
            Layout { nodes, ..FULL },
        ))
    };
    baselines::libtorrent_program();
    let mut bench = Bench { table: Table::default(), unit_seconds: from_nginx(1).seconds };
    bench.table.add("T, one copy of the root and plugins from nginx, s", bench.unit_seconds);
    std::thread::scope(|scope| {
        // These wait on one link for minutes, and leave the CPU to the others.
        let slow_runs = [24, 96]
            .map(|nodes| wants("nginx").then(|| (nodes, scope.spawn(move || from_nginx(nodes)))));
        let whole = wants("whole").then(|| scope.spawn(whole_boots));
        for nodes in [24, 96, 240].into_iter().filter(|nodes| wants(&nodes.to_string())) {
            let layout = if nodes == FULL.nodes { HALF } else { Layout { nodes, ..FULL } };
            let mut swarm = Swarm::new(&format!("bench-storm-{nodes}"), layout);
            let targets = (nodes == FULL.nodes).then_some((3.0, 1.1));
            bench.beside_libtorrent(&format!("{nodes} nodes"), &mut swarm, targets);
        }
        if wants("switches") {
            let mut swarm = Swarm::new("bench-storm-switches", Layout { switches: 5, ..FULL });
            bench.beside_libtorrent("240 nodes on five switches", &mut swarm, Some((4.0, 1.0)));
        }
        if wants("faults") {
            bench.with_faults();
        }
        if let Some(whole) = whole {
            bench.whole_boots(whole.join().unwrap());
        }
        if wants("guests") {
            bench.true_sizes();
        }
        for (nodes, run) in slow_runs.into_iter().flatten() {
            let units = bench.report(&format!("{nodes} nodes, nginx"), &run.join().unwrap(), None);
            if nodes == 96 {
                bench.table.add("240 nodes, nginx: last done, calculated, T", units * 240.0 / 96.0);
            }
        }
    });
    bench.table
}
