//! The routes for a release's files.

use std::fmt::Display;
use std::sync::Arc;

use anyhow::Result;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_LENGTH;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use bytes::Bytes;
use rigboot_delivery::ranges;
use rigboot_formats::image::DeviceId;
use rigboot_formats::wire;
use rigboot_formats::{Hash, Mac};

use super::admission::Cargo;
use crate::Head;
use crate::fleet::Milestone;
use crate::http::{Failure, Peer};
use crate::store::boots;

/// `stage1` is the hash of the whole one, and `nic` is iPXE's `busid`.
pub fn small_stage1_path(stage1: impl Display, nic: &str) -> String {
    format!("/boot/v1/stage1/{stage1}/nic-{nic}")
}

pub fn routes() -> Router<Arc<Head>> {
    Router::new()
        .route(&wire::blob_path("{hash}"), get(blob))
        .route("/boot/v1/stage1/{stage1}/{nic}", get(small_stage1))
}

impl Head {
    pub fn open_released<T>(
        &self,
        hash: Hash,
        open: impl FnOnce(&std::path::Path) -> std::io::Result<T>,
    ) -> Result<T, Failure> {
        let open = || open(&self.artifacts.blob_path(hash)).ok();
        let file = self.releases.catalog().publishes(hash).then(open).flatten();
        file.ok_or_else(|| Failure::not_found(format!("file {}", hash.short())))
    }

    fn released_file(&self, hash: Hash) -> Result<Bytes, Failure> {
        self.open_released(hash, |path| self.blobs.open(path))
    }

    /// Whether a kernel of late was never heard of. iPXE may have named another card than the one
    /// that it used.
    pub(super) async fn needs_all_drivers(&self, mac: Mac) -> Result<bool> {
        let history = self.store.run(move |database| boots::of_node(database, mac)).await?;
        Ok(history.iter().any(|boot| boot.fell_silent_at(Milestone::FetchedSmallStage1)))
    }
}

async fn blob(
    State(head): State<Arc<Head>>,
    Extension(peer): Extension<Peer>,
    Path(hash): Path<Hash>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let (file, catalog) = (head.released_file(hash)?, head.releases.catalog());
    let images = || catalog.releases.values().map(|release| &release.contents.image);
    let cargo = if images().any(|image| image.kernel.hash == hash) {
        Some(Cargo::Kernel)
    } else if images().any(|image| image.stage1.hash == hash) {
        Some(Cargo::Stage1)
    } else {
        // Many nodes wait behind a seed.
        (!head.peers.is_seed(peer.remote, hash)).then_some(Cargo::RootOrPlugin)
    };
    Ok(ranges::answer(file.len() as u64, &headers).map(|part| {
        let milestone = (cargo == Some(Cargo::Stage1)).then_some(Milestone::FetchedStage1);
        let part = file.slice(part.start as usize..part.end as usize);
        head.send_in_turn(peer, vec![part], cargo, milestone)
    }))
}

async fn small_stage1(
    State(head): State<Arc<Head>>,
    Extension(peer): Extension<Peer>,
    Path((whole, nic)): Path<(Hash, String)>,
) -> Result<Response, Failure> {
    let catalog = head.releases.catalog();
    let mut images = catalog.releases.values().map(|release| &release.contents.image);
    let image = images.find(|image| image.stage1.hash == whole);
    let image = image.ok_or_else(|| Failure::not_found(format!("stage 1 {}", whole.short())))?;
    let blobs = image.stage1_for(pci_device(&nic));
    let is_whole = blobs == [image.stage1];
    let milestone = if is_whole { Milestone::FetchedStage1 } else { Milestone::FetchedSmallStage1 };
    let parts = blobs.into_iter().map(|blob| head.released_file(blob.hash));
    let parts = parts.collect::<Result<Vec<_>, _>>()?;
    let size: usize = parts.iter().map(Bytes::len).sum();
    let body = head.send_in_turn(peer, parts, Some(Cargo::Stage1), Some(milestone));
    Ok(([(CONTENT_LENGTH, size)], body).into_response())
}

/// iPXE gives the bus, where 1 is PCI, then vendor and device.
fn pci_device(nic: &str) -> Option<DeviceId> {
    nic.strip_prefix("nic-01-")?.replace('-', "").parse().ok()
}
