//! Gives a booting node its token and its identity.

use std::sync::Arc;

use anyhow::Context;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Extension, Json, Router};
use rigboot_delivery::client::ROOT_PORTS;
use rigboot_formats::wire::{
    self, BootEvent, Registration, RegistrationReply, Stage, StageOutcome,
};
use rigboot_formats::{Hash, Token};

use super::inventory::sanitise;
use crate::clock::unix_ms;
use crate::model::boot::BootKey;
use crate::net::caller::{require_address, require_boot};
use crate::net::http::{Endpoints, HttpError};
use crate::state::boots::Boots;
use crate::state::drains::{DrainCause, Drains};
use crate::state::leases::Leases;
use crate::state::links::Links;
use crate::state::live_config::LiveConfig;
use crate::state::nodes::Registry;
use crate::store::{self, Store};

pub struct RegistrationRoute {
    pub config: Arc<LiveConfig>,
    pub store: Store,
    pub registry: Arc<Registry>,
    pub leases: Arc<Leases>,
    pub boots: Arc<Boots>,
    pub links: Arc<Links>,
    pub drains: Arc<Drains>,
}

impl RegistrationRoute {
    pub fn into_router(self) -> Router {
        Router::new().route(wire::REGISTER_PATH, post(register)).with_state(Arc::new(self))
    }
}

async fn register(
    State(route): State<Arc<RegistrationRoute>>,
    Extension(ends): Extension<Endpoints>,
    Json(request): Json<Registration>,
) -> Result<Json<RegistrationReply>, HttpError> {
    // Any user of a node can read the boot's ID, and must not get the host key with it.
    if !ROOT_PORTS.contains(&ends.remote_port) {
        return Err(HttpError::forbidden("only root can register a node"));
    }
    let boot = require_boot(&route.boots, request.boot).await?;
    let mac = boot.mac;
    require_address(&route.config.get(), &route.leases, mac, ends.remote).await?;
    let Some(plan) = boot.plan.clone().filter(|_| mac == request.mac) else {
        return Err(HttpError::forbidden("this boot belongs to another node"));
    };
    if let Some(number) = route.links.answering(mac).await {
        let cause = format!(
            "a second machine registered as {mac} while the first still answers; is its MAC cloned?"
        );
        let note = BootEvent::new(Stage::Plugins, StageOutcome::Note, format!("refused: {cause}"));
        route.boots.record(BootKey { number, mac }, note).await?;
        return Err(HttpError(StatusCode::CONFLICT, cause));
    }

    let token = Token::random()?;
    let inventory = sanitise(request.inventory);
    route.drains.end(mac, DrainCause::Rollout);
    route.registry.update_attributes(mac, |attributes| attributes.take_hardware(&inventory));
    let register = route.store.run(move |database| {
        store::boots::set_token(database, &boot, Hash::of(&token.0))?;
        store::boots::set_inventory(database, boot.number, &inventory)?;
        store::nodes::seed(database, mac)?.context("the node is no longer on record")
    });
    let seed = register.await?;
    let ssh_host_key = seed
        .ssh_host_key()
        .to_openssh(ssh_key::LineEnding::LF)
        .context("cannot write the host key")?;
    Ok(Json(RegistrationReply {
        token,
        name: plan.settings.name,
        group: plan.group,
        machine_id: seed.machine_id(),
        ssh_host_key: ssh_host_key.to_string(),
        unix_time_ms: unix_ms(),
    }))
}
