//! One subtask, from its first run to its accepted result.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use rigboot_formats::Name;
use rigboot_formats::text::printable;
use rigboot_formats::wire::MAX_DETAIL_CHARS;
use rigboot_spool::runs::Files;
use tokio::sync::watch;

use super::audits::Focus;
use super::inspection::Flaw;
use super::ledger::{Accepted, Entry};
use super::{Failure, FirstResult, Referee, Run, SUBMITTER, Variation};
use crate::arrays::Rows;
use crate::executor::{Circle, Executor, Placement};

const USUAL_ATTEMPTS: usize = 3;
/// A node that fails at once would otherwise swallow the whole queue.
const CRASHES_TO_SHUN: u32 = 3;

struct Rejection {
    node: Name,
    flaw: Flaw,
    log: String,
    files: Files,
}

#[derive(Default)]
struct Case {
    subtask: u32,
    tried: BTreeSet<Name>,
    /// Results of sound form that no audit has rejected.
    pool: Vec<Run>,
    rejections: Vec<Rejection>,
    /// How the last two results in the pool differed.
    dispute: Option<String>,
    focus: Focus,
}

impl Case {
    fn reject(&mut self, run: Run, flaw: Flaw) {
        self.rejections.push(Rejection {
            node: run.returned.node,
            flaw,
            log: run.returned.exit.log,
            files: run.returned.files,
        });
    }

    fn sentences(&self) -> Vec<String> {
        let sentence =
            |own: &Rejection| printable(&format!("{}: {}", own.node, own.flaw.cause()), 300);
        self.rejections.iter().map(sentence).collect()
    }

    fn failure(&self) -> Failure {
        let dispute = self.dispute.iter().map(|how| {
            format!("no two results agree, as {how}; if they differ from run to run, see [compare]")
        });
        let causes = Vec::from_iter(self.sentences().into_iter().chain(dispute));
        let causes =
            if causes.is_empty() { "no node is left for it".into() } else { causes.join("; ") };
        Failure {
            cause: format!("subtask {} failed everywhere: {causes}", self.subtask),
            log: self.rejections.last().map(|last| last.log.clone()).unwrap_or_default(),
        }
    }
}

impl<E: Executor> Referee<'_, E> {
    fn copies(&self) -> usize {
        self.spec.verify.redundant().map_or(1, |policy| policy.copies())
    }

    pub(super) async fn settle(&self, subtask: u32) -> Result<()> {
        let mut case = Case { subtask, ..Case::default() };
        loop {
            let newest = self.next_sound_run(&mut case).await?;
            let mut checks = vec![self.describe_form_check()];
            checks.extend(
                self.spec.verify.command.iter().map(|_| "command: the verifier accepts it".into()),
            );
            let mut backers = match self.seam_with_a_neighbour(&case, &newest).await? {
                Some(neighbour) => {
                    checks
                        .push(format!("redundant: it agrees with {neighbour} where they overlap"));
                    vec![newest]
                }
                None => match self.majority_for(&mut case, newest).await? {
                    Some(backers) => backers,
                    None => continue,
                },
            };
            let chosen = backers.remove(0);
            let mut vouchers = Vec::from_iter(backers.iter().map(|run| run.returned.node.clone()));
            if !vouchers.is_empty() {
                let names = Vec::from_iter(vouchers.iter().map(Name::as_str)).join(", ");
                checks.push(format!("redundant: it agrees with {names}"));
            }
            match self.audit(subtask, &chosen.returned, &mut case.focus).await? {
                Ok(passes) => {
                    vouchers.extend(passes.iter().filter_map(|pass| pass.voucher.clone()));
                    checks.extend(passes.into_iter().map(|pass| pass.sentence));
                    return self.accept(case, chosen, checks, vouchers).await;
                }
                Err(flaw) => {
                    // They agree in what is delivered, and the fault may lie in a dump.
                    backers
                        .into_iter()
                        .for_each(|run| case.reject(run, Flaw::Doubt(flaw.cause().into())));
                    case.reject(chosen, flaw);
                }
            }
        }
    }

    async fn next_sound_run(&self, case: &mut Case) -> Result<Run> {
        let attempts = self.spec.attempts.map_or(USUAL_ATTEMPTS, |attempts| attempts.0 as usize);
        while case.tried.len() < attempts + self.copies() - 1 {
            let placement = Placement { circle: Circle::Workers, avoid: case.tried.clone() };
            let (patience, plain) =
                (case.rejections.is_empty() && case.dispute.is_none(), Variation::default());
            let mut run = self.run(case.subtask, &plain, Some(&placement), patience).await?;
            // With no further node, this machine settles a dispute or stands in for a copy.
            if run.is_none() && !case.pool.is_empty() && !case.tried.contains(&SUBMITTER.parse()?) {
                run = self.run(case.subtask, &plain, None, false).await?;
            }
            let Some(run) = run else { break };
            case.tried.insert(run.returned.node.clone());
            match self.inspect(case.subtask, &run.returned).await? {
                Ok(()) => return Ok(run),
                Err(flaw) => case.reject(run, flaw),
            }
        }
        bail!(case.failure())
    }

    /// Takes the run and those that agree with it out of the pool, oldest first, if they are enough.
    async fn majority_for(&self, case: &mut Case, newest: Run) -> Result<Option<Vec<Run>>> {
        let mut agreeing = Vec::new();
        for other in &case.pool {
            match self.copies_agree(case.subtask, other, &newest).await? {
                Ok(()) => agreeing.push(other.id),
                Err(flaw) => case.dispute = Some(flaw.cause().into()),
            }
        }
        agreeing.push(newest.id);
        case.pool.push(newest);
        let is_backer = |run: &mut Run| agreeing.contains(&run.id);
        Ok((agreeing.len() >= self.copies()).then(|| case.pool.extract_if(.., is_backer).collect()))
    }

    async fn copies_agree(&self, subtask: u32, one: &Run, other: &Run) -> Result<Result<(), Flaw>> {
        let (outputs, copy) = (self.spec.delivered(), [other.returned.files.clone()]);
        self.compare(subtask, &outputs, &one.returned.files, Rows::All, &copy).await
    }

    fn first_result(&self, subtask: u32) -> FirstResult {
        let accepted = || {
            self.ledger
                .borrow()
                .accepted
                .get(&subtask)
                .map(|own| (own.node.clone(), own.files.clone()))
        };
        self.first_results
            .borrow_mut()
            .entry(subtask)
            .or_insert_with(|| watch::Sender::new(accepted()))
            .clone()
    }

    /// An overlap spares a second copy, if another node's neighbour agrees and none disagrees.
    async fn seam_with_a_neighbour(&self, case: &Case, run: &Run) -> Result<Option<String>> {
        let Some(rows) = self.spec.verify.redundant().and_then(|policy| policy.overlap) else {
            return Ok(None);
        };
        let (subtask, own) = (case.subtask, &run.returned);
        self.first_result(subtask).send_replace(Some((own.node.clone(), own.files.clone())));
        let neighbours = [
            (subtask.checked_sub(1), Rows::First(rows.0)),
            (subtask.checked_add(1), Rows::Last(rows.0)),
        ];
        let mut witness = None;
        for (neighbour, rows) in neighbours.into_iter().filter(|_| case.pool.is_empty()) {
            let Some(neighbour) = neighbour.filter(|own| self.spec.subtasks.range().contains(own))
            else {
                continue;
            };
            let theirs =
                self.first_result(neighbour).subscribe().wait_for(Option::is_some).await?.clone();
            let is_independent = |(node, _): &(Name, Files)| {
                *node != own.node && !self.ledger.borrow().caught.contains_key(node)
            };
            let Some((node, files)) = theirs.filter(is_independent) else { continue };
            if self
                .compare(subtask, &self.spec.delivered(), &own.files, rows, &[files])
                .await?
                .is_err()
            {
                return Ok(None);
            }
            witness = Some(format!("subtask {neighbour} from {node}"));
        }
        Ok(witness)
    }

    async fn accept(
        &self,
        mut case: Case,
        run: Run,
        checks: Vec<String>,
        vouchers: Vec<Name>,
    ) -> Result<()> {
        for outvoted in std::mem::take(&mut case.pool) {
            if let Err(flaw) = self.copies_agree(case.subtask, &outvoted, &run).await? {
                case.reject(outvoted, flaw.after("it is outvoted: "));
            }
        }
        let (rejected, subtask) = (case.sentences(), case.subtask);
        for Rejection { node, flaw, log, files } in case.rejections {
            match flaw {
                _ if node.as_str() == SUBMITTER => {}
                // Then it was the check that failed.
                Flaw::Wrong(_)
                    if files == run.returned.files && self.fault_in_log(&log).is_none() => {}
                Flaw::Wrong(cause) => {
                    let cause = printable(&format!("subtask {subtask}: {cause}"), MAX_DETAIL_CHARS);
                    self.catch(node, Some(cause))?;
                }
                Flaw::Crash(_) => self.note_crash(node),
                Flaw::Doubt(_) => {}
            }
        }
        let Run { id, returned } = run;
        let accepted = Accepted {
            node: returned.node,
            run: id,
            files: returned.files,
            cpu_seconds: returned.exit.cpu_seconds,
            checks,
            vouchers,
            rejected,
        };
        self.ledger.borrow_mut().enter(Entry::Accepted(subtask, accepted))
    }

    fn note_crash(&self, node: Name) {
        let crashes =
            *self.crashes.borrow_mut().entry(node.clone()).and_modify(|own| *own += 1).or_insert(1);
        let has_worked =
            || self.ledger.borrow().accepted.values().any(|result| result.node == node);
        if crashes == CRASHES_TO_SHUN && !has_worked() {
            let warning =
                format!("{node} fails where others succeed, and gets no more of this job");
            self.warnings.borrow_mut().insert(warning);
            self.fleet.crew.shunned.borrow_mut().insert(node);
        }
    }
}
