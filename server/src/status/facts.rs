//! Gathers everything that a node's summary depends on.

use std::sync::Arc;

use anyhow::Result;
use rigboot_formats::Mac;
use rusqlite::Connection;

use crate::booter::{BootInputs, Booter};
use crate::model::boot::Boot;
use crate::state::links::Links;
use crate::state::reputation::Reputations;
use crate::state::volumes::Volumes;
use crate::store::boots;

pub struct StatusFacts {
    pub inputs: BootInputs,
    /// This is the boot whose agent is connected, or else the latest boot.
    pub boot: Option<Boot>,
    pub online: bool,
    /// This describes a wrong result that the node returned in a job, unless that is pardoned.
    pub wrong_result: Option<String>,
    /// This describes a read of a volume that has waited for long.
    pub volume_wait: Option<String>,
    /// The agent reports these, such as a lost mount.
    pub problems: Vec<String>,
}

#[derive(Clone)]
pub struct FactReader {
    pub booter: Arc<Booter>,
    pub links: Arc<Links>,
    pub reputations: Arc<Reputations>,
    pub volumes: Arc<Volumes>,
}

impl FactReader {
    pub(super) fn read(&self, database: &Connection, mac: Mac) -> Result<StatusFacts> {
        let connected = self.links.connected(mac);
        Ok(StatusFacts {
            inputs: self.booter.inputs(mac),
            boot: boots::current(database, mac, connected)?,
            online: connected.is_some(),
            wrong_result: self.reputations.of(mac).wrong_result,
            volume_wait: self.volumes.nodes.lock().get(mac).and_then(|node| node.waiting.clone()),
            problems: self.links.problems(mac),
        })
    }
}
