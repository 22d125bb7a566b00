//! Tells the runs of Rigboot's jobs from plain Slurm jobs.

use std::collections::HashMap;

use crate::Spool;

/// A job without an owner is shown as root's. Root runs no plain job, so the name is free.
pub const OPERATOR: &str = "root";

/// The number and the owner of one of Rigboot's jobs.
type JobAndOwner = (u32, String);

/// Remembers its answers, since thousands of runs belong to one job.
pub struct RunFinder<'a> {
    spool: &'a Spool,
    known: HashMap<(String, String, u32), Option<JobAndOwner>>,
}

impl<'a> RunFinder<'a> {
    pub fn new(spool: &'a Spool) -> Self {
        Self { spool, known: HashMap::new() }
    }

    /// Returns `None` for a plain Slurm job.
    pub fn job_behind(&mut self, name: &str, comment: &str, uid: u32) -> Option<JobAndOwner> {
        let (id, _batch) = comment.split_once(':')?;
        let look_up = || {
            let (number, manifest) = self.spool.job_behind(name, comment, uid)?;
            Some((number, manifest.owner.map_or(OPERATOR.into(), |owner| owner.name)))
        };
        self.known.entry((name.into(), id.into(), uid)).or_insert_with(look_up).clone()
    }
}
