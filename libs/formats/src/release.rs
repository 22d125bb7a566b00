//! A release: one image, its plugins and the rules that choose among them, signed by the head.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ed25519_dalek::SigningKey;
use serde::{Deserialize, Serialize};

use crate::image::Image;
use crate::pci::{self, PciDevice};
use crate::plugin::{Plugin, PluginInfo};
use crate::signature::{self, PublicKey};
use crate::version::V1;
use crate::{Blob, Hash, Hex, Name};

const SIGNING_CONTEXT: &str = "rigboot release\n";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub format: V1,
    pub image: Image,
    /// The plugins in the order that they apply, each after its dependencies.
    pub plugins: Vec<ReleasedPlugin>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReleasedPlugin {
    #[serde(flatten)]
    pub plugin: Plugin,
    /// The groups that get the plugin. An empty list means every group.
    pub groups: Vec<Name>,
}

impl Release {
    /// Checks that the parts fit together, and orders the plugins.
    pub fn assemble(image: Image, mut pending: Vec<ReleasedPlugin>) -> Result<Self> {
        pending.sort_by(|a, b| a.plugin.info.name.cmp(&b.plugin.info.name));
        let names: Vec<Name> = pending.iter().map(|entry| entry.plugin.info.name.clone()).collect();
        if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            bail!("plugin {} is named twice", pair[0]);
        }
        for info in pending.iter().map(|entry| &entry.plugin.info) {
            (info.check_fit(&image, pending.iter().map(|entry| &entry.plugin)))
                .map_err(|why| Self::misfit(&image, info, why))?;
            if let Some(missing) = info.depends.iter().find(|name| !names.contains(name)) {
                bail!("plugin {} depends on {missing}; build that and include it", info.name);
            }
        }
        let mut plugins: Vec<ReleasedPlugin> = Vec::new();
        while let Some(first) = pending.first() {
            let placed = |name: &Name| plugins.iter().any(|entry| entry.plugin.info.name == *name);
            let next = (pending
                .iter()
                .position(|entry| entry.plugin.info.depends.iter().all(placed)))
            .with_context(|| {
                format!("the dependencies of plugin {} form a cycle", first.plugin.info.name)
            })?;
            plugins.push(pending.remove(next));
        }
        Ok(Self { format: V1, image, plugins })
    }

    pub fn misfit(image: &Image, plugin: &PluginInfo, why: anyhow::Error) -> anyhow::Error {
        anyhow!(
            "plugin {} does not fit a release of image {}: {why:#}; run `rigboot plugin rebuild`",
            plugin.name,
            image.name
        )
    }

    /// The plugins that a node calls for, in order, each with the reason.
    pub fn select(&self, group: &Name, devices: &[PciDevice]) -> Vec<(&Plugin, String)> {
        let mut needed_by: BTreeMap<&Name, &Name> = BTreeMap::new();
        let mut chosen = Vec::new();
        for entry in self.plugins.iter().rev() {
            let info = &entry.plugin.info;
            let dependent = || needed_by.get(&info.name).map(|by| format!("needed by {by}"));
            if let Some(reason) = entry.reason(group, devices).or_else(dependent) {
                needed_by.extend(info.depends.iter().map(|name| (name, &info.name)));
                chosen.push((&entry.plugin, reason));
            }
        }
        chosen.reverse();
        chosen
    }

    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        self.image.blobs().chain(self.plugins.iter().map(|entry| entry.plugin.archive))
    }

    /// The blobs that nodes may pass to each other.
    pub fn shared_blobs(&self) -> impl Iterator<Item = Blob> {
        let plugins = self.plugins.iter().map(|entry| entry.plugin.archive);
        [self.image.root]
            .into_iter()
            .chain(self.image.driver_packs.values().copied())
            .chain(plugins)
    }
}

impl ReleasedPlugin {
    fn reason(&self, group: &Name, devices: &[PciDevice]) -> Option<String> {
        let patterns = &self.plugin.info.pci;
        if !self.groups.is_empty() && !self.groups.contains(group) {
            None
        } else if !patterns.is_empty() {
            let found = devices.iter().find(|device| pci::covers(patterns, device))?;
            Some(format!("for PCI device {:04x}:{:04x}", found.vendor, found.device))
        } else if self.groups.is_empty() {
            Some("for every node".into())
        } else {
            Some(format!("for group {group}"))
        }
    }
}

/// The signature covers the payload's exact text, so no reader has to re-encode it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignedRelease {
    pub payload: String,
    pub signature: Hex<64>,
}

impl SignedRelease {
    pub fn sign(release: &Release, key: &SigningKey) -> Result<Self> {
        let payload = serde_json::to_string(release)?;
        Ok(Self { signature: signature::sign(SIGNING_CONTEXT, &payload, key), payload })
    }

    /// The payload keeps its exact text, and so the release keeps its ID.
    pub fn signed_again(&self, key: &SigningKey) -> Self {
        Self { signature: signature::sign(SIGNING_CONTEXT, &self.payload, key), ..self.clone() }
    }

    pub fn id(&self) -> Hash {
        Hash::of(self.payload.as_bytes())
    }

    /// Returns the release if `key` signed it and its ID is `id`.
    pub fn verify(&self, key: &PublicKey, id: Hash) -> Result<Release> {
        let is_signed = signature::is_signed(SIGNING_CONTEXT, &self.payload, &self.signature, key);
        ensure!(is_signed, "release {} is not signed with the head's key", id.short());
        ensure!(self.id() == id, "asked for release {}, got {}", id.short(), self.id().short());
        serde_json::from_str(&self.payload).context("the release cannot be read")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pci::tests::device;
    use crate::plugin::Needs;

    fn image() -> Image {
        Image {
            format: V1,
            name: Name::default(),
            kernel_release: "6.12.1".into(),
            base: Hash::of(b"base"),
            root_mode: Default::default(),
            kernel: Blob::of(b"kernel"),
            stage1: Blob::of(b"stage1"),
            stage1_core: Blob::of(b"core"),
            nic_drivers: Vec::new(),
            root: Blob::of(b"root"),
            root_unpacked_size: 0,
            driver_packs: Default::default(),
            microcode: None,
            loaders: Default::default(),
            packages: Default::default(),
            features: Vec::new(),
        }
    }

    fn plugin(name: &str, depends: &[&str], pci: &[&str], groups: &[&str]) -> ReleasedPlugin {
        let names = |list: &[&str]| list.iter().map(|name| name.parse().unwrap()).collect();
        let info = PluginInfo {
            depends: names(depends),
            pci: pci.iter().map(|pattern| pattern.parse().unwrap()).collect(),
            ..PluginInfo::new(name.parse().unwrap(), "1")
        };
        ReleasedPlugin { plugin: Plugin { info, archive: Blob::of(b"") }, groups: names(groups) }
    }

    #[test]
    fn a_node_gets_what_its_cards_and_group_call_for_with_dependencies_first() {
        let plugins = vec![
            plugin("amdgpu", &["drm"], &["1002:*:03*"], &[]),
            plugin("drm", &[], &["ffff:ffff"], &[]),
            plugin("miner", &[], &[], &[]),
            plugin("probe", &[], &[], &["lab"]),
        ];
        let release = Release::assemble(image(), plugins).unwrap();
        let chosen = |group: &str, devices: &[PciDevice]| -> Vec<String> {
            let plugins = release.select(&group.parse().unwrap(), devices);
            plugins.iter().map(|(plugin, why)| format!("{} {why}", plugin.info.name)).collect()
        };
        assert_eq!(
            chosen("default", &[device(0x1002, 0x67df, 0x0300)]),
            ["drm needed by amdgpu", "amdgpu for PCI device 1002:67df", "miner for every node"]
        );
        assert_eq!(chosen("lab", &[]), ["miner for every node", "probe for group lab"]);
    }

    #[test]
    fn parts_that_do_not_fit_are_refused() {
        let refusal = |plugins| format!("{:#}", Release::assemble(image(), plugins).unwrap_err());
        let mut old = plugin("old", &[], &[], &[]);
        old.plugin.info.needs = Needs { kernel: Some("6.1.0".into()), ..Needs::default() };
        assert!(refusal(vec![old]).contains("built for kernel 6.1.0, not 6.12.1"));
        let mut on_top = plugin("a", &["b"], &[], &[]);
        on_top.plugin.info.needs.plugins.insert("b".parse().unwrap(), Hash::of(b"older"));
        assert!(
            refusal(vec![on_top, plugin("b", &[], &[], &[])]).contains("another build of plugin b")
        );
        assert!(refusal(vec![plugin("a", &["b"], &[], &[])]).contains("depends on b"));
        let cycle = vec![plugin("a", &["b"], &[], &[]), plugin("b", &["a"], &[], &[])];
        assert!(refusal(cycle).contains("cycle"));
    }

    #[test]
    fn only_the_named_release_under_the_heads_key_verifies() {
        let key = SigningKey::from_bytes(&[1; 32]);
        let public = Hex(key.verifying_key().to_bytes());
        let release = Release::assemble(image(), vec![]).unwrap();
        let signed = SignedRelease::sign(&release, &key).unwrap();
        assert_eq!(signed.verify(&public, signed.id()).unwrap(), release);

        let forged = SignedRelease::sign(&release, &SigningKey::from_bytes(&[2; 32])).unwrap();
        let edited = SignedRelease { payload: signed.payload.replace("6.12", "6.13"), ..signed };
        for bad in [forged, edited] {
            assert!(bad.verify(&public, bad.id()).unwrap_err().to_string().contains("not signed"));
        }
        assert!(signed.verify(&public, Hash::of(b"newer")).is_err());
    }
}
