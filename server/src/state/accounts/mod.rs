//! The users' accounts, which follow the `[[user]]` entries.

mod ids;

use std::sync::{Arc, Weak};

use anyhow::Result;
use ids::SystemAccounts;
use nix::unistd::{Group, User};
use parking_lot::Mutex;
use rigboot_team::accounts::{AccountName, Accounts};

use super::live_config::LiveConfig;
use crate::config::Config;
use crate::store::{Store, account_ids};

struct NameService;

impl SystemAccounts for NameService {
    fn user(&self, name: &AccountName) -> Result<Option<(u32, u32)>> {
        Ok(User::from_name(name.as_str())?.map(|user| (user.uid.into(), user.gid.into())))
    }

    fn group(&self, name: &AccountName) -> Result<Option<u32>> {
        Ok(Group::from_name(name.as_str())?.map(|group| group.gid.into()))
    }

    fn has_id(&self, id: u32) -> Result<bool> {
        Ok(User::from_uid(id.into())?.is_some() || Group::from_gid(id.into())?.is_some())
    }
}

pub struct UserAccounts {
    config: Arc<LiveConfig>,
    store: Store,
    /// The accounts were made from this configuration. A refresh holds the lock.
    source: tokio::sync::Mutex<Weak<Config>>,
    current: Mutex<Arc<Accounts>>,
    faults: Mutex<Vec<String>>,
}

impl UserAccounts {
    pub async fn load(config: Arc<LiveConfig>, store: Store) -> Result<Self> {
        let (source, current, faults) = Default::default();
        let accounts = Self { config, store, source, current, faults };
        accounts.refresh().await?;
        Ok(accounts)
    }

    /// The pointer changes only when the accounts do.
    pub fn get(&self) -> Arc<Accounts> {
        self.current.lock().clone()
    }

    /// Says why entries are not followed.
    pub fn faults(&self) -> Vec<String> {
        self.faults.lock().clone()
    }

    /// Brings the accounts up to date with the configuration in force.
    pub async fn refresh(&self) -> Result<()> {
        let mut source = self.source.lock().await;
        let config = self.config.get();
        let newest = Arc::downgrade(&config);
        if source.ptr_eq(&newest) {
            return Ok(());
        }
        let issued = self.store.run(account_ids::all).await?;
        // A lookup may wait for an LDAP server.
        let assign = move || ids::assign(&config.users, issued, &NameService);
        let ids::Assignment { accounts, newly_issued, faults } =
            tokio::task::spawn_blocking(assign).await?;
        let save = move |database: &_| {
            newly_issued.iter().try_for_each(|issued| account_ids::save(database, issued))
        };
        self.store.run(save).await?;
        faults.iter().for_each(|fault| tracing::warn!("{fault}"));
        *self.faults.lock() = faults;
        if *self.get() != accounts {
            *self.current.lock() = Arc::new(accounts);
        }
        *source = newest;
        Ok(())
    }
}
