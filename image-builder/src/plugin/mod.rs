//! `rigboot plugin build`, `rebuild` and `import`.

mod built_in;
mod coinboot;
mod difference;
pub mod import;
mod owners;
mod pack;
mod plain_archive;
mod recipe;
mod scan;
mod session;
pub mod stale;

use std::fs::File;

use anyhow::{Context, Result, bail, ensure};
pub use built_in::names as built_in_recipes;
pub use coinboot::describe_recipe as describe_coinboot_recipe;
pub(crate) use pack::Members;
use recipe::Recipe;
pub use recipe::resolve_parameters;
use rigboot_formats::Name;
use rigboot_formats::image::Image;
use rigboot_formats::plugin::uses::ImageContents;
use rigboot_formats::plugin::{
    self, BuiltPlugin, Plugin, PluginInfo, PluginManifest, PluginOrigin,
};
use rigboot_formats::release::ReleasedPlugin;
use rigboot_plugins::fit;
use session::RecipeSession;

use crate::build_context::BuildContext;
use crate::diagnosis::explain;
use crate::exclusions::excludes;
use crate::pending_build::PendingBuild;

/// Checks the recipe and all that it names, and only then waits for the lock. The build reads the
/// recipe again, since its files may change meanwhile.
pub fn prepare(
    pending: PendingBuild,
    origin: &PluginOrigin,
    refresh: bool,
) -> Result<BuildContext> {
    let recipe = Recipe::load(origin, &pending.programs)?;
    pending.require_image(&origin.image)?;
    pending.require_dependencies(&recipe.name, &recipe.depends)?;
    origin.signing.iter().try_for_each(pack::try_key)?;
    pending.lock(Some(format!("plugin {}", recipe.name)), refresh)
}

/// The plugin replaces its namesake only once it is whole.
pub async fn build(context: &BuildContext, origin: PluginOrigin) -> Result<BuiltPlugin> {
    try_build(context, origin).await.map_err(|error| explain(error, &context.data))
}

/// Opens a shell where the recipe would run. Nothing is packed.
pub async fn shell(context: &BuildContext, origin: &PluginOrigin) -> Result<()> {
    let recipe = Recipe::load(origin, &context.programs)?;
    let image = context.artifacts.image(&origin.image)?;
    let dependencies = dependencies(&recipe.name, &recipe.depends, &image, context)?;
    let scratch = &context.scratch()?;
    RecipeSession { recipe: &recipe, image: &image, dependencies: &dependencies, context, scratch }
        .shell()
        .await
}

async fn try_build(context: &BuildContext, mut origin: PluginOrigin) -> Result<BuiltPlugin> {
    let recipe = Recipe::load(&origin, &context.programs)?;
    let image = context.artifacts.image(&origin.image)?;
    origin.source.clone_from(&recipe.source);
    let dependencies = dependencies(&recipe.name, &recipe.depends, &image, context)?;
    if let Some(signing) = &origin.signing {
        // The key is tried first, because a driver takes minutes to compile.
        pack::try_key(signing)?;
    }
    let inputs = (
        &recipe,
        [recipe.files.fingerprint()?, recipe.build_files.fingerprint()?],
        Vec::from_iter(dependencies.iter().map(|plugin| plugin.archive)),
    );
    // A script's result on another image will do if it fits. A recipe without a script is quick to
    // build, and only the build checks it against the image.
    let bases = [Some(image.base)].into_iter().chain(recipe.run.is_some().then_some(None));
    let keys = bases.map(|base| BuildContext::cache_key(&(&inputs, base)));
    let keys = keys.collect::<Result<Vec<_>>>()?;
    let target = fit::Target::new(&context.artifacts, &image);
    let is_usable = |plugin: &Plugin| {
        context.artifacts.verify(plugin.archive).is_ok() && target.admit(plugin).is_ok()
    };
    let mut cached = keys.iter().filter_map(|key| context.cached_result::<Vec<Plugin>>(*key));
    let mut made = match cached.find(|made| made.iter().all(is_usable)) {
        Some(made) => {
            context.say(format!("plugin {} is up to date", recipe.name));
            made
        }
        None => (assemble(&recipe, &image, target.contents(), &dependencies, context).await)
            .with_context(|| format!("plugin {}", recipe.name))?,
    };
    keys.iter().try_for_each(|key| context.cache_result(*key, &made))?;
    if let Some(signing) = &origin.signing {
        made = made
            .into_iter()
            .map(|plugin| pack::sign(plugin, signing, context))
            .collect::<Result<_>>()?;
    }
    store(made, origin, context)
}

/// `made` is the plugin, and then its parts.
fn store(made: Vec<Plugin>, origin: PluginOrigin, context: &BuildContext) -> Result<BuiltPlugin> {
    let mut made = made.into_iter();
    let built = BuiltPlugin {
        plugin: made.next().context("nothing was made")?,
        parts: made.collect(),
        origin,
    };
    for other in context.artifacts.plugins()?.iter().filter(|other| other.name() != built.name()) {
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
        context.say(format!(
            "warning: nodes under Secure Boot will refuse {}; to sign them, build with --signing-key",
            info.unsigned_modules.join(", ")
        ));
    }
    context.artifacts.put_plugin(&built)?;
    Ok(built)
}

/// Returns all plugins that a plugin needs, however indirectly, in the order that a node applies
/// them.
fn dependencies(
    own: &Name,
    direct: &[Name],
    image: &Image,
    context: &BuildContext,
) -> Result<Vec<Plugin>> {
    let built = context.artifacts.plugins()?;
    let mut pending = direct.to_vec();
    let mut needed = Vec::<ReleasedPlugin>::new();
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
    let ordered = fit::Target::new(&context.artifacts, image).release(needed)?.plugins;
    Ok(ordered.into_iter().map(|entry| entry.plugin).collect())
}

async fn assemble(
    recipe: &Recipe,
    image: &Image,
    contents: Option<&ImageContents>,
    dependencies: &[Plugin],
    context: &BuildContext,
) -> Result<Vec<Plugin>> {
    let scratch = &context.scratch()?;
    let mut manifest = PluginManifest {
        deletions: recipe.delete.iter().map(|deletion| deletion.0.clone()).collect(),
        enable: recipe.enable.iter().map(|unit| unit.0.clone()).collect(),
        ..PluginManifest::from(PluginInfo {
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
            Some(
                RecipeSession { recipe, image, dependencies, context, scratch }
                    .run(&mut manifest)
                    .await?,
            )
        }
        None => None,
    };
    let members: &Members<'_> = &|visit| match &tar {
        Some(tar) => {
            plugin::each_member(File::open(tar)?, None, |member, data| visit(&member, data))
                .map(drop)
        }
        None => recipe.files.for_each(|member, data| {
            if excludes(&recipe.exclude, &member.path) { Ok(()) } else { visit(member, data) }
        }),
    };
    let scan = scan::ContentScan::of(members, context)?;
    scan.check(&manifest, image, dependencies, context)?;
    scan.require_modules(&recipe.modules, &manifest.info, image)?;
    if let Some(contents) = contents.filter(|_| recipe.run.is_some()) {
        let build = fit::Build {
            manifest: &manifest,
            members: &scan.members,
            libraries: scan.libraries.iter().map(String::as_str).collect(),
            script: &recipe.all_scripts,
            is_built_in: recipe.is_built_in(),
            kernel_release: &image.kernel_release,
        };
        manifest.uses = build.uses(contents);
    }
    pack::in_parts(manifest, &recipe.parts, members, &scan, context, scratch)
}
