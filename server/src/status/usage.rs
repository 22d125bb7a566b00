//! Adds up what each user's jobs have held in each month.

use std::collections::BTreeMap;

use anyhow::Result;
use rigboot_api::{MonthlyUsage, UsageReport};
use rigboot_spool::Spool;
use rigboot_spool::cluster::queue::Allocation;
use rusqlite::Connection;

use super::job_history::{self, by_month, uncounted_from};
use super::job_list::warnings_about;
use crate::store::Store;
use crate::store::job_history::{self as stored, EndedJob, Use};

/// Returns what running jobs have used up to `until_s`, and the database has not counted.
fn of_running(database: &Connection, jobs: &[Allocation], until_s: u64) -> Result<Vec<Use>> {
    let mut all = Vec::new();
    for Allocation { id, started_s, owner, gpus, cpus } in jobs.iter().cloned() {
        let earlier = stored::find(database, id, started_s)?;
        if let Some(from_s) = uncounted_from(started_s, earlier.as_ref()) {
            let job = EndedJob { owner, ended_s: until_s, gpus, cpus, ..EndedJob::default() };
            all.extend(by_month(&job, from_s, earlier.is_none()));
        }
    }
    Ok(all)
}

pub async fn report(store: &Store, spool: &Spool, now_ms: u64) -> Result<UsageReport> {
    // A job that this report lacks has ended before, and so is in the logs that are read next.
    let queue = spool.queue().report();
    job_history::collect(store, spool, now_ms).await?;
    let warnings = warnings_about(queue.as_ref(), now_ms);
    let queue = queue.unwrap_or_default();
    // One job of the database's reads both, so that no job can end in between and count twice.
    let read = store.run(move |database| {
        let running = of_running(database, &queue.allocations, queue.asked_ms / 1000)?;
        Ok([stored::all_use(database)?, running].concat())
    });
    let mut sums = BTreeMap::<_, [u64; 3]>::new();
    for Use { month, owner, jobs, gpu_seconds, cpu_seconds } in read.await? {
        let sums = sums.entry((month, owner)).or_default();
        for (sum, more) in sums.iter_mut().zip([jobs, gpu_seconds, cpu_seconds]) {
            *sum = sum.saturating_add(more);
        }
    }
    let row = |((month, user), [jobs, gpu_seconds, cpu_seconds]): (_, [u64; 3])| MonthlyUsage {
        month,
        user,
        jobs,
        gpu_hours: gpu_seconds as f64 / 3600.0,
        cpu_hours: cpu_seconds as f64 / 3600.0,
    };
    Ok(UsageReport { usage: sums.into_iter().map(row).collect(), warnings })
}

#[cfg(test)]
mod tests {
    use rigboot_spool::cluster::queue::QueueReport;

    use super::*;
    use crate::status::job_history::tests::{FEBRUARY, line};

    struct Head {
        _directory: tempfile::TempDir,
        store: Store,
        spool: Spool,
    }

    impl Head {
        fn new() -> Self {
            let directory = tempfile::tempdir().unwrap();
            let store = Store::open(&directory.path().join("db")).unwrap();
            Self { store, spool: Spool::at(directory.path().into()), _directory: directory }
        }

        fn log(&self, minute: u64, text: &str) {
            let path = self.spool.queue().ended_logs().join(minute.to_string());
            rigboot_delivery::files::replace(path, 0o644, text).unwrap();
        }

        /// Returns the jobs, GPU-hours and CPU-hours of each month.
        async fn usage(&self, now_minute: u64) -> Vec<(String, u64, f64, f64)> {
            let report = report(&self.store, &self.spool, now_minute * 60_000).await;
            let rows = report.unwrap().usage.into_iter();
            rows.map(|row| (row.month, row.jobs, row.gpu_hours, row.cpu_hours)).collect()
        }
    }

    #[tokio::test]
    async fn a_job_is_split_at_the_end_of_a_month_and_each_of_its_starts_counts_once() {
        let head = Head::new();
        let requeued = line(7, "0", [-3, 1], 2);
        head.log(5, &[requeued.as_str(), &line(7, "3", [2, 4], 2), "\n8\t0\tcut"].concat());
        head.log(6, &[requeued.as_str(), &line(7, "0", [2, 9], 2)].concat());
        let wanted = [("2027-01".into(), 1, 6.0, 12.0), ("2027-02".into(), 1, 6.0, 12.0)];
        assert_eq!(head.usage(6).await, wanted);
        assert_eq!(head.usage(7).await, wanted);
        assert_eq!(head.spool.queue().logged_minutes(), [6]);
    }

    #[tokio::test]
    async fn a_job_that_runs_or_shrinks_counts_for_what_it_has_held_so_far() {
        let head = Head::new();
        let owner = "ml1".into();
        let allocations = vec![Allocation { id: 7, started_s: FEBRUARY, owner, gpus: 1, cpus: 4 }];
        let asked_ms = (FEBRUARY + 3 * 3600) * 1000;
        let report = QueueReport { asked_ms, allocations, ..QueueReport::default() };
        head.spool.queue().put_report(&report).unwrap();
        let month = |gpu_hours, cpu_hours| [("2027-02".to_owned(), 1, gpu_hours, cpu_hours)];
        assert_eq!(head.usage(0).await, month(3.0, 12.0));
        let shrunk = line(7, "resizing", [0, 1], 8);
        head.log(0, &shrunk);
        assert_eq!(head.usage(0).await, month(10.0, 12.0));
        let ended = shrunk + &line(7, "3", [0, 5], 1);
        head.log(0, &ended[..ended.len() - 3]);
        assert_eq!(head.usage(0).await, month(10.0, 12.0));
        head.log(0, &ended);
        assert_eq!(head.usage(0).await, month(12.0, 20.0));
    }

    #[tokio::test]
    async fn a_long_log_with_a_run_of_zeros_is_read_whole() {
        let head = Head::new();
        let jobs = String::from_iter((1..=2000).map(|id| line(id, "3", [0, 1], 1)));
        head.log(0, &("\0".repeat(100_000) + &jobs));
        assert_eq!(head.usage(9).await, [("2027-02".into(), 2000, 2000.0, 8000.0)]);
    }
}
