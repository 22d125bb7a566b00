//! Writes the demo's configuration, and builds what its nodes boot.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use rigboot_delivery::files;
use rigboot_formats::command::output_of;
use rigboot_formats::plugin::PluginOrigin;
use rigboot_image_builder::{check_engine, image, plugin};
use rigboot_lab::{Boot, MachineSpec, Network};

use crate::context::Context;

/// This line marks a configuration as the demo's own, which the demo may overwrite.
const FIRST_LINE: &str = "# Written by `rigboot demo`, anew each time that it starts.";

/// Starts from empty state, and returns the private key that the nodes accept.
pub async fn configure(context: &Context, specs: &[MachineSpec], logs: &Path) -> Result<PathBuf> {
    let settings = context.data.settings_file();
    let state = context.data.state();
    let belongs_to_demo = fs::read_to_string(&settings)
        .map_or(!settings.exists() && !state.exists(), |text| text.starts_with(FIRST_LINE));
    ensure!(
        belongs_to_demo,
        "{} belongs to a real head; give the demo another --data",
        context.data
    );
    ensure!(context.head().await.is_err(), "a demo is already running from {}", context.data);
    if state.exists() {
        fs::remove_dir_all(state)?;
    }
    // The head would take this file for a sign that it has lost its state.
    let _ = fs::remove_file(context.data.served_mark());
    let mut text = format!(
        "{FIRST_LINE}\n[[network]]\ninterface = \"{}\"\n\n[boot]\nkernel_args = \"console=ttyS0\"\n",
        Network::BRIDGE
    );
    for (number, spec) in (1..).zip(specs) {
        let firmware = if matches!(spec.boot, Boot::Bios) { "bios" } else { "uefi" };
        text += &format!("\n[[node]]\nmac = \"{}\"\nname = \"{firmware}{number}\"\n", spec.mac);
    }
    files::replace(settings, 0o644, text)?;

    authorize_ssh_key(context, logs)
}

/// Makes the demo's SSH key if it is missing, lets it in to the nodes, and returns its path.
fn authorize_ssh_key(context: &Context, logs: &Path) -> Result<PathBuf> {
    fs::create_dir_all(logs)?;
    let key = logs.join("ssh-key");
    if !key.exists() {
        output_of(
            Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(&key),
        )
        .context("install openssh-client")?;
    }
    let authorized = context.data.authorized_keys();
    let public = fs::read_to_string(key.with_extension("pub"))?;
    let listed = fs::read_to_string(&authorized).unwrap_or_default();
    if !listed.contains(&public) {
        files::replace(authorized, 0o644, public + &listed)?;
    }
    Ok(key)
}

pub async fn build(context: &Context) -> Result<()> {
    let builder = context.build_context(false)?;
    eprintln!("{}", image::build(&builder, Path::new("default")).await?);
    let built_in = |recipe: &str| PluginOrigin { source: recipe.into(), ..PluginOrigin::default() };
    match check_engine().await {
        Ok(()) => {
            plugin::build(&builder, built_in("amdgpu")).await?;
        }
        Err(error) => eprintln!("Going on without building the amdgpu plugin: {error}"),
    }
    plugin::build(&builder, built_in("pog-miner")).await?;
    Ok(())
}
