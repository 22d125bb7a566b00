//! Keeps every node's summary ready to send. Only nodes that have changed are summarised again, so
//! listing the fleet costs little more than copying bytes, and leaves the database free for leases.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Bound;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use rigboot_api::{EventKind, NodeState, NodeSummary};
use rigboot_formats::{Mac, Name};
use rusqlite::Connection;

use super::cached_node::CachedNode;
use super::facts::{FactReader, StatusFacts};
use super::gpus::{self, Medians};
use super::summary::{next_change_ms, summarise};
use crate::booter::SiteInputs;
use crate::clock::{JumpWatch, Now};
use crate::model::event::NewEvent;
use crate::model::start::HeadStart;
use crate::state::changes::ChangedNodes;
use crate::store::{Store, event_log, nodes};

/// Reading in small batches keeps a lease from waiting long behind one job of the database's.
const NODES_PER_READ: usize = 100;
const MEDIANS_PERIOD_MS: u64 = 10_000;
/// A median that moves by less than this share leaves the summaries as they are.
const MEDIAN_SHIFT: f64 = 0.02;

#[derive(Default)]
struct NodeIndex {
    by_name: BTreeMap<Name, Arc<CachedNode>>,
    by_mac: HashMap<Mac, Arc<CachedNode>>,
}

impl NodeIndex {
    fn put(&mut self, mac: Mac, node: Option<CachedNode>) {
        // The name may have passed to another node already.
        if let Some(old) = self.by_mac.remove(&mac)
            && self.by_name.get(&old.name).is_some_and(|holder| holder.mac == mac)
        {
            self.by_name.remove(&old.name);
        }
        if let Some(node) = node.map(Arc::new) {
            self.by_name.insert(node.name.clone(), node.clone());
            self.by_mac.insert(mac, node);
        }
    }
}

/// What one refresh leaves for the next.
#[derive(Default)]
struct RefreshState {
    /// Every summary was made with these inputs and medians.
    site: Option<SiteInputs>,
    medians: Medians,
    /// Some node has changed, so the medians are read again at this time.
    medians_due_ms: Option<u64>,
    /// Each of these summaries may change at its time, although no fact does.
    timers: BTreeSet<(u64, Mac)>,
    clock: JumpWatch,
}

pub struct StatusCache {
    store: Store,
    facts: FactReader,
    changed: Arc<ChangedNodes>,
    head_start: HeadStart,
    index: Mutex<NodeIndex>,
    /// The snapshot is replaced only when a median has shifted.
    medians: Mutex<Arc<Medians>>,
    /// A refresh holds this lock, so that only one runs at a time.
    refreshing: tokio::sync::Mutex<RefreshState>,
}

impl StatusCache {
    pub fn new(
        store: Store,
        facts: FactReader,
        changed: Arc<ChangedNodes>,
        head_start: HeadStart,
    ) -> Self {
        let (index, medians) = Default::default();
        Self { store, facts, changed, head_start, index, medians, refreshing: Default::default() }
    }

    pub fn medians(&self) -> Arc<Medians> {
        self.medians.lock().clone()
    }

    pub fn get(&self, mac: Mac) -> Option<Arc<CachedNode>> {
        self.index.lock().by_mac.get(&mac).cloned()
    }

    /// Returns the nodes in the order of their names.
    pub fn all(&self) -> Vec<Arc<CachedNode>> {
        self.index.lock().by_name.values().cloned().collect()
    }

    /// Returns up to `limit` nodes that fit, starting behind the name `after`.
    pub fn page(
        &self,
        after: Option<Name>,
        limit: usize,
        fits: impl Fn(&CachedNode) -> bool,
    ) -> Vec<Arc<CachedNode>> {
        let index = self.index.lock();
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let nodes = index.by_name.range(range).map(|(_, node)| node);
        nodes.filter(|node| fits(node)).take(limit).cloned().collect()
    }

    /// Afterwards the cache shows all that happened before the call. The future must run to its
    /// end, or else the changes that it has taken are lost.
    pub async fn refresh(&self, now: Now) -> Result<()> {
        let mut state = self.refreshing.lock().await;
        let mut macs = self.changed.take().await?;
        // A refresh that has waited for another must not work with an earlier time than that one.
        let result = self.update(&mut state, &mut macs, now.current_ms()).await;
        if result.is_err() {
            macs.into_iter().for_each(|mac| self.changed.mark(mac));
        }
        result
    }

    /// Summarises the nodes in `macs` again, after adding those that are out of date otherwise.
    async fn update(
        &self,
        state: &mut RefreshState,
        macs: &mut HashSet<Mac>,
        now_ms: u64,
    ) -> Result<()> {
        if state.clock.has_jumped() {
            state.medians_due_ms = None;
            macs.extend(std::mem::take(&mut state.timers).into_iter().map(|(_, mac)| mac));
        }
        if !macs.is_empty() {
            let is_first = state.site.is_none();
            state.medians_due_ms.get_or_insert(if is_first {
                0
            } else {
                now_ms + MEDIANS_PERIOD_MS
            });
        }
        let medians_shifted = state.medians_due_ms.take_if(|due_ms| *due_ms <= now_ms).is_some()
            && adopt_shifted(&mut state.medians, self.store.run(gpus::all_medians).await?);
        if medians_shifted {
            *self.medians.lock() = Arc::new(state.medians.clone());
        }

        let site = self.facts.booter.site_inputs();
        if medians_shifted || state.site.as_ref().is_none_or(|old| !old.is_same_snapshot(&site)) {
            macs.extend(self.index.lock().by_mac.keys().copied().chain(site.config.nodes.listed()));
        }
        state.site = Some(site);

        let later = state.timers.split_off(&(now_ms + 1, Mac([0; 6])));
        macs.extend(std::mem::replace(&mut state.timers, later).into_iter().map(|(_, mac)| mac));

        for batch in Vec::from_iter(macs.iter().copied()).chunks(NODES_PER_READ) {
            let reader = self.facts.clone();
            let batch = batch.to_vec();
            let read = move |database: &_| {
                batch.into_iter().map(|mac| reader.read(database, mac)).collect()
            };
            self.put(self.store.run(read).await?, state, now_ms)?;
        }
        Ok(())
    }

    fn put(&self, batch: Vec<StatusFacts>, state: &mut RefreshState, now_ms: u64) -> Result<()> {
        let mut to_announce = Vec::new();
        for facts in batch {
            let mac = facts.inputs.mac;
            // A NIC that once booted by itself may since have been listed with its node.
            let is_merged = facts.inputs.site.config.nodes.node_with(mac) != mac && !facts.online;
            if is_merged || (facts.boot.is_none() && !facts.inputs.is_known()) {
                self.index.lock().put(mac, None);
                continue;
            }
            let node = summarise(&facts, &state.medians, now_ms);
            let cached = CachedNode::new(&node)?;
            self.index.lock().put(mac, Some(cached));
            // A restart of the head must not announce the whole fleet as offline.
            if node.state == NodeState::Offline && self.head_start.nodes_are_reconnecting(now_ms) {
                state.timers.insert((self.head_start.reconnected_ms(), mac));
            } else {
                state.timers.extend(next_change_ms(&facts, now_ms).map(|at_ms| (at_ms, mac)));
                to_announce.push(node);
            }
        }
        self.store.submit(move |database| {
            to_announce.iter().try_for_each(|node| announce_if_new(database, node, now_ms))
        });
        Ok(())
    }
}

/// Takes over those of the `fresh` medians that have shifted, and returns whether any has.
fn adopt_shifted(medians: &mut Medians, fresh: Medians) -> bool {
    let kinds_before = medians.len();
    medians.retain(|kind, _| fresh.contains_key(kind));
    let mut any_shifted = medians.len() != kinds_before;
    for (kind, new) in fresh {
        let old = medians.entry(kind).or_default();
        let is_level = match (new, *old) {
            (Some(new), Some(old)) => (new / old - 1.0).abs() < MEDIAN_SHIFT,
            (new, old) => new == old,
        };
        if !is_level {
            *old = new;
            any_shifted = true;
        }
    }
    any_shifted
}

fn announce_if_new(database: &Connection, node: &NodeSummary, now_ms: u64) -> Result<()> {
    if !nodes::set_announced(database, node.mac, node.state)? {
        return Ok(());
    }
    let event = NewEvent {
        kind: EventKind::State,
        mac: Some(node.mac),
        what: node.state.name().into(),
        detail: node.causes(),
        failure: node.state.is_failure(),
    };
    event_log::add(database, &event, now_ms)
}
