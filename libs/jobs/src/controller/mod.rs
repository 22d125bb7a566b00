//! The job controller requests runs until every subtask has a result that has passed its checks.
//!
//! One rule keeps a faulty job from ruining the reputation of good nodes: a node is blamed for a
//! check that it failed only once another result has passed that very check. Nor is it
//! blamed for a difference that rounding or chance can explain.

mod audits;
mod blame;
mod calibration;
mod comparison;
mod failures;
mod inspection;
pub mod journal;
mod subtask;
mod suspects;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use failures::{Failures, Probe};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use journal::{FailedSubtask, Journal, JournalEntry};
use rigboot_formats::{Hash, Name};
use rigboot_spool::JobDirectory;
use rigboot_spool::progress::{JobState, Progress};
use rigboot_spool::runs::{Files, RunId, RunOutcome, RunRequest, RunResult, TaskSpec};
use tokio::sync::{Mutex, Semaphore, watch};

use crate::executor::{
    Dispatcher, Executor, LocalExecutor, NodeClass, NodePool, NodeSelector, RunHistory,
};
use crate::spec::Spec;

const REPORT_PERIOD: Duration = Duration::from_millis(500);
const MAX_LOSSES: u32 = 10;
pub const SUBMITTER: &str = "submitter";

/// An error that fails a subtask or the merge, and so the job. Any other error pauses the job.
#[derive(Clone, Debug)]
pub struct JobFailure {
    pub cause: String,
    pub log: String,
}

impl Display for JobFailure {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.cause)
    }
}

impl std::error::Error for JobFailure {}

#[derive(Clone)]
struct FinishedRun {
    id: RunId,
    result: RunResult,
}

/// How a run differs from a plain run of its subtask.
#[derive(Clone, Default)]
struct RunVariation {
    environment: BTreeMap<String, String>,
    given: Files,
    /// The run is a further sample, and gets a seed of its own.
    resampled: bool,
}

/// What a subtask has to show to the neighbours that overlap it.
#[derive(Clone)]
enum Overlap {
    Awaited,
    /// A well-formed result, and the node that returned it.
    Returned(Name, Files),
    Failed,
}

/// A fact about a node. A check that may establish it holds the lock, and others wait for that.
type HeldFlag = Arc<Mutex<bool>>;

pub struct Controller<'a, E> {
    spec: &'a Spec,
    job: &'a JobDirectory,
    task: TaskSpec,
    /// Every choice that nodes must not foresee is derived from this secret.
    secret: Hash,
    fleet: Dispatcher<E>,
    submitter: Dispatcher<LocalExecutor>,
    history: Rc<RunHistory>,
    pub journal: RefCell<Journal>,
    serials: RefCell<HashMap<u32, u32>>,
    overlaps: RefCell<HashMap<u32, watch::Sender<Overlap>>>,
    failures: RefCell<Failures>,
    probe: Probe,
    /// Whether a node has passed a policy's check, for `when = "first"`.
    first_passes: RefCell<HashMap<(&'static str, Name), HeldFlag>>,
    /// Whether a node has failed a retest.
    failed_retests: RefCell<HashMap<Name, HeldFlag>>,
    crashes: RefCell<HashMap<Name, u32>>,
    warnings: RefCell<BTreeSet<String>>,
    /// Limits how many of the user's verifier and comparison commands run at once.
    cores: Semaphore,
    helper_seconds: Cell<f64>,
}

pub fn node_pool_for(spec: &Spec, members: Vec<rigboot_spool::cluster::ClusterMember>) -> NodePool {
    let trusted = spec.verify.trusted.as_ref();
    let pool = NodePool {
        members: RefCell::default(),
        excluded: RefCell::default(),
        gpus: spec.resources.gpus.0 as usize,
        nodes_per_run: spec.resources.node_count() as usize,
        least_reputation: trusted
            .map(|policy| policy.reputation.map_or(f64::INFINITY, |least| least.0)),
    };
    pool.set_members(members);
    pool
}

impl<'a, E: Executor> Controller<'a, E> {
    pub fn new(spec: &'a Spec, job: &'a JobDirectory, secret: Hash, executor: E) -> Result<Self> {
        let history = Rc::new(RunHistory::read(job)?);
        let journal = Journal::open(&job.path("journal"))?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let slots = vec![
            LocalExecutor::member(SUBMITTER.parse()?);
            cores.div_ceil(spec.resources.cpus.0 as usize)
        ];
        let sandbox = executor.sandbox();
        let pool = node_pool_for(spec, executor.members().unwrap_or_default());
        pool.excluded.borrow_mut().extend(journal.caught.keys().cloned());
        // A retry probes with other subtasks, so that one unlucky choice cannot stop a job for ever.
        let runs = history.ended_runs.get();
        let draw = |stretch| number_from(format_args!("{secret} stretch {stretch} {runs}"));
        let probe = match journal.accepted.is_empty() {
            true => Probe::new(&Vec::from_iter(spec.subtasks.range()), draw),
            false => Probe::default(),
        };
        Ok(Self {
            fleet: Dispatcher::new(executor, pool, history.clone()),
            submitter: Dispatcher::new(
                LocalExecutor::new(slots.clone()).in_sandbox(sandbox).recomputing(),
                node_pool_for(spec, slots),
                history.clone(),
            ),
            task: job.manifest()?.task,
            journal: journal.into(),
            cores: Semaphore::new(cores),
            serials: RefCell::default(),
            overlaps: RefCell::default(),
            failures: RefCell::default(),
            probe,
            first_passes: RefCell::default(),
            failed_retests: RefCell::default(),
            crashes: RefCell::default(),
            warnings: RefCell::default(),
            helper_seconds: Cell::default(),
            spec,
            job,
            secret,
            history,
        })
    }

    /// Returns `Done` or `Cancelled`. If subtasks have failed, it returns a [`JobFailure`] once the
    /// others have ended.
    pub async fn complete_all(&self, on_progress: impl FnMut(&Progress)) -> Result<JobState> {
        let ending = self.settle_all(on_progress).await;
        let ending = ending.or_else(|error| self.require_volumes().and(Err(error)));
        // A retry trusts the journal, so it must be on disk before the job is seen to have ended.
        self.journal.borrow().sync()?;
        self.record_unconfirmed_results()?;
        ending
    }

    /// Fails the job once a volume has left the head. No node's word is taken for that.
    fn require_volumes(&self) -> Result<()> {
        let sandbox = self.fleet.executor.sandbox();
        let Some(store) = sandbox.store() else { return Ok(()) };
        for id in self.task.versions() {
            let path = store.squashfs_path(id);
            if !path.try_exists()? {
                let (id, path) = (id.short(), path.display());
                let cause = format!("the volume {id} is gone: there is no {path}; create it again");
                bail!(JobFailure { cause, log: String::new() });
            }
        }
        Ok(())
    }

    async fn settle_all(&self, mut on_progress: impl FnMut(&Progress)) -> Result<JobState> {
        if self.job.is_cancelled() {
            return Ok(JobState::Cancelled);
        }
        self.require_volumes()?;
        let is_open = |subtask: &u32| !self.journal.borrow().accepted.contains_key(subtask);
        let mut open = Vec::from_iter(self.spec.subtasks.range().filter(is_open));
        open.sort_by_key(|subtask| !self.probe.subtasks.contains(subtask));
        let mut subtasks =
            FuturesUnordered::from_iter(open.into_iter().map(|subtask| self.settle(subtask)));
        let mut dispatchers =
            std::pin::pin!(async { tokio::try_join!(self.fleet.serve(), self.submitter.serve()) });
        let mut reported = None;
        let mut reports = tokio::time::interval(REPORT_PERIOD);
        reports.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let is_hopeless = || {
            self.journal.borrow().accepted.is_empty()
                && self.failures.borrow().include_all_of(&self.probe.subtasks)
        };
        while !is_hopeless() {
            if subtasks.is_empty() {
                self.revoke_suspect_results()?;
            }
            let revoked = std::mem::take(&mut self.journal.borrow_mut().revoked);
            subtasks.extend(revoked.into_iter().map(|subtask| self.settle(subtask)));
            if subtasks.is_empty() {
                break;
            }
            tokio::select! {
                Some(outcome) = subtasks.next() => outcome?,
                Err(error) = &mut dispatchers => return Err(error),
                _ = reports.tick() => {
                    if self.job.is_cancelled() {
                        return Ok(JobState::Cancelled);
                    }
                    self.require_volumes()?;
                    self.note_catches_elsewhere()?;
                    self.revoke_suspect_results()?;
                    let progress = self.progress();
                    if reported.as_ref() != Some(&progress) {
                        self.journal.borrow().sync()?;
                        self.job.put_progress(&progress)?;
                        on_progress(reported.insert(progress));
                    }
                }
            }
        }
        match self.failures.borrow().summary(!subtasks.is_empty()) {
            Some(failure) => bail!(failure),
            None => Ok(JobState::Done),
        }
    }

    /// Completes the subtask, or records its failure.
    async fn settle(&self, subtask: u32) -> Result<()> {
        let Err(error) = self.complete_subtask(subtask).await else { return Ok(()) };
        let failure = error.downcast::<JobFailure>()?;
        self.overlap_of(subtask).send_replace(Overlap::Failed);
        let entry = JournalEntry::Failed(subtask, FailedSubtask::new(&failure));
        self.failures.borrow_mut().add(subtask, failure);
        self.journal.borrow_mut().append(entry)
    }

    pub async fn stop(&self) {
        self.fleet.executor.stop(self.job).await;
        self.submitter.executor.stop(self.job).await;
    }

    pub fn progress(&self) -> Progress {
        let journal = self.journal.borrow();
        let runs = self.history.ended_runs.get();
        let seconds = self.history.cpu_seconds.get();
        // An empty sum of floats is -0.0, and adding 0.0 makes it print as 0.
        let work_seconds =
            journal.accepted.values().map(|result| result.cpu_seconds).sum::<f64>() + 0.0;
        let anywhere = NodeSelector { class: NodeClass::Workers, avoid: BTreeSet::new() };
        let is_idle = !self.fleet.pool.has_any(&anywhere, false);
        let failure = self.failures.borrow().first.clone();
        Progress {
            state: JobState::Running,
            cause: self
                .fleet
                .last_error
                .borrow()
                .clone()
                .or(is_idle.then(|| self.describe_wait()))
                .or(failure.as_ref().map(|first| format!("{first}; the other subtasks go on"))),
            log: failure.map(|first| first.log).filter(|log| !log.is_empty()),
            warnings: self.warnings.borrow().iter().cloned().collect(),
            subtasks: self.spec.subtasks.count(),
            accepted: journal.accepted.len() as u32,
            policies: self.spec.verify.names(),
            extra_seconds: (seconds + self.helper_seconds.get() - work_seconds).max(0.0),
            nodes: journal.tallies(),
            runs,
            work_seconds,
        }
    }

    fn describe_wait(&self) -> String {
        match self.spec.resources.node_count() {
            1 => "it waits for a node".into(),
            nodes => format!("it waits until {nodes} nodes take jobs"),
        }
    }

    fn warn(&self, warning: String) {
        self.warnings.borrow_mut().insert(warning);
    }

    fn catch(&self, node: Name, cause: Option<String>) -> Result<()> {
        self.fleet.pool.excluded.borrow_mut().insert(node.clone());
        self.journal.borrow_mut().append(JournalEntry::Caught(node, cause))
    }

    fn note_catches_elsewhere(&self) -> Result<()> {
        let members = self.fleet.pool.members.borrow();
        let is_news = |name: &Name| !self.journal.borrow().caught.contains_key(name);
        let mut caught = members.values().filter(|member| member.caught && is_news(&member.name));
        caught.try_for_each(|member| self.catch(member.name.clone(), None))
    }

    /// Returns a number that no node can foresee, and that is the same whenever the job is resumed.
    fn draw(&self, about: impl Display) -> u64 {
        number_from(format_args!("{} {about}", self.secret))
    }

    fn environment_of(&self, subtask: u32) -> BTreeMap<String, String> {
        let seed = match self.spec.seed {
            Some(seed) => number_from(format_args!("{seed} {subtask}")),
            None => self.draw(format_args!("seed {subtask}")),
        };
        let mut variables = self.spec.swept_variables(subtask);
        variables.extend([("RIGBOOT_SUBTASK".into(), subtask.to_string()), seed_variable(seed)]);
        variables
    }

    fn request(
        &self,
        subtask: u32,
        RunVariation { environment, given, resampled }: RunVariation,
    ) -> RunRequest {
        let mut serials = self.serials.borrow_mut();
        let serial = *serials.entry(subtask).and_modify(|last| *last += 1).or_insert(0);
        let fresh_seed =
            resampled.then(|| seed_variable(self.draw(format_args!("sample {subtask} {serial}"))));
        let environment =
            self.environment_of(subtask).into_iter().chain(environment).chain(fresh_seed);
        RunRequest { subtask, serial, environment: environment.collect(), given }
    }

    /// Runs the subtask on a node that fits the selector, or on this machine if there is no
    /// selector. Returns `None` if no node is left for it. With `including_down` it waits for nodes
    /// that are down.
    async fn run(
        &self,
        subtask: u32,
        variation: &RunVariation,
        selector: Option<&NodeSelector>,
        including_down: bool,
    ) -> Result<Option<FinishedRun>> {
        let pool = &self.fleet.pool;
        let mut losses = 0;
        while losses < MAX_LOSSES {
            self.probe.wait_for_turn(subtask).await;
            let request = self.request(subtask, variation.clone());
            let id = match selector {
                Some(selector) => {
                    while self.history.earlier_run(&request)?.is_none()
                        && !pool.has_any(selector, including_down)
                    {
                        if !pool.expects_any(selector) {
                            return Ok(None);
                        }
                        tokio::time::sleep(E::PERIOD).await;
                    }
                    self.fleet.run(request, selector.clone()).await?
                }
                None => {
                    let anywhere =
                        NodeSelector { class: NodeClass::Trusted, avoid: BTreeSet::new() };
                    self.submitter.run(request, anywhere).await?
                }
            };
            let outcome = self.job.result(id)?;
            losses += u32::from(outcome == RunOutcome::Lost);
            let RunOutcome::Ended(result) = outcome else { continue };
            // A node may have been caught meanwhile, or have taken a run that was not for it.
            let is_admitted = |selector| {
                let members = pool.members.borrow();
                result.peers.iter().chain([&result.node]).all(|node| {
                    members.get(node).is_some_and(|member| pool.admits(selector, member))
                })
            };
            if selector.map_or(result.node.as_str() == SUBMITTER, is_admitted) {
                return Ok(Some(FinishedRun { id, result }));
            }
        }
        let cause = format!(
            "subtask {subtask} left Slurm's queue {MAX_LOSSES} times without a result; look for rigboot-job in `rigboot node logs`"
        );
        bail!(JobFailure { cause, log: String::new() })
    }
}

fn number_from(text: impl Display) -> u64 {
    let hash = Hash::of(text.to_string().as_bytes());
    u64::from_le_bytes(std::array::from_fn(|place| hash.0[place]))
}

/// The seed has 31 bits, so that any language's random number generator takes it.
fn seed_variable(number: u64) -> (String, String) {
    ("RIGBOOT_SEED".into(), (number >> 33).to_string())
}
