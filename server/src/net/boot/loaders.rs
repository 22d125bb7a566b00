//! The files that firmware asks for by name, over TFTP or HTTP.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::Method;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use bytes::Bytes;
use rigboot_formats::image::{
    BIOS_LOADER, BIOS_LOADER_WITH_DRIVERS, GRUB, SHIM, UEFI_LOADER, UEFI_LOADER_WITH_DRIVERS,
};
use rigboot_formats::wire::{BootEvent, Stage, StageOutcome};
use rigboot_formats::{Hash, Mac, Name};
use tokio::sync::Mutex;

use super::paths::LOADERS;
use super::script::Dialect;
use crate::booter::Booter;
use crate::booter::decision::wanted_release;
use crate::booter::loader::choose_loader;
use crate::model::boot::Milestone;
use crate::net::http::{Endpoints, HttpError};
use crate::state::boots::Boots;
use crate::state::leases::Leases;
use crate::state::live_config::LiveConfig;
use crate::state::nodes::Registry;
use crate::state::releases::Releases;

/// shim and GRUB look for these files, and work without them.
fn is_optional(name: &str) -> bool {
    ["revocations", "shim_certificate", "grub.cfg-"].iter().any(|start| name.starts_with(start))
        || name.ends_with(".lst")
}

pub struct Loaders {
    pub config: Arc<LiveConfig>,
    pub registry: Arc<Registry>,
    pub leases: Arc<Leases>,
    pub boots: Arc<Boots>,
    pub releases: Arc<Releases>,
    pub booter: Arc<Booter>,
    /// Loaders are small and few, and a storm asks for the same one a thousand times.
    pub cache: Mutex<HashMap<Hash, Bytes>>,
}

impl Loaders {
    pub fn router(self: Arc<Self>) -> Router {
        Router::new()
            .route(&format!("{LOADERS}/{{*name}}"), get(serve_by_http))
            // Debian's signed GRUB has this path built in.
            .route("/grub/{*name}", get(serve_by_http))
            .with_state(self)
    }

    pub async fn client(&self, local: Ipv4Addr, remote: Ipv4Addr) -> LoaderClient<'_> {
        let mac = self.leases.holder(remote).await.ok().flatten();
        LoaderClient { loaders: self, local, remote, mac }
    }

    /// Returns `None` if the file is missing or damaged.
    async fn read(&self, hash: Hash) -> Option<Bytes> {
        let mut cache = self.cache.lock().await;
        if let Some(bytes) = cache.get(&hash) {
            return Some(bytes.clone());
        }
        let bytes = tokio::fs::read(self.releases.released_path(hash)?).await.ok()?;
        (Hash::of(&bytes) == hash).then(|| cache.entry(hash).or_insert(bytes.into()).clone())
    }
}

/// A machine that asks for a loader.
pub struct LoaderClient<'a> {
    loaders: &'a Loaders,
    local: Ipv4Addr,
    remote: Ipv4Addr,
    /// The MAC comes from the lease and never from ARP, whose table overflows in a storm.
    mac: Option<Mac>,
}

impl LoaderClient<'_> {
    /// If there is no such file, the log shows the name `as_sent`.
    pub async fn file(&self, name: &str, as_sent: &[u8]) -> Option<Bytes> {
        let Loaders { config, registry, releases, booter, .. } = self.loaders;
        let http = SocketAddrV4::new(self.local, config.get().ports.http);
        match name {
            "autoexec.ipxe" => {
                self.mac.inspect(|&mac| registry.set_ipxe_pending(mac, false));
                return Some(Dialect::Ipxe.entry(http).into());
            }
            "grub.cfg" => return Some(Dialect::Grub.entry(http).into()),
            _ if is_optional(name) => return None,
            _ => {}
        }
        if self.is_own_loader(name) {
            return config.get().own_loaders.get(name);
        }
        let release = match self.mac {
            Some(mac) => wanted_release(&booter.inputs(mac)).ok()?,
            None => releases.catalog().current_for(&Name::default())?.0,
        };
        let Some(blob) = release.contents.image.loaders.get(name) else {
            let mut detail =
                format!("asked for \"{}\", which is no loader", as_sent.escape_ascii());
            if !as_sent.iter().all(u8::is_ascii_graphic) {
                detail += "; its firmware may have handed shim the boot entry's label";
            }
            self.note(detail);
            return None;
        };
        let file = self.loaders.read(blob.hash).await;
        if file.is_none() {
            let detail = format!("the head's copy of {name} is damaged; build the image again");
            self.report(StageOutcome::Failed, detail, None);
        }
        file
    }

    fn is_own_loader(&self, name: &str) -> bool {
        let choice = self.mac.map(|mac| choose_loader(&self.loaders.booter.inputs(mac)));
        choice.and_then(|choice| choice.own).is_some_and(|own| own == name)
    }

    pub fn fetched(&self, name: &str, protocol: &str) {
        let (milestone, is_ipxe) = match name {
            _ if self.is_own_loader(name) => (Some(Milestone::FetchedOwnLoader), true),
            BIOS_LOADER | BIOS_LOADER_WITH_DRIVERS => (Some(Milestone::FetchedIpxeForBios), true),
            UEFI_LOADER | UEFI_LOADER_WITH_DRIVERS => (Some(Milestone::FetchedIpxe), true),
            SHIM | GRUB => (Some(Milestone::FetchedShim), false),
            "autoexec.ipxe" | "grub.cfg" => (Some(Milestone::LoaderStarted), false),
            _ => (None, false),
        };
        self.report(StageOutcome::Note, format!("fetched {name} by {protocol}"), milestone);
        if let Some(mac) = self.mac.filter(|_| is_ipxe) {
            self.loaders.registry.set_ipxe_pending(mac, true);
        }
    }

    pub fn broke_off(&self, name: &str) {
        let detail = format!("broke off fetching {name} by TFTP");
        self.report(StageOutcome::Note, detail, Some(Milestone::LoaderBrokeOff));
    }

    fn note(&self, detail: String) {
        self.report(StageOutcome::Note, detail, None);
    }

    fn report(&self, outcome: StageOutcome, detail: String, milestone: Option<Milestone>) {
        let Some(mac) = self.mac else { return tracing::debug!("{}: {detail}", self.remote) };
        let event = BootEvent::new(Stage::Loader, outcome, detail);
        self.loaders.boots.firmware_event(mac, Some(self.remote), event, milestone);
    }
}

async fn serve_by_http(
    State(loaders): State<Arc<Loaders>>,
    Extension(ends): Extension<Endpoints>,
    method: Method,
    Path(path): Path<String>,
) -> Result<Response, HttpError> {
    let client = loaders.client(ends.local, ends.remote).await;
    let name = path.rsplit('/').next().unwrap_or_default();
    let file = client.file(name, path.as_bytes()).await;
    let file = file.ok_or_else(|| HttpError::not_found("such loader"))?;
    if method == Method::GET {
        client.fetched(name, "HTTP");
    }
    let kind = if name.ends_with(".efi") { "application/efi" } else { "application/octet-stream" };
    Ok(([(CONTENT_TYPE, kind)], file).into_response())
}
