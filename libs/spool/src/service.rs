//! The files through which `rigboot job submit` and the job service talk about one job.
//!
//! | below `jobs/N/` | says |
//! |---|---|
//! | `request.json` | that the service is to run the job, and all that it needs for that |
//! | `closed-request.json` | the same, once the job has ended |
//! | `stalled` | why the job's last controller could not go on |
//! | `follower` | while it is locked, that a `submit` is waiting to deliver the results |
//! | `out/` | the results, until they are in the submitter's folder |

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Result;
use rigboot_delivery::files;
use rigboot_formats::Hash;
use rigboot_formats::version::V1;
use serde::{Deserialize, Serialize};

use crate::JobDirectory;
use crate::progress::{JobState, Progress};

#[derive(Serialize, Deserialize)]
pub struct JobRequest {
    pub format: V1,
    /// The text of the job file.
    pub spec: String,
    pub secret: Hash,
    /// The output folder, as the submitter sees it.
    pub out: PathBuf,
}

impl JobDirectory {
    pub fn put_request(&self, request: &JobRequest) -> Result<()> {
        files::replace(self.path("request.json"), 0o644, serde_json::to_vec(request)?)
    }

    pub fn request(&self) -> Result<JobRequest> {
        files::read_json(self.path("request.json"))
    }

    pub fn is_requested(&self) -> bool {
        self.path("request.json").exists()
    }

    /// Returns whether the service has the job, and nothing keeps it from going on.
    pub fn is_under_way(&self) -> bool {
        self.is_requested() && self.stall().is_none()
    }

    pub fn close_request(&self) -> Result<()> {
        Ok(fs::rename(self.path("request.json"), self.path("closed-request.json"))?)
    }

    pub fn closed_request(&self) -> Result<JobRequest> {
        files::read_json(self.path("closed-request.json"))
    }

    pub fn put_stall(&self, cause: &str) -> Result<()> {
        files::replace(self.path("stalled"), 0o644, cause)
    }

    /// Returns why the job cannot go on, and since when.
    pub fn stall(&self) -> Option<(String, SystemTime)> {
        let since = fs::metadata(self.path("stalled")).and_then(|file| file.modified()).ok()?;
        Some((fs::read_to_string(self.path("stalled")).ok()?, since))
    }

    pub fn clear_stall(&self) {
        let _ = fs::remove_file(self.path("stalled"));
    }

    /// Makes the caller a follower for as long as it keeps the returned file open.
    pub fn follow(&self) -> Result<File> {
        let path = self.path("follower");
        let file = File::open(&path).or_else(|_| File::create(&path))?;
        file.lock_shared()?;
        Ok(file)
    }

    pub fn has_follower(&self) -> bool {
        File::open(self.path("follower")).is_ok_and(|file| file.try_lock().is_err())
    }

    pub fn staged_results(&self) -> PathBuf {
        self.path("out")
    }

    /// Returns whether results are complete, and not yet in the submitter's folder.
    pub fn has_undelivered_results(&self) -> bool {
        self.staged_results().join("report.json").exists()
    }

    /// Adds what the job's controller cannot have written, because it no longer runs.
    pub(crate) fn explain_wait(&self, progress: &mut Progress) {
        if progress.state == JobState::Paused && self.is_requested() {
            progress.cause = Some(match self.stall() {
                Some((cause, _)) => format!("{cause}; `rigboot slurm` tries again each minute"),
                None => "it goes on when `rigboot slurm` runs".into(),
            });
        }
        if progress.state.has_ended() && self.has_undelivered_results() {
            let warning = "its results wait on the head; the same `submit` command fetches them";
            progress.warnings.push(warning.into());
        }
    }
}
