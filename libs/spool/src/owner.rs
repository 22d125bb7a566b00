//! Whose job it is, and what follows from that.

use serde::{Deserialize, Serialize};

use crate::progress::JobStatus;
use crate::{JobManifest, Spool};

/// Slurm runs the subtasks of a job without an owner as `nobody`.
const NOBODY: u32 = 65534;
const HIDDEN: &str = "only the job's owner sees the cause";

/// The listed user who has submitted a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobOwner {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// The user was an admin each time that the job was submitted.
    pub admin: bool,
}

impl JobManifest {
    /// Returns whether the job's verdicts on nodes hold for everybody. Any user can write a job
    /// that condemns a good node, and a result from several nodes says nothing about one of them.
    pub fn judges_nodes(&self) -> bool {
        self.owner.as_ref().is_none_or(|owner| owner.admin) && self.task.node_count() == 1
    }

    /// Returns the UID under which Slurm runs the job's subtasks.
    pub fn slurm_uid(&self) -> u32 {
        self.owner.as_ref().map_or(NOBODY, |owner| owner.uid)
    }
}

impl JobStatus {
    /// Leaves out every text that may quote the job's files or its commands' output.
    pub fn without_output(mut self) -> Self {
        let progress = &mut self.progress;
        let caught = progress.nodes.values_mut().map(|tally| &mut tally.caught);
        caught.chain([&mut progress.cause]).flatten().for_each(|text| *text = HIDDEN.into());
        progress.log = None;
        progress.warnings.clear();
        self
    }
}

impl Spool {
    /// Returns the number and the manifest of the job for which a Slurm job does runs, or `None`
    /// for a plain Slurm job. Any user can copy a name and a comment, so the UID must fit too.
    pub fn job_behind(&self, name: &str, comment: &str, uid: u32) -> Option<(u32, JobManifest)> {
        let number = name.strip_prefix("rigboot-")?.parse().ok()?;
        let manifest = self.job(number)?.manifest().ok()?;
        let (id, _batch) = comment.split_once(':')?;
        (id == manifest.id.to_string() && uid == manifest.slurm_uid()).then_some((number, manifest))
    }
}
