//! Keeps what is stored for a group with that group, whatever it is named.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, ensure};
use rigboot_formats::release::SignedRelease;
use rigboot_formats::{DataDir, Name};

use super::keys::Keys;
use super::live_config::LiveConfig;
use super::releases::Releases;
use super::secrets::Secrets;
use crate::config::Config;
use crate::model::group_use::GroupUse;
use crate::model::release::Catalog;
use crate::model::secret::Audience;
use crate::store::{self, Store};

pub struct Groups {
    pub config: Arc<LiveConfig>,
    pub store: Store,
    pub keys: Arc<Keys>,
    pub releases: Arc<Releases>,
    pub secrets: Arc<Secrets>,
}

impl Groups {
    /// Tells the configuration which groups it must keep.
    pub fn report_uses(&self) {
        self.config.outside_a_rename(|| self.config.set_group_uses(self.uses()));
    }

    fn uses(&self) -> BTreeSet<GroupUse> {
        GroupUse::all(&self.releases.catalog(), self.secrets.snapshot().all())
    }

    /// Fails if the rename would lose anything that is stored under the new name. Returns whether
    /// anything is stored under the old one.
    pub fn check_rename(&self, old: &Name, new: &Name) -> Result<bool> {
        ensure!(![old, new].contains(&&Name::default()), "the group `default` keeps its name");
        let (catalog, secrets) = (self.releases.catalog(), self.secrets.snapshot());
        ensure!(
            !(catalog.pointers.contains_key(old) && catalog.pointers.contains_key(new)),
            "{old} and {new} each have a release of their own; drop one with `rigboot release rollback --group`"
        );
        let [of_old, of_new] = [old, new].map(|name| secrets.of(&Audience::Group(name.clone())));
        for name in of_old.iter().map(|secret| &secret.name) {
            ensure!(
                of_new.iter().all(|other| other.name != *name),
                "{old} and {new} each have a secret {name}; drop one with `rigboot secret remove`"
            );
        }
        Ok(self.uses().iter().any(|own| own.group == *old))
    }

    /// Follows a rename that the files on disk already show.
    pub async fn rename(self: Arc<Self>, old: Name, new: Name) -> Result<()> {
        // This runs as its own task, so that a client who hangs up cannot leave it half done.
        tokio::spawn(async move {
            let _releases = self.releases.changing.lock().await;
            let _secrets = self.secrets.changing.lock().await;
            self.check_rename(&old, &new)?;
            let config = self.config.read_for_rename()?;
            ensure!(
                config.nodes.has_group(&new) && !config.nodes.has_group(&old),
                "rename the group in rigboot.toml first, as `rigboot group rename` does"
            );
            let signed = self.signed_anew(&self.releases.catalog(), &old, &new)?;
            let change = self.store.run(move |database| {
                store::groups::rename(database, &old, &new, &signed)?;
                Ok((store::releases::catalog(database)?, store::secrets::all(database)?))
            });
            let (catalog, secrets) = change.await?;
            self.config.finish_rename(config, || {
                self.releases.publish(catalog);
                self.secrets.publish(secrets);
                self.uses()
            });
            Ok(())
        })
        .await?
    }

    /// A node picks its plugins from the signed release, by its group's name.
    fn signed_anew(
        &self,
        catalog: &Catalog,
        old: &Name,
        new: &Name,
    ) -> Result<Vec<(u32, SignedRelease)>> {
        let mut all = Vec::new();
        for release in catalog.releases.values() {
            let mut contents = release.contents.clone();
            let groups = contents.plugins.iter_mut().flat_map(|entry| &mut entry.groups);
            groups.filter(|group| *group == old).for_each(|group| *group = new.clone());
            let signed = SignedRelease::sign(&contents, &self.keys.signing)?;
            // The operator may have made the same release for the new name already.
            if contents != release.contents && catalog.by_id(signed.id()).is_none() {
                all.push((release.number, signed));
            }
        }
        Ok(all)
    }
}

/// Returns the configuration's faults, with those that only the database shows, if the caller can
/// see a database.
pub fn faults_of_config(data: &DataDir, config: &Config) -> Result<Vec<String>> {
    if !data.database().exists() {
        return Ok(config.faults_with(&BTreeSet::new()));
    }
    let database = store::integrity::open_existing(&data.database())?;
    let secrets = store::secrets::all(&database)?;
    Ok(config.faults_with(&GroupUse::all(&store::releases::catalog(&database)?, secrets.iter())))
}
