//! Finds the records that nodes have left in Slurm under a former name, and removes them.
//!
//! Slurm cannot rename a node. A renamed node finishes its jobs under its old name and then joins
//! anew. Its address shows that both records are the same machine.

use std::collections::HashMap;

use rigboot_formats::Name;
use rigboot_spool::cluster::Membership;

use super::{REASON_MARK, SlurmNode};

/// Returns the new name for each of Slurm's nodes that the head now calls otherwise.
pub(super) fn new_names(membership: &Membership, nodes: &[SlurmNode]) -> HashMap<String, Name> {
    let addresses = membership.addresses.iter().map(|(name, address)| (address.to_string(), name));
    let by_address = HashMap::<String, &Name>::from_iter(addresses);
    let new_name = |node: &SlurmNode| {
        let name = *by_address.get(&node.address)?;
        (name.as_str() != node.name).then(|| (node.name.clone(), name.clone()))
    };
    nodes.iter().filter(|node| node.feature.is_some()).filter_map(new_name).collect()
}

/// Returns the arguments of each `scontrol` that removes a record which no machine answers to.
pub(super) fn removals(membership: &Membership, nodes: &[SlurmNode]) -> Vec<Vec<String>> {
    let new_names = new_names(membership, nodes);
    let members = membership.members.iter().map(|member| (member.name.as_str(), member));
    let members = HashMap::<_, _>::from_iter(members);
    let records = HashMap::<&str, &SlurmNode>::from_iter(
        nodes.iter().filter(|node| node.feature.is_some()).map(|node| (node.name.as_str(), node)),
    );
    let update = |name: &str, state: &str, reason: &str| {
        let words = [("NodeName", name), ("State", state), ("Reason", reason)];
        let words = words.into_iter().map(|(key, value)| format!("{key}={value}"));
        Vec::from_iter(["update".into()].into_iter().chain(words))
    };
    let mut commands = Vec::new();
    for old in records.values() {
        let namesake = members.get(old.name.as_str());
        // A node of that name is starting, and replaces the record itself as it joins.
        if namesake.is_some_and(|member| member.expected) {
            continue;
        }
        let new = new_names.get(&old.name).and_then(|name| records.get(name.as_str()));
        match new.filter(|new| new.address == old.address) {
            Some(new) => {
                if old.is("drain") && !old.is_ours_to_lift() {
                    commands.push(update(&new.name, "DRAIN", &old.reason));
                }
                // A job that is still listed here has gone with a reboot.
                let reason = format!("{REASON_MARK}it has joined as {}", new.name);
                commands.push(update(&old.name, "DOWN", &reason));
            }
            None if old.is("down") && namesake.is_none() => {}
            None => continue,
        }
        commands.push(vec!["delete".into(), format!("NodeName={}", old.name)]);
    }
    commands
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::executor::LocalExecutor;

    /// The head calls the machines at 10.0.0.1 and 10.0.0.2 by these names.
    fn outcome(names: [&str; 2], records: &[&str]) -> (usize, Vec<String>) {
        let names = names.map(|name| name.parse::<Name>().unwrap());
        let membership = Membership {
            format: Default::default(),
            written_ms: 0,
            address: [10, 0, 0, 9].into(),
            members: names.iter().cloned().map(LocalExecutor::member).collect(),
            addresses: names.into_iter().zip([1, 2].map(|last| [10, 0, 0, last].into())).collect(),
        };
        let node = |record: &&str| {
            let (start, reason) = record.rsplit_once('|').unwrap();
            SlurmNode::parse(&format!("{start}|(null)|rigboot-1|2|3072|all*|{reason}")).unwrap()
        };
        let nodes = Vec::from_iter(records.iter().map(node));
        let commands = removals(&membership, &nodes).into_iter().map(|words| words.join(" "));
        (new_names(&membership, &nodes).len(), commands.collect())
    }

    #[test]
    fn the_old_record_stays_until_the_node_has_joined_anew_and_hands_on_the_operators_drain() {
        let old = "old|10.0.0.1|mixed+drain|a loud fan";
        assert_eq!(outcome(["new", "b"], &[old]), (1, vec![]));
        assert_eq!(
            outcome(["new", "b"], &[old, "new|10.0.0.1|idle+drain|rigboot: it has just joined"]).1,
            [
                "update NodeName=new State=DRAIN Reason=a loud fan",
                "update NodeName=old State=DOWN Reason=rigboot: it has joined as new",
                "delete NodeName=old"
            ]
        );
    }

    #[test]
    fn nodes_that_swap_names_keep_their_jobs() {
        let records = ["a|10.0.0.1|mixed|none", "b|10.0.0.2|mixed|none"];
        assert_eq!(outcome(["b", "a"], &records), (2, vec![]));
    }

    #[test]
    fn a_record_that_the_head_does_not_know_goes_only_once_it_is_down() {
        let records = ["a|10.0.0.1|down|x", "c|10.0.0.3|mixed+drain|x", "d|10.0.0.4|down+drain|x"];
        assert_eq!(outcome(["a", "b"], &records), (0, vec!["delete NodeName=d".into()]));
    }
}
