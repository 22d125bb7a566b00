//! System files that many packages add to. A plugin carries its changes to them record by
//! record, so that no plugin's copy replaces another's.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rigboot_formats::plugin::RecordChanges;

use crate::accounts::{self, Renumbering};

/// The texts of [`PATHS`], as far as they exist.
pub type Files = BTreeMap<String, String>;

pub const GROUP: &str = "etc/group";
pub const GSHADOW: &str = "etc/gshadow";
pub const PASSWD: &str = "etc/passwd";
pub const SHADOW: &str = "etc/shadow";
const DIVERSIONS: &str = "var/lib/dpkg/diversions";
const ENVIRONMENT: &str = "etc/environment";

pub const PATHS: [&str; 14] = [
    ENVIRONMENT,
    "etc/fstab",
    GROUP,
    GSHADOW,
    "etc/modules",
    PASSWD,
    SHADOW,
    "etc/shells",
    "etc/subgid",
    "etc/subuid",
    DIVERSIONS,
    "var/lib/dpkg/statoverride",
    "var/lib/dpkg/triggers/File",
    "var/lib/shells.state",
];

pub fn read(root: &Path) -> Result<Files> {
    let read = |path: &str| match std::fs::read(root.join(path)) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        bytes => Some(
            bytes
                .map(|bytes| (path.into(), String::from_utf8_lossy(&bytes).into()))
                .with_context(|| format!("cannot read /{path}")),
        ),
    };
    PATHS.into_iter().filter_map(read).collect()
}

/// The records of one of the files in [`PATHS`].
pub(crate) struct RecordTable<'a> {
    path: &'a str,
    pub records: Vec<String>,
    /// The index of the first record with each key.
    positions: HashMap<String, usize>,
    /// For each group that was put over another, the members of all its records.
    members: HashMap<usize, BTreeSet<String>>,
}

pub fn key<'a>(path: &str, record: &'a str) -> &'a str {
    let separator = match path {
        GROUP | GSHADOW | PASSWD | SHADOW => ':',
        ENVIRONMENT => '=',
        _ => '\n',
    };
    record.split(separator).next().unwrap_or(record)
}

pub fn split(path: &str, text: &str) -> Vec<String> {
    let lines = Vec::from_iter(text.lines().filter(|line| !line.is_empty()));
    lines.chunks(if path == DIVERSIONS { 3 } else { 1 }).map(|record| record.join("\n")).collect()
}

impl<'a> RecordTable<'a> {
    fn read(path: &'a str, files: &Files, without: &[String]) -> Self {
        let without = BTreeSet::from_iter(without.iter().map(String::as_str));
        let mut records = split(path, files.get(path).map_or("", String::as_str));
        records.retain(|record| !without.contains(key(path, record)));
        let keyed = records.iter().enumerate().rev();
        let positions = keyed.map(|(index, record)| (key(path, record).into(), index)).collect();
        Self { path, records, positions, members: HashMap::new() }
    }

    pub fn position(&self, wanted: &str) -> Option<usize> {
        self.positions.get(wanted).copied()
    }

    fn put(&mut self, record: String, yields: bool) {
        let own_key = key(self.path, &record);
        let Some(index) = self.position(own_key) else {
            self.positions.insert(own_key.into(), self.records.len());
            return self.records.push(record);
        };
        let present = &mut self.records[index];
        if let GROUP | GSHADOW = self.path {
            (self.members.entry(index).or_insert_with(|| accounts::members_of(present).collect()))
                .extend(accounts::members_of(&record));
        }
        if !yields {
            *present = record;
        }
    }

    fn into_text(self) -> String {
        let line = |(index, record): (usize, &String)| match self.members.get(&index) {
            Some(members) => accounts::with_members(record, members) + "\n",
            None => format!("{record}\n"),
        };
        self.records.iter().enumerate().map(line).collect()
    }
}

pub fn changes(before: &Files, after: &Files) -> BTreeMap<String, RecordChanges> {
    let compare = |path: &str| {
        let before = RecordTable::read(path, before, &[]);
        let after = RecordTable::read(path, after, &[]);
        let unchanged = BTreeSet::from_iter(&before.records);
        let keys = before.records.iter().map(|record| key(path, record));
        let changes = RecordChanges {
            removed: keys.filter(|key| after.position(key).is_none()).map(String::from).collect(),
            set: after.records.into_iter().filter(|record| !unchanged.contains(record)).collect(),
            offered: Vec::new(),
        };
        (changes != RecordChanges::default()).then(|| (path.to_owned(), changes))
    };
    PATHS.into_iter().filter_map(compare).collect()
}

/// Returns the files that change, and the numbers that the plugin's users and groups get.
pub(crate) fn merge(
    present: &Files,
    changes: &BTreeMap<String, RecordChanges>,
) -> Result<(Files, Renumbering)> {
    let mut merged = Files::new();
    let mut numbers = Renumbering::default();
    // Groups sort before users, whose records name them.
    for (path, changes) in changes {
        ensure!(PATHS.contains(&path.as_str()), "it has records for {path:?}, which holds none");
        let mut table = RecordTable::read(path, present, &changes.removed);
        let mut incoming = [&changes.set[..], &changes.offered].concat();
        match path.as_str() {
            GROUP => numbers.admit_groups(&mut incoming, &table)?,
            PASSWD => numbers.admit_users(&mut incoming, &table)?,
            _ => {}
        }
        for (index, record) in incoming.into_iter().enumerate() {
            table.put(record, index >= changes.set.len());
        }
        merged.insert(path.clone(), table.into_text());
    }
    Ok((merged, numbers))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn accounts(passwd: &str, group: &str) -> Files {
        [
            (PASSWD.into(), format!("root:x:0:0::/root:/bin/sh\n{passwd}")),
            (GROUP.into(), group.into()),
        ]
        .into()
    }

    #[test]
    fn two_plugins_that_took_the_same_number_both_get_their_user() {
        let image = accounts("", "video:x:44:\n");
        let first = accounts("munge:x:990:990::/:/bin/false\n", "video:x:44:munge\nmunge:x:990:\n");
        let second = accounts(
            "miner:x:990:990::/:/bin/false\nweb:x:999:44::/:/bin/false\n",
            "video:x:44:miner\nminer:x:990:\n",
        );
        let (node, _) = merge(&image, &changes(&image, &first)).unwrap();
        assert_eq!(node, first);
        let (node, numbers) = merge(&node, &changes(&image, &second)).unwrap();
        assert_eq!(
            node,
            accounts(
                "munge:x:990:990::/:/bin/false\nminer:x:998:999::/:/bin/false\nweb:x:999:44::/:/bin/false\n",
                "video:x:44:miner,munge\nmunge:x:990:\nminer:x:999:\n"
            )
        );
        assert_eq!([numbers.owner(990, 990), numbers.owner(999, 44)], [(998, 999), (999, 44)]);

        // A plugin that was built on the second brings the same records again.
        let (again, numbers) = merge(&node, &changes(&image, &second)).unwrap();
        assert_eq!((again, numbers.owner(990, 990)), (node, (998, 999)));
    }

    #[test]
    fn an_offered_record_yields_but_tells_whose_files_are_whose() {
        let image = accounts("sshd:x:101:0::/run/sshd:/bin/false\n", "");
        let offered =
            ["sshd:x:109:0::/:/bin/sh", "miner:x:101:0::/:/bin/sh"].map(String::from).into();
        let changes = [(PASSWD.into(), RecordChanges { offered, ..Default::default() })].into();
        let (node, numbers) = merge(&image, &changes).unwrap();
        assert_eq!(node[PASSWD], format!("{}miner:x:999:0::/:/bin/sh\n", image[PASSWD]));
        assert_eq!([numbers.owner(109, 0), numbers.owner(101, 0)], [(101, 0), (999, 0)]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn merging_a_difference_gives_the_builds_records(
            path in prop::sample::select(vec![DIVERSIONS, ENVIRONMENT, SHADOW, "etc/shells"]),
            sides in prop::array::uniform2(prop::collection::btree_map("[a-e]", "[xy]", 0..5)),
        ) {
            let [before, after] = sides.map(|side| {
                let record = |(key, value)| match path {
                    DIVERSIONS => format!("{key}\n{value}\npackage\n"),
                    ENVIRONMENT => format!("{key}={value}\n"),
                    _ => format!("{key}:{value}\n"),
                };
                Files::from([(path.into(), side.into_iter().map(record).collect())])
            });
            let mut node = before.clone();
            node.extend(merge(&before, &changes(&before, &after)).unwrap().0);
            prop_assert!(changes(&node, &after).is_empty());
        }

        #[test]
        fn no_two_users_ever_share_a_number(set in prop::collection::vec("[a-f]:x:(99[7-9]|100[01]|é)?(:5)?", 0..6)) {
            let image = accounts("a:x:999:5\nb:x:1000:5\n", "");
            if let Ok((node, _)) = merge(&image, &[(PASSWD.into(), RecordChanges { set, ..Default::default() })].into()) {
                let numbers = Vec::from_iter(node[PASSWD].lines().map(|line| line.split(':').nth(2)));
                prop_assert_eq!(std::collections::BTreeSet::from_iter(&numbers).len(), numbers.len());
            }
        }
    }
}
