//! The secret store. `booter::entitlement` decides which node gets which secret.

use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::RwLock;
use rigboot_formats::Name;
use rusqlite::Connection;

use crate::clock::unix_ms;
use crate::model::secret::{Audience, Secret, SecretSet};
use crate::store::{self, Store};

const MAX_SECRETS_PER_AUDIENCE: usize = 32;

pub struct Secrets {
    store: Store,
    derived_munge_key: [u8; 32],
    current: RwLock<Arc<SecretSet>>,
    /// This lock keeps two changes from publishing their snapshots in the wrong order.
    pub(super) changing: tokio::sync::Mutex<()>,
}

impl Secrets {
    pub async fn load(store: Store, derived_munge_key: [u8; 32]) -> Result<Self> {
        let set = SecretSet::new(store.run(store::secrets::all).await?, derived_munge_key);
        let current = Arc::new(set).into();
        Ok(Self { store, derived_munge_key, current, changing: Default::default() })
    }

    pub fn snapshot(&self) -> Arc<SecretSet> {
        self.current.read().clone()
    }

    pub async fn set(&self, audience: Audience, name: Name, value: Vec<u8>) -> Result<()> {
        let others = self.snapshot().of(&audience).iter().filter(|own| own.name != name).count();
        ensure!(
            others < MAX_SECRETS_PER_AUDIENCE,
            "{audience} has {others} secrets already; remove one"
        );
        self.change(move |database| {
            store::secrets::set(database, &audience, &name, &value, unix_ms())
        })
        .await
    }

    /// Returns whether there was such a secret.
    pub async fn remove(&self, audience: Audience, name: Name) -> Result<bool> {
        self.change(move |database| store::secrets::remove(database, &audience, &name)).await
    }

    /// Runs a job that may change the stored secrets, and publishes a new snapshot.
    pub(super) async fn change<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _changing = self.changing.lock().await;
        let (result, all) =
            self.store.run(|database| Ok((job(database)?, store::secrets::all(database)?))).await?;
        self.publish(all);
        Ok(result)
    }

    pub(super) fn publish(&self, all: Vec<Secret>) {
        *self.current.write() = Arc::new(SecretSet::new(all, self.derived_munge_key));
    }
}
