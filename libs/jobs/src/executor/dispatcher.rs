//! Collects run requests into batches, and watches those batches until each run has an outcome.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rigboot_formats::Name;
use rigboot_spool::runs::{RunId, RunOutcome, RunRequest};
use tokio::sync::oneshot;

use super::{Executor, NodeFilter, NodePool, NodeSelector, RunHistory};

const TICK: Duration = Duration::from_millis(50);
/// This is Slurm's usual limit for a job array.
const MAX_BATCH: usize = 1000;
const MAX_AWAITED_RUNS: usize = 10_000;

struct PendingRequest {
    request: RunRequest,
    reply: oneshot::Sender<RunId>,
}

/// Takes run requests one by one, and gives them to its executor in batches.
pub(crate) struct Dispatcher<E> {
    pub executor: E,
    pub pool: NodePool,
    history: Rc<RunHistory>,
    requests: RefCell<BTreeMap<NodeSelector, Vec<PendingRequest>>>,
    awaited: RefCell<HashMap<RunId, oneshot::Sender<RunId>>>,
    withdrawn: RefCell<HashSet<u32>>,
    must_clear_queue: Cell<bool>,
    /// The error that keeps the executor from working, if there is one.
    pub last_error: RefCell<Option<String>>,
}

struct Batch {
    number: u32,
    runs: u32,
    selector: NodeSelector,
    /// This is `None` until the batch has been started.
    nodes: Option<NodeFilter>,
}

impl<E: Executor> Dispatcher<E> {
    pub fn new(executor: E, pool: NodePool, history: Rc<RunHistory>) -> Self {
        Self {
            executor,
            pool,
            history,
            requests: RefCell::default(),
            awaited: RefCell::default(),
            withdrawn: RefCell::default(),
            must_clear_queue: Cell::default(),
            last_error: RefCell::default(),
        }
    }

    /// Waits for the run's outcome. A request from before the job was resumed is not run again.
    pub async fn run(&self, request: RunRequest, selector: NodeSelector) -> Result<RunId> {
        let (reply, answer) = oneshot::channel();
        match self.history.earlier_run(&request)? {
            Some(run) if self.history.job.has_result(run) => return Ok(run),
            Some(run) => {
                self.awaited.borrow_mut().insert(run, reply);
            }
            None => {
                let mut requests = self.requests.borrow_mut();
                requests.entry(selector).or_default().push(PendingRequest { request, reply });
            }
        }
        answer.await.context("the executor has stopped")
    }

    /// Withdraws every run that has not begun. Whoever awaits one must request it again.
    pub fn clear_queue(&self) {
        self.must_clear_queue.set(true);
    }

    pub async fn serve(&self) -> Result<Infallible> {
        let mut batches = Vec::new();
        let mut next_round = Instant::now();
        loop {
            if Instant::now() >= next_round {
                if let Some(members) = self.executor.members() {
                    self.pool.set_members(members);
                }
                self.write_batches(&mut batches)?;
                let last_error = self.reconcile(&mut batches).await.err();
                self.last_error.replace(last_error.map(|error| format!("{error:#}")));
                next_round = Instant::now() + E::PERIOD;
            }
            let runs = Vec::from_iter(self.awaited.borrow().keys().copied());
            for &run in &runs {
                if self.history.note_end(run)? {
                    self.awaited.borrow_mut().remove(&run).map(|reply| reply.send(run));
                }
            }
            tokio::time::sleep(TICK * (1 + runs.len() as u32 / 200)).await;
        }
    }

    fn write_batches(&self, batches: &mut Vec<Batch>) -> Result<()> {
        let mut by_selector = self.requests.borrow_mut();
        let mut awaited = self.awaited.borrow_mut();
        // Requests that avoid a node are checks and retries. They sort last, and go out first.
        while let Some(mut entry) =
            by_selector.last_entry().filter(|_| awaited.len() < MAX_AWAITED_RUNS)
        {
            let selector = entry.key().clone();
            let count = entry.get().len().min(MAX_BATCH);
            let batch = Vec::from_iter(entry.get_mut().drain(..count));
            if entry.get().is_empty() {
                entry.remove();
            }
            let number = self.history.next_batch_number();
            let requests = Vec::from_iter(batch.iter().map(|pending| &pending.request));
            self.history.job.put_batch(number, &requests)?;
            for (pending, index) in batch.into_iter().zip(0..) {
                awaited.insert(RunId { batch: number, index }, pending.reply);
            }
            batches.push(Batch { number, runs: count as u32, selector, nodes: None });
        }
        Ok(())
    }

    /// Starts new batches, withdraws those that no node will take, and marks vanished runs as lost.
    async fn reconcile(&self, batches: &mut Vec<Batch>) -> Result<()> {
        let job = &self.history.job;
        let awaited = Vec::from_iter(self.awaited.borrow().keys().copied());
        let mut to_withdraw = HashSet::<u32>::from_iter(awaited.iter().map(|run| run.batch));
        batches.retain(|batch| to_withdraw.contains(&batch.number));
        if self.must_clear_queue.take() {
            batches.clear();
        }
        // The loop below spares the batches that are well placed. It does not know those of an
        // earlier controller, so they are withdrawn: their choice of nodes may no longer hold.
        let mut refusal = Ok(());
        let mut unstarted = HashSet::new();
        for Batch { number, runs, selector, nodes } in batches {
            if nodes.is_none() && self.pool.has_any(selector, true) {
                let chosen = self.pool.nodes(selector);
                match self.executor.start(job, *number, *runs, &chosen).await {
                    Ok(()) => *nodes = Some(chosen),
                    Err(error) => {
                        unstarted.insert(*number);
                        // Stop at the second failure. Slurm may be down, and each try takes its
                        // time.
                        if std::mem::replace(&mut refusal, Err(error)).is_err() {
                            return refusal;
                        }
                    }
                }
            }
            if !nodes.as_ref().is_some_and(|nodes| self.is_misplaced(selector, nodes)) {
                to_withdraw.remove(number);
            }
        }
        to_withdraw.retain(|batch| !self.withdrawn.borrow().contains(batch));
        for batch in to_withdraw {
            self.executor.withdraw(job, batch).await?;
            self.withdrawn.borrow_mut().insert(batch);
        }
        if !awaited.is_empty() {
            // A result is written before its run leaves the queue, and the first outcome stays.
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

    /// Returns whether an excluded node could still take the batch, or the batch is stranded.
    fn is_misplaced(&self, selector: &NodeSelector, nodes: &NodeFilter) -> bool {
        let members = self.pool.members.borrow();
        let can_still_take_it = |name: &Name| {
            nodes.admits(name) && members.get(name).is_some_and(|member| member.sound)
        };
        self.pool.excluded.borrow().iter().any(can_still_take_it)
            || self.is_stranded(selector, nodes)
    }

    /// Returns whether no running node will take the batch, and waiting for one is of no use.
    fn is_stranded(&self, selector: &NodeSelector, nodes: &NodeFilter) -> bool {
        !self.pool.has_place(selector, |member| member.sound && nodes.admits(&member.name))
            && (self.pool.has_any(selector, false) || !self.pool.has_any(selector, true))
    }
}
