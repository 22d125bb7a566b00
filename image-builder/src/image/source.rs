//! The container image that a profile starts from, and its layers.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rigboot_delivery::files::read_json;
use rigboot_delivery::store::hash_file;
use rigboot_formats::plugin::each_entry;
use rigboot_formats::text::TextFile;
use rigboot_formats::{DataDir, Name};
use serde_json::Value;
use walkdir::WalkDir;

use super::layers;
use crate::build_context::{BuildContext, ScratchDir};
use crate::compression;
use crate::engine::Engine;
use crate::exclusions::{PathRule, excludes};
use crate::tool::Tool;

const MAX_INDEX_DEPTH: usize = 4;

pub enum ContainerSource {
    /// A name that the container engine knows, or can pull.
    Engine(String),
    /// An OCI layout or the output of `docker save`, as a directory or a tar.
    Archive(PathBuf),
    Dockerfile(PathBuf),
}

pub struct ContainerImage {
    /// The ID changes whenever the image does.
    pub id: String,
    place: ImageLocation,
}

enum ImageLocation {
    Engine(Engine),
    File(PathBuf),
}

impl ContainerSource {
    pub async fn find(
        &self,
        profile: &Name,
        context: &BuildContext,
        scratch: &ScratchDir,
    ) -> Result<ContainerImage> {
        let engine;
        let id;
        match self {
            Self::Archive(path) => {
                let id = hash_file(&if path.is_dir() {
                    table_of_contents(path)?
                } else {
                    path.clone()
                })?;
                return Ok(ContainerImage {
                    id: id.hash.to_string(),
                    place: ImageLocation::File(path.clone()),
                });
            }
            Self::Engine(reference) => {
                engine = Engine::connect().await?;
                id = engine.find(reference, context.refresh).await?;
            }
            Self::Dockerfile(path) => {
                engine = Engine::connect().await?;
                let context_tar = scratch.join("context.tar");
                let tag = format!("localhost/rigboot-profile:{profile}");
                let name = pack_context(path, &context_tar, context)?;
                (engine
                    .build(&context_tar, &name, &tag, context.refresh, |step| {
                        context.say(format!("  {step}"))
                    })
                    .await)
                    .with_context(|| format!("cannot build {}", path.display()))?;
                id = engine.find(&tag, false).await?;
            }
        }
        Ok(ContainerImage { id, place: ImageLocation::Engine(engine) })
    }
}

/// Packs the Dockerfile's directory, and returns the Dockerfile's name in it.
fn pack_context(dockerfile: &Path, out: &Path, context: &BuildContext) -> Result<String> {
    let (directory, name) =
        dockerfile.parent().zip(dockerfile.file_name()).context("no file is named")?;
    let mut rules: Vec<PathRule> = Vec::new();
    if directory.join(".dockerignore").exists() {
        let file = TextFile::read(&directory.join(".dockerignore"))?;
        for (number, line) in file.content_lines() {
            let (sign, pattern) =
                line.strip_prefix('!').map_or(("", line), |pattern| ("!", pattern));
            let pattern = pattern.trim_start_matches("./").trim_matches('/');
            for below in ["", "/*"] {
                let rule = format!("{sign}/{pattern}{below}").parse();
                rules.push(rule.map_err(|error| file.error_on_line(number, error))?);
            }
        }
    }
    let mut tar = tar::Builder::new(File::create(out)?);
    tar.follow_symlinks(false);
    // A profile often lies in the data directory, beside the keys and this very archive.
    let data = DataDir::new(context.data.root().canonicalize()?);
    let own = [data.artifacts(), data.cache(), data.state()];
    let entries = WalkDir::new(directory).min_depth(1).sort_by_file_name().into_iter();
    for entry in entries.filter_entry(|entry| own.iter().all(|path| path != entry.path())) {
        let path = entry?.into_path();
        let relative = path.strip_prefix(directory)?;
        if relative == name || !excludes(&rules, relative) {
            tar.append_path_with_name(&path, relative)
                .with_context(|| format!("cannot pack {}", path.display()))?;
        }
    }
    tar.finish()?;
    Ok(name.to_string_lossy().into_owned())
}

impl ContainerImage {
    /// The layers' files, from the lowest up.
    pub async fn layers(&self, scratch: &ScratchDir) -> Result<Vec<PathBuf>> {
        let mut archive = scratch.join("saved.tar");
        let directory = scratch.join("saved");
        match &self.place {
            ImageLocation::File(path) if path.is_dir() => return layers_in(path),
            ImageLocation::File(path) => archive.clone_from(path),
            ImageLocation::Engine(engine) => engine.save(&self.id, &archive).await?,
        }
        std::fs::create_dir(&directory)?;
        let mut size = 0;
        each_entry(compression::open(&archive)?, |entry, _| {
            layers::add_within_limit(&mut size, entry.footprint())
        })
        .and_then(|_| Tool::new("tar").arg("-xf").arg(&archive).arg("-C").arg(&directory).run())
        .and_then(|()| layers_in(&directory))
        .with_context(|| format!("cannot read {}", archive.display()))
    }
}

fn table_of_contents(directory: &Path) -> Result<PathBuf> {
    (["manifest.json", "index.json"]
        .map(|name| directory.join(name))
        .into_iter()
        .find(|path| path.exists()))
    .context("it is neither an OCI layout nor what `docker save` writes")
}

fn layers_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let file = |name: &Value| Ok(directory.join(name.as_str().context("a layer has no name")?));
    let blob = |descriptor: &Value| -> Result<PathBuf> {
        let digest = descriptor["digest"].as_str().context("an entry has no digest")?;
        Ok(directory.join("blobs").join(digest.replace(':', "/")))
    };
    let mut document: Value = read_json(table_of_contents(directory)?)?;
    if let Some(images) = document.as_array() {
        ensure!(images.len() == 1, "it holds {} images; save just one", images.len());
        return list(&document[0]["Layers"]).iter().map(file).collect();
    }
    for _ in 0..MAX_INDEX_DEPTH {
        if document["layers"].is_array() {
            return list(&document["layers"]).iter().map(blob).collect();
        }
        let mut entries = list(&document["manifests"]);
        entries.retain(|entry| {
            entry["platform"].is_null() || entry["platform"]["architecture"] == "amd64"
        });
        entries.dedup_by(|a, b| a["digest"] == b["digest"]);
        ensure!(entries.len() == 1, "it holds {} images for x86-64; save just one", entries.len());
        document = read_json(blob(&entries[0])?)?;
    }
    bail!("its indexes nest more than {MAX_INDEX_DEPTH} deep")
}
