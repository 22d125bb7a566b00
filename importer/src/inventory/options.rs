//! What the operator and the site's settings say about how to read an inventory.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use ipnet::Ipv4Net;
use rigboot_formats::{Mac, Name};

use super::bmc;

/// A key of a `[[node]]` entry that an inventory can fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Mac,
    Name,
    Address,
    Group,
    Switch,
    Outlet,
}

impl Key {
    pub const ALL: [Self; 6] =
        [Self::Mac, Self::Name, Self::Address, Self::Group, Self::Switch, Self::Outlet];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Mac => "mac",
            Self::Name => "name",
            Self::Address => "address",
            Self::Group => "group",
            Self::Switch => "switch",
            Self::Outlet => "outlet",
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.as_str())
    }
}

/// The value of one `--column`.
#[derive(Clone, Debug)]
pub struct ColumnChoice {
    pub(super) key: Key,
    /// This is a heading or a number. With `None`, the key is not imported.
    pub(super) column: Option<String>,
}

impl FromStr for ColumnChoice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (key, column) = text.split_once('=').context("write KEY=COLUMN, such as mac=NIC1")?;
        let key = (Key::ALL.into_iter().find(|own| own.as_str().eq_ignore_ascii_case(key.trim())))
            .context("the key must be mac, name, address, group, switch or outlet")?;
        ensure!(
            !matches!(key, Key::Mac | Key::Address) || !bmc::is_mentioned_in(column),
            "that column describes the BMC, and a node needs its own {key}"
        );
        let column = Some(column.trim()).filter(|column| !column.is_empty());
        Ok(Self { key, column: column.map(String::from) })
    }
}

#[derive(Default)]
pub struct Options {
    pub columns: Vec<ColumnChoice>,
    pub sheet: Option<String>,
    /// These are the head's networks, if they are known. They decide among a node's addresses.
    pub subnets: Vec<Ipv4Net>,
    /// These are the nodes in `rigboot.toml`. A file that has no MAC for one may name it instead.
    pub listed: HashMap<Name, Mac>,
}

impl Options {
    pub(super) fn chooses(&self, key: Key) -> bool {
        self.columns.iter().any(|choice| choice.key == key)
    }
}
