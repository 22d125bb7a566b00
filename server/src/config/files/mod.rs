//! The files and links under `config/files/`, which go into the nodes' roots.

pub mod renderer;
mod templates;
pub mod tree;

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rigboot_formats::environment::{PlacedFile, PlacedLink};
use rigboot_formats::text::{TextFile, read_limited};
pub use templates::Runaway;
use templates::{Template, Templates};
use tree::{Entry, EntryKind};

use super::environment::Environments;
use super::scope::{NodeIdentity, Owners, Scope};
use super::{Findings, Nodes};

pub const DIRECTORY: &str = "files";
pub const TEMPLATE_ENDING: &str = ".j2";
/// This limit holds for one node's files together, once the templates are filled in.
const MAX_BYTES: usize = 1_000_000;
/// The head holds all nodes' files in memory.
const MAX_TOTAL_BYTES: u64 = 250_000_000;
const READABLE_BY_OTHERS: u32 = 0o004;
const OPEN_TO_OTHERS: u32 = 0o005;

enum FileBody {
    Plain(String),
    Template(Template),
    Link(String),
}

struct SourceFile {
    body: FileBody,
    executable: bool,
    private_mode: Option<u32>,
}

#[derive(Default)]
pub struct NodeFiles {
    /// Each scope's files are keyed by their paths on the node.
    by_scope: HashMap<Scope, BTreeMap<String, SourceFile>>,
    templates: Templates,
    /// These are the paths and the modes of the private files' sources.
    pub(super) private: Vec<(PathBuf, u32)>,
    /// These are the paths of the links' sources, and their targets on the node.
    pub(super) links: Vec<(PathBuf, String)>,
}

/// Returns the mode of a file that the operator has closed to others. Where every folder from `top`
/// down is closed too, that was the umask's doing and says nothing about the file.
fn private_mode(path: &Path, mode: u32, top: &Path) -> Result<Option<u32>> {
    if mode & READABLE_BY_OTHERS == 0 {
        for folder in path.ancestors().skip(1).take_while(|folder| folder.starts_with(top)) {
            if folder.metadata()?.permissions().mode() & OPEN_TO_OTHERS != 0 {
                return Ok(Some(mode));
            }
        }
    }
    Ok(None)
}

/// Returns the scope of the entry at `path`, and its path on the node.
fn place_of(
    path: &Path,
    top: &Path,
    nodes: &Nodes,
    findings: &mut Findings,
) -> Option<(Scope, String)> {
    let relative = path.strip_prefix(top).ok()?.to_str();
    let relative = relative.ok_or_else(|| format!("{}: give it a UTF-8 name", path.display()));
    let parts = Vec::from_iter(findings.unless_faulty(relative)?.split('/'));
    let of =
        |owners: Owners, owner| owners.scope(owner, nodes, &top.join(owners.folder()).join(owner));
    let (scope, rest) = match parts.as_slice() {
        ["all", rest @ ..] if !rest.is_empty() => (Ok(Scope::All), rest),
        ["groups", owner, rest @ ..] if !rest.is_empty() => (of(Owners::Groups, owner), rest),
        ["nodes", owner, rest @ ..] if !rest.is_empty() => (of(Owners::Nodes, owner), rest),
        _ => {
            findings.ignore(path, "put it below files/all, files/groups/GROUP or files/nodes/NODE");
            return None;
        }
    };
    Some((findings.unless_faulty(scope)?, format!("/{}", rest.join("/"))))
}

fn text_in(path: &Path, bytes: &[u8]) -> Result<String, String> {
    let file = TextFile::decode(path, bytes)
        .map_err(|error| format!("{error}, or put a binary file into a plugin"))?;
    let marker = |start: &str| file.text.lines().position(|line| line.starts_with(start));
    match marker("<<<<<<< ").filter(|_| marker(">>>>>>> ").is_some()) {
        Some(index) => {
            Err(file.error_on_line(index + 1, "resolve this conflict of a merge").to_string())
        }
        None => Ok(file.text),
    }
}

impl NodeFiles {
    pub(super) fn load(config: &Path, nodes: &Nodes, findings: &mut Findings) -> Result<Self> {
        let top = config.join(DIRECTORY);
        let mut all = Self::default();
        let mut total_bytes = 0;
        for Entry { path, kind } in tree::list(config)? {
            let place = |findings: &mut _| place_of(&path, &top, nodes, findings);
            match kind {
                EntryKind::Folder(_) => {}
                EntryKind::Special => findings.ignore(&path, "it is a pipe, a socket or a device"),
                EntryKind::Faulty(why) => {
                    findings.faults.push(format!("{}: {why}", path.display()))
                }
                EntryKind::Link(target) => {
                    let Some(place) = place(findings) else { continue };
                    findings.warnings.extend(tree::doubt_about(config, &path, &target).map(
                        |why| format!("{} may lead nowhere on a node: {why}", path.display()),
                    ));
                    let target = target.to_string_lossy().into_owned();
                    all.links.push((path.clone(), target.clone()));
                    let body = FileBody::Link(target);
                    all.add(
                        place,
                        &path,
                        SourceFile { body, executable: false, private_mode: None },
                    )?;
                }
                EntryKind::File(status) => {
                    let Some(place) = place(findings) else { continue };
                    total_bytes += status.len();
                    ensure!(
                        total_bytes <= MAX_TOTAL_BYTES,
                        "{} holds over {MAX_TOTAL_BYTES} bytes; put large files into a plugin",
                        top.display()
                    );
                    all.add_file(
                        place,
                        &path,
                        status.permissions().mode() & 0o777,
                        &top,
                        findings,
                    )?;
                }
            }
        }
        // Each file in a folder that is for no node has reported that folder.
        findings.faults.dedup();
        Ok(all)
    }

    fn add_file(
        &mut self,
        (scope, target): (Scope, String),
        path: &Path,
        mode: u32,
        top: &Path,
        findings: &mut Findings,
    ) -> Result<()> {
        let Some(text) = findings.unless_faulty(text_in(path, &read_limited(path)?)) else {
            return Ok(());
        };
        let (target, body) = match target.strip_suffix(TEMPLATE_ENDING) {
            Some(target) => {
                let template = Template { name: path.display().to_string(), source: text };
                if let Err(error) = self.templates.fill(&template, None) {
                    findings.faults.push(error.downcast::<Runaway>()?.to_string());
                    return Ok(());
                }
                (target.into(), FileBody::Template(template))
            }
            None => (target, FileBody::Plain(text)),
        };
        let private_mode = private_mode(path, mode, top)?;
        self.private.extend(private_mode.map(|mode| (path.into(), mode)));
        self.add(
            (scope, target),
            path,
            SourceFile { body, executable: mode & 0o100 != 0, private_mode },
        )
    }

    fn add(
        &mut self,
        (scope, target): (Scope, String),
        path: &Path,
        file: SourceFile,
    ) -> Result<()> {
        ensure!(
            self.by_scope.entry(scope).or_default().insert(target.clone(), file).is_none(),
            "{}: another file there also makes {target}; remove one",
            path.display()
        );
        Ok(())
    }

    pub(super) fn leave_out(&mut self, Runaway(name): &Runaway) {
        for files in self.by_scope.values_mut() {
            files.retain(
                |_, file| !matches!(&file.body, FileBody::Template(own) if own.name == *name),
            );
        }
    }

    pub(super) fn scopes(&self) -> impl Iterator<Item = &Scope> {
        self.by_scope.keys()
    }

    /// Returns the node's public files, and the private ones of the scopes that are `allowed`. If
    /// several have the same path, the narrowest scope's file wins.
    fn choose(
        &self,
        node: &NodeIdentity,
        allowed: impl Fn(&Scope) -> bool,
    ) -> BTreeMap<&str, &SourceFile> {
        let mut chosen = BTreeMap::new();
        for scope in node.scopes() {
            let files = self.by_scope.get(&scope).into_iter().flatten();
            let files = files.filter(|(_, file)| file.private_mode.is_none() || allowed(&scope));
            chosen.extend(files.map(|(path, file)| (path.as_str(), file)));
        }
        chosen
    }

    /// Fails if one scope has a file or a link where another has a folder.
    pub(super) fn check_paths(&self, node: &NodeIdentity) -> Result<(), String> {
        let chosen = self.choose(node, |_| true);
        for path in chosen.keys() {
            let mut folders = path.match_indices('/').map(|(at, _)| &path[..at]);
            if let Some(folder) = folders.find(|folder| chosen.contains_key(folder)) {
                return Err(format!(
                    "config/files has {path}, and also a file or link {folder}; remove one"
                ));
            }
        }
        Ok(())
    }

    pub(super) fn render(
        &self,
        node: &NodeIdentity,
        environments: &Environments,
        allowed: impl Fn(&Scope) -> bool,
    ) -> Result<(Vec<PlacedFile>, Vec<PlacedLink>)> {
        let context = LazyCell::new(|| {
            serde_json::json!({
                "node": node.name, "mac": node.mac, "group": node.group,
                "env": environments.values_for(node),
                "address": node.address.map(|address| address.to_string()).unwrap_or_default(),
            })
        });
        let (mut files, mut links) = (Vec::new(), Vec::new());
        let mut size = 0;
        for (path, &SourceFile { ref body, executable, private_mode }) in self.choose(node, allowed)
        {
            let text = match body {
                FileBody::Plain(text) | FileBody::Link(text) => text.clone(),
                FileBody::Template(template) => self.templates.fill(template, Some(&context))?,
            };
            size += text.len();
            ensure!(
                size <= MAX_BYTES,
                "with {path}, a node's files are over {MAX_BYTES} bytes; put large ones into a plugin"
            );
            let path = path.to_owned();
            match body {
                FileBody::Link(_) => links.push(PlacedLink { path, target: text }),
                _ => files.push(PlacedFile { path, executable, text, private_mode }),
            }
        }
        Ok((files, links))
    }
}
