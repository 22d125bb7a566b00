//! Which nodes a file under `config/env/` or `config/files/` is for.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use rigboot_formats::{Mac, Name};

use super::Nodes;
use super::leftovers::is_leftover;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Scope {
    All,
    Group(Name),
    Node(Mac),
}

/// The folders in which each group or each node has files under its own name.
#[derive(Clone, Copy)]
pub enum Owners {
    Groups,
    Nodes,
}

impl Owners {
    pub fn folder(self) -> &'static str {
        match self {
            Self::Groups => "groups",
            Self::Nodes => "nodes",
        }
    }

    /// Lists the environment files and the folders that are named for these owners.
    pub fn paths(self, config: &Path) -> Vec<PathBuf> {
        let folders = ["env", "files"].map(|top| config.join(top).join(self.folder()));
        let entries = folders.iter().flat_map(std::fs::read_dir).flatten().flatten();
        let entries = entries.filter(|entry| !is_leftover(&entry.file_name()));
        let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
        paths.sort();
        paths
    }

    /// Returns the owner's scope, or else the fault of the file or folder at `path`.
    pub fn scope(self, owner: &str, nodes: &Nodes, path: &Path) -> Result<Scope, String> {
        let (scope, kind) = match self {
            Self::Groups => {
                (owner.parse().ok().filter(|own| nodes.has_group(own)).map(Scope::Group), "group")
            }
            Self::Nodes => (nodes.find(owner).map(Scope::Node), "node"),
        };
        scope.ok_or_else(|| {
            format!(
                "{} is for no node, since rigboot.toml has no {kind} named {owner:?}; rename or remove it, or use `rigboot {kind} rename`",
                path.display()
            )
        })
    }
}

/// The node that an environment is for, as templates see it.
#[derive(Clone)]
pub struct NodeIdentity {
    pub mac: Mac,
    pub name: Name,
    pub group: Name,
    pub address: Option<Ipv4Addr>,
}

impl NodeIdentity {
    /// Returns the node's scopes, from the widest to the narrowest.
    pub(super) fn scopes(&self) -> [Scope; 3] {
        [Scope::All, Scope::Group(self.group.clone()), Scope::Node(self.mac)]
    }
}

/// Returns the name of the group or node that a file or folder is for.
pub fn owner_in(file_name: &str) -> &str {
    file_name.split('.').next().unwrap_or_default()
}
