//! The head's side of peer delivery: it tells each node where to fetch from.
//!
//! None of this is stored. Nodes repeat all that matters, so a restarted head soon knows it again.

mod tracker;
mod trees;

use std::collections::HashSet;
use std::fs::File;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::Result;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use bytes::Bytes;
use rigboot_delivery::peers::{Finding, examine};
use rigboot_formats::peers::{self, Direction, Holdings, Progress, Source};
use rigboot_formats::{Blob, Hash};
use tracker::{Caller, Place, Tracker};
use trees::Trees;

use crate::Head;
use crate::http::{Failure, Peer};

#[derive(Default)]
pub struct Peers {
    tracker: Mutex<Tracker>,
    trees: Trees,
}

impl Peers {
    fn tracker(&self) -> MutexGuard<'_, Tracker> {
        self.tracker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What the node held went with its RAM.
    pub fn note_new_boot(&self, address: Ipv4Addr) {
        self.tracker().forget(address);
    }

    /// Whether other nodes get this blob through this one.
    pub fn is_seed(&self, address: Ipv4Addr, blob: Hash) -> bool {
        self.tracker().is_seed(address, blob)
    }
}

pub fn routes() -> Router<Arc<Head>> {
    Router::new()
        .route(peers::PROGRESS_PATH, post(progress))
        .route(peers::HOLDINGS_PATH, post(holdings))
        .route(&peers::tree_path("{hash}"), get(tree))
}

async fn tree(State(head): State<Arc<Head>>, Path(hash): Path<Hash>) -> Result<Bytes, Failure> {
    Ok(head.peers.trees.get(hash, head.open_released(hash, |path| File::open(path))?).await?)
}

async fn progress(
    State(head): State<Arc<Head>>,
    Extension(peer): Extension<Peer>,
    Json(progress): Json<Progress>,
) -> Result<Json<Direction>, Failure> {
    let caller = head.caller(peer.remote, progress.port)?;
    let blob = head.shared_blobs().find(|blob| blob.hash == progress.blob);
    let blob = blob.ok_or_else(|| Failure::not_found(format!("file {}", progress.blob.short())))?;
    let (source, suspect) = head.peers.tracker().progress(caller, blob, progress, Instant::now());
    if let Some(suspect) = suspect {
        tokio::spawn(head.clone().look_into(suspect, blob, progress.offset));
    }
    let node = match source {
        Source::Head => None,
        Source::Node(address) => head.roster.boot_at(*address.ip()),
    };
    Ok(Json(Direction { source, name: node.map(|(mac, _)| head.config().nodes.name_of(mac)) }))
}

async fn holdings(
    State(head): State<Arc<Head>>,
    Extension(peer): Extension<Peer>,
    Json(holdings): Json<Holdings>,
) -> Result<Json<()>, Failure> {
    let caller = head.caller(peer.remote, holdings.port)?;
    let claimed: HashSet<Hash> = holdings.blobs.into_iter().collect();
    let blobs = head.shared_blobs().map(|blob| blob.hash).filter(|hash| claimed.contains(hash));
    head.peers.tracker().holdings(caller, blobs.collect(), Instant::now());
    Ok(Json(()))
}

impl Head {
    fn shared_blobs(&self) -> impl Iterator<Item = Blob> {
        let catalog = self.releases.catalog();
        let releases = catalog.releases.values().rev();
        Vec::from_iter(releases.flat_map(|release| release.contents.shared_blobs())).into_iter()
    }

    /// A node speaks for the address that it calls from, and for no other.
    fn caller(&self, address: Ipv4Addr, port: u16) -> Result<Caller, Failure> {
        let config = self.config();
        if !config.peers.enabled {
            return Err(Failure(StatusCode::FORBIDDEN, "peer delivery is off".into()));
        }
        // Else any user of a node could have the head examine a server of that user's own.
        if port != self.ports.peers {
            return Err(Failure(StatusCode::FORBIDDEN, "nodes serve on another port".into()));
        }
        let ((mac, _), network) = (self.roster.boot_at(address).zip(config.network_of(address)))
            .ok_or_else(|| {
                Failure(StatusCode::FORBIDDEN, format!("no node booted at {address}"))
            })?;
        let listed = config.nodes.get(mac).and_then(|node| node.switch.clone());
        let switch = listed.or_else(|| self.roster.traits(mac).relay_switch.clone());
        let place = Place { subnet: network.subnet, routed: network.router.is_some(), switch };
        let upload_limit = config.peers.upload_bytes_per_second();
        Ok(Caller { address: SocketAddrV4::new(address, port), place, upload_limit })
    }

    /// Only what the head has seen for itself counts against a node.
    async fn look_into(
        self: Arc<Self>,
        suspect: SocketAddrV4,
        blob: Blob,
        offset: u64,
    ) -> Result<()> {
        let finding = examine(suspect, blob, offset).await;
        self.peers.tracker().examined(*suspect.ip(), finding);
        if let (Finding::WrongBytes, Some((_, number))) =
            (finding, self.roster.boot_at(*suspect.ip()))
        {
            let detail = format!(
                "served wrong bytes of file {}, also to the head, and is no longer used as a source; is its RAM faulty?",
                blob.hash.short()
            );
            self.note(number, detail).await?;
        }
        Ok(())
    }
}
