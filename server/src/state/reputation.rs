//! Each node's track record in jobs and proofs, read from the database as it changes.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rigboot_formats::Mac;

use super::changes::ChangedNodes;
use crate::model::reputation::TrackRecord;
use crate::store::{Store, tallies};

/// Reading in small batches keeps a lease from waiting long behind one job of the database's.
const NODES_PER_READ: usize = 200;

pub struct Reputations {
    store: Store,
    changed: Arc<ChangedNodes>,
    by_node: Mutex<HashMap<Mac, TrackRecord>>,
}

impl Reputations {
    pub fn new(store: Store, changed: Arc<ChangedNodes>) -> Self {
        Self { store, changed, by_node: Mutex::default() }
    }

    pub fn of(&self, mac: Mac) -> TrackRecord {
        self.by_node.lock().get(&mac).cloned().unwrap_or_default()
    }

    pub async fn reload(&self, macs: &[Mac]) -> Result<()> {
        for batch in macs.chunks(NODES_PER_READ).map(<[Mac]>::to_vec) {
            let read = move |database: &_| {
                let record = |mac| Ok((mac, tallies::track_record(database, mac)?));
                batch.into_iter().map(record).collect::<Result<Vec<_>>>()
            };
            for (mac, record) in self.store.run(read).await? {
                let wrong_result = record.wrong_result.clone();
                let earlier = self.by_node.lock().insert(mac, record).unwrap_or_default();
                if earlier.wrong_result != wrong_result {
                    self.changed.mark(mac);
                }
            }
        }
        Ok(())
    }

    pub async fn pardon(&self, mac: Mac) -> Result<()> {
        let pardoned = self.store.run(move |database| tallies::pardon(database, mac)).await?;
        ensure!(pardoned, "no job has caught it");
        self.reload(&[mac]).await
    }
}
