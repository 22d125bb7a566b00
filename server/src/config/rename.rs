//! Renames a group or a node in every file of the configuration.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_delivery::operator_files::EditLock;
use rigboot_formats::text::TextFile;
use rigboot_formats::{Mac, Name};
use toml_edit::{DocumentMut, Item, TableLike, Value};

use super::edit::set_text;
use super::files::{TEMPLATE_ENDING, tree};
use super::gpu_model::GpuModel;
use super::scope::{Owners, owner_in};
use super::watch::Listing;
use super::{ConfigSource, RATES_FILE};

/// The edits of one rename, checked and not yet made.
///
/// `rigboot.toml` is saved last, so that a rename which was cut short can be run again. The head
/// refuses every state in between.
pub struct Renaming<'a> {
    source: &'a ConfigSource,
    before: String,
    settings: DocumentMut,
    /// This is `settings` before any edit. It may differ from `before` in its white space.
    unedited: String,
    rates: Option<String>,
    moves: Vec<(PathBuf, PathBuf)>,
}

impl<'a> Renaming<'a> {
    fn begin(source: &'a ConfigSource, file: TextFile) -> Result<Self> {
        // This parser's errors name the file and the line.
        file.toml::<toml::Table>()?;
        let settings: DocumentMut = file.text.parse()?;
        let unedited = settings.to_string();
        Ok(Self { source, before: file.text, settings, unedited, rates: None, moves: Vec::new() })
    }

    /// This also finishes a rename that was begun by hand.
    pub fn of_group(source: &'a ConfigSource, old: &Name, new: &Name) -> Result<Self> {
        ensure!(![old, new].contains(&&Name::default()), "the group `default` keeps its name");
        let mut renaming = Self::begin(source, source.settings_to_edit()?)?;
        let settings = &mut renaming.settings;
        let [has_old, has_new] = [old, new].map(|name| {
            values(settings, "group", "name").into_iter().any(|value| is_name(value, name))
        });
        ensure!(has_old || has_new, "rigboot.toml has no [[group]] named {old}");
        ensure!(!has_old || !has_new, "there is a group named {new} already");
        for (table, key) in [("group", "name"), ("node", "group"), ("mount", "groups")] {
            let named = values(settings, table, key).into_iter();
            named
                .filter(|value| is_name(value, old))
                .for_each(|value| set_text(value, new.as_str()));
        }
        let proof = settings.get_mut("proof").and_then(Item::as_table_like_mut);
        rename_rates(proof.and_then(|proof| proof.get_mut("gpu")), old, new)?;
        let rates_path = source.data.config().join(RATES_FILE);
        if rates_path.exists() {
            let mut rates: DocumentMut = TextFile::read_plain(&rates_path)?.text.parse()?;
            renaming.rates =
                rename_rates(rates.get_mut("gpu"), old, new)?.then(|| rates.to_string());
        }
        renaming.plan_moves(
            Owners::Groups,
            |owner| owner.parse().ok().as_ref() == Some(old),
            new,
        )?;
        Ok(renaming)
    }

    /// This also finishes a rename that was begun by hand. Returns the node's MAC too.
    pub fn of_node(source: &'a ConfigSource, old: &Name, new: &Name) -> Result<(Self, Mac)> {
        let file = source.settings_to_edit()?;
        let nodes = source.nodes_in(&file)?;
        let mut renaming = Self::begin(source, file)?;
        let [with_old, with_new] = [old, new].map(|name| nodes.find(name.as_str()));
        renaming.plan_moves(
            Owners::Nodes,
            |owner| owner.parse().ok().as_ref() == Some(old),
            new,
        )?;
        let mac = with_old.or(with_new.filter(|_| !renaming.moves.is_empty()));
        let mac = mac.with_context(|| format!("no [[node]] entry is named {old}"))?;
        ensure!(with_new.is_none_or(|other| other == mac), "another node is named {new} already");
        // A node that was given by its MAC may have files under its name.
        let present = nodes.name_of(mac);
        if present != *old && present != *new {
            return Self::of_node(source, &present, new);
        }
        let is_its_mac =
            |value: &mut Value| value.as_str().and_then(|own| own.parse().ok()) == Some(mac);
        let mut entries = tables(&mut renaming.settings, "node");
        let place = entries
            .iter_mut()
            .position(|entry| values_in(*entry, "mac").into_iter().any(is_its_mac));
        let entry = entries.swap_remove(place.with_context(|| {
            format!("rigboot.toml does not list {mac}; name it in a new [[node]] entry, which also lets it have secrets")
        })?);
        match entry.get_mut("name").and_then(Item::as_value_mut) {
            Some(name) => set_text(name, new.as_str()),
            None => drop(entry.insert("name", toml_edit::value(new.as_str()))),
        }
        Ok((renaming, mac))
    }

    /// Puts the files that are named by a node's MAC under its name, so that they outlast the MAC.
    pub fn of_files(source: &'a ConfigSource, name: &Name) -> Result<Self> {
        let file = source.settings_to_edit()?;
        let nodes = source.nodes_in(&file)?;
        let mut renaming = Self::begin(source, file)?;
        let node = nodes.find(name.as_str());
        let is_by_mac = |owner: &str| {
            node.is_some()
                && nodes.find(owner) == node
                && !owner.eq_ignore_ascii_case(name.as_str())
        };
        renaming.plan_moves(Owners::Nodes, is_by_mac, name)?;
        Ok(renaming)
    }

    fn plan_moves(
        &mut self,
        owners: Owners,
        is_old: impl Fn(&str) -> bool,
        new: &Name,
    ) -> Result<()> {
        for path in owners.paths(&self.source.data.config()) {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let (owner, ending) = name.split_at(owner_in(&name).len());
            let target = path.with_file_name(format!("{new}{ending}"));
            if is_old(owner) && target != path {
                let is_planned = self.moves.iter().any(|(_, other)| *other == target);
                ensure!(
                    !is_planned && target.symlink_metadata().is_err(),
                    "{} would take the place of {}; merge the two by hand first",
                    path.display(),
                    target.display()
                );
                self.moves.push((path, target));
            }
        }
        Ok(())
    }

    /// Returns each link that leads to or through a file that moves, with its new target.
    fn links_to_moved_files(&self) -> BTreeMap<PathBuf, PathBuf> {
        let real_path =
            |path: &Path| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        let moves =
            self.moves.iter().filter_map(|(old, new)| Some((real_path(old)?, new.file_name()?)));
        let new_names = BTreeMap::from_iter(moves);
        let retarget = |link: PathBuf| {
            let (old, link) = (link.read_link().ok()?, real_path(&link)?);
            let mut reached = link.parent()?.to_owned();
            let new = PathBuf::from_iter(old.iter().map(|part| {
                reached.push(part);
                real_path(&reached).and_then(|path| new_names.get(&path).copied()).unwrap_or(part)
            }));
            (new != old).then_some((link, new))
        };
        Listing::of(&self.source.data)
            .entries
            .into_iter()
            .filter_map(|own| retarget(own.path))
            .collect()
    }

    /// Says whether any file still has the old name.
    pub fn changes_anything(&self) -> bool {
        self.rates.is_some() || !self.moves.is_empty() || self.settings.to_string() != self.unedited
    }

    /// Returns the new paths of the files that it has moved.
    pub fn save(self, lock: &EditLock) -> Result<Vec<PathBuf>> {
        let text = self.settings.to_string();
        self.source.check_settings(&text)?;
        for (link, target) in self.links_to_moved_files() {
            fs::remove_file(&link)
                .and_then(|()| std::os::unix::fs::symlink(target, &link))
                .with_context(|| format!("cannot change the link {}", link.display()))?;
        }
        for (path, target) in &self.moves {
            fs::rename(path, target)
                .with_context(|| format!("cannot rename {}", path.display()))?;
        }
        if let Some(rates) = &self.rates {
            lock.write(&self.source.data.config().join(RATES_FILE), 0o644, rates.as_bytes())?;
        }
        if text != self.unedited {
            self.source.save_settings(lock, &self.before, &text)?;
        }
        Ok(self.moves.into_iter().map(|(_, target)| target).collect())
    }
}

impl ConfigSource {
    /// Lists the templates, scripts and Slurm settings that hold a name as a word. Only the operator
    /// knows whether it means the group or node there.
    pub fn files_that_mention(&self, name: &Name) -> Vec<PathBuf> {
        let has_ending = |path: &Path| {
            [TEMPLATE_ENDING, ".sh"].iter().any(|end| path.to_string_lossy().ends_with(end))
        };
        let entries = Listing::of(&self.data).entries.into_iter();
        let entries = entries.filter(|entry| matches!(entry.kind, tree::EntryKind::File(_)));
        let paths = entries.map(|entry| entry.path).filter(|path| has_ending(path));
        let mentions = |path: &PathBuf| {
            let text = TextFile::read_plain(path).map(|file| file.text).unwrap_or_default();
            let mut words = text.split(|own: char| !own.is_ascii_alphanumeric() && own != '-');
            words.any(|word| word == name.as_str())
        };
        paths.chain([self.data.site_slurm_conf()]).filter(mentions).collect()
    }
}

fn is_name(value: &Value, name: &Name) -> bool {
    value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case(name.as_str()))
}

/// Returns the entries of a list of tables, whether they are written with headers or inline.
fn tables<'a>(document: &'a mut DocumentMut, key: &str) -> Vec<&'a mut dyn TableLike> {
    match document.get_mut(key) {
        Some(Item::ArrayOfTables(all)) => {
            all.iter_mut().map(|own| own as &mut dyn TableLike).collect()
        }
        Some(Item::Value(Value::Array(all))) => {
            let inline = all.iter_mut().filter_map(Value::as_inline_table_mut);
            inline.map(|own| own as &mut dyn TableLike).collect()
        }
        _ => Vec::new(),
    }
}

/// Returns a key's value, or each value in its list.
fn values_in<'a>(table: &'a mut dyn TableLike, key: &str) -> Vec<&'a mut Value> {
    match table.get_mut(key).and_then(Item::as_value_mut) {
        Some(Value::Array(list)) => list.iter_mut().collect(),
        value => Vec::from_iter(value),
    }
}

fn values<'a>(document: &'a mut DocumentMut, list: &str, key: &str) -> Vec<&'a mut Value> {
    tables(document, list).into_iter().flat_map(|table| values_in(table, key)).collect()
}

/// Returns whether any model was for the old group.
fn rename_rates(rates: Option<&mut Item>, old: &Name, new: &Name) -> Result<bool> {
    let Some(rates) = rates.and_then(Item::as_table_like_mut) else { return Ok(false) };
    let renamed = Vec::from_iter(rates.iter().filter_map(|(key, _)| {
        let model = key.parse().ok().filter(|own: &GpuModel| own.group.as_ref() == Some(old))?;
        Some((key.to_owned(), GpuModel { group: Some(new.clone()), ..model }.to_string()))
    }));
    for (key, new_key) in &renamed {
        let figures = rates.remove(key).unwrap_or_default();
        ensure!(
            rates.insert(new_key, figures).is_none(),
            "there are rates for both {key} and {new_key}; remove one"
        );
    }
    Ok(!renamed.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Overrides;
    use crate::config::tests_of_files::write_all;

    const SETTINGS: &str = "node = [{ mac = '02:00:00:00:00:01', name = 'one', group = 'Lab' }, \
        { mac = ['02:00:00:00:00:02', '02:00:00:00:00:03'] }]
[[group]]
name = 'lab' # upstairs
[[group]]
name = 'hall'
[[mount]]
path = '/data'
share = 'nas:/data'
groups = ['hall', 'lab']
[proof.gpu.'10de:2684@lab']
tops = 1
";

    fn name(text: &str) -> Name {
        text.parse().unwrap()
    }

    fn site(files: &[(&str, &str)]) -> (tempfile::TempDir, ConfigSource) {
        let data = tempfile::tempdir().unwrap();
        write_all(data.path(), &[&[("rigboot.toml", SETTINGS)], files].concat());
        let source = ConfigSource::new(data.path(), Overrides::default());
        (data, source)
    }

    /// Returns the moved files, once the result has passed every check.
    fn save(renaming: Renaming<'_>) -> Vec<String> {
        let source = renaming.source;
        let moved = renaming.save(&source.lock().unwrap()).unwrap();
        assert_eq!(source.load().unwrap().findings.faults, [""; 0]);
        let relative =
            |path: &PathBuf| path.strip_prefix(source.data.config()).unwrap().display().to_string();
        moved.iter().map(relative).collect()
    }

    #[test]
    fn a_group_takes_its_nodes_mounts_rates_and_files_along() {
        let (_data, source) = site(&[
            ("env/groups/lab.more.env", ""),
            ("env/groups/hall.env", "-> lab.more.env"),
            ("files/groups/hall", "-> CONFIG/files/groups/LAB"),
            ("files/groups/LAB/x.j2", "{{ group == 'lab' }}"),
            ("rates.toml", "[gpu.'1002:744c/24GB@lab']\ntops = 2"),
        ]);
        let rename = |old, new| Renaming::of_group(&source, &name(old), &name(new));
        for (old, new) in [("lab", "hall"), ("none", "x"), ("lab", "default"), ("default", "x")] {
            assert!(rename(old, new).is_err(), "{old} to {new}");
        }
        assert_eq!(
            save(rename("lab", "den").unwrap()),
            ["env/groups/den.more.env", "files/groups/den"]
        );
        let read = |path| fs::read_to_string(source.data.config().join(path)).unwrap();
        let settings = read("rigboot.toml");
        assert_eq!(settings.matches("den").count(), 4, "{settings}");
        assert!(
            settings.contains("name = \"den\" # upstairs\n")
                && read("rates.toml").contains("24GB@den")
        );
        assert!(!rename("lab", "den").unwrap().changes_anything());
        assert!(source.files_that_mention(&name("lab"))[0].ends_with("den/x.j2"));
    }

    #[test]
    fn a_node_takes_its_files_along_also_after_an_edit_by_hand() {
        let (data, source) = site(&[("env/nodes/one.sh", ""), ("files/nodes/020000000001/x", "")]);
        let mut list = crate::config::NodeList::open(&source).unwrap();
        let merged = list.merge(&[Mac([2, 0, 0, 0, 0, 1])], &[("name", "two".into())], true);
        assert!(merged.unwrap_err().to_string().ends_with("`rigboot node rename one two`"));
        let rename = |old, new| Renaming::of_node(&source, &name(old), &name(new)).map(|own| own.0);
        assert_eq!(save(rename("rig-020000000001", "two").unwrap()), ["env/nodes/two.sh"]);
        assert_eq!(save(rename("rig-020000000003", "three").unwrap()), [""; 0]);
        for (old, new) in
            [("two", "three"), ("none", "x"), ("none", "two"), ("rig-020000000009", "x")]
        {
            assert!(rename(old, new).is_err(), "{old} to {new}");
        }
        write_all(data.path(), &[("rigboot.toml", SETTINGS)]);
        assert_eq!(save(rename("two", "one").unwrap()), ["env/nodes/one.sh"]);
        assert_eq!(save(Renaming::of_files(&source, &name("one")).unwrap()), ["files/nodes/one"]);

        write_all(data.path(), &[("env/nodes/two.sh", "")]);
        assert!(
            rename("one", "two").err().unwrap().to_string().contains("would take the place of")
        );
    }
}
