//! Redoes the unchecked results of a node that has failed a proof as `wrong`.

use anyhow::Result;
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
        let is_suspect = |result: &AcceptedResult| {
            let mut periods = periods.get(&result.node).into_iter().flatten();
            !self.is_confirmed(result)
                && periods.any(|period| period.contains(self.time_of(result)))
        };
        let suspects = journal.accepted.iter().filter(|(_, result)| is_suspect(result));
        let suspects =
            Vec::from_iter(suspects.map(|(&subtask, result)| (subtask, result.node.clone())));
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
            if !self.is_confirmed(result) {
                let own = unconfirmed.entry(result.node.clone()).or_default();
                own.insert(subtask, self.time_of(result));
            }
        }
        self.job.put_unconfirmed(&unconfirmed)
    }
}
