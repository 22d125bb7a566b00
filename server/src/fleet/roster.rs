//! What DHCP must know of a node without waiting for the database.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use rigboot_formats::Mac;

use crate::config::Network;
use crate::store::{self, Store};
use crate::{Head, unix_ms};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Standing {
    pub approved: bool,
    /// It has fetched our iPXE, and that iPXE has not asked what to boot.
    pub ipxe_pending: bool,
}

pub struct Roster(Mutex<HashMap<Mac, Standing>>);

impl Roster {
    pub async fn load(store: &Store) -> Result<Self> {
        Ok(Self(Mutex::new(store.run(store::nodes::standings).await?.into_iter().collect())))
    }

    fn table(&self) -> MutexGuard<'_, HashMap<Mac, Standing>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn standing(&self, mac: Mac) -> Standing {
        self.table().get(&mac).copied().unwrap_or_default()
    }

    pub fn approved(&self) -> Vec<Mac> {
        self.table().iter().filter(|(_, standing)| standing.approved).map(|(mac, _)| *mac).collect()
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
        Ok(())
    }

    /// Its lease stays, since the machine may still be using the address.
    pub async fn forget(&self, mac: Mac) -> Result<()> {
        ensure!(
            self.config().nodes.get(mac).is_none(),
            "rigboot.toml lists {mac}; remove its [[node]] entry first"
        );
        self.store.run(move |database| store::nodes::forget(database, mac)).await?;
        self.roster.change(mac, |standing| *standing = Standing::default());
        self.links.close(mac);
        self.logs.forget(mac);
        Ok(())
    }
}
