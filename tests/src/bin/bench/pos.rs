//! Proof of space: building tables at K = 20 beside Chia's plotter, and the cost of a proof.

use std::process::Command;
use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};
use rigboot_formats::command::output_of;
use rigboot_tests::chia::{self, SEED};
use rigboot_tests::{Data, program};
use serde_json::Value;

use crate::table::{Table, median};

const RUNS: usize = 5;
/// Our run is so short that one run of it says little.
const OWN_RUNS_IN_EACH: usize = 7;
const PROVE: [&str; 5] = ["prove", "--seed", SEED, "--challenges", "0..1"];

/// Times the whole process, from its start to its end.
fn seconds_to_prove(options: &[&str]) -> f64 {
    let started = Instant::now();
    output_of(Command::new(program("rigboot-pos")).args(PROVE).args(options)).unwrap();
    started.elapsed().as_secs_f64()
}

/// Counts the instructions in user space. Virtual machines seldom have the counters that `perf` would need.
fn instructions(data: &Data) -> f64 {
    let log = data.shell(&format!(
        "valgrind --tool=cachegrind --cache-sim=no --cachegrind-out-file=counts {} {} --threads 1 \
         >/dev/null 2>&1; grep '^summary:' counts",
        program("rigboot-pos").display(),
        PROVE.join(" ")
    ));
    log.split_whitespace().nth(1).unwrap().parse().unwrap()
}

pub fn run() -> Table {
    let mut table = Table::default();
    // This comes first, since the kernel keeps only the largest peak among all children.
    for threads in ["1", "2"] {
        seconds_to_prove(&["--threads", threads]);
    }
    let peak = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap().max_rss() as f64 / 1024.0;

    // The peer works through files, and no disk should slow it.
    let files = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut peer = Vec::new();
    let mut own = Vec::new();
    for _ in 0..RUNS {
        peer.push(chia::plot(files.path()));
        let settings = [&["--threads=1"][..], &["--threads=2"], &["--threads=1", "--scalar"]];
        own.extend([(); OWN_RUNS_IN_EACH].map(|()| settings.map(seconds_to_prove)));
    }
    let peer = median(peer);
    let [one, two, scalar] = [0, 1, 2].map(|setting| median(own.iter().map(|run| run[setting])));
    let printed = output_of(Command::new(program("rigboot-pos")).args(["bench", "--json"]));
    let figures: Value = serde_json::from_str(&printed.unwrap()).unwrap();
    let figure = |name: &str| figures[name].as_f64().unwrap();
    let kernel = figures["instructions"].as_str().unwrap();

    table.add("chiapos, phase 1, one thread: s", peer);
    table.add(format!("rigboot-pos, {kernel}, one thread: s"), one);
    table.add(format!("rigboot-pos, {kernel}, two threads: s"), two);
    table.add("rigboot-pos, scalar, one thread: s", scalar);
    table.at_least("one thread, times as fast as chiapos", peer / one, 7.0);
    table.at_least("two threads, times as fast as one", one / two, 1.6);
    table.at_most("peak RAM, on one thread or two: MiB", peak, 70.0);
    table.add("instructions, one thread: billions", instructions(&Data::empty("bench-pos")) / 1e9);
    table.add("a plot to each core: plots a second", figure("plots_per_second"));
    table.at_least("indices answered, over five seeds: %", 100.0 * figure("answered_share"), 56.0);
    for what in ["find", "miss", "verify"] {
        table.add(format!("{what} a proof: µs"), 1e6 * figure(&format!("{what}_seconds")));
    }
    table
}
