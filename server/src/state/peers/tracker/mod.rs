//! Who has which blob, and who fetches from whom. It does no I/O, and is given the time.
//!
//! The nodes that fetch a blob form trees, whose roots are the head or nodes that have all of it.
//! Each source feeds two nodes, so all finish in about twice the time of one copy, however many
//! they are. A chain would halve that, but has one slow node hold up all behind it.

mod choice;
mod pace;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use ipnet::Ipv4Net;
use pace::{Gauge, Norm, Pace};
use rigboot_delivery::peers::ProbeResult;
use rigboot_formats::peers::{BlobSource, FetchProgress, HOLDINGS_PERIOD};
use rigboot_formats::{Blob, Hash};

/// A fetch that has missed two reports is taken for dead, and so is a node that has missed two
/// lists of its holdings.
const FETCH_SILENCE: Duration = Duration::from_millis(2800);
const NODE_SILENCE: Duration = HOLDINGS_PERIOD.saturating_mul(9).checked_div(4).unwrap();
/// How long a source ranks last after a complaint.
const DOUBT_TIME: Duration = Duration::from_secs(60);
/// The longest that a slow node waits for those above it to find a better source.
const PATIENCE: Duration = Duration::from_secs(8);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub subnet: Ipv4Net,
    /// Whether its nodes have a way to other subnets.
    pub routed: bool,
    pub switch: Option<String>,
}

pub struct Caller {
    /// Where it serves.
    pub address: SocketAddrV4,
    pub place: Place,
    /// What a booted node sends at most, in bytes a second.
    pub upload_limit: f64,
}

struct Node {
    port: u16,
    place: Place,
    heard: Instant,
    holds: HashSet<Hash>,
    fetch: Option<Fetch>,
    /// The fetch before that, if its last report was overtaken by the first of the next.
    overtaken: Option<Fetch>,
    /// The head could not fetch from it, and its relay has not called since.
    absent: bool,
    doubted: Option<Instant>,
    /// The last sources in a row that gave it nothing at all.
    unreached: Vec<Ipv4Addr>,
}

struct Fetch {
    blob: Hash,
    offset: u64,
    heard: Instant,
    source: BlobSource,
    /// It has one of the head's seats, and is not just there for want of any other.
    seed: bool,
    gauge: Gauge,
    /// How often we have looked for a faster source since its pace was last good.
    tries: u32,
    left: HashSet<Ipv4Addr>,
}

impl Node {
    fn live_fetch(&self, now: Instant) -> Option<&Fetch> {
        self.fetch.as_ref().filter(|fetch| now - fetch.heard < FETCH_SILENCE)
    }

    fn is_doubted(&self, now: Instant) -> bool {
        self.doubted.is_some_and(|since| now - since < DOUBT_TIME)
    }
}

#[derive(Default)]
pub struct Tracker {
    nodes: HashMap<Ipv4Addr, Node>,
    norms: HashMap<Ipv4Net, Norm>,
    /// These outlast a reboot.
    barred: HashSet<Ipv4Addr>,
    under_examination: HashSet<Ipv4Addr>,
}

impl Tracker {
    pub fn forget(&mut self, address: Ipv4Addr) {
        self.nodes.remove(&address);
    }

    pub fn is_seed(&self, address: Ipv4Addr, blob: Hash) -> bool {
        let fetch = self.nodes.get(&address).and_then(|node| node.fetch.as_ref());
        fetch.is_some_and(|fetch| fetch.seed && fetch.blob == blob)
    }

    pub fn holdings(&mut self, caller: Caller, blobs: HashSet<Hash>, now: Instant) {
        let node = self.hear(caller, now);
        (node.holds, node.absent) = (blobs, false);
    }

    pub fn examined(&mut self, address: Ipv4Addr, finding: ProbeResult) {
        self.under_examination.remove(&address);
        match (finding, self.nodes.get_mut(&address)) {
            (ProbeResult::WrongBytes, _) => drop(self.barred.insert(address)),
            (ProbeResult::Absent, Some(node)) => node.absent = true,
            _ => {}
        }
    }

    /// Returns the source to use from now on, and a node that the head should examine.
    pub fn progress(
        &mut self,
        caller: Caller,
        blob: Blob,
        report: FetchProgress,
        now: Instant,
    ) -> (BlobSource, Option<SocketAddrV4>) {
        let (address, subnet) = (*caller.address.ip(), caller.place.subnet);
        let upload_limit = caller.upload_limit;
        let node = self.hear(caller, now);
        let known = node.fetch.take_if(|fetch| fetch.blob == blob.hash);
        let source = report.source.unwrap_or(BlobSource::Head);
        if report.offset >= blob.size {
            node.holds.insert(blob.hash);
            if let BlobSource::Node(_) = source {
                node.unreached.clear();
            }
            let known = known.or_else(|| node.overtaken.take_if(|fetch| fetch.blob == blob.hash));
            let rate = known.and_then(|fetch| fetch.gauge.rate_of_whole(blob.size, now));
            self.norms.entry(subnet).or_default().extend(rate);
            return (source, None);
        }
        if node.fetch.is_some() {
            node.overtaken = node.fetch.take();
        }
        let mut fetch = known.unwrap_or_else(|| Fetch {
            blob: blob.hash,
            offset: report.offset,
            heard: now,
            source,
            seed: false,
            gauge: Gauge::new(report.offset, now),
            tries: 0,
            left: HashSet::new(),
        });
        // If our last answer was lost, the node is still where it says.
        if fetch.source != source {
            (fetch.source, fetch.seed) = (source, false);
            fetch.gauge = Gauge::new(report.offset, now);
        }
        if report.offset > fetch.offset && source != BlobSource::Head {
            node.unreached.clear();
        }
        (fetch.offset, fetch.heard) = (report.offset, now);
        let ceiling = if source == BlobSource::Head { f64::INFINITY } else { upload_limit };
        fetch.gauge.mark(report.offset, now, self.norms.entry(subnet).or_default(), ceiling);
        if fetch.gauge.pace == Pace::Good {
            fetch.tries = 0;
        }

        let parent = match source {
            BlobSource::Node(parent) => Some(*parent.ip()),
            BlobSource::Head => None,
        };
        let mut suspect = None;
        if report.source.is_none()
            || report.failed
            || parent.is_some_and(|parent| self.barred.contains(&parent))
        {
            suspect = parent.and_then(|parent| self.complain_of(parent, blob.hash, now));
            self.leave(address, &mut fetch);
            let (source, seed) = self.any_source(address, &fetch, now);
            fetch.turn_to(source, seed, now);
        } else if let Pace::Slow { since } = fetch.gauge.pace
            && (now - since > PATIENCE
                || !parent.is_some_and(|parent| self.may_recover(parent, blob.hash, now)))
        {
            fetch.tries += 1;
            // A node that is slow wherever it goes moves ever more rarely.
            let is_due =
                fetch.tries <= 4 || fetch.tries.is_power_of_two() || fetch.gauge.is_stalled();
            match is_due.then(|| self.faster_source(address, &fetch, now)).flatten() {
                Some((source, seed)) => {
                    // Only its first move says anything about its source.
                    if fetch.tries == 1 || fetch.gauge.is_stalled() {
                        suspect =
                            parent.and_then(|parent| self.complain_of(parent, blob.hash, now));
                    }
                    self.leave(address, &mut fetch);
                    fetch.turn_to(source, seed, now);
                }
                None => fetch.gauge.measure_anew(),
            }
        }
        let source = fetch.source;
        self.nodes.entry(address).and_modify(|node| node.fetch = Some(fetch));
        (source, suspect)
    }

    fn hear(&mut self, Caller { address, place, .. }: Caller, now: Instant) -> &mut Node {
        let node = self.nodes.entry(*address.ip()).or_insert_with(|| Node {
            port: address.port(),
            place: place.clone(),
            heard: now,
            holds: HashSet::new(),
            fetch: None,
            overtaken: None,
            absent: false,
            doubted: None,
            unreached: Vec::new(),
        });
        (node.port, node.place, node.heard) = (address.port(), place, now);
        node
    }

    /// When a source is slow, so are all below it. The topmost moves first, and gets one chance to
    /// bring the others along.
    fn may_recover(&self, parent: Ipv4Addr, blob: Hash, now: Instant) -> bool {
        let fetch = self.nodes.get(&parent).and_then(|node| node.live_fetch(now));
        fetch.filter(|fetch| fetch.blob == blob).is_some_and(|fetch| {
            matches!(
                (fetch.tries, fetch.gauge.pace),
                (0, Pace::Slow { .. }) | (0 | 1, Pace::Unknown)
            )
        })
    }

    /// A complaint alone only lowers a node's rank for a while.
    fn complain_of(&mut self, address: Ipv4Addr, blob: Hash, now: Instant) -> Option<SocketAddrV4> {
        let node = self.nodes.get_mut(&address).filter(|_| !self.barred.contains(&address))?;
        let fetches_it = node.fetch.as_ref().is_some_and(|fetch| fetch.blob == blob);
        (fetches_it || node.holds.contains(&blob)).then_some(())?;
        node.doubted = Some(now);
        self.under_examination.insert(address).then_some(SocketAddrV4::new(address, node.port))
    }

    fn leave(&mut self, address: Ipv4Addr, fetch: &mut Fetch) {
        let BlobSource::Node(parent) = fetch.source else { return };
        let parent = *parent.ip();
        if self.nodes.contains_key(&parent) {
            fetch.left.insert(parent);
            if let Some(node) = self.nodes.get_mut(&address)
                && !fetch.gauge.has_moved(fetch.offset)
                && !node.unreached.contains(&parent)
            {
                node.unreached.push(parent);
            }
        }
    }

    fn is_usable(&self, address: Ipv4Addr, node: &Node, now: Instant) -> bool {
        now - node.heard < NODE_SILENCE && !node.absent && !self.barred.contains(&address)
    }
}

impl Fetch {
    fn turn_to(&mut self, source: BlobSource, seed: bool, now: Instant) {
        (self.source, self.seed, self.gauge) = (source, seed, Gauge::new(self.offset, now));
    }
}
