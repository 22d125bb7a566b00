//! Keeps track of the subtasks that have failed, while the others go on.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use tokio::sync::watch;

use super::JobFailure;

/// A job in which nothing works is stopped once this many subtasks, from all over it, have failed.
const SAMPLE_SIZE: usize = 32;
const SUBTASKS_NAMED: usize = 10;

/// Chooses the subtasks that run first: one from each of equal stretches of the open subtasks. A
/// job that would save little by stopping early gets no sample.
fn sample_of(open: &[u32], draw: impl Fn(usize) -> u64) -> BTreeSet<u32> {
    if open.len() <= 2 * SAMPLE_SIZE {
        return BTreeSet::new();
    }
    let edge = |stretch: usize| open.len() * stretch / SAMPLE_SIZE;
    let choose = |stretch| {
        let subtasks = &open[edge(stretch)..edge(stretch + 1)];
        subtasks[(draw(stretch) % subtasks.len() as u64) as usize]
    };
    (0..SAMPLE_SIZE).map(choose).collect()
}

/// The subtasks that show whether anything works. Slurm queues a second attempt behind all first
/// ones. So once all of them have failed a first attempt, the others wait until one run goes well.
#[derive(Default)]
pub struct Probe {
    pub subtasks: BTreeSet<u32>,
    failed_once: RefCell<BTreeSet<u32>>,
    has_seen_success: Cell<bool>,
    others_wait: watch::Sender<bool>,
}

impl Probe {
    pub fn new(open: &[u32], draw: impl Fn(usize) -> u64) -> Self {
        Self { subtasks: sample_of(open, draw), ..Self::default() }
    }

    /// Returns whether the other subtasks begin to wait now.
    pub fn note_failed_run(&self, subtask: u32) -> bool {
        let mut failed_once = self.failed_once.borrow_mut();
        let begins = !self.has_seen_success.get()
            && self.subtasks.contains(&subtask)
            && failed_once.insert(subtask)
            && failed_once.len() == self.subtasks.len();
        if begins {
            self.others_wait.send_replace(true);
        }
        begins
    }

    pub fn note_well_formed_run(&self) {
        if !self.has_seen_success.replace(true) {
            self.others_wait.send_replace(false);
        }
    }

    pub async fn wait_for_turn(&self, subtask: u32) {
        if !self.subtasks.contains(&subtask) {
            // This cannot fail, because `self` holds the sender.
            let _ = self.others_wait.subscribe().wait_for(|must_wait| !must_wait).await;
        }
    }
}

#[derive(Default)]
pub struct Failures {
    subtasks: BTreeSet<u32>,
    pub first: Option<JobFailure>,
}

impl Failures {
    pub fn add(&mut self, subtask: u32, failure: JobFailure) {
        self.subtasks.insert(subtask);
        self.first.get_or_insert(failure);
    }

    pub fn include_all_of(&self, sample: &BTreeSet<u32>) -> bool {
        !sample.is_empty() && sample.is_subset(&self.subtasks)
    }

    /// Returns the failure of the whole job, if any subtask has failed.
    pub fn summary(&self, has_given_up: bool) -> Option<JobFailure> {
        let JobFailure { cause, log } = self.first.clone()?;
        let count = self.subtasks.len();
        let named = Vec::from_iter(self.subtasks.iter().take(SUBTASKS_NAMED).map(u32::to_string));
        let more = if count > SUBTASKS_NAMED { " and more" } else { "" };
        let cause = match count {
            _ if has_given_up => format!(
                "{count} subtasks from all over the job failed and none succeeded, so the others were stopped; {cause}"
            ),
            1 => cause,
            _ => format!("{count} subtasks failed ({}{more}); {cause}", named.join(", ")),
        };
        Some(JobFailure { cause, log })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_reaches_every_stretch_of_a_large_job() {
        let open = Vec::from_iter(100..420);
        let sample = sample_of(&open, |stretch| 7 * stretch as u64);
        assert!(sample.iter().map(|subtask| (subtask - 100) / 10).eq(0..32));
        assert!(sample_of(&open[..64], |_| 0).is_empty());
    }
}
