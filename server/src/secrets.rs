//! The operator's secrets, and who may have which.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Result, bail};
use rigboot_formats::{Mac, Name};
use rusqlite::Connection;
use tokio::sync::{Mutex, watch};

use crate::Head;
use crate::config::Membership;
use crate::store::{self, Store};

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

pub struct Secret {
    pub number: i64,
    pub audience: Audience,
    pub name: Name,
    pub value: Vec<u8>,
    pub set_ms: u64,
}

#[derive(Default)]
pub struct Vault(pub HashMap<Audience, Vec<Secret>>);

/// What a node gets, and why it gets no more.
#[derive(Default)]
pub struct Share<'a> {
    pub granted: BTreeMap<&'a Name, &'a Secret>,
    pub withheld: Option<&'static str>,
}

impl Vault {
    fn read(database: &Connection) -> Result<Self> {
        let mut vault = Self::default();
        for secret in store::secrets::all(database)? {
            vault.0.entry(secret.audience.clone()).or_default().push(secret);
        }
        Ok(vault)
    }

    /// Of secrets with one name, the narrowest audience's wins. `known` is listed or approved.
    pub fn share_of(&self, mac: Mac, known: bool, group: &Membership<'_>) -> Share<'_> {
        let mut share = Share::default();
        for audience in [Audience::All, Audience::Group(group.name.clone()), Audience::Node(mac)] {
            let Some(secrets) = self.0.get(&audience) else { continue };
            if !known {
                share.withheld = Some("it gets no secrets until it is listed or approved");
            } else if group.by_own_word && matches!(audience, Audience::Group(_)) {
                share.withheld = Some(
                    "it gets none of its group's secrets, since its own word on its hardware or port decides its group; name the group in its [[node]] entry",
                );
            } else {
                share.granted.extend(secrets.iter().map(|secret| (&secret.name, secret)));
            }
        }
        share
    }
}

pub struct Secrets {
    vault: watch::Sender<Arc<Vault>>,
    changing: Mutex<()>,
}

impl Secrets {
    pub async fn load(store: &Store) -> Result<Self> {
        Ok(Self {
            vault: watch::Sender::new(Arc::new(store.run(Vault::read).await?)),
            changing: Mutex::new(()),
        })
    }

    pub fn vault(&self) -> Arc<Vault> {
        self.vault.borrow().clone()
    }
}

impl Head {
    pub async fn change_secrets<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _turn = self.secrets.changing.lock().await;
        let (result, vault) =
            self.store.run(|database| Ok((change(database)?, Vault::read(database)?))).await?;
        self.secrets.vault.send_replace(Arc::new(vault));
        Ok(result)
    }
}
