//! Admission control for large files. It does no I/O, and is given the time.
//!
//! If all transfers shared the link, every node would finish last, and none could help another. So
//! only as few transfers run at a time as it takes to fill the link. The head knows neither the
//! link's speed nor the firmware's. It adds slots while that raises the total rate, and removes
//! slots while that does not lower it.
//!
//! That takes time, and slow clients could hold the slots meanwhile. So each transfer starts with a
//! short trial. On a full link TCP gives all transfers about the same rate, and so a trial that is
//! far faster than a slot's transfer shows that the link has room. It then takes over that slot.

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

/// A trial ends after this time or this many bytes.
const TRIAL_TIME: Duration = Duration::from_millis(250);
const TRIAL_BYTES: u64 = BUFFERED_BYTES + (512 << 10);
/// A transfer is far faster than another from this factor on.
const FAR_FASTER: f64 = 4.0;
/// A transfer gets another trial after this time at the earliest.
const RETRIAL_PAUSE: Duration = Duration::from_secs(1);

/// A node that is further along goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FileKind {
    RootOrPlugin,
    Stage1,
    Kernel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransferId(u64, FileKind);

/// What a transfer may do now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Send,
    /// It may send, in pieces that are small enough to measure.
    Trial,
    Wait,
}

struct Transfer {
    client: Ipv4Addr,
    /// Its slot or its trial began at this time, and has counted `bytes`.
    since: Instant,
    last_sent: Instant,
    bytes: u64,
}

impl Transfer {
    fn new(client: Ipv4Addr, now: Instant) -> Self {
        Self { client, since: now, last_sent: now, bytes: 0 }
    }

    fn rate(&self, now: Instant) -> f64 {
        let seconds = (now - self.since).as_secs_f64().max(1e-4);
        self.bytes.saturating_sub(BUFFERED_BYTES) as f64 / seconds
    }
}

struct WaitingTransfer {
    client: Ipv4Addr,
    /// Its last trial reached this rate, and ended at this time.
    tried: (f64, Instant),
}

pub struct Admission {
    last_number: u64,
    waiting: BTreeMap<(FileKind, u64), WaitingTransfer>,
    /// These transfers are among the waiting ones.
    trials: HashMap<TransferId, Transfer>,
    /// These transfers have slots. One that has lost its slot goes on, and is in no list.
    running: HashMap<TransferId, Transfer>,
    slots: usize,
    /// The current measurement began at this time, and has counted this many bytes.
    measured: (Instant, u64),
    /// This is the best recent rate, in bytes a second.
    peak: f64,
    last_retrial_search: Instant,
}

impl Admission {
    pub fn new(now: Instant) -> Self {
        Self {
            last_number: 0,
            waiting: BTreeMap::new(),
            trials: HashMap::new(),
            running: HashMap::new(),
            slots: *SLOTS.start(),
            measured: (now, 0),
            peak: 0.0,
            last_retrial_search: now,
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
        let id = TransferId(self.last_number, kind);
        self.waiting.insert((kind, id.0), WaitingTransfer { client, tried: (0.0, now) });
        self.trials.insert(id, Transfer::new(client, now));
        id
    }

    pub fn leave(&mut self, id: TransferId) {
        self.waiting.remove(&(id.1, id.0));
        self.trials.remove(&id);
        self.running.remove(&id);
    }

    pub fn turn(&self, id: TransferId) -> Turn {
        match self.waiting.contains_key(&(id.1, id.0)) {
            false => Turn::Send,
            true if self.trials.contains_key(&id) => Turn::Trial,
            true => Turn::Wait,
        }
    }

    /// Also counts the bytes of transfers that were not queued, since they fill the same link.
    pub fn sent(&mut self, id: Option<TransferId>, bytes: u64, now: Instant) {
        let transfer = id.and_then(|id| self.running.get_mut(&id).or(self.trials.get_mut(&id)));
        self.measured.1 += match transfer {
            Some(transfer) => {
                transfer.last_sent = now;
                transfer.bytes += bytes;
                bytes.min(transfer.bytes.saturating_sub(BUFFERED_BYTES))
            }
            None => bytes,
        };
        let is_over =
            |trial: &Transfer| trial.bytes >= TRIAL_BYTES || now - trial.since >= TRIAL_TIME;
        if let Some(id) = id.filter(|id| self.trials.get(id).is_some_and(is_over)) {
            self.end_trial(id, now);
        }
    }

    /// Returns the slowest transfer that has had its slot for long enough to tell, and its rate.
    fn slowest(&self, now: Instant) -> Option<(TransferId, f64)> {
        let measured = self.running.iter().filter(|(_, own)| now - own.since >= TRIAL_TIME);
        measured.map(|(id, own)| (*id, own.rate(now))).min_by(|a, b| a.1.total_cmp(&b.1))
    }

    fn end_trial(&mut self, id: TransferId, now: Instant) {
        let Some(trial) = self.trials.remove(&id) else { return };
        let rate = trial.rate(now);
        // Bytes that only just exceed the buffers say little of the client.
        let is_telling = trial.bytes >= 2 * BUFFERED_BYTES;
        match self.slowest(now).filter(|(_, slow)| is_telling && rate > FAR_FASTER * slow) {
            Some((slow, _)) => {
                self.running.remove(&slow);
                self.start(id, trial.client, now);
            }
            None => _ = self.waiting.entry((id.1, id.0)).and_modify(|own| own.tried = (rate, now)),
        }
    }

    fn start(&mut self, id: TransferId, client: Ipv4Addr, now: Instant) {
        self.leave(id);
        self.running.insert(id, Transfer::new(client, now));
    }

    /// Returns the transfers that need wait no longer, or that get another trial.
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
        let mut admitted = Vec::from_iter((active..self.slots).map_while(|_| self.admit_next(now)));
        admitted.extend(self.retry_one(now));
        admitted
    }

    /// A client gets a second slot only if no other client wants its first.
    fn admit_next(&mut self, now: Instant) -> Option<TransferId> {
        let has_none =
            |client: Ipv4Addr| self.running.values().all(|transfer| transfer.client != client);
        let next = self.waiting.iter().find(|(_, own)| has_none(own.client));
        let (&(kind, number), own) = next.or(self.waiting.first_key_value())?;
        let id = TransferId(number, kind);
        self.start(id, own.client, now);
        Some(id)
    }

    /// A first trial may have run in a crowd, or before the slots had gone to slow clients.
    fn retry_one(&mut self, now: Instant) -> Option<TransferId> {
        if now - self.last_retrial_search < TRIAL_TIME / 5 {
            return None;
        }
        self.last_retrial_search = now;
        if self.trials.values().any(|trial| now - trial.since < TRIAL_TIME) {
            return None;
        }
        let wanted = FAR_FASTER * self.slowest(now)?.1;
        let fair_share = self.peak / self.slots as f64;
        let hopeful = self.waiting.iter().filter(|((kind, number), own)| {
            own.tried.0.max(fair_share) > wanted
                && now - own.tried.1 >= RETRIAL_PAUSE
                && !self.trials.contains_key(&TransferId(*number, *kind))
        });
        // Those that were fast go first, and the others take turns.
        let (&(kind, number), own) =
            hopeful.min_by_key(|(_, own)| (own.tried.0 <= wanted, own.tried.1))?;
        let id = TransferId(number, kind);
        self.trials.insert(id, Transfer::new(own.client, now));
        Some(id)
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

    /// Each client is its rate and the second at which it asks. Returns the seconds at which the
    /// clients have their kernels, in the clients' order.
    fn simulate(clients: &[(f64, f64)], link_rate: f64) -> Vec<f64> {
        let start = Instant::now();
        let mut admission = Admission::new(start);
        let mut now = start;
        let mut sending = Vec::new();
        let mut left = vec![KERNEL_BYTES; clients.len()];
        let mut finishes = vec![0.0; clients.len()];
        let (mut joined, mut finished) = (0, 0);
        while finished < clients.len() {
            while clients.get(joined).is_some_and(|(_, at)| *at <= (now - start).as_secs_f64()) {
                sending.push(admission.join(client(joined as u32), FileKind::Kernel, now));
                joined += 1;
            }
            sending.extend(admission.admit(now));
            sending.sort_by(|a, b| {
                clients[a.0 as usize - 1]
                    .0
                    .total_cmp(&clients[b.0 as usize - 1].0)
                    .then(a.0.cmp(&b.0))
            });
            sending.dedup();
            now += STEP;
            // The slowest clients take what they can, and the others share the rest.
            let (mut spare, mut sharing) = (link_rate, sending.len() as f64);
            sending.retain(|&id| {
                let index = id.0 as usize - 1;
                let rate = clients[index].0.min(spare / sharing);
                (spare, sharing) = (spare - rate, sharing - 1.0);
                let bytes = left[index].min(rate * STEP.as_secs_f64());
                admission.sent(Some(id), bytes as u64, now);
                left[index] -= bytes;
                if left[index] <= 0.0 {
                    admission.leave(id);
                    finishes[index] = (now - start).as_secs_f64();
                    finished += 1;
                }
                left[index] > 0.0 && admission.turn(id) != Turn::Wait
            });
        }
        finishes
    }

    #[test]
    fn slow_clients_do_not_hold_back_a_fast_one() {
        for (slow, asks_at) in [(40, 10.0), (40, 0.0), (400, 3.0)] {
            let clients = [vec![(200e3, 0.0); slow], vec![(120e6, asks_at)]].concat();
            let took = simulate(&clients, 120e6)[slow] - asks_at;
            assert!(took < 2.0, "{took} s behind {slow}");
        }
    }

    #[test]
    fn the_link_stays_full_and_the_first_finish_early_whatever_the_firmwares_speed() {
        for (clients, link, firmware) in
            [(240, 120e6, 120e6), (1000, 120e6, 4e6), (5000, 1.2e9, 20e6)]
        {
            let mut finishes = simulate(&vec![(firmware, 0.0); clients as usize], link);
            finishes.sort_by(f64::total_cmp);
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
