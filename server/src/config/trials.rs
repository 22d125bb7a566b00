//! Tries the environment and the files on sample nodes, so that a fault shows now and not at some
//! boot.

use std::collections::{BTreeSet, HashSet};
use std::net::Ipv4Addr;

use anyhow::Result;
use rigboot_formats::{Mac, Name};

use super::files::Runaway;
use super::scope::{NodeIdentity, Scope};
use super::{Config, NodeAttributes};

impl Config {
    /// Tries a node of each group, and each node that has files of its own.
    pub(super) fn try_on_nodes(&mut self) -> Result<()> {
        let address = Some(Ipv4Addr::UNSPECIFIED);
        let groups = Vec::from_iter(self.nodes.group_names());
        let mut faults = BTreeSet::new();
        for group in &groups {
            let mac = Mac([0; 6]);
            let name = Name::for_unnamed_node(mac);
            let node = NodeIdentity { mac, name, group: group.clone(), address };
            self.try_templates(&node, &format!("group {group}"))?;
            faults.extend(self.faults_of(&node));
        }
        // A group's fault would be reported again for each of its nodes.
        let are_groups_sound = faults.is_empty();
        for mac in self.nodes_with_own_files() {
            let attributes = NodeAttributes {
                address: self.nodes.get(mac).and_then(|node| node.address),
                ..NodeAttributes::default()
            };
            let group = self.nodes.group_of(mac, &attributes);
            let others = if group.depends_on_self_report { &groups[..] } else { &[] };
            let node =
                NodeIdentity { mac, name: self.nodes.name_of(mac), group: group.name, address };
            self.try_templates(&node, node.name.as_str())?;
            for group in others.iter().chain([&node.group]).filter(|_| are_groups_sound) {
                faults
                    .extend(self.faults_of(&NodeIdentity { group: group.clone(), ..node.clone() }));
            }
        }
        self.findings.faults.extend(faults);
        Ok(())
    }

    fn nodes_with_own_files(&self) -> Vec<Mac> {
        let scopes = HashSet::<_>::from_iter(self.files.scopes().chain(self.environments.scopes()));
        let mut macs = Vec::from_iter(scopes.into_iter().filter_map(|scope| match scope {
            Scope::Node(mac) => Some(*mac),
            _ => None,
        }));
        macs.sort();
        macs
    }

    fn faults_of(&self, node: &NodeIdentity) -> impl Iterator<Item = String> {
        let outcomes = [self.environments.check_size(node), self.files.check_paths(node)];
        outcomes.into_iter().filter_map(Result::err)
    }

    fn try_templates(&mut self, node: &NodeIdentity, whose: &str) -> Result<()> {
        while let Err(error) = (self.environment_for(node))
            .and_then(|_| self.private_files_for(node, false))
            .and_then(|_| self.private_files_for(node, true))
        {
            let runaway = error
                .downcast::<Runaway>()
                .map_err(|error| error.context(format!("the files of {whose}")))?;
            self.files.leave_out(&runaway);
            self.findings.faults.push(runaway.to_string());
        }
        Ok(())
    }
}
