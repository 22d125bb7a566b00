//! `rigboot-pos bench` times the building of plots, and the finding and verifying of proofs.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use rigboot_formats::text::columns;
use rigboot_formats::{Hash, megabytes};
use serde::Serialize;

use crate::plotter::Plotter;
use crate::ram::{Ram, figure_in};

const SEEDS: u32 = 5;
/// This many indices are asked of each plot, spread evenly over the whole range.
const INDICES: u32 = 4096;

#[derive(Serialize)]
pub struct BenchReport {
    k: u32,
    instructions: String,
    threads: usize,
    /// This is the median time with all threads on one plot.
    build_seconds: f64,
    /// The peak is measured while plots are built one at a time.
    peak_bytes: Option<u64>,
    /// The rate is measured with each thread on a plot of its own.
    plots_per_second: f64,
    answered_share: f64,
    find_seconds: f64,
    miss_seconds: f64,
    verify_seconds: f64,
}

/// Adds up the time and the number of one kind of operation.
#[derive(Default)]
struct Stopwatch {
    seconds: f64,
    operations: usize,
}

impl Stopwatch {
    fn time<T>(&mut self, operations: usize, work: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let result = black_box(work());
        self.seconds += started.elapsed().as_secs_f64();
        self.operations += operations;
        result
    }

    fn each(&self) -> f64 {
        self.seconds / self.operations as f64
    }
}

pub fn measure(plotter: Plotter) -> Result<BenchReport> {
    let k = plotter.k;
    let seed_of = |number: u32| Hash::of(&number.to_le_bytes());
    let [mut find, mut miss, mut verify, mut all] = [(); _].map(|()| Stopwatch::default());
    let mut builds = Vec::new();
    for seed in (0..SEEDS).map(seed_of) {
        let mut build = Stopwatch::default();
        let plot = build.time(1, || plotter.build(&seed))?;
        builds.push(build.each());
        let indices = (0..INDICES).map(|place| place * (k.indices() / INDICES));
        let (hits, misses): (Vec<_>, Vec<_>) = indices.partition(|&index| plot.answers(index));
        let prove = |indices: &[u32]| Vec::from_iter(indices.iter().flat_map(|&i| plot.prove(i)));
        let proofs = find.time(hits.len(), || prove(&hits));
        miss.time(misses.len(), || prove(&misses));
        let mut answers = hits.iter().zip(&proofs);
        let valid = verify.time(hits.len(), || {
            answers.all(|(&index, proof)| proof.verify(k, &seed, index.into()).is_ok())
        });
        ensure!(valid, "a proof is invalid, so this machine's CPU or RAM is faulty");
    }
    builds.sort_by(f64::total_cmp);
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let count = 2 * plotter.threads;
    let at_once = Ram::now()?.spare_bytes / plotter.peak_bytes();
    all.time(count, || plotter.build_all(count as u32, at_once as usize, seed_of, |_, _| ()))?;
    Ok(BenchReport {
        k: k.get(),
        instructions: plotter.kernel.name(),
        threads: plotter.threads,
        build_seconds: builds[builds.len() / 2],
        peak_bytes: figure_in(&status, "VmHWM"),
        plots_per_second: 1.0 / all.each(),
        answered_share: find.operations as f64 / f64::from(SEEDS * INDICES),
        find_seconds: find.each(),
        miss_seconds: miss.each(),
        verify_seconds: verify.each(),
    })
}

impl BenchReport {
    pub fn describe(&self) -> String {
        let microseconds = |seconds: f64| format!("{:.2} µs", 1e6 * seconds);
        let rows = [
            ("K", self.k.to_string()),
            ("instructions", self.instructions.clone()),
            ("threads", self.threads.to_string()),
            ("building one plot", format!("{:.3} s", self.build_seconds)),
            ("RAM at its peak", self.peak_bytes.map_or("unknown".into(), megabytes)),
            ("building many", format!("{:.2} plots/s", self.plots_per_second)),
            ("indices answered", format!("{:.1}%", 100.0 * self.answered_share)),
            ("finding a proof", microseconds(self.find_seconds)),
            ("finding none", microseconds(self.miss_seconds)),
            ("verifying a proof", microseconds(self.verify_seconds)),
        ];
        columns("", rows.map(|(what, figure)| [what.into(), figure]))
    }
}
