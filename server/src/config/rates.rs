//! The rates that are expected of each GPU model, and `rates.toml`, which holds the measured ones.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use rigboot_delivery::operator_files::EditLock;
use rigboot_formats::gpu_monitor::Tuning;
use rigboot_formats::text::TextFile;
use rigboot_formats::version::V1;
use rigboot_proofs::sizing::Expected;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::gpu_model::GpuModel;

/// `rigboot node calibrate` writes this file into the configuration directory.
pub const RATES_FILE: &str = "rates.toml";

const MIN_FIGURE: f64 = 0.001;
const MAX_FIGURE: f64 = 1e7;

// The settings count in tera-operations, megabytes and giga-reads. These are the factors.
pub(super) const TERA: f64 = 1e12;
pub(super) const GIGA: f64 = 1e9;
pub(super) const MEGA: f64 = 1e6;

/// A rate or a size that the operator expects, in the unit that its key names.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "f64")]
#[schemars(extend("minimum" = MIN_FIGURE, "maximum" = MAX_FIGURE))]
pub struct Figure(pub(super) f64);

impl TryFrom<f64> for Figure {
    type Error = String;

    fn try_from(figure: f64) -> Result<Self, String> {
        (MIN_FIGURE..=MAX_FIGURE)
            .contains(&figure)
            .then_some(Self(figure))
            .ok_or_else(|| format!("the figure must lie between {MIN_FIGURE} and {MAX_FIGURE}"))
    }
}

/// Each of these tables says what the head expects of one GPU model. `ID` is the model's PCI ID as
/// `VENDOR:DEVICE`, such as `"10de:2684"`. Add a memory size, as in `"1002:67df/8GB"`, for the cards
/// of that size. Add `@GROUP` for the cards of one group. A table with a group wins over one
/// without, and then a table with a size wins over one without.
///
/// `rigboot node calibrate` measures a node that you trust. It writes the figures of the slowest
/// card of each model and size to `config/rates.toml`, as `[gpu."ID"]` tables with these same keys.
/// It writes `memory_mb` and `giga_reads` only with `--memory`, and adds `@GROUP` with `--group`. A
/// table in `rigboot.toml` replaces the whole table of the same `ID` in `rates.toml`. If it has no
/// size, it replaces the tables of all sizes.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GpuRates {
    /// This is the model's expected rate, in 10¹² operations a second. The head then sizes a round
    /// for ten seconds of work, and allows 1.25 times the expected time plus 0.5 seconds. Without
    /// this key, the model's floor and the fleet's median judge the card.
    pub tops: Option<Figure>,
    /// This is the size of the model's memory in megabytes, from which the head sizes the memory
    /// round.
    #[schemars(extend("x-default" = "what the card reports"))]
    pub memory_mb: Option<Figure>,
    /// This is the model's expected rate in the memory round, in 10⁹ reads a second. Without this
    /// key, the memory round has no deadline.
    pub giga_reads: Option<Figure>,
    /// The two rates hold only for cards with just this power limit and these clocks, written as
    /// `rigboot node calibrate` writes them. The empty text stands for a card that is not tuned,
    /// and is the default in `rates.toml`.
    #[schemars(extend("x-default" = "any settings"))]
    pub at_settings: Option<String>,
}

impl GpuRates {
    pub(super) fn expected(&self, tuning: &Tuning) -> Expected {
        let holds = self.at_settings.as_ref().is_none_or(|own| *own == tuning.speed_settings());
        Expected {
            operations_per_second: self.tops.filter(|_| holds).map(|rate| rate.0 * TERA),
            memory_bytes: self.memory_mb.map(|size| (size.0 * MEGA) as u64),
            reads_per_second: self.giga_reads.filter(|_| holds).map(|rate| rate.0 * GIGA),
            least: None,
        }
    }
}

/// The contents of `rates.toml`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MeasuredRates {
    format: V1,
    pub gpu: BTreeMap<GpuModel, GpuRates>,
}

impl MeasuredRates {
    pub(super) fn load(config_directory: &Path) -> Result<Self> {
        let path = config_directory.join(RATES_FILE);
        if path.exists() { TextFile::read_plain(&path)?.toml() } else { Ok(Self::default()) }
    }

    pub(super) fn save(&self, lock: &EditLock, config_directory: &Path) -> Result<()> {
        let title =
            "# Written by `rigboot node calibrate`. [proof.gpu] in rigboot.toml overrides it.";
        let text = format!("{title}\n{}", toml::to_string(self)?);
        lock.write(&config_directory.join(RATES_FILE), 0o644, text.as_bytes())
    }
}
