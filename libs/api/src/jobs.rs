use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::words;

/// A listing holds at most this many ended jobs.
pub const MAX_ENDED_JOBS: usize = 10_000;

words!(
    /// Each kind has numbers of its own.
    JobKind {
        /// It was submitted with `rigboot job submit`.
        Rigboot = "rigboot",
        /// It was submitted with `sbatch`, `srun` or `salloc`.
        Slurm = "slurm",
    }
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ListedJob {
    pub kind: JobKind,
    /// For a job array, the number that `sbatch` printed.
    pub number: u32,
    /// The tasks of a job array are listed one by one once they have ended.
    pub task: Option<u32>,
    pub name: String,
    pub owner: String,
    /// `waiting`, `running`, `paused`, `done`, `failed`, `cancelled` or `requeued`.
    pub state: String,
    /// What it waits for, how far it is, or how it ended.
    pub detail: String,
    /// A host list, such as `rig[1-4]`.
    pub nodes: String,
    /// Those that it holds or held. For a waiting job, those that it asks for.
    pub gpus: u64,
    pub submitted_ms: u64,
    pub started_ms: Option<u64>,
    pub ended_ms: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct JobListing {
    /// Running jobs come first, then waiting jobs, and then ended jobs, the last to end first.
    pub jobs: Vec<ListedJob>,
    /// Each says what the listing lacks, or that it is out of date.
    pub warnings: Vec<String>,
}

/// What one user's jobs have held in one month, whether they kept it busy or not.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct MonthlyUsage {
    /// `YYYY-MM`, in UTC.
    pub month: String,
    pub user: String,
    /// The Slurm jobs that started in the month. Each array task and each restart counts.
    pub jobs: u64,
    pub gpu_hours: f64,
    pub cpu_hours: f64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct UsageReport {
    /// In the order of month and user.
    pub usage: Vec<MonthlyUsage>,
    /// Each says what the figures lack.
    pub warnings: Vec<String>,
}
