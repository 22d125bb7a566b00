//! Tinkerbell's `Hardware` objects, and the JSON that its older `tink hardware` command takes.

use anyhow::Result;
use rigboot_formats::text::TextFile;

use super::document::{self, Value};
use super::entry::Entry;
use super::{Format, Inventory, Key, bmc};

pub(super) const FORMAT: Format = Format {
    name: "Tinkerbell's hardware",
    sources: &[
        (Key::Mac, "dhcp.mac of the interfaces"),
        (Key::Name, "dhcp.hostname, or else the name in the metadata"),
        (Key::Address, "dhcp.ip.address of the interfaces"),
    ],
    is_format_of: |file| ["interfaces", "dhcp"].iter().all(|key| document::has_key(file, key)),
    read,
};

fn read(file: &TextFile, inventory: &mut Inventory) -> Result<Vec<Entry>> {
    let documents = document::read(file)?;
    // `kubectl get` puts several objects under `items`, and `tink hardware get` under `data`.
    let objects = documents.iter().flat_map(|document| {
        let lists = [document, document.at(&["items"]), document.at(&["data"])];
        [document].into_iter().chain(lists.into_iter().flat_map(Value::items))
    });
    let mut entries = Vec::new();
    for (number, object) in objects.enumerate() {
        for entry in read_hardware(object, number, inventory) {
            entry.add_to(&mut entries, file)?;
        }
    }
    Ok(entries)
}

fn may_boot(interface: &Value) -> bool {
    ["allowPXE", "allow_pxe"].iter().any(|key| interface.at(&["netboot", key]).is_true())
}

fn host_name(interface: &Value) -> &str {
    interface.at(&["dhcp", "hostname"]).text()
}

fn read_hardware(
    object: &Value,
    number: usize,
    inventory: &mut Inventory,
) -> impl Iterator<Item = Entry> {
    let body = object.field("spec").or(object.field("network"));
    let interfaces = body.map_or(&[][..], |body| body.value.at(&["interfaces"]).items());
    let by_preference = interfaces.iter().filter(|own| may_boot(own)).chain(interfaces);
    let host_names = by_preference.map(host_name).filter(|name| !bmc::is_mentioned_in(name));
    let other_names = [
        &["spec", "metadata", "instance", "hostname"][..],
        &["metadata", "instance", "hostname"],
        &["metadata", "name"],
    ];
    let mut names = host_names.chain(other_names.map(|path| object.at(path).text()));
    let name = names.find(|name| !name.is_empty()).unwrap_or("");
    let nics = interfaces.iter().filter_map(move |interface| {
        let dhcp = interface.field("dhcp")?;
        if dhcp.value.field("mac").is_none() {
            inventory
                .fault(dhcp.line, "this interface has no `mac`; add it, or delete the interface");
        }
        let values = [
            (Key::Name, name),
            (Key::Mac, dhcp.value.at(&["mac"]).text()),
            (Key::Address, dhcp.value.at(&["ip", "address"]).text()),
        ];
        let label = format!("{} {}", host_name(interface), dhcp.value.at(&["iface_name"]).text());
        let mut entry = Entry::new(dhcp.line, values).of_machine(&number.to_string(), &label);
        entry.is_primary = may_boot(interface);
        Some(entry)
    });
    // The file may hold other objects too, such as the `Machine` that describes a BMC.
    let is_hardware = object.at(&["kind"]).text().eq_ignore_ascii_case("hardware");
    let has_none = is_hardware && interfaces.iter().all(|own| own.field("dhcp").is_none());
    let line = object.fields().first().map_or(1, |field| field.line);
    nics.chain(has_none.then(|| Entry::new(line, [(Key::Name, name)])))
}
