//! `rigboot plugin build`, `rebuild` and `import`.

mod coinboot;
mod difference;
mod foreign;
pub mod import;
mod pack;
mod recipe;
mod session;
pub mod stale;
mod survey;

use std::fs::File;

use anyhow::{Context, Result, bail, ensure};
pub use coinboot::describe_recipe as describe_coinboot_recipe;
use pack::Members;
use recipe::Recipe;
pub use recipe::built_in_recipes;
use rigboot_formats::Name;
use rigboot_formats::image::Image;
use rigboot_formats::plugin::{self, BuiltPlugin, Manifest, Origin, Plugin, PluginInfo};
use rigboot_formats::release::{Release, ReleasedPlugin};
use session::Session;

use crate::exclusions::excludes;
use crate::workshop::Workshop;

/// The plugin replaces its namesake only once it is whole.
pub async fn build(shop: &Workshop, origin: Origin) -> Result<BuiltPlugin> {
    try_build(shop, origin).await.map_err(|error| shop.explain(error))
}

/// Opens a shell where the recipe would run. Nothing is packed.
pub async fn shell(shop: &Workshop, origin: &Origin) -> Result<()> {
    let (recipe, image) = (Recipe::load(origin, shop)?, shop.artifacts.image(&origin.image)?);
    let dependencies = dependencies(&recipe.name, &recipe.depends, &image, shop)?;
    let (recipe, image, scratch) = (&recipe, &image, &shop.scratch()?);
    Session { recipe, image, dependencies: &dependencies, shop, scratch }.shell().await
}

async fn try_build(shop: &Workshop, mut origin: Origin) -> Result<BuiltPlugin> {
    let (recipe, image) = (Recipe::load(&origin, shop)?, shop.artifacts.image(&origin.image)?);
    origin.source.clone_from(&recipe.source);
    let dependencies = dependencies(&recipe.name, &recipe.depends, &image, shop)?;
    if let Some(signing) = &origin.signing {
        // Not after the minutes that a driver takes to compile.
        pack::try_key(signing, shop)?;
    }
    let key = Workshop::cache_key(&(
        &recipe,
        [recipe.files.fingerprint()?, recipe.aids.fingerprint()?, image.base],
        Vec::from_iter(dependencies.iter().map(|plugin| plugin.archive)),
    ))?;
    let intact = |made: &Vec<Plugin>| {
        made.iter().all(|plugin| shop.artifacts.verify(plugin.archive).is_ok())
    };
    let mut made = match shop.recall(key).filter(intact) {
        Some(made) => {
            shop.say(format!("plugin {} is up to date", recipe.name));
            made
        }
        None => (assemble(&recipe, &image, &dependencies, shop).await)
            .with_context(|| format!("plugin {}", recipe.name))?,
    };
    shop.remember(key, &made)?;
    if let Some(signing) = &origin.signing {
        made = made
            .into_iter()
            .map(|plugin| pack::sign(plugin, signing, shop))
            .collect::<Result<_>>()?;
    }
    store(made, origin, shop)
}

/// `made` is the plugin, and then its parts.
fn store(made: Vec<Plugin>, origin: Origin, shop: &Workshop) -> Result<BuiltPlugin> {
    let mut made = made.into_iter();
    let built = BuiltPlugin {
        plugin: made.next().context("nothing was made")?,
        parts: made.collect(),
        origin,
    };
    for other in shop.artifacts.plugins()?.iter().filter(|other| other.name() != built.name()) {
        let taken = |name: &&Name| other.all().any(|plugin| plugin.info.name == **name);
        if let Some(name) = built.all().map(|plugin| &plugin.info.name).find(taken) {
            bail!(
                "plugin {} already has the name {name}; choose another with --name",
                other.name()
            );
        }
    }
    for info in
        built.all().map(|plugin| &plugin.info).filter(|info| !info.unsigned_modules.is_empty())
    {
        shop.say(format!(
            "warning: nodes under Secure Boot will refuse {}; to sign them, build with --signing-key",
            info.unsigned_modules.join(", ")
        ));
    }
    shop.artifacts.put_plugin(&built)?;
    Ok(built)
}

/// All that a plugin needs, however indirectly, in the order that a node applies them.
fn dependencies(
    own: &Name,
    direct: &[Name],
    image: &Image,
    shop: &Workshop,
) -> Result<Vec<Plugin>> {
    let built = shop.artifacts.plugins()?;
    let (mut pending, mut needed) = (direct.to_vec(), Vec::<ReleasedPlugin>::new());
    while let Some(name) = pending.pop() {
        ensure!(name != *own, "the dependencies of plugin {name} form a cycle");
        if needed.iter().all(|entry| entry.plugin.info.name != name) {
            let plugin =
                (built.iter().flat_map(BuiltPlugin::all).find(|plugin| plugin.info.name == name))
                    .with_context(|| format!("plugin {own} depends on {name}; build that first"))?;
            pending.extend(plugin.info.depends.iter().cloned());
            needed.push(ReleasedPlugin { plugin: plugin.clone(), groups: Vec::new() });
        }
    }
    let ordered = Release::assemble(image.clone(), needed)?.plugins;
    Ok(ordered.into_iter().map(|entry| entry.plugin).collect())
}

async fn assemble(
    recipe: &Recipe,
    image: &Image,
    dependencies: &[Plugin],
    shop: &Workshop,
) -> Result<Vec<Plugin>> {
    let scratch = &shop.scratch()?;
    let mut manifest = Manifest {
        deletions: recipe.delete.iter().map(|deletion| deletion.0.clone()).collect(),
        enable: recipe.enable.iter().map(|unit| unit.0.clone()).collect(),
        ..Manifest::from(PluginInfo {
            description: recipe.description.clone(),
            depends: recipe.depends.clone(),
            pci: recipe.pci.0.clone(),
            ..PluginInfo::new(recipe.name.clone(), &recipe.version)
        })
    };
    let tar = match recipe.run {
        Some(_) => {
            manifest.info.needs.base = Some(image.base);
            manifest.info.needs.plugins.extend(
                dependencies.iter().map(|plugin| (plugin.info.name.clone(), plugin.archive.hash)),
            );
            Some(Session { recipe, image, dependencies, shop, scratch }.run(&mut manifest).await?)
        }
        None => None,
    };
    let members: &Members<'_> = &|visit| match &tar {
        Some(tar) => {
            plugin::each_member(File::open(tar)?, |member, data| visit(&member, data)).map(drop)
        }
        None => recipe.files.for_each(|member, data| {
            if excludes(&recipe.exclude, &member.path) { Ok(()) } else { visit(member, data) }
        }),
    };
    let survey = survey::Survey::of(members)?;
    survey.check(&manifest, image, dependencies, shop)?;
    survey.require_modules(&recipe.modules, &manifest.info, image)?;
    pack::in_parts(manifest, &recipe.parts, members, &survey, shop, scratch)
}
