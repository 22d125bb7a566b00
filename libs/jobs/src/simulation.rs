//! An executor whose nodes are a function. With it, tests and benchmarks put the real controller
//! through many jobs, and decide what each node returns.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet, VecDeque};
use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_spool::cluster::ClusterMember;
use rigboot_spool::runs::{Assignment, FileName, Files, RunExit, RunId, RunOutcome, RunResult};
use rigboot_spool::{JobDirectory, NewFiles};

use crate::executor::{Executor, NodeFilter};

#[derive(Default)]
pub struct SimulatedRun {
    pub exit: RunExit,
    pub files: BTreeMap<FileName, Vec<u8>>,
}

impl SimulatedRun {
    /// Returns a run that has written these values as each of the task's outputs, in NumPy's format.
    pub fn of_values(assignment: &Assignment, values: &[f64]) -> Self {
        let header =
            format!("{{'descr': '<f8', 'fortran_order': False, 'shape': ({},), }}\n", values.len());
        let mut bytes =
            [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes()]
                .concat();
        bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        let files = assignment.task.outputs.keys().map(|name| (name.clone(), bytes.clone()));
        Self { files: files.collect(), ..Self::default() }
    }
}

/// The members take the runs in turn. Runs end in the order of their requests, as under Slurm.
pub struct SimulatedExecutor<F> {
    members: Vec<ClusterMember>,
    turn: Cell<usize>,
    queue: RefCell<VecDeque<(RunId, Assignment)>>,
    /// This many runs end each time that the controller looks at the queue.
    pub runs_per_round: usize,
    compute: RefCell<F>,
}

impl<F: FnMut(&Assignment) -> SimulatedRun> SimulatedExecutor<F> {
    pub fn new(members: Vec<ClusterMember>, compute: F) -> Self {
        Self {
            members,
            turn: Cell::new(0),
            queue: RefCell::default(),
            runs_per_round: usize::MAX,
            compute: compute.into(),
        }
    }
}

impl<F: FnMut(&Assignment) -> SimulatedRun> Executor for SimulatedExecutor<F> {
    const PERIOD: Duration = Duration::ZERO;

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
        let task = job.manifest()?.task;
        let names = self.members.iter().map(|member| &member.name);
        let names = Vec::from_iter(names.filter(|name| nodes.admits(name)));
        for (order, index) in job.batch(batch)?.into_iter().zip(0..) {
            let turn = self.turn.replace(self.turn.get() + 1);
            let node = names[turn.checked_rem(names.len()).context("no node takes the batch")?];
            let assignment = Assignment { task: task.clone(), order, node: node.clone() };
            self.queue.borrow_mut().push_back((RunId { batch, index }, assignment));
        }
        Ok(())
    }

    async fn alive(&self, job: &JobDirectory) -> Result<HashSet<RunId>> {
        let count = self.queue.borrow().len().min(self.runs_per_round);
        let ending = Vec::from_iter(self.queue.borrow_mut().drain(..count));
        for (id, assignment) in ending {
            let run = (self.compute.borrow_mut())(&assignment);
            let mut stored = NewFiles::of(job);
            let mut files = Files::new();
            for (name, bytes) in run.files {
                files.insert(name, stored.copy(&bytes[..], bytes.len() as u64)?);
            }
            stored.keep()?;
            let result =
                RunResult { node: assignment.node, exit: run.exit, files, peers: Vec::new() };
            job.put_result(id, &RunOutcome::Ended(result))?;
        }
        Ok(self.queue.borrow().iter().map(|(id, _)| *id).collect())
    }

    async fn withdraw(&self, _: &JobDirectory, batch: u32) -> Result<()> {
        self.queue.borrow_mut().retain(|(id, _)| id.batch != batch);
        Ok(())
    }

    async fn stop(&self, _: &JobDirectory) {}
}
