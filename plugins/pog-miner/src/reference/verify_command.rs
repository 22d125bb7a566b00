//! `rigboot-pog verify-reference` judges the files of a run of the reference protocol.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use rigboot_formats::text::{TextFile, printable};
use rigboot_proofs::pog::table::require_positive;
use serde_json::json;

use super::responses;
use super::text::{BenchmarkLine, ComputeOutput, Seeds, parse_challenges};
use super::verifier::RecordedRun;

#[derive(clap::Args)]
pub struct VerifyOptions {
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

pub fn verify(options: &VerifyOptions) -> Result<()> {
    require_positive(options.seconds).context("--seconds")?;
    let table = crate::table_in(options.table.as_ref())?;
    let read = |name: &str| TextFile::read(&options.directory.join(name));
    let seeds = Seeds::parse(&read("seeds.txt")?)?;
    let info: serde_json::Value =
        serde_json::from_str(&read("gpu_info.out")?.text).context("gpu_info.out")?;
    let benchmark = BenchmarkLine::parse(&read("benchmark.out")?.text).context("benchmark.out")?;
    let recorded = RecordedRun {
        challenges: &parse_challenges(&read("challenge_indices.txt")?, seeds.side)?,
        seeds: &seeds,
        benchmark: &benchmark,
        computed: &ComputeOutput::parse(&read("compute.out")?.text).context("compute.out")?,
        seconds: options.seconds,
    };
    let verdict = recorded.judge(|gpu| {
        let name = format!("responses_gpu_{gpu}.npy");
        let mut bytes = Vec::new();
        let file = File::open(options.directory.join(&name))
            .with_context(|| format!("cannot read {name}"))?;
        file.take(responses::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Ok(bytes)
    });
    let reported = info["gpu_names"][0].as_str().unwrap_or_default();
    let nearest = benchmark.figures().and_then(|figures| table.identify(figures, reported)).ok();
    let score = table.score(
        nearest.iter().flat_map(|nearest| vec![nearest.model.as_str(); verdict.credited_gpus]),
    );
    let result = if verdict.cause.is_none() { "passed, unverified" } else { "failed" };
    let gpus = Vec::from_iter(
        verdict.faults.iter().map(|(gpu, fault)| json!({"gpu": gpu, "fault": fault})),
    );
    let report = json!({
        "result": result,
        "cause": verdict.cause,
        "gpus": gpus,
        "credited_gpus": verdict.credited_gpus,
        "nearest": nearest,
        "score": score,
    });
    crate::print(format!("{report:#}"))?;
    if let Some(cause) = verdict.cause {
        bail!(printable(&cause, 300));
    }
    Ok(())
}
