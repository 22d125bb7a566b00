//! Decides what a rejected result means for its node, once another result has been accepted.

use anyhow::Result;
use rigboot_formats::Name;
use rigboot_formats::text::printable;
use rigboot_formats::wire::MAX_DETAIL_CHARS;
use rigboot_spool::runs::Files;

use super::inspection::ResultFault;
use super::journal::JournalEntry;
use super::{Controller, SUBMITTER};
use crate::arrays::Rows;
use crate::compare::Mismatch;
use crate::executor::Executor;

/// A node that fails every run at once would otherwise use up the whole queue.
const CRASHES_TO_EXCLUDE: u32 = 3;
const NO_BLAME: &str = "no node is blamed for results such as this one from ";

pub struct Rejection {
    pub node: Name,
    pub fault: ResultFault,
    pub log: String,
    pub files: Files,
}

impl<E: Executor> Controller<'_, E> {
    pub(super) fn hold_to_account(
        &self,
        subtask: u32,
        rejection: Rejection,
        accepted: &Files,
    ) -> Result<()> {
        let Rejection { node, fault, log, files } = rejection;
        let describe = |cause| printable(&format!("subtask {subtask}: {cause}"), MAX_DETAIL_CHARS);
        let is_near_the_accepted = || {
            let mismatch = self.mismatch(&self.spec.expected(), &files, Rows::All, accepted)?;
            anyhow::Ok(matches!(mismatch, Some(Mismatch::NearMiss(_))))
        };
        match fault {
            // Any of several nodes may have caused the fault.
            _ if node.as_str() == SUBMITTER || self.task.node_count() > 1 => Ok(()),
            // The rejected files equal the accepted ones, so it was the check that failed.
            ResultFault::Wrong(_) | ResultFault::Refused(_) | ResultFault::Unexplained(_)
                if files == *accepted && self.fault_in_log(&log).is_none() =>
            {
                Ok(())
            }
            ResultFault::Refused(cause) if is_near_the_accepted()? => {
                let advice = "it differs only slightly from the accepted result, so let the verifier allow for rounding";
                self.advise(&node, &describe(format!("{cause}; {advice}")));
                Ok(())
            }
            // All users can read why a node is drained, and the cause may quote the owner's data.
            ResultFault::Wrong(cause) | ResultFault::Refused(cause) if self.task.user.is_some() => {
                self.warn(format!("{node} is caught in {}", describe(cause)));
                self.catch(node, Some(describe("its result failed a check".into())))
            }
            ResultFault::Wrong(cause) | ResultFault::Refused(cause) => {
                self.catch(node, Some(describe(cause)))
            }
            ResultFault::Unexplained(cause) => {
                self.advise(&node, &describe(cause));
                self.warn(format!("{node} gets no more of this job, and its results are redone"));
                self.catch(node, None)
            }
            ResultFault::NearMiss(cause) => {
                self.advise(&node, &describe(cause));
                self.doubt(node)
            }
            ResultFault::Doubtful(_) => self.doubt(node),
            ResultFault::Crash(_) => {
                self.note_crash(node);
                Ok(())
            }
            ResultFault::Unlucky(_) | ResultFault::Inconclusive(_) => Ok(()),
        }
    }

    /// One example serves for the whole job.
    fn advise(&self, node: &Name, cause: &str) {
        if !self.warnings.borrow().iter().any(|warning| warning.starts_with(NO_BLAME)) {
            self.warn(format!("{NO_BLAME}{node}, {cause}"));
        }
    }

    fn doubt(&self, node: Name) -> Result<()> {
        let mut journal = self.journal.borrow_mut();
        if journal.doubted.contains(&node) {
            return Ok(());
        }
        journal.append(JournalEntry::Doubted(node))
    }

    fn note_crash(&self, node: Name) {
        let crashes = *self
            .crashes
            .borrow_mut()
            .entry(node.clone())
            .and_modify(|count| *count += 1)
            .or_insert(1);
        let has_worked =
            || self.journal.borrow().accepted.values().any(|result| result.node == node);
        if crashes == CRASHES_TO_EXCLUDE && !has_worked() {
            self.warn(format!("{node} fails where others succeed, and gets no more of this job"));
            self.fleet.pool.excluded.borrow_mut().insert(node);
        }
    }
}
