//! `rigboot image`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Subcommand;
use rigboot_image_builder::image;

use crate::context::Context;
use crate::plugin::mention_stale;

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
    /// Build every image again from its profile, with the newest packages
    Rebuild,
}

pub async fn run(context: &Context, command: ImageCommand) -> Result<()> {
    match command {
        ImageCommand::Build { profile, out, refresh } => {
            if let Some(existing) =
                out.iter().flat_map(|out| out.ancestors()).find(|part| part.exists())
            {
                ensure!(
                    existing.is_dir(),
                    "--out needs a directory, and {} is none",
                    existing.display()
                );
            }
            let builder = image::prepare(context.pending_build()?, &profile, refresh)?;
            let built = image::build(&builder, &profile).await?;
            if let Some(directory) = out {
                image::export(&builder, &built.image, &directory)?;
            }
            context.report(&built.image, |_| built.to_string())?;
            mention_stale(&builder)
        }
        ImageCommand::Rebuild => {
            let builder = image::prepare_rebuild(context.pending_build()?)?;
            let all = image::rebuild(&builder).await?;
            let images = Vec::from_iter(all.iter().map(|built| &built.image));
            context.report(&images, |_| {
                Vec::from_iter(all.iter().map(ToString::to_string)).join("\n")
            })?;
            mention_stale(&builder)
        }
    }
}
