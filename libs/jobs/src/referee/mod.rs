//! Asks for runs until every subtask has a result that has passed its checks.
//!
//! One rule keeps a faulty job from ruining sound nodes: a node is blamed for a check that it failed
//! only once another result has passed that very check.

mod audits;
mod case;
mod inspection;
pub mod ledger;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Display;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use ledger::{Entry, Ledger};
use rigboot_formats::{Hash, Name};
use rigboot_spool::JobDirectory;
use rigboot_spool::progress::{JobState, Progress};
use rigboot_spool::runs::{Files, RunId, RunOutcome, RunRequest, RunResult, TaskSpec};
use tokio::sync::{Semaphore, watch};

use crate::executor::{Circle, Crew, Desk, Executor, LocalExecutor, Placement, Records};
use crate::spec::Spec;

const REPORT_PERIOD: Duration = Duration::from_millis(500);
const MAX_LOSSES: u32 = 10;
pub const SUBMITTER: &str = "submitter";

/// What fails a job for good. After any other error it can be resumed.
#[derive(Debug)]
pub struct Failure {
    pub cause: String,
    pub log: String,
}

impl Display for Failure {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.cause)
    }
}

impl std::error::Error for Failure {}

#[derive(Clone)]
struct Run {
    id: RunId,
    returned: RunResult,
}

/// How a run differs from the subtask as such.
#[derive(Clone, Default)]
struct Variation {
    environment: BTreeMap<String, String>,
    given: Files,
    /// It is a further sample, with a seed of its own.
    resampled: bool,
}

/// With the node that it came from, once there is one.
type FirstResult = watch::Sender<Option<(Name, Files)>>;

pub struct Referee<'a, E> {
    spec: &'a Spec,
    job: &'a JobDirectory,
    task: TaskSpec,
    /// All that nodes must not foresee derives from this.
    secret: Hash,
    fleet: Desk<E>,
    here: Desk<LocalExecutor>,
    records: Rc<Records>,
    pub ledger: RefCell<Ledger>,
    serials: RefCell<HashMap<u32, u32>>,
    /// Each subtask's first sound result, for neighbours that overlap it.
    first_results: RefCell<HashMap<u32, FirstResult>>,
    /// Those whose first subtask is taken for a check, by policy.
    introduced: RefCell<BTreeSet<(&'static str, Name)>>,
    crashes: RefCell<HashMap<Name, u32>>,
    warnings: RefCell<BTreeSet<String>>,
    /// For verifiers and comparisons by the user's commands.
    cores: Semaphore,
    helper_seconds: Cell<f64>,
}

pub fn crew_for(spec: &Spec, members: Vec<rigboot_spool::cluster::ClusterMember>) -> Crew {
    let trusted = spec.verify.trusted.as_ref();
    let crew = Crew {
        members: RefCell::default(),
        shunned: RefCell::default(),
        gpus: spec.resources.gpus.0 as usize,
        least_reputation: trusted
            .map(|policy| policy.reputation.map_or(f64::INFINITY, |least| least.0)),
    };
    crew.set_members(members);
    crew
}

impl<'a, E: Executor> Referee<'a, E> {
    pub fn new(spec: &'a Spec, job: &'a JobDirectory, secret: Hash, executor: E) -> Result<Self> {
        let (records, ledger) = (Rc::new(Records::read(job)?), Ledger::open(&job.path("journal"))?);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let slots = vec![
            LocalExecutor::member(SUBMITTER.parse()?);
            cores.div_ceil(spec.resources.cpus.0 as usize)
        ];
        let crew = crew_for(spec, executor.members().unwrap_or_default());
        crew.shunned.borrow_mut().extend(ledger.caught.keys().cloned());
        Ok(Self {
            fleet: Desk::new(executor, crew, records.clone()),
            here: Desk::new(
                LocalExecutor::new(slots.clone()),
                crew_for(spec, slots),
                records.clone(),
            ),
            task: job.manifest()?.task,
            ledger: ledger.into(),
            cores: Semaphore::new(cores),
            serials: RefCell::default(),
            first_results: RefCell::default(),
            introduced: RefCell::default(),
            crashes: RefCell::default(),
            warnings: RefCell::default(),
            helper_seconds: Cell::default(),
            spec,
            job,
            secret,
            records,
        })
    }

    /// Returns `Done` or `Cancelled`.
    pub async fn judge_all(&self, mut tell: impl FnMut(&Progress)) -> Result<JobState> {
        if self.job.is_cancelled() {
            return Ok(JobState::Cancelled);
        }
        let is_open = |subtask: &u32| !self.ledger.borrow().accepted.contains_key(subtask);
        let open = self.spec.subtasks.range().filter(is_open);
        let mut cases = FuturesUnordered::from_iter(open.map(|subtask| self.settle(subtask)));
        let mut desks =
            std::pin::pin!(async { tokio::try_join!(self.fleet.serve(), self.here.serve()) });
        let (mut reports, mut told) = (tokio::time::interval(REPORT_PERIOD), None);
        reports.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let revoked = std::mem::take(&mut self.ledger.borrow_mut().revoked);
            cases.extend(revoked.into_iter().map(|subtask| self.settle(subtask)));
            tokio::select! {
                settled = cases.next() => match settled {
                    Some(outcome) => outcome?,
                    None => return Ok(JobState::Done),
                },
                Err(error) = &mut desks => return Err(error),
                _ = reports.tick() => {
                    if self.job.is_cancelled() {
                        return Ok(JobState::Cancelled);
                    }
                    self.note_catches_elsewhere()?;
                    let progress = self.progress();
                    if told.as_ref() != Some(&progress) {
                        self.ledger.borrow().sync()?;
                        self.job.put_progress(&progress)?;
                        tell(told.insert(progress));
                    }
                }
            }
        }
    }

    pub async fn stop(&self) {
        self.fleet.executor.stop(self.job).await;
        self.here.executor.stop(self.job).await;
    }

    pub fn progress(&self) -> Progress {
        let (ledger, (runs, seconds)) = (self.ledger.borrow(), self.records.spent.get());
        let work_seconds =
            ledger.accepted.values().map(|result| result.cpu_seconds).sum::<f64>() + 0.0;
        let anywhere = Placement { circle: Circle::Workers, avoid: BTreeSet::new() };
        let is_idle = !self.fleet.crew.has_any(&anywhere, false);
        Progress {
            state: JobState::Running,
            cause: self
                .fleet
                .trouble
                .borrow()
                .clone()
                .or(is_idle.then(|| "it waits for a node".into())),
            log: None,
            warnings: self.warnings.borrow().iter().cloned().collect(),
            subtasks: self.spec.subtasks.count(),
            accepted: ledger.accepted.len() as u32,
            policies: self.spec.verify.names(),
            extra_seconds: (seconds + self.helper_seconds.get() - work_seconds).max(0.0),
            nodes: ledger.tallies(),
            runs,
            work_seconds,
        }
    }

    fn catch(&self, node: Name, cause: Option<String>) -> Result<()> {
        self.fleet.crew.shunned.borrow_mut().insert(node.clone());
        self.ledger.borrow_mut().enter(Entry::Caught(node, cause))
    }

    fn note_catches_elsewhere(&self) -> Result<()> {
        let members = self.fleet.crew.members.borrow();
        let is_news = |name: &Name| !self.ledger.borrow().caught.contains_key(name);
        let mut caught = members.values().filter(|member| member.caught && is_news(&member.name));
        caught.try_for_each(|member| self.catch(member.name.clone(), None))
    }

    /// A number that is the same whenever the job is resumed, and that no node can foresee.
    fn draw(&self, about: impl Display) -> u64 {
        number_from(format_args!("{} {about}", self.secret))
    }

    fn environment_of(&self, subtask: u32) -> BTreeMap<String, String> {
        let seed = match self.spec.seed {
            Some(seed) => number_from(format_args!("{seed} {subtask}")),
            None => self.draw(format_args!("seed {subtask}")),
        };
        [("RIGBOOT_SUBTASK".into(), subtask.to_string()), seed_variable(seed)].into()
    }

    fn order(
        &self,
        subtask: u32,
        Variation { environment, given, resampled }: Variation,
    ) -> RunRequest {
        let mut serials = self.serials.borrow_mut();
        let serial = *serials.entry(subtask).and_modify(|last| *last += 1).or_insert(0);
        let fresh_seed =
            resampled.then(|| seed_variable(self.draw(format_args!("sample {subtask} {serial}"))));
        let environment =
            self.environment_of(subtask).into_iter().chain(environment).chain(fresh_seed);
        RunRequest { subtask, serial, environment: environment.collect(), given }
    }

    /// Without a placement it runs here. `None` if no node is left for it; with `patience` it waits
    /// for those that are down.
    async fn run(
        &self,
        subtask: u32,
        variation: &Variation,
        placement: Option<&Placement>,
        patience: bool,
    ) -> Result<Option<Run>> {
        let (crew, mut losses) = (&self.fleet.crew, 0);
        while losses < MAX_LOSSES {
            let order = self.order(subtask, variation.clone());
            let id = match placement {
                Some(placement) => {
                    while !self.records.was_given(&order)? && !crew.has_any(placement, patience) {
                        if !crew.expects_any(placement) {
                            return Ok(None);
                        }
                        tokio::time::sleep(E::PERIOD).await;
                    }
                    self.fleet.run(order, placement.clone()).await?
                }
                None => {
                    let anywhere = Placement { circle: Circle::Trusted, avoid: BTreeSet::new() };
                    self.here.run(order, anywhere).await?
                }
            };
            let outcome = self.job.result(id)?;
            losses += u32::from(outcome == RunOutcome::Lost);
            let RunOutcome::Ended(returned) = outcome else { continue };
            // A node may have been caught meanwhile, or have taken a run that was not for it.
            let is_admitted = |placement| {
                crew.members
                    .borrow()
                    .get(&returned.node)
                    .is_some_and(|member| crew.admits(placement, member))
            };
            if placement.is_none_or(is_admitted) {
                return Ok(Some(Run { id, returned }));
            }
        }
        let cause = format!(
            "subtask {subtask} left Slurm's queue {MAX_LOSSES} times without a result; look for rigboot-job in `rigboot node logs`"
        );
        bail!(Failure { cause, log: String::new() })
    }
}

fn number_from(text: impl Display) -> u64 {
    let hash = Hash::of(text.to_string().as_bytes());
    u64::from_le_bytes(std::array::from_fn(|place| hash.0[place]))
}

/// Small enough for any language's generator.
fn seed_variable(number: u64) -> (String, String) {
    ("RIGBOOT_SEED".into(), (number >> 33).to_string())
}
