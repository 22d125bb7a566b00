//! Shares jobs out among threads.

use std::num::NonZeroUsize;
use std::sync::{Mutex, PoisonError};

pub fn cores() -> NonZeroUsize {
    std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)
}

/// The results, in the order of the jobs. Each thread calls `hire` once for a worker of its own,
/// which then takes the next job whenever it is free.
pub fn map<Job, Outcome: Send, Worker: FnMut(Job) -> Outcome>(
    threads: usize,
    jobs: impl ExactSizeIterator<Item = Job> + Send,
    hire: impl Fn() -> Worker + Sync,
) -> Vec<Outcome> {
    let (threads, queue) = (threads.min(jobs.len()), Mutex::new(jobs.enumerate()));
    let work = || {
        let mut worker = hire();
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        Vec::from_iter(std::iter::from_fn(next).map(|(number, job)| (number, worker(job))))
    };
    let mut outcomes = std::thread::scope(|scope| {
        // Where the system refuses a thread, the others do its share.
        let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, work).ok();
        let others = Vec::from_iter((1..threads).map_while(spawn));
        let mut outcomes = work();
        for other in others {
            outcomes.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        outcomes
    });
    outcomes.sort_unstable_by_key(|(number, _)| *number);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}
