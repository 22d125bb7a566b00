//! The four modes of the reference protocol, with its files and output.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rigboot_formats::Hex;
use rigboot_formats::text::TextFile;
use serde_json::{Value, json};

use super::matrices::{self, worker_entry};
use super::merkle::{self, sha256};
use super::responses::{self, Response, npy_header};
use super::text::{Seeds, parse_challenges};
use crate::device::{Device, Opener};
use crate::{discovery, print};

#[derive(Clone, Copy, Default, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum Mode {
    GpuInfo,
    #[default]
    Benchmark,
    Compute,
    Proof,
}

#[derive(clap::Args)]
pub struct ModeOptions {
    /// The step of the protocol to run
    #[arg(long, value_enum, default_value_t)]
    mode: Mode,
    /// GPUs 0, 1 and so on: PCI addresses, or vulkan-software [default: all GPUs]
    #[arg(long = "device", value_name = "ID")]
    devices: Vec<String>,
    /// Keep all files here, and not in /tmp and /dev/shm
    #[arg(long, value_name = "DIR")]
    directory: Option<PathBuf>,
}

impl ModeOptions {
    fn input(&self, name: &str) -> Result<TextFile> {
        TextFile::read(&self.directory.as_deref().unwrap_or(Path::new("/tmp")).join(name))
    }

    fn output_path(&self, kind: &str, gpu: usize) -> PathBuf {
        self.directory
            .as_deref()
            .unwrap_or(Path::new("/dev/shm"))
            .join(format!("{kind}_gpu_{gpu}.npy"))
    }

    fn gpus(&self) -> Vec<String> {
        if self.devices.is_empty() { discovery::gpus() } else { self.devices.clone() }
    }
}

/// The reference validator treats any text on the standard error as a failure, and expects causes
/// on the standard output.
pub fn run(options: &ModeOptions, open: Opener) -> Result<()> {
    let result = match options.mode {
        Mode::GpuInfo => gpu_info(options, open),
        Mode::Benchmark => benchmark(options, open),
        Mode::Compute => compute(options, open),
        Mode::Proof => proof(options),
    };
    if let Err(error) = &result {
        let _ = print(format!("Error: {error:#}"));
    }
    result
}

fn gpu_info(options: &ModeOptions, open: Opener) -> Result<()> {
    let name =
        |id: &String| Ok(format!("    {}", json!(open(id).context(id.clone())?.facts().name)));
    let names = options.gpus().iter().map(name).collect::<Result<Vec<_>>>()?;
    if names.is_empty() {
        return Ok(());
    }
    print(format!(
        "{{\n  \"num_gpus\": {},\n  \"gpu_names\": [\n{}\n  ]\n}}",
        names.len(),
        names.join(",\n")
    ))
}

fn benchmark(options: &ModeOptions, open: Opener) -> Result<()> {
    let gpus = options.gpus();
    let figures =
        open(gpus.first().context("no GPU is found; to check the CPU, run `rigboot-pog check`")?)?
            .measure()?;
    let [fp16, fp32] = matrices::benchmark_sides(figures.usable_vram_gb);
    let seconds = |side: usize, tflops: f64| 2.0 * (side as f64).powi(3) / tflops / 1e12;
    let times = [
        seconds(fp16, figures.fp16_tflops.unwrap_or(figures.fp32_tflops)),
        seconds(fp32, figures.fp32_tflops),
    ];
    print(format!(
        "{} {:.2} {fp16} {:.6} {fp32} {:.6}",
        gpus.len(),
        figures.usable_vram_gb,
        times[0],
        times[1]
    ))
}

/// Returns the root, and the timings.
fn compute_on(
    device: &mut dyn Device,
    side: usize,
    seeds: [u64; 2],
    options: &ModeOptions,
    gpu: usize,
) -> Result<(String, Value)> {
    let started = Instant::now();
    let [a, b] = seeds
        .map(|seed| Vec::from_iter((0..2 * side).map(|diagonal| worker_entry(seed, diagonal))));
    let generation_time = started.elapsed().as_secs_f64();
    let mut product = BufWriter::new(File::create(options.output_path("C", gpu))?);
    product.write_all(&npy_header("<f4", &format!("({side}, {side})")))?;
    let mut leaves = Vec::new();
    let mut merkle_tree_time = 0.0;
    let multiplication_time = device.reference_product(side, [&a, &b], &mut |rows| {
        let started = Instant::now();
        std::thread::scope(|scope| {
            let writing = scope.spawn(|| product.write_all(rows));
            leaves.extend(rows.chunks(4 * side).map(sha256));
            merkle_tree_time += started.elapsed().as_secs_f64();
            Ok(writing.join().ok().context("a thread panicked")??)
        })
    })?;
    product.flush()?;
    let nodes = merkle::tree(leaves);
    let header = npy_header("|S32", &format!("({},)", nodes.len()));
    fs::write(
        options.output_path("merkle_tree", gpu),
        Vec::from_iter(header.into_iter().chain(nodes.iter().flat_map(|node| node.0))),
    )?;
    print(format!(
        "GPU {gpu}: Matrix multiplication time on GPU: {multiplication_time:.2} seconds"
    ))?;
    let transfer_back_time =
        started.elapsed().as_secs_f64() - generation_time - multiplication_time - merkle_tree_time;
    let timings = json!({
        "generation_time": generation_time, "n": side, "multiplication_time": multiplication_time,
        "transfer_back_time": transfer_back_time, "merkle_tree_time": merkle_tree_time,
    });
    Ok((nodes.last().context("the product is empty")?.to_string(), timings))
}

fn compute(options: &ModeOptions, open: Opener) -> Result<()> {
    let Seeds { side, by_gpu } = Seeds::parse(&options.input("seeds.txt")?)?;
    let gpus = options.gpus();
    ensure!(!gpus.is_empty(), "no GPU is found");
    let (done, results) = std::sync::mpsc::channel();
    let compute_gpu = |gpu: usize, id: &str| {
        let seeds = *by_gpu.get(&gpu).context("seeds.txt has no line for it")?;
        compute_on(&mut *open(id)?, side, seeds, options, gpu)
    };
    std::thread::scope(|scope| {
        for (gpu, id) in gpus.iter().enumerate() {
            let done = done.clone();
            scope.spawn(move || done.send((gpu, compute_gpu(gpu, id))));
        }
    });
    let mut roots = Vec::new();
    let mut timings = Vec::new();
    for (gpu, result) in results.try_iter() {
        match result {
            Ok((root, timing)) => {
                roots.push(format!("[{gpu}, \"{root}\"]"));
                timings.push(format!(
                    "[{gpu}, {}]",
                    timing.to_string().replace(',', ", ").replace(':', ": ")
                ));
            }
            Err(error) => print(format!("Error processing GPU {gpu}: {error:#}"))?,
        }
    }
    print(format!("Root hashes: [{}]\nTimings: [{}]", roots.join(", "), timings.join(", ")))?;
    ensure!(roots.len() == gpus.len(), "not every GPU finished");
    Ok(())
}

fn proof(options: &ModeOptions) -> Result<()> {
    let side = Seeds::parse(&options.input("seeds.txt")?)?.side;
    let header_bytes = npy_header("", "").len();
    for (gpu, cells) in parse_challenges(&options.input("challenge_indices.txt")?, side)? {
        let started = Instant::now();
        let absent =
            || format!("GPU {gpu} has no product of side {side}; run --mode compute first");
        let product = File::open(options.output_path("C", gpu)).with_context(absent)?;
        let tree = fs::read(options.output_path("merkle_tree", gpu)).with_context(absent)?;
        let nodes = Vec::from_iter(
            tree.get(header_bytes..).unwrap_or_default().as_chunks().0.iter().copied().map(Hex),
        );
        let respond = |cell @ (index, _): (usize, usize)| {
            let mut row = vec![0; 4 * side];
            product
                .read_exact_at(&mut row, (header_bytes + 4 * side * index) as u64)
                .with_context(absent)?;
            Ok(Response {
                cell,
                row,
                path: merkle::path(&nodes, side, index).with_context(absent)?,
            })
        };
        fs::write(
            options.output_path("responses", gpu),
            responses::write(&cells.into_iter().map(respond).collect::<Result<Vec<_>>>()?),
        )?;
        print(format!(
            "GPU {gpu}: Proof generation time: {:.2} seconds",
            started.elapsed().as_secs_f64()
        ))?;
    }
    Ok(())
}
