//! What a trial found out about one device.

use rigboot_formats::text::printable;
use serde::{Deserialize, Serialize};

use crate::messages::{Answer, Facts, Figures};
use crate::pog::table::{Reported, Table, require_positive};
use crate::round::{Judgement, Verdict};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub device: String,
    pub facts: Option<Facts>,
    pub speed: Option<Judgement>,
    pub memory: Option<Judgement>,
    pub figures: Option<Result<Figures, String>>,
}

impl Standing {
    /// Takes it as the last word on its kind of round.
    pub fn note(&mut self, judgement: Judgement) {
        let is_memory = judgement.workload.work.fills_memory();
        *(if is_memory { &mut self.memory } else { &mut self.speed }) = Some(judgement);
    }

    /// A GPU's memory round is advisory unless the operator has set its rate.
    pub fn failure(&self) -> Option<&Judgement> {
        let binding = self.memory.iter().filter(|memory| memory.workload.deadline.is_some());
        self.speed.iter().chain(binding).find(|judgement| judgement.verdict != Verdict::Pass)
    }

    pub fn reported(&self, table: &Table) -> Option<Reported> {
        let (figures, name) = (*self.figures.as_ref()?.as_ref().ok()?, &self.facts.as_ref()?.name);
        let identify =
            |fp16| table.identify([fp16, figures.fp32_tflops, figures.usable_vram_gb], name).ok();
        Some(Reported { figures, nearest: figures.fp16_tflops.and_then(identify) })
    }

    /// What went wrong and does not fail the device.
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
