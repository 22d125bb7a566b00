//! Checks which machine is booting, and gives it the node's token and identity.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Extension, Json, Router};
use rigboot_delivery::client::ROOT_PORTS;
use rigboot_formats::image::SHOWS_IDENTITY;
use rigboot_formats::wire::{
    self, BootEvent, Evidence, Registration, RegistrationReply, Stage, StageOutcome, TpmChallenge,
    TpmChallengeRequest,
};
use rigboot_formats::{BootId, Hash, Token};

use super::reports::sanitise;
use super::tpm_challenge::TpmChallenger;
use crate::clock::unix_ms;
use crate::model::binding::Admission;
use crate::model::boot::{Boot, BootKey};
use crate::model::plan::BootPlan;
use crate::net::caller::{require_address, require_boot};
use crate::net::http::{Endpoints, HttpError};
use crate::state::boots::Boots;
use crate::state::drains::{DrainCause, Drains};
use crate::state::keys::Keys;
use crate::state::leases::Leases;
use crate::state::links::Links;
use crate::state::live_config::LiveConfig;
use crate::state::nodes::{Applicant, Registry};
use crate::state::releases::Releases;

pub struct RegistrationRoute {
    pub config: Arc<LiveConfig>,
    pub keys: Arc<Keys>,
    pub registry: Arc<Registry>,
    pub releases: Arc<Releases>,
    pub leases: Arc<Leases>,
    pub boots: Arc<Boots>,
    pub links: Arc<Links>,
    pub drains: Arc<Drains>,
}

impl RegistrationRoute {
    pub fn into_router(self) -> Router {
        Router::new()
            .route(wire::TPM_CHALLENGE_PATH, post(challenge))
            .route(wire::REGISTER_PATH, post(register))
            .with_state(Arc::new(self))
    }

    fn challenger(&self) -> TpmChallenger {
        TpmChallenger { key: self.keys.derived_challenge_key() }
    }

    /// Returns the boot, if the caller is root on the machine with that boot's address.
    async fn callers_boot(&self, id: BootId, ends: Endpoints) -> Result<Boot, HttpError> {
        // Any user of a node can read the boot's ID, and must not get the host key with it.
        if !ROOT_PORTS.contains(&ends.remote_port) {
            return Err(HttpError::forbidden("only root can register a node"));
        }
        let boot = require_boot(&self.boots, id).await?;
        require_address(&self.config.get(), &self.leases, boot.mac, ends.remote).await?;
        Ok(boot)
    }

    async fn require_no_running_twin(&self, boot: &Boot) -> Result<(), HttpError> {
        let mac = boot.mac;
        let Some(number) = self.links.answering(mac).await else { return Ok(()) };
        let cause = format!(
            "a second machine registered as {mac} while the first still answers; is its MAC cloned?"
        );
        let note = BootEvent::new(Stage::Plugins, StageOutcome::Note, format!("refused: {cause}"));
        self.boots.record(BootKey { number, mac }, note).await?;
        Err(HttpError(StatusCode::CONFLICT, cause))
    }

    /// The head knows which image it gave the boot, so a machine cannot choose to be an old one.
    fn evidence_due(&self, plan: &BootPlan, sent: Option<Evidence>) -> Option<Evidence> {
        let is_due = self
            .releases
            .catalog()
            .releases
            .get(&plan.release)
            .is_none_or(|release| release.contents.image.has_feature(SHOWS_IDENTITY));
        sent.or_else(|| is_due.then(Evidence::default))
    }

    async fn refuse(&self, boot: &Boot, cause: String) -> HttpError {
        match self.boots.refuse(boot.key(), cause.clone()).await {
            Ok(()) => HttpError::forbidden(cause),
            Err(error) => error.into(),
        }
    }
}

async fn challenge(
    State(route): State<Arc<RegistrationRoute>>,
    Extension(ends): Extension<Endpoints>,
    Json(request): Json<TpmChallengeRequest>,
) -> Result<Json<TpmChallenge>, HttpError> {
    let boot = route.callers_boot(request.boot, ends).await?;
    let challenge = route.challenger().challenge(boot.id, &request.keys, unix_ms());
    Ok(Json(challenge.map_err(HttpError::bad_request)?))
}

async fn register(
    State(route): State<Arc<RegistrationRoute>>,
    Extension(ends): Extension<Endpoints>,
    Json(request): Json<Registration>,
) -> Result<Json<RegistrationReply>, HttpError> {
    let boot = route.callers_boot(request.boot, ends).await?;
    let mac = boot.mac;
    let config = route.config.get();
    let Some(plan) = boot.plan.clone().filter(|_| mac == config.nodes.node_with(request.mac))
    else {
        return Err(HttpError::forbidden("this boot belongs to another node"));
    };
    route.require_no_running_twin(&boot).await?;
    if let Err(error) = route.registry.require_room_for(mac) {
        return Err(route.refuse(&boot, error.to_string()).await);
    }
    let evidence = route.evidence_due(&plan, request.evidence);
    if let Some(answer) = evidence.as_ref().and_then(|evidence| evidence.tpm)
        && let Err(error) = route.challenger().check(boot.id, &answer, unix_ms())
    {
        return Err(route.refuse(&boot, error.to_string()).await);
    }

    let token = Token::random()?;
    let inventory = sanitise(request.inventory);
    let applicant =
        Applicant { boot: boot.clone(), evidence, inventory, token_hash: Hash::of(&token.0) };
    let (admission, seed) = route.registry.register(applicant).await?;
    match admission {
        Admission::Refused(mismatch) => {
            return Err(route.refuse(&boot, mismatch.explain(&plan.settings.name)).await);
        }
        Admission::OtherMachine => {
            let detail = "it may be another machine than before, so it gets a new host key";
            route.boots.note(boot.key(), detail.into()).await?;
        }
        Admission::Unidentified => {
            let detail =
                "its image cannot show its identity, so it gets no secrets and a stand-in host key";
            route.boots.note(boot.key(), detail.into()).await?;
        }
        Admission::SameMachine => {}
    }
    // The node's name leads to this address, and until now any machine could have changed it.
    route.boots.set_address(boot.key(), ends.remote).await?;
    route.drains.end(mac, DrainCause::Rollout);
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
