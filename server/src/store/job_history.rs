//! The Slurm jobs that have ended, and what they have used.

use anyhow::Result;
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::columns::{Text, change, get, select};

const PLAIN_JOBS_KEPT: u64 = 200_000;
/// Runs are never listed. They are kept only so that a second record of one is not counted.
const RUNS_KEPT: u64 = 50_000;

/// One stretch of time in which a Slurm job ran, or a job that never started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EndedJob {
    pub id: u32,
    /// The number that `sbatch` printed.
    pub submitted_as: u32,
    pub task: Option<u32>,
    /// It did a run for one of Rigboot's jobs.
    pub is_run: bool,
    pub name: String,
    pub owner: String,
    /// This is the number of Slurm's state, or `None` if the job has only changed its size.
    pub state: Option<u8>,
    /// The status as `wait` gives it.
    pub status: u32,
    pub submitted_s: u64,
    pub started_s: u64,
    pub ended_s: u64,
    /// This is empty if the job never started.
    pub nodes: String,
    pub gpus: u64,
    pub cpus: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Use {
    pub month: String,
    pub owner: String,
    pub jobs: u64,
    pub gpu_seconds: u64,
    pub cpu_seconds: u64,
}

pub fn find(database: &Connection, id: u32, started_s: u64) -> Result<Option<EndedJob>> {
    let query = "SELECT record FROM ended_jobs WHERE id = ? AND started_s = ?";
    Ok(select(database, query, (id, started_s), |row| get(row, "record"))?.pop())
}

/// Replaces any record of the same start, and drops the oldest records beyond the limit.
pub fn save(database: &Connection, job: &EndedJob) -> Result<()> {
    let last = "SELECT coalesce(max(turn), 0) FROM ended_jobs WHERE is_run = ?";
    let last: Option<u64> = select(database, last, [job.is_run], |row| row.get(0))?.pop();
    let turn = last.unwrap_or(0) + 1;
    let row = (job.is_run, turn, job.id, job.started_s, job.submitted_as, &job.owner, Text(job));
    change(database, "REPLACE INTO ended_jobs VALUES (?, ?, ?, ?, ?, ?, ?)", row)?;
    let oldest = turn.saturating_sub(if job.is_run { RUNS_KEPT } else { PLAIN_JOBS_KEPT });
    let prune = "DELETE FROM ended_jobs WHERE is_run = ? AND turn <= ?";
    change(database, prune, (job.is_run, oldest)).map(drop)
}

/// Returns the last plain jobs, newest first.
pub fn last(
    database: &Connection,
    owner: Option<&str>,
    submitted_as: Option<u32>,
    limit: usize,
) -> Result<Vec<EndedJob>> {
    // Each case has an index, which SQLite uses only for a condition that is spelled as its own.
    let condition = match (owner, submitted_as) {
        (_, Some(_)) => "NOT is_run AND submitted_as = ?2 AND (?1 IS NULL OR owner = ?1)",
        (Some(_), None) => "NOT is_run AND owner = ?1",
        (None, None) => "is_run = 0",
    };
    let query =
        format!("SELECT record FROM ended_jobs WHERE {condition} ORDER BY turn DESC LIMIT ?3");
    select(database, &query, (owner, submitted_as, limit), |row| get(row, "record"))
}

pub fn add_use(database: &Connection, used: &Use) -> Result<()> {
    let statement = "INSERT INTO monthly_usage VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE
        SET jobs = jobs + ?3, gpu_seconds = gpu_seconds + ?4, cpu_seconds = cpu_seconds + ?5";
    let Use { month, owner, jobs, gpu_seconds, cpu_seconds } = used;
    change(database, statement, (month, owner, jobs, gpu_seconds, cpu_seconds)).map(drop)
}

pub fn all_use(database: &Connection) -> Result<Vec<Use>> {
    select(database, "SELECT * FROM monthly_usage", [], |row| {
        Ok(Use {
            month: row.get("month")?,
            owner: row.get("owner")?,
            jobs: row.get("jobs")?,
            gpu_seconds: row.get("gpu_seconds")?,
            cpu_seconds: row.get("cpu_seconds")?,
        })
    })
}

pub fn bytes_read(database: &Connection, minute: u64) -> Result<u64> {
    let query = "SELECT bytes_read FROM ended_job_logs WHERE minute = ?";
    Ok(select(database, query, [minute], |row| row.get(0))?.pop().unwrap_or(0))
}

pub fn set_bytes_read(database: &Connection, minute: u64, bytes: u64) -> Result<()> {
    change(database, "REPLACE INTO ended_job_logs VALUES (?, ?)", (minute, bytes)).map(drop)
}

pub fn forget_log(database: &Connection, minute: u64) -> Result<()> {
    change(database, "DELETE FROM ended_job_logs WHERE minute = ?", [minute]).map(drop)
}
