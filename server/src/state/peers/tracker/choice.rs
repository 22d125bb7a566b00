//! Chooses a node's source.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use rigboot_formats::Hash;
use rigboot_formats::peers::{BlobSource, PROGRESS_PERIOD};

use super::rate::{RecentRates, Speed};
use super::{Fetch, Location, TrackedNode, Tracker};

/// A source serves this many nodes at once. The same limit holds for the head with each blob, and
/// for a switch's uplink in each direction.
const SLOTS: usize = 2;
/// A node's switch port is taken to be isolated once this many working sources gave it nothing.
const MAX_UNREACHED: usize = 3;
/// Nodes name their own sources, so a chain may be a loop.
const MAX_DEPTH: usize = 500;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    Switch,
    Subnet,
    Routed,
}

fn distance(from: &Location, to: &Location) -> Option<Distance> {
    match (from.subnet == to.subnet, from.switch == to.switch) {
        (true, true) => Some(Distance::Switch),
        (true, false) => Some(Distance::Subnet),
        (false, _) => (from.routed && to.routed).then_some(Distance::Routed),
    }
}

/// A possible source that has a free slot. The fields are in the order of their importance, and a
/// lower value is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    distance: Distance,
    /// This counts the transfers that leave the source's switch, if ours would be one more.
    exports: usize,
    demoted: bool,
    /// The source is slow, or a node above it is.
    held_up: bool,
    /// The depth is 0 if the source has the whole blob.
    depth: usize,
    children: usize,
    /// After a power cut, the sources that reported last are the least likely to be gone.
    silence: Duration,
    address: SocketAddrV4,
    /// The source has the whole blob, or is getting it at a good rate.
    proven: bool,
}

/// What one node could choose from.
#[derive(Default)]
struct SourceOptions {
    candidates: Vec<Candidate>,
    /// This many nodes within reach have one of the head's slots.
    seeds: usize,
    /// This many nodes within reach have the whole blob.
    holders: usize,
    /// This many transfers enter the asking node's switch.
    imports: usize,
    /// Some fetch has shown what a good rate is.
    has_known_rate: bool,
}

impl Tracker {
    /// Chooses a source for a node that has none. Also says whether the node becomes a seed.
    pub(super) fn any_source(
        &self,
        address: Ipv4Addr,
        fetch: &Fetch,
        now: Instant,
    ) -> (BlobSource, bool) {
        let SourceOptions { candidates, seeds, holders, has_known_rate, .. } =
            self.source_options(address, fetch, now);
        // If all nodes hung from one slow root, no faster rate would show that it is slow.
        let needs_root = |best: &Candidate| {
            (best.depth > 0 && seeds + holders < SLOTS) || (!has_known_rate && seeds == 0)
        };
        match candidates.into_iter().min().filter(|best| !needs_root(best)) {
            Some(best) => (BlobSource::Node(best.address), false),
            None => (BlobSource::Head, seeds < SLOTS),
        }
    }

    /// Chooses another source for a slow node. Returns `None` if no source would be faster.
    pub(super) fn faster_source(
        &self,
        address: Ipv4Addr,
        fetch: &Fetch,
        now: Instant,
    ) -> Option<(BlobSource, bool)> {
        let SourceOptions { candidates, seeds, imports, .. } =
            self.source_options(address, fetch, now);
        let is_better = |candidate: &Candidate| {
            let uplinks_have_room = imports < SLOTS && candidate.exports < SLOTS;
            candidate.proven
                && !candidate.held_up
                && fetch.source != BlobSource::Node(candidate.address)
                && (candidate.distance == Distance::Switch || uplinks_have_room)
        };
        match candidates.into_iter().filter(is_better).min() {
            Some(best) => Some((BlobSource::Node(best.address), false)),
            None if fetch.source == BlobSource::Head => None,
            None if seeds < SLOTS => Some((BlobSource::Head, true)),
            // Once the nodes above have had their chance, the head serves it even without a slot.
            None => (fetch.meter.is_stalled() && !self.waits_for_source(fetch, now))
                .then_some((BlobSource::Head, false)),
        }
    }

    /// Says whether a stalled node is only waiting for a source that is stalled too.
    fn waits_for_source(&self, fetch: &Fetch, now: Instant) -> bool {
        let BlobSource::Node(parent) = fetch.source else { return true };
        let above = self.nodes.get(parent.ip()).and_then(|parent| parent.live_fetch(now));
        let is_level = |above: &Fetch| above.blob == fetch.blob && above.offset <= fetch.offset;
        fetch.tries <= 5 && above.is_some_and(is_level)
    }

    /// The asking node's own fetch is not in the table meanwhile, so no chain leads through it.
    fn source_options(&self, address: Ipv4Addr, fetch: &Fetch, now: Instant) -> SourceOptions {
        let mut options = SourceOptions::default();
        let Some(requester) = self.nodes.get(&address) else { return options };
        let mut children = HashMap::new();
        let mut exports = HashMap::new();
        for (node, other) in
            self.nodes.values().filter_map(|node| Some((node, node.live_fetch(now)?)))
        {
            let parent = match other.source {
                BlobSource::Node(parent) => self.nodes.get_key_value(parent.ip()),
                BlobSource::Head => None,
            };
            if let Some((parent_address, parent)) = parent {
                *children.entry(parent_address).or_insert(0) += 1;
                if parent.location != node.location {
                    *exports.entry(&parent.location).or_insert(0) += 1;
                }
            }
            let is_import = parent.is_none_or(|(_, parent)| parent.location != node.location);
            options.imports += usize::from(is_import && node.location == requester.location);
            let is_seed = other.seed && other.blob == fetch.blob;
            options.seeds +=
                usize::from(is_seed && distance(&requester.location, &node.location).is_some());
        }
        let best_rate =
            self.recent_rates.get(&requester.location.subnet).and_then(RecentRates::best);
        options.has_known_rate =
            best_rate.is_some() || self.recent_rates.values().any(|rates| rates.best().is_some());
        let is_working = |other: &&Ipv4Addr| {
            self.nodes.get(other).is_some_and(|node| self.is_usable(**other, node, now))
        };
        if requester.unreached.iter().filter(is_working).count() > MAX_UNREACHED {
            return options;
        }

        // What a node last reported is up to a period old.
        let lead = (best_rate.unwrap_or(0.0) * PROGRESS_PERIOD.as_secs_f64()) as u64;
        for (&other, node) in &self.nodes {
            let whole = node.holds.contains(&fetch.blob);
            let arriving = node.live_fetch(now).filter(|its| {
                its.blob == fetch.blob && its.offset.saturating_add(lead) >= fetch.offset
            });
            let is_candidate = (whole || arriving.is_some())
                && other != address
                && !fetch.left.contains(&other)
                && self.is_usable(other, node, now);
            let Some(distance) =
                distance(&requester.location, &node.location).filter(|_| is_candidate)
            else {
                continue;
            };
            options.holders += usize::from(whole);
            let children = children.get(&other).copied().unwrap_or(0);
            if children < SLOTS
                && let Some((depth, held_up)) = self.chain(node, fetch.blob, now)
            {
                let exports = exports.get(&node.location).filter(|_| distance != Distance::Switch);
                options.candidates.push(Candidate {
                    distance,
                    exports: exports.copied().unwrap_or(0),
                    demoted: node.is_demoted(now),
                    held_up,
                    depth,
                    children,
                    silence: now - node.heard,
                    address: SocketAddrV4::new(other, node.port),
                    proven: whole || arriving.is_some_and(|its| its.meter.speed == Speed::Good),
                });
            }
        }
        options
    }

    /// Returns a node's distance from the head or from a whole copy, and whether any node on the
    /// way is slow. Returns `None` if the chain is broken.
    fn chain<'a>(
        &'a self,
        mut node: &'a TrackedNode,
        blob: Hash,
        now: Instant,
    ) -> Option<(usize, bool)> {
        let mut held_up = false;
        for depth in 0..MAX_DEPTH {
            if node.holds.contains(&blob) {
                return Some((depth, held_up));
            }
            let fetch = node.live_fetch(now).filter(|fetch| fetch.blob == blob)?;
            held_up |= fetch.tries > 0 || matches!(fetch.meter.speed, Speed::Slow { .. });
            match fetch.source {
                BlobSource::Head => return Some((depth + 1, held_up)),
                BlobSource::Node(parent) => node = self.nodes.get(parent.ip())?,
            }
        }
        None
    }
}
