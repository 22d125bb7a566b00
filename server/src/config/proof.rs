//! The `[proof]` table, `rates.toml` and the table of GPU models.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use rigboot_formats::Name;
use rigboot_formats::node_paths::WORK_TARGET;
use rigboot_formats::text::TextFile;
use rigboot_formats::version::V1;
use rigboot_proofs::pog::table::Table;
use rigboot_proofs::pos::K;
use rigboot_proofs::sizing::{Expected, SpaceSettings};
use serde::{Deserialize, Serialize};
use toml::Spanned;

/// What `rigboot node calibrate` writes.
pub const RATES_FILE: &str = "rates.toml";
pub const TABLE_FILE: &str = "gpu-performance.yaml";

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Entry {
    cpu_gops: Option<Figure>,
    interval_minutes: Spanned<f64>,
    random_delay_seconds: u32,
    concurrency: std::num::NonZeroU16,
    pause: Vec<String>,
    gpu: BTreeMap<Model, Rates>,
    space: SpaceEntry,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SpaceEntry {
    k: K,
    memory_percent: Option<Spanned<i64>>,
    memory_mb: Option<Figure>,
    plots_per_second: Option<Figure>,
    answer_seconds: Option<Spanned<f64>>,
}

impl SpaceEntry {
    fn settings(&self, file: &TextFile) -> Result<SpaceSettings> {
        let mut settings = SpaceSettings { k: self.k, ..SpaceSettings::default() };
        if let Some(percent) = &self.memory_percent {
            let fault = "memory_percent must lie between 1 and 95";
            ensure!(
                (1..=95).contains(percent.get_ref()),
                file.error_at(percent.span().start, fault)
            );
            settings.memory_percent = *percent.get_ref() as u8;
        }
        if let Some(seconds) = &self.answer_seconds {
            let fault = "answer_seconds must lie between 0.01 and 60";
            ensure!(
                (0.01..=60.0).contains(seconds.get_ref()),
                file.error_at(seconds.span().start, fault)
            );
            settings.answer_time = Duration::from_secs_f64(*seconds.get_ref());
        }
        Ok(settings)
    }

    fn expected(&self) -> Expected {
        Expected {
            operations_per_second: self.plots_per_second.map(|rate| rate.0),
            memory_bytes: self.memory_mb.map(|size| (size.0 * 1e6) as u64),
            ..Expected::default()
        }
    }
}

impl Default for Entry {
    fn default() -> Self {
        Self {
            cpu_gops: None,
            interval_minutes: Spanned::new(0..0, 1440.0),
            random_delay_seconds: 900,
            concurrency: std::num::NonZeroU16::MIN.saturating_add(255),
            pause: vec![WORK_TARGET.into()],
            gpu: BTreeMap::new(),
            space: SpaceEntry::default(),
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Figure(f64);

impl TryFrom<f64> for Figure {
    type Error = &'static str;

    fn try_from(figure: f64) -> Result<Self, Self::Error> {
        (0.001..=1e7)
            .contains(&figure)
            .then_some(Self(figure))
            .ok_or("the figure must lie between 0.001 and 10000000")
    }
}

/// `VENDOR:DEVICE`, or `VENDOR:DEVICE@GROUP`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Model(String);

impl TryFrom<String> for Model {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let (id, group) = text.trim().split_once('@').unwrap_or((text.trim(), "default"));
        let is_number =
            |part: &str| part.len() == 4 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
        ensure!(
            id.split_once(':')
                .is_some_and(|(vendor, device)| is_number(vendor) && is_number(device))
                && group.parse::<Name>().is_ok(),
            "{text:?} is no model; write its PCI ID, as \"10de:2684\" or \"10de:2684@GROUP\""
        );
        Ok(Self(text.trim().to_lowercase()))
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rates {
    pub tops: Option<Figure>,
    pub memory_mb: Option<Figure>,
    pub giga_reads: Option<Figure>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MeasuredRates {
    format: V1,
    pub gpu: BTreeMap<Model, Rates>,
}

impl MeasuredRates {
    /// `config` is that directory.
    pub fn load(config: &Path) -> Result<Self> {
        let path = config.join(RATES_FILE);
        if path.exists() { TextFile::read(&path)?.toml() } else { Ok(Self::default()) }
    }

    pub fn save(&self, config: &Path) -> Result<()> {
        let title =
            "# Written by `rigboot node calibrate`. [proof.gpu] in rigboot.toml overrides it.";
        rigboot_delivery::files::replace(
            config.join(RATES_FILE),
            0o644,
            format!("{title}\n{}", toml::to_string(self)?),
        )
    }
}

#[derive(Default)]
pub struct ProofSettings {
    pub expected_of_cpu: Expected,
    pub expected_of_space: Expected,
    pub space: SpaceSettings,
    /// `None`: only after a boot and on request.
    pub interval_ms: Option<u64>,
    pub random_delay_ms: u64,
    pub concurrency: usize,
    pub pause: Vec<String>,
    pub table: Table,
    pub rates: BTreeMap<Model, Rates>,
}

impl ProofSettings {
    pub(super) fn resolve(entry: Entry, file: &TextFile) -> Result<Self> {
        let minutes = *entry.interval_minutes.get_ref();
        let fault = || {
            file.error_at(
                entry.interval_minutes.span().start,
                "interval_minutes must lie between 0, for never, and a year's",
            )
        };
        ensure!((0.0..=525_600.0).contains(&minutes), fault());
        Ok(Self {
            expected_of_cpu: Expected {
                operations_per_second: entry.cpu_gops.map(|rate| rate.0 * 1e9),
                ..Expected::default()
            },
            expected_of_space: entry.space.expected(),
            space: entry.space.settings(file)?,
            interval_ms: (minutes > 0.0).then_some((minutes * 60e3) as u64),
            random_delay_ms: u64::from(entry.random_delay_seconds) * 1000,
            concurrency: entry.concurrency.get().into(),
            pause: entry.pause,
            table: Table::default(),
            rates: entry.gpu,
        })
    }

    /// Adds what the other two files in `config` say.
    pub(super) fn load_files(&mut self, config: &Path) -> Result<()> {
        for (model, rates) in MeasuredRates::load(config)?.gpu {
            self.rates.entry(model).or_insert(rates);
        }
        if config.join(TABLE_FILE).exists() {
            self.table = Table::parse(&TextFile::read(&config.join(TABLE_FILE))?)?;
        }
        Ok(())
    }

    pub fn expected_of(&self, model: &str, group: &Name) -> Expected {
        let rates = [format!("{model}@{group}"), model.into()]
            .into_iter()
            .find_map(|key| self.rates.get(&Model(key)));
        let scaled =
            |figure: fn(&Rates) -> Option<Figure>, unit: f64| Some(figure(rates?)?.0 * unit);
        Expected {
            operations_per_second: scaled(|rates| rates.tops, 1e12),
            memory_bytes: scaled(|rates| rates.memory_mb, 1e6).map(|bytes| bytes as u64),
            reads_per_second: scaled(|rates| rates.giga_reads, 1e9),
        }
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
        let (k, answer_time) = (22.try_into().unwrap(), Duration::from_secs(2));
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
