//! Edits the `[[node]]` entries of `rigboot.toml` for the operator, and keeps all else as it is.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use ipnet::Ipv4Net;
use rigboot_delivery::operator_files::EditLock;
use rigboot_formats::text::{MAX_TEXT_BYTES, TextFile};
use rigboot_formats::{Mac, Name, megabytes};
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table};

use super::edit::set_text;
use super::mac_list::MAX_MACS;
use super::nodes::Nodes;
use super::scope::{Owners, owner_in};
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
    /// These are the names that environment files and folders are for.
    owners_of_files: HashSet<String>,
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

/// The head keeps a node's keys under its first MAC, so a further one goes at the end.
fn add_mac(entry: &mut Table, nic: Mac) {
    let Some(macs) = entry.get_mut("mac").and_then(Item::as_value_mut) else { return };
    if !macs.is_array() {
        let decor = macs.decor().clone();
        *macs = toml_edit::Value::from_iter(macs.as_str().map(String::from));
        *macs.decor_mut() = decor;
    }
    if let Some(list) = macs.as_array_mut() {
        list.push(nic.to_string());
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
        let owned = Owners::Nodes.paths(&source.data.config());
        let names = owned.iter().filter_map(|path| path.file_name()?.to_str());
        let owners_of_files = names.map(|name| owner_in(name).to_lowercase()).collect();
        Ok(Self { source, file, document, entries, indices, further_macs, owners_of_files })
    }

    /// Returns the subnets that the head serves, or none if they cannot be known here.
    pub fn subnets(&self) -> Result<Vec<Ipv4Net>> {
        let served = self.source.networks_if_known(&self.file)?;
        Ok(served.networks.iter().map(|network| network.subnet).collect())
    }

    /// Returns the first MAC of each entry that has a name.
    pub fn names(&self) -> HashMap<Name, Mac> {
        let name = |index: usize| text_of(&self.entries[index], "name")?.parse().ok();
        self.indices.iter().filter_map(|(mac, index)| Some((name(*index)?, *mac))).collect()
    }

    fn owner_of(&self, nic: Mac) -> Option<Mac> {
        self.further_macs.get(&nic).copied().or(self.indices.contains_key(&nic).then_some(nic))
    }

    /// Returns the MAC by which the head knows, or will know, the machine that has these NICs.
    pub fn node_with(&self, nics: &[Mac]) -> Result<Mac> {
        ensure!(
            nics.len() <= MAX_MACS,
            "this node has more than the limit of {MAX_MACS} MACs; keep those that it boots from"
        );
        let mut owners = nics.iter().filter_map(|nic| self.owner_of(*nic));
        let mac = owners.next().or(nics.first().copied()).context("this node has no MAC")?;
        if let Some(other) = owners.find(|other| *other != mac) {
            bail!("rigboot.toml lists {mac} and {other} as two nodes; merge those entries first");
        }
        Ok(mac)
    }

    /// Returns whether anything changed. Only with `overwrite` may a value replace another, or a
    /// listed node get a further MAC, which ends its binding to a switch port.
    pub fn merge(
        &mut self,
        nics: &[Mac],
        values: &[(&str, String)],
        overwrite: bool,
    ) -> Result<bool> {
        let mac = self.node_with(nics)?;
        let is_new = !self.indices.contains_key(&mac);
        if is_new {
            self.indices.insert(mac, self.entries.len());
            self.entries.push(Table::from_iter([("mac", mac.to_string())]));
        }
        let further = Vec::from_iter(nics.iter().filter(|nic| self.owner_of(**nic).is_none()));
        let mut changed = is_new || !further.is_empty();
        let entry = &mut self.entries[self.indices[&mac]];
        for &nic in further {
            ensure!(
                is_new || overwrite,
                "rigboot.toml lists {mac} without the further MAC {nic}; to add it, add --overwrite"
            );
            add_mac(entry, nic);
            self.further_macs.insert(nic, mac);
        }
        for (key, text) in values {
            match text_of(entry, key) {
                Some(old) if old.eq_ignore_ascii_case(text) => continue,
                Some(old) if !overwrite => {
                    bail!(
                        "rigboot.toml gives {mac} the {key} {old:?}; to change that, add --overwrite",
                    )
                }
                Some(old)
                    if *key == "name" && self.owners_of_files.contains(&old.to_lowercase()) =>
                {
                    bail!(
                        "{old} has files of its own; first run `rigboot node rename {old} {text}`"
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
        let text = self.take_text()?;
        self.source.save_settings(lock, &self.file.text, &text)
    }

    /// Fails where [`Self::save`] would refuse the result, and writes nothing.
    pub fn check(mut self) -> Result<()> {
        let text = self.take_text()?;
        self.source.check_settings(&text)
    }

    fn take_text(&mut self) -> Result<String> {
        let entries = std::mem::take(&mut self.entries).into_iter();
        let (old, new): (Vec<_>, Vec<_>) = entries.partition(|entry| entry.position().is_some());
        let mut document = std::mem::take(&mut self.document);
        document.insert("node", Item::ArrayOfTables(ArrayOfTables::from_iter(old)));
        // New entries go below any closing comments.
        let added = new.iter().map(|entry| format!("\n[[node]]\n{entry}"));
        let text = format!("{document}{}", added.collect::<String>());
        ensure!(
            text.len() as u64 <= MAX_TEXT_BYTES,
            "rigboot.toml would be larger than the limit of {}",
            megabytes(MAX_TEXT_BYTES)
        );
        Ok(text)
    }
}
