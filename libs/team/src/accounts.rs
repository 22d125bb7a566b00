//! The accounts that the head has made of the `[[user]]` entries.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// Each home lies in here, on the head and on the nodes.
pub const HOMES: &str = "/home";
/// Every user is in this group, so that an SSH server can tell them from other accounts.
pub const USERS_GROUP: &str = "rigboot-users";
pub const USERS_GID: u32 = 70_000;
/// The head gives these out. They lie above those of `useradd` and systemd, and below the
/// subordinate IDs of containers.
pub const AUTOMATIC_IDS: RangeInclusive<u32> = 70_001..=99_999;

/// Returns whether a person may have this UID or GID. The others are the system's.
pub fn is_ordinary_id(id: u32) -> bool {
    (1000..1 << 31).contains(&id) && !(60_001..=65_535).contains(&id) && id != USERS_GID
}

/// The name of a user or of a Unix group. It is safe as a file name and as a program's argument.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AccountName(String);

impl AccountName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for AccountName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.0)
    }
}

impl FromStr for AccountName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let fits =
            |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"._-".contains(&byte);
        ensure!(
            text.len() <= 31
                && text.starts_with(|first: char| first.is_ascii_lowercase())
                && text.bytes().all(fits),
            "{text:?} cannot name a user or a Unix group; use a lower-case letter, and then up to 30 lower-case letters, digits and . _ -"
        );
        Ok(Self(text.into()))
    }
}

rigboot_formats::serde_as_string!(AccountName);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub name: AccountName,
    pub uid: u32,
    pub gid: u32,
    /// The Unix groups beside the user's own.
    pub groups: Vec<AccountName>,
    /// Each is one line of an `authorized_keys` file.
    pub keys: Vec<String>,
    /// The user may change the fleet, and other users' jobs and volumes.
    pub admin: bool,
}

impl Account {
    pub fn home(&self) -> PathBuf {
        Path::new(HOMES).join(self.name.as_str())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Accounts {
    pub users: Vec<Account>,
    /// The GID of each Unix group that a machine must make if it has no group of that name.
    pub groups: BTreeMap<AccountName, u32>,
    /// These UIDs belonged to users who are no longer listed. Their processes and jobs must end.
    pub retired: Vec<u32>,
}

impl Accounts {
    pub fn by_uid(&self, uid: u32) -> Option<&Account> {
        self.users.iter().find(|user| user.uid == uid)
    }

    /// A program that runs as root calls this before it acts on accounts from a file or a socket.
    pub fn require_ordinary_ids(&self) -> Result<()> {
        let uids = self.users.iter().map(|user| user.uid);
        for id in uids.chain(self.groups.values().copied()).chain(self.retired.iter().copied()) {
            ensure!(is_ordinary_id(id), "the ID {id} is the system's, and no user may have it");
        }
        ensure!(self.users.iter().all(|user| user.gid != 0), "no user may have root's group");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn root_and_the_systems_ids_are_refused() {
        for id in [0, 999, 60_900, 65_534, USERS_GID, u32::MAX] {
            assert!(
                Accounts { retired: vec![id], ..Default::default() }
                    .require_ordinary_ids()
                    .is_err()
            );
        }
        assert!(AUTOMATIC_IDS.chain([1000, 60_000]).all(is_ordinary_id));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_name_is_no_path_option_number_or_list(text in "[a-c1./:, \n-]{0,5}") {
            if text.parse::<AccountName>().is_ok() {
                prop_assert!(!text.contains(['/', ':', ',', ' ', '\n']));
                prop_assert!(!text.is_empty() && !text.starts_with(['.', '-', '1']));
            }
        }
    }
}
