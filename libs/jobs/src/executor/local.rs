//! Runs orders as processes on this machine, in slots that play nodes.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use rigboot_formats::Name;
use rigboot_spool::JobDirectory;
use rigboot_spool::cluster::ClusterMember;
use rigboot_spool::runs::{Assignment, Files, RunExit, RunId, RunOutcome, RunRequest, RunResult};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::{Executor, Nodes};
use crate::process::Workplace;

struct Waiting {
    job: JobDirectory,
    run: RunId,
    order: RunRequest,
    nodes: Arc<Nodes>,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Waiting>,
    running: HashSet<RunId>,
}

pub struct LocalExecutor {
    members: Vec<ClusterMember>,
    queue: Arc<Mutex<Queue>>,
    added: watch::Sender<()>,
    slots: tokio::sync::Mutex<JoinSet<()>>,
}

fn lock(queue: &Mutex<Queue>) -> MutexGuard<'_, Queue> {
    queue.lock().unwrap_or_else(PoisonError::into_inner)
}

impl LocalExecutor {
    pub fn member(name: Name) -> ClusterMember {
        ClusterMember {
            name,
            hold: None,
            sound: true,
            expected: false,
            caught: false,
            trusted: true,
            reputation: 0.0,
            checks_passed: 0,
            gpus: usize::MAX,
        }
    }

    /// `local-1` and so on.
    pub fn with_slots(count: usize) -> Result<Self> {
        let member = |number| Ok(Self::member(format!("local-{number}").parse()?));
        Ok(Self::new((1..=count).map(member).collect::<Result<_>>()?))
    }

    /// Each member is one slot.
    pub fn new(members: Vec<ClusterMember>) -> Self {
        let (queue, added, mut slots) = (Arc::default(), watch::Sender::new(()), JoinSet::new());
        for member in &members {
            slots.spawn(work(member.name.clone(), Arc::clone(&queue), added.subscribe()));
        }
        Self { members, queue, added, slots: slots.into() }
    }
}

async fn work(node: Name, queue: Arc<Mutex<Queue>>, mut added: watch::Receiver<()>) {
    let take = || {
        let mut queue = lock(&queue);
        let place = queue.waiting.iter().position(|waiting| waiting.nodes.admits(&node))?;
        let next = queue.waiting.remove(place)?;
        queue.running.insert(next.run);
        Some(next)
    };
    while added.changed().await.is_ok() {
        while let Some(Waiting { job, run, order, .. }) = take() {
            let (exit, files) = perform(&job, order, node.clone()).await.unwrap_or_else(|error| {
                (
                    RunExit { failure: Some(format!("{error:#}")), ..RunExit::default() },
                    Files::new(),
                )
            });
            // If this fails, the run counts as lost.
            let _ = job
                .put_result(run, &RunOutcome::Ended(RunResult { node: node.clone(), exit, files }));
            lock(&queue).running.remove(&run);
        }
    }
}

async fn perform(job: &JobDirectory, order: RunRequest, node: Name) -> Result<(RunExit, Files)> {
    let assignment = Assignment { task: job.manifest()?.task, order, node };
    let place = Workplace::new_in(&std::env::temp_dir())?;
    place.fill(job, ".", assignment.inputs())?;
    let (offer, mut files) = (place.carry_out(&assignment).await?, Files::new());
    for name in offer.sizes.into_keys() {
        let blob = job.copy_in(&place.path(name.as_str())).await?;
        files.insert(name, blob);
    }
    Ok((offer.exit, files))
}

impl Executor for LocalExecutor {
    const PERIOD: Duration = Duration::ZERO;

    fn members(&self) -> Option<Vec<ClusterMember>> {
        Some(self.members.clone())
    }

    async fn start(&self, job: &JobDirectory, batch: u32, _: u32, nodes: &Nodes) -> Result<()> {
        let (orders, nodes, mut queue) =
            (job.batch(batch)?, Arc::new(nodes.clone()), lock(&self.queue));
        for (order, index) in orders.into_iter().zip(0..) {
            let run = RunId { batch, index };
            let waiting = Waiting { job: job.clone(), run, order, nodes: nodes.clone() };
            // The sooner a check runs, the less there is to redo.
            match waiting.order.serial {
                0 => queue.waiting.push_back(waiting),
                _ => queue.waiting.push_front(waiting),
            }
        }
        self.added.send_replace(());
        Ok(())
    }

    async fn alive(&self, _: &JobDirectory) -> Result<HashSet<RunId>> {
        let queue = lock(&self.queue);
        Ok(queue.waiting.iter().map(|waiting| waiting.run).chain(queue.running.clone()).collect())
    }

    async fn withdraw(&self, _: &JobDirectory, batch: u32) -> Result<()> {
        lock(&self.queue).waiting.retain(|waiting| waiting.run.batch != batch);
        Ok(())
    }

    async fn stop(&self, _: &JobDirectory) {
        self.slots.lock().await.shutdown().await;
    }
}
