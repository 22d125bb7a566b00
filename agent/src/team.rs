//! Fetches the users and the storage from the head, and applies them.

use std::sync::Arc;

use anyhow::Result;
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::retry::Delays;
use rigboot_team::node::{TEAM_PATH, TeamSettings};
use tokio::sync::Notify;

use crate::{accounts, storage};

/// `changed` fires on each new link, and when the head says that the settings have changed.
pub async fn follow(head: Endpoint, changed: Arc<Notify>) {
    loop {
        changed.notified().await;
        let mut delays = Delays::default();
        let mut last_error = String::new();
        while let Err(error) = fetch_and_apply(&head).await {
            let message = format!("{error:#}");
            if message != last_error {
                eprintln!("cannot apply the users and the storage: {message}; trying again");
                last_error = message;
            }
            delays.wait().await;
        }
    }
}

async fn fetch_and_apply(head: &Endpoint) -> Result<()> {
    let TeamSettings { accounts, storage } = head.get(TEAM_PATH).await?;
    let applied = storage::apply(storage).await;
    accounts::apply(accounts).await.and(applied)
}
