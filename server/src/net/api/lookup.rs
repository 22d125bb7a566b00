//! Finds the node that a request names.

use std::sync::Arc;

use anyhow::Result;
use axum::Json;
use rigboot_api::NodeId;
use rigboot_formats::Mac;
use rigboot_formats::text::printable;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::net::http::HttpError;
use crate::state::live_config::LiveConfig;
use crate::state::nodes::Registry;
use crate::store::{Store, boots};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct NodePath {
    /// Its name or MAC.
    pub node: String,
}

/// The answer of a route that acts on one node.
pub type ActionResult = Result<Json<NodeId>, HttpError>;

pub fn unknown_node(node: &str) -> HttpError {
    HttpError::not_found(format!("node {}; see `rigboot node list`", printable(node, 80)))
}

pub struct NodeLookup {
    pub config: Arc<LiveConfig>,
    pub store: Store,
    pub registry: Arc<Registry>,
}

impl NodeLookup {
    /// Also takes a MAC that has never been seen.
    pub fn any(&self, node: &str) -> Result<Mac, HttpError> {
        self.config.get().nodes.find(node).ok_or_else(|| unknown_node(node))
    }

    /// Takes only a node that is listed, is approved, or has been seen.
    pub async fn existing(&self, node: &str) -> Result<Mac, HttpError> {
        let mac = self.any(node)?;
        let exists = self.registry.is_known(mac)
            || self.store.run(move |database| boots::latest(database, mac)).await?.is_some();
        exists.then_some(mac).ok_or_else(|| unknown_node(node))
    }

    pub fn id_of(&self, mac: Mac) -> Json<NodeId> {
        Json(NodeId { name: self.config.name_of(mac), mac })
    }

    /// Runs an action on an existing node. If the action fails, the status is 409.
    pub async fn act<F: Future<Output = Result<()>>>(
        &self,
        node: &str,
        action: impl FnOnce(Mac) -> F,
    ) -> ActionResult {
        let mac = self.existing(node).await?;
        action(mac).await.map_err(HttpError::conflict)?;
        Ok(self.id_of(mac))
    }
}
