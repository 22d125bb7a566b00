//! Remembers a job's runs, so that a resumed job repeats none of them.

use std::cell::Cell;
use std::collections::HashMap;

use anyhow::Result;
use rigboot_formats::Hash;
use rigboot_spool::JobDirectory;
use rigboot_spool::runs::{RunId, RunOutcome, RunRequest};

/// The runs of one job. All of the job's dispatchers share it.
pub(crate) struct RunHistory {
    pub job: JobDirectory,
    /// The runs that an earlier controller requested, by the hash of the request.
    earlier: HashMap<Hash, RunId>,
    last_batch: Cell<u32>,
    pub ended_runs: Cell<u32>,
    /// The CPU time of all runs that have ended.
    pub cpu_seconds: Cell<f64>,
}

fn key_of(request: &RunRequest) -> Result<Hash> {
    Ok(Hash::of(&serde_json::to_vec(request)?))
}

impl RunHistory {
    pub fn read(job: &JobDirectory) -> Result<Self> {
        let mut history = Self {
            job: job.clone(),
            earlier: HashMap::new(),
            last_batch: Cell::new(0),
            ended_runs: Cell::default(),
            cpu_seconds: Cell::default(),
        };
        for batch in job.batches() {
            history.last_batch.set(batch);
            for (request, index) in job.batch(batch)?.iter().zip(0..) {
                history.earlier.insert(key_of(request)?, RunId { batch, index });
            }
        }
        for run in job.ended_runs() {
            history.note_end(run)?;
        }
        Ok(history)
    }

    /// Returns the run that an earlier controller started for this request.
    pub fn earlier_run(&self, request: &RunRequest) -> Result<Option<RunId>> {
        Ok(self.earlier.get(&key_of(request)?).copied())
    }

    pub fn next_batch_number(&self) -> u32 {
        self.last_batch.update(|number| number + 1);
        self.last_batch.get()
    }

    /// Returns whether the run has ended, and adds it to the totals if it has.
    pub fn note_end(&self, run: RunId) -> Result<bool> {
        let has_ended = self.job.has_result(run);
        if has_ended && let RunOutcome::Ended(result) = self.job.result(run)? {
            self.ended_runs.update(|runs| runs + 1);
            self.cpu_seconds.update(|seconds| seconds + result.exit.cpu_seconds);
        }
        Ok(has_ended)
    }
}
