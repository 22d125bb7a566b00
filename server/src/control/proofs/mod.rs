//! Proves the nodes' hardware.
//!
//! A proof is timed from the arrival of each message, so no periodic task runs it. Each agent's
//! link drives a [`validator::Validator`] of its own, and all validators share one [`Proofs`].

mod schedule;
pub mod validator;
mod workers;

use std::sync::Arc;

use anyhow::{Context, Result};
use rigboot_api::ProofRequest;
use rigboot_formats::Mac;
use rigboot_formats::pci::PciDevice;
use rusqlite::Connection;
use tokio::sync::Semaphore;

use crate::booter::Booter;
use crate::model::hardware::Hardware;
use crate::state::boots::Boots;
use crate::state::drains::Drains;
use crate::state::links::Links;
use crate::state::live_config::LiveConfig;
use crate::store::{Store, boots, nodes};

pub struct Proofs {
    pub config: Arc<LiveConfig>,
    pub store: Store,
    pub booter: Arc<Booter>,
    pub boots: Arc<Boots>,
    pub links: Arc<Links>,
    pub drains: Arc<Drains>,
    /// A proof holds one of these permits, of which there are `proof.concurrency`.
    pub permits: Arc<Semaphore>,
}

impl Proofs {
    pub async fn request(&self, mac: Mac, request: ProofRequest) -> Result<()> {
        self.links.request_proof(mac, request).await.context("it is not connected")
    }

    /// Changes the GPUs that are expected of a node. A connected node is then proved again.
    pub async fn change_expected_hardware(
        &self,
        mac: Mac,
        edit: impl FnOnce(&mut Hardware, &[PciDevice]) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let change = move |database: &Connection| {
            let inventory = boots::of_node(database, mac)?
                .into_iter()
                .find_map(|boot| boot.inventory)
                .context("it has never booted")?;
            nodes::change_hardware(database, mac, |hardware| edit(hardware, &inventory.pci))
        };
        self.store.run(change).await?;
        self.links.request_proof(mac, ProofRequest::default()).await;
        Ok(())
    }
}
