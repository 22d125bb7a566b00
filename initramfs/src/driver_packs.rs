//! Fetches and unpacks those of the image's driver packs that this node has a device for.

use std::fs;

use anyhow::{Context, Result};
use rigboot_delivery::files;
use rigboot_formats::image::{DriverPackAliases, Image};
use rigboot_formats::node_paths;

use crate::head::HeadClient;
use crate::modules::{devices_on, fits_any};
use crate::reporter::Reporter;

/// Returns whether the node has got any.
pub async fn install(image: &Image, head: &HeadClient<'_>, reporter: &Reporter) -> Result<bool> {
    let aliases: DriverPackAliases = files::read_json(node_paths::DRIVER_PACKS)?;
    let mut devices = devices_on(&["pci", "acpi", "platform", "usb"]);
    devices.extend(fs::read_to_string("/sys/devices/system/cpu/modalias"));
    let is_called_for = |name: &String| {
        aliases.get(name).is_some_and(|own| devices.iter().any(|device| fits_any(own, device)))
    };
    let chosen = Vec::from_iter(image.driver_packs.iter().filter(|(name, _)| is_called_for(name)));
    for (name, blob) in &chosen {
        let what = format!("driver pack {name}");
        let (archive, sources) = head.artifact(&what, **blob).await?;
        tar::Archive::new(zstd::Decoder::new(archive)?).unpack("/").context(what.clone())?;
        reporter.note(format!("{what} verified and in place: {sources}"));
    }
    Ok(!chosen.is_empty())
}
