//! Tries the environment and the files on sample nodes, so that a fault shows now and not at some
//! boot.

use std::collections::{BTreeSet, HashSet};
use std::net::Ipv4Addr;

use anyhow::Result;
use rigboot_formats::{Mac, Name};

use super::Config;
use super::files::Runaway;
use super::scope::{NodeIdentity, Scope};

impl Config {
    /// Tries a node of each group, and each node that has files of its own.
    pub(super) fn try_on_nodes(&mut self) -> Result<()> {
        let address = Some(Ipv4Addr::UNSPECIFIED);
        let mut faults = BTreeSet::new();
        for group in Vec::from_iter(self.nodes.group_names()) {
            let mac = Mac([0; 6]);
            let name = Name::for_unnamed_node(mac);
            let node = NodeIdentity { mac, name, group: group.clone(), address };
            self.try_templates(&node, &format!("group {group}"))?;
            faults.extend(self.faults_of(&node));
        }
        // A group's fault would be reported again for each of its nodes.
        let are_groups_sound = faults.is_empty();
        for mac in self.nodes_with_own_files() {
            for (rank, group) in self.nodes.possible_groups_of(mac).into_iter().enumerate() {
                let node = NodeIdentity { mac, name: self.nodes.name_of(mac), group, address };
                if rank == 0 {
                    self.try_templates(&node, node.name.as_str())?;
                }
                faults.extend(self.faults_of(&node).filter(|_| are_groups_sound));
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
