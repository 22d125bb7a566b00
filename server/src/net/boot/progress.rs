//! The routes by which a boot gets its script, and reports its progress until it has registered.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use anyhow::Result;
use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use rigboot_formats::kernel_args::{HeadArgs, KernelArgs};
use rigboot_formats::text::printable;
use rigboot_formats::wire::{self, BootEvent, BootReport, ReportReply, Stage, StageOutcome};
use rigboot_formats::{BootId, Mac};

use super::paths::{loader_error_path, script_path};
use super::script::{Dialect, Stage1Needs};
use crate::booter::Booter;
use crate::booter::decision::Decision;
use crate::clock::unix_ms;
use crate::config::{Config, Network};
use crate::model::boot::{Boot, Milestone};
use crate::net::caller::{require_address, require_boot};
use crate::net::http::{Endpoints, HttpError};
use crate::state::boots::Boots;
use crate::state::keys::Keys;
use crate::state::leases::Leases;
use crate::state::live_config::LiveConfig;
use crate::state::nodes::Registry;
use crate::state::peers::Peers;
use crate::throttle::Throttle;

pub struct ProgressRoutes {
    pub config: Arc<LiveConfig>,
    pub keys: Arc<Keys>,
    pub registry: Arc<Registry>,
    pub leases: Arc<Leases>,
    pub boots: Arc<Boots>,
    pub peers: Arc<Peers>,
    pub booter: Arc<Booter>,
    pub warnings: Throttle<20>,
}

impl ProgressRoutes {
    pub fn into_router(self) -> Router {
        Router::new()
            .route(&script_path("{dialect}", "{mac}"), get(script))
            .route(&wire::early_report_path("{boot}"), post(early_report))
            .route(&loader_error_path("{boot}", "{number}"), get(loader_error))
            .with_state(Arc::new(self))
    }

    /// Gives the boot its plan, and returns the script that starts its kernel.
    async fn begin_boot(
        &self,
        nic: Mac,
        ends: Endpoints,
        config: &Config,
        network: &Network,
        dialect: Dialect,
    ) -> Result<String> {
        let mac = config.nodes.node_with(nic);
        self.registry.require_allowed_on(mac, network)?;
        // GRUB opens each file twice.
        let may_repeat = matches!(dialect, Dialect::Grub);
        let (boot, Decision { plan, release, .. }) =
            self.booter.plan_boot(mac, ends.remote, may_repeat, unix_ms()).await?;
        // The blobs that the node held for its peers were lost with its RAM.
        self.peers.tracker.lock().forget(ends.remote);
        let detail = format!("{} is loading release {}", dialect.name(), plan.release);
        self.boots
            .record(boot.key(), BootEvent::new(Stage::Loader, StageOutcome::Reached, detail))
            .await?;

        let http = SocketAddrV4::new(ends.local, config.ports.http);
        let own_args = KernelArgs {
            head: Some(HeadArgs {
                http,
                tls_port: config.ports.tls,
                log_port: config.ports.netconsole,
                tls_pin: self.keys.tls_pin,
                signing_key: self.keys.public_key(),
                release: release.id,
                boot: boot.id,
                peers: config.peers.for_node(config.ports.peers),
            }),
            boot_mac: Some(nic),
            vlan: plan.vlan,
            root_mode: Some(plan.root),
            zram_percent: plan.zram_percent,
            breaks: Vec::new(),
        };
        let own_args = own_args.to_string();
        let kernel_args =
            Vec::from_iter(own_args.split(' ').chain(plan.kernel_args.iter().map(String::as_str)));
        // Only the whole stage 1 has a shell and a keyboard's drivers.
        let all_drivers = plan.kernel_args.iter().any(|word| word.starts_with("rigboot.break="))
            || self.booter.needs_all_drivers(mac).await?;
        let needs = Stage1Needs { all_drivers, cpu: self.registry.attributes(mac).cpu_signature };
        Ok(dialect.boot(http, &boot, &release.contents.image, needs, &kernel_args))
    }

    /// Tells the operator of a refused request, in the boot of the machine that has the address.
    async fn note_refusal(&self, nic: Mac, address: Ipv4Addr) {
        let detail = format!("refused the script of {nic} to {address}, which is not leased to it");
        match self.leases.holder(address).await {
            Ok(Some(holder)) => {
                let event = BootEvent::new(Stage::Loader, StageOutcome::Note, detail);
                self.boots.firmware_event(holder, None, event, Some(Milestone::ScriptRefused));
            }
            _ => self.warnings.warn(format_args!("{detail}")),
        }
    }

    async fn unregistered_boot(&self, id: BootId) -> Result<Boot, HttpError> {
        let boot = require_boot(&self.boots, id).await?;
        match boot.inventory {
            None => Ok(boot),
            Some(_) => {
                Err(HttpError::forbidden("this boot has registered, so its reports need its token"))
            }
        }
    }
}

async fn script(
    State(routes): State<Arc<ProgressRoutes>>,
    Extension(ends): Extension<Endpoints>,
    Path((dialect, nic)): Path<(Dialect, Mac)>,
) -> Result<String, HttpError> {
    let config = routes.config.get();
    // The script leads to the node's host key, so only the holder of its address may ask.
    let mac = config.nodes.node_with(nic);
    let network = require_address(&config, &routes.leases, mac, ends.remote).await;
    if network.is_err() {
        routes.note_refusal(nic, ends.remote).await;
    }
    let network = network?;
    if let Dialect::Ipxe = dialect {
        routes.registry.set_ipxe_pending(mac, false);
    }
    Ok(routes.begin_boot(nic, ends, &config, network, dialect).await.unwrap_or_else(|error| {
        routes.boots.firmware_failed(mac, Some(ends.remote), Stage::Loader, &format!("{error:#}"));
        dialect.wait(SocketAddrV4::new(ends.local, config.ports.http), nic)
    }))
}

async fn early_report(
    State(routes): State<Arc<ProgressRoutes>>,
    Extension(ends): Extension<Endpoints>,
    Path(id): Path<BootId>,
    Json(report): Json<BootReport>,
) -> Result<Json<ReportReply>, HttpError> {
    let boot = routes.unregistered_boot(id).await?;
    // Another DHCP server may have given Linux another address than it gave the loader.
    if boot.address != Some(ends.remote)
        && require_address(&routes.config.get(), &routes.leases, boot.mac, ends.remote)
            .await
            .is_ok()
    {
        routes.boots.set_address(boot.key(), ends.remote).await?;
    }
    Ok(Json(routes.booter.answer_report(&boot, report, Stage::Plugins, unix_ms()).await?))
}

/// Answers with a script, since the loader's own script would try the same kernel for ever.
async fn loader_error(
    State(routes): State<Arc<ProgressRoutes>>,
    Path((id, number)): Path<(BootId, String)>,
) -> Result<&'static str, HttpError> {
    let detail = format!("iPXE failed with error {}, and tries again", printable(&number, 12));
    let boot = routes.unregistered_boot(id).await?;
    routes
        .boots
        .record(boot.key(), BootEvent::new(Stage::Kernel, StageOutcome::Note, detail))
        .await?;
    // In a storm a download can time out, and that says nothing against the release.
    let superseded = routes.booter.is_superseded(&boot, false, unix_ms()).await?;
    Ok(if superseded { "#!ipxe\nreboot\n" } else { "#!ipxe\n" })
}
