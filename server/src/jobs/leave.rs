//! Takes nodes out of Slurm for a proof or a reboot. It does no I/O, and is given the time.

use std::collections::HashMap;

use rigboot_formats::{Mac, Name};
use rigboot_spool::cluster::SlurmReport;

/// So that no node stays drained for an asker that is gone.
const LAPSE_MS: u64 = 45_000;
/// For so long, a node that was busy when Slurm was last heard of counts as busy still.
const SLURM_PATIENCE_MS: u64 = 15 * 60_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Rollout,
    Proof,
}

struct Leave {
    since_ms: u64,
    asked_ms: u64,
}

#[derive(Default)]
pub struct Leaves {
    pub report: Option<SlurmReport>,
    pub head_started_ms: u64,
    all: HashMap<(Mac, Purpose), Leave>,
}

impl Leaves {
    pub fn ask(
        &mut self,
        (mac, name): (Mac, &Name),
        purpose: Purpose,
        insists: bool,
        now_ms: u64,
    ) -> bool {
        let found = self.report.as_ref().and_then(|own| Some((own, own.nodes.get(name.as_str())?)));
        let Some((report, node)) = found else { return true };
        if !report.is_fresh(now_ms) {
            return !node.busy
                || now_ms > report.written_ms.max(self.head_started_ms) + SLURM_PATIENCE_MS;
        }
        if node.busy && !insists {
            self.all.remove(&(mac, purpose));
            return false;
        }
        let leave =
            self.all.entry((mac, purpose)).or_insert(Leave { since_ms: now_ms, asked_ms: now_ms });
        leave.asked_ms = now_ms;
        // An older report may show a drain that is just being lifted.
        node.drained && !node.busy && report.roll_ms > leave.since_ms
    }

    pub fn end(&mut self, mac: Mac, purpose: Purpose) {
        self.all.remove(&(mac, purpose));
    }

    /// Drops those that have lapsed, and returns when the newest began.
    pub fn tidy(&mut self, now_ms: u64) -> Option<u64> {
        self.all.retain(|_, leave| now_ms < leave.asked_ms + LAPSE_MS);
        self.all.values().map(|leave| leave.since_ms).max()
    }

    pub fn reason(&self, mac: Mac) -> Option<&'static str> {
        [
            (Purpose::Rollout, "a rollout is about to reboot it"),
            (Purpose::Proof, "its proof is due"),
        ]
        .into_iter()
        .find_map(|(purpose, reason)| self.all.contains_key(&(mac, purpose)).then_some(reason))
    }
}

#[cfg(test)]
mod tests {
    use rigboot_spool::cluster::Occupancy;

    use super::*;

    #[test]
    fn a_node_is_free_only_once_slurm_has_seen_the_request_and_its_jobs_have_ended() {
        let (mac, name, mut leaves) = (Mac([1; 6]), Name::default(), Leaves::default());
        let mut ask = |insists, (busy, drained, roll_ms), now_ms| {
            let nodes =
                [(name.to_string(), Occupancy { busy, drained, ..Occupancy::default() })].into();
            leaves.report =
                Some(SlurmReport { format: Default::default(), written_ms: 0, roll_ms, nodes });
            leaves.tidy(now_ms);
            (
                leaves.ask((mac, &name), Purpose::Proof, insists, now_ms),
                leaves.reason(mac).is_some(),
            )
        };
        assert_eq!(ask(false, (true, false, 0), 10), (false, false));
        assert_eq!(ask(true, (true, false, 0), 10), (false, true));
        assert_eq!(ask(true, (true, true, 11), 20), (false, true));
        assert_eq!(ask(true, (false, true, 9), 20), (false, true));
        assert_eq!(ask(true, (false, true, 11), 20), (true, true));
        assert_eq!(ask(true, (true, false, 0), 100_000), (false, false), "Slurm may return");
        assert_eq!(ask(true, (true, false, 0), 1_000_000), (true, false), "Slurm has stopped");
    }
}
