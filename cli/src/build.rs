//! `rigboot image` and `rigboot plugin`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use rigboot_delivery::store::Artifacts;
use rigboot_formats::plugin::Plugin;
use rigboot_formats::text::printable;
use rigboot_formats::{Name, megabytes};
use rigboot_image_builder::{image, plugin};

use crate::context::Context;
use crate::output::{list, or_dash, table};

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Turn a profile into a kernel and an initramfs
    Build {
        /// A TOML file, or `default` for the built-in profile
        #[arg(default_value = "default")]
        profile: PathBuf,
        /// Also write DIR/vmlinuz, DIR/initramfs and DIR/manifest.json, which boot without a head
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        /// Fetch the newest packages, whatever is cached
        #[arg(long)]
        refresh: bool,
    },
}

#[derive(Subcommand)]
pub enum PluginCommand {
    /// Turn a recipe into a plugin
    Build {
        /// A TOML file, a directory with a recipe.toml, or a built-in: amdgpu, pog-miner
        recipe: PathBuf,
        /// The image to build it for
        #[arg(long, default_value_t, value_name = "NAME")]
        image: Name,
        /// Run the recipe again, whatever is cached
        #[arg(long)]
        refresh: bool,
    },
    /// Show the plugins that are built
    List,
}

pub fn image(
    context: &Context,
    ImageCommand::Build { profile, out, refresh }: ImageCommand,
) -> Result<()> {
    let shop = context.workshop(refresh)?;
    let built = image::build(&shop, &profile)?;
    if let Some(directory) = out {
        image::export(&shop, &built.image, &directory)?;
    }
    context.report(&built.image, |_| built.to_string())
}

pub async fn plugin(context: &Context, command: PluginCommand) -> Result<()> {
    match command {
        PluginCommand::Build { recipe, image, refresh } => {
            let built = plugin::build(&context.workshop(refresh)?, &recipe, &image).await?;
            context.report(&built, |built| describe(std::slice::from_ref(built)))
        }
        PluginCommand::List => {
            context.report(&Artifacts::in_data_dir(&context.data).plugins()?, |all| describe(all))
        }
    }
}

fn describe(plugins: &[Plugin]) -> String {
    let row = |Plugin { info, archive }: &Plugin| {
        [
            info.name.to_string(),
            printable(&info.version, 40),
            megabytes(archive.size),
            megabytes(info.unpacked_size),
            or_dash(info.needs.kernel.as_ref()),
            list(&info.depends),
            list(&info.pci),
        ]
    };
    table(
        ["PLUGIN", "VERSION", "SIZE", "UNPACKED", "KERNEL", "DEPENDS", "PCI"],
        plugins.iter().map(row),
    )
}
