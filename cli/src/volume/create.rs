//! `rigboot volume create`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context as _, Result};
use rigboot_formats::volume::{Description, VOLUMES, VolumeKind};
use rigboot_formats::{DataDir, Name, megabytes};
use rigboot_image_builder::volume::{self, Created, CudaChoice, Readers, Request, Source};

use super::service;
use crate::context::Context;

#[derive(clap::Args)]
pub struct CreateOptions {
    /// The name that jobs use, and the folder's name under /volumes
    name: Name,
    #[command(flatten)]
    source: SourceOptions,
    /// The Debian mirror that --pip takes Python from [default: Debian's own]
    #[arg(long, value_name = "URL", conflicts_with_all = ["from", "image", "dockerfile"])]
    mirror: Option<String>,
    /// Let every user read it; otherwise a listed user's volume is private
    #[arg(long)]
    shared: bool,
    /// Let every user read it, also on nodes that are not approved
    #[arg(long)]
    public: bool,
    /// The CUDA version that its programs need, or `none` [default: found in the files]
    #[arg(long, value_name = "VERSION", value_parser = parse_cuda)]
    cuda: Option<CudaChoice>,
    /// Build again with the newest packages, even if the inputs are the same
    #[arg(long)]
    refresh: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct SourceOptions {
    /// A folder of files; links that lead out of it are followed
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
    /// A container image: its name in a registry, an OCI layout, or a file from `docker save`
    #[arg(long, value_name = "REF")]
    image: Option<String>,
    /// A Dockerfile, whose folder is the context of the build
    #[arg(long, value_name = "FILE")]
    dockerfile: Option<PathBuf>,
    /// A requirements file, whose packages are installed on Debian with Python
    #[arg(long, value_name = "FILE")]
    pip: Option<PathBuf>,
}

fn parse_cuda(text: &str) -> Result<CudaChoice> {
    Ok(CudaChoice::Given(if text == "none" { None } else { Some(text.parse()?) }))
}

pub async fn run(context: &Context, options: CreateOptions) -> Result<()> {
    let CreateOptions { name, source, mirror, shared, public, cuda, refresh } = options;
    let SourceOptions { from, image, dockerfile, pip } = source;
    let source = (from.map(Source::Folder))
        .or(image.map(Source::Image))
        .or(dockerfile.map(Source::Dockerfile))
        .or(pip.map(|requirements| Source::Pip { requirements, debian_mirror: mirror }))
        .context("give --from, --image, --dockerfile or --pip")?;
    let cuda = cuda.unwrap_or(CudaChoice::FromContents);
    let readers = match (public, shared) {
        (true, _) => Readers::Public,
        (_, true) => Readers::Users,
        _ => Readers::Owner,
    };
    let service = service::client_for_caller(&context.data);
    let data = if service.is_some() { own_cache()? } else { context.data.clone() };
    let request = Request { name, source, readers, cuda, refresh, service };
    let mut sweeper = Command::new(std::env::current_exe()?);
    sweeper.arg("--data").arg(data.root()).arg("sweep-after-build");
    let created = volume::create(&data, &request, sweeper, rigboot_formats::unix_ms).await?;
    if let Some(before) = &created.before {
        mention_changes(&request.name, &before.description, &created.version.description);
    }
    context.report(&created.version, |_| describe(&created))
}

/// A pulled image may be too large for `/tmp`.
fn own_cache() -> Result<DataDir> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let in_home = || Some(std::env::home_dir()?.join(".cache"));
    let cache = named.filter(|folder| folder.is_absolute()).or_else(in_home);
    Ok(DataDir::new(cache.context("you have no home; set XDG_CACHE_HOME")?.join("rigboot")))
}

fn mention_changes(name: &Name, before: &Description, now: &Description) {
    if before.public && !now.public {
        eprintln!("{name} was public and is no longer; add --public to keep it public");
    } else if !before.owner_only && now.owner_only {
        eprintln!("{name} was shared and is now private; add --shared to keep it shared");
    }
    if let Some(owner) = before.owner.as_ref().filter(|_| now.owner.is_none()) {
        eprintln!("{name} belonged to {}, and is now the operator's", owner.name);
    }
}

fn describe(Created { version, before }: &Created) -> String {
    let (name, description) = (&version.name, &version.description);
    let outcome = match before {
        None => "created".into(),
        Some(before) if before.id() == version.id() => "unchanged".into(),
        Some(before) => format!("replaces {}", before.id().short()),
    };
    let readers = match &description.owner {
        Some(owner) if description.owner_only => format!("private to {}", owner.name),
        _ if description.public => "public".into(),
        Some(_) => "for every user of approved nodes".into(),
        None => "for approved nodes".into(),
    };
    let cuda = description.cuda.map_or("no CUDA".into(), |cuda| format!("needs CUDA {cuda}"));
    let usage = match description.kind {
        VolumeKind::Files => {
            format!("volumes = [\"{name}\"] in a job file shows it at {VOLUMES}/{name}")
        }
        VolumeKind::Image => format!("image = \"{name}\" in a job file runs the command in it"),
    };
    format!(
        "volume {}: {outcome}\n  {} files, {}, compressed to {}; {cuda}; {readers}\n  {usage}",
        version.id().short(),
        description.files,
        megabytes(description.unpacked_size),
        megabytes(version.squashfs.size),
    )
}
