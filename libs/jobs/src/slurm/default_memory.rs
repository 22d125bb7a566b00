//! The memory of a job that asks for none.
//!
//! Nodes enforce that limit, so no constant suits both a rig and a server. Each partition's default
//! is the most that still lets every one of its nodes use all of its CPUs.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use super::{SlurmNode, run_client, scontrol, tool};

fn mb_per_cpu_by_partition(nodes: &[SlurmNode]) -> BTreeMap<&str, u32> {
    let mut least = BTreeMap::<&str, u32>::new();
    for node in nodes.iter().filter(|node| !node.is("down")) {
        let share = (node.memory_mb / node.cpus.max(1)).max(1);
        let known = least.entry(node.partition.trim_end_matches('*')).or_insert(share);
        *known = share.min(*known);
    }
    least
}

pub(super) async fn adjust(settings: &Path, nodes: &[SlurmNode]) -> Result<()> {
    let mut show = tool("scontrol", settings);
    let present = run_client(show.args(["--all", "--oneliner", "show", "partition"]), "").await?;
    for (partition, megabytes) in mb_per_cpu_by_partition(nodes) {
        let wanted = [format!("PartitionName={partition}"), format!("DefMemPerCPU={megabytes}")];
        let has_all = |line: &str| wanted.iter().all(|word| line.split(' ').any(|own| own == word));
        if !present.lines().any(has_all) {
            scontrol(settings, ["update", &wanted[0], &wanted[1]]).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_the_smallest_share_of_a_cpu_in_the_partition() {
        let nodes = [
            "rig|10.0.0.1|idle|(null)|rigboot-1|2|3000|all*|none",
            "dead|10.0.0.1|down|(null)|rigboot-1|4|1000|all*|none",
            "server|10.0.0.1|idle|(null)|rigboot-1|128|2048000|all*|none",
            "server|10.0.0.1|idle|(null)|rigboot-1|128|2048000|big|none",
        ]
        .map(|line| SlurmNode::parse(line).unwrap());
        assert_eq!(mb_per_cpu_by_partition(&nodes), [("all", 1500), ("big", 16000)].into());
    }
}
