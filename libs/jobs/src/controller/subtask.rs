//! Takes one subtask from its first run to its accepted result.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use rigboot_formats::Name;
use rigboot_formats::text::printable;
use tokio::sync::watch;

use super::audits::AuditChoices;
use super::blame::Rejection;
use super::inspection::ResultFault;
use super::journal::{AcceptedResult, JournalEntry};
use super::{Controller, FinishedRun, JobFailure, Overlap, RunVariation, SUBMITTER};
use crate::arrays::Rows;
use crate::executor::{Executor, NodeClass, NodeSelector};

const USUAL_ATTEMPTS: usize = 3;
/// This many rejections by mere chance do not count as attempts.
const SPARE_ATTEMPTS: usize = 3;

#[derive(Default)]
struct SubtaskState {
    subtask: u32,
    tried: BTreeSet<Name>,
    /// The well-formed results that no audit has rejected.
    candidates: Vec<FinishedRun>,
    rejections: Vec<Rejection>,
    /// The places of those rejections that an audit has made.
    audited: Vec<usize>,
    /// How the last two candidates differed.
    dispute: Option<String>,
    choices: AuditChoices,
}

impl SubtaskState {
    fn reject(&mut self, run: FinishedRun, fault: ResultFault) {
        let is_chance = |fault: &ResultFault| matches!(fault, ResultFault::Unlucky(_));
        let unlucky = self.rejections.iter().filter(|earlier| is_chance(&earlier.fault)).count();
        if is_chance(&fault) && unlucky < SPARE_ATTEMPTS {
            self.tried.remove(&run.result.node);
        }
        self.rejections.push(Rejection {
            node: run.result.node,
            fault,
            log: run.result.exit.log,
            files: run.result.files,
        });
    }

    /// A checker that agrees only with itself may be the faulty one.
    fn excuse_audited(&mut self) {
        for &place in &self.audited {
            if let Some(Rejection { fault, .. }) = self.rejections.get_mut(place)
                && let ResultFault::Wrong(cause) | ResultFault::Refused(cause) = fault
            {
                *fault = ResultFault::NearMiss(format!(
                    "{cause}; no other node agrees with the checker"
                ));
            }
        }
    }

    fn describe_rejections(&self) -> Vec<String> {
        let description = |rejection: &Rejection| {
            printable(&format!("{}: {}", rejection.node, rejection.fault.cause()), 400)
        };
        self.rejections.iter().map(description).collect()
    }

    fn failure(&self) -> JobFailure {
        let dispute = self.dispute.iter().map(|how| {
            format!("no two results agree, as {how}; if they differ from run to run, see [compare]")
        });
        let causes = Vec::from_iter(self.describe_rejections().into_iter().chain(dispute));
        let causes =
            if causes.is_empty() { "no node is left for it".into() } else { causes.join("; ") };
        JobFailure {
            cause: format!("subtask {} failed everywhere: {causes}", self.subtask),
            log: self.rejections.last().map(|last| last.log.clone()).unwrap_or_default(),
        }
    }
}

impl<E: Executor> Controller<'_, E> {
    fn copies(&self) -> usize {
        self.spec.verify.redundant().map_or(1, |policy| policy.copies())
    }

    pub(super) async fn complete_subtask(&self, subtask: u32) -> Result<()> {
        let mut state = SubtaskState { subtask, ..SubtaskState::default() };
        loop {
            let newest = self.next_well_formed_run(&mut state).await?;
            let mut checks = vec![self.describe_form_check()];
            checks.extend(
                self.spec.verify.command.iter().map(|_| "command: the verifier accepts it".into()),
            );
            let mut majority = match self.agreeing_neighbour(&state, &newest).await? {
                Some(neighbour) => {
                    checks
                        .push(format!("redundant: it agrees with {neighbour} where they overlap"));
                    vec![newest]
                }
                None => match self.majority_for(&mut state, newest).await? {
                    Some(majority) => majority,
                    None => continue,
                },
            };
            let chosen = majority.remove(0);
            let mut vouchers = Vec::from_iter(majority.iter().map(|run| run.result.node.clone()));
            if !vouchers.is_empty() {
                let names = Vec::from_iter(vouchers.iter().map(Name::as_str)).join(", ");
                checks.push(format!("redundant: it agrees with {names}"));
            }
            match self.audit(subtask, &chosen.result, &mut state.choices).await? {
                Ok(passes) => {
                    let whole = passes.iter().filter(|pass| pass.is_whole);
                    vouchers.extend(whole.map(|pass| pass.checker.clone()));
                    let is_own = |node: &Name| *node == chosen.result.node;
                    if vouchers.iter().all(is_own)
                        && passes.iter().any(|pass| is_own(&pass.checker))
                    {
                        state.excuse_audited();
                    }
                    checks.extend(passes.into_iter().map(|pass| pass.description));
                    return self.accept(state, chosen, checks, vouchers).await;
                }
                Err(fault) => {
                    // The copies agree only in what is delivered, and the fault may lie in a dump.
                    // So only the node whose result was audited is blamed.
                    for run in majority {
                        state.reject(run, ResultFault::Inconclusive(fault.cause().into()));
                    }
                    state.audited.push(state.rejections.len());
                    state.reject(chosen, fault);
                }
            }
        }
    }

    /// After a failed audit the only trusted node is the last choice, since it would check itself.
    fn next_nodes_for(&self, state: &SubtaskState) -> NodeSelector {
        let untried = NodeSelector { class: NodeClass::Workers, avoid: state.tried.clone() };
        // A small fleet has no other set of nodes for a subtask that needs several.
        if self.task.node_count() > 1 && !self.fleet.pool.has_any(&untried, false) {
            return NodeSelector { avoid: BTreeSet::new(), ..untried };
        }
        if state.audited.is_empty() {
            return untried;
        }
        let pool = &self.fleet.pool;
        let mut others = untried.clone();
        let trusted = pool
            .members
            .borrow()
            .values()
            .filter(|member| member.trusted)
            .map(|member| member.name.clone())
            .collect::<Vec<_>>();
        if let [only] = &trusted[..] {
            others.avoid.insert(only.clone());
        }
        if pool.has_any(&others, false) { others } else { untried }
    }

    async fn next_well_formed_run(&self, state: &mut SubtaskState) -> Result<FinishedRun> {
        let attempts = self.spec.attempts.map_or(USUAL_ATTEMPTS, |attempts| attempts.0 as usize);
        let is_shared = self.task.node_count() > 1;
        let used = |state: &SubtaskState| match is_shared {
            true => state.rejections.len(),
            false => state.tried.len(),
        };
        while used(state) < attempts + self.copies() - 1 {
            let selector = self.next_nodes_for(state);
            let including_down = selector.avoid.is_empty() && is_shared
                || state.rejections.is_empty() && state.dispute.is_none();
            let plain = RunVariation::default();
            let mut run = self.run(state.subtask, &plain, Some(&selector), including_down).await?;
            // With no further node, this machine settles a dispute or stands in for a copy.
            if run.is_none()
                && self.fleet.pool.submitter_can_compute()
                && !state.candidates.is_empty()
                && !state.tried.contains(&SUBMITTER.parse()?)
            {
                run = self.run(state.subtask, &plain, None, false).await?;
            }
            let Some(run) = run else { break };
            state.tried.insert(run.result.node.clone());
            match self.inspect(state.subtask, &run.result).await? {
                Ok(()) => {
                    self.probe.note_well_formed_run();
                    return Ok(run);
                }
                Err(fault) => state.reject(run, fault),
            }
            if self.probe.note_failed_run(state.subtask) {
                self.fleet.clear_queue();
            }
        }
        bail!(state.failure())
    }

    /// If enough candidates agree with the newest run, removes and returns them all, oldest first.
    async fn majority_for(
        &self,
        state: &mut SubtaskState,
        newest: FinishedRun,
    ) -> Result<Option<Vec<FinishedRun>>> {
        let mut agreeing = Vec::new();
        for other in &state.candidates {
            match self.copies_agree(state.subtask, other, &newest).await? {
                Ok(()) => agreeing.push(other.id),
                Err(fault) => state.dispute = Some(fault.cause().into()),
            }
        }
        agreeing.push(newest.id);
        state.candidates.push(newest);
        let is_in_majority = |run: &mut FinishedRun| agreeing.contains(&run.id);
        Ok((agreeing.len() >= self.copies())
            .then(|| state.candidates.extract_if(.., is_in_majority).collect()))
    }

    async fn copies_agree(
        &self,
        subtask: u32,
        one: &FinishedRun,
        other: &FinishedRun,
    ) -> Result<Result<(), ResultFault>> {
        let outputs = self.spec.delivered();
        self.compare(subtask, &outputs, &one.result.files, Rows::All, &other.result.files).await
    }

    pub(super) fn overlap_of(&self, subtask: u32) -> watch::Sender<Overlap> {
        let so_far = || match self.journal.borrow().accepted.get(&subtask) {
            Some(result) => Overlap::Returned(result.node.clone(), result.files.clone()),
            None => Overlap::Awaited,
        };
        let mut overlaps = self.overlaps.borrow_mut();
        overlaps.entry(subtask).or_insert_with(|| watch::Sender::new(so_far())).clone()
    }

    /// Returns a neighbouring subtask, from another node, that agrees with the run where the two
    /// overlap. That spares a second copy, unless the other neighbour disagrees.
    async fn agreeing_neighbour(
        &self,
        state: &SubtaskState,
        run: &FinishedRun,
    ) -> Result<Option<String>> {
        let Some(rows) = self.spec.verify.redundant().and_then(|policy| policy.overlap) else {
            return Ok(None);
        };
        let subtask = state.subtask;
        let result = &run.result;
        self.overlap_of(subtask)
            .send_replace(Overlap::Returned(result.node.clone(), result.files.clone()));
        let neighbours = [
            (subtask.checked_sub(1), Rows::First(rows.0)),
            (subtask.checked_add(1), Rows::Last(rows.0)),
        ];
        let mut agreeing = None;
        for (neighbour, rows) in neighbours.into_iter().filter(|_| state.candidates.is_empty()) {
            let Some(neighbour) =
                neighbour.filter(|number| self.spec.subtasks.range().contains(number))
            else {
                continue;
            };
            let is_known = |overlap: &Overlap| !matches!(overlap, Overlap::Awaited);
            let theirs = self.overlap_of(neighbour).subscribe().wait_for(is_known).await?.clone();
            let Overlap::Returned(node, files) = theirs else { continue };
            if node == result.node || self.journal.borrow().caught.contains_key(&node) {
                continue;
            }
            if self
                .compare(subtask, &self.spec.delivered(), &result.files, rows, &files)
                .await?
                .is_err()
            {
                return Ok(None);
            }
            agreeing = Some(format!("subtask {neighbour} from {node}"));
        }
        Ok(agreeing)
    }

    async fn accept(
        &self,
        mut state: SubtaskState,
        run: FinishedRun,
        checks: Vec<String>,
        vouchers: Vec<Name>,
    ) -> Result<()> {
        for outvoted in std::mem::take(&mut state.candidates) {
            if let Err(fault) = self.copies_agree(state.subtask, &outvoted, &run).await? {
                // In a fleet of two kinds of machine, each kind outvotes the other now and then.
                // Sending those nodes away would leave none.
                let fault = match fault {
                    ResultFault::Unexplained(cause) => ResultFault::NearMiss(cause),
                    fault => fault,
                };
                state.reject(outvoted, fault.after("it is outvoted: "));
            }
        }
        let rejected = state.describe_rejections();
        let subtask = state.subtask;
        for rejection in state.rejections {
            self.hold_to_account(subtask, rejection, &run.result.files)?;
        }
        let FinishedRun { id, result } = run;
        let accepted = AcceptedResult {
            node: result.node,
            peers: result.peers,
            run: id,
            files: result.files,
            returned_ms: Some(self.job.result_time_ms(id)),
            cpu_seconds: result.exit.cpu_seconds,
            checks,
            vouchers,
            rejected,
        };
        self.journal.borrow_mut().append(JournalEntry::Accepted(subtask, accepted))
    }
}
