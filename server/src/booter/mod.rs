//! What a node boots. The decision is a pure function of [`BootInputs`]. The [`Booter`] gathers
//! those inputs and stores each boot's plan, and is all that the network services call.

pub mod decision;
pub mod entitlement;
mod inputs;
pub mod loader;
mod network;
mod private_files;
mod room;
#[cfg(test)]
pub mod samples;
mod symlinks;
pub mod team;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use decision::{Decision, decide};
pub use inputs::{BootInputs, SiteInputs};
use rigboot_api::APPLYING;
use rigboot_formats::release::Release;
use rigboot_formats::wire::{BootReport, NodeSettings, ReportReply, Stage, StageOutcome};
use rigboot_formats::{Mac, Name};
use rigboot_spool::cluster::MUNGE_SECRET;

use crate::model::boot::{Boot, Milestone};
use crate::model::history::BootHistory;
use crate::model::plan::{BootPlan, PlannedSettings};
use crate::state::boots::Boots;
use crate::state::links::Links;
use crate::state::live_config::LiveConfig;
use crate::state::names::Names;
use crate::state::nodes::Registry;
use crate::state::optional_ports::OptionalPorts;
use crate::state::releases::Releases;
use crate::state::secrets::Secrets;
use crate::store::{Store, boots};

pub struct Booter {
    pub config: Arc<LiveConfig>,
    pub store: Store,
    pub registry: Arc<Registry>,
    pub releases: Arc<Releases>,
    pub secrets: Arc<Secrets>,
    pub boots: Arc<Boots>,
    pub links: Arc<Links>,
    pub names: Arc<Names>,
    pub optional_ports: Arc<OptionalPorts>,
}

impl Booter {
    pub fn site_inputs(&self) -> SiteInputs {
        self.config.outside_a_rename(|| SiteInputs {
            config: self.config.get(),
            catalog: self.releases.catalog(),
            secrets: self.secrets.snapshot(),
        })
    }

    pub fn inputs(&self, mac: Mac) -> BootInputs {
        BootInputs {
            site: self.site_inputs(),
            mac,
            attributes: self.registry.attributes(mac),
            flags: self.registry.flags(mac),
            pinned_release: self.releases.pinned(mac),
        }
    }

    /// Decides what a node boots now, and stores that as the plan of its boot. With `may_repeat`, a
    /// loader that asks twice in a row is still in the same boot.
    pub async fn plan_boot(
        &self,
        mac: Mac,
        address: Ipv4Addr,
        may_repeat: bool,
        now_ms: u64,
    ) -> Result<(Boot, Decision)> {
        self.registry.update_attributes(mac, |attributes| attributes.address = Some(address));
        let begin = self.store.run(move |database| {
            let repeated =
                |boot: &Boot| may_repeat && boot.milestone == Some(Milestone::FetchedScript);
            let boot = match boots::latest(database, mac)?.filter(repeated) {
                Some(boot) => boot,
                None => boots::in_firmware(database, mac, Some(address), now_ms)?,
            };
            Ok((boots::history(database, mac, Some(boot.number), now_ms)?, boot))
        });
        let (history, boot) = begin.await?;
        let inputs = self.inputs(mac);
        let limit = inputs.site.config.health.boots_per_hour.0;
        ensure!(
            !history.is_looping(limit, now_ms),
            "it has booted {limit} times within an hour, and now waits; to boot it at once, run `rigboot node reboot`"
        );
        let decision = decide(&inputs, &history)?;
        let plan = decision.plan.clone();
        let environment = decision.environment.clone();
        let store_plan = self.store.run(move |database| {
            boots::set_plan(database, boot.number, &plan, &environment)?;
            boots::set_shutdown(database, boot.number, None)?;
            boots::set_milestone(database, boot.number, Milestone::FetchedScript)
        });
        store_plan.await?;
        self.registry.note_address(address, boot.key());
        Ok((boot, decision))
    }

    /// Fails if the release's plugins are too large for a node that follows one of these groups.
    /// Nothing keeps a group from its present release, or from the one before.
    pub async fn require_room(
        self: &Arc<Self>,
        release: Release,
        mut groups: Vec<Name>,
    ) -> Result<()> {
        let catalog = self.releases.catalog();
        groups.retain(|group| !catalog.was_promoted(&release, group));
        let this = self.clone();
        let search = self.store.run(move |database| {
            boots::search_inventories(database, |mac, inventory| {
                let inputs = this.inputs(mac);
                let own = inputs.group().name;
                let gets_it = groups.iter().any(|group| catalog.follows(&own, group));
                gets_it.then(|| decision::shortfall(&inputs, inventory, &release))?
            })
        });
        room::require_none(search.await?)
    }

    /// Says whether a recent boot with the small stage 1 never reached the network. iPXE may have
    /// named another card than the one that it used.
    pub async fn needs_all_drivers(&self, mac: Mac) -> Result<bool> {
        let boots = self.boots.of_node(mac).await?;
        Ok(boots.iter().any(|boot| boot.fell_silent_at(Milestone::FetchedSmallStage1)))
    }

    /// Says whether a stuck boot should give up, because it was told to or because the next boot
    /// would differ. Only with `may_fall_back` does the boot's failure count against its release.
    pub async fn is_superseded(
        &self,
        boot: &Boot,
        may_fall_back: bool,
        now_ms: u64,
    ) -> Result<bool> {
        let mac = boot.mac;
        let history = if may_fall_back {
            self.store.run(move |database| boots::history(database, mac, None, now_ms)).await?
        } else {
            BootHistory::default()
        };
        // A boot that fell back would otherwise always be superseded by the release that failed.
        let differs = |next: BootPlan, own: &BootPlan| {
            own.failed_release != Some(next.release) && *own != next
        };
        let plans = decide(&self.inputs(mac), &history).ok().zip(boot.plan.as_ref());
        Ok(boot.shutdown.is_some() || plans.is_some_and(|(next, own)| differs(next.plan, own)))
    }

    /// Records a node's report of the stages up to `last`, and tells a stuck node whether to reboot.
    pub async fn answer_report(
        &self,
        boot: &Boot,
        report: BootReport,
        last: Stage,
        now_ms: u64,
    ) -> Result<ReportReply> {
        let stuck = report.events.last().is_some_and(|event| event.outcome == StageOutcome::Failed);
        self.boots.record_report(boot.key(), report, last).await?;
        Ok(ReportReply { superseded: stuck && self.is_superseded(boot, true, now_ms).await? })
    }

    /// Returns the settings of a boot's plan, for a node that connects from `address`.
    pub async fn settings(&self, boot: Boot, address: Ipv4Addr) -> Result<NodeSettings> {
        let BootPlan { group, settings, release, interfaces, .. } =
            boot.plan.context("this boot has no plan")?;
        let PlannedSettings { name, authorized_keys, environment, .. } = settings;
        let stored = self.store.run(move |database| boots::environment(database, environment.hash));
        let mut environment = serde_json::from_slice(&stored.await?.unwrap_or_default())
            .context("its environment is lost")?;

        // Secrets and private files follow today's entitlement and not the plan, so a withdrawal
        // takes effect at once.
        let inputs = self.inputs(boot.mac).connecting_from(address);
        let group_now = inputs.group();
        let granted = entitlement::operator_secrets(&inputs, &group_now).granted.into_values();
        let mut secrets =
            BTreeMap::from_iter(granted.map(|secret| (secret.name.clone(), secret.value.clone())));
        let release = inputs.site.catalog.releases.get(&release);
        if release.is_some_and(|release| {
            entitlement::gets_munge_key(&inputs, &group_now, &release.contents)
        }) {
            secrets.insert(MUNGE_SECRET.parse()?, inputs.site.secrets.munge_key().into());
        }
        let files = entitlement::private_files(&inputs, &group_now)?.granted;
        let image = release.map(|own| &own.contents.image);
        private_files::add(&mut environment, files, image);
        symlinks::fit_to(&mut environment, image);
        let config = &inputs.site.config;
        let network = config
            .network_of(address)
            .map(|own| network::settings(config, own, &self.optional_ports, &self.names.of_head));
        Ok(NodeSettings { name, group, authorized_keys, environment, secrets, network, interfaces })
    }

    /// Brings today's settings to a running node, and waits until the node has them.
    pub async fn apply_settings(&self, mac: Mac, restart: Vec<String>) -> Result<()> {
        let number = self.links.connected(mac).context("it is not connected")?;
        let Decision { plan: wanted, environment, .. } =
            decide(&self.inputs(mac), &BootHistory::default())?;
        let update = self.store.run(move |database| {
            let running = boots::by_number(database, number)?.plan.context("it has no plan")?;
            let plan = running.with_settings_of(wanted)?;
            boots::set_plan(database, number, &plan, &environment)?;
            boots::set_unapplied(database, number, Some(APPLYING))
        });
        update.await?;
        self.links.apply(mac, restart).await
    }
}
