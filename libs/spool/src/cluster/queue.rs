//! What the head and Slurm tell each other about Slurm's jobs.
//!
//! | below `jobs/queue/` | holds | written by |
//! |---|---|---|
//! | `report.json` | the jobs that wait or run | the Slurm supervisor |
//! | `factors` | the site factor of each user's next job | the Slurm supervisor |
//! | `ended/MINUTE` | the jobs that ended in that minute, until the head has stored them | slurmctld |
//! | `cancel/NUMBER` | an admin's order to cancel a job | the head |

use std::fs::{self, File, OpenOptions, Permissions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_delivery::files;
use rigboot_formats::version::V1;
use serde::{Deserialize, Serialize};

use crate::Spool;
use crate::directory::names_in;

/// Slurm gives numbers out again after it has lost its state, so an order must not wait for long.
const ORDER_LASTS: Duration = Duration::from_secs(60);

/// A plain job or job array, or all the runs of one of Rigboot's jobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QueuedJob {
    /// Slurm's number, or else the number of Rigboot's job.
    pub number: u32,
    pub is_rigboots: bool,
    pub name: String,
    pub owner: String,
    pub running_tasks: u64,
    pub waiting_tasks: u64,
    /// Slurm's word for what the first waiting task waits for.
    pub reason: String,
    pub nodes: String,
    /// The GPUs that it holds. If nothing of it runs, those that one task asks for.
    pub gpus: u64,
    pub submitted_s: u64,
    pub started_s: Option<u64>,
}

/// What one Slurm job or array task holds. Its ID and its start tell it from all others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    pub id: u32,
    pub started_s: u64,
    pub owner: String,
    pub gpus: u64,
    pub cpus: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QueueReport {
    pub format: V1,
    /// The supervisor asked Slurm at this time.
    pub asked_ms: u64,
    pub jobs: Vec<QueuedJob>,
    /// Each of these owners has this many more jobs than `jobs` holds.
    pub left_out: Vec<(String, u64)>,
    pub allocations: Vec<Allocation>,
    /// This is false if the operator's own job completion plugin has replaced Rigboot's.
    pub logs_ended_jobs: bool,
}

/// Counts the GPUs in one of Slurm's lists, such as `gpu:rtx_4090:2(S:0),gpu:a100:1` or
/// `cpu=2,gres/gpu=1`.
pub fn gpus_in(list: &str) -> u64 {
    let count = |item: &str| {
        let item = item.split('(').next()?;
        let mut words = item.trim_start_matches("gres/").split([':', '=']);
        let number = |word: &str| word.parse::<u32>().ok();
        (words.next()? == "gpu").then(|| words.next_back().and_then(number).unwrap_or(1))
    };
    list.split(',').filter_map(count).map(u64::from).sum()
}

#[derive(Clone)]
pub struct QueueFolder(PathBuf);

impl Spool {
    pub fn queue(&self) -> QueueFolder {
        QueueFolder(self.slurm_settings().with_file_name("queue"))
    }
}

impl QueueFolder {
    /// Makes the folders, which only the head's user and slurmctld's group can enter.
    pub fn open_to(&self, slurm_gid: u32) -> Result<()> {
        let head = fs::metadata(self.0.parent().unwrap_or(&self.0))?.uid();
        for folder in [self.0.clone(), self.ended_logs(), self.orders()] {
            fs::create_dir_all(&folder)?;
            lchown(&folder, Some(head), Some(slurm_gid))?;
            fs::set_permissions(&folder, Permissions::from_mode(0o770))?;
        }
        Ok(())
    }

    pub fn report(&self) -> Option<QueueReport> {
        files::read_json(self.0.join("report.json")).ok()
    }

    pub fn put_report(&self, report: &QueueReport) -> Result<()> {
        files::replace(self.0.join("report.json"), 0o644, serde_json::to_vec(report)?)
    }

    pub fn factors(&self) -> PathBuf {
        self.0.join("factors")
    }

    pub fn ended_logs(&self) -> PathBuf {
        self.0.join("ended")
    }

    /// Returns the minutes since 1970 for which there is a log, oldest first.
    pub fn logged_minutes(&self) -> Vec<u64> {
        names_in(&self.ended_logs())
    }

    /// It follows no symbolic link, which could lead the head to its own keys.
    pub fn open_log(&self, minute: u64) -> Result<File> {
        let path = self.ended_logs().join(minute.to_string());
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK);
        options.open(&path).with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn remove_log(&self, minute: u64) {
        let _ = fs::remove_file(self.ended_logs().join(minute.to_string()));
    }

    fn orders(&self) -> PathBuf {
        self.0.join("cancel")
    }

    pub fn order_cancel(&self, job: u32) -> Result<()> {
        files::replace(self.orders().join(job.to_string()), 0o644, "")
    }

    /// Returns the jobs that admins have just ordered to be cancelled, and forgets the orders.
    pub fn take_cancel_orders(&self) -> Vec<u32> {
        let take = |job: &u32| {
            let path = self.orders().join(job.to_string());
            let written = fs::symlink_metadata(&path).and_then(|file| file.modified());
            let is_old = written.is_ok_and(|at| at.elapsed().is_ok_and(|age| age > ORDER_LASTS));
            fs::remove_file(path).is_ok() && !is_old
        };
        names_in(&self.orders()).into_iter().filter(take).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_counted_in_each_of_slurms_forms() {
        for (list, count) in [
            ("(null)", 0),
            ("N/A", 0),
            ("gpu:2(S:0,1)", 2),
            ("gpu:rtx_4090:2(S:0),gpu:a100:1", 3),
            ("gres/gpu", 1),
            ("gres/gpu:rtx_4090", 1),
            ("cpu=2,gres/gpu:rtx_4090=4", 4),
            ("gres/gpumem=9,gres/shard:3", 0),
        ] {
            assert_eq!(gpus_in(list), count, "{list}");
        }
    }

    #[test]
    fn an_order_to_cancel_is_taken_once_and_not_if_it_is_old() {
        let directory = tempfile::tempdir().unwrap();
        let queue = Spool::at(directory.path().into()).queue();
        [7, 8].into_iter().for_each(|job| queue.order_cancel(job).unwrap());
        File::open(queue.orders().join("7")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_eq!([queue.take_cancel_orders(), queue.take_cancel_orders()], [vec![8], vec![]]);
    }
}
