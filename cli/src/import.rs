//! `rigboot import`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use clap::Subcommand;
use rigboot_delivery::store::Artifacts;
use rigboot_formats::Name;
use rigboot_image_builder::image;
use rigboot_importer::spreadsheet::Sheet;
use rigboot_importer::{CoinbootSite, ImportItem, ImportOutcome};
use rigboot_server::config::{ConfigSource, NodeList, Overrides};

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
    /// Add the nodes in a spreadsheet's export to rigboot.toml, or none if any row is at fault
    Nodes {
        /// With a column `mac`, and any of name, address, group, switch and outlet
        #[arg(value_name = "FILE.csv")]
        file: PathBuf,
        /// Let the file's values replace those that rigboot.toml has
        #[arg(long)]
        overwrite: bool,
    },
}

pub async fn run(context: &Context, command: ImportCommand) -> Result<()> {
    match command {
        ImportCommand::Coinboot { directory, interface, image } => {
            coinboot(context, &directory, interface, image).await
        }
        ImportCommand::Nodes { file, overwrite } => nodes(context, &file, overwrite),
    }
}

fn nodes(context: &Context, file: &Path, overwrite: bool) -> Result<()> {
    let Sheet { rows, mut faults, ignored_columns } = Sheet::read(file)?;
    let source = ConfigSource::new(&context.data, Overrides::default());
    let lock = source.lock()?;
    let mut list = NodeList::open(&source)?;
    let mut changed = 0;
    for row in &rows {
        match list.merge(row.mac, &row.values, overwrite) {
            Ok(is_changed) => changed += usize::from(is_changed),
            Err(error) => faults.push((row.line, error.to_string())),
        }
    }
    let lines = HashMap::<_, _>::from_iter(rows.iter().map(|row| (row.mac, row.line)));
    for (mac, error) in list.faults(&Vec::from_iter(rows.iter().map(|row| row.mac)))? {
        let line = lines
            .get(&mac)
            .with_context(|| format!("mend the entry of {mac} in rigboot.toml first: {error}"))?;
        faults.push((*line, error.to_string()));
    }
    faults.sort();
    faults.iter().for_each(|(line, fault)| eprintln!("{}:{line}: {fault}", file.display()));
    ensure!(faults.is_empty(), "nothing is imported; mend the rows above");
    ensure!(!rows.is_empty(), "{} lists no node", file.display());
    if changed > 0 {
        list.save(&lock)?;
    }
    if !ignored_columns.is_empty() {
        eprintln!("these columns are left out: {}", ignored_columns.join(", "));
    }
    let unchanged = rows.len() - changed;
    context.report(&serde_json::json!({"changed": changed, "unchanged": unchanged}), |_| {
        format!("{changed} nodes added or changed, and {unchanged} listed so already")
    })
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
