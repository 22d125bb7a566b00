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
    pub nodes_per_run: usize,
    /// Under the `trusted` policy, a node with this reputation counts as trusted.
    pub least_reputation: Option<f64>,
}

fn is_local_slot(member: &ClusterMember) -> bool {
    member.gpus == usize::MAX
}

impl NodePool {
    /// Returns how many runs the members that fit the selector and `counts` could take, with one
    /// run on each. A slot of a local job stands for all the nodes of a run.
    pub fn places(
        &self,
        selector: &NodeSelector,
        counts: impl Fn(&ClusterMember) -> bool,
    ) -> usize {
        self.count_places(selector, counts, usize::MAX)
    }

    /// Returns whether there is at least one such place.
    pub fn has_place(
        &self,
        selector: &NodeSelector,
        counts: impl Fn(&ClusterMember) -> bool,
    ) -> bool {
        self.count_places(selector, counts, self.nodes_per_run) > 0
    }

    fn count_places(
        &self,
        selector: &NodeSelector,
        counts: impl Fn(&ClusterMember) -> bool,
        most_members: usize,
    ) -> usize {
        let members = self.members.borrow();
        let fitting =
            members.values().filter(|member| counts(member) && self.admits(selector, member));
        let width = |member| if is_local_slot(member) { self.nodes_per_run } else { 1 };
        fitting.take(most_members).map(width).sum::<usize>() / self.nodes_per_run
    }

    pub fn set_members(&self, members: Vec<ClusterMember>) {
        self.members
            .replace(members.into_iter().map(|member| (member.name.clone(), member)).collect());
    }

    /// Returns whether the job's command can run beside its controller. A head has no GPU to give,
    /// whereas the slots of a local job are on the controller's own machine.
    pub fn submitter_can_compute(&self) -> bool {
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

    /// Returns whether enough nodes for a run fit the selector. With `including_down`, a node that
    /// is down counts.
    pub fn has_any(&self, selector: &NodeSelector, including_down: bool) -> bool {
        self.has_place(selector, |member| member.sound || including_down)
    }

    /// Returns whether enough nodes for a run fit the selector, with those on their way up.
    pub fn expects_any(&self, selector: &NodeSelector) -> bool {
        self.has_place(selector, |member| member.sound || member.expected)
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
