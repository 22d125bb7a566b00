//! `rigboot-pog verify-reference`.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use rigboot_formats::text::{TextFile, printable};
use rigboot_proofs::pog::reference::output::{Benchmark, Computed, Seeds, parse_challenges};
use rigboot_proofs::pog::reference::responses;
use rigboot_proofs::pog::reference::verify::Examination;
use rigboot_proofs::pog::table::require_positive;
use serde_json::json;

#[derive(clap::Args)]
pub struct Evidence {
    /// Holds your seeds.txt and challenge_indices.txt, the node's responses_gpu_N.npy, and what its
    /// modes printed, as gpu_info.out, benchmark.out and compute.out
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// How long the compute mode took, by your clock
    #[arg(long)]
    seconds: f64,
    /// A config.yaml with a gpu_performance table [default: the built-in one]
    #[arg(long, value_name = "FILE")]
    table: Option<PathBuf>,
}

pub fn verify(evidence: &Evidence) -> Result<()> {
    require_positive(evidence.seconds).context("--seconds")?;
    let (table, read) = (crate::table_in(evidence.table.as_ref())?, |name: &str| {
        TextFile::read(&evidence.directory.join(name))
    });
    let seeds = Seeds::parse(&read("seeds.txt")?)?;
    let info: serde_json::Value =
        serde_json::from_str(&read("gpu_info.out")?.text).context("gpu_info.out")?;
    let benchmark = Benchmark::parse(&read("benchmark.out")?.text).context("benchmark.out")?;
    let examination = Examination {
        challenges: &parse_challenges(&read("challenge_indices.txt")?, seeds.side)?,
        seeds: &seeds,
        benchmark: &benchmark,
        computed: &Computed::parse(&read("compute.out")?.text).context("compute.out")?,
        seconds: evidence.seconds,
    };
    let outcome = examination.judge(|gpu| {
        let (name, mut bytes) = (format!("responses_gpu_{gpu}.npy"), Vec::new());
        let file = File::open(evidence.directory.join(&name))
            .with_context(|| format!("cannot read {name}"))?;
        file.take(responses::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Ok(bytes)
    });
    let reported = info["gpu_names"][0].as_str().unwrap_or_default();
    let nearest = benchmark.figures().and_then(|figures| table.identify(figures, reported)).ok();
    let score = table.score(
        nearest.iter().flat_map(|nearest| vec![nearest.model.as_str(); outcome.credited_gpus]),
    );
    let result = if outcome.cause.is_none() { "passed, unverified" } else { "failed" };
    let gpus = Vec::from_iter(
        outcome.faults.iter().map(|(gpu, fault)| json!({"gpu": gpu, "fault": fault})),
    );
    crate::print(format!(
        "{:#}",
        json!({"result": result, "cause": outcome.cause, "gpus": gpus, "credited_gpus": outcome.credited_gpus, "nearest": nearest, "score": score})
    ))?;
    if let Some(cause) = outcome.cause {
        bail!(printable(&cause, 300));
    }
    Ok(())
}
