//! Fetches the users and the storage from the head, and applies them.

use std::sync::Arc;

use anyhow::Result;
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::retry::Delays;
use rigboot_formats::QuietLog;
use rigboot_team::node::{TEAM_PATH, TeamSettings};
use tokio::sync::Notify;

use crate::{accounts, storage};

/// `changed` fires on each new link, and when the head says that the settings have changed.
pub async fn follow(head: Endpoint, changed: Arc<Notify>) {
    loop {
        changed.notified().await;
        let mut delays = Delays::default();
        let mut log = QuietLog::default();
        while let Err(error) = fetch_and_apply(&head).await {
            log.say(format!("cannot apply the users and the storage: {error:#}; trying again"));
            delays.wait().await;
        }
    }
}

async fn fetch_and_apply(head: &Endpoint) -> Result<()> {
    let TeamSettings { accounts, storage } = head.get(TEAM_PATH).await?;
    let applied = storage::apply(storage).await;
    accounts::apply(accounts).await.and(applied)
}
