//! Everything that the decision of what a node boots depends on.

use std::net::Ipv4Addr;
use std::sync::Arc;

use rigboot_api::IdentityKind;
use rigboot_formats::{Mac, Name};

use crate::config::{Config, GroupMembership, NodeAttributes, NodeIdentity};
use crate::model::node::NodeFlags;
use crate::model::release::Catalog;
use crate::model::secret::SecretSet;

/// The inputs that all nodes share. Each is an immutable snapshot.
#[derive(Clone)]
pub struct SiteInputs {
    pub config: Arc<Config>,
    pub catalog: Arc<Catalog>,
    pub secrets: Arc<SecretSet>,
}

impl SiteInputs {
    pub fn is_same_snapshot(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.config, &other.config)
            && Arc::ptr_eq(&self.catalog, &other.catalog)
            && Arc::ptr_eq(&self.secrets, &other.secrets)
    }
}

#[derive(Clone)]
pub struct BootInputs {
    pub site: SiteInputs,
    pub mac: Mac,
    pub attributes: Arc<NodeAttributes>,
    pub flags: NodeFlags,
    /// A rollout that has reached the node pins it to this release.
    pub pinned_release: Option<u32>,
}

impl BootInputs {
    pub fn name(&self) -> Name {
        self.site.config.nodes.name_of(self.mac)
    }

    pub fn group(&self) -> GroupMembership<'_> {
        self.site.config.nodes.group_of(self.mac, &self.attributes)
    }

    /// Says whether the node is listed in the configuration, or approved.
    pub fn is_known(&self) -> bool {
        self.site.config.nodes.get(self.mac).is_some() || self.flags.approved
    }

    /// Says whether the node has shown nothing but a MAC, and that does not suffice.
    pub fn lacks_identity(&self) -> bool {
        self.flags.identity == IdentityKind::Nothing || self.flags.is_unidentified
    }

    pub fn for_templates(&self, group: &GroupMembership<'_>) -> NodeIdentity {
        NodeIdentity {
            mac: self.mac,
            name: self.name(),
            group: group.name.clone(),
            address: self.attributes.address,
        }
    }

    /// Replaces the address that DHCP saw. A DHCP request can name any subnet, but the address of a
    /// TCP connection cannot be made up.
    pub fn connecting_from(mut self, address: Ipv4Addr) -> Self {
        Arc::make_mut(&mut self.attributes).address = Some(address);
        self
    }
}
