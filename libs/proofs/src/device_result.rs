//! What a proof found out about one device.

use rigboot_formats::text::printable;
use serde::{Deserialize, Serialize};

use crate::messages::{Answer, Facts, Figures};
use crate::pog::table::{GpuTable, Reported, require_positive};
use crate::round::{Judgement, Verdict};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceResult {
    pub device: String,
    pub facts: Option<Facts>,
    pub speed: Option<Judgement>,
    pub memory: Option<Judgement>,
    pub figures: Option<Result<Figures, String>>,
}

impl DeviceResult {
    /// Replaces the earlier result of the same kind of round.
    pub fn record(&mut self, judgement: Judgement) {
        if judgement.workload.work.fills_memory() {
            self.memory = Some(judgement);
        } else {
            self.speed = Some(judgement);
        }
    }

    /// Returns the round that fails the device, if any. A GPU's memory round is advisory unless the
    /// operator has set its rate.
    pub fn failure(&self) -> Option<&Judgement> {
        let binding = self.memory.iter().filter(|memory| memory.workload.deadline.is_some());
        self.speed.iter().chain(binding).find(|judgement| judgement.verdict != Verdict::Pass)
    }

    pub fn reported(&self, table: &GpuTable) -> Option<Reported> {
        let figures = *self.figures.as_ref()?.as_ref().ok()?;
        let name = &self.facts.as_ref()?.name;
        let identify =
            |fp16| table.identify([fp16, figures.fp32_tflops, figures.usable_vram_gb], name).ok();
        Some(Reported { figures, nearest: figures.fp16_tflops.and_then(identify) })
    }

    /// Describes a problem that does not fail the device.
    pub fn warning(&self) -> Option<String> {
        let memory = self
            .memory
            .as_ref()
            .filter(|memory| memory.verdict != Verdict::Pass && self.failure().is_none());
        let figures = self.figures.as_ref().and_then(|figures| figures.as_ref().err());
        memory
            .map(|memory| format!("memory: {memory}"))
            .or(figures.map(|cause| format!("cannot be measured: {cause}")))
    }
}

pub(crate) fn checked_figures(answer: Answer) -> Result<Figures, String> {
    match answer {
        Answer::Figures(figures) => {
            let mut all = figures
                .fp16_tflops
                .into_iter()
                .chain([figures.fp32_tflops, figures.usable_vram_gb]);
            all.try_for_each(require_positive).map(|()| figures).map_err(|error| error.to_string())
        }
        Answer::Error(cause) => Err(printable(&cause, 200)),
        _ => Err("it answered something else".into()),
    }
}
