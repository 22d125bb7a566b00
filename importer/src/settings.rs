//! Adds to `rigboot.toml`, and never changes what is in it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use rigboot_formats::Mac;
use rigboot_formats::text::TextFile;
use serde::Serialize;
use toml::{Table, Value};

use crate::ImportReport;
use crate::dnsmasq::DhcpSettings;

fn entries(document: &Table, key: &str) -> Vec<Value> {
    document.get(key).and_then(Value::as_array).cloned().unwrap_or_default()
}

fn on_one_line(entry: &impl Serialize) -> Result<String> {
    Ok(Vec::from_iter(toml::to_string(entry)?.lines()).join(", "))
}

/// Whether two nodes have the same MAC, name or address, however it is spelt.
fn is_same_node(entry: &Value, other: &Value) -> bool {
    let field = |entry: &Value, key| {
        let text = entry.get(key)?.as_str()?;
        Some(text.parse::<Mac>().map_or(text.to_lowercase(), |mac| mac.to_string()))
    };
    ["mac", "name", "address"]
        .into_iter()
        .any(|key| field(entry, key).is_some_and(|own| field(other, key) == Some(own)))
}

fn holds_all_of(present: &Value, entry: &Value) -> bool {
    entry.as_table().into_iter().flatten().all(|(key, value)| present.get(key) == Some(value))
}

/// Returns the file's new text, if there is anything to add.
pub fn extended(
    path: &Path,
    dhcp: &DhcpSettings,
    kernel_args: &[String],
    report: &mut ImportReport,
) -> Result<Option<String>> {
    let file = if path.exists() {
        TextFile::read_plain(path)?
    } else {
        TextFile::decode(path, b"format = 1\n")?
    };
    let document: Table = file.toml()?;
    let mut additions = String::new();
    // An entry that is there from an earlier run counts as carried.
    let mut offer = |title: &str,
                     source: &str,
                     entry: &Value,
                     text: String,
                     existing: Option<&Value>|
     -> Result<()> {
        let shown = format!("{title} {}", Vec::from_iter(text.lines()).join(", "));
        match existing {
            Some(existing) if !holds_all_of(existing, entry) => {
                report.left(
                    source,
                    format!(
                        "{shown}: rigboot.toml already has {}; merge them by hand",
                        on_one_line(existing)?
                    ),
                );
                return Ok(());
            }
            Some(_) => {}
            None => additions += &format!("\n{title}\n{text}"),
        }
        report.carried(source, shown);
        Ok(())
    };

    if !kernel_args.is_empty() {
        let boot = BTreeMap::from([("kernel_args", kernel_args.join(" "))]);
        offer(
            "[boot]",
            "server/boot/coinboot.ipxe",
            &Value::try_from(&boot)?,
            toml::to_string(&boot)?,
            document.get("boot"),
        )?;
    }
    let present = entries(&document, "network");
    for network in &dhcp.networks {
        let entry = Value::try_from(network)?;
        let same_place = |other: &&Value| other.get("subnet") == entry.get("subnet");
        let existing = present
            .iter()
            .find(|other| holds_all_of(other, &entry))
            .or(present.iter().find(same_place));
        offer("[[network]]", &network.source, &entry, toml::to_string(network)?, existing)?;
    }
    let mut present = entries(&document, "node");
    for node in &dhcp.nodes {
        let entry = Value::try_from(node)?;
        let existing = present.iter().find(|other| is_same_node(other, &entry));
        offer("[[node]]", &node.source, &entry, toml::to_string(node)?, existing)?;
        if existing.is_none() {
            present.push(entry);
        }
    }
    let text = format!("{}\n\n# From Coinboot:{additions}", file.text.trim_end());
    Ok((!additions.is_empty()).then_some(text))
}
