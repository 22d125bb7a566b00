//! Turns the proof of a trusted node into the rates that are expected of all cards of its models.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rigboot_api::Gpu;
use rigboot_delivery::operator_files::EditLock;
use rigboot_formats::Name;
use rigboot_proofs::pog::catalog::nominal_gibibytes;

use super::gpu_model::GpuModel;
use super::rates::{Figure, GIGA, GpuRates, MEGA, MeasuredRates, TERA};

/// What to take from the proof of a trusted node.
pub struct Calibration<'a> {
    pub node: &'a Name,
    pub gpus: &'a [Gpu],
    /// If this is set, the rates hold for this group alone.
    pub group: Option<&'a Name>,
    /// Whether to expect the size and the speed of the cards' memory too.
    pub with_memory: bool,
}

pub struct SavedCalibration {
    /// These are the models whose rates were measured, as the rates file names them.
    pub models: Vec<String>,
    /// This is all that the rates file now holds, with the rates of earlier calibrations.
    pub rates: MeasuredRates,
}

impl Calibration<'_> {
    /// Writes the rates of the node's models to the rates file, and keeps those of other models.
    /// After an error, the file is as it was.
    pub fn save(&self, config_directory: &Path) -> Result<SavedCalibration> {
        let cards_by_model = self.cards_by_model();
        ensure!(
            !cards_by_model.is_empty(),
            "{} has no GPU to measure; for CPUs, set proof.cpu_gops",
            self.node
        );
        let lock = EditLock::take(config_directory)?;
        let mut rates = MeasuredRates::load(config_directory)?;
        for (model, cards) in &cards_by_model {
            let measured = self.lowest_rates(model, cards)?;
            rates.gpu.insert(model.clone(), measured);
        }
        rates.save(&lock, config_directory)?;
        Ok(SavedCalibration {
            models: cards_by_model.keys().map(GpuModel::to_string).collect(),
            rates,
        })
    }

    fn cards_by_model(&self) -> BTreeMap<GpuModel, Vec<&Gpu>> {
        let mut by_model: BTreeMap<GpuModel, Vec<&Gpu>> = BTreeMap::new();
        for gpu in self.gpus.iter().filter(|gpu| gpu.is_in_use() && gpu.product.is_some()) {
            let gibibytes = gpu.memory_bytes.map(nominal_gibibytes);
            let model = GpuModel { id: gpu.id.clone(), gibibytes, group: self.group.cloned() };
            by_model.entry(model).or_default().push(gpu);
        }
        by_model
    }

    /// Every card of a trusted node must pass later proofs, so the slowest card sets the rates.
    fn lowest_rates(&self, model: &GpuModel, cards: &[&Gpu]) -> Result<GpuRates> {
        let lowest = |what: &str, measure: fn(&Gpu) -> Option<f64>, unit: f64| {
            let values: Option<Vec<f64>> = cards.iter().map(|gpu| measure(gpu)).collect();
            let values = values.with_context(|| format!("the {what} of {model} was not proved"))?;
            rounded_down(values.into_iter().fold(f64::MAX, f64::min) / unit)
        };
        let rate_of = |gpu: &Gpu| gpu.product.as_ref()?.operations_per_second;
        let tops = Some(lowest("rate", rate_of, TERA)?);
        let slowest = cards.iter().min_by_key(|gpu| rate_of(gpu).map(|rate| rate as u64));
        let tuning = slowest.and_then(|gpu| Some(gpu.tuning.as_ref()?.in_force));
        let at_settings = tuning.map(|own| own.speed_settings()).filter(|own| !own.is_empty());
        let mut rates = GpuRates { tops, memory_mb: None, giga_reads: None, at_settings };
        if self.with_memory {
            rates.memory_mb = Some(lowest("memory", |gpu| Some(gpu.memory_bytes? as f64), MEGA)?);
            rates.giga_reads =
                Some(lowest("memory", |gpu| gpu.memory.as_ref()?.operations_per_second, GIGA)?);
        }
        Ok(rates)
    }
}

/// Keeps three decimals. Rounding up would expect more than the card has shown.
fn rounded_down(value: f64) -> Result<Figure> {
    Figure::try_from((value * 1e3).floor() / 1e3).map_err(anyhow::Error::msg)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use rigboot_api::GpuTuning;
    use rigboot_formats::gpu_monitor::Tuning;
    use serde_json::{Value, json};

    use super::*;
    use crate::config::RATES_FILE;
    use crate::config::tests::parse;

    const ADA: &str = "10de:2684";
    const NAVI: &str = "1002:744c";
    const ADA_24: &str = "10de:2684/24GB";
    const NAVI_24: &str = "1002:744c/24GB";

    /// Makes a card that has passed both rounds, with 24 GB of memory.
    fn card(id: &str, tops: f64, giga_reads: f64) -> Gpu {
        let round = |rate: f64| json!({"verdict": "pass", "operations_per_second": rate});
        let card = json!({
            "address": "0000:01:00.0", "vendor": "", "id": id, "without_driver": false,
            "disabled": false, "memory_bytes": 25_500_000_000_u64,
            "product": round(tops * TERA), "memory": round(giga_reads * GIGA),
        });
        serde_json::from_value(card).unwrap()
    }

    fn calibrate(
        directory: &Path,
        gpus: &[Gpu],
        group: Option<&Name>,
        with_memory: bool,
    ) -> Result<SavedCalibration> {
        Calibration { node: &"rig1".parse()?, gpus, group, with_memory }.save(directory)
    }

    fn saved_rates(directory: &Path) -> Value {
        let text = fs::read_to_string(directory.join(RATES_FILE)).unwrap();
        toml::from_str::<Value>(&text).unwrap()["gpu"].take()
    }

    #[test]
    fn the_slowest_card_in_use_sets_its_models_rate_rounded_down() {
        let directory = tempfile::tempdir().unwrap();
        let gpus = [
            card(ADA, 310.0, 1.0),
            card(ADA, 300.1239, 1.0),
            Gpu { disabled: true, ..card(ADA, 5.0, 1.0) },
            Gpu { product: None, ..card("8086:56a0", 5.0, 1.0) },
            card(NAVI, 90.0, 1.0),
        ];
        let saved = calibrate(directory.path(), &gpus, None, false).unwrap();
        assert_eq!(saved.models, [NAVI_24, ADA_24]);
        assert_eq!(
            saved_rates(directory.path()),
            json!({ADA_24: {"tops": 300.123}, NAVI_24: {"tops": 90.0}})
        );
    }

    #[test]
    fn each_memory_figure_is_the_lowest_of_any_card() {
        let directory = tempfile::tempdir().unwrap();
        let small = Gpu { memory_bytes: Some(25_000_000_000), ..card(ADA, 310.0, 9.0) };
        calibrate(directory.path(), &[small, card(ADA, 300.0, 7.5)], None, true).unwrap();
        assert_eq!(
            saved_rates(directory.path()),
            json!({ADA_24: {"tops": 300.0, "memory_mb": 25000.0, "giga_reads": 7.5}})
        );
    }

    #[test]
    fn the_head_expects_a_groups_rates_in_that_group_and_keeps_earlier_calibrations() {
        let directory = tempfile::tempdir().unwrap();
        let lab: Name = "lab".parse().unwrap();
        let first = [card(ADA, 300.0, 1.0), card(NAVI, 90.0, 1.0)];
        calibrate(directory.path(), &first, None, false).unwrap();
        calibrate(directory.path(), &[card(ADA, 200.0, 1.0)], Some(&lab), false).unwrap();

        let mut settings = parse(&format!("[proof.gpu.'{NAVI}']\ntops = 50")).unwrap().proof;
        settings.load_files(directory.path()).unwrap();
        let expected = |model, group| {
            let size = Some(25_500_000_000);
            settings.expected_of(model, size, group, &Tuning::default()).operations_per_second
        };
        let other_group = Name::default();
        assert_eq!(expected(ADA, &lab), Some(200e12));
        assert_eq!(expected(ADA, &other_group), Some(300e12));
        assert_eq!(expected(NAVI, &lab), Some(50e12), "rigboot.toml wins over the rates file");
    }

    #[test]
    fn measured_rates_hold_only_for_cards_of_the_same_size_and_settings() {
        let directory = tempfile::tempdir().unwrap();
        let limited = Tuning { power_limit_watts: Some(90), ..Tuning::default() };
        let tuning = Some(GpuTuning { in_force: limited, ..GpuTuning::default() });
        let polaris = |gibibytes: u64, tops| Gpu {
            memory_bytes: Some(gibibytes << 30),
            ..card("1002:67df", tops, 1.0)
        };
        calibrate(
            directory.path(),
            &[polaris(8, 4.0), Gpu { tuning, ..polaris(4, 3.0) }],
            None,
            true,
        )
        .unwrap();
        let mut settings = parse("").unwrap().proof;
        settings.load_files(directory.path()).unwrap();
        let tops = |gibibytes: u64, tuning| {
            let expected =
                settings.expected_of("1002:67df", Some(gibibytes << 30), &Name::default(), &tuning);
            expected.operations_per_second.map(|rate| rate / TERA)
        };
        let with_fan = Tuning { fan_percent: Some(70), ..limited };
        assert_eq!([tops(8, Tuning::default()), tops(4, with_fan)], [Some(4.0), Some(3.0)]);
        assert_eq!([tops(8, limited), tops(4, Tuning::default()), tops(16, limited)], [None; 3]);
    }

    #[test]
    fn a_calibration_that_lacks_a_figure_fails_and_leaves_the_file_alone() {
        let directory = tempfile::tempdir().unwrap();
        calibrate(directory.path(), &[card(NAVI, 90.0, 1.0)], None, false).unwrap();
        let before = saved_rates(directory.path());
        let without_memory_round = Gpu { memory: None, ..card(ADA, 300.0, 1.0) };
        for (gpus, cause) in [
            (vec![], "rig1 has no GPU to measure; for CPUs, set proof.cpu_gops"),
            (
                vec![card(NAVI, 80.0, 1.0), without_memory_round],
                "the memory of 10de:2684/24GB was not proved",
            ),
            (vec![card(ADA, 0.0001, 1.0)], "the figure must lie between 0.001 and 10000000"),
        ] {
            let error = calibrate(directory.path(), &gpus, None, true).err().unwrap();
            assert_eq!(error.to_string(), cause);
            assert_eq!(saved_rates(directory.path()), before);
        }
    }
}
