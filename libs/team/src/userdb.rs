//! Makes the accounts known on this machine, as drop-in records for nss-systemd.
//!
//! `/etc/passwd` and `/etc/group` are never changed, and what they hold comes first.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use nix::unistd::{Group, User};
use rigboot_delivery::files;
use serde_json::json;

use crate::accounts::{Account, Accounts, USERS_GID, USERS_GROUP};

const DIRECTORY: &str = "/etc/userdb";
/// This file lists the files that are Rigboot's.
const LISTING: &str = "rigboot.list";
/// An SSH server reads a user's keys from this file, where `%u` is the user's name.
pub const KEYS_FILE: &str = "/etc/userdb/%u.rigboot-keys";

#[derive(Debug, PartialEq, Eq)]
enum DropIn {
    Text(String),
    Link(String),
}

/// The names and IDs that the machine has from elsewhere, such as `/etc/passwd` or LDAP.
#[derive(Default)]
struct Foreign {
    users: BTreeMap<String, u32>,
    groups: BTreeMap<String, u32>,
}

fn holder_of(table: &BTreeMap<String, u32>, id: u32) -> Option<&str> {
    table.iter().find(|(_, own)| **own == id).map(|(name, _)| name.as_str())
}

impl Foreign {
    /// Looks up all that could clash with `accounts`. The files `ours` are from an earlier call.
    fn find(accounts: &Accounts, ours: &BTreeSet<String>) -> Result<Self> {
        let mut users = Vec::new();
        let mut groups = vec![Group::from_name(USERS_GROUP)?];
        for user in &accounts.users {
            users.extend([User::from_name(user.name.as_str())?, User::from_uid(user.uid.into())?]);
            groups.push(Group::from_gid(user.gid.into())?);
            for name in user.groups.iter().chain([&user.name]) {
                groups.push(Group::from_name(name.as_str())?);
            }
        }
        for &gid in accounts.groups.values() {
            groups.push(Group::from_gid(gid.into())?);
        }
        let is_ours = |kind, (name, id): &(String, u32)| {
            [format!("{name}.{kind}"), format!("{id}.{kind}")]
                .iter()
                .all(|file| ours.contains(file))
        };
        let users = users.into_iter().flatten().map(|user| (user.name, user.uid.as_raw()));
        let groups = groups.into_iter().flatten().map(|group| (group.name, group.gid.as_raw()));
        Ok(Self {
            users: users.filter(|user| !is_ours("user", user)).collect(),
            groups: groups.filter(|group| !is_ours("group", group)).collect(),
        })
    }

    fn clash_with(&self, user: &Account) -> Option<String> {
        let Account { name, uid, gid, .. } = user;
        match (self.users.get(name.as_str()), holder_of(&self.users, *uid)) {
            (Some(own), _) if own == uid => None,
            (Some(own), _) => Some(format!("the user {name} has the UID {own} here, not {uid}")),
            (None, Some(other)) => Some(format!("the UID {uid} of {name} belongs to {other} here")),
            // A user's own group must be shared with nobody.
            (None, None) => holder_of(&self.groups, *gid)
                .filter(|other| uid == gid && *other != name.as_str())
                .map(|other| format!("the GID {gid} of {name} belongs to {other} here")),
        }
    }
}

/// The outcome of [`install`].
#[derive(Debug, Default)]
pub struct Installed {
    /// These users exist on this machine now.
    pub users: Vec<Account>,
    /// Each says why a user or a group was left out.
    pub clashes: Vec<String>,
}

fn plan(accounts: &Accounts, foreign: &Foreign) -> (BTreeMap<String, DropIn>, Installed) {
    let mut files = BTreeMap::new();
    let mut installed = Installed::default();
    let mut groups = Vec::from_iter(accounts.groups.iter().map(|(name, id)| (name.as_str(), *id)));
    for user in &accounts.users {
        if let Some(clash) = foreign.clash_with(user) {
            installed.clashes.push(clash);
            continue;
        }
        let Account { name, uid, gid, .. } = user;
        if !foreign.users.contains_key(name.as_str()) {
            let record = json!({
                "userName": name, "uid": uid, "gid": gid, "disposition": "regular",
                "homeDirectory": user.home(), "shell": "/bin/bash",
            });
            files.insert(format!("{name}.user"), DropIn::Text(record.to_string()));
            files.insert(format!("{uid}.user"), DropIn::Link(format!("{name}.user")));
        }
        if holder_of(&foreign.groups, *gid).is_none() {
            groups.push((name.as_str(), *gid));
        }
        for group in user.groups.iter().map(|group| group.as_str()).chain([USERS_GROUP]) {
            files.insert(format!("{name}:{group}.membership"), DropIn::Text("{}".into()));
        }
        let keys = user.keys.iter().map(|key| format!("{key}\n")).collect();
        files.insert(format!("{name}.rigboot-keys"), DropIn::Text(keys));
        installed.users.push(user.clone());
    }
    groups.extend((!accounts.users.is_empty()).then_some((USERS_GROUP, USERS_GID)));
    // A group that the machine has already, such as `video`, keeps its GID.
    for (name, gid) in groups.into_iter().filter(|(name, _)| !foreign.groups.contains_key(*name)) {
        if let Some(other) = holder_of(&foreign.groups, gid) {
            installed.clashes.push(format!("the GID {gid} of {name} belongs to {other} here"));
        } else if !files.contains_key(&format!("{gid}.group")) {
            let record = json!({ "groupName": name, "gid": gid });
            files.insert(format!("{name}.group"), DropIn::Text(record.to_string()));
            files.insert(format!("{gid}.group"), DropIn::Link(format!("{name}.group")));
        }
    }
    (files, installed)
}

fn read_listing(directory: &Path) -> BTreeSet<String> {
    let text = fs::read_to_string(directory.join(LISTING)).unwrap_or_default();
    text.lines().map(String::from).collect()
}

fn write(directory: &Path, wanted: &BTreeMap<String, DropIn>) -> Result<()> {
    let earlier = read_listing(directory);
    let list = |names: BTreeSet<&String>| {
        let text = String::from_iter(names.into_iter().map(|name| format!("{name}\n")));
        files::replace(directory.join(LISTING), 0o644, text)
    };
    // A file is listed before it exists, so that a crash leaves no account behind for good.
    list(earlier.iter().chain(wanted.keys()).collect())?;
    for name in earlier.iter().filter(|name| !wanted.contains_key(*name)) {
        let _ = fs::remove_file(directory.join(name));
    }
    for (name, drop_in) in wanted {
        let path = directory.join(name);
        match drop_in {
            DropIn::Text(text) if fs::read_to_string(&path).is_ok_and(|old| old == *text) => {}
            DropIn::Text(text) => files::replace(path, 0o644, text)?,
            DropIn::Link(target) if fs::read_link(&path).is_ok_and(|old| old == **target) => {}
            DropIn::Link(target) => {
                let _ = fs::remove_file(&path);
                symlink(target, path)?;
            }
        }
    }
    list(wanted.keys().collect())
}

/// Adds, changes and removes this machine's records until they match `accounts`.
pub fn install(accounts: &Accounts) -> Result<Installed> {
    accounts.require_ordinary_ids()?;
    let directory = Path::new(DIRECTORY);
    if accounts.users.is_empty() && !directory.join(LISTING).exists() {
        return Ok(Installed::default());
    }
    fs::create_dir_all(directory).with_context(|| format!("cannot create {DIRECTORY}"))?;
    fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    // Several of the head's services do this. Only root can open the file, and so hold the lock.
    let lock = File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(directory.join("rigboot.lock"))?;
    lock.lock()?;
    let (files, installed) = plan(accounts, &Foreign::find(accounts, &read_listing(directory))?);
    write(directory, &files)?;
    if let Some(user) = installed.users.first() {
        User::from_name(user.name.as_str())?
            .context("this machine does not read /etc/userdb; install libnss-systemd")?;
    }
    Ok(installed)
}

/// Returns those of the retired UIDs that no account of this machine has. Nothing may run as them.
pub fn orphaned_uids(accounts: &Accounts) -> Vec<u32> {
    let is_orphaned = |uid: &u32| matches!(User::from_uid((*uid).into()), Ok(None));
    accounts.retired.iter().copied().filter(is_orphaned).collect()
}

/// Ends every process that runs under one of the [`orphaned_uids`].
pub fn end_orphaned_processes(accounts: &Accounts) -> Result<()> {
    let uids = Vec::from_iter(orphaned_uids(accounts).iter().map(u32::to_string)).join(",");
    if !uids.is_empty() {
        // pkill's status only says whether it has found a process.
        let ended = Command::new("pkill").args(["--signal", "KILL", "--uid", &uids]).status();
        ended.context("cannot end the sessions of former users; install procps")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accounts() -> Accounts {
        let user = |name: &str, uid, groups: &[&str]| Account {
            name: name.parse().unwrap(),
            uid,
            gid: uid,
            groups: groups.iter().map(|group| group.parse().unwrap()).collect(),
            keys: vec![format!("key of {name}")],
            admin: false,
        };
        Accounts {
            users: vec![user("ml1", 70_001, &["video"]), user("ml2", 1000, &[])],
            groups: [("video".parse().unwrap(), 70_002)].into(),
            retired: Vec::new(),
        }
    }

    fn table(entries: &[(&str, u32)]) -> BTreeMap<String, u32> {
        entries.iter().map(|(name, id)| (name.to_string(), *id)).collect()
    }

    #[test]
    fn an_account_of_the_machine_is_kept_and_never_opened_to_another_users_keys() {
        for (users, groups, clash) in [
            (&[("ml2", 1000)][..], &[][..], None),
            (&[("ml2", 1001)], &[], Some("the user ml2 has the UID 1001 here, not 1000")),
            (&[("miner", 1000)], &[], Some("the UID 1000 of ml2 belongs to miner here")),
            (&[], &[("staff", 1000)], Some("the GID 1000 of ml2 belongs to staff here")),
        ] {
            let foreign = Foreign { users: table(users), groups: table(groups) };
            let (files, installed) = plan(&accounts(), &foreign);
            assert_eq!(installed.clashes.first().map(String::as_str), clash);
            assert_eq!(files.contains_key("ml2.rigboot-keys"), clash.is_none());
            assert!(!files.contains_key("ml2.user") && files.contains_key("ml1.user"));
        }
    }

    #[test]
    fn a_group_of_the_machine_is_joined_and_not_made_again() {
        let foreign = Foreign { groups: table(&[("video", 44)]), ..Foreign::default() };
        let (files, _) = plan(&accounts(), &foreign);
        assert!(files.contains_key("ml1:video.membership") && !files.contains_key("video.group"));
        assert!(plan(&accounts(), &Foreign::default()).0.contains_key("video.group"));
    }

    #[test]
    fn removing_all_users_leaves_only_the_files_of_others() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("other.user"), "{}").unwrap();
        write(directory.path(), &plan(&accounts(), &Foreign::default()).0).unwrap();
        assert!(fs::read_to_string(directory.path().join("70001.user")).unwrap().contains("ml1"));
        write(directory.path(), &plan(&Accounts::default(), &Foreign::default()).0).unwrap();
        let left = fs::read_dir(directory.path()).unwrap().map(|entry| entry.unwrap().file_name());
        assert_eq!(BTreeSet::from_iter(left), ["other.user".into(), LISTING.into()].into());
    }
}
