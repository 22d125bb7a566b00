//! Admission control for large files. It does no I/O, and is given the time.
//!
//! If all transfers shared the link, every node would finish last, and none could help another. So
//! only as few transfers run at a time as it takes to fill the link. The head knows neither the
//! link's speed nor the firmware's. It adds slots while that raises the total rate, and removes
//! slots while that does not lower it.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

const SLOTS: std::ops::RangeInclusive<usize> = 4..=4096;
/// A transfer that has been idle for this long goes on, but no longer occupies a slot.
const IDLE_TIME: Duration = Duration::from_secs(2);
/// The socket takes this much at once, whatever the link does.
const BUFFERED_BYTES: u64 = 128 << 10;
/// The rate is measured over this many bytes for each slot, within the times below.
const MEASURED_BYTES: u64 = 1 << 20;
const MEASURED_TIME: std::ops::Range<Duration> = Duration::from_millis(250)..Duration::from_secs(5);

/// A node that is further along goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FileKind {
    RootOrPlugin,
    Stage1,
    Kernel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransferId(u64, FileKind);

struct RunningTransfer {
    client: Ipv4Addr,
    last_sent: Instant,
    bytes: u64,
}

pub struct Admission {
    last_number: u64,
    waiting: BTreeMap<(FileKind, u64), Ipv4Addr>,
    running: HashMap<TransferId, RunningTransfer>,
    slots: usize,
    /// The current measurement began at this time, and has counted this many bytes.
    measured: (Instant, u64),
    /// This is the best recent rate, in bytes a second.
    peak: f64,
}

impl Admission {
    pub fn new(now: Instant) -> Self {
        Self {
            last_number: 0,
            waiting: BTreeMap::new(),
            running: HashMap::new(),
            slots: *SLOTS.start(),
            measured: (now, 0),
            peak: 0.0,
        }
    }

    pub fn join(&mut self, client: Ipv4Addr, kind: FileKind, now: Instant) -> TransferId {
        if self.waiting.is_empty() {
            self.measured = (now, 0);
            if self.running.is_empty() {
                self.slots = *SLOTS.start();
                self.peak = 0.0;
            }
        }
        self.last_number += 1;
        self.waiting.insert((kind, self.last_number), client);
        TransferId(self.last_number, kind)
    }

    pub fn leave(&mut self, id: TransferId) {
        self.waiting.remove(&(id.1, id.0));
        self.running.remove(&id);
    }

    /// Also counts the bytes of transfers that were not queued, since they fill the same link.
    pub fn sent(&mut self, id: Option<TransferId>, bytes: u64, now: Instant) {
        self.measured.1 += match id.and_then(|id| self.running.get_mut(&id)) {
            Some(transfer) => {
                transfer.last_sent = now;
                transfer.bytes += bytes;
                bytes.min(transfer.bytes.saturating_sub(BUFFERED_BYTES))
            }
            None => bytes,
        };
    }

    /// Returns the transfers that may now start.
    pub fn admit(&mut self, now: Instant) -> Vec<TransferId> {
        if self.waiting.is_empty() {
            return Vec::new();
        }
        let active =
            self.running.values().filter(|transfer| now - transfer.last_sent < IDLE_TIME).count();
        if active > self.slots {
            // The last cut in the number of slots has yet to take effect.
            self.measured = (now, 0);
        }
        self.adjust(now);
        (active..self.slots).map_while(|_| self.admit_next(now)).collect()
    }

    /// A client gets a second slot only if no other client wants its first.
    fn admit_next(&mut self, now: Instant) -> Option<TransferId> {
        let has_none =
            |client: &Ipv4Addr| self.running.values().all(|transfer| transfer.client != *client);
        let next = self.waiting.iter().find(|(_, client)| has_none(client));
        let (&(kind, number), &client) = next.or(self.waiting.first_key_value())?;
        self.waiting.remove(&(kind, number));
        self.running
            .insert(TransferId(number, kind), RunningTransfer { client, last_sent: now, bytes: 0 });
        Some(TransferId(number, kind))
    }

    fn adjust(&mut self, now: Instant) {
        let (since, bytes) = self.measured;
        let time = now - since;
        let is_enough = bytes >= self.slots as u64 * MEASURED_BYTES || time >= MEASURED_TIME.end;
        if time < MEASURED_TIME.start || !is_enough {
            return;
        }
        let rate = bytes as f64 / time.as_secs_f64();
        let is_level = (self.peak * 0.9..self.peak * 1.15).contains(&rate);
        let slots = if is_level && self.slots > *SLOTS.start() {
            self.slots - self.slots.div_ceil(6)
        } else {
            self.slots + self.slots / 2
        };
        self.slots = slots.clamp(*SLOTS.start(), *SLOTS.end());
        // The peak fades, in case other traffic has come to share the link.
        self.peak = rate.max(self.peak * if is_level { 0.995 } else { 0.9 });
        self.measured = (now, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL_BYTES: f64 = 12e6;
    const STEP: Duration = Duration::from_millis(10);

    fn client(number: u32) -> Ipv4Addr {
        number.into()
    }

    /// Returns the times at which the clients have their kernels, in seconds.
    fn storm(clients: u32, link_rate: f64, client_rate: f64) -> Vec<f64> {
        let start = Instant::now();
        let mut admission = Admission::new(start);
        let mut now = start;
        (0..clients).for_each(|number| _ = admission.join(client(number), FileKind::Kernel, now));
        let mut running = Vec::new();
        let mut finishes = Vec::new();
        while finishes.len() < clients as usize {
            running.extend(admission.admit(now).into_iter().map(|id| (id, KERNEL_BYTES)));
            now += STEP;
            let bytes = client_rate.min(link_rate / running.len() as f64) * STEP.as_secs_f64();
            running.retain_mut(|(id, left)| {
                admission.sent(Some(*id), bytes.min(*left) as u64, now);
                *left -= bytes;
                if *left <= 0.0 {
                    admission.leave(*id);
                    finishes.push((now - start).as_secs_f64());
                }
                *left > 0.0
            });
        }
        finishes
    }

    #[test]
    fn the_link_stays_full_and_the_first_finish_early_whatever_the_firmwares_speed() {
        for (clients, link, firmware) in
            [(240, 120e6, 120e6), (1000, 120e6, 4e6), (5000, 1.2e9, 20e6)]
        {
            let finishes = storm(clients, link, firmware);
            let ideal = f64::from(clients) * KERNEL_BYTES / link;
            let tenth = finishes[clients as usize / 10];
            let last = finishes[clients as usize - 1];
            assert!(last < 1.15 * ideal && tenth < 0.2 * ideal, "{tenth}, {last} of {ideal}");
        }
    }

    #[test]
    fn neither_a_greedy_client_nor_a_dead_one_keeps_others_waiting() {
        let now = Instant::now();
        let mut admission = Admission::new(now);
        (0..100).for_each(|_| _ = admission.join(client(1), FileKind::RootOrPlugin, now));
        let greedy = admission.admit(now);
        assert_eq!(greedy.len(), 4);
        let kernel = admission.join(client(2), FileKind::Kernel, now);
        let stage1 = admission.join(client(3), FileKind::Stage1, now);
        assert_eq!(admission.admit(now), []);
        admission.leave(greedy[0]);
        assert_eq!(admission.admit(now), [stage1]);
        assert_eq!(admission.admit(now + IDLE_TIME)[0], kernel);
    }
}
