//! The set of nodes that have changed since the status cache last looked.

use std::collections::HashSet;

use anyhow::Result;
use parking_lot::Mutex;
use rigboot_formats::Mac;

use crate::store::{self, Store};

pub struct ChangedNodes {
    store: Store,
    marked: Mutex<HashSet<Mac>>,
}

impl ChangedNodes {
    pub fn new(store: Store) -> Self {
        Self { store, marked: Mutex::default() }
    }

    /// Notes a change that the database does not see. Its triggers note all others.
    pub fn mark(&self, mac: Mac) {
        self.marked.lock().insert(mac);
    }

    /// Returns every node that has changed since the last call.
    pub async fn take(&self) -> Result<HashSet<Mac>> {
        let stored = self.store.run(store::changes::take).await?;
        let mut changed = std::mem::take(&mut *self.marked.lock());
        changed.extend(stored);
        Ok(changed)
    }
}
