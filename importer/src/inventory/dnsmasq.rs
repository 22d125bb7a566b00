//! The `dhcp-host=` lines among dnsmasq's settings.

use anyhow::{Result, bail, ensure};
use rigboot_formats::text::TextFile;

use super::entry::Entry;
use super::{Format, Inventory, Key, values};
use crate::dnsmasq::{ConfigLine, lease_seconds};

pub(super) const FORMAT: Format = Format {
    name: "dnsmasq's settings",
    sources: &[
        (Key::Mac, "the hardware addresses in dhcp-host"),
        (Key::Name, "the host name in dhcp-host"),
        (Key::Address, "the IPv4 address in dhcp-host"),
    ],
    is_format_of: |file| {
        let is_host = |(key, _): (&str, &str)| key.trim().eq_ignore_ascii_case("dhcp-host");
        file.content_lines().any(|(_, line)| line.split_once('=').is_some_and(is_host))
    },
    read,
};

pub(super) const REFUSED: &str = "left out, because the DHCP server is told to ignore it";
pub(super) const OTHER_FILE: &str = "not read; import any hosts in that file separately";
const WILDCARD: &str = "left out, because it matches many MACs";
const OTHER_SETTING: &str = "left out, because it has a MAC but is no dhcp-host";

/// These fields say how dnsmasq treats a host, or give its IPv6 address.
pub(super) fn is_option(field: &str) -> bool {
    let field = field.to_lowercase();
    ["id:", "set:", "tag:", "net:", "["].iter().any(|start| field.starts_with(start))
        || lease_seconds(&field).is_some()
}

fn read(file: &TextFile, inventory: &mut Inventory) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for (number, text) in file.content_lines() {
        let line = ConfigLine::parse(file, (number, text));
        let has_field = |fits: fn(&str) -> bool| line.fields.iter().any(|field| fits(field));
        match line.key.as_str() {
            "dhcp-host" if has_field(|field| field.eq_ignore_ascii_case("ignore")) => {
                inventory.note(REFUSED, number, line.text);
            }
            "dhcp-host" if has_field(|field| field.contains('*') && !is_option(field)) => {
                inventory.note(WILDCARD, number, line.text);
            }
            "dhcp-host" => match read_host(number, &line.fields) {
                Ok(entry) => entry.add_to(&mut entries, file)?,
                Err(error) => inventory.fault(number, error),
            },
            "dhcp-hostsfile" | "dhcp-hostsdir" | "conf-file" | "conf-dir" | "read-ethers" => {
                inventory.note(OTHER_FILE, number, line.text);
            }
            _ if has_field(values::is_mac) => inventory.note(OTHER_SETTING, number, line.text),
            key if key.split([',', ' ']).any(values::is_mac) => {
                inventory.fault(number, "this is no setting; put `dhcp-host=` before the host");
            }
            _ => {}
        }
    }
    Ok(entries)
}

/// The fields may stand in any order, so each is known by its form.
fn read_host(line: usize, fields: &[&str]) -> Result<Entry> {
    let (mut macs, mut names, mut addresses) = (Vec::new(), Vec::new(), Vec::new());
    for &field in fields.iter().filter(|field| !is_option(field)) {
        if field.contains(':') {
            // A MAC may begin with its type of hardware, and 1 is Ethernet.
            macs.push(field.strip_prefix("01-").or(field.strip_prefix("1-")).unwrap_or(field));
        } else if field.matches('-').count() >= 4 && values::resembles_mac(field) {
            macs.push(field);
        } else if field.split_once('.').is_some_and(|(start, _)| start.parse::<u32>().is_ok()) {
            addresses.push(field);
        } else {
            names.push(field);
        }
    }
    if let [first, second, ..] = names[..] {
        bail!("both {first:?} and {second:?} would be the name; look for a typing error");
    }
    ensure!(
        !macs.is_empty() || !names.is_empty(),
        "this host has no MAC; add it, or delete the line"
    );
    let (macs, name, addresses) = (macs.join(","), names.concat(), addresses.join(","));
    Ok(Entry::new(line, [(Key::Mac, &*macs), (Key::Name, &name), (Key::Address, &addresses)]))
}
