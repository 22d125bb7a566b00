//! The munge key, and the nodes that get it.

use rigboot_formats::release::Release;
use rigboot_formats::{Mac, Name};
use rigboot_spool::cluster::{MUNGE_SECRET, PLUGIN};

use crate::Head;
use crate::config::Membership;
use crate::secrets::Audience;

pub fn gives_the_plugin(release: &Release, group: &Name) -> bool {
    release.select(group, &[]).iter().any(|(plugin, _)| plugin.info.name.as_str() == PLUGIN)
}

impl Head {
    /// The operator's own secret of that name replaces the one that derives from the head's key.
    pub fn munge_key(&self) -> Vec<u8> {
        let vault = self.secrets.vault();
        let mut all = vault.0.get(&Audience::All).into_iter().flatten();
        let own = all
            .find(|secret| secret.name.as_str() == MUNGE_SECRET)
            .map(|secret| secret.value.clone());
        own.unwrap_or_else(|| {
            blake3::derive_key("rigboot munge key", self.keys.signing.as_bytes()).into()
        })
    }

    /// The key is root on every member, so no node may talk its way to it.
    pub fn is_owed_munge_key(&self, mac: Mac, release: &Release, group: &Membership<'_>) -> bool {
        let gives = |group: &Name| gives_the_plugin(release, group);
        gives(&group.name)
            && self.is_known(mac)
            && (!group.by_own_word || self.config().nodes.group_names().all(|any| gives(&any)))
    }
}
