//! dpkg's status database: the difference that a build made, and its merge on the node.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

pub const STATUS_PATH: &str = "var/lib/dpkg/status";

/// The database's stanzas, keyed by `package:architecture`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status(BTreeMap<String, String>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    /// The whole stanza of each package that is new or changed.
    pub installed: Vec<String>,
    /// The removed packages, each as `package:architecture`.
    pub removed: Vec<String>,
}

fn field<'a>(stanza: &'a str, name: &str) -> Option<&'a str> {
    stanza.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}

fn keyed(stanza: &str) -> Option<(String, String)> {
    let key =
        format!("{}:{}", field(stanza, "Package")?, field(stanza, "Architecture").unwrap_or(""));
    Some((key, stanza.trim_matches('\n').to_owned()))
}

impl Changes {
    pub fn versions(&self) -> BTreeMap<String, String> {
        Status::parse(&self.installed.join("\n\n")).versions()
    }
}

impl Status {
    pub fn parse(text: &str) -> Self {
        Self(text.split("\n\n").filter_map(keyed).collect())
    }

    pub fn versions(&self) -> BTreeMap<String, String> {
        let pair =
            |stanza| Some((field(stanza, "Package")?.into(), field(stanza, "Version")?.into()));
        self.0.values().map(String::as_str).filter_map(pair).collect()
    }

    pub fn retain_packages(&mut self, wanted: impl Fn(&str) -> bool) {
        self.0.retain(|_, stanza| field(stanza, "Package").is_some_and(&wanted));
    }

    pub fn changes_since(&self, before: &Self) -> Changes {
        Changes {
            installed: (self.0.iter().filter(|(key, stanza)| before.0.get(*key) != Some(stanza)))
                .map(|(_, stanza)| stanza.clone())
                .collect(),
            removed: before.0.keys().filter(|key| !self.0.contains_key(*key)).cloned().collect(),
        }
    }

    pub fn apply(&mut self, changes: &Changes) {
        for key in &changes.removed {
            self.0.remove(key);
        }
        self.0.extend(changes.installed.iter().filter_map(|stanza| keyed(stanza)));
    }
}

impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.values().try_for_each(|stanza| write!(out, "{stanza}\n\n"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const DATABASE: &str = "(Package: [a-d]\nArchitecture: (amd64|i386)\nVersion: [12]\nDescription: x\n Package: z\n\n){0,8}";

    #[test]
    fn architectures_stay_apart() {
        let mut status = Status::parse("Package: libc6\nArchitecture: amd64\nVersion: 1\n");
        let other = "Package: libc6\nArchitecture: i386\nVersion: 1".to_owned();
        status.apply(&Changes { installed: vec![other], removed: vec![] });
        assert_eq!(status.to_string().matches("Package: libc6").count(), 2);
    }

    proptest! {
            #![proptest_config(crate::seeded())]

            #[test]
            fn applying_a_difference_reproduces_the_build(before in DATABASE, after in DATABASE) {
    let mut node = Status::parse(&before);
    let built = Status::parse(&after);
                node.apply(&built.changes_since(&node));
                prop_assert_eq!(Status::parse(&node.to_string()), built);
            }
        }
}
