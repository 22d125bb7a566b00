//! The files under `config/env/`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rigboot_formats::environment::dotenv::{Dotenv, Variable};
use rigboot_formats::environment::{self, Content, EnvironmentFile, MAX_ENVIRONMENT_BYTES};
use rigboot_formats::text::TextFile;
use rigboot_formats::{Hash, node_paths};

use super::leftovers::is_leftover;
use super::scope::{NodeIdentity, Owners, Scope, owner_in};
use super::{Findings, Nodes};

pub const DIRECTORIES: [(&str, Option<Owners>); 3] =
    [("env", None), ("env/groups", Some(Owners::Groups)), ("env/nodes", Some(Owners::Nodes))];

/// The hashes of the scripts that Bash has accepted. They spare a reload one process for each node.
pub type SoundScripts = Mutex<HashSet<Hash>>;

#[derive(Default)]
struct ScopeEnvironment {
    files: Vec<EnvironmentFile>,
    variables: Vec<Variable>,
    names: HashSet<String>,
    text_bytes: usize,
    script_bytes: usize,
}

#[derive(Default)]
pub struct Environments(HashMap<Scope, ScopeEnvironment>);

/// Lists a directory's files in name order, without hidden files and editors' backups.
pub fn files_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot list {}", directory.display()))?,
    };
    let mut paths = Vec::new();
    for entry in entries {
        let entry = entry?;
        let name = entry.file_name();
        let is_hidden = name.as_encoded_bytes().starts_with(b".");
        if !is_hidden && !is_leftover(&name) && !entry.path().is_dir() {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

/// Warns of what looks like environment files, but lies where none are read.
fn report_strays(directory: &Path, is_top: bool, findings: &mut Findings) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let (name, path) = (entry.file_name(), entry.path());
        let is_known = (is_top && (name == "groups" || name == "nodes")) || is_leftover(&name);
        if name == ".env" {
            findings.ignore(&path, "it is hidden; name it site.env, or for its group or node");
        } else if !is_known && !name.as_encoded_bytes().starts_with(b".") && path.is_dir() {
            findings.ignore(&path, "use env/*.env, env/groups/GROUP.env or env/nodes/NODE.env");
        }
    }
}

impl Environments {
    pub(super) fn load(
        config: &Path,
        nodes: &Nodes,
        sound_scripts: &SoundScripts,
        findings: &mut Findings,
    ) -> Result<Self> {
        let mut all = Self::default();
        for (directory, owners) in DIRECTORIES {
            report_strays(&config.join(directory), owners.is_none(), findings);
            for path in files_in(&config.join(directory))? {
                let file_name = path.file_name().unwrap_or_default().to_string_lossy();
                let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
                if extension != "env" && extension != "sh" {
                    findings.ignore(&path, "name it *.env for plain values, or *.sh for a script");
                    continue;
                }
                if path.metadata().is_ok_and(|file| !file.is_file()) {
                    findings.ignore(&path, "it is a pipe, a socket or a device");
                    continue;
                }
                let scope = owners.map(|own| own.scope(owner_in(&file_name), nodes, &path));
                let Some(scope) = findings.unless_faulty(scope.unwrap_or(Ok(Scope::All))) else {
                    continue;
                };
                let file = TextFile::read(&path)?;
                let mut own = all.0.remove(&scope).unwrap_or_default();
                own.text_bytes += file.text.len();
                ensure!(
                    own.text_bytes <= MAX_ENVIRONMENT_BYTES,
                    "{}: an environment is limited to {MAX_ENVIRONMENT_BYTES} bytes",
                    path.display()
                );
                let contents = if extension == "sh" {
                    own.add_script(file, sound_scripts, findings)
                } else {
                    own.add_variables(&file, &all.wider_than(&scope, nodes), findings)?
                };
                let name = || format!("{directory}/{file_name}");
                own.files.extend(
                    contents.into_iter().map(|content| EnvironmentFile { name: name(), content }),
                );
                all.0.insert(scope, own);
            }
        }
        Ok(all)
    }

    /// Returns the environments that may come before this scope's on a node.
    fn wider_than(&self, scope: &Scope, nodes: &Nodes) -> Vec<&ScopeEnvironment> {
        let groups = match scope {
            Scope::Node(mac) => nodes.possible_groups_of(*mac),
            _ => Vec::new(),
        };
        let scopes = groups.into_iter().map(Scope::Group).chain([Scope::All]);
        scopes.filter_map(|scope| self.0.get(&scope)).collect()
    }

    pub(super) fn scopes(&self) -> impl Iterator<Item = &Scope> {
        self.0.keys()
    }

    fn of(&self, node: &NodeIdentity) -> impl Iterator<Item = &ScopeEnvironment> {
        node.scopes().into_iter().filter_map(|scope| self.0.get(&scope))
    }

    pub(super) fn for_node(&self, node: &NodeIdentity) -> Vec<EnvironmentFile> {
        self.of(node).flat_map(|own| &own.files).cloned().collect()
    }

    /// Returns the variables of the node's `*.env` files, as they are if no plugin or script sets any.
    pub(super) fn values_for(&self, node: &NodeIdentity) -> BTreeMap<String, String> {
        let built_in = |name: &str| match name {
            "PATH" => Some(node_paths::SEARCH_PATH),
            "RIGBOOT_GROUP" => Some(node.group.as_str()),
            "RIGBOOT_NODE" => Some(node.name.as_str()),
            _ => None,
        };
        let mut values = BTreeMap::<String, String>::new();
        let mut bytes = 0;
        for variable in self.of(node).flat_map(|own| &own.variables) {
            let value_of = |name: &str| values.get(name).map(String::as_str).or(built_in(name));
            let value = variable.evaluate(&value_of);
            bytes += value.len();
            bytes -= values.insert(variable.name.clone(), value).map_or(0, |old| old.len());
            // Values that use each other can grow without end.
            if bytes > DIRECTORIES.len() * MAX_ENVIRONMENT_BYTES {
                break;
            }
        }
        values
    }

    /// Only the node learns what a script sets, so a script counts with its own size.
    pub(super) fn check_size(&self, node: &NodeIdentity) -> Result<(), String> {
        let values = self.values_for(node);
        let bytes = values.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>()
            + self.of(node).map(|own| own.script_bytes).sum::<usize>();
        if bytes <= MAX_ENVIRONMENT_BYTES {
            return Ok(());
        }
        let mut names = Vec::from_iter(self.for_node(node).into_iter().map(|file| file.name));
        names.dedup();
        Err(format!(
            "{} make an environment of over {MAX_ENVIRONMENT_BYTES} bytes; put large values into config/files",
            names.join(", ")
        ))
    }
}

impl ScopeEnvironment {
    /// A script that Bash refuses would stop every boot, so it is left out.
    fn add_script(
        &mut self,
        file: TextFile,
        sound_scripts: &SoundScripts,
        findings: &mut Findings,
    ) -> Vec<Content> {
        let hash = Hash::of(file.text.as_bytes());
        if !sound_scripts.lock().contains(&hash)
            && let Err(complaint) = environment::check_script(&file.text)
        {
            findings.faults.push(format!("{}: {complaint}", file.path.display()));
            return Vec::new();
        }
        sound_scripts.lock().insert(hash);
        self.script_bytes += file.text.len();
        vec![Content::Shell(file.text)]
    }

    fn add_variables(
        &mut self,
        file: &TextFile,
        wider: &[&Self],
        findings: &mut Findings,
    ) -> Result<Vec<Content>> {
        let is_set = |name: &str| wider.iter().chain([&&*self]).any(|own| own.names.contains(name));
        let dotenv = Dotenv::parse(file, is_set)?;
        let contents = dotenv.contents();
        findings.faults.extend(dotenv.faults);
        findings.warnings.extend(dotenv.warnings);
        self.names.extend(dotenv.variables.iter().map(|variable| variable.name.clone()));
        self.variables.extend(dotenv.variables);
        Ok(contents)
    }
}
