//! The node registry: what DHCP, logs and peers must know of a node without waiting for the
//! database.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rigboot_formats::Mac;

use super::changes::ChangedNodes;
use super::live_config::LiveConfig;
use crate::clock::unix_ms;
use crate::config::{Network, NodeAttributes};
use crate::model::boot::BootKey;
use crate::model::node::NodeFlags;
use crate::store::{self, Store};

/// Past this limit no attributes are kept for unknown machines, so forged MACs cannot fill the memory.
const MAX_ATTRIBUTES: usize = 200_000;

pub struct Registry {
    config: Arc<LiveConfig>,
    store: Store,
    changed: Arc<ChangedNodes>,
    flags: Mutex<HashMap<Mac, NodeFlags>>,
    attributes: Mutex<HashMap<Mac, Arc<NodeAttributes>>>,
    /// Datagrams, peers and the results of jobs identify their sender only by its address.
    boots_by_address: Mutex<HashMap<Ipv4Addr, BootKey>>,
}

impl Registry {
    pub async fn load(
        config: Arc<LiveConfig>,
        store: Store,
        changed: Arc<ChangedNodes>,
    ) -> Result<Self> {
        let flags = store.run(store::nodes::flags).await?.into_iter();
        let attributes = store.run(store::nodes::all_attributes).await?.into_iter();
        let boots = store.run(store::boots::latest_of_each_node).await?.into_iter();
        let boots = boots.filter_map(|boot| Some((boot.address?, boot.key())));
        Ok(Self {
            config,
            store,
            changed,
            flags: Mutex::new(flags.collect()),
            attributes: Mutex::new(
                attributes.map(|(mac, attributes)| (mac, Arc::new(attributes))).collect(),
            ),
            boots_by_address: Mutex::new(boots.collect()),
        })
    }

    pub fn note_address(&self, address: Ipv4Addr, boot: BootKey) {
        self.boots_by_address.lock().insert(address, boot);
    }

    pub fn boot_at(&self, address: Ipv4Addr) -> Option<BootKey> {
        self.boots_by_address.lock().get(&address).copied()
    }

    pub fn attributes(&self, mac: Mac) -> Arc<NodeAttributes> {
        self.attributes.lock().get(&mac).cloned().unwrap_or_default()
    }

    pub fn update_attributes(&self, mac: Mac, change: impl FnOnce(&mut NodeAttributes)) {
        let known = self.is_known(mac);
        // The lock is held until the write is queued, so the disk sees changes in the same order.
        let mut all = self.attributes.lock();
        let before = all.get(&mac).cloned();
        let mut after = before.as_deref().cloned().unwrap_or_default();
        change(&mut after);
        if before.map_or(known || all.len() < MAX_ATTRIBUTES, |before| *before != after) {
            let after = Arc::new(after);
            all.insert(mac, after.clone());
            self.store.submit(move |database| {
                store::nodes::set_attributes(database, mac, &after, unix_ms())
            });
        }
    }

    pub fn flags(&self, mac: Mac) -> NodeFlags {
        self.flags.lock().get(&mac).copied().unwrap_or_default()
    }

    /// Returns whether the flags have changed.
    fn update_flags(&self, mac: Mac, change: impl FnOnce(&mut NodeFlags)) -> bool {
        let mut all = self.flags.lock();
        let before = all.remove(&mac).unwrap_or_default();
        let mut after = before;
        change(&mut after);
        if after != NodeFlags::default() {
            all.insert(mac, after);
        }
        after != before
    }

    pub fn set_ipxe_pending(&self, mac: Mac, pending: bool) {
        if self.update_flags(mac, |flags| flags.ipxe_pending = pending) {
            self.store
                .submit(move |database| store::nodes::set_ipxe_pending(database, mac, pending));
        }
    }

    pub async fn approve(&self, mac: Mac) -> Result<()> {
        self.store.run(move |database| store::nodes::approve(database, mac, unix_ms())).await?;
        self.update_flags(mac, |flags| flags.approved = true);
        self.changed.mark(mac);
        Ok(())
    }

    /// Says whether the node is listed in the configuration, or approved.
    pub fn is_known(&self, mac: Mac) -> bool {
        self.config.get().nodes.get(mac).is_some() || self.flags(mac).approved
    }

    pub fn require_allowed_on(&self, mac: Mac, network: &Network) -> Result<()> {
        ensure!(
            !network.known_only || self.is_known(mac),
            "not a known machine; to boot it, run `rigboot node approve {mac}`"
        );
        Ok(())
    }

    /// Drops the node from memory, once its rows have been deleted.
    pub(super) fn remove(&self, mac: Mac) {
        self.flags.lock().remove(&mac);
        self.attributes.lock().remove(&mac);
        self.boots_by_address.lock().retain(|_, boot| boot.mac != mac);
        self.changed.mark(mac);
    }
}
