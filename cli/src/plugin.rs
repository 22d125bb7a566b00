//! `rigboot plugin`.

use std::path::{PathBuf, absolute};

use anyhow::{Context as _, Result, ensure};
use clap::Subcommand;
use rigboot_delivery::store::Artifacts;
use rigboot_formats::plugin::{BuiltPlugin, Plugin, PluginOrigin, SigningKey};
use rigboot_formats::text::printable;
use rigboot_formats::{Name, megabytes};
use rigboot_image_builder::BuildContext;
use rigboot_image_builder::plugin::{self, import, stale};
use serde::Serialize;

use crate::context::Context;
use crate::output::{list, table};

const PATTERNS_SHOWN: usize = 2;

#[derive(Subcommand)]
pub enum PluginCommand {
    /// Turn a recipe into a plugin
    Build {
        #[arg(help = format!(
            "A TOML file, a directory with a recipe.toml, a Coinboot recipe, or a built-in: {}",
            plugin::built_in_recipes()
        ))]
        recipe: PathBuf,
        #[command(flatten)]
        target: PluginOptions,
        /// Set one of the recipe's parameters; a VALUE of @FILE is that file, or its text
        #[arg(long = "set", value_name = "PARAMETER=VALUE", value_parser = parameter)]
        parameters: Vec<(String, String)>,
        /// Sign its kernel modules for Secure Boot with this private key
        #[arg(long, value_name = "FILE", requires = "signing_certificate")]
        signing_key: Option<PathBuf>,
        /// The key's certificate, which the nodes have enrolled
        #[arg(long, value_name = "FILE", requires = "signing_key")]
        signing_certificate: Option<PathBuf>,
        /// Run the recipe again, whatever is cached
        #[arg(long)]
        refresh: bool,
        /// Open a shell in the build container instead, and pack nothing
        #[arg(long)]
        shell: bool,
    },
    /// Rebuild the plugins that no longer fit their image or their dependencies
    Rebuild,
    /// Take in a .tar.gz or .tar.zst: Rigboot's, Coinboot's, or any tar of files for /
    Import {
        /// The archive file
        archive: PathBuf,
        #[command(flatten)]
        target: PluginOptions,
        /// Keep the owners' IDs in a plain tar; otherwise root gets the files of whoever packed it
        #[arg(long)]
        keep_owners: bool,
    },
    /// Show the plugins that are built
    List,
    /// Leave a plugin out of new releases; existing releases keep it
    Remove {
        /// The plugin's name
        name: Name,
    },
}

#[derive(clap::Args)]
pub struct PluginOptions {
    /// The image that it must fit
    #[arg(long, default_value_t, value_name = "NAME")]
    image: Name,
    /// Give the plugin this name in place of its own
    #[arg(long)]
    name: Option<Name>,
    /// The plugins that it needs and overrides, in place of those that its recipe names
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    depends: Option<Vec<Name>>,
}

impl PluginOptions {
    fn origin(self, source: PathBuf) -> PluginOrigin {
        PluginOrigin {
            source,
            image: self.image,
            name: self.name,
            depends: self.depends,
            ..PluginOrigin::default()
        }
    }
}

fn parameter(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write PARAMETER=VALUE")?;
    Ok((name.trim().into(), value.trim().into()))
}

#[derive(Serialize)]
struct ListedPlugin {
    #[serde(flatten)]
    built: BuiltPlugin,
    /// This says why the plugin must be built again, if it must.
    stale: Option<String>,
}

pub async fn run(context: &Context, command: PluginCommand) -> Result<()> {
    let artifacts = Artifacts::in_data_dir(&context.data);
    let listed = |all: Vec<BuiltPlugin>| -> Result<Vec<ListedPlugin>> {
        let mut stale = stale::find(&artifacts)?;
        Ok(all
            .into_iter()
            .map(|built| ListedPlugin { stale: stale.remove(built.name()), built })
            .collect())
    };
    let show_one = |built, builder: &BuildContext| {
        context.report(&ListedPlugin { built, stale: None }, |one| {
            describe(std::slice::from_ref(one))
        })?;
        mention_stale(builder)
    };
    match command {
        PluginCommand::Build {
            recipe,
            target,
            parameters,
            signing_key,
            signing_certificate,
            refresh,
            shell,
        } => {
            let signing = match signing_key.zip(signing_certificate) {
                Some((key, certificate)) => {
                    Some(SigningKey { key: absolute(key)?, certificate: absolute(certificate)? })
                }
                None => None,
            };
            let origin = PluginOrigin {
                parameters: plugin::resolve_parameters(&recipe, parameters)?,
                signing,
                ..target.origin(recipe)
            };
            let builder = plugin::prepare(context.pending_build()?, &origin, refresh)?;
            if shell {
                plugin::shell(&builder, &origin).await
            } else {
                show_one(plugin::build(&builder, origin).await?, &builder)
            }
        }
        PluginCommand::Import { archive, target, keep_owners } => {
            let origin = PluginOrigin { keep_owners, ..target.origin(archive) };
            let builder = import::prepare(context.pending_build()?, &origin)?;
            show_one(import::one(&builder, origin)?, &builder)
        }
        PluginCommand::Rebuild => {
            let mut rebuilt = Vec::new();
            let mut failed = Vec::new();
            for (name, outcome) in stale::rebuild(&context.build_context(false)?).await? {
                match outcome {
                    Ok(built) => rebuilt.push(built),
                    Err(error) => {
                        eprintln!("rigboot: {error:#}");
                        failed.push(name);
                    }
                }
            }
            context.report(&listed(rebuilt)?, |all| {
                if all.is_empty() { "no plugin was rebuilt".into() } else { describe(all) }
            })?;
            ensure!(
                failed.is_empty(),
                "cannot rebuild {}; mend the cause, or see `rigboot plugin remove`",
                list(&failed)
            );
            Ok(())
        }
        PluginCommand::List => context.report(&listed(artifacts.plugins()?)?, |all| describe(all)),
        PluginCommand::Remove { name } => {
            artifacts.require_plugin(&name)?;
            context.build_context(false)?.artifacts.remove_plugin(&name)
        }
    }
}

pub fn mention_stale(builder: &BuildContext) -> Result<()> {
    let stale = stale::find(&builder.artifacts)?;
    if !stale.is_empty() {
        eprintln!(
            "these plugins no longer fit: {}; run `rigboot plugin rebuild`",
            list(stale.keys())
        );
    }
    Ok(())
}

fn describe(plugins: &[ListedPlugin]) -> String {
    let row = |Plugin { info, archive }: &Plugin, stale: &Option<String>| {
        let kernel = info.needs.kernel.iter().map(|release| format!("kernel {release}"));
        let needs = kernel.chain(info.depends.iter().map(Name::to_string));
        let matches = match info.pci.split_at_checked(PATTERNS_SHOWN) {
            _ if info.pci.is_empty() => "every node".into(),
            Some((shown, rest @ [_, ..])) => format!("{} and {} more", list(shown), rest.len()),
            _ => list(&info.pci),
        };
        let state = match stale {
            Some(_) if info.part_of.is_some() => "REBUILD".into(),
            Some(why) => format!("REBUILD: {why}"),
            None if info.unsigned_modules.is_empty() => "ok".into(),
            None => "ok, but not for Secure Boot".into(),
        };
        [
            info.name.to_string(),
            printable(&info.version, 40),
            megabytes(archive.size),
            megabytes(info.unpacked_size),
            list(needs),
            matches,
            state,
        ]
    };
    let rows = plugins
        .iter()
        .flat_map(|ListedPlugin { built, stale }| built.all().map(|plugin| row(plugin, stale)));
    table(["PLUGIN", "VERSION", "SIZE", "UNPACKED", "NEEDS", "MATCHES", "STATE"], rows)
}
