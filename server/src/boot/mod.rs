//! `/boot/v1`: what firmware and stage 1 fetch over plain HTTP. None of it is secret.

mod admission;
pub mod blobs;
mod files;
pub mod loaders;
mod script;
pub mod turns;

use std::fmt::Display;
use std::net::SocketAddrV4;
use std::sync::Arc;

use anyhow::Result;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use rigboot_formats::kernel_args::{HeadArgs, KernelArgs};
use rigboot_formats::release::SignedRelease;
use rigboot_formats::text::printable;
use rigboot_formats::wire::{self, Event, Outcome, Report, ReportReply, Stage};
use rigboot_formats::{BootId, Hash, Mac};
use script::Dialect;

use crate::Head;
use crate::config::Network;
use crate::http::{Failure, Peer};
use crate::plan::Decision;
use crate::store::boots;

const LOADERS: &str = "/boot/v1/loaders";

fn script_path(dialect: &str, mac: &str) -> String {
    format!("/boot/v1/scripts/{dialect}/{mac}")
}

fn loader_error_path(boot: impl Display, number: &str) -> String {
    format!("/boot/v1/boots/{boot}/loader-error/{number}")
}

/// For iPXE.
pub fn script_url(head: SocketAddrV4, mac: &str) -> String {
    format!("http://{head}{}", script_path("ipxe", mac))
}

pub fn loader_url(head: SocketAddrV4, name: &str) -> String {
    format!("http://{head}{LOADERS}/{name}")
}

pub fn routes(head: Arc<Head>) -> Router {
    Router::new()
        .route(&script_path("{dialect}", "{mac}"), get(script))
        .route(&format!("{LOADERS}/{{*name}}"), get(loader))
        // Debian's signed GRUB has this path built in.
        .route("/grub/{*name}", get(loader))
        .merge(files::routes())
        .merge(crate::peers::routes())
        .route(&wire::release_path("{id}"), get(release))
        .route(&wire::early_report_path("{boot}"), post(early_report))
        .route(&loader_error_path("{boot}", "{number}"), get(loader_error))
        .with_state(head)
}

type Shared = State<Arc<Head>>;

async fn script(
    State(head): Shared,
    Extension(peer): Extension<Peer>,
    Path((dialect, mac)): Path<(Dialect, Mac)>,
) -> Result<String, Failure> {
    // The script leads to the node's host key, so only the holder of its address may ask.
    let network = head.require_address(mac, peer.remote).await?;
    if let Dialect::Ipxe = dialect {
        head.set_ipxe_pending(mac, false);
    }
    let http = SocketAddrV4::new(peer.local, head.ports.http);
    Ok(begin_boot(&head, mac, (peer, &network), dialect).await.unwrap_or_else(|error| {
        head.firmware_failed(mac, Some(peer.remote), Stage::Loader, &format!("{error:#}"));
        dialect.wait(http, mac)
    }))
}

/// Here a boot takes its snapshot of release and configuration.
async fn begin_boot(
    head: &Head,
    mac: Mac,
    (peer, network): (Peer, &Network),
    dialect: Dialect,
) -> Result<String> {
    head.admit(mac, network)?;
    // GRUB opens each file twice.
    let snapshot = head.take_snapshot(mac, peer.remote, matches!(dialect, Dialect::Grub));
    let (boot, Decision { plan, release, .. }) = snapshot.await?;
    head.roster.note_address(peer.remote, mac, boot.number);
    head.peers.note_new_boot(peer.remote);
    let detail = format!("{} is loading release {}", dialect.name(), plan.release);
    head.record(boot.key(), Event::new(Stage::Loader, Outcome::Reached, detail)).await?;
    let http = SocketAddrV4::new(peer.local, head.ports.http);
    let own = KernelArgs {
        head: Some(HeadArgs {
            http,
            tls_port: head.ports.tls,
            log_port: head.ports.netconsole,
            tls_pin: head.keys.tls_pin,
            signing_key: head.keys.public_key(),
            release: release.id,
            boot: boot.id,
            peers: head.config().peers.for_node(head.ports.peers),
        }),
        boot_mac: Some(mac),
        root_mode: Some(plan.root),
        zram_percent: plan.zram_percent,
        breaks: Vec::new(),
    };
    // Only the whole stage 1 has a shell, and a keyboard's drivers.
    let all_drivers = plan.kernel_args.iter().any(|word| word.starts_with("rigboot.break="))
        || head.needs_all_drivers(mac).await?;
    Ok(dialect.boot(
        http,
        (mac, boot.id),
        &release.contents.image,
        all_drivers,
        &format!("{own} {}", plan.kernel_args.join(" ")),
    ))
}

async fn loader(
    State(head): Shared,
    Extension(peer): Extension<Peer>,
    method: Method,
    Path(path): Path<String>,
) -> Result<Response, Failure> {
    let (client, name) = (
        loaders::Client::at(&head, peer.local, peer.remote).await,
        path.rsplit('/').next().unwrap_or_default(),
    );
    let file = client
        .file(name, path.as_bytes())
        .await
        .ok_or_else(|| Failure::not_found("such loader"))?;
    if method == Method::GET {
        client.fetched(name, "HTTP");
    }
    let kind = if name.ends_with(".efi") { "application/efi" } else { "application/octet-stream" };
    Ok(([(CONTENT_TYPE, kind)], file).into_response())
}

async fn release(
    State(head): Shared,
    Path(id): Path<Hash>,
) -> Result<Json<SignedRelease>, Failure> {
    let signed = head.releases.catalog().by_id(id).map(|release| release.signed.clone());
    signed.map(Json).ok_or_else(|| Failure::not_found(format!("release {}", id.short())))
}

async fn unregistered_boot(head: &Head, id: BootId) -> Result<boots::Boot, Failure> {
    let boot = Some(head.boot_by_id(id).await?).filter(|boot| boot.inventory.is_none());
    boot.ok_or_else(|| {
        Failure(
            StatusCode::FORBIDDEN,
            "this boot has registered, so its reports need its token".into(),
        )
    })
}

async fn early_report(
    State(head): Shared,
    Extension(peer): Extension<Peer>,
    Path(id): Path<BootId>,
    Json(report): Json<Report>,
) -> Result<Json<ReportReply>, Failure> {
    let boot = unregistered_boot(&head, id).await?;
    // Another server may have given Linux another address than it gave the loader.
    if boot.address != Some(peer.remote)
        && head.require_address(boot.mac, peer.remote).await.is_ok()
    {
        head.follow_address(boot.key(), peer.remote).await?;
    }
    Ok(Json(head.answer_report(&boot, report, Stage::Plugins).await?))
}

/// Answers with a script, since the loader's own would try the same kernel for ever.
async fn loader_error(
    State(head): Shared,
    Path((id, number)): Path<(BootId, String)>,
) -> Result<&'static str, Failure> {
    let detail = format!("iPXE failed with error {}, and tries again", printable(&number, 12));
    let boot = unregistered_boot(&head, id).await?;
    head.record(boot.key(), Event::new(Stage::Kernel, Outcome::Note, detail)).await?;
    // In a storm a download can time out, and that says nothing against the release.
    Ok(if head.is_superseded(&boot, false).await? { "#!ipxe\nreboot\n" } else { "#!ipxe\n" })
}
