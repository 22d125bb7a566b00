//! Tells the head's services and the nodes when the users or their storage change, and says which
//! nodes may mount the homes.

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rigboot_formats::Mac;
use rigboot_team::ServiceDirectory;
use rigboot_team::accounts::Accounts;
use rigboot_team::storage::NodeStorage;

use super::task::{Task, USUAL_PERIOD};
use crate::booter::entitlement::gets_accounts;
use crate::booter::{Booter, team};
use crate::clock::{Now, count_from};
use crate::state::accounts::UserAccounts;
use crate::state::links::Links;
use crate::state::nodes::Registry;
use crate::status::cache::StatusCache;
use crate::status::cached_node::CachedNode;

/// A node keeps the homes this long without a link, so that its jobs outlast a short outage and can
/// save their files at a shutdown. After that, another machine may have its address.
const HOMES_OUTLAST_LINK_MS: u64 = 600_000;

pub struct TeamSync {
    pub services: ServiceDirectory,
    pub accounts: Arc<UserAccounts>,
    pub booter: Arc<Booter>,
    pub registry: Arc<Registry>,
    pub links: Arc<Links>,
    pub status: Arc<StatusCache>,
    pub done: ToldSoFar,
}

/// What earlier ticks have dealt with.
#[derive(Default)]
pub struct ToldSoFar {
    accounts: Arc<Accounts>,
    published: Option<(Arc<Accounts>, BTreeSet<Ipv4Addr>)>,
    nodes: HashMap<Mac, ToldNode>,
}

struct ToldNode {
    /// The cache replaces this whenever the node or the configuration changes.
    status: Arc<CachedNode>,
    gets_accounts: bool,
    storage: NodeStorage,
    /// The node has had no link since this time.
    away_since_ms: Option<u64>,
}

impl ToldNode {
    fn homes_address(&self, now_ms: u64) -> Option<Ipv4Addr> {
        let is_gone = self
            .away_since_ms
            .is_some_and(|since| now_ms > count_from(since, now_ms) + HOMES_OUTLAST_LINK_MS);
        self.status.address.filter(|_| self.storage.homes && self.status.is_registered && !is_gone)
    }
}

impl Task for TeamSync {
    const PURPOSE: &str = "pass the users on to the head's services and the nodes";

    async fn tick(&mut self, now: Now) -> Result<Duration> {
        self.accounts.refresh().await?;
        let accounts = self.accounts.get();
        // Right after a start the cache is empty, and all nodes would lose their homes.
        self.status.refresh(now).await?;
        let have_changed = !Arc::ptr_eq(&accounts, &self.done.accounts);
        let mut before = std::mem::take(&mut self.done.nodes);
        for node in self.status.all() {
            let told = match before.remove(&node.mac) {
                Some(told) if Arc::ptr_eq(&told.status, &node) && !have_changed => told,
                told => self.tell(node, told, have_changed, now.unix_ms),
            };
            self.done.nodes.insert(told.status.mac, told);
        }
        if self.done.published.is_none() {
            self.carry_over_absences();
        }
        self.done.accounts = accounts;
        self.publish(now.unix_ms)?;
        Ok(USUAL_PERIOD)
    }
}

impl TeamSync {
    fn tell(
        &self,
        status: Arc<CachedNode>,
        before: Option<ToldNode>,
        accounts_have_changed: bool,
        now_ms: u64,
    ) -> ToldNode {
        let inputs = self.booter.inputs(status.mac);
        let (gets_accounts, storage) =
            (gets_accounts(&inputs), team::storage(&inputs, status.booted_group.as_ref()));
        let is_the_same = before.as_ref().is_some_and(|before| {
            before.gets_accounts == gets_accounts && before.storage == storage
        });
        let follows = team::is_followed_by(&inputs, status.release);
        if follows && (!is_the_same || accounts_have_changed) {
            self.links.note_team_change(status.mac);
        }
        let away_since_ms = before.and_then(|before| before.away_since_ms).unwrap_or(now_ms);
        let away_since_ms = (!status.online).then_some(away_since_ms);
        ToldNode { status, gets_accounts, storage, away_since_ms }
    }

    /// A node that had lost the homes before the head's start gets them back only with a link.
    fn carry_over_absences(&mut self) {
        let served = self.services.nfs_clients().unwrap_or_default();
        for node in self.done.nodes.values_mut() {
            if node.status.address.is_none_or(|address| !served.contains(&address)) {
                node.away_since_ms = node.away_since_ms.and(Some(0));
            }
        }
    }

    fn publish(&mut self, now_ms: u64) -> Result<()> {
        let client = |(mac, node): (&Mac, &ToldNode)| {
            let address = node.homes_address(now_ms)?;
            (self.registry.boot_at(address)?.mac == *mac).then_some(address)
        };
        let clients = BTreeSet::from_iter(self.done.nodes.iter().filter_map(client));
        let accounts = self.done.accounts.clone();
        let earlier = self.done.published.as_ref();
        if earlier.is_none_or(|(old, _)| !Arc::ptr_eq(old, &accounts)) {
            self.services.put_accounts(&accounts)?;
        }
        if earlier.is_none_or(|(_, old)| *old != clients) {
            self.services.put_nfs_clients(&clients)?;
        }
        self.done.published = Some((accounts, clients));
        Ok(())
    }
}
