//! Every node's summary, ready to send. Only what has changed is made anew, so a look at the fleet
//! costs little more than copying bytes, and keeps the database free for leases.

mod summary;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use rigboot_formats::wire::Stage;
use rigboot_formats::{Mac, Name};
pub use summary::summarise;

use crate::api::gpus::Medians;
use crate::api::types::{EventKind, MapCell, NodeState, NodeSummary, Staleness, Verdict};
use crate::config::Config;
use crate::releases::Catalog;
use crate::secrets::Vault;
use crate::store::boots::{self, Boot};
use crate::store::feed::{self, News};
use crate::store::{nodes, proofs, touched};
use crate::throttle::Throttle;
use crate::{Head, unix_ms};

const TICK: Duration = Duration::from_secs(1);
/// So that no lease waits long behind a job.
const NODES_PER_JOB: usize = 100;
const MEDIANS_LAST_MS: u64 = 10_000;
/// A median that moves less leaves the summaries as they are.
const MEDIAN_SHIFT: f64 = 0.02;

pub struct Device {
    pub address: String,
    /// `VENDOR:DEVICE`.
    pub model: String,
    pub passed: Option<bool>,
    pub rate: Option<f64>,
}

pub struct Entry {
    pub mac: Mac,
    pub name: Name,
    pub group: Name,
    pub state: NodeState,
    pub stale: Option<Staleness>,
    pub release: Option<u32>,
    pub online: bool,
    pub proved: bool,
    pub problem: Option<String>,
    pub updated_ms: Option<u64>,
    /// Those that are in use.
    pub gpus: Vec<Device>,
    pub worker_restarts: u64,
    pub crash_looping: bool,
    /// What a search looks through, in lower case.
    pub words: Box<str>,
    /// JSON: a `NodeSummary` and a `MapCell`.
    pub summary: Bytes,
    pub cell: Bytes,
}

fn compact_json(value: &impl serde::Serialize) -> Result<Bytes> {
    Ok(Bytes::copy_from_slice(&serde_json::to_vec(value)?))
}

impl Entry {
    fn new(node: &NodeSummary) -> Result<Self> {
        let address = node.address.map(|address| address.to_string()).unwrap_or_default();
        let cards = BTreeSet::from_iter(
            node.gpus.iter().flat_map(|gpu| [&gpu.id].into_iter().chain(&gpu.name)),
        );
        let cards = Vec::from_iter(cards.into_iter().map(String::as_str)).join(" ");
        let (name, group) = (node.name.clone(), node.group.clone());
        let gpus = node.gpus.iter().filter(|gpu| !gpu.disabled).map(|gpu| Device {
            address: gpu.address.clone(),
            model: gpu.id.clone(),
            passed: gpu.product.as_ref().map(|round| round.verdict == Verdict::Pass),
            rate: gpu.product.as_ref().and_then(|round| round.operations_per_second),
        });
        Ok(Self {
            words: format!("{name} {} {address} {group} {cards} {}", node.mac, node.causes())
                .to_lowercase()
                .into(),
            summary: compact_json(node)?,
            cell: compact_json(&MapCell {
                name: name.clone(),
                group: group.clone(),
                state: node.state,
                stale: node.stale,
            })?,
            gpus: gpus.collect(),
            worker_restarts: node.workers.iter().map(|worker| u64::from(worker.restarts)).sum(),
            crash_looping: node.workers.iter().any(|worker| worker.crash_looping),
            mac: node.mac,
            state: node.state,
            stale: node.stale,
            release: node.release,
            online: node.online,
            proved: node.stage == Some(Stage::Proved),
            problem: node.problem.clone(),
            updated_ms: node.updated_ms,
            name,
            group,
        })
    }
}

#[derive(Default)]
pub struct Index {
    pub by_name: BTreeMap<Name, Arc<Entry>>,
    by_mac: HashMap<Mac, Arc<Entry>>,
}

impl Index {
    pub fn get(&self, mac: Mac) -> Option<&Arc<Entry>> {
        self.by_mac.get(&mac)
    }

    fn put(&mut self, mac: Mac, entry: Option<Entry>) {
        // The name may have passed to another node already.
        if let Some(old) = self.by_mac.remove(&mac)
            && self.by_name.get(&old.name).is_some_and(|holder| holder.mac == mac)
        {
            self.by_name.remove(&old.name);
        }
        if let Some(entry) = entry.map(Arc::new) {
            self.by_name.insert(entry.name.clone(), entry.clone());
            self.by_mac.insert(mac, entry);
        }
    }
}

/// What every summary was made with.
#[derive(Default)]
struct Basis {
    sources: Option<(Arc<Config>, Arc<Catalog>, Arc<Vault>)>,
    medians: Medians,
    /// When to look at the medians, since some node has changed.
    medians_due_ms: Option<u64>,
    /// When time alone may change a node's summary.
    due: BTreeSet<(u64, Mac)>,
}

#[derive(Default)]
pub struct Overview {
    index: Mutex<Index>,
    touched: Mutex<HashSet<Mac>>,
    /// Holding it is the turn to refresh.
    basis: tokio::sync::Mutex<Basis>,
}

impl Overview {
    pub fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.index().by_name.values().cloned().collect()
    }

    fn touched(&self) -> MutexGuard<'_, HashSet<Mac>> {
        self.touched.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For a change that the database does not see.
    pub fn touch(&self, mac: Mac) {
        self.touched().insert(mac);
    }
}

pub async fn keep_fresh(head: Arc<Head>) {
    let complaints = Throttle::<1>::default();
    loop {
        if let Err(error) = head.refresh_overview().await {
            complaints.warn(format_args!("cannot sum up the nodes: {error:#}"));
        }
        tokio::time::sleep(TICK).await;
    }
}

impl Head {
    /// Afterwards the overview shows all that happened before the call. It must run to its end.
    pub async fn refresh_overview(self: &Arc<Self>) -> Result<()> {
        let mut basis = self.overview.basis.lock().await;
        let mut macs = HashSet::from_iter(self.store.run(touched::take).await?);
        macs.extend(std::mem::take(&mut *self.overview.touched()));
        let outcome = self.renew(&mut basis, &mut macs).await;
        if outcome.is_err() {
            self.overview.touched().extend(macs);
        }
        outcome
    }

    async fn renew(self: &Arc<Self>, basis: &mut Basis, macs: &mut HashSet<Mac>) -> Result<()> {
        let (now_ms, sources) =
            (unix_ms(), (self.config(), self.releases.catalog(), self.secrets.vault()));
        if !macs.is_empty() {
            basis.medians_due_ms.get_or_insert(if basis.sources.is_some() {
                now_ms + MEDIANS_LAST_MS
            } else {
                0
            });
        }
        let shifted = basis.medians_due_ms.take_if(|due_ms| *due_ms <= now_ms).is_some()
            && self.renew_medians(basis).await?;
        let same =
            basis.sources.replace(sources.clone()).is_some_and(|(config, catalog, vault)| {
                Arc::ptr_eq(&config, &sources.0)
                    && Arc::ptr_eq(&catalog, &sources.1)
                    && Arc::ptr_eq(&vault, &sources.2)
            });
        if shifted || !same {
            macs.extend(
                self.overview.index().by_mac.keys().copied().chain(sources.0.nodes.listed()),
            );
        }
        let later = basis.due.split_off(&(now_ms + 1, Mac([0; 6])));
        macs.extend(std::mem::replace(&mut basis.due, later).into_iter().map(|(_, mac)| mac));
        for chunk in Vec::from_iter(macs.iter().copied()).chunks(NODES_PER_JOB) {
            let (head, chunk) = (self.clone(), chunk.to_vec());
            let read = move |database: &_| {
                let boot =
                    |mac| Ok((mac, boots::current(database, mac, head.links.connected(mac))?));
                chunk.into_iter().map(boot).collect::<Result<Vec<_>>>()
            };
            self.enter(self.store.run(read).await?, basis)?;
        }
        Ok(())
    }

    /// Returns whether any has shifted.
    async fn renew_medians(&self, basis: &mut Basis) -> Result<bool> {
        let median = |database: &_, kind: String| Ok((proofs::median_rate(database, &kind)?, kind));
        let all = move |database: &_| {
            proofs::kinds(database)?.into_iter().map(|kind| median(database, kind)).collect()
        };
        let (fresh, mut shifted): (Vec<_>, _) = (self.store.run(all).await?, false);
        for (median, kind) in fresh {
            let known = basis.medians.entry(kind).or_default();
            if !median
                .zip(*known)
                .map_or(median == *known, |(new, old)| (new / old - 1.0).abs() < MEDIAN_SHIFT)
            {
                (*known, shifted) = (median, true);
            }
        }
        Ok(shifted)
    }

    fn enter(&self, boots: Vec<(Mac, Option<Boot>)>, basis: &mut Basis) -> Result<()> {
        let (now_ms, mut changes) = (unix_ms(), Vec::new());
        for (mac, boot) in boots {
            let node = (boot.is_some() || self.is_known(mac))
                .then(|| summarise(self, mac, boot.as_ref(), &basis.medians, now_ms));
            let mut due_ms = boot.and_then(|boot| summary::next_change_ms(self, &boot, now_ms));
            match &node {
                Some(node)
                    if node.state == NodeState::Offline && now_ms < self.reconnected_ms() =>
                {
                    due_ms = Some(self.reconnected_ms());
                }
                Some(node) => changes.push((mac, node.state, node.causes())),
                None => {}
            }
            basis.due.extend(due_ms.map(|due_ms| (due_ms, mac)));
            let entry = node.as_ref().map(Entry::new).transpose()?;
            self.overview.index().put(mac, entry);
        }
        drop(self.store.run(move |database| {
            for (mac, state, detail) in changes {
                if nodes::set_announced(database, mac, state)? {
                    let (what, failure) = (state.name(), state.is_failure());
                    feed::add(
                        database,
                        &News {
                            kind: EventKind::State,
                            mac: Some(mac),
                            what,
                            detail: &detail,
                            failure,
                        },
                        now_ms,
                    )?;
                }
            }
            Ok(())
        }));
        Ok(())
    }
}
