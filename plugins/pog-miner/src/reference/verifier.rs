//! Judges a run as the reference validator does, but closes those of its holes that can be closed.

use anyhow::{Context, Result, ensure};

use super::matrices::{proof_side, validator_entry};
use super::merkle::leads_to;
use super::responses::{self, Response};
use super::text::{BenchmarkLine, Challenges, ComputeOutput, Seeds};

const TIME_TOLERANCE: f64 = 5.0;

/// What the validator itself chose and saw. It expects the GPUs to which it gave seeds.
pub struct RecordedRun<'a> {
    pub seeds: &'a Seeds,
    pub challenges: &'a Challenges,
    pub benchmark: &'a BenchmarkLine,
    pub computed: &'a ComputeOutput,
    /// `compute` took this long, by the validator's clock.
    pub seconds: f64,
}

#[derive(Debug)]
pub struct RunVerdict {
    /// Each GPU is listed with the reason why it failed, if it did.
    pub faults: Vec<(usize, Option<String>)>,
    /// The GPUs that passed are credited only if enough passed, and in time.
    pub credited_gpus: usize,
    /// The cause says why no GPU is credited.
    pub cause: Option<String>,
}

/// The sum is taken in f64, since the errors of a long FP32 sum could by themselves exceed the
/// tolerance.
pub fn cell_value([a, b]: [u64; 2], side: usize, (row, column): (usize, usize)) -> f32 {
    let term = |k| f64::from(validator_entry(a, row + k) * validator_entry(b, k + column));
    (0..side).map(term).sum::<f64>() as f32
}

pub fn is_close(given: f32, right: f32) -> bool {
    (f64::from(given) - f64::from(right)).abs() <= 1e-5 + 1e-5 * f64::from(right).abs()
}

pub fn quorum(gpus: usize) -> usize {
    if gpus < 4 { gpus } else { (3 * gpus).div_ceil(4) }
}

/// Returns the entry for this GPU, which must be the only one.
fn sole<'a, T>(entries: &'a [(usize, T)], gpu: usize, what: &str) -> Result<&'a T> {
    let own = Vec::from_iter(entries.iter().filter(|(other, _)| *other == gpu));
    ensure!(own.len() == 1, "it has {} {what}, not one", own.len());
    Ok(&own[0].1)
}

impl RecordedRun<'_> {
    /// `responses_of` gives the contents of a GPU's file.
    pub fn judge(&self, responses_of: impl Fn(usize) -> Result<Vec<u8>>) -> RunVerdict {
        let check = |gpu, seeds| {
            let responses = responses::read(&responses_of(gpu)?).context("its responses")?;
            self.check_gpu(gpu, seeds, &responses)
        };
        let faults = Vec::from_iter(self.seeds.by_gpu.iter().map(|(&gpu, &seeds)| {
            (gpu, check(gpu, seeds).err().map(|error| format!("{error:#}")))
        }));
        let passed = faults.iter().filter(|(_, fault)| fault.is_none()).count();
        let cause = self.check_node(passed).err().map(|error| format!("{error:#}"));
        RunVerdict { faults, credited_gpus: if cause.is_none() { passed } else { 0 }, cause }
    }

    fn check_gpu(&self, gpu: usize, seeds: [u64; 2], responses: &[Response]) -> Result<()> {
        let side = self.seeds.side;
        let root = sole(&self.computed.roots, gpu, "roots")?.parse().context("its root")?;
        ensure!(
            sole(&self.computed.timings, gpu, "timings")?["n"] == side,
            "it did not use the side {side}"
        );
        let cells = self.challenges.get(&gpu).context("it was given no cell to open")?;
        ensure!(
            responses.iter().map(|response| &response.cell).eq(cells),
            "it opened other cells than those asked"
        );
        for Response { cell: cell @ (i, j), row, path } in responses {
            ensure!(row.len() == 4 * side, "row {i} has {} bytes, not {}", row.len(), 4 * side);
            ensure!(leads_to(root, row, *i, side, path), "row {i} is not what it committed to");
            let given =
                f32::from_le_bytes(*row.as_chunks().0.get(*j).context("a column is past the end")?);
            let right = cell_value(seeds, side, *cell);
            ensure!(is_close(given, right), "cell ({i}, {j}) is {given}, and should be {right}");
        }
        Ok(())
    }

    fn check_node(&self, passed: usize) -> Result<()> {
        let gpus = self.seeds.by_gpu.len();
        let ComputeOutput { roots, timings } = self.computed;
        ensure!(gpus > 0, "no GPU is expected");
        ensure!(
            roots.len() == gpus && timings.len() == gpus,
            "it lists {} roots and {} timings for {gpus} GPUs",
            roots.len(),
            timings.len()
        );
        ensure!(
            passed >= quorum(gpus),
            "{passed} of {gpus} GPUs passed, and {} must",
            quorum(gpus)
        );
        let [_, _, vram] = self.benchmark.figures().context("its benchmark")?;
        ensure!(
            self.seeds.side >= proof_side(vram),
            "{vram} GB calls for the side {}, not {}",
            proof_side(vram),
            self.seeds.side
        );
        let (_, fp32_seconds) = self.benchmark.fp32;
        let allowed = TIME_TOLERANCE + gpus as f64 * fp32_seconds;
        ensure!(self.seconds < allowed, "it took {} s of {allowed:.2} allowed", self.seconds);
        let times = timings
            .iter()
            .map(|(_, timing)| timing["multiplication_time"].as_f64().filter(|time| *time >= 0.0));
        let mean =
            times.sum::<Option<f64>>().context("a multiplication_time is missing or negative")?
                / gpus as f64;
        ensure!(
            mean < fp32_seconds,
            "its products took {mean} s each, and its benchmark {fp32_seconds} s"
        );
        Ok(())
    }
}
