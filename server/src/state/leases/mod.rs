//! The DHCP leases, in memory and on disk.

mod table;

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rigboot_formats::Mac;
pub use table::LeaseTable;

use crate::config::Config;
use crate::model::lease::Lease;
use crate::store::{self, Store};

pub struct Leases {
    store: Store,
    /// The table is paired with the configuration that it was last used with.
    table: Mutex<(LeaseTable, Arc<Config>)>,
}

impl Leases {
    pub async fn load(store: Store, config: Arc<Config>) -> Result<Self> {
        let mut table = LeaseTable::default();
        for lease in store.run(store::leases::all).await? {
            table.acknowledge(lease);
        }
        Ok(Self { store, table: Mutex::new((table, config)) })
    }

    /// Hold the guard until the change has been passed to [`Self::save`], [`Self::save_later`] or
    /// [`Self::delete_later`], so that the disk sees changes in the same order as the table.
    pub fn lock(&self, config: &Arc<Config>) -> MappedMutexGuard<'_, LeaseTable> {
        MutexGuard::map(self.table.lock(), |(table, last_config)| {
            if !Arc::ptr_eq(last_config, config) {
                *last_config = config.clone();
                table.restart_search();
            }
            table
        })
    }

    /// Queues the write at once. The future ends when the lease is on disk.
    pub fn save(&self, lease: Lease) -> impl Future<Output = Result<()>> + use<> {
        self.store.run(move |database| store::leases::save(database, lease))
    }

    pub fn save_later(&self, lease: Lease) {
        self.store.submit(move |database| store::leases::save(database, lease));
    }

    pub fn delete_later(&self, mac: Mac) {
        self.store.submit(move |database| store::leases::remove(database, mac));
    }

    /// Asks the database, which also has the addresses that the head saw as a proxy.
    pub async fn holder(&self, address: Ipv4Addr) -> Result<Option<Mac>> {
        self.store.run(move |database| store::leases::holder(database, address)).await
    }

    /// Frees the address of a machine that is gone for good.
    pub fn end(&self, mac: Mac) {
        let (table, _) = &mut *self.table.lock();
        if let Some(address) = table.address_of(mac) {
            let lease = Lease { mac, address, expires: 0 };
            table.acknowledge(lease);
            self.save_later(lease);
        }
    }
}
