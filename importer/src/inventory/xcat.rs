//! xCAT's objects, as `lsdef` prints them: in full, as a stanza file (`-z`) or compactly (`-c`).

use std::collections::HashMap;

use anyhow::Result;
use rigboot_formats::text::TextFile;

use super::entry::Entry;
use super::{Format, Inventory, Key, bmc, limits};

pub(super) const FORMAT: Format = Format {
    name: "xCAT's list of objects",
    sources: &[
        (Key::Mac, "mac"),
        (Key::Name, "the object's name"),
        (Key::Address, "ip"),
        (Key::Switch, "switch"),
    ],
    is_format_of,
    read,
};

/// The BMC's address is in `bmc`, which is never read.
const ATTRIBUTES: [&str; 6] = ["objtype", "nodetype", "hwtype", "mac", "ip", "switch"];
/// xCAT keeps switches, PDUs, chassis and service processors as objects of the type `node` too.
const EQUIPMENT: [&str; 10] =
    ["switch", "pdu", "mp", "mm", "cmm", "chassis", "hmc", "fsp", "bpa", "frame"];
const NO_MACHINE: &str = "left out as a switch, a PDU or other equipment";

type Attributes<'a> = [Option<&'a str>; ATTRIBUTES.len()];

/// A line names an object, sets an attribute, or does both.
struct Line<'a> {
    object: Option<&'a str>,
    attribute: Option<(&'a str, &'a str)>,
}

fn parse_line(line: &str) -> Option<Line<'_>> {
    fn word(text: &str) -> Option<&str> {
        let text = text.trim();
        let is_in_word = |letter: char| !letter.is_whitespace() && !",;|\"=".contains(letter);
        (!text.is_empty() && text.chars().all(is_in_word)).then_some(text)
    }
    let (start, value) = line.split_once('=').map_or((line, None), |(own, text)| (own, Some(text)));
    let (object, key) = match (start.strip_prefix("Object name:"), start.split_once(':')) {
        (Some(object), _) => (Some(word(object)?), ""),
        (None, Some((object, key))) => (Some(word(object)?), key),
        (None, None) => (None, start),
    };
    let attribute = match value {
        Some(value) => Some((word(key)?, value.trim().trim_matches('"'))),
        None if key.trim().is_empty() => None,
        None => return None,
    };
    Some(Line { object, attribute })
}

fn is_format_of(file: &TextFile) -> bool {
    let lines = || file.content_lines().filter_map(|(_, line)| parse_line(line));
    let is_known =
        |(key, _): (&str, &str)| ATTRIBUTES.iter().any(|own| own.eq_ignore_ascii_case(key));
    lines().any(|line| line.object.is_some())
        && lines().any(|line| line.attribute.is_some_and(is_known))
}

struct Object<'a> {
    line: usize,
    name: &'a str,
    own: Attributes<'a>,
    defaults: Attributes<'a>,
}

fn read(file: &TextFile, inventory: &mut Inventory) -> Result<Vec<Entry>> {
    let mut objects = Vec::<Object<'_>>::new();
    // The compact form repeats the object's name on each line.
    let mut compact = HashMap::new();
    let mut current = None;
    // A stanza named `default-node` gives values to all nodes below it.
    let mut defaults = Attributes::default();
    for (number, text) in file.content_lines() {
        let Some(Line { object, attribute }) = parse_line(text) else {
            inventory.fault(number, "this is neither `NAME:` nor `ATTRIBUTE=VALUE`; correct it");
            continue;
        };
        if let Some(name) = object {
            let new = objects.len();
            let place = attribute.map_or(new, |_| *compact.entry(name).or_insert(new));
            if place == limits::MAX_ROWS {
                return Err(file.error_on_line(number, limits::exceeded(place, "objects")));
            } else if place == new {
                objects.push(Object { line: number, name, own: Attributes::default(), defaults });
            }
            current = Some(place);
        }
        let Some((key, value)) = attribute else { continue };
        let Some(index) = ATTRIBUTES.iter().position(|own| own.eq_ignore_ascii_case(key)) else {
            continue;
        };
        match current.map(|place| &mut objects[place]) {
            None => inventory.fault(number, "this belongs to no object; put `NAME:` above it"),
            // Each node below would have to read a long value again.
            Some(_) if value.len() > limits::MAX_VALUE_CHARS => {
                inventory.fault(number, limits::exceeded(limits::MAX_VALUE_CHARS, "characters"));
            }
            Some(Object { name: "default-node", .. })
                if matches!(ATTRIBUTES[index], "mac" | "ip") && !value.is_empty() =>
            {
                inventory.fault(number, "each node needs its own value; export with `lsdef -z`");
            }
            Some(Object { name: "default-node", .. }) => defaults[index] = Some(value),
            Some(object) => {
                if object.own[index].replace(value).is_some_and(|old| old != value) {
                    inventory.fault(number, format!("{} has `{key}` twice; keep one", object.name));
                }
            }
        }
    }
    Ok(objects.iter().filter_map(|object| as_entry(object, inventory)).collect())
}

fn as_entry(object: &Object<'_>, inventory: &mut Inventory) -> Option<Entry> {
    let Object { line, name, own, defaults } = *object;
    let is_default = name.starts_with("default-") && own[0].is_none();
    let [objtype, nodetype, hwtype, mac, address, switch] =
        std::array::from_fn(|index| own[index].or(defaults[index]).unwrap_or(""));
    if is_default || !["node", ""].contains(&objtype.to_lowercase().as_str()) {
        return None;
    }
    let types = || nodetype.split(',').chain([hwtype]).map(str::trim);
    if bmc::is_mentioned_in(hwtype) {
        inventory.note(bmc::LEFT_OUT, line, name);
        return None;
    }
    // `osi` marks whatever runs an operating system.
    if types().any(|own| EQUIPMENT.contains(&own)) && types().all(|own| own != "osi") {
        inventory.note(NO_MACHINE, line, name);
        return None;
    }
    let values =
        [(Key::Name, name), (Key::Mac, mac), (Key::Address, address), (Key::Switch, switch)];
    Some(Entry::new(line, values))
}
