use rigboot_proofs::messages::Work;
pub use rigboot_proofs::pog::table::Reported;
use rigboot_proofs::round::Judgement;
pub use rigboot_proofs::round::{Verdict, operations};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Gpu {
    pub address: String,
    pub vendor: String,
    /// `VENDOR:DEVICE`.
    pub id: String,
    pub driver: Option<String>,
    /// udev has finished, and no driver took it.
    pub without_driver: bool,
    /// Why not, where that is known.
    pub cause: Option<String>,
    /// The operator has taken it out of the proofs.
    pub disabled: bool,
    /// It is part of the processor, and Slurm does not get it.
    #[serde(default)]
    pub integrated: bool,
    pub product: Option<RoundResult>,
    pub memory: Option<RoundResult>,
    /// What is amiss and does not fail it, such as a rate far below its model's.
    pub warning: Option<String>,
    /// These four are the node's word.
    pub name: Option<String>,
    pub backend: Option<String>,
    pub memory_bytes: Option<u64>,
    #[schema(value_type = Option<Object>)]
    pub reported: Option<Reported>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ProofAttempt {
    pub at_ms: u64,
    /// `cpu`, `space`, or a PCI address.
    pub device: String,
    #[serde(flatten)]
    pub result: RoundResult,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RoundResult {
    #[schema(value_type = String)]
    pub verdict: Verdict,
    pub cause: Option<String>,
    /// N, for a product.
    pub size: Option<u32>,
    /// These two are for the proof of space.
    pub plots: Option<u32>,
    pub k: Option<u32>,
    /// For a memory round.
    pub memory_bytes: Option<u64>,
    pub seconds: Option<f64>,
    /// `None` where no rate was expected.
    pub deadline_seconds: Option<f64>,
    /// Multiplications and additions, reads of a GPU's memory, or plots built. Only for a correct result.
    pub operations_per_second: Option<f64>,
}

impl From<Judgement> for RoundResult {
    fn from(judgement: Judgement) -> Self {
        let work = judgement.workload.work;
        Self {
            operations_per_second: judgement.rate(),
            verdict: judgement.verdict,
            cause: judgement.cause,
            size: if let Work::Product { size } = work { Some(size.get()) } else { None },
            plots: work.plots().map(|plots| plots.count()),
            k: work.plots().map(|plots| plots.k().get()),
            memory_bytes: work.proved_bytes(),
            seconds: judgement.took.map(|took| took.as_secs_f64()),
            deadline_seconds: judgement.workload.deadline.map(|deadline| deadline.as_secs_f64()),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ProofRequest {
    /// With long rounds and no deadline, to learn what the hardware can do.
    pub calibrate: bool,
}
