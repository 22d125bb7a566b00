//! Tracks which node has which blob, and who fetches from whom. It does no I/O, and is given the
//! time.
//!
//! The nodes that fetch a blob form trees, whose roots are the head or nodes that have all of it.
//! Each source feeds two nodes, so all finish in about twice the time of one copy, however many
//! they are. A chain would halve that, but one slow node would hold up all nodes behind it.

mod choice;
mod rate;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use ipnet::Ipv4Net;
use rate::{RateMeter, RecentRates, Speed};
use rigboot_delivery::peers::ProbeResult;
use rigboot_formats::peers::{BlobSource, FetchProgress, HOLDINGS_PERIOD};
use rigboot_formats::{Blob, Hash};

/// A fetch that has missed two reports is taken for dead, and so is a node that has missed two
/// lists of its holdings.
const FETCH_SILENCE: Duration = Duration::from_millis(2800);
const NODE_SILENCE: Duration = HOLDINGS_PERIOD.saturating_mul(9).checked_div(4).unwrap();
/// A source ranks last for this long after a node has reported trouble with it.
const DEMOTION_TIME: Duration = Duration::from_secs(60);
/// A slow node waits at most this long for the nodes above it to find a better source.
const MAX_WAIT_FOR_SOURCE: Duration = Duration::from_secs(8);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub subnet: Ipv4Net,
    /// The subnet has a router, so its nodes can reach other subnets.
    pub routed: bool,
    pub switch: Option<String>,
}

pub struct CallingPeer {
    /// The node serves its peers at this address.
    pub address: SocketAddrV4,
    pub location: Location,
    /// A booted node sends at most this many bytes a second.
    pub upload_limit: f64,
}

struct TrackedNode {
    port: u16,
    location: Location,
    heard: Instant,
    holds: HashSet<Hash>,
    fetch: Option<Fetch>,
    /// This is the previous fetch, if the first report of the next one overtook its last report.
    overtaken: Option<Fetch>,
    /// The head could not fetch from the node, and its relay has not called since.
    absent: bool,
    demoted: Option<Instant>,
    /// These sources, one after the other, have sent the node nothing at all.
    unreached: Vec<Ipv4Addr>,
}

struct Fetch {
    blob: Hash,
    offset: u64,
    heard: Instant,
    source: BlobSource,
    /// The fetch has one of the head's slots. It does not just use the head as a last resort.
    seed: bool,
    meter: RateMeter,
    /// This counts the searches for a faster source since the rate was last good.
    tries: u32,
    left: HashSet<Ipv4Addr>,
}

impl TrackedNode {
    fn live_fetch(&self, now: Instant) -> Option<&Fetch> {
        self.fetch.as_ref().filter(|fetch| now - fetch.heard < FETCH_SILENCE)
    }

    fn is_demoted(&self, now: Instant) -> bool {
        self.demoted.is_some_and(|since| now - since < DEMOTION_TIME)
    }
}

#[derive(Default)]
pub struct Tracker {
    nodes: HashMap<Ipv4Addr, TrackedNode>,
    recent_rates: HashMap<Ipv4Net, RecentRates>,
    /// These nodes have served wrong bytes. A reboot does not clear that.
    banned: HashSet<Ipv4Addr>,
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

    pub fn holdings(&mut self, caller: CallingPeer, blobs: HashSet<Hash>, now: Instant) {
        let node = self.note_caller(caller, now);
        node.holds = blobs;
        node.absent = false;
    }

    pub fn examined(&mut self, address: Ipv4Addr, finding: ProbeResult) {
        self.under_examination.remove(&address);
        match (finding, self.nodes.get_mut(&address)) {
            (ProbeResult::WrongBytes, _) => drop(self.banned.insert(address)),
            (ProbeResult::Absent, Some(node)) => node.absent = true,
            _ => {}
        }
    }

    /// Returns the source to use from now on, and a node that the head should examine.
    pub fn progress(
        &mut self,
        caller: CallingPeer,
        blob: Blob,
        report: FetchProgress,
        now: Instant,
    ) -> (BlobSource, Option<SocketAddrV4>) {
        let address = *caller.address.ip();
        let subnet = caller.location.subnet;
        let upload_limit = caller.upload_limit;
        let node = self.note_caller(caller, now);
        let known = node.fetch.take_if(|fetch| fetch.blob == blob.hash);
        let source = report.source.unwrap_or(BlobSource::Head);
        if report.offset >= blob.size {
            node.holds.insert(blob.hash);
            if let BlobSource::Node(_) = source {
                node.unreached.clear();
            }
            let known = known.or_else(|| node.overtaken.take_if(|fetch| fetch.blob == blob.hash));
            let rate = known.and_then(|fetch| fetch.meter.rate_of_whole(blob.size, now));
            self.recent_rates.entry(subnet).or_default().extend(rate);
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
            meter: RateMeter::new(report.offset, now),
            tries: 0,
            left: HashSet::new(),
        });
        // If our last answer was lost, the node is still where it says.
        if fetch.source != source {
            fetch.source = source;
            fetch.seed = false;
            fetch.meter = RateMeter::new(report.offset, now);
        }
        if report.offset > fetch.offset && source != BlobSource::Head {
            node.unreached.clear();
        }
        fetch.offset = report.offset;
        fetch.heard = now;
        let ceiling = if source == BlobSource::Head { f64::INFINITY } else { upload_limit };
        fetch.meter.mark(report.offset, now, self.recent_rates.entry(subnet).or_default(), ceiling);
        if fetch.meter.speed == Speed::Good {
            fetch.tries = 0;
        }

        let parent = match source {
            BlobSource::Node(parent) => Some(*parent.ip()),
            BlobSource::Head => None,
        };
        let mut suspect = None;
        if report.source.is_none()
            || report.failed
            || parent.is_some_and(|parent| self.banned.contains(&parent))
        {
            suspect = parent.and_then(|parent| self.demote(parent, blob.hash, now));
            self.abandon_source(address, &mut fetch);
            let (source, seed) = self.any_source(address, &fetch, now);
            fetch.switch_source(source, seed, now);
        } else if let Speed::Slow { since } = fetch.meter.speed
            && (now - since > MAX_WAIT_FOR_SOURCE
                || !parent.is_some_and(|parent| self.may_recover(parent, blob.hash, now)))
        {
            fetch.tries += 1;
            // A node that is slow wherever it goes moves ever more rarely.
            let is_due =
                fetch.tries <= 4 || fetch.tries.is_power_of_two() || fetch.meter.is_stalled();
            match is_due.then(|| self.faster_source(address, &fetch, now)).flatten() {
                Some((source, seed)) => {
                    // Only a node's first move says anything about its source.
                    if fetch.tries == 1 || fetch.meter.is_stalled() {
                        suspect = parent.and_then(|parent| self.demote(parent, blob.hash, now));
                    }
                    self.abandon_source(address, &mut fetch);
                    fetch.switch_source(source, seed, now);
                }
                None => fetch.meter.restart(),
            }
        }
        let source = fetch.source;
        self.nodes.entry(address).and_modify(|node| node.fetch = Some(fetch));
        (source, suspect)
    }

    fn note_caller(
        &mut self,
        CallingPeer { address, location, .. }: CallingPeer,
        now: Instant,
    ) -> &mut TrackedNode {
        let node = self.nodes.entry(*address.ip()).or_insert_with(|| TrackedNode {
            port: address.port(),
            location: location.clone(),
            heard: now,
            holds: HashSet::new(),
            fetch: None,
            overtaken: None,
            absent: false,
            demoted: None,
            unreached: Vec::new(),
        });
        node.port = address.port();
        node.location = location;
        node.heard = now;
        node
    }

    /// When a source is slow, so are all nodes below it. The topmost of them moves first, and gets
    /// one chance to speed up the others.
    fn may_recover(&self, parent: Ipv4Addr, blob: Hash, now: Instant) -> bool {
        let fetch = self.nodes.get(&parent).and_then(|node| node.live_fetch(now));
        fetch.filter(|fetch| fetch.blob == blob).is_some_and(|fetch| {
            matches!(
                (fetch.tries, fetch.meter.speed),
                (0, Speed::Slow { .. }) | (0 | 1, Speed::Unknown)
            )
        })
    }

    /// A report alone only lowers a source's rank for a while. Returns the source if the head
    /// should examine it.
    fn demote(&mut self, address: Ipv4Addr, blob: Hash, now: Instant) -> Option<SocketAddrV4> {
        let node = self.nodes.get_mut(&address).filter(|_| !self.banned.contains(&address))?;
        let fetches_it = node.fetch.as_ref().is_some_and(|fetch| fetch.blob == blob);
        (fetches_it || node.holds.contains(&blob)).then_some(())?;
        node.demoted = Some(now);
        self.under_examination.insert(address).then_some(SocketAddrV4::new(address, node.port))
    }

    fn abandon_source(&mut self, address: Ipv4Addr, fetch: &mut Fetch) {
        let BlobSource::Node(parent) = fetch.source else { return };
        let parent = *parent.ip();
        if self.nodes.contains_key(&parent) {
            fetch.left.insert(parent);
            if let Some(node) = self.nodes.get_mut(&address)
                && !fetch.meter.has_moved(fetch.offset)
                && !node.unreached.contains(&parent)
            {
                node.unreached.push(parent);
            }
        }
    }

    fn is_usable(&self, address: Ipv4Addr, node: &TrackedNode, now: Instant) -> bool {
        now - node.heard < NODE_SILENCE && !node.absent && !self.banned.contains(&address)
    }
}

impl Fetch {
    fn switch_source(&mut self, source: BlobSource, seed: bool, now: Instant) {
        self.source = source;
        self.seed = seed;
        self.meter = RateMeter::new(self.offset, now);
    }
}
