//! Edits the `[[node]]` entries of `rigboot.toml` for the operator, and keeps all else as it is.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use rigboot_delivery::operator_files::EditLock;
use rigboot_formats::text::TextFile;
use rigboot_formats::{Mac, Name};
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table};

use super::edit::set_text;
use super::nodes::Nodes;
use super::settings_file::SettingsFile;
use super::source::ConfigSource;

pub struct NodeList<'a> {
    source: &'a ConfigSource,
    file: TextFile,
    document: DocumentMut,
    entries: Vec<Table>,
    /// This maps each MAC to its index in `entries`.
    indices: HashMap<Mac, usize>,
    /// This leads from each of a node's other NICs to its first.
    further_macs: HashMap<Mac, Mac>,
}

fn text_of<'a>(entry: &'a Table, key: &str) -> Option<&'a str> {
    entry.get(key)?.as_str().map(str::trim)
}

fn set(entry: &mut Table, key: &str, text: &str) {
    match entry.get_mut(key).and_then(Item::as_value_mut) {
        Some(old) => set_text(old, text),
        None => entry[key] = toml_edit::value(text),
    }
}

impl<'a> NodeList<'a> {
    /// To save the list later, take [`ConfigSource::lock`] before this call.
    pub fn open(source: &'a ConfigSource) -> Result<Self> {
        let file = source.settings_to_edit()?;
        let nodes = file.toml::<SettingsFile>()?.node;
        let lists = || nodes.iter().map(|node| &node.get_ref().mac);
        let indices = lists().map(|list| list.first()).zip(0..).collect();
        let further =
            lists().flat_map(|list| list.all()[1..].iter().map(|&nic| (nic, list.first())));
        let mut document: DocumentMut = file.text.parse()?;
        let entries = document.remove("node").map(Item::into_array_of_tables);
        let entries = Vec::from_iter(entries.into_iter().flatten().flatten());
        let further_macs = further.collect();
        Ok(Self { source, file, document, entries, indices, further_macs })
    }

    /// Returns whether anything changed. Only with `overwrite` may a value replace another.
    pub fn merge(&mut self, mac: Mac, values: &[(&str, String)], overwrite: bool) -> Result<bool> {
        let mac = self.further_macs.get(&mac).copied().unwrap_or(mac);
        let mut changed = !self.indices.contains_key(&mac);
        if changed {
            self.indices.insert(mac, self.entries.len());
            self.entries.push(Table::from_iter([("mac", mac.to_string())]));
        }
        let entry = &mut self.entries[self.indices[&mac]];
        for (key, text) in values {
            match text_of(entry, key) {
                Some(old) if old.eq_ignore_ascii_case(text) => continue,
                Some(old) if !overwrite => {
                    bail!(
                        "rigboot.toml gives {mac} the {key} {old:?}; to change that, add --overwrite",
                    )
                }
                _ => set(entry, key, text),
            }
            changed = true;
        }
        Ok(changed)
    }

    /// Gives the entry named `name` to another machine, and returns the MAC that it had.
    pub fn hand_over(&mut self, name: &Name, successor: Mac) -> Result<Mac> {
        let is_named = |index: usize| {
            text_of(&self.entries[index], "name")
                .is_some_and(|own| own.eq_ignore_ascii_case(name.as_str()))
        };
        let (&old, &index) = (self.indices.iter().find(|(_, index)| is_named(**index)))
            .with_context(|| {
                format!("no [[node]] entry is named {name}, so there is no name to take over")
            })?;
        ensure!(
            !self.indices.contains_key(&successor)
                && self.further_macs.get(&successor).is_none_or(|first| *first == old),
            "rigboot.toml already lists {successor}; remove that entry first"
        );
        let entry = &mut self.entries[index];
        match entry["mac"].as_array_mut() {
            // The other NICs may be cards that have moved to the new mainboard.
            Some(list) => {
                list.retain(|nic| nic.as_str().and_then(|nic| nic.parse().ok()) != Some(successor));
                list.replace(0, successor.to_string());
            }
            None => set(entry, "mac", &successor.to_string()),
        }
        self.indices.remove(&old);
        self.indices.insert(successor, index);
        Ok(old)
    }

    /// Returns the entries that the head would refuse. When two entries clash, the fault goes to
    /// the one that comes later in `edited`. An entry that is not in `edited` counts as earlier.
    pub fn faults(&self, edited: &[Mac]) -> Result<Vec<(Mac, anyhow::Error)>> {
        let file = TextFile::decode(&self.file.path, self.document.to_string().as_bytes())?;
        let written: SettingsFile = file.toml()?;
        let networks = self.source.networks_if_known(&file)?;
        let mut nodes = Nodes::resolve(written.group, Vec::new(), &networks, &file)?;
        let rank = HashMap::<_, _>::from_iter(edited.iter().zip(0_usize..));
        let mut order = Vec::from_iter(&self.indices);
        order.sort_by_key(|(mac, index)| (rank.get(mac), **index));
        let fault = |(mac, index): (&Mac, &usize)| {
            let node = toml::from_str(&self.entries[*index].to_string());
            let node = node.map_err(|error| anyhow::Error::msg(error.message().to_owned()));
            Some((*mac, node.and_then(|node| nodes.add(node, &networks)).err()?))
        };
        Ok(order.into_iter().filter_map(fault).collect())
    }

    pub fn save(mut self, lock: &EditLock) -> Result<()> {
        let (old, new): (Vec<_>, Vec<_>) =
            self.entries.into_iter().partition(|entry| entry.position().is_some());
        self.document.insert("node", Item::ArrayOfTables(ArrayOfTables::from_iter(old)));
        // New entries go below any closing comments.
        let added = new.iter().map(|entry| format!("\n[[node]]\n{entry}"));
        let text = format!("{}{}", self.document, added.collect::<String>());
        self.source.save_settings(lock, &self.file.text, &text)
    }
}
