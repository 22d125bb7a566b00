//! Stops the draining when many nodes report faults at once. Cards do not fail together, so the
//! cause is then a driver, a script or Rigboot itself. This does no I/O, and is given the time.

use std::collections::HashSet;

use crate::clock::is_recent;
use rigboot_formats::Mac;

pub const WINDOW_MINUTES: u64 = 10;
const WINDOW_MS: u64 = WINDOW_MINUTES * 60_000;
/// This share of the online nodes may be drained within the window.
const PERCENT: usize = 10;
/// This many may be drained in a fleet of any size.
const LEAST_NODES: usize = 3;
/// No node can reach the limit for the others by raising alarm after alarm.
const ALARMS_OF_ONE_NODE: usize = 3;

#[derive(Default)]
pub struct DrainLimit {
    /// These are the alarms of the window, oldest first. A node that has rebooted may have several.
    alarms: Vec<(Mac, u64)>,
    /// The limit was last exceeded by the alarms between these two times.
    exceeded_ms: Option<(u64, u64)>,
}

impl DrainLimit {
    /// Notes that a node has a new reason to drain. Returns the number of such nodes if that has
    /// just passed the limit.
    pub fn note(&mut self, mac: Mac, nodes_online: usize, now_ms: u64) -> Option<usize> {
        self.alarms.retain(|(_, at_ms)| is_recent(*at_ms, WINDOW_MS, now_ms));
        if self.alarms.iter().filter(|(own, _)| *own == mac).count() < ALARMS_OF_ONE_NODE {
            self.alarms.push((mac, now_ms));
        }
        let nodes = HashSet::<Mac>::from_iter(self.alarms.iter().map(|(mac, _)| *mac)).len();
        if nodes <= LEAST_NODES || self.alarms.len() <= nodes_online * PERCENT / 100 {
            return None;
        }
        let ongoing =
            self.exceeded_ms.filter(|(_, until_ms)| is_recent(*until_ms, WINDOW_MS, now_ms));
        let from_ms = ongoing.map_or(now_ms.saturating_sub(WINDOW_MS), |(from_ms, _)| from_ms);
        self.exceeded_ms = Some((from_ms, now_ms));
        ongoing.is_none().then_some(nodes)
    }

    /// Returns whether an alarm of this time is one of too many. That includes the first ones.
    pub fn withholds(&self, alarm_ms: u64) -> bool {
        self.exceeded_ms.is_some_and(|(from_ms, until_ms)| (from_ms..=until_ms).contains(&alarm_ms))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR_MS: u64 = 3_600_000;

    #[test]
    fn more_than_a_tenth_of_the_fleet_in_ten_minutes_alerts_once_and_frees_them_all() {
        let mut limit = DrainLimit::default();
        limit.note(Mac([99; 6]), 100, 0);
        let alerts =
            (1..=12).map(|node| limit.note(Mac([node; 6]), 100, HOUR_MS + u64::from(node)));
        assert!(alerts.eq([None; 10].into_iter().chain([Some(11), None])));
        let alarms_ms = [0, HOUR_MS + 1, HOUR_MS + 12, 2 * HOUR_MS];
        assert_eq!(limit.note(Mac([1; 6]), 100, 2 * HOUR_MS), None);
        assert_eq!(alarms_ms.map(|at_ms| limit.withholds(at_ms)), [false, true, true, false]);
    }

    #[test]
    fn nodes_that_fail_again_after_their_reboot_count_again() {
        let mut limit = DrainLimit::default();
        let alerts = (0..12).map(|turn| limit.note(Mac([turn % 8; 6]), 100, turn.into()));
        assert!(alerts.eq([None; 10].into_iter().chain([Some(8), None])));
    }

    #[test]
    fn neither_one_node_nor_three_of_a_small_fleet_reach_the_limit() {
        let mut limit = DrainLimit::default();
        for (at_ms, node) in (0..).zip([1, 1, 1, 1, 2, 3]) {
            assert_eq!(limit.note(Mac([node; 6]), 4, at_ms), None);
        }
        assert_eq!(limit.note(Mac([4; 6]), 4, 6), Some(4));
    }
}
