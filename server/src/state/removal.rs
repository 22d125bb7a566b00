//! Removes a machine from every part of the head's state.

use std::sync::Arc;

use anyhow::{Result, ensure};
use rigboot_formats::Mac;

use super::leases::Leases;
use super::links::Links;
use super::live_config::LiveConfig;
use super::logs::NodeLogs;
use super::nodes::Registry;
use super::secrets::Secrets;
use crate::clock::unix_ms;
use crate::model::secret::Audience;
use crate::store::{self, Store, strangers};

pub struct NodeRemoval {
    pub config: Arc<LiveConfig>,
    pub store: Store,
    pub registry: Arc<Registry>,
    pub secrets: Arc<Secrets>,
    pub leases: Arc<Leases>,
    pub links: Arc<Links>,
    pub logs: Arc<NodeLogs>,
}

impl NodeRemoval {
    /// The machine's lease stays, since the machine may still be using the address.
    pub async fn forget(&self, mac: Mac) -> Result<()> {
        ensure!(
            self.config.get().nodes.get(mac).is_none(),
            "rigboot.toml lists {mac}; remove its [[node]] entry first"
        );
        let forget = move |database: &_| {
            store::secrets::remove_all(database, &Audience::Node(mac))?;
            store::nodes::forget(database, mac)
        };
        self.secrets.change(forget).await?;
        self.drop_from_memory(&[mac]);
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
        self.secrets.change(hand_over).await?;
        self.drop_from_memory(&[old]);
        self.leases.end(old);
        Ok(())
    }

    /// Forgets the strangers that the head has no room for.
    pub async fn forget_surplus_strangers(&self) -> Result<()> {
        let registry = self.registry.clone();
        let is_stranger = move |mac| registry.is_stranger(mac);
        let check = is_stranger.clone();
        let surplus = self.store.run(move |database| strangers::surplus(database, check)).await?;
        for batch in surplus.chunks(strangers::MACHINES_PER_JOB) {
            let batch = Vec::from_iter(batch.iter().copied().filter(|&mac| is_stranger(mac)));
            let macs = batch.clone();
            self.store.run(move |database| strangers::forget(database, &macs)).await?;
            self.drop_from_memory(&batch);
        }
        self.store.run(store::event_log::prune).await
    }

    fn drop_from_memory(&self, macs: &[Mac]) {
        macs.iter().for_each(|&mac| self.links.close(mac));
        // The registry goes first, so that no further datagram can start a new log.
        self.registry.remove(&macs.iter().copied().collect());
        macs.iter().for_each(|&mac| self.logs.forget(mac));
    }
}
