//! Has orders run, and remembers their results across restarts.

mod local;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
pub use local::LocalExecutor;
use rigboot_formats::{Hash, Name};
use rigboot_spool::JobDirectory;
use rigboot_spool::cluster::ClusterMember;
use rigboot_spool::runs::{RunId, RunOutcome, RunRequest};
use tokio::sync::oneshot;

const TICK: Duration = Duration::from_millis(50);
/// Slurm's usual limit for an array.
const MAX_BATCH: usize = 1000;
const MAX_RUNS_OUT: usize = 10_000;

/// What runs the batches of one job. It leaves their results in the spool.
#[allow(async_fn_in_trait, reason = "a referee has one thread")]
pub trait Executor {
    /// How often it may be asked for its members and its queue, or be handed new batches.
    const PERIOD: Duration;

    /// `None` if it cannot tell for now.
    fn members(&self) -> Option<Vec<ClusterMember>>;
    async fn start(&self, job: &JobDirectory, batch: u32, runs: u32, nodes: &Nodes) -> Result<()>;
    /// Those that wait or run.
    async fn alive(&self, job: &JobDirectory) -> Result<HashSet<RunId>>;
    /// Drops the runs of a batch that have not begun.
    async fn withdraw(&self, job: &JobDirectory, batch: u32) -> Result<()>;
    async fn stop(&self, job: &JobDirectory);
}

#[derive(Clone, Debug, PartialEq)]
pub enum Nodes {
    Only(BTreeSet<Name>),
    AllBut(BTreeSet<Name>),
}

impl Nodes {
    fn admits(&self, node: &Name) -> bool {
        match self {
            Self::Only(names) => names.contains(node),
            Self::AllBut(names) => !names.contains(node),
        }
    }
}

/// Whom a run is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Circle {
    /// All that the job's `trusted` policy allows.
    Workers,
    Trusted,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Placement {
    pub circle: Circle,
    pub avoid: BTreeSet<Name>,
}

/// Who may work on this job.
pub(crate) struct Crew {
    pub members: RefCell<BTreeMap<Name, ClusterMember>>,
    /// They are caught, or fail at everything.
    pub shunned: RefCell<BTreeSet<Name>>,
    pub gpus: usize,
    /// With the `trusted` policy, the reputation that does as well as trust.
    pub least_reputation: Option<f64>,
}

impl Crew {
    pub fn set_members(&self, members: Vec<ClusterMember>) {
        self.members
            .replace(members.into_iter().map(|member| (member.name.clone(), member)).collect());
    }

    fn least_reputation(&self, circle: Circle) -> Option<f64> {
        if circle == Circle::Trusted { Some(f64::INFINITY) } else { self.least_reputation }
    }

    pub fn admits(&self, placement: &Placement, member: &ClusterMember) -> bool {
        let least = self.least_reputation(placement.circle);
        (member.trusted || least.is_none_or(|least| member.reputation >= least))
            && member.gpus >= self.gpus
            && !member.caught
            && !placement.avoid.contains(&member.name)
            && !self.shunned.borrow().contains(&member.name)
    }

    /// With `patience`, nodes that are down count too.
    pub fn has_any(&self, placement: &Placement, patience: bool) -> bool {
        let members = self.members.borrow();
        members.values().any(|member| (member.sound || patience) && self.admits(placement, member))
    }

    pub fn expects_any(&self, placement: &Placement) -> bool {
        self.members
            .borrow()
            .values()
            .any(|member| member.expected && self.admits(placement, member))
    }

    fn nodes(&self, placement: &Placement) -> Nodes {
        let members = self.members.borrow();
        let those = |admitted| {
            let chosen =
                members.values().filter(|member| self.admits(placement, member) == admitted);
            chosen.map(|member| member.name.clone()).collect()
        };
        match self.least_reputation(placement.circle) {
            Some(_) => Nodes::Only(those(true)),
            None => Nodes::AllBut(those(false)),
        }
    }
}

struct Request {
    order: RunRequest,
    reply: oneshot::Sender<RunId>,
}

/// What all desks of a job share.
pub(crate) struct Records {
    job: JobDirectory,
    /// The runs that an earlier referee asked for.
    earlier: HashMap<Hash, RunId>,
    last_batch: Cell<u32>,
    /// Of all runs that have ended.
    pub spent: Cell<(u32, f64)>,
}

fn key_of(order: &RunRequest) -> Result<Hash> {
    Ok(Hash::of(&serde_json::to_vec(order)?))
}

impl Records {
    pub fn read(job: &JobDirectory) -> Result<Self> {
        let mut records = Self {
            job: job.clone(),
            earlier: HashMap::new(),
            last_batch: Cell::new(0),
            spent: Cell::default(),
        };
        for batch in job.batches() {
            records.last_batch.set(batch);
            for (order, index) in job.batch(batch)?.iter().zip(0..) {
                let run = RunId { batch, index };
                records.earlier.insert(key_of(order)?, run);
                records.note_end(run)?;
            }
        }
        Ok(records)
    }

    pub fn was_given(&self, order: &RunRequest) -> Result<bool> {
        Ok(self.earlier.contains_key(&key_of(order)?))
    }

    /// Returns whether it has ended.
    fn note_end(&self, run: RunId) -> Result<bool> {
        let has_ended = self.job.has_result(run);
        if has_ended && let RunOutcome::Ended(returned) = self.job.result(run)? {
            self.spent.update(|(runs, seconds)| (runs + 1, seconds + returned.exit.cpu_seconds));
        }
        Ok(has_ended)
    }
}

/// Takes orders one by one, and gives them to its executor in batches.
pub(crate) struct Desk<E> {
    pub executor: E,
    pub crew: Crew,
    records: Rc<Records>,
    requests: RefCell<BTreeMap<Placement, Vec<Request>>>,
    awaited: RefCell<HashMap<RunId, oneshot::Sender<RunId>>>,
    withdrawn: RefCell<HashSet<u32>>,
    /// What keeps the executor from working.
    pub trouble: RefCell<Option<String>>,
}

struct Batch {
    number: u32,
    runs: u32,
    placement: Placement,
    /// Once it is started.
    nodes: Option<Nodes>,
}

impl<E: Executor> Desk<E> {
    pub fn new(executor: E, crew: Crew, records: Rc<Records>) -> Self {
        let (requests, awaited, withdrawn, trouble) = Default::default();
        Self { executor, crew, records, requests, awaited, withdrawn, trouble }
    }

    /// An order that was given before the job was resumed is not run again.
    pub async fn run(&self, order: RunRequest, placement: Placement) -> Result<RunId> {
        let (reply, answer) = oneshot::channel();
        match self.records.earlier.get(&key_of(&order)?) {
            Some(&run) if self.records.job.has_result(run) => return Ok(run),
            Some(&run) => drop(self.awaited.borrow_mut().insert(run, reply)),
            None => self
                .requests
                .borrow_mut()
                .entry(placement)
                .or_default()
                .push(Request { order, reply }),
        }
        answer.await.context("the executor has stopped")
    }

    pub async fn serve(&self) -> Result<Infallible> {
        let (mut batches, mut next_round) = (Vec::new(), Instant::now());
        loop {
            if Instant::now() >= next_round {
                self.executor
                    .members()
                    .into_iter()
                    .for_each(|members| self.crew.set_members(members));
                self.write_batches(&mut batches)?;
                let trouble = self.tend(&mut batches).await.err();
                self.trouble.replace(trouble.map(|error| format!("{error:#}")));
                next_round = Instant::now() + E::PERIOD;
            }
            let runs = Vec::from_iter(self.awaited.borrow().keys().copied());
            for &run in &runs {
                if self.records.note_end(run)? {
                    self.awaited.borrow_mut().remove(&run).map(|reply| reply.send(run));
                }
            }
            tokio::time::sleep(TICK * (1 + runs.len() as u32 / 200)).await;
        }
    }

    fn write_batches(&self, batches: &mut Vec<Batch>) -> Result<()> {
        let (mut all, mut awaited) = (self.requests.borrow_mut(), self.awaited.borrow_mut());
        // Those that avoid a node are checks and retries, and go first.
        while let Some(mut entry) = all.last_entry().filter(|_| awaited.len() < MAX_RUNS_OUT) {
            let (placement, count) = (entry.key().clone(), entry.get().len().min(MAX_BATCH));
            let requests = Vec::from_iter(entry.get_mut().drain(..count));
            if entry.get().is_empty() {
                entry.remove();
            }
            let number = self.records.last_batch.get() + 1;
            self.records.last_batch.set(number);
            self.records
                .job
                .put_batch(number, &Vec::from_iter(requests.iter().map(|own| &own.order)))?;
            let await_run =
                |(request, index): (Request, _)| (RunId { batch: number, index }, request.reply);
            awaited.extend(requests.into_iter().zip(0..).map(await_run));
            batches.push(Batch { number, runs: count as u32, placement, nodes: None });
        }
        Ok(())
    }

    /// Starts what is new, withdraws what no node will take, and writes off what has vanished.
    async fn tend(&self, batches: &mut Vec<Batch>) -> Result<()> {
        let (job, awaited) =
            (&self.records.job, Vec::from_iter(self.awaited.borrow().keys().copied()));
        let mut to_withdraw = HashSet::<u32>::from_iter(awaited.iter().map(|run| run.batch));
        batches.retain(|batch| to_withdraw.contains(&batch.number));
        // What is left in there is an earlier referee's, whose choice of nodes may no longer hold.
        let (mut refusal, mut unstarted) = (Ok(()), HashSet::new());
        for Batch { number, runs, placement, nodes } in batches {
            if nodes.is_none() && self.crew.has_any(placement, true) {
                let chosen = self.crew.nodes(placement);
                match self.executor.start(job, *number, *runs, &chosen).await {
                    Ok(()) => *nodes = Some(chosen),
                    Err(error) => {
                        unstarted.insert(*number);
                        // Slurm may be away, and each try would take its time.
                        if std::mem::replace(&mut refusal, Err(error)).is_err() {
                            return refusal;
                        }
                    }
                }
            }
            if !nodes.as_ref().is_some_and(|nodes| self.is_misplaced(placement, nodes)) {
                to_withdraw.remove(number);
            }
        }
        to_withdraw.retain(|batch| !self.withdrawn.borrow().contains(batch));
        for batch in to_withdraw {
            self.executor.withdraw(job, batch).await?;
            self.withdrawn.borrow_mut().insert(batch);
        }
        if !awaited.is_empty() {
            // A result is written before its run leaves the queue, and the first one stays.
            let alive = self.executor.alive(job).await?;
            let is_gone = |run: &RunId| {
                !alive.contains(run) && !unstarted.contains(&run.batch) && !job.has_result(*run)
            };
            for run in awaited.into_iter().filter(is_gone) {
                let is_withdrawn = self.withdrawn.borrow().contains(&run.batch);
                job.put_result(
                    run,
                    if is_withdrawn { &RunOutcome::Withdrawn } else { &RunOutcome::Lost },
                )?;
            }
        }
        refusal
    }

    fn is_misplaced(&self, placement: &Placement, nodes: &Nodes) -> bool {
        let members = self.crew.members.borrow();
        let is_at_large =
            |name: &Name| nodes.admits(name) && members.get(name).is_some_and(|own| own.sound);
        self.crew.shunned.borrow().iter().any(is_at_large) || self.is_stranded(placement, nodes)
    }

    fn is_stranded(&self, placement: &Placement, nodes: &Nodes) -> bool {
        let members = self.crew.members.borrow();
        let takes_it = |member: &ClusterMember| {
            member.sound && nodes.admits(&member.name) && self.crew.admits(placement, member)
        };
        !members.values().any(takes_it)
            && (self.crew.has_any(placement, false) || !self.crew.has_any(placement, true))
    }
}

#[deprecated(note = "LocalExecutor")]
pub type Local = LocalExecutor;
