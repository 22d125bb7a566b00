//! `/boot/v1`: what firmware and stage 1 fetch over plain HTTP. None of it is secret.

pub mod loaders;
mod script;

use std::net::SocketAddrV4;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use rigboot_formats::kernel_args::{HeadArgs, KernelArgs};
use rigboot_formats::release::SignedRelease;
use rigboot_formats::wire::{self, Event, Outcome, Report, ReportReply, Stage};
use rigboot_formats::{BootId, Hash, Mac};
use tower_http::services::ServeFile;

use crate::http::{Failure, Peer};
use crate::plan::Decision;
use crate::store::{self, boots};
use crate::{Head, unix_ms};

const SCRIPTS: &str = "/boot/v1/ipxe";
const LOADERS: &str = "/boot/v1/loaders";

pub fn script_url(head: SocketAddrV4, mac: &str) -> String {
    format!("http://{head}{SCRIPTS}/{mac}")
}

pub fn loader_url(head: SocketAddrV4, name: &str) -> String {
    format!("http://{head}{LOADERS}/{name}")
}

pub fn routes(head: Arc<Head>) -> Router {
    Router::new()
        .route(&format!("{SCRIPTS}/{{mac}}"), get(ipxe_script))
        .route(&format!("{LOADERS}/{{name}}"), get(loader))
        .route(&wire::blob_path("{hash}"), get(blob))
        .route(&wire::release_path("{id}"), get(release))
        .route(&wire::environment_path("{hash}"), get(environment))
        .route(&wire::early_report_path("{boot}"), post(early_report))
        .with_state(head)
}

type Shared = State<Arc<Head>>;

/// Here a boot takes its snapshot of release and configuration.
async fn ipxe_script(
    State(head): Shared,
    Extension(peer): Extension<Peer>,
    Path(mac): Path<Mac>,
) -> Result<String, Failure> {
    // The script leads to the node's host key, so only the holder of its address may ask.
    if head.store.run(move |database| store::leases::holder(database, peer.remote)).await?
        != Some(mac)
    {
        return Err(Failure(
            StatusCode::FORBIDDEN,
            format!("{} is not leased to {mac}", peer.remote),
        ));
    }
    let http = SocketAddrV4::new(peer.local, head.ports.http);
    let Decision { plan, release, environment, .. } = match head.decide(mac) {
        Ok(decision) => decision,
        Err(error) => {
            head.firmware_event(
                mac,
                Some(peer.remote),
                Event::new(Stage::Loader, Outcome::Failed, format!("{error:#}")),
            );
            return Ok(script::wait(http, mac));
        }
    };
    let snapshot = plan.clone();
    let boot = head.store.run(move |database| {
        let boot = boots::in_firmware(database, mac, Some(peer.remote), unix_ms())?;
        boots::set_plan(database, boot.number, &snapshot, &environment)?;
        Ok(boot)
    });
    let boot = boot.await?;
    head.record(
        &boot,
        Event::new(
            Stage::Loader,
            Outcome::Reached,
            format!("iPXE is loading release {}", plan.release),
        ),
    )
    .await?;
    let own = KernelArgs {
        head: Some(HeadArgs {
            http,
            tls_port: head.ports.tls,
            tls_pin: head.keys.tls_pin,
            signing_key: head.keys.public_key(),
            release: release.id,
            boot: boot.id,
        }),
        boot_mac: Some(mac),
        root_mode: Some(plan.root),
        zram_percent: plan.zram_percent,
        breaks: Vec::new(),
    };
    Ok(script::boot(
        http,
        mac,
        &release.contents.image,
        &format!("{own} {}", plan.kernel_args.join(" ")),
    ))
}

async fn loader(
    State(head): Shared,
    Extension(peer): Extension<Peer>,
    method: Method,
    Path(name): Path<String>,
) -> Result<Response, Failure> {
    let client = loaders::Client::at(&head, peer.local, peer.remote).await;
    let file = client
        .file(&name, name.as_bytes())
        .await
        .ok_or_else(|| Failure::not_found("such loader"))?;
    if method == Method::GET {
        client.fetched(&name, "HTTP");
    }
    let kind = if name.ends_with(".efi") { "application/efi" } else { "application/octet-stream" };
    Ok(([(CONTENT_TYPE, kind)], file).into_response())
}

async fn blob(
    State(head): Shared,
    Path(hash): Path<Hash>,
    request: Request,
) -> Result<Response, Failure> {
    if !head.releases.catalog().publishes(hash) {
        return Err(Failure::not_found(format!("file {}", hash.short())));
    }
    let mut file = ServeFile::new(head.artifacts.blob_path(hash)).with_buf_chunk_size(128 << 10);
    Ok(file.try_call(request).await.map_err(anyhow::Error::from)?.map(Body::new))
}

async fn release(
    State(head): Shared,
    Path(id): Path<Hash>,
) -> Result<Json<SignedRelease>, Failure> {
    let signed = head.releases.catalog().by_id(id).map(|release| release.signed.clone());
    signed.map(Json).ok_or_else(|| Failure::not_found(format!("release {}", id.short())))
}

async fn environment(State(head): Shared, Path(hash): Path<Hash>) -> Result<Vec<u8>, Failure> {
    let body = head.store.run(move |database| boots::environment(database, hash)).await?;
    body.ok_or_else(|| Failure::not_found("such environment"))
}

async fn early_report(
    State(head): Shared,
    Path(id): Path<BootId>,
    Json(report): Json<Report>,
) -> Result<Json<ReportReply>, Failure> {
    let boot = head.boot_by_id(id).await?;
    if boot.inventory.is_some() {
        return Err(Failure(
            StatusCode::FORBIDDEN,
            "this boot has registered, so its reports need its token".into(),
        ));
    }
    Ok(Json(head.take_report(&boot, report, Stage::Plugins).await?))
}
