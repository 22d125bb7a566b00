//! `rigboot import`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Subcommand;
use rigboot_formats::Name;
use rigboot_image_builder::image;
use rigboot_importer::{Item, Outcome, Site};

use crate::context::Context;

#[derive(Subcommand)]
pub enum Command {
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
}

pub async fn run(
    context: &Context,
    Command::Coinboot { directory, interface, image }: Command,
) -> Result<()> {
    let site = Site::open(&directory, &context.data)?;
    let shop = context.workshop(false)?;
    if image == Name::default() && shop.artifacts.images()?.iter().all(|built| built.name != image)
    {
        image::build(&shop, Path::new("default")).await?;
    }
    shop.artifacts.image(&image)?;
    context.report(&site.import(&shop, &image, interface.as_deref())?, |items| describe(items))?;
    eprintln!(
        "\nNext, run `rigboot check`, and on a running head `rigboot release create --promote`."
    );
    Ok(())
}

fn describe(items: &[Item]) -> String {
    let section = |items: &[Item]| {
        let title = match items[0].outcome {
            Outcome::Carried => "Carried over",
            Outcome::Note => "Good to know",
            Outcome::Left => "NOT carried over",
        };
        let lines = items.iter().map(|item| format!("\n  {}: {}", item.source, item.detail));
        format!("{title}{}", lines.collect::<String>())
    };
    Vec::from_iter(items.chunk_by(|a, b| a.outcome == b.outcome).map(section)).join("\n\n")
}
