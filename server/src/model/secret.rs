//! The secrets that the head gives to nodes.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail};
use rigboot_formats::{Mac, Name};
use rigboot_spool::cluster::MUNGE_SECRET;

/// The nodes that a secret is meant for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Audience {
    All,
    Group(Name),
    Node(Mac),
}

impl fmt::Display for Audience {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => out.write_str("all"),
            Self::Group(name) => write!(out, "group:{name}"),
            Self::Node(mac) => write!(out, "node:{mac}"),
        }
    }
}

impl FromStr for Audience {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.split_once(':') {
            Some(("group", name)) => Self::Group(name.parse()?),
            Some(("node", mac)) => Self::Node(mac.parse()?),
            None if text == "all" => Self::All,
            _ => bail!("{text:?} is no audience of a secret"),
        })
    }
}

rigboot_formats::serde_as_string!(Audience);

/// A secret that the operator has set.
pub struct Secret {
    pub number: i64,
    pub audience: Audience,
    pub name: Name,
    pub value: Vec<u8>,
    pub set_ms: u64,
}

/// An immutable snapshot of the operator's secrets, and of the one that the head derives.
pub struct SecretSet {
    by_audience: HashMap<Audience, Vec<Secret>>,
    derived_munge_key: [u8; 32],
}

impl SecretSet {
    pub fn new(secrets: Vec<Secret>, derived_munge_key: [u8; 32]) -> Self {
        let mut by_audience = HashMap::<_, Vec<_>>::new();
        for secret in secrets {
            by_audience.entry(secret.audience.clone()).or_default().push(secret);
        }
        Self { by_audience, derived_munge_key }
    }

    pub fn all(&self) -> impl Iterator<Item = &Secret> {
        self.by_audience.values().flatten()
    }

    pub fn of(&self, audience: &Audience) -> &[Secret] {
        self.by_audience.get(audience).map_or(&[], Vec::as_slice)
    }

    /// The operator's own secret of this name, set for all nodes, replaces the derived key.
    pub fn munge_key(&self) -> &[u8] {
        let own = self.of(&Audience::All).iter().find(|own| own.name.as_str() == MUNGE_SECRET);
        own.map_or(&self.derived_munge_key, |own| &own.value)
    }
}
