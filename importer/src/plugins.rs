//! Coinboot's active plugins, and its recipes.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rigboot_formats::plugin::PluginOrigin;
use rigboot_formats::text::{MAX_TEXT_BYTES, TextFile};
use rigboot_formats::{Name, megabytes};
use rigboot_image_builder::BuildContext;
use rigboot_image_builder::plugin::{describe_coinboot_recipe, import};

use crate::{CoinbootSite, ImportReport};

/// The recipes are copied to this folder of `config/`. It keeps Coinboot's layout, since recipes
/// refer to neighbouring files.
const RECIPES: &str = "coinboot";

/// Returns each recipe's new path, by the plugin that it builds.
pub fn copy_recipes(
    site: &CoinbootSite,
    report: &mut ImportReport,
) -> Result<BTreeMap<Name, PathBuf>> {
    let sources = site.top.join("plugins/src");
    let mut recipes = BTreeMap::new();
    if !sources.exists() {
        return Ok(recipes);
    }
    for entry in walkdir::WalkDir::new(sources).sort_by_file_name() {
        let path = entry?.into_path();
        let source = site.name_of(&path);
        let Some(metadata) = path.metadata().ok().filter(fs::Metadata::is_file) else { continue };
        if metadata.len() > MAX_TEXT_BYTES {
            report.left(
                source.display(),
                format!(
                    "over {}; build the recipe that needs it where it lies",
                    megabytes(MAX_TEXT_BYTES)
                ),
            );
            continue;
        }
        let target = Path::new(RECIPES).join(source);
        let contents = fs::read(&path)?;
        let mode = if metadata.permissions().mode() & 0o100 == 0 { 0o644 } else { 0o755 };
        let placed = site.place(&target, mode, &contents, source, report)?;
        match TextFile::decode(source, &contents)
            .ok()
            .and_then(|file| describe_coinboot_recipe(&file))
        {
            Some(Ok(name)) if placed => {
                report.carried(
                    source.display(),
                    format!("config/{}, the recipe for plugin {name}", target.display()),
                );
                recipes.insert(name, rigboot_formats::DataDir::relative().config().join(target));
            }
            Some(Err(error)) => report.left(source.display(), format!("{error:#}")),
            _ => {}
        }
    }
    Ok(recipes)
}

pub fn import(
    site: &CoinbootSite,
    recipes: &BTreeMap<Name, PathBuf>,
    context: &BuildContext,
    image: &Name,
    report: &mut ImportReport,
) -> Result<()> {
    let present = context.artifacts.plugins()?;
    let mut origins: Vec<PluginOrigin> = Vec::new();
    for path in site.files_in("plugins")? {
        let source = site.name_of(&path).display();
        let mut name = match import::name_and_version(&path) {
            Ok((name, _)) => name,
            Err(error) => {
                report.left(source, format!("{error:#}"));
                continue;
            }
        };
        // Two versions of a plugin may both be active. Both apply, as they did under Coinboot.
        let plain = name.clone();
        for number in 2.. {
            if origins.iter().all(|earlier| earlier.name.as_ref() != Some(&name)) {
                break;
            }
            name = format!("{plain}-{number}").parse()?;
        }
        if present.iter().any(|built| *built.name() == name && !built.origin.imported) {
            report.note(source, format!("plugin {name} is built from a recipe here, and stays; `plugin import --name` takes this one too"));
        } else {
            origins.push(PluginOrigin {
                source: path,
                image: image.clone(),
                name: Some(name),
                ..PluginOrigin::default()
            });
        }
    }
    for (origin, outcome) in
        origins.iter().zip(import::for_every_node(context, image, origins.clone())?)
    {
        let source = site.name_of(&origin.source).display();
        match outcome {
            Ok(import::Imported { plugin, dropped, new_owners }) => {
                report.carried(&source, format!("plugin {}, for every node", plugin.name()));
                if let Some(changes) = new_owners {
                    report.note(&source, changes);
                }
                if let Some(files) = dropped {
                    report.left(&source, format!("these of its files: {files}"));
                }
            }
            Err(error) => {
                let recipe = origin.name.as_ref().and_then(|name| recipes.get(name));
                let hint = recipe.map(|path| format!(" (its recipe is {})", path.display()));
                report.left(source, format!("{error:#}{}", hint.unwrap_or_default()));
            }
        }
    }
    for inactive in ["plugins/available", "plugins/build"] {
        let archives = fs::read_dir(site.top.join(inactive)).into_iter().flatten().flatten();
        if archives
            .map(|entry| entry.file_name())
            .any(|name| name.to_string_lossy().contains(".tar"))
        {
            report.note(
                inactive,
                "only active plugins are imported; `rigboot plugin import` takes any other",
            );
        }
    }
    Ok(())
}
