//! Chooses a node's source.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use rigboot_formats::Hash;
use rigboot_formats::peers::{BlobSource, PROGRESS_PERIOD};

use super::pace::{Norm, Pace};
use super::{Fetch, Node, Place, Tracker};

/// How many nodes a source feeds at once. The same goes for the head with each blob, and for a
/// switch's uplink in each direction.
const SEATS: usize = 2;
/// After this many sound sources gave it nothing, a node's port is taken to be isolated.
const MAX_UNREACHED: usize = 3;
/// Nodes name their own sources, so a chain may be a loop.
const MAX_DEPTH: usize = 500;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    Switch,
    Subnet,
    Routed,
}

fn distance(from: &Place, to: &Place) -> Option<Distance> {
    match (from.subnet == to.subnet, from.switch == to.switch) {
        (true, true) => Some(Distance::Switch),
        (true, false) => Some(Distance::Subnet),
        (false, _) => (from.routed && to.routed).then_some(Distance::Routed),
    }
}

/// A node with a free seat. The fields are in the order of their weight, and less is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Offer {
    distance: Distance,
    /// The transfers that leave its switch, if this would be one more.
    exports: usize,
    doubted: bool,
    /// It, or a node above it, is slow.
    held_up: bool,
    /// 0 if it has the whole blob.
    depth: usize,
    children: usize,
    /// After a power cut, those last heard of are the least likely to be gone.
    silence: Duration,
    address: SocketAddrV4,
    /// It has the whole blob, or is getting it at a good pace.
    proven: bool,
}

/// What one node could choose from.
#[derive(Default)]
struct Survey {
    offers: Vec<Offer>,
    /// Nodes within its reach that have one of the head's seats, and that have the whole blob.
    seeds: usize,
    holders: usize,
    /// The transfers that enter its switch.
    imports: usize,
    /// Whether anything says what a good rate is here.
    has_norm: bool,
}

impl Tracker {
    /// For a node that has none. Also says whether it is one of the head's seats.
    pub(super) fn any_source(
        &self,
        address: Ipv4Addr,
        fetch: &Fetch,
        now: Instant,
    ) -> (BlobSource, bool) {
        let Survey { offers, seeds, holders, has_norm, .. } = self.survey(address, fetch, now);
        // Were all to hang from one root, and that a slow one, nothing would show it.
        let needs_root =
            |best: &Offer| (best.depth > 0 && seeds + holders < SEATS) || (!has_norm && seeds == 0);
        match offers.into_iter().min().filter(|best| !needs_root(best)) {
            Some(best) => (BlobSource::Node(best.address), false),
            None => (BlobSource::Head, seeds < SEATS),
        }
    }

    /// For a slow node. `None` if it would do no better elsewhere.
    pub(super) fn faster_source(
        &self,
        address: Ipv4Addr,
        fetch: &Fetch,
        now: Instant,
    ) -> Option<(BlobSource, bool)> {
        let Survey { offers, seeds, imports, .. } = self.survey(address, fetch, now);
        let is_better = |offer: &Offer| {
            let uplinks_have_room = imports < SEATS && offer.exports < SEATS;
            offer.proven
                && !offer.held_up
                && fetch.source != BlobSource::Node(offer.address)
                && (offer.distance == Distance::Switch || uplinks_have_room)
        };
        match offers.into_iter().filter(is_better).min() {
            Some(best) => Some((BlobSource::Node(best.address), false)),
            None if fetch.source == BlobSource::Head => None,
            None if seeds < SEATS => Some((BlobSource::Head, true)),
            // The head is the last resort, seat or no seat, once all above have had their chance.
            None => (fetch.gauge.is_stalled() && !self.is_fed(fetch, now))
                .then_some((BlobSource::Head, false)),
        }
    }

    /// Whether a node that gets nothing merely waits behind one that gets nothing either.
    fn is_fed(&self, fetch: &Fetch, now: Instant) -> bool {
        let BlobSource::Node(parent) = fetch.source else { return true };
        let above = self.nodes.get(parent.ip()).and_then(|parent| parent.live_fetch(now));
        let is_level = |above: &Fetch| above.blob == fetch.blob && above.offset <= fetch.offset;
        fetch.tries <= 5 && above.is_some_and(is_level)
    }

    /// The asking node's own fetch is not in the table meanwhile, so no chain leads through it.
    fn survey(&self, address: Ipv4Addr, fetch: &Fetch, now: Instant) -> Survey {
        let mut survey = Survey::default();
        let Some(asker) = self.nodes.get(&address) else { return survey };
        let (mut children, mut exports) = (HashMap::new(), HashMap::new());
        for (node, other) in
            self.nodes.values().filter_map(|node| Some((node, node.live_fetch(now)?)))
        {
            let parent = match other.source {
                BlobSource::Node(parent) => self.nodes.get_key_value(parent.ip()),
                BlobSource::Head => None,
            };
            if let Some((parent_address, parent)) = parent {
                *children.entry(parent_address).or_insert(0) += 1;
                if parent.place != node.place {
                    *exports.entry(&parent.place).or_insert(0) += 1;
                }
            }
            let is_import = parent.is_none_or(|(_, parent)| parent.place != node.place);
            survey.imports += usize::from(is_import && node.place == asker.place);
            let is_seed = other.seed && other.blob == fetch.blob;
            survey.seeds += usize::from(is_seed && distance(&asker.place, &node.place).is_some());
        }
        let norm = self.norms.get(&asker.place.subnet).and_then(Norm::best);
        survey.has_norm = norm.is_some() || self.norms.values().any(|norm| norm.best().is_some());
        let is_sound = |other: &&Ipv4Addr| {
            self.nodes.get(other).is_some_and(|node| self.is_usable(**other, node, now))
        };
        if asker.unreached.iter().filter(is_sound).count() > MAX_UNREACHED {
            return survey;
        }

        // What a node last reported is up to a period old.
        let lead = (norm.unwrap_or(0.0) * PROGRESS_PERIOD.as_secs_f64()) as u64;
        for (&other, node) in &self.nodes {
            let whole = node.holds.contains(&fetch.blob);
            let arriving = node.live_fetch(now).filter(|its| {
                its.blob == fetch.blob && its.offset.saturating_add(lead) >= fetch.offset
            });
            let is_candidate = (whole || arriving.is_some())
                && other != address
                && !fetch.left.contains(&other)
                && self.is_usable(other, node, now);
            let Some(distance) = distance(&asker.place, &node.place).filter(|_| is_candidate)
            else {
                continue;
            };
            survey.holders += usize::from(whole);
            let children = children.get(&other).copied().unwrap_or(0);
            if children < SEATS
                && let Some((depth, held_up)) = self.chain(node, fetch.blob, now)
            {
                let exports = exports.get(&node.place).filter(|_| distance != Distance::Switch);
                survey.offers.push(Offer {
                    distance,
                    exports: exports.copied().unwrap_or(0),
                    doubted: node.is_doubted(now),
                    held_up,
                    depth,
                    children,
                    silence: now - node.heard,
                    address: SocketAddrV4::new(other, node.port),
                    proven: whole || arriving.is_some_and(|its| its.gauge.pace == Pace::Good),
                });
            }
        }
        survey
    }

    /// How far a node is from the head or from a whole copy, and whether any on the way is slow.
    /// `None` if the way is broken.
    fn chain<'a>(&'a self, mut node: &'a Node, blob: Hash, now: Instant) -> Option<(usize, bool)> {
        let mut held_up = false;
        for depth in 0..MAX_DEPTH {
            if node.holds.contains(&blob) {
                return Some((depth, held_up));
            }
            let fetch = node.live_fetch(now).filter(|fetch| fetch.blob == blob)?;
            held_up |= fetch.tries > 0 || matches!(fetch.gauge.pace, Pace::Slow { .. });
            match fetch.source {
                BlobSource::Head => return Some((depth + 1, held_up)),
                BlobSource::Node(parent) => node = self.nodes.get(parent.ip())?,
            }
        }
        None
    }
}
