//! Takes on the operator's settings, at boot and whenever the agent is told to.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;

use anyhow::Result;
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::files;
use rigboot_formats::node_paths;
use rigboot_formats::wire::{Credentials, SETTINGS_PATH, Settings};

use crate::placement::Placement;
use crate::{environment, identity};

const AUTHORIZED_KEYS: &str = "/root/.ssh/authorized_keys";

pub fn apply(settings: Settings) -> Result<()> {
    let Settings { name, group, authorized_keys, mut environment, secrets } = settings;
    let mut placement = Placement::begin("/")?;
    for file in &environment.placed {
        placement.write(&file.path, if file.executable { 0o755 } else { 0o644 }, &file.text)?;
    }
    identity::set_name(&name, &mut placement)?;
    placement.append(AUTHORIZED_KEYS, 0o600, &(authorized_keys.join("\n") + "\n"))?;
    DirBuilder::new().recursive(true).mode(0o700).create(node_paths::SECRETS)?;
    for (name, value) in secrets {
        placement.write(&format!("{}/{name}", node_paths::SECRETS), 0o600, value)?;
    }
    // Last, so that scripts can read all of the above.
    let built_in = [("RIGBOOT_NODE", name.as_str()), ("RIGBOOT_GROUP", group.as_str())];
    environment.files.splice(..0, environment::of_image_and_plugins(&placement));
    environment::install(&environment::evaluate(&environment, &built_in)?, &mut placement)?;
    placement.finish()
}

pub fn apply_anew() -> Result<()> {
    let head = Endpoint::from(files::read_json::<Credentials>(node_paths::CREDENTIALS)?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    apply(runtime.block_on(head.get(SETTINGS_PATH))?)
}
