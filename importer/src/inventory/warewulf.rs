//! Warewulf 4's `nodes.conf`, and the output of `wwctl node export`, which is its `nodes` alone.

use std::collections::HashMap;

use anyhow::Result;
use rigboot_formats::text::TextFile;

use super::document::{self, Field, Value};
use super::entry::Entry;
use super::{Format, Inventory, Key, nodes};

const DEVICES: &str = "network devices";
const PRIMARY: &str = "primary network";

pub(super) const FORMAT: Format = Format {
    name: "Warewulf's list of nodes",
    sources: &[
        (Key::Mac, "hwaddr of the network devices"),
        (Key::Name, "the node's key"),
        (Key::Address, "ipaddr of the network devices"),
    ],
    is_format_of: |file| [DEVICES, "nodeprofiles"].iter().any(|key| document::has_key(file, key)),
    read,
};

fn read(file: &TextFile, inventory: &mut Inventory) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for document in document::read(file)? {
        let profiles = document.at(&["nodeprofiles"]).fields().iter();
        let primaries =
            HashMap::from_iter(profiles.map(|own| (&*own.key, own.value.at(&[PRIMARY]).text())));
        let is_whole = ["nodes", "nodeprofiles"].iter().any(|key| document.field(key).is_some());
        for node in if is_whole { document.at(&["nodes"]) } else { &document }.fields() {
            for entry in read_node(node, &primaries, inventory) {
                entry.add_to(&mut entries, file)?;
            }
        }
    }
    Ok(entries)
}

/// `primaries` has the primary network of each profile. The BMC is no network device: it has the
/// key `ipmi`, which is never read.
fn read_node<'a>(
    node: &'a Field,
    primaries: &HashMap<&str, &'a str>,
    inventory: &'a mut Inventory,
) -> impl Iterator<Item = Entry> + use<'a> {
    let name = &*node.key;
    // A node's own value wins over its profiles', and a later profile's over an earlier one's.
    let profiles = node.value.at(&["profiles"]).items().iter().rev();
    let inherited = profiles.filter_map(|profile| primaries.get(profile.text()).copied());
    let own = node.value.at(&[PRIMARY]).text();
    let primary = [own].into_iter().chain(inherited).find(|network| !network.is_empty());
    let devices = node.value.at(&[DEVICES]);
    // Older versions mark the device itself.
    let is_marked = |device: &&Field| {
        ["primary", "default"].iter().any(|key| device.value.at(&[key]).is_true())
    };
    let marked = devices.fields().iter().find(is_marked).map(|device| &*device.key);
    let primary = primary.or(marked).unwrap_or("default");
    if !matches!(devices, Value::Null | Value::Map(_)) {
        inventory.fault(node.line, format!("`{DEVICES}` must be a map from names to devices"));
    }
    let nics = devices.fields().iter().filter_map(move |Field { line, key, value }| {
        if value.at(&["type"]).text().eq_ignore_ascii_case("infiniband") {
            inventory.note(nodes::INFINIBAND, *line, key);
            return None;
        }
        let address = value.field("ipaddr").or(value.field("ipcidr"));
        let values = [
            (Key::Name, name),
            (Key::Mac, value.at(&["hwaddr"]).text()),
            (Key::Address, address.map_or("", |field| field.value.text())),
        ];
        let mut entry = Entry::new(*line, values).of_machine(name, key);
        entry.is_primary = &**key == primary;
        Some(entry)
    });
    let without_devices = devices.fields().is_empty();
    nics.chain(without_devices.then(|| Entry::new(node.line, [(Key::Name, name)])))
}
