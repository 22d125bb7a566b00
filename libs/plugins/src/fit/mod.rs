//! Decides whether a plugin fits an image.
//!
//! A plugin whose recipe has a script names the `base` of the image that it was built on. It fits
//! another image too if all that it uses is the same there. A release then lists it with that
//! image's `base`, which is all that a node checks.

mod compare;
pub mod contents;
mod packages;
mod record;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result};
pub use record::Build;
use rigboot_delivery::store::Artifacts;
use rigboot_formats::image::Image;
use rigboot_formats::plugin::uses::ImageContents;
use rigboot_formats::plugin::{OTHER_IMAGE, Plugin, PluginInfo};
use rigboot_formats::release::{Release, ReleasedPlugin};

/// An image that plugins are tried on.
pub struct Target<'a> {
    artifacts: &'a Artifacts,
    image: &'a Image,
    contents: OnceCell<Option<ImageContents>>,
}

impl<'a> Target<'a> {
    pub fn new(artifacts: &'a Artifacts, image: &'a Image) -> Self {
        Self { artifacts, image, contents: OnceCell::new() }
    }

    /// Images of earlier versions of Rigboot have no such record.
    pub fn contents(&self) -> Option<&ImageContents> {
        let read = || self.artifacts.image_origin(&self.image.name).ok()?.contents;
        self.contents.get_or_init(|| read().filter(|own| own.base == self.image.base)).as_ref()
    }

    /// Fails with the reason if the plugin does not fit. Its archive is opened only if need be.
    pub fn check(&self, info: &PluginInfo, open: impl FnOnce() -> Result<File>) -> Result<()> {
        let Image { kernel_release, base, .. } = self.image;
        let built_on = info.needs.base.unwrap_or(*base);
        info.needs.check(kernel_release, built_on)?;
        if built_on == *base {
            return Ok(());
        }
        let contents = self.contents().context(OTHER_IMAGE)?;
        compare::check(BufReader::new(open()?), contents, kernel_release)
    }

    /// Returns a stored plugin as a release of the image lists it, if it fits.
    pub fn admit(&self, plugin: &Plugin) -> Result<Plugin> {
        self.check(&plugin.info, || self.artifacts.open(plugin.archive))?;
        Ok(plugin.moved_to(self.image.base))
    }

    /// Works like [`Release::assemble`], and also takes plugins that were built on other images.
    pub fn release(&self, mut plugins: Vec<ReleasedPlugin>) -> Result<Release> {
        for ReleasedPlugin { plugin, .. } in &mut plugins {
            *plugin =
                self.admit(plugin).map_err(|why| Release::misfit(self.image, &plugin.info, why))?;
        }
        Release::assemble(self.image.clone(), plugins)
    }
}

/// Returns where a member lands. In Debian, `/bin`, `/lib` and `/sbin` are links into `/usr`.
fn place_of(path: &Path) -> String {
    let is_linked = ["bin", "lib", "lib64", "sbin"].iter().any(|link| path.starts_with(link));
    format!("{}{}", if is_linked { "usr/" } else { "" }, path.to_string_lossy())
}
