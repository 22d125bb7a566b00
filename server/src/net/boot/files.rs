//! The routes for a release and its files.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_LENGTH;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use bytes::Bytes;
use rigboot_delivery::ranges;
use rigboot_formats::image::{CpuSignature, DeviceId};
use rigboot_formats::release::SignedRelease;
use rigboot_formats::{Hash, wire};
use serde::Deserialize;

use super::admission::FileKind;
use super::sender::FileSender;
use crate::model::boot::Milestone;
use crate::net::http::{Endpoints, HttpError};
use crate::state::peers::Peers;
use crate::state::releases::Releases;

pub struct FileRoutes {
    pub releases: Arc<Releases>,
    pub peers: Arc<Peers>,
    pub sender: FileSender,
}

impl FileRoutes {
    pub fn into_router(self) -> Router {
        Router::new()
            .route(&wire::release_path("{id}"), get(release))
            .route(&wire::blob_path("{hash}"), get(blob))
            .route("/boot/v1/stage1/{stage1}/{nic}", get(stage1))
            .with_state(Arc::new(self))
    }

    async fn file(&self, hash: Hash) -> Result<Bytes, HttpError> {
        self.releases.map_released(hash).await?.ok_or_else(|| HttpError::no_such_file(hash))
    }
}

async fn release(
    State(routes): State<Arc<FileRoutes>>,
    Path(id): Path<Hash>,
) -> Result<Json<SignedRelease>, HttpError> {
    let signed = routes.releases.catalog().by_id(id).map(|release| release.signed.clone());
    signed.map(Json).ok_or_else(|| HttpError::not_found(format!("release {}", id.short())))
}

async fn blob(
    State(routes): State<Arc<FileRoutes>>,
    Extension(ends): Extension<Endpoints>,
    Path(hash): Path<Hash>,
    headers: HeaderMap,
) -> Result<Response, HttpError> {
    let file = routes.file(hash).await?;
    let catalog = routes.releases.catalog();
    let queue_as = if catalog.images().any(|image| image.kernel.hash == hash) {
        Some(FileKind::Kernel)
    } else if catalog.images().any(|image| image.stage1.hash == hash) {
        Some(FileKind::Stage1)
    } else {
        // A seed is not queued, because many nodes wait behind it.
        (!routes.peers.tracker.lock().is_seed(ends.remote, hash)).then_some(FileKind::RootOrPlugin)
    };
    let milestone = (queue_as == Some(FileKind::Stage1)).then_some(Milestone::FetchedStage1);
    Ok(ranges::answer(file.len() as u64, &headers).map(|part| {
        let part = file.slice(part.start as usize..part.end as usize);
        routes.sender.send(ends, vec![part], queue_as, milestone)
    }))
}

#[derive(Deserialize)]
struct Stage1Query {
    /// This is the CPU's signature, in hexadecimal.
    cpu: Option<String>,
}

/// Joins the CPU's microcode, which the kernel looks for at the very start, and stage 1's parts.
async fn stage1(
    State(routes): State<Arc<FileRoutes>>,
    Extension(ends): Extension<Endpoints>,
    Path((whole, nic)): Path<(Hash, String)>,
    Query(Stage1Query { cpu }): Query<Stage1Query>,
) -> Result<Response, HttpError> {
    let catalog = routes.releases.catalog();
    let image = catalog.images().find(|image| image.stage1.hash == whole);
    let image = image.ok_or_else(|| HttpError::not_found(format!("stage 1 {}", whole.short())))?;
    let blobs = image.stage1_for(pci_device(&nic));
    let is_whole = blobs == [image.stage1];
    let milestone = if is_whole { Milestone::FetchedStage1 } else { Milestone::FetchedSmallStage1 };
    let cpu = cpu.and_then(|cpu| u32::from_str_radix(&cpu, 16).ok()).map(CpuSignature);
    let mut parts = Vec::new();
    // A node can boot without new microcode.
    if let Some((bundle, cpu)) = image.microcode.zip(cpu)
        && let Ok(bundle) = routes.file(bundle.hash).await
    {
        parts.extend(microcode_for(cpu, &bundle));
    }
    for blob in blobs {
        parts.push(routes.file(blob.hash).await?);
    }
    let size: usize = parts.iter().map(Bytes::len).sum();
    let body = routes.sender.send(ends, parts, Some(FileKind::Stage1), Some(milestone));
    Ok(([(CONTENT_LENGTH, size)], body).into_response())
}

fn microcode_for(cpu: CpuSignature, bundle: &Bytes) -> Option<Bytes> {
    cpu.microcode_names().iter().find_map(|name| {
        let mut archive = tar::Archive::new(std::io::Cursor::new(bundle));
        let mut members = archive.entries_with_seek().ok()?.flatten();
        let member = members.find(|member| *member.path_bytes() == *name.as_bytes())?;
        let start = usize::try_from(member.raw_file_position()).ok()?;
        Some(bundle.slice_ref(bundle.get(start..)?.get(..member.size().try_into().ok()?)?))
    })
}

/// iPXE gives the type of the bus, where 1 is PCI, and then the vendor and the device.
fn pci_device(nic: &str) -> Option<DeviceId> {
    nic.strip_prefix("nic-01-")?.replace('-', "").parse().ok()
}
