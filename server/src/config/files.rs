//! The files under `config/files/`, which go into the nodes' roots.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, UndefinedBehavior, Value};
use rigboot_formats::environment::{Content, EnvironmentFile, PlacedFile};
use rigboot_formats::text::TextFile;
use walkdir::WalkDir;

use super::Nodes;
use super::environment::{NodeIdentity, Scope, is_editor_leftover};

/// This limit holds for one node's files together, once the templates are filled in.
const MAX_BYTES: usize = 1_000_000;
const MAX_DEPTH: usize = 20;
const MAX_TEMPLATE_STEPS: u64 = 100_000;
const TEMPLATE_ENDING: &str = ".j2";
const READABLE_BY_OTHERS: u32 = 0o004;
const OPEN_TO_OTHERS: u32 = 0o005;

enum FileBody {
    Plain(String),
    /// This holds the template's name, which is the path of its source.
    Template(String),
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
    templates: minijinja::Environment<'static>,
    /// These are the paths and the modes of the private files' sources.
    private: Vec<(PathBuf, u32)>,
}

pub fn paths_below(config: &Path) -> impl Iterator<Item = walkdir::Result<PathBuf>> {
    let top = Some(config.join("files")).filter(|top| top.exists());
    let walk = |top| WalkDir::new(top).follow_links(true).max_depth(MAX_DEPTH).sort_by_file_name();
    // Hidden files are wanted here: `.bashrc` is one.
    (top.into_iter().flat_map(walk))
        .filter(|entry| {
            !entry
                .as_ref()
                .is_ok_and(|entry| entry.file_type().is_dir() && entry.depth() < MAX_DEPTH)
        })
        .map(|entry| entry.map(walkdir::DirEntry::into_path))
        .filter(|path| !path.as_ref().is_ok_and(|path| is_editor_leftover(path)))
}

/// Returns the folders on the way to the files. Their modes decide which files are private.
pub fn folders_below(config: &Path) -> impl Iterator<Item = PathBuf> {
    let walk = WalkDir::new(config.join("files")).follow_links(true).max_depth(MAX_DEPTH);
    let folders = walk.sort_by_file_name().into_iter().flatten();
    folders.filter(|entry| entry.file_type().is_dir()).map(walkdir::DirEntry::into_path)
}

/// Returns the mode of a file that the operator has closed to others. Where every folder from `top`
/// down is closed too, that was the umask's doing and says nothing about the file.
fn private_mode(path: &Path, top: &Path) -> Result<Option<u32>> {
    let mode = path.metadata()?.permissions().mode() & 0o777;
    if mode & READABLE_BY_OTHERS == 0 {
        for folder in path.ancestors().skip(1).take_while(|folder| folder.starts_with(top)) {
            if folder.metadata()?.permissions().mode() & OPEN_TO_OTHERS != 0 {
                return Ok(Some(mode));
            }
        }
    }
    Ok(None)
}

fn explain(error: minijinja::Error) -> anyhow::Error {
    let name = error.name().unwrap_or_default();
    let line = error.line().unwrap_or(1);
    let remedy = match error.kind() {
        minijinja::ErrorKind::UndefinedError => {
            "; templates know node, mac, group, address and env.NAME"
        }
        _ => "",
    };
    let detail = error.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
    anyhow!("{name}:{line}: {}{detail}{remedy}", error.kind())
}

impl NodeFiles {
    pub(super) fn load(config: &Path, nodes: &Nodes, warnings: &mut Vec<String>) -> Result<Self> {
        // The default environment lacks the built-in filters.
        let mut all = Self { templates: minijinja::Environment::new(), ..Self::default() };
        all.templates.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build()?);
        all.templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        all.templates.set_auto_escape_callback(|_| AutoEscape::None);
        all.templates.set_fuel(Some(MAX_TEMPLATE_STEPS));
        for path in paths_below(config) {
            let path = path?;
            let relative = path.strip_prefix(config.join("files"))?;
            let relative = relative
                .to_str()
                .with_context(|| format!("{}: give it a UTF-8 name", path.display()))?;
            let place = match relative.split('/').collect::<Vec<_>>().as_slice() {
                ["all", rest @ ..] => Some((Some(Scope::All), rest.join("/"))),
                ["groups", owner, rest @ ..] => Some((Scope::group(owner, nodes), rest.join("/"))),
                ["nodes", owner, rest @ ..] => {
                    Some((nodes.find(owner).map(Scope::Node), rest.join("/")))
                }
                _ => None,
            };
            match place.filter(|(_, target)| !target.is_empty()) {
                Some((Some(scope), target)) => {
                    all.add(scope, &target, &path, &config.join("files"))?
                }
                Some(_) => warnings.push(format!(
                    "{} is ignored: rigboot.toml names no such group or node",
                    path.display()
                )),
                None => warnings.push(format!(
                    "{} is ignored: put it below files/all, files/groups/GROUP or files/nodes/NODE",
                    path.display()
                )),
            }
        }
        Ok(all)
    }

    fn add(&mut self, scope: Scope, target: &str, path: &Path, top: &Path) -> Result<()> {
        ensure!(
            path.is_file(),
            "{}: no plain file, or over {MAX_DEPTH} folders deep",
            path.display()
        );
        let text = TextFile::read(path)?.text;
        let executable = path.metadata()?.permissions().mode() & 0o100 != 0;
        let private_mode = private_mode(path, top)?;
        self.private.extend(private_mode.map(|mode| (path.into(), mode)));
        let (target, body) = match target.strip_suffix(TEMPLATE_ENDING) {
            Some(target) => {
                let name = path.display().to_string();
                self.templates.add_template_owned(name.clone(), text).map_err(explain)?;
                (target, FileBody::Template(name))
            }
            None => (target, FileBody::Plain(text)),
        };
        let earlier = self
            .by_scope
            .entry(scope)
            .or_default()
            .insert(format!("/{target}"), SourceFile { body, executable, private_mode });
        ensure!(
            earlier.is_none(),
            "{}: another file there also makes /{target}; remove one",
            path.display()
        );
        Ok(())
    }

    pub(super) fn has_own(&self, scope: &Scope) -> bool {
        self.by_scope.contains_key(scope)
    }

    pub(super) fn private_sources(&self) -> &[(PathBuf, u32)] {
        &self.private
    }

    /// Returns the node's public files, and the private ones of the scopes that are `allowed`. If
    /// several have the same path, the narrowest scope's file wins.
    pub(super) fn render(
        &self,
        node: &NodeIdentity,
        environment: &[EnvironmentFile],
        allowed: impl Fn(&Scope) -> bool,
    ) -> Result<Vec<PlacedFile>> {
        let mut chosen = BTreeMap::new();
        for scope in node.scopes() {
            let files = self.by_scope.get(&scope).into_iter().flatten();
            chosen.extend(files.filter(|(_, file)| file.private_mode.is_none() || allowed(&scope)));
        }
        if chosen.is_empty() {
            return Ok(Vec::new());
        }
        let literal = environment.iter().flat_map(|file| match &file.content {
            Content::Literal(pairs) => pairs.as_slice(),
            Content::Shell(_) => &[],
        });
        let variables = BTreeMap::from_iter(literal.map(|(name, value)| (name, value)));
        let context = Value::from(minijinja::value::Serde(serde_json::json!({
            "node": node.name, "mac": node.mac, "group": node.group, "env": variables,
            "address": node.address.map(|address| address.to_string()).unwrap_or_default(),
        })));
        let mut size = 0;
        let render = |(path, file): (&String, &SourceFile)| {
            let &SourceFile { ref body, executable, private_mode } = file;
            let text = match body {
                FileBody::Plain(text) => text.clone(),
                FileBody::Template(name) => (self.templates.get_template(name))
                    .and_then(|template| template.render(context.clone()))
                    .map_err(explain)?,
            };
            size += text.len();
            ensure!(
                size <= MAX_BYTES,
                "with {path}, a node's files are over {MAX_BYTES} bytes; put large ones into a plugin"
            );
            Ok(PlacedFile { path: path.clone(), executable, text, private_mode })
        };
        chosen.into_iter().map(render).collect()
    }
}
