//! Puts the jobs of users who have used little before those of users who have used much.
//!
//! Slurm's own fair-share factor needs its database server. Its site factor does not, and with
//! Slurm's default weights a job's priority is that factor less the job's nice value.

use std::collections::{BTreeMap, HashMap};

use rigboot_formats::clock::last_jump_ms;
use serde::{Deserialize, Serialize};

use super::squeue::SlurmJob;

/// This is Slurm's own default for `PriorityDecayHalfLife`.
const HALF_LIFE_SECONDS: f64 = 7.0 * 24.0 * 3600.0;
/// Nobody is charged for more of a time in which the supervisor did not look.
const LONGEST_CHARGE_SECONDS: f64 = 600.0;
/// A user who has used nothing gets this factor, and each heavier user one step less.
pub(super) const TOP_FACTOR: i64 = 100_000_000;
const STEP: i64 = 10_000;
/// Only this many of a user's waiting jobs in a partition get the user's factor, and the others get
/// none. So a change in the users' order costs little, however long the queue is.
const FRONT: usize = 500;

/// What each user has used lately, in seconds of the whole cluster.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Ledger {
    at_ms: u64,
    used: BTreeMap<u32, f64>,
}

impl Ledger {
    /// Charges each UID for holding a share of the cluster since the last call.
    pub fn charge(&mut self, shares: impl IntoIterator<Item = (u32, f64)>, now_ms: u64) {
        let seconds =
            now_ms.saturating_sub(self.at_ms.max(last_jump_ms().unwrap_or(0))) as f64 / 1000.0;
        self.at_ms = now_ms;
        let decay = 0.5_f64.powf(seconds / HALF_LIFE_SECONDS);
        self.used.values_mut().for_each(|used| *used *= decay);
        for (uid, share) in shares {
            *self.used.entry(uid).or_default() += share * seconds.min(LONGEST_CHARGE_SECONDS);
        }
        self.used.retain(|_, used| *used > 1e-9);
    }

    /// Returns the factor of each user who has used something.
    pub fn factors(&self) -> BTreeMap<u32, i64> {
        let mut users = Vec::from_iter(&self.used);
        users.sort_by(|a, b| a.1.total_cmp(b.1));
        let factor = |rank: i64| (TOP_FACTOR - rank * STEP).max(STEP);
        users.into_iter().zip(1..).map(|((uid, _), rank)| (*uid, factor(rank))).collect()
    }
}

fn front_of(job: &SlurmJob<'_>) -> impl Ord + use<> {
    let cannot_start = ["Dependency", "BeginTime"].iter().any(|why| job.reason.starts_with(why));
    (cannot_start, job.nice, job.submitted_s, job.submitted_as, job.id)
}

/// Returns each job that needs another factor, with that factor. Those nearest to the front of their
/// queues come first.
pub(super) fn changes(factors: &BTreeMap<u32, i64>, jobs: &[SlurmJob<'_>]) -> Vec<(u32, i64)> {
    // A held job has the priority 0. A priority that no factor gives was set by the operator.
    let is_ours = |job: &&SlurmJob<'_>| {
        job.priority == 1 || (job.priority > 0 && (job.priority + job.nice) % STEP == 0)
    };
    let mut waiting = Vec::from_iter(jobs.iter().filter(|job| job.is_waiting).filter(is_ours));
    waiting.sort_by_key(|job| front_of(job));
    let mut lengths = HashMap::<_, usize>::new();
    let mut wrong = Vec::new();
    for job in waiting {
        let place = lengths.entry((job.uid, job.partition)).or_default();
        *place += 1;
        let own = factors.get(&job.uid).copied().unwrap_or(TOP_FACTOR);
        let wanted = if *place <= FRONT { own } else { 0 };
        if job.priority != (wanted - job.nice).max(1) {
            wrong.push((*place, wanted, job.id));
        }
    }
    wrong.sort_unstable();
    wrong.into_iter().map(|(_, factor, id)| (id, factor)).collect()
}

/// Returns the lines from which `job_submit.lua` takes the factor of a new job.
pub(super) fn lines_for_new_jobs(factors: &BTreeMap<u32, i64>, jobs: &[SlurmJob<'_>]) -> String {
    let mut lengths = HashMap::<u32, usize>::new();
    for job in jobs.iter().filter(|job| job.is_waiting) {
        *lengths.entry(job.uid).or_default() += 1;
    }
    let mut factors = factors.clone();
    factors
        .extend(lengths.iter().filter(|(_, length)| **length >= FRONT).map(|(uid, _)| (*uid, 0)));
    factors.iter().map(|(uid, factor)| format!("{uid} {factor}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY_MS: u64 = 24 * 3600 * 1000;

    fn waiting(id: u32, uid: u32, priority: i64) -> SlurmJob<'static> {
        SlurmJob { id, uid, priority, is_waiting: true, ..SlurmJob::default() }
    }

    #[test]
    fn old_use_counts_half_after_a_week() {
        for (share, first) in [(0.49, 2), (0.51, 1)] {
            let mut ledger = Ledger::default();
            ledger.charge([(1, 1.0)], DAY_MS);
            ledger.charge([(2, share)], 8 * DAY_MS);
            assert_eq!(ledger.factors()[&first], TOP_FACTOR - STEP);
        }
    }

    #[test]
    fn held_and_running_jobs_and_the_operators_priorities_are_left_alone() {
        let heavy = TOP_FACTOR - STEP;
        let jobs = [
            waiting(1, 7, TOP_FACTOR),
            waiting(2, 7, 0),
            waiting(3, 7, 200_000_001),
            SlurmJob { is_waiting: false, ..waiting(4, 7, 1) },
            SlurmJob { nice: 5, ..waiting(5, 7, heavy - 5) },
            waiting(6, 8, 1),
        ];
        let wanted = [(1, heavy), (6, TOP_FACTOR)];
        assert_eq!(changes(&[(7, heavy)].into(), &jobs), wanted);
    }

    #[test]
    fn behind_a_vast_queue_a_light_user_comes_first_after_one_round_of_few_changes() {
        let factors = [(7, TOP_FACTOR - STEP)].into();
        let mut jobs = Vec::from_iter((0..200_000).map(|id| waiting(id, 7, 1)));
        jobs.push(waiting(200_000, 8, 1));
        let first = changes(&factors, &jobs);
        assert_eq!((first.len(), first[1].0), (FRONT + 1, 200_000));
        first.into_iter().for_each(|(id, factor)| jobs[id as usize].priority = factor);
        assert_eq!(jobs.iter().max_by_key(|job| job.priority).unwrap().uid, 8);
        assert_eq!(changes(&factors, &jobs), []);
        assert_eq!(lines_for_new_jobs(&factors, &jobs), "7 0\n");
    }
}
