//! How long a node may be in its firmware's power-on self-test (POST), where it is as silent as a
//! node that hangs. This does no I/O.

use std::collections::HashMap;

use rigboot_formats::{Mac, Name};

use crate::config::Config;

/// This is about twice the POST of a server with 2 TB of RAM. A measurement never shortens it,
/// since a cold start, which trains the memory, can take many times as long as a reboot.
const SHORTEST_WAIT_MS: u64 = 15 * 60_000;
/// A reboot that took longer than this had hung.
const LONGEST_REBOOT_MS: u64 = 60 * 60_000;

#[derive(Default)]
pub struct PostTimes {
    by_node: HashMap<Mac, u64>,
    group_medians: HashMap<Name, u64>,
}

impl PostTimes {
    /// Takes each node's group, and the time of its quickest reboot.
    pub fn new(reboots: impl IntoIterator<Item = (Mac, Name, u64)>) -> Self {
        let mut by_node = HashMap::new();
        let mut by_group = HashMap::<Name, Vec<u64>>::new();
        for (mac, group, took_ms) in reboots {
            if took_ms <= LONGEST_REBOOT_MS {
                by_node.insert(mac, took_ms);
                by_group.entry(group).or_default().push(took_ms);
            }
        }
        let median = |(group, mut times): (Name, Vec<u64>)| {
            times.sort_unstable();
            (group, times[times.len() / 2])
        };
        Self { by_node, group_medians: by_group.into_iter().map(median).collect() }
    }

    /// Returns how long the head leaves the node's outlet alone after the node may have started.
    pub fn wait_ms(&self, config: &Config, mac: Mac, group: &Name) -> u64 {
        let of_group = config.nodes.group(group).and_then(|entry| entry.post_seconds);
        if let Some(seconds) = of_group.or(config.power.post_seconds) {
            return u64::from(seconds.0) * 1000;
        }
        let measured = self.by_node.get(&mac).max(self.group_medians.get(group));
        SHORTEST_WAIT_MS.max(2 * measured.unwrap_or(&0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::parse;

    #[test]
    fn the_wait_is_set_or_else_grows_with_the_reboots_of_the_node_and_of_its_group() {
        let minutes = [(1, "row", 10), (2, "row", 11), (3, "row", 20), (4, "row", 600)];
        let rigs = [(5, "hall", 1), (6, "hall", 1), (7, "hall", 19)];
        let times =
            PostTimes::new(minutes.into_iter().chain(rigs).map(|(node, group, took)| {
                (Mac([node; 6]), group.parse().unwrap(), took * 60_000)
            }));
        let waits = |settings: &str| {
            let config = parse(settings).unwrap();
            [(1, "row"), (3, "row"), (4, "row"), (5, "hall"), (9, "new")].map(|(node, group)| {
                times.wait_ms(&config, Mac([node; 6]), &group.parse().unwrap()) / 60_000
            })
        };
        assert_eq!(waits(""), [22, 40, 22, 15, 15]);
        let hall = "[[group]]\nname = 'hall'\npost_seconds = 120";
        assert_eq!(waits(hall), [22, 40, 22, 2, 15]);
        assert_eq!(waits(&format!("power.post_seconds = 600\n{hall}")), [10, 10, 10, 2, 10]);
    }
}
