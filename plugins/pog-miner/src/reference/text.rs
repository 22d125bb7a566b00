//! The protocol's text: its two input files, and what its modes print.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use rigboot_formats::text::TextFile;
use rigboot_proofs::pog::table::require_positive;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// A product of this side takes 256 GiB.
const MAX_SIDE: usize = 1 << 18;

/// The contents of `seeds.txt`.
pub struct Seeds {
    pub side: usize,
    /// Each GPU has a seed for A and one for B.
    pub by_gpu: BTreeMap<usize, [u64; 2]>,
}

impl Seeds {
    pub fn parse(file: &TextFile) -> Result<Self> {
        let mut lines = file.content_lines();
        let (number, first) = lines.next().unwrap_or((1, ""));
        let side =
            (first.parse().ok().filter(|side| (1..=MAX_SIDE).contains(side))).ok_or_else(|| {
                file.error_on_line(number, format!("expected the side, from 1 to {MAX_SIDE}"))
            })?;
        let entry = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
            [gpu, a, b] => Some((gpu.parse().ok()?, [a.parse().ok()?, b.parse().ok()?])),
            _ => None,
        };
        let by_gpu = lines.map(|(number, line)| {
            entry(line).ok_or_else(|| file.error_on_line(number, "expected GPU SEED SEED"))
        });
        Ok(Self { side, by_gpu: by_gpu.collect::<Result<_>>()? })
    }
}

/// `challenge_indices.txt` lists the rows and columns that each GPU must open.
pub type Challenges = BTreeMap<usize, Vec<(usize, usize)>>;

pub fn parse_challenges(file: &TextFile, side: usize) -> Result<Challenges> {
    let cell = |text: &str| {
        let (row, column) = text.split_once(',')?;
        Some((row.trim().parse().ok()?, column.trim().parse().ok()?))
            .filter(|&(row, column)| row < side && column < side)
    };
    let entry = |line: &str| {
        let (gpu, cells) = line.split_once(char::is_whitespace)?;
        Some((gpu.parse().ok()?, cells.split(';').map(cell).collect::<Option<_>>()?))
    };
    let fault = |number| {
        file.error_on_line(
            number,
            format!("expected GPU ROW,COLUMN[;ROW,COLUMN], all below {side}"),
        )
    };
    file.content_lines().map(|(number, line)| entry(line).ok_or_else(|| fault(number))).collect()
}

/// The line that `benchmark` prints.
#[derive(Debug)]
pub struct BenchmarkLine {
    pub gpus: i64,
    pub vram_gb: f64,
    /// Each product has its side and its seconds.
    pub fp16: (i64, f64),
    pub fp32: (i64, f64),
}

/// Reads a number as Python does, which allows `_` between digits.
fn number<T: FromStr>(field: Option<&str>) -> Result<T> {
    let field = field.context("the benchmark's line has fewer than six fields")?;
    let parts = Vec::from_iter(field.split('_'));
    let digit = |character: char| character.is_ascii_digit();
    let joins_digits =
        parts.windows(2).all(|pair| pair[0].ends_with(digit) && pair[1].starts_with(digit));
    (parts.concat().parse().ok().filter(|_| joins_digits))
        .with_context(|| format!("{field:?} in the benchmark's line is no number of its kind"))
}

impl BenchmarkLine {
    pub fn parse(text: &str) -> Result<Self> {
        let mut fields = text.split_whitespace();
        Ok(Self {
            gpus: number(fields.next())?,
            vram_gb: number(fields.next())?,
            fp16: (number(fields.next())?, number(fields.next())?),
            fp32: (number(fields.next())?, number(fields.next())?),
        })
    }

    /// Returns the FP16 and FP32 TFLOPS, and the usable VRAM.
    pub fn figures(&self) -> Result<[f64; 3]> {
        let tflops = |(side, seconds): (i64, f64)| 2.0 * (side as f64).powi(3) / seconds / 1e12;
        let figures = [tflops(self.fp16), tflops(self.fp32), self.vram_gb];
        figures
            .into_iter()
            .chain([self.gpus as f64, self.fp16.1, self.fp32.1])
            .try_for_each(require_positive)?;
        Ok(figures)
    }
}

/// What `compute` prints, by GPU.
pub struct ComputeOutput {
    pub roots: Vec<(usize, String)>,
    pub timings: Vec<(usize, Value)>,
}

impl ComputeOutput {
    pub fn parse(text: &str) -> Result<Self> {
        fn list<T: DeserializeOwned>(text: &str, title: &str) -> Result<T> {
            let line = text
                .lines()
                .rfind(|line| line.starts_with(title))
                .with_context(|| format!("there is no line `{title}`"))?;
            let json = line.split_once(": ").map_or("", |(_, json)| json);
            ensure!(json.len() < 1 << 20, "the line `{title}` is too long");
            serde_json::from_str(json).with_context(|| format!("the line `{title}` is malformed"))
        }
        Ok(Self { roots: list(text, "Root hashes:")?, timings: list(text, "Timings:")? })
    }
}
