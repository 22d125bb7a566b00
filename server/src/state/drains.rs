//! Drains nodes in Slurm for a proof or a reboot. It does no I/O, and is given the time.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use rigboot_api::PowerAction;
use rigboot_formats::{Mac, Name};
use rigboot_spool::cluster::SlurmReport;

use crate::clock::{has_passed, is_in_the_future};
use crate::model::start::HeadStart;

/// A drain that is not requested again within this time ends, since its requester may be gone.
const EXPIRY_MS: u64 = 45_000;
/// When Slurm stops reporting, a node that was busy counts as busy for this long.
const SLURM_TIMEOUT_MS: u64 = 15 * 60_000;

/// Where a node has several drains, Slurm shows the reason of the earliest variant.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DrainCause {
    Order(PowerAction),
    GpuFault,
    Rollout,
    Proof,
}

impl DrainCause {
    fn reason(self) -> &'static str {
        match self {
            Self::Order(PowerAction::Reboot) => "the operator has ordered a reboot",
            Self::Order(PowerAction::PowerOff) => "the operator has ordered a power-off",
            Self::Order(PowerAction::Cycle) => "the operator has ordered a power cycle",
            Self::GpuFault => "a GPU fault needs a reboot",
            Self::Rollout => "a rollout is about to reboot it",
            Self::Proof => "its proof is due",
        }
    }
}

/// What keeps a node from counting as free.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Awaited {
    Jobs,
    /// The node looks idle, but Slurm may yet start a job before it has seen the drain.
    Confirmation,
    /// Slurm has stopped reporting, and its last report showed jobs on the node.
    Report {
        last_ms: u64,
    },
}

#[derive(Clone, Copy)]
pub struct DrainRequest {
    pub mac: Mac,
    pub cause: DrainCause,
    /// Without this, a busy node is not drained and goes on taking jobs.
    pub even_if_busy: bool,
}

struct Drain {
    since_ms: u64,
    requested_ms: u64,
}

struct DrainTable {
    report: Option<SlurmReport>,
    drains: BTreeMap<(Mac, DrainCause), Drain>,
    /// The drains were last listed for Slurm at this time.
    listed_ms: u64,
}

pub struct Drains {
    head_start: HeadStart,
    table: Mutex<DrainTable>,
}

/// The drains at one moment.
#[derive(Default)]
pub struct DrainList {
    pub reasons: HashMap<Mac, &'static str>,
    /// The newest drain began at this time.
    pub newest_ms: Option<u64>,
}

impl Drains {
    /// Takes Slurm's last `report`, since a proof or a rollout may ask before the next is read.
    pub fn new(head_start: HeadStart, report: Option<SlurmReport>) -> Self {
        let table = DrainTable { report, drains: BTreeMap::new(), listed_ms: 0 };
        Self { head_start, table: table.into() }
    }

    pub fn set_report(&self, report: Option<SlurmReport>) {
        self.table.lock().report = report;
    }

    /// Returns true once no Slurm job runs on the node. No job starts after that, for as long as
    /// the caller repeats its request. `name` is the node's name in Slurm.
    pub fn request(&self, request: DrainRequest, name: &Name, now_ms: u64) -> bool {
        match self.awaited(request, name, now_ms) {
            None => true,
            Some(Awaited::Report { last_ms }) => {
                now_ms > self.head_start.count_from(last_ms, now_ms) + SLURM_TIMEOUT_MS
            }
            Some(Awaited::Jobs | Awaited::Confirmation) => false,
        }
    }

    /// Drains the node as [`Self::request`] does, and returns why it is not free yet.
    pub fn awaited(&self, request: DrainRequest, name: &Name, now_ms: u64) -> Option<Awaited> {
        let DrainTable { report, drains, listed_ms } = &mut *self.table.lock();
        let report = report.as_ref()?;
        let node = report.nodes.get(name.as_str())?;
        let is_fresh = report.is_fresh(now_ms);
        let jobs =
            if is_fresh { Awaited::Jobs } else { Awaited::Report { last_ms: report.written_ms } };
        let key = (request.mac, request.cause);
        if node.busy && !request.even_if_busy {
            drains.remove(&key);
            return Some(jobs);
        }
        // The caller may have read its clock before the last listing, which lacks this drain.
        let since_ms = now_ms.max(*listed_ms);
        let drain = drains.entry(key).or_insert(Drain { since_ms, requested_ms: now_ms });
        drain.requested_ms = now_ms;
        if is_in_the_future(drain.since_ms, now_ms) {
            drain.since_ms = now_ms;
        }
        // An older report may show an earlier drain that is just being lifted.
        let is_confirmed = node.drained && report.roll_ms > drain.since_ms;
        if node.busy {
            Some(jobs)
        } else {
            (is_fresh && !is_confirmed).then_some(Awaited::Confirmation)
        }
    }

    pub fn end(&self, mac: Mac, cause: DrainCause) {
        self.table.lock().drains.remove(&(mac, cause));
    }

    /// Ends the drains that have expired, and lists the others.
    pub fn list(&self, now_ms: u64) -> DrainList {
        let mut table = self.table.lock();
        table.listed_ms = now_ms;
        table.drains.retain(|_, drain| !has_passed(drain.requested_ms, EXPIRY_MS, now_ms));
        let mut list = DrainList::default();
        for (&(mac, cause), drain) in &table.drains {
            list.reasons.entry(mac).or_insert(cause.reason());
            list.newest_ms = list.newest_ms.max(Some(drain.since_ms));
        }
        list
    }
}

#[cfg(test)]
mod tests {
    use rigboot_spool::cluster::Occupancy;

    use super::*;

    const MAC: Mac = Mac([1; 6]);

    fn report(busy: bool, drained: bool, roll_ms: u64) -> Option<SlurmReport> {
        let node = Occupancy { busy, drained, ..Occupancy::default() };
        let nodes = [(Name::default().to_string(), node)].into();
        Some(SlurmReport { format: Default::default(), written_ms: 0, roll_ms, nodes })
    }

    fn request(drains: &Drains, even_if_busy: bool, now_ms: u64) -> bool {
        let request = DrainRequest { mac: MAC, cause: DrainCause::Proof, even_if_busy };
        drains.request(request, &Name::default(), now_ms)
    }

    #[test]
    fn a_node_is_free_only_once_slurm_has_seen_the_request_and_its_jobs_have_ended() {
        let drains = Drains::new(HeadStart::at(0), None);
        // Each answer says whether the node is free, and whether it is listed as drained.
        let ask = |even_if_busy, report, now_ms| {
            drains.set_report(report);
            let is_free = request(&drains, even_if_busy, now_ms);
            (is_free, drains.list(now_ms).reasons.contains_key(&MAC))
        };
        assert_eq!(ask(false, report(true, false, 0), 10), (false, false));
        assert_eq!(ask(true, report(true, false, 0), 10), (false, true));
        assert_eq!(ask(true, report(true, true, 11), 20), (false, true));
        assert_eq!(ask(true, report(false, true, 9), 20), (false, true));
        assert_eq!(ask(true, report(false, true, 11), 20), (true, true));
        assert_eq!(ask(true, report(true, false, 0), 100_000), (false, true), "Slurm may return");
        assert_eq!(ask(true, report(true, false, 0), 1_000_000), (true, true), "Slurm has stopped");
    }

    #[test]
    fn a_listing_that_came_before_the_request_does_not_confirm_it() {
        let drains = Drains::new(HeadStart::at(0), report(false, true, 20));
        drains.list(20);
        assert!(!request(&drains, true, 15));
        drains.set_report(report(false, true, 21));
        assert!(request(&drains, true, 30));
    }
}
