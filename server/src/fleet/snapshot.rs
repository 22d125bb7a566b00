//! A boot's snapshot of release and configuration: taking it, serving it, and renewing it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::extract::State;
use axum::{Extension, Json};
use rigboot_formats::Mac;
use rigboot_formats::wire::Settings;
use rigboot_spool::cluster::MUNGE_SECRET;

use super::{Caller, History, Milestone};
use crate::api::types::APPLYING;
use crate::config::Traits;
use crate::http::{Failure, Peer};
use crate::plan::{Decision, Plan, PlannedSettings};
use crate::releases::StoredRelease;
use crate::store::boots::{self, Boot};
use crate::{Head, unix_ms};

impl Head {
    /// With `may_repeat`, a loader that asks twice in a row is still in one boot.
    pub async fn take_snapshot(
        &self,
        mac: Mac,
        address: Ipv4Addr,
        may_repeat: bool,
    ) -> Result<(Boot, Decision)> {
        self.note_traits(mac, |traits| traits.address = Some(address));
        let begin = self.store.run(move |database| {
            let repeated =
                |boot: &Boot| may_repeat && boot.milestone == Some(Milestone::FetchedScript);
            let boot = match boots::latest(database, mac)?.filter(repeated) {
                Some(boot) => boot,
                None => boots::in_firmware(database, mac, Some(address), unix_ms())?,
            };
            Ok((History::read(database, mac, Some(boot.number), unix_ms())?, boot))
        });
        let ((history, boot), limit) = (begin.await?, self.config().health.boots_per_hour.0);
        ensure!(
            !history.is_looping(limit, unix_ms()),
            "it has booted {limit} times within an hour, and now waits; to boot it at once, run `rigboot node reboot`"
        );
        let decision = self.decide(mac, &history)?;
        let (number, plan, environment) =
            (boot.number, decision.plan.clone(), decision.environment.clone());
        let store = self.store.run(move |database| {
            boots::set_plan(database, number, &plan, &environment)?;
            boots::set_ending(database, number, None)?;
            boots::set_milestone(database, number, Milestone::FetchedScript)
        });
        store.await.map(|()| (boot, decision))
    }

    /// Whether a boot that is stuck should give up: it was told to, or the next would differ.
    pub async fn is_superseded(&self, boot: &Boot, may_fall_back: bool) -> Result<bool> {
        let mac = boot.mac;
        let history = match may_fall_back {
            true => {
                self.store
                    .run(move |database| History::read(database, mac, None, unix_ms()))
                    .await?
            }
            false => History::default(),
        };
        // A boot that fell back would otherwise always be superseded by what it fell back from.
        let differs =
            |next: Plan, own: &Plan| own.failed_release != Some(next.release) && *own != next;
        let plans = self.decide(mac, &history).ok().zip(boot.plan.as_ref());
        Ok(boot.ending.is_some() || plans.is_some_and(|(next, own)| differs(next.plan, own)))
    }

    /// Brings today's settings to a running node, and waits until it has them.
    pub async fn apply_settings(&self, mac: Mac, restart: Vec<String>) -> Result<()> {
        let number = self.links.connected(mac).context("it is not connected")?;
        let Decision { plan: wanted, environment, .. } = self.decide(mac, &History::default())?;
        let renew = self.store.run(move |database| {
            let plan = boots::by_number(database, number)?.plan.context("it has no plan")?;
            boots::set_plan(
                database,
                number,
                &Plan { settings: wanted.settings, ..plan },
                &environment,
            )?;
            boots::set_unapplied(database, number, Some(APPLYING))
        });
        renew.await?;
        self.links.apply(mac, restart).await
    }
}

pub async fn settings(
    State(head): State<Arc<Head>>,
    Extension(peer): Extension<Peer>,
    Caller(boot): Caller,
) -> Result<Json<Settings>, Failure> {
    let Plan { group, settings, release, .. } = boot.plan.context("this boot has no plan")?;
    let body = head
        .store
        .run(move |database| boots::environment(database, settings.environment.hash))
        .await?;
    let environment =
        serde_json::from_slice(&body.unwrap_or_default()).context("its environment is lost")?;
    // Secrets go by today's entitlement, so that no snapshot outlasts a withdrawal.
    let (config, vault) = (head.config(), head.secrets.vault());
    // A DHCP request can name any subnet, and a TCP connection cannot.
    let traits =
        Traits { address: Some(peer.remote), ..Traits::clone(&head.roster.traits(boot.mac)) };
    let membership = config.nodes.group_of(boot.mac, &traits);
    let share = vault.share_of(boot.mac, head.is_known(boot.mac), &membership);
    let is_owed =
        |own: &Arc<StoredRelease>| head.is_owed_munge_key(boot.mac, &own.contents, &membership);
    let mut secrets = BTreeMap::from_iter(
        share.granted.into_iter().map(|(name, secret)| (name.clone(), secret.value.clone())),
    );
    if head.releases.catalog().releases.get(&release).is_some_and(is_owed) {
        secrets.insert(MUNGE_SECRET.parse()?, head.munge_key());
    }
    let PlannedSettings { name, authorized_keys, .. } = settings;
    Ok(Json(Settings { name, group, authorized_keys, environment, secrets }))
}
