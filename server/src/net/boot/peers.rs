//! The routes of peer delivery, which tell each node where to fetch from.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use bytes::Bytes;
use rigboot_delivery::peers::{ProbeResult, probe};
use rigboot_formats::peers::{self, BlobSource, FetchProgress, Holdings, ProgressReply};
use rigboot_formats::{Blob, Hash};

use crate::net::http::{Endpoints, HttpError};
use crate::state::boots::Boots;
use crate::state::live_config::LiveConfig;
use crate::state::nodes::Registry;
use crate::state::peers::{CallingPeer, Location, Peers};
use crate::state::releases::Releases;

pub struct PeerRoutes {
    pub config: Arc<LiveConfig>,
    pub registry: Arc<Registry>,
    pub boots: Arc<Boots>,
    pub releases: Arc<Releases>,
    pub peers: Arc<Peers>,
}

impl PeerRoutes {
    pub fn into_router(self) -> Router {
        Router::new()
            .route(peers::PROGRESS_PATH, post(progress))
            .route(peers::HOLDINGS_PATH, post(holdings))
            .route(&peers::tree_path("{hash}"), get(tree))
            .with_state(Arc::new(self))
    }

    fn shared_blobs(&self) -> Vec<Blob> {
        let catalog = self.releases.catalog();
        catalog.releases.values().rev().flat_map(|own| own.contents.shared_blobs()).collect()
    }

    /// A node speaks for the address that it calls from, and for no other.
    fn caller(&self, address: Ipv4Addr, port: u16) -> Result<CallingPeer, HttpError> {
        let config = self.config.get();
        if !config.peers.enabled {
            return Err(HttpError::forbidden("peer delivery is off"));
        }
        // Otherwise any user of a node could have the head probe a server of that user's own.
        if port != config.ports.peers {
            return Err(HttpError::forbidden("nodes serve on another port"));
        }
        let boot = self.registry.boot_at(address);
        let location = (boot
            .and_then(|boot| Location::of(&config, &self.registry, boot.mac, address)))
        .ok_or_else(|| HttpError::forbidden(format!("no node booted at {address}")))?;
        let upload_limit = config.peers.upload_bytes_per_second();
        Ok(CallingPeer { address: SocketAddrV4::new(address, port), location, upload_limit })
    }

    /// Fetches a piece from a node that another has reported. Only what the head has seen for
    /// itself counts against a node.
    async fn probe(self: Arc<Self>, suspect: SocketAddrV4, blob: Blob, offset: u64) -> Result<()> {
        let result = probe(suspect, blob, offset).await;
        self.peers.tracker.lock().examined(*suspect.ip(), result);
        if let (ProbeResult::WrongBytes, Some(boot)) =
            (result, self.registry.boot_at(*suspect.ip()))
        {
            let detail = format!(
                "served wrong bytes of file {}, also to the head, and is no longer used as a source; is its RAM faulty?",
                blob.hash.short()
            );
            self.boots.note(boot, detail).await?;
        }
        Ok(())
    }
}

async fn tree(
    State(routes): State<Arc<PeerRoutes>>,
    Path(hash): Path<Hash>,
) -> Result<Bytes, HttpError> {
    let file = routes.releases.open_released(hash).await?;
    let file = file.ok_or_else(|| HttpError::no_such_file(hash))?;
    Ok(routes.peers.trees.get(hash, file).await?)
}

async fn progress(
    State(routes): State<Arc<PeerRoutes>>,
    Extension(ends): Extension<Endpoints>,
    Json(progress): Json<FetchProgress>,
) -> Result<Json<ProgressReply>, HttpError> {
    let caller = routes.caller(ends.remote, progress.port)?;
    let blob = routes.shared_blobs().into_iter().find(|blob| blob.hash == progress.blob);
    let blob = blob.ok_or_else(|| HttpError::no_such_file(progress.blob))?;
    let (source, suspect) =
        routes.peers.tracker.lock().progress(caller, blob, progress, Instant::now());
    if let Some(suspect) = suspect {
        tokio::spawn(routes.clone().probe(suspect, blob, progress.offset));
    }
    let boot = match source {
        BlobSource::Head => None,
        BlobSource::Node(address) => routes.registry.boot_at(*address.ip()),
    };
    Ok(Json(ProgressReply { source, name: boot.map(|boot| routes.config.name_of(boot.mac)) }))
}

async fn holdings(
    State(routes): State<Arc<PeerRoutes>>,
    Extension(ends): Extension<Endpoints>,
    Json(holdings): Json<Holdings>,
) -> Result<Json<()>, HttpError> {
    let caller = routes.caller(ends.remote, holdings.port)?;
    let claimed: HashSet<Hash> = holdings.blobs.into_iter().collect();
    let shared = routes.shared_blobs().into_iter().map(|blob| blob.hash);
    let held = shared.filter(|hash| claimed.contains(hash)).collect();
    routes.peers.tracker.lock().holdings(caller, held, Instant::now());
    Ok(Json(()))
}
