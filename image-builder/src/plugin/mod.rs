//! `rigboot plugin build`.

pub(crate) mod container;
mod difference;
mod recipe;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use difference::Difference;
use recipe::Recipe;
use rigboot_formats::image::Image;
use rigboot_formats::plugin::{self, Manifest, Member, Needs, Plugin, PluginInfo, archive};
use rigboot_formats::{Name, megabytes};

use crate::exclusions::excludes;
use crate::files::Files;
use crate::workshop::Workshop;

pub fn built_in_recipes() -> [&'static str; 2] {
    recipe::BUILT_IN.map(|(name, _)| name)
}

/// The plugin replaces its namesake only once it is whole.
pub async fn build(shop: &Workshop, recipe: &Path, image: &Name) -> Result<Plugin> {
    let (recipe, files) = Recipe::load(recipe, shop)?;
    let image = shop.artifacts.image(image)?;
    files.check_libc(&image.packages)?;

    let key = Workshop::cache_key(&(
        &recipe,
        files.fingerprint()?,
        recipe.run.as_ref().map(|_| image.base),
    ))?;
    let intact = |plugin: &Plugin| shop.artifacts.verify(plugin.archive).is_ok();
    let plugin = match shop.recall(key).filter(intact) {
        Some(plugin) => {
            shop.say(format!("plugin {} is up to date", recipe.name));
            plugin
        }
        None => assemble(&recipe, &files, &image, shop)
            .await
            .with_context(|| format!("plugin {}", recipe.name))?,
    };
    (plugin.info.needs.check(&image.kernel_release, image.base))
        .with_context(|| format!("plugin {} does not fit image {}", recipe.name, image.name))?;
    shop.remember(key, &plugin)?;
    shop.artifacts.put_plugin(&plugin)?;
    Ok(plugin)
}

async fn assemble(
    recipe: &Recipe,
    files: &Files,
    image: &Image,
    shop: &Workshop,
) -> Result<Plugin> {
    let scratch = shop.scratch()?;
    let difference = match &recipe.run {
        Some(script) => {
            Some(difference::run(script, files, &recipe.exclude, image, shop, &scratch).await?)
        }
        None => None,
    };
    let each_member =
        |visit: &mut dyn FnMut(&Member, &mut dyn Read) -> Result<()>| match &difference {
            Some(Difference { tar, .. }) => {
                plugin::each_member(File::open(tar)?, |member, data| visit(&member, data)).map(drop)
            }
            None => files.for_each(|member, data| {
                if excludes(&recipe.exclude, &member.path) { Ok(()) } else { visit(member, data) }
            }),
        };

    let (mut unpacked_size, mut kernels) = (0, BTreeSet::new());
    each_member(&mut |member, _| {
        unpacked_size += member.footprint();
        kernels.extend(member.kernel_release());
        Ok(())
    })?;
    ensure!(kernels.len() <= 1, "it holds modules for several kernels: {kernels:?}");
    let info = PluginInfo {
        description: recipe.description.clone(),
        needs: Needs { kernel: kernels.pop_first(), base: difference.as_ref().map(|_| image.base) },
        depends: recipe.depends.clone(),
        pci: recipe.pci.clone(),
        unpacked_size,
        ..PluginInfo::new(recipe.name.clone(), &recipe.version)
    };
    let found = difference.iter().flat_map(|difference| &difference.deletions);
    let manifest = Manifest {
        info,
        deletions: recipe.delete.iter().map(|deletion| &deletion.0).chain(found).cloned().collect(),
        dpkg: difference.as_ref().map(|difference| difference.dpkg.clone()).unwrap_or_default(),
    };

    shop.say(format!("packing plugin {} ({})", recipe.name, megabytes(unpacked_size)));
    let path = scratch.join("plugin.tar.zst");
    let mut writer = archive::Writer::new(File::create(&path)?, &manifest)?;
    each_member(&mut |member, data| writer.append(member, data))?;
    writer.finish()?;
    Ok(Plugin { info: manifest.info, archive: shop.artifacts.add_file(&path)? })
}
