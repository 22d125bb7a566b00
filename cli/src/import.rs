//! `rigboot import`.

mod nodes;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Subcommand;
use rigboot_delivery::store::Artifacts;
use rigboot_formats::Name;
use rigboot_image_builder::image;
use rigboot_importer::{CoinbootSite, ImportItem, ImportOutcome};
use rigboot_server::config::{ConfigSource, Overrides};

use crate::context::Context;

#[derive(Subcommand)]
pub enum ImportCommand {
    /// Take over a Coinboot site's DHCP settings, environment, plugins and recipes
    Coinboot {
        /// The top of the checkout; nothing in it is changed
        #[arg(value_name = "DIR")]
        directory: PathBuf,
        /// The interface that faces the nodes [default: the one that `serve` is given]
        #[arg(long, value_name = "IF")]
        interface: Option<String>,
        /// The image that the plugins must fit; `default` is built if it is missing
        #[arg(long, default_value_t, value_name = "NAME")]
        image: Name,
    },
    /// Add the nodes in an inventory to rigboot.toml, or none if any of them is at fault
    Nodes(nodes::Arguments),
}

pub async fn run(context: &Context, command: ImportCommand) -> Result<()> {
    match command {
        ImportCommand::Coinboot { directory, interface, image } => {
            coinboot(context, &directory, interface, image).await
        }
        ImportCommand::Nodes(arguments) => nodes::run(context, arguments),
    }
}

async fn coinboot(
    context: &Context,
    directory: &Path,
    interface: Option<String>,
    image: Name,
) -> Result<()> {
    let site = CoinbootSite::open(directory, &context.data)?;
    let pending = context.pending_build()?;
    let lacks_default = |artifacts: &Artifacts| -> Result<bool> {
        Ok(image == Name::default() && artifacts.images()?.iter().all(|built| built.name != image))
    };
    let builder = if lacks_default(&pending.artifacts)? {
        image::prepare(pending, Path::new("default"), false)?
    } else {
        pending.require_image(&image)?;
        pending.lock(None, false)?
    };
    // The build that this one has waited for may have made the image.
    if lacks_default(&builder.artifacts)? {
        image::build(&builder, Path::new("default")).await?;
    }
    builder.artifacts.image(&image)?;
    let source = ConfigSource::new(&context.data, Overrides::default());
    let check_settings = |text: &str| source.check_settings(text);
    let items = site.import(&builder, &image, interface.as_deref(), &check_settings)?;
    context.report(&items, |items| describe(items))?;
    eprintln!(
        "\nNext, run `rigboot check`, and on a running head `rigboot release create --promote`."
    );
    Ok(())
}

fn describe(items: &[ImportItem]) -> String {
    let section = |items: &[ImportItem]| {
        let title = match items[0].outcome {
            ImportOutcome::Carried => "Carried over",
            ImportOutcome::Note => "Good to know",
            ImportOutcome::Left => "NOT carried over",
        };
        let lines = items.iter().map(|item| format!("\n  {}: {}", item.source, item.detail));
        format!("{title}{}", lines.collect::<String>())
    };
    Vec::from_iter(items.chunk_by(|a, b| a.outcome == b.outcome).map(section)).join("\n\n")
}
