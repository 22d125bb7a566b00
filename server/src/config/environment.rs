//! The files under `config/env/`.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_formats::environment::{self, Content, EnvironmentFile, MAX_ENVIRONMENT_BYTES};
use rigboot_formats::text::TextFile;
use rigboot_formats::{Mac, Name};

use super::Nodes;

/// The nodes that a file is for.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Scope {
    All,
    Group(Name),
    Node(Mac),
}

impl Scope {
    pub fn group(name: &str, nodes: &Nodes) -> Option<Self> {
        name.parse().ok().filter(|group| nodes.has_group(group)).map(Self::Group)
    }
}

/// The node that an environment is for, as templates see it.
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

/// Whether this is a temporary file that an editor or a file manager has left behind.
pub fn is_editor_leftover(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    ["#", ".#", "._", ".DS_Store"].iter().any(|start| name.starts_with(start))
        || ["~", ".swp"].iter().any(|end| name.ends_with(end))
}

#[derive(Default)]
pub struct Environments(HashMap<Scope, Vec<EnvironmentFile>>);

/// Lists a directory's files in name order, without hidden files and editors' backups.
pub fn files_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot list {}", directory.display()))?,
    };
    let mut paths = Vec::new();
    for entry in entries {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !name.starts_with('.') && !is_editor_leftover(&entry.path()) && !entry.path().is_dir() {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

pub const DIRECTORIES: [&str; 3] = ["env", "env/groups", "env/nodes"];

impl Environments {
    pub(super) fn load(config: &Path, nodes: &Nodes, warnings: &mut Vec<String>) -> Result<Self> {
        let mut all = Self::default();
        for directory in DIRECTORIES {
            let mut sizes: HashMap<Scope, usize> = HashMap::new();
            for path in files_in(&config.join(directory))? {
                let file_name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
                let owner = file_name.split('.').next().unwrap_or_default();
                let scope = match directory {
                    "env/groups" => Scope::group(owner, nodes),
                    "env/nodes" => nodes.find(owner).map(Scope::Node),
                    _ => Some(Scope::All),
                };
                let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
                let mut ignore =
                    |why: &str| warnings.push(format!("{} is ignored: {why}", path.display()));
                if extension != "env" && extension != "sh" {
                    ignore("name it *.env for plain values, or *.sh for a script");
                    continue;
                }
                let Some(scope) = scope else {
                    ignore(&format!("rigboot.toml names no {owner:?}"));
                    continue;
                };
                let file = TextFile::read(&path)?;
                let size = sizes.entry(scope.clone()).or_default();
                *size += file.text.len();
                ensure!(
                    *size <= MAX_ENVIRONMENT_BYTES,
                    "{}: an environment is limited to {MAX_ENVIRONMENT_BYTES} bytes",
                    path.display()
                );
                let content = if extension == "sh" {
                    Content::Shell(file.text)
                } else {
                    Content::Literal(environment::parse_literal(&file)?)
                };
                all.0
                    .entry(scope)
                    .or_default()
                    .push(EnvironmentFile { name: format!("{directory}/{file_name}"), content });
            }
        }
        Ok(all)
    }

    pub(super) fn has_own(&self, scope: &Scope) -> bool {
        self.0.contains_key(scope)
    }

    pub(super) fn for_node(&self, node: &NodeIdentity) -> Vec<EnvironmentFile> {
        node.scopes().iter().filter_map(|scope| self.0.get(scope)).flatten().cloned().collect()
    }
}
