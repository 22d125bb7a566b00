//! The `services/` directory, through which the head instructs its services that run as root.
//!
//! The head writes each file whole, and the services poll them. So either may restart at any time.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::Result;
use rigboot_delivery::files;
use rigboot_formats::DataDir;
use serde::Serialize;

use crate::accounts::Accounts;

const ACCOUNTS: &str = "accounts.json";
const NFS_CLIENTS: &str = "nfs-clients.json";

#[derive(Clone)]
pub struct ServiceDirectory(PathBuf);

impl ServiceDirectory {
    pub fn of(data: &DataDir) -> Self {
        Self(data.services())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Users of the head can read the file, so it must hold no secret.
    pub fn put(&self, name: &str, value: &impl Serialize) -> Result<()> {
        files::replace(self.path(name), 0o644, serde_json::to_vec(value)?)
    }

    pub fn accounts(&self) -> Result<Accounts> {
        let accounts: Accounts = files::read_json(self.path(ACCOUNTS))?;
        accounts.require_ordinary_ids()?;
        Ok(accounts)
    }

    pub fn put_accounts(&self, accounts: &Accounts) -> Result<()> {
        self.put(ACCOUNTS, accounts)
    }

    /// Returns the addresses of the nodes that may mount the homes.
    pub fn nfs_clients(&self) -> Result<BTreeSet<Ipv4Addr>> {
        files::read_json(self.path(NFS_CLIENTS))
    }

    pub fn put_nfs_clients(&self, clients: &BTreeSet<Ipv4Addr>) -> Result<()> {
        self.put(NFS_CLIENTS, clients)
    }
}
