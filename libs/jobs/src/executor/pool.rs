//! Decides which nodes may take which runs of a job.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use rigboot_formats::Name;
use rigboot_spool::cluster::ClusterMember;

use super::NodeFilter;

/// The kind of node that a run needs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NodeClass {
    /// Any node that the job's `trusted` policy allows.
    Workers,
    Trusted,
    /// The node that is being retested.
    Only(Name),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeSelector {
    pub class: NodeClass,
    pub avoid: BTreeSet<Name>,
}

/// The nodes that may work on one job.
pub(crate) struct NodePool {
    pub members: RefCell<BTreeMap<Name, ClusterMember>>,
    /// The nodes that returned a wrong result in this job, or that fail every run.
    pub excluded: RefCell<BTreeSet<Name>>,
    pub gpus: usize,
    /// Under the `trusted` policy, a node with this reputation counts as trusted.
    pub least_reputation: Option<f64>,
}

impl NodePool {
    pub fn set_members(&self, members: Vec<ClusterMember>) {
        self.members
            .replace(members.into_iter().map(|member| (member.name.clone(), member)).collect());
    }

    /// Returns whether the job's command can run beside its controller. A head has no GPU to give,
    /// whereas the slots of a local job are on the controller's own machine.
    pub fn submitter_can_compute(&self) -> bool {
        let is_local_slot = |member: &ClusterMember| member.gpus == usize::MAX;
        self.gpus == 0 || self.members.borrow().values().any(is_local_slot)
    }

    fn least_reputation(&self, class: &NodeClass) -> Option<f64> {
        match class {
            NodeClass::Workers => self.least_reputation,
            NodeClass::Trusted => Some(f64::INFINITY),
            NodeClass::Only(_) => Some(0.0),
        }
    }

    pub fn admits(&self, selector: &NodeSelector, member: &ClusterMember) -> bool {
        let least = self.least_reputation(&selector.class);
        (member.trusted || least.is_none_or(|least| member.reputation >= least))
            && member.gpus >= self.gpus
            && !matches!(&selector.class, NodeClass::Only(name) if *name != member.name)
            && !member.caught
            && !selector.avoid.contains(&member.name)
            && !self.excluded.borrow().contains(&member.name)
    }

    /// Returns whether any node fits the selector. With `including_down`, a node that is down
    /// counts.
    pub fn has_any(&self, selector: &NodeSelector, including_down: bool) -> bool {
        let members = self.members.borrow();
        members
            .values()
            .any(|member| (member.sound || including_down) && self.admits(selector, member))
    }

    /// Returns whether a node that fits the selector is on its way up.
    pub fn expects_any(&self, selector: &NodeSelector) -> bool {
        self.members
            .borrow()
            .values()
            .any(|member| member.expected && self.admits(selector, member))
    }

    pub fn nodes(&self, selector: &NodeSelector) -> NodeFilter {
        let members = self.members.borrow();
        let those = |admitted| {
            let chosen =
                members.values().filter(|member| self.admits(selector, member) == admitted);
            chosen.map(|member| member.name.clone()).collect()
        };
        match self.least_reputation(&selector.class) {
            Some(_) => NodeFilter::Only(those(true)),
            None => NodeFilter::AllBut(those(false)),
        }
    }
}
