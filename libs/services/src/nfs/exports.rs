//! Decides which folders are exported, and whose files the server may touch.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::Group;
use rigboot_delivery::files;
use rigboot_team::accounts::{Account, AccountName, Accounts, HOMES};

use super::jail::{IdMap, Jail};

pub struct Home {
    /// Each file handle holds this number, so it must outlast a restart.
    pub number: u16,
    pub user: AccountName,
    /// This path has no symbolic link in it.
    pub folder: PathBuf,
}

pub struct Exports {
    pub homes: Vec<Home>,
    pub jail: Jail,
    /// Each says why a user's home is left out.
    pub faults: Vec<String>,
}

impl Exports {
    /// The file `numbers` lists each UID whose home was ever exported.
    pub fn of(accounts: &Accounts, heads_uid: u32, numbers: &Path) -> Result<Self> {
        let mut numbered: Vec<u32> =
            if numbers.try_exists()? { files::read_json(numbers)? } else { Vec::new() };
        let numbered_before = numbered.len();
        let all_homes = Path::new(HOMES).canonicalize()?;
        let device = fs::metadata(&all_homes)?.dev();
        let (mut homes, mut faults) = (Vec::new(), Vec::new());
        let mut jail = Jail { folders: BTreeSet::new(), uids: IdMap::new(), gids: IdMap::new() };
        let mut groups = BTreeSet::<&AccountName>::new();
        for user in &accounts.users {
            let mut export = || {
                let Some(folder) = folder_of(user, heads_uid)? else { return Ok(()) };
                jail.gids.add(user.gid)?;
                jail.uids.add(user.uid)?;
                let is_usual =
                    folder.starts_with(&all_homes) && fs::metadata(&folder)?.dev() == device;
                jail.folders.insert(if is_usual { &all_homes } else { &folder }.clone());
                let place = numbered.iter().position(|&uid| uid == user.uid).unwrap_or_else(|| {
                    numbered.push(user.uid);
                    numbered.len() - 1
                });
                let number = u16::try_from(place + 1).context("NFS has no number left for it")?;
                homes.push(Home { number, user: user.name.clone(), folder });
                groups.extend(&user.groups);
                anyhow::Ok(())
            };
            if let Err(error) = export() {
                faults.push(format!("the home of {} is not served: {error:#}", user.name));
            }
        }
        for name in groups {
            // A machine that has a group of this name already keeps its own GID.
            let own = Group::from_name(name.as_str()).ok().flatten().map(|own| own.gid.as_raw());
            for gid in own.iter().chain(accounts.groups.get(name)).filter(|&&gid| gid != 0) {
                if let Err(error) = jail.gids.add(*gid) {
                    faults.push(format!("the files of the group {name} are not served: {error}"));
                }
            }
        }
        if numbered.len() > numbered_before {
            files::replace(numbers, 0o600, serde_json::to_vec(&numbered)?)?;
        }
        Ok(Self { homes, jail, faults })
    }
}

/// Returns `None` for a home that has not been made yet.
fn folder_of(user: &Account, heads_uid: u32) -> Result<Option<PathBuf>> {
    ensure!(
        user.uid != heads_uid,
        "this user owns the head's keys; run the head as a user who is not listed"
    );
    if !user.home().try_exists()? {
        return Ok(None);
    }
    let folder = user.home().canonicalize()?;
    let found = fs::metadata(&folder)?;
    ensure!(found.is_dir() && found.uid() == user.uid, "it is no folder of this user's");
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._- ".contains(&byte);
    ensure!(
        folder.to_str().is_some_and(|path| path.bytes().all(is_plain)),
        "it lies in {folder:?}; use only letters, digits, spaces and / . _ - in that path"
    );
    Ok(Some(folder))
}
