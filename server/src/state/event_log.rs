//! The log of all that happens in the fleet, which the event stream and the webhook follow.

use std::sync::Arc;

use anyhow::Result;
use rigboot_api::FleetEvent;

use super::live_config::LiveConfig;
use crate::model::event::NewEvent;
use crate::store::{Store, event_log};

pub struct EventLog {
    pub config: Arc<LiveConfig>,
    pub store: Store,
}

impl EventLog {
    /// Queues the event, and does not wait for the disk.
    pub fn add(&self, event: NewEvent, now_ms: u64) {
        self.store.submit(move |database| event_log::add(database, &event, now_ms));
    }

    pub async fn last_id(&self) -> Result<u64> {
        self.store.run(event_log::last_id).await
    }

    /// Returns the events after `id`, with the names that their nodes have now.
    pub async fn after(&self, id: u64, limit: usize) -> Result<Vec<FleetEvent>> {
        let mut events =
            self.store.run(move |database| event_log::after(database, id, limit)).await?;
        let config = self.config.get();
        for event in &mut events {
            event.node = event.mac.map(|mac| config.nodes.name_of(mac));
        }
        Ok(events)
    }
}
