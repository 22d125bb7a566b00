//! What the head stores under a group's name. Without the group, it would reach no node.

use std::collections::BTreeSet;

use rigboot_formats::Name;

use super::release::Catalog;
use super::secret::{Audience, Secret};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupUse {
    pub group: Name,
    what: String,
    way_to_drop: String,
}

impl GroupUse {
    /// Of the releases, only those that nodes boot now count.
    pub fn all<'a>(catalog: &Catalog, secrets: impl Iterator<Item = &'a Secret>) -> BTreeSet<Self> {
        let mut all = BTreeSet::new();
        let mut add = |group: &Name, what, way_to_drop| {
            all.insert(Self { group: group.clone(), what, way_to_drop });
        };
        for (group, pointer) in &catalog.pointers {
            let way = format!("run `rigboot release rollback --group {group}` until it has none");
            add(group, "a release of its own".into(), way);
            let release = catalog.releases.get(&pointer.current);
            for entry in release.iter().flat_map(|release| &release.contents.plugins) {
                for named in entry.groups.iter().filter(|named| catalog.follows(named, group)) {
                    let what = format!("the plugin {}", entry.plugin.info.name);
                    add(named, what, "promote a release that does not name it".into());
                }
            }
        }
        for Secret { audience, name, .. } in secrets {
            if let Audience::Group(group) = audience {
                let way = format!("run `rigboot secret remove {name} --group {group}`");
                add(group, format!("the secret {name}"), way);
            }
        }
        all
    }

    /// Describes the fault of a configuration that lacks the group.
    pub fn as_fault(&self) -> String {
        let Self { group, what, way_to_drop } = self;
        format!(
            "rigboot.toml has no group named {group}, which has {what}; if you renamed the group, run `rigboot group rename {group} NEW`, and if you removed it, {way_to_drop}"
        )
    }
}
