//! Watches Slurm's queue: reports it to the head, keeps it fair, and cancels the jobs of former users.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use rigboot_delivery::files;
use rigboot_formats::text::printable;
use rigboot_formats::version::V1;
use rigboot_formats::{DataDir, QuietLog, host_list, unix_ms};
use rigboot_spool::Spool;
use rigboot_spool::cluster::owners::RunFinder;
use rigboot_spool::cluster::queue::{Allocation, QueueReport, QueuedJob};
use rigboot_team::{ServiceDirectory, userdb};
use tokio::sync::watch;

use super::fair_share::{self, Ledger};
use super::settings::{HeadSettings, replace_if_changed};
use super::squeue::{Listing, SlurmJob};
use super::{SlurmNode, run_client, scontrol, tool};

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
/// slurmctld starts no job while it lists or changes them, so a long queue gets longer pauses.
const PAUSE_PER_BUSY_TIME: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Among 200,000 separate jobs, slurmctld takes a second for each change.
const TIME_FOR_CHANGES: Duration = Duration::from_secs(2);
const SAVING_PERIOD: Duration = Duration::from_secs(60);
const JOBS_REPORTED_PER_OWNER: usize = 200;
const JOBS_PER_COMMAND: usize = 1000;

/// What the cluster has, in all and on each node.
#[derive(Default)]
pub(super) struct Capacity {
    gpus_by_node: HashMap<String, u64>,
    gpus: u64,
    cpus: u64,
    memory_mb: u64,
}

impl Capacity {
    pub fn of(nodes: &[SlurmNode]) -> Self {
        let mut all = Self::default();
        for node in nodes {
            if all.gpus_by_node.insert(node.name.clone(), node.gpus as u64).is_none() {
                all.gpus += node.gpus as u64;
                all.cpus += u64::from(node.cpus);
                all.memory_mb += u64::from(node.memory_mb);
            }
        }
        all
    }

    fn gpus_on(&self, nodes: &str) -> u64 {
        let names = host_list::expand(nodes).unwrap_or_default();
        names.iter().filter_map(|name| self.gpus_by_node.get(name)).sum()
    }

    /// A job's share is that of the resource of which it takes the largest part.
    fn share_of(&self, job: &SlurmJob<'_>) -> f64 {
        let part = |held: f64, all: u64| if all == 0 { 0.0 } else { held / all as f64 };
        let cpus = part(job.cpus as f64, self.cpus);
        cpus.max(part(job.gpus as f64, self.gpus)).max(part(job.memory_mb, self.memory_mb))
    }
}

pub(super) struct QueueWatcher<'a> {
    spool: Spool,
    services: ServiceDirectory,
    settings: &'a HeadSettings,
    capacity: watch::Receiver<Capacity>,
    ledger: Ledger,
    ledger_path: PathBuf,
    next_saving: Instant,
}

impl<'a> QueueWatcher<'a> {
    pub fn new(
        data: &DataDir,
        settings: &'a HeadSettings,
        capacity: watch::Receiver<Capacity>,
    ) -> Self {
        let ledger_path = data.slurm().join("fair-share.json");
        Self {
            spool: Spool::in_data_dir(data),
            services: ServiceDirectory::of(data),
            settings,
            capacity,
            ledger: files::read_json(&ledger_path).unwrap_or_default(),
            ledger_path,
            next_saving: Instant::now(),
        }
    }

    pub async fn follow(mut self) -> Infallible {
        // The first list of nodes shows that slurmctld answers.
        let _ = self.capacity.changed().await;
        let mut log = QuietLog::default();
        loop {
            let begun = Instant::now();
            // A Slurm that does not answer is slow to fail, and is no busier for being asked.
            let busy_time = log.report(self.look().await).map(|()| begun.elapsed());
            let pause = busy_time.unwrap_or_default() * PAUSE_PER_BUSY_TIME;
            tokio::time::sleep(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        }
    }

    async fn look(&mut self) -> Result<()> {
        let asked_ms = unix_ms();
        let listing = Listing::fetch(&self.spool.slurm_settings()).await?;
        let mut jobs = listing.jobs();
        for job in jobs.iter_mut().filter(|job| job.is_exclusive && !job.is_waiting) {
            job.gpus = self.capacity.borrow().gpus_on(job.nodes);
        }
        let logs_ended_jobs = !self.settings.has_own_job_log;
        let report = QueueReport { asked_ms, logs_ended_jobs, ..summarise(&self.spool, &jobs) };
        let reported = self.spool.queue().put_report(&report);
        let cancelled = self.cancel_former_users(&jobs).await;
        if !self.settings.has_own_priorities {
            self.share_fairly(&jobs, asked_ms).await?;
        }
        reported.and(cancelled)
    }

    async fn cancel_former_users(&self, jobs: &[SlurmJob<'_>]) -> Result<()> {
        let Ok(mut accounts) = self.services.accounts() else { return Ok(()) };
        let queued = BTreeSet::from_iter(jobs.iter().map(|job| job.uid));
        accounts.retired.retain(|uid| queued.contains(uid));
        if accounts.retired.is_empty() {
            return Ok(());
        }
        // A lookup may wait for an LDAP server.
        let former = tokio::task::spawn_blocking(move || userdb::orphaned_uids(&accounts)).await?;
        let theirs = jobs.iter().filter(|job| former.contains(&job.uid));
        let numbers = BTreeSet::from_iter(theirs.map(|job| job.submitted_as));
        cancel(&self.spool.slurm_settings(), &Vec::from_iter(numbers)).await
    }

    async fn share_fairly(&mut self, jobs: &[SlurmJob<'_>], now_ms: u64) -> Result<()> {
        let share = |job: &SlurmJob<'_>| (job.uid, self.capacity.borrow().share_of(job));
        self.ledger.charge(jobs.iter().filter(|job| !job.is_waiting).map(share), now_ms);
        let factors = self.ledger.factors();
        let lines = fair_share::lines_for_new_jobs(&factors, jobs);
        replace_if_changed(&self.spool.queue().factors(), &lines)?;
        set_factors(&self.spool.slurm_settings(), &fair_share::changes(&factors, jobs)).await;
        if Instant::now() >= self.next_saving {
            self.next_saving = Instant::now() + SAVING_PERIOD;
            files::replace(&self.ledger_path, 0o600, serde_json::to_vec(&self.ledger)?)?;
        }
        Ok(())
    }
}

/// Makes as many of the changes as there is time for. The next round finds the others again.
async fn set_factors(settings: &Path, mut changes: &[(u32, i64)]) {
    let begun = Instant::now();
    let mut count = 1;
    while !changes.is_empty() && begun.elapsed() < TIME_FOR_CHANGES {
        let (some, rest) = changes.split_at(count.min(changes.len()));
        let mut by_factor = BTreeMap::<i64, Vec<String>>::new();
        for (id, factor) in some {
            by_factor.entry(*factor).or_default().push(id.to_string());
        }
        for (factor, ids) in by_factor {
            let words = [format!("JobId={}", ids.join(",")), format!("SiteFactor={factor}")];
            // This fails if one of the jobs has ended meanwhile, and still changes the others.
            let _ = scontrol(settings, ["update", &words[0], &words[1]]).await;
        }
        changes = rest;
        count = JOBS_PER_COMMAND.min(2 * count);
    }
}

pub(super) async fn cancel(settings: &Path, jobs: &[u32]) -> Result<()> {
    for some in jobs.chunks(JOBS_PER_COMMAND) {
        let mut scancel = tool("scancel", settings);
        run_client(scancel.arg("--quiet").args(some.iter().map(u32::to_string)), "").await?;
    }
    Ok(())
}

/// Makes one entry of each job array, and of all the runs of each of Rigboot's jobs.
fn summarise(spool: &Spool, jobs: &[SlurmJob<'_>]) -> QueueReport {
    let mut finder = RunFinder::new(spool);
    let mut entries = BTreeMap::<(bool, u32), (QueuedJob, BTreeSet<String>)>::new();
    let mut allocations = Vec::new();
    for job in jobs {
        let own = finder.job_behind(job.name, job.comment, job.uid);
        let is_rigboots = own.is_some();
        let (number, owner) = own.unwrap_or_else(|| (job.submitted_as, job.user.into()));
        let (entry, nodes) = entries.entry((is_rigboots, number)).or_insert_with(|| {
            let (name, submitted_s) = (printable(job.name, 100), job.submitted_s);
            let first = QueuedJob { number, is_rigboots, name, submitted_s, ..Default::default() };
            (QueuedJob { owner: printable(&owner, 100), ..first }, BTreeSet::new())
        });
        if job.is_waiting {
            if entry.waiting_tasks == 0 {
                entry.reason = printable(job.reason, 100);
            }
            if entry.running_tasks == 0 {
                entry.gpus = job.gpus;
            }
            entry.waiting_tasks += job.tasks;
        } else {
            entry.gpus = job.gpus + if entry.running_tasks == 0 { 0 } else { entry.gpus };
            entry.running_tasks += 1;
            entry.started_s = Some(entry.started_s.unwrap_or(u64::MAX).min(job.started_s));
            nodes.extend(host_list::expand(job.nodes).unwrap_or_default());
            let SlurmJob { id, started_s, gpus, cpus, .. } = *job;
            allocations.push(Allocation { id, started_s, owner, gpus, cpus });
        }
    }
    let mut jobs = Vec::from_iter(entries.into_values().map(|(entry, nodes)| QueuedJob {
        nodes: host_list::fold(nodes.iter().map(String::as_str)),
        ..entry
    }));
    jobs.sort_by_key(|job| (job.running_tasks == 0, job.submitted_s));
    let mut counts = BTreeMap::<String, usize>::new();
    jobs.retain(|job| {
        let count = counts.entry(job.owner.clone()).or_default();
        *count += usize::from(!job.is_rigboots);
        job.is_rigboots || *count <= JOBS_REPORTED_PER_OWNER
    });
    counts.retain(|_, count| *count > JOBS_REPORTED_PER_OWNER);
    let beyond = |(owner, count)| (owner, (count - JOBS_REPORTED_PER_OWNER) as u64);
    let left_out = counts.into_iter().map(beyond).collect();
    QueueReport { format: V1, jobs, left_out, allocations, ..QueueReport::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(jobs: &[SlurmJob<'_>]) -> QueueReport {
        let directory = tempfile::tempdir().unwrap();
        summarise(&Spool::at(directory.path().into()), jobs)
    }

    fn job(id: u32, user: &'static str, nodes: &'static str) -> SlurmJob<'static> {
        let is_waiting = nodes.is_empty();
        let plain = SlurmJob { id, submitted_as: id, tasks: 1, gpus: 2, ..SlurmJob::default() };
        SlurmJob { user, nodes, is_waiting, ..plain }
    }

    #[test]
    fn an_array_is_one_job_with_the_nodes_and_gpus_of_its_running_tasks() {
        let task = |id, nodes| SlurmJob { submitted_as: 5, ..job(id, "ml1", nodes) };
        let rest = SlurmJob { tasks: 998, reason: "Resources", ..task(5, "") };
        let report = summary(&[rest, task(6, "rig[1-2]"), task(7, "rig3")]);
        let [QueuedJob { number: 5, running_tasks: 2, waiting_tasks: 998, gpus: 4, nodes, .. }] =
            &report.jobs[..]
        else {
            panic!("{report:?}")
        };
        assert_eq!((nodes.as_str(), report.allocations.len()), ("rig[1-3]", 2));
    }

    #[test]
    fn one_users_vast_queue_hides_no_running_job_and_no_other_user() {
        let mut jobs = Vec::from_iter((1..=5000).map(|id| job(id, "ml1", "")));
        jobs.extend([job(5001, "ml1", "rig1"), job(5002, "ml2", "")]);
        let report = summary(&jobs);
        let numbers = Vec::from_iter(report.jobs.iter().map(|job| job.number));
        assert_eq!((numbers.len(), numbers[0], numbers[200]), (201, 5001, 5002));
        assert_eq!(report.left_out, [("ml1".into(), 4801)]);
    }

    #[test]
    fn a_job_is_charged_for_the_resource_of_which_it_takes_most() {
        let nodes = ["all*", "big"].map(|partition| {
            SlurmNode::parse(&format!("a|10.0.0.1|idle|gpu:x:4|f|16|1000|{partition}|none"))
                .unwrap()
        });
        let share = |gpus, cpus, memory_mb| {
            Capacity::of(&nodes).share_of(&SlurmJob { gpus, cpus, memory_mb, ..Default::default() })
        };
        assert_eq!([share(1, 1, 10.0), share(0, 8, 10.0), share(1, 1, 750.0)], [0.25, 0.5, 0.75]);
    }
}
