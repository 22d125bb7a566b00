//! Runs a job's commands as processes on this machine. Each slot stands in for a node, or for all
//! the nodes of a subtask that has several.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use rigboot_formats::Name;
use rigboot_spool::cluster::ClusterMember;
use rigboot_spool::logs::LogName;
use rigboot_spool::runs::{
    Assignment, Files, InputFile, ResultHeader, RunExit, RunId, RunRequest, RunResult, TaskSpec,
};
use rigboot_spool::{JobDirectory, NewFiles};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::{Executor, NodeFilter};
use crate::rendezvous::{Place, ReservedPort};
use crate::sandbox::{Purpose, Sandbox};

struct QueuedRun {
    job: JobDirectory,
    run: RunId,
    request: RunRequest,
    nodes: Arc<NodeFilter>,
    sandbox: Sandbox,
    purpose: Purpose,
}

#[derive(Default)]
struct RunQueue {
    waiting: VecDeque<QueuedRun>,
    running: HashSet<RunId>,
}

pub struct LocalExecutor {
    members: Vec<ClusterMember>,
    sandbox: Sandbox,
    purpose: Purpose,
    queue: Arc<Mutex<RunQueue>>,
    added: watch::Sender<()>,
    slots: tokio::sync::Mutex<JoinSet<()>>,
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

    /// Names the slots `local-1`, `local-2` and so on.
    pub fn with_slots(count: usize) -> Result<Self> {
        let member = |number| Ok(Self::member(format!("local-{number}").parse()?));
        Ok(Self::new((1..=count).map(member).collect::<Result<_>>()?))
    }

    /// Each member is one slot.
    pub fn new(members: Vec<ClusterMember>) -> Self {
        let queue = Arc::default();
        let added = watch::Sender::new(());
        let mut slots = JoinSet::new();
        for member in &members {
            slots.spawn(work(member.name.clone(), Arc::clone(&queue), added.subscribe()));
        }
        let (sandbox, purpose) = (Sandbox::default(), Purpose::LocalRun);
        Self { members, sandbox, purpose, queue, added, slots: slots.into() }
    }

    pub fn in_sandbox(self, sandbox: Sandbox) -> Self {
        Self { sandbox, ..self }
    }

    /// Makes the runs checks of other machines' results.
    pub(crate) fn recomputing(self) -> Self {
        Self { purpose: Purpose::Recomputation, ..self }
    }
}

async fn work(node: Name, queue: Arc<Mutex<RunQueue>>, mut added: watch::Receiver<()>) {
    let take = || {
        let mut queue = queue.lock();
        let position = queue.waiting.iter().position(|waiting| waiting.nodes.admits(&node))?;
        let next = queue.waiting.remove(position)?;
        queue.running.insert(next.run);
        Some(next)
    };
    while added.changed().await.is_ok() {
        while let Some(queued) = take() {
            // If the result cannot be stored, the run counts as lost.
            let _ = perform(&queued, &node).await;
            queue.lock().running.remove(&queued.run);
        }
    }
}

/// Runs the command once for each of the run's nodes, until all have ended or one has failed.
async fn perform(queued: &QueuedRun, node: &Name) -> Result<()> {
    let QueuedRun { job, run, request, .. } = queued;
    let task = job.manifest()?.task;
    let assignment = &Assignment { task, order: request.clone(), node: node.clone() };
    let nodes = assignment.task.node_count();
    let port = assignment.task.nodes.map(|_| ReservedPort::new()).transpose()?;
    let perform_rank = |rank| {
        let hosts = vec!["localhost".into(); nodes as usize];
        let place = port.as_ref().map(|port| Place { hosts, rank, port: port.number });
        async move {
            let performed = perform_part(queued, assignment, rank, place).await;
            let (exit, files) = performed
                .unwrap_or_else(|error| (ResultHeader::of_error(rank, &error).exit, Files::new()));
            let part = RunResult { node: node.clone(), exit, files, peers: Vec::new() };
            job.put_part(*run, rank, nodes, part)
        }
    };
    let mut parts = FuturesUnordered::from_iter((0..nodes).map(perform_rank));
    while parts.next().await.transpose()?.is_some() && !job.has_result(*run) {}
    Ok(())
}

async fn perform_part(
    queued: &QueuedRun,
    assignment: &Assignment,
    rank: u32,
    place: Option<Place>,
) -> Result<(RunExit, Files)> {
    let QueuedRun { job, run, request, sandbox, purpose, .. } = queued;
    let directory = sandbox.directory_with_inputs(job, &assignment.task)?;
    let given = request.given.iter();
    directory.fill(
        job,
        ".",
        given.map(|(name, &blob)| (name, InputFile { blob, executable: false })),
    )?;
    let log = job.log(request.subtask, &LogName { run: *run, rank, node: assignment.node.clone() });
    let printed = AtomicU64::new(0);
    let on_output = |bytes: &[u8]| {
        // The head writes the nodes' logs, and could not add to a folder that root has made.
        if *purpose == Purpose::LocalRun {
            let _ = log.put(printed.fetch_add(bytes.len() as u64, Ordering::Relaxed), bytes);
        }
    };
    let header =
        sandbox.execute(*purpose, &directory, assignment, place.as_ref(), &on_output).await?;
    let mut stored = NewFiles::of(job).sparing_reserve(assignment.task.user.is_some());
    let mut files = Files::new();
    for (name, size) in header.sizes {
        let file = tokio::fs::File::from(directory.open(name.as_str())?);
        files.insert(name, stored.receive(file, size).await?);
    }
    tokio::task::spawn_blocking(|| stored.keep()).await??;
    Ok((header.exit, files))
}

impl Executor for LocalExecutor {
    const PERIOD: Duration = Duration::ZERO;

    fn sandbox(&self) -> Sandbox {
        self.sandbox.clone()
    }

    fn admit(&self, task: &TaskSpec) -> Result<()> {
        crate::sandbox::gpus_for(task).map(drop).context("the job cannot run on this machine")
    }

    fn members(&self) -> Option<Vec<ClusterMember>> {
        Some(self.members.clone())
    }

    async fn start(
        &self,
        job: &JobDirectory,
        batch: u32,
        _: u32,
        nodes: &NodeFilter,
    ) -> Result<()> {
        let requests = job.batch(batch)?;
        let nodes = Arc::new(nodes.clone());
        let mut queue = self.queue.lock();
        for (request, index) in requests.into_iter().zip(0..) {
            let run = RunId { batch, index };
            let waiting = QueuedRun {
                job: job.clone(),
                run,
                request,
                nodes: nodes.clone(),
                sandbox: self.sandbox(),
                purpose: self.purpose,
            };
            // The sooner a check runs, the less there is to redo.
            match waiting.request.serial {
                0 => queue.waiting.push_back(waiting),
                _ => queue.waiting.push_front(waiting),
            }
        }
        self.added.send_replace(());
        Ok(())
    }

    async fn alive(&self, _: &JobDirectory) -> Result<HashSet<RunId>> {
        let queue = self.queue.lock();
        Ok(queue.waiting.iter().map(|waiting| waiting.run).chain(queue.running.clone()).collect())
    }

    async fn withdraw(&self, _: &JobDirectory, batch: u32) -> Result<()> {
        self.queue.lock().waiting.retain(|waiting| waiting.run.batch != batch);
        Ok(())
    }

    async fn stop(&self, _: &JobDirectory) {
        self.slots.lock().await.shutdown().await;
    }
}
