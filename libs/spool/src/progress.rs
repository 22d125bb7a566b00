//! The progress of a job. Its controller writes this, and the API passes it on.

use std::collections::BTreeMap;

use rigboot_formats::Name;
use rigboot_formats::volume::VersionId;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    #[default]
    Running,
    /// The job's controller has stopped. Submitting the job again resumes it.
    Paused,
    Done,
    Failed,
    Cancelled,
}

impl JobState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Running | Self::Paused)
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// What one node has done in one job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Tally {
    /// Its results that stand.
    pub accepted: u32,
    /// Those of them that were checked by more than their form.
    pub checked: u32,
    /// The wrong result that it returned.
    pub caught: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Progress {
    pub state: JobState,
    /// Why it failed, or what it waits for.
    pub cause: Option<String>,
    /// The end of the output of the command that failed it.
    pub log: Option<String>,
    pub warnings: Vec<String>,
    pub subtasks: u32,
    pub accepted: u32,
    pub policies: Vec<String>,
    /// Those that have ended, checks included.
    pub runs: u32,
    /// CPU time as the nodes report it: of the accepted results, and of all other runs.
    pub work_seconds: f64,
    pub extra_seconds: f64,
    #[schema(value_type = BTreeMap<String, Tally>)]
    pub nodes: BTreeMap<Name, Tally>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct JobStatus {
    pub number: u32,
    #[schema(value_type = String)]
    pub name: Name,
    /// The listed user who submitted it. A job of root or of the head's user has no owner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    pub submitted_ms: u64,
    /// The version of the image in which its commands run, as `NAME@HASH`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub image: Option<VersionId>,
    /// The versions of its volumes, as `NAME@HASH`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<String>)]
    pub volumes: Vec<VersionId>,
    #[serde(flatten)]
    pub progress: Progress,
}
