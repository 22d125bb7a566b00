//! Decides the UID of each user and the GID of each Unix group.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use rigboot_team::accounts::{AUTOMATIC_IDS, Account, AccountName, Accounts, is_ordinary_id};

use crate::config::UserEntry;
use crate::model::account::IssuedId;

/// The accounts that the head's own system has, in `/etc/passwd` or in a directory such as LDAP.
pub trait SystemAccounts {
    /// Returns the user's UID and GID.
    fn user(&self, name: &AccountName) -> Result<Option<(u32, u32)>>;
    fn group(&self, name: &AccountName) -> Result<Option<u32>>;
    fn has_id(&self, id: u32) -> Result<bool>;
}

#[derive(Default)]
pub struct Assignment {
    pub accounts: Accounts,
    /// These must be stored before anyone hears of the accounts.
    pub newly_issued: Vec<IssuedId>,
    /// Each says why an entry is not followed. A user who had an account keeps it as it was.
    pub faults: Vec<String>,
}

struct Issuer<'a, S> {
    issued: Vec<IssuedId>,
    newly_issued: Vec<IssuedId>,
    system: &'a S,
    /// Entries name these UIDs, so they are not given out automatically.
    reserved: BTreeSet<u32>,
}

impl<S: SystemAccounts> Issuer<'_, S> {
    fn latest(&self, name: &AccountName, is_user: bool) -> Option<IssuedId> {
        let fits = |own: &&IssuedId| own.name == *name && own.user_gid.is_some() == is_user;
        self.issued.iter().rfind(fits).cloned()
    }

    fn next_free(&self) -> Result<u32> {
        let taken = BTreeSet::from_iter(self.issued.iter().map(|own| own.id));
        for id in AUTOMATIC_IDS.filter(|id| !taken.contains(id) && !self.reserved.contains(id)) {
            if !self.system.has_id(id)? {
                return Ok(id);
            }
        }
        bail!("all automatic IDs are used up; set `uid`")
    }

    fn issue(&mut self, new: IssuedId) -> Result<()> {
        let is_another = |old: &&IssuedId| {
            old.name != new.name || old.user_gid.is_some() != new.user_gid.is_some()
        };
        if let Some(old) = self.issued.iter().filter(is_another).find(|old| old.id == new.id) {
            bail!(
                "the ID {} was given to {}, and is never reused; set another `uid`",
                new.id,
                old.name
            );
        }
        self.issued.push(new.clone());
        self.newly_issued.push(new);
        Ok(())
    }

    /// Returns the user's UID and GID.
    fn ids_of_user(&mut self, entry: &UserEntry) -> Result<(u32, u32)> {
        let name = &entry.name;
        let standing =
            self.latest(name, true).filter(|own| entry.uid.is_none_or(|uid| uid == own.id));
        if let Some(IssuedId { id, user_gid: Some(gid), .. }) = standing {
            return Ok((id, gid));
        }
        let (uid, gid) = match (entry.uid, self.system.user(name)?) {
            (Some(uid), Some((own, gid))) if uid == own => (uid, gid),
            (Some(uid), _) => (uid, uid),
            (None, Some(ids)) => ids,
            (None, None) => self.next_free().map(|id| (id, id))?,
        };
        ensure!(
            is_ordinary_id(uid) && gid != 0,
            "the head has a system account of that name; choose another name"
        );
        self.issue(IssuedId { id: uid, name: name.clone(), user_gid: Some(gid) })?;
        Ok((uid, gid))
    }

    fn gid_of_group(&mut self, name: &AccountName) -> Result<u32> {
        if let Some(standing) = self.latest(name, false) {
            return Ok(standing.id);
        }
        let is_free =
            |gid: &u32| is_ordinary_id(*gid) && self.issued.iter().all(|own| own.id != *gid);
        let id = self.system.group(name)?.filter(is_free).map_or_else(|| self.next_free(), Ok)?;
        self.issue(IssuedId { id, name: name.clone(), user_gid: None })?;
        Ok(id)
    }
}

/// `issued` holds all earlier IDs, oldest first.
pub fn assign(
    entries: &[UserEntry],
    issued: Vec<IssuedId>,
    system: &impl SystemAccounts,
) -> Assignment {
    let reserved = entries.iter().filter_map(|entry| entry.uid).collect();
    let mut issuer = Issuer { issued, newly_issued: Vec::new(), system, reserved };
    let mut outcome = Assignment::default();
    for entry in entries {
        let name = entry.name.clone();
        let mut note = |error| outcome.faults.push(format!("the entry of {name}: {error:#}"));
        let standing = issuer.latest(&name, true).and_then(|own| Some((own.id, own.user_gid?)));
        let Some((uid, gid)) = issuer.ids_of_user(entry).map_err(&mut note).ok().or(standing)
        else {
            continue;
        };
        let mut groups = Vec::new();
        for group in &entry.groups {
            if let Ok(gid) = issuer.gid_of_group(group).map_err(&mut note) {
                outcome.accounts.groups.insert(group.clone(), gid);
                groups.push(group.clone());
            }
        }
        let keys = entry.keys.iter().map(|key| key.0.clone()).collect();
        outcome.accounts.users.push(Account { name, uid, gid, groups, keys, admin: entry.admin });
    }
    let uids = issuer.issued.iter().filter(|own| own.user_gid.is_some()).map(|own| own.id);
    let retired = BTreeSet::from_iter(uids.filter(|uid| outcome.accounts.by_uid(*uid).is_none()));
    outcome.accounts.retired = retired.into_iter().collect();
    Assignment { newly_issued: issuer.newly_issued, ..outcome }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::parse;

    /// This system has the users `operator` and `backup`, and a group with the ID 70,002.
    struct Sample;

    impl SystemAccounts for Sample {
        fn user(&self, name: &AccountName) -> Result<Option<(u32, u32)>> {
            Ok(match name.as_str() {
                "operator" => Some((1000, 100)),
                "backup" => Some((34, 34)),
                _ => None,
            })
        }

        fn group(&self, name: &AccountName) -> Result<Option<u32>> {
            Ok((name.as_str() == "audio").then_some(29))
        }

        fn has_id(&self, id: u32) -> Result<bool> {
            Ok(id == 70_002)
        }
    }

    /// Each item is a user's name, and then the entry's other keys.
    fn reload(issued: &mut Vec<IssuedId>, users: &[(&str, &str)]) -> Assignment {
        let entry = |(name, rest): &(&str, &str)| format!("[[user]]\nname = '{name}'\n{rest}\n");
        let config = parse(&String::from_iter(users.iter().map(entry))).unwrap();
        let outcome = assign(&config.users, issued.clone(), &Sample);
        issued.extend(outcome.newly_issued.clone());
        outcome
    }

    fn uids(outcome: &Assignment) -> Vec<u32> {
        outcome.accounts.users.iter().map(|user| user.uid).collect()
    }

    #[test]
    fn a_uid_stays_with_its_name_and_never_passes_to_another() {
        let issued = &mut Vec::new();
        assert_eq!(uids(&reload(issued, &[("a", ""), ("b", "")])), [70_001, 70_003]);
        let without_a = reload(issued, &[("c", ""), ("b", "")]);
        assert_eq!(
            (uids(&without_a), without_a.accounts.retired),
            (vec![70_004, 70_003], vec![70_001])
        );
        let taker = reload(issued, &[("d", "uid = 70001"), ("b", "")]);
        assert_eq!(uids(&taker), [70_003]);
        assert!(taker.faults[0].contains("the ID 70001 was given to a, and is never reused"));
        let back = reload(issued, &[("a", "")]);
        assert_eq!((uids(&back), back.newly_issued), (vec![70_001], vec![]));
    }

    #[test]
    fn a_user_keeps_her_account_through_a_fault_in_her_entry() {
        let issued = &mut Vec::new();
        reload(issued, &[("a", ""), ("b", "")]);
        let faulty = reload(issued, &[("a", "uid = 70003")]);
        assert_eq!((uids(&faulty), faulty.faults.len()), (vec![70_001], 1));
        assert_eq!(faulty.accounts.retired, [70_003]);
    }

    #[test]
    fn a_named_uid_is_kept_free_and_outlasts_its_line() {
        let issued = &mut Vec::new();
        assert_eq!(uids(&reload(issued, &[("a", ""), ("b", "uid = 70001")])), [70_003, 70_001]);
        assert_eq!(uids(&reload(issued, &[("a", "uid = 1500")])), [1500]);
        assert_eq!(uids(&reload(issued, &[("a", "")])), [1500]);
    }

    #[test]
    fn a_person_whom_the_system_knows_keeps_her_ids_and_a_system_account_is_refused() {
        let outcome =
            reload(&mut Vec::new(), &[("operator", "groups = ['audio']"), ("backup", "")]);
        let [user] = &outcome.accounts.users[..] else { panic!("{:?}", outcome.accounts) };
        assert_eq!((user.uid, user.gid), (1000, 100));
        assert_eq!(Vec::from_iter(outcome.accounts.groups.into_values()), [70_001]);
        assert!(outcome.faults[0].starts_with("the entry of backup: the head has a system"));
    }
}
