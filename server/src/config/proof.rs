//! The `[proof]` table, and the settings for proofs that result from it and the files beside it.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use rigboot_formats::Name;
use rigboot_formats::gpu_monitor::Tuning;
use rigboot_formats::node_paths::WORK_TARGET;
use rigboot_formats::text::{TextFile, Within};
use rigboot_proofs::pog::table::GpuTable;
use rigboot_proofs::pos::K;
use rigboot_proofs::sizing::{Expected, SpaceSettings};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::gpu_model::GpuModel;
use super::rates::{Figure, GIGA, GpuRates, MEGA, MeasuredRates};
use super::{Nodes, RATES_FILE};

/// The operator's own table of GPU models has this name in the configuration directory.
pub const TABLE_FILE: &str = "gpu-performance.yaml";

const DEFAULT_CONCURRENCY: NonZeroU16 = NonZeroU16::new(256).unwrap();
const DEFAULT_RETEST_SECONDS: u32 = 120;
/// The longest interval is a year.
const INTERVAL_MINUTES: RangeInclusive<f64> = 0.0..=525_600.0;
const MEMORY_PERCENT: RangeInclusive<i64> = 1..=95;
const ANSWER_SECONDS: RangeInclusive<f64> = 0.01..=60.0;

/// The head proves each node's hardware after the node has booted, and then again on a schedule.
/// The proof of GPU and the proof of space share this schedule and the paused units.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ProofTable {
    /// This is the expected rate of a node's CPU, in 10⁹ operations a second. A CPU that misses the
    /// deadline for this rate gets the verdict `slow`. Without this key, the head reports the
    /// measured rate with "no expectation set".
    cpu_gops: Option<Figure>,
    /// After the proof at boot, the head proves a node again each time that this many minutes have
    /// passed. With 0, it proves a node only at boot and on request.
    #[schemars(with = "f64", range(min = *INTERVAL_MINUTES.start(), max = *INTERVAL_MINUTES.end()))]
    interval_minutes: Spanned<f64>,
    /// A node gets a warning once its scheduled proof is overdue by this many minutes, as happens
    /// when its cards are always busy.
    #[schemars(with = "f64", range(min = *INTERVAL_MINUTES.start(), max = *INTERVAL_MINUTES.end()))]
    overdue_minutes: Spanned<f64>,
    /// A card's new power limit, clocks or fan settings count as good once it has passed a proof
    /// with them, and its node has then run for this many minutes.
    #[schemars(with = "f64", range(min = *INTERVAL_MINUTES.start(), max = *INTERVAL_MINUTES.end()))]
    tuning_trial_minutes: Spanned<f64>,
    /// A card may be `wrong` only because of a new release. When its node then boots another
    /// release, the head burns the node in for this many seconds.
    #[schemars(with = "u32", range(min = 1, max = 3600), extend("default" = DEFAULT_RETEST_SECONDS))]
    retest_seconds: Within<1, 3600>,
    /// The head adds a random delay of up to this many seconds to each interval.
    random_delay_seconds: u32,
    /// The head proves at most this many nodes at once. Burn-ins have a separate limit of the same size. A change takes a restart of the head.
    concurrency: NonZeroU16,
    /// These systemd units are frozen while a node is proved, and keep their memory meanwhile. A
    /// target stands for the units that it wants.
    pause: Vec<String>,
    #[schemars(with = "BTreeMap<String, GpuRates>")]
    gpu: BTreeMap<GpuModel, GpuRates>,
    space: SpaceTable,
}

impl Default for ProofTable {
    fn default() -> Self {
        Self {
            cpu_gops: None,
            interval_minutes: Spanned::new(0..0, 1440.0),
            overdue_minutes: Spanned::new(0..0, 2880.0),
            tuning_trial_minutes: Spanned::new(0..0, 10.0),
            retest_seconds: Within(DEFAULT_RETEST_SECONDS),
            random_delay_seconds: 900,
            concurrency: DEFAULT_CONCURRENCY,
            pause: vec![WORK_TARGET.into()],
            gpu: BTreeMap::new(),
            space: SpaceTable::default(),
        }
    }
}

/// These keys set up the proof of space, which tests a node's CPU and RAM. They apply to nodes
/// whose release has the plugin `pos-worker`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct SpaceTable {
    /// This sets the size of a plot. A plot takes 43 MB at 20, and each step up doubles its size
    /// and the time to build it. A rollout compares a node's rate with its earlier rate, so do not
    /// change this key together with a rollout.
    #[schemars(with = "u32", range(min = K::MIN.get(), max = K::MAX.get()))]
    k: K,
    /// In the memory round, a node fills this percentage of its RAM with plots. A round has at
    /// least one plot and at most 16,384. Lower this value if a node refuses the round for lack of
    /// RAM, or is `silent` because it takes too long.
    #[schemars(with = "Option<i64>")]
    #[schemars(range(min = *MEMORY_PERCENT.start(), max = *MEMORY_PERCENT.end()))]
    #[schemars(extend("default" = SpaceSettings::default().memory_percent))]
    memory_percent: Option<Spanned<i64>>,
    /// This is the amount of RAM, in megabytes, of which `memory_percent` is taken. Without this
    /// key, a node sets the size of its own round.
    #[schemars(extend("x-default" = "what the node reports"))]
    memory_mb: Option<Figure>,
    /// A node is expected to build this many plots a second, at this `k`. The head then asks for
    /// ten seconds' worth of plots, and allows 1.25 times the expected time plus 0.5 seconds.
    /// Without this key, the speed round has no deadline. `rigboot node show` prints the rate that
    /// a node has reached.
    plots_per_second: Option<Figure>,
    /// A node has this many seconds to answer in the memory round, and 0.5 ms more for each plot.
    /// The network's delay counts against this time. A longer time lets a node rebuild more plots
    /// instead of holding them.
    #[schemars(with = "Option<f64>")]
    #[schemars(range(min = *ANSWER_SECONDS.start(), max = *ANSWER_SECONDS.end()))]
    #[schemars(extend("default" = SpaceSettings::default().answer_time.as_secs_f64()))]
    answer_seconds: Option<Spanned<f64>>,
}

impl SpaceTable {
    fn settings(&self, file: &TextFile) -> Result<SpaceSettings> {
        let mut settings = SpaceSettings { k: self.k, ..SpaceSettings::default() };
        if let Some(percent) = &self.memory_percent {
            let fault = "memory_percent must lie between 1 and 95";
            settings.memory_percent = within(percent, MEMORY_PERCENT, file, fault)? as u8;
        }
        if let Some(seconds) = &self.answer_seconds {
            let fault = "answer_seconds must lie between 0.01 and 60";
            settings.answer_time =
                Duration::from_secs_f64(within(seconds, ANSWER_SECONDS, file, fault)?);
        }
        Ok(settings)
    }

    fn expected(&self) -> Expected {
        Expected {
            operations_per_second: self.plots_per_second.map(|rate| rate.0),
            memory_bytes: self.memory_mb.map(|size| (size.0 * MEGA) as u64),
            ..Expected::default()
        }
    }
}

/// Returns the value if it lies in `range`, and otherwise reports `fault` at the value's line.
fn within<T: Copy + PartialOrd>(
    value: &Spanned<T>,
    range: RangeInclusive<T>,
    file: &TextFile,
    fault: &str,
) -> Result<T> {
    ensure!(range.contains(value.get_ref()), file.error_at(value.span().start, fault));
    Ok(*value.get_ref())
}

#[derive(Default)]
pub struct ProofSettings {
    pub expected_of_cpu: Expected,
    pub expected_of_space: Expected,
    pub space: SpaceSettings,
    /// With `None`, a node is proved only after a boot and on request.
    pub interval_ms: Option<u64>,
    pub overdue_ms: u64,
    pub tuning_trial_ms: u64,
    pub retest_seconds: u32,
    pub random_delay_ms: u64,
    pub concurrency: usize,
    pub pause: Vec<String>,
    pub table: GpuTable,
    pub rates: BTreeMap<GpuModel, GpuRates>,
}

impl ProofSettings {
    pub(super) fn resolve(written: ProofTable, file: &TextFile) -> Result<Self> {
        let fault = "interval_minutes must lie between 0, for never, and a year's";
        let minutes = within(&written.interval_minutes, INTERVAL_MINUTES, file, fault)?;
        let as_ms = |minutes| {
            let fault = "the minutes must lie between 0 and a year's";
            within(minutes, INTERVAL_MINUTES, file, fault).map(|minutes| (minutes * 60e3) as u64)
        };
        Ok(Self {
            retest_seconds: written.retest_seconds.0,
            overdue_ms: as_ms(&written.overdue_minutes)?,
            tuning_trial_ms: as_ms(&written.tuning_trial_minutes)?,
            expected_of_cpu: Expected {
                operations_per_second: written.cpu_gops.map(|rate| rate.0 * GIGA),
                ..Expected::default()
            },
            expected_of_space: written.space.expected(),
            space: written.space.settings(file)?,
            interval_ms: (minutes > 0.0).then_some((minutes * 60e3) as u64),
            random_delay_ms: u64::from(written.random_delay_seconds) * 1000,
            concurrency: written.concurrency.get().into(),
            pause: written.pause,
            table: GpuTable::default(),
            rates: written.gpu,
        })
    }

    /// Adds the measured rates and the operator's table of GPU models, where those files exist.
    pub(super) fn load_files(&mut self, config_directory: &Path) -> Result<()> {
        let mut measured = MeasuredRates::load(config_directory)?.gpu;
        measured.retain(|model, _| {
            !self.rates.contains_key(&GpuModel { gibibytes: None, ..model.clone() })
        });
        for (model, mut rates) in measured {
            rates.at_settings.get_or_insert_default();
            self.rates.entry(model).or_insert(rates);
        }
        let table_path = config_directory.join(TABLE_FILE);
        if table_path.exists() {
            self.table = GpuTable::parse(&TextFile::read_plain(&table_path)?)?;
        }
        Ok(())
    }

    /// Lists the rates that are for a group which does not exist.
    pub(super) fn faults(&self, nodes: &Nodes) -> impl Iterator<Item = String> {
        self.rates.keys().filter_map(|model| {
            let group = model.group.as_ref().filter(|group| !nodes.has_group(group))?;
            Some(format!(
                "the rates of {model} in {RATES_FILE} or [proof.gpu] are for no node, since rigboot.toml has no group named {group}; remove them, or use `rigboot group rename`"
            ))
        })
    }

    /// Returns what the operator expects of a card with this PCI ID, memory and tuning.
    pub fn expected_of(
        &self,
        id: &str,
        memory_bytes: Option<u64>,
        group: &Name,
        tuning: &Tuning,
    ) -> Expected {
        let fitting = self.rates.iter().filter(|(model, _)| {
            model.fits(id, memory_bytes) && model.group.as_ref().is_none_or(|own| own == group)
        });
        let closest = fitting.max_by_key(|(model, _)| model.rank());
        closest.map(|(_, rates)| rates.expected(tuning)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::parse;

    #[test]
    fn the_proof_of_space_takes_its_settings_and_refuses_those_out_of_range() {
        let with =
            |lines: &str| parse(&format!("[proof.space]\n{lines}")).map(|config| config.proof);
        let proof = with(
            "k = 22\nmemory_percent = 70\nanswer_seconds = 2\nmemory_mb = 8000\nplots_per_second = 3",
        )
        .unwrap();
        let k = 22.try_into().unwrap();
        let answer_time = Duration::from_secs(2);
        assert_eq!(proof.space, SpaceSettings { k, memory_percent: 70, answer_time });
        let Expected { operations_per_second, memory_bytes, .. } = proof.expected_of_space;
        assert_eq!((operations_per_second, memory_bytes), (Some(3.0), Some(8_000_000_000)));
        for (line, wanted) in [
            ("k = 26", ":2: K must be a whole number from 15 to 25"),
            ("memory_percent = 96", ":2: memory_percent must lie between 1 and 95"),
            ("answer_seconds = nan", ":2: answer_seconds must lie between 0.01 and 60"),
        ] {
            let refusal = format!("{:#}", with(line).err().unwrap());
            assert!(refusal.contains(wanted), "{refusal}");
        }
    }
}
