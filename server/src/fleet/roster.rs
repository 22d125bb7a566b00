//! What DHCP, logs and peers must know of a node without waiting for the database.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use rigboot_formats::Mac;

use crate::config::{Network, Traits};
use crate::secrets::Audience;
use crate::store::boots::BootNumber;
use crate::store::{self, Store};
use crate::{Head, unix_ms};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Standing {
    pub approved: bool,
    /// It has fetched our iPXE, and that iPXE has not asked what to boot.
    pub ipxe_pending: bool,
}

/// Past it, machines that are not known leave no traits, so that forged MACs cannot fill the memory.
const MAX_TRAITS: usize = 200_000;

pub struct Roster {
    standings: Mutex<HashMap<Mac, Standing>>,
    traits: Mutex<HashMap<Mac, Arc<Traits>>>,
    /// Datagrams, peers and jobs' results say nothing of their sender but the address.
    addresses: Mutex<HashMap<Ipv4Addr, (Mac, BootNumber)>>,
}

impl Roster {
    pub async fn load(store: &Store) -> Result<Self> {
        let traits = store.run(store::nodes::all_traits).await?.into_iter();
        let boots = store.run(store::boots::latest_of_each_node).await?.into_iter();
        let addresses = boots.filter_map(|boot| Some((boot.address?, (boot.mac, boot.number))));
        Ok(Self {
            addresses: Mutex::new(addresses.collect()),
            standings: Mutex::new(store.run(store::nodes::standings).await?.into_iter().collect()),
            traits: Mutex::new(traits.map(|(mac, traits)| (mac, Arc::new(traits))).collect()),
        })
    }

    fn addresses(&self) -> MutexGuard<'_, HashMap<Ipv4Addr, (Mac, BootNumber)>> {
        self.addresses.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note_address(&self, address: Ipv4Addr, mac: Mac, boot: BootNumber) {
        self.addresses().insert(address, (mac, boot));
    }

    pub fn boot_at(&self, address: Ipv4Addr) -> Option<(Mac, BootNumber)> {
        self.addresses().get(&address).copied()
    }

    fn all_traits(&self) -> MutexGuard<'_, HashMap<Mac, Arc<Traits>>> {
        self.traits.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn traits(&self, mac: Mac) -> Arc<Traits> {
        self.all_traits().get(&mac).cloned().unwrap_or_default()
    }

    fn table(&self) -> MutexGuard<'_, HashMap<Mac, Standing>> {
        self.standings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn standing(&self, mac: Mac) -> Standing {
        self.table().get(&mac).copied().unwrap_or_default()
    }

    fn change(&self, mac: Mac, change: impl FnOnce(&mut Standing)) -> bool {
        let mut table = self.table();
        let before = table.remove(&mac).unwrap_or_default();
        let mut after = before;
        change(&mut after);
        if after != Standing::default() {
            table.insert(mac, after);
        }
        after != before
    }
}

impl Head {
    pub fn is_known(&self, mac: Mac) -> bool {
        self.config().nodes.get(mac).is_some() || self.roster.standing(mac).approved
    }

    pub fn admit(&self, mac: Mac, network: &Network) -> Result<()> {
        ensure!(
            !network.known_only || self.is_known(mac),
            "not a known machine; to boot it, run `rigboot node approve {mac}`"
        );
        Ok(())
    }

    pub fn note_traits(&self, mac: Mac, change: impl FnOnce(&mut Traits)) {
        let known = self.is_known(mac);
        // Held until the change is queued, so that the disk sees changes in the same order.
        let mut all = self.roster.all_traits();
        let before = all.get(&mac).cloned();
        let mut after = Traits::clone(&before.clone().unwrap_or_default());
        change(&mut after);
        if before.map_or(known || all.len() < MAX_TRAITS, |before| *before != after) {
            let after = Arc::new(after);
            all.insert(mac, after.clone());
            drop(
                self.store.run(move |database| {
                    store::nodes::set_traits(database, mac, &after, unix_ms())
                }),
            );
        }
    }

    pub fn set_ipxe_pending(&self, mac: Mac, pending: bool) {
        if self.roster.change(mac, |standing| standing.ipxe_pending = pending) {
            drop(
                self.store
                    .run(move |database| store::nodes::set_ipxe_pending(database, mac, pending)),
            );
        }
    }

    pub async fn approve(&self, mac: Mac) -> Result<()> {
        self.store.run(move |database| store::nodes::approve(database, mac, unix_ms())).await?;
        self.roster.change(mac, |standing| standing.approved = true);
        self.overview.touch(mac);
        Ok(())
    }

    /// Its lease stays, since the machine may still be using the address.
    pub async fn forget(&self, mac: Mac) -> Result<()> {
        ensure!(
            self.config().nodes.get(mac).is_none(),
            "rigboot.toml lists {mac}; remove its [[node]] entry first"
        );
        let forget = move |database: &_| {
            store::secrets::remove_all(database, &Audience::Node(mac))?;
            store::nodes::forget(database, mac)
        };
        self.change_secrets(forget).await?;
        self.let_go(mac);
        Ok(())
    }

    /// Gives a new mainboard the old one's identity and secrets, and frees the old one's address.
    pub async fn hand_over(&self, old: Mac, successor: Mac) -> Result<()> {
        ensure!(old != successor, "{old} cannot take over from itself");
        ensure!(
            self.links.answering(old).await.is_none(),
            "{old} is still running; switch it off first"
        );
        let hand_over = move |database: &_| {
            store::secrets::hand_over(database, &Audience::Node(old), &Audience::Node(successor))?;
            store::nodes::hand_over(database, old, successor, unix_ms())
        };
        self.change_secrets(hand_over).await?;
        self.let_go(old);
        self.dhcp.get().inspect(|dhcp| dhcp.end_lease(old));
        Ok(())
    }

    fn let_go(&self, mac: Mac) {
        self.roster.change(mac, |standing| *standing = Standing::default());
        self.roster.all_traits().remove(&mac);
        self.roster.addresses().retain(|_, (other, _)| *other != mac);
        self.links.close(mac);
        self.logs.forget(mac);
        self.overview.touch(mac);
    }
}
