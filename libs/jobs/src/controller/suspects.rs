//! Redoes the unchecked results of a node that has failed a proof as `wrong`.

use anyhow::Result;
use rigboot_formats::Name;
use rigboot_spool::suspects::UnconfirmedResults;

use super::Controller;
use super::journal::{AcceptedResult, JournalEntry};
use crate::executor::Executor;

impl<E: Executor> Controller<'_, E> {
    /// A check of a part or of one step says little about the rest, which a faulty card may have
    /// spoilt. The user's verifier sees all of a result.
    fn is_confirmed(&self, result: &AcceptedResult) -> bool {
        self.spec.verify.command.is_some()
            || result.vouchers.iter().any(|node| *node != result.node)
    }

    pub(super) fn revoke_suspect_results(&self) -> Result<()> {
        let periods = self.job.suspect_periods();
        let mut journal = self.journal.borrow_mut();
        let suspect_of = |(&subtask, result): (&u32, &AcceptedResult)| {
            let is_suspect = |node: &&Name| {
                let mut periods = periods.get(*node).into_iter().flatten();
                periods.any(|period| period.contains(self.time_of(result)))
            };
            let node = result.nodes().find(is_suspect).filter(|_| !self.is_confirmed(result))?;
            Some((subtask, node.clone()))
        };
        let suspects = Vec::from_iter(journal.accepted.iter().filter_map(suspect_of));
        for (subtask, node) in suspects {
            self.warn(format!("{node} failed a proof as wrong, so its unchecked results since its last pass were redone"));
            journal.append(JournalEntry::Revoked(subtask))?;
        }
        Ok(())
    }

    fn time_of(&self, result: &AcceptedResult) -> u64 {
        result.returned_ms.unwrap_or_else(|| self.job.result_time_ms(result.run))
    }

    pub(super) fn record_unconfirmed_results(&self) -> Result<()> {
        let mut unconfirmed = UnconfirmedResults::new();
        for (&subtask, result) in &self.journal.borrow().accepted {
            for node in result.nodes().filter(|_| !self.is_confirmed(result)) {
                let own = unconfirmed.entry(node.clone()).or_default();
                own.insert(subtask, self.time_of(result));
            }
        }
        self.job.put_unconfirmed(&unconfirmed)
    }
}
