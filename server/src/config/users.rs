//! The `[[user]]` entries.

use std::collections::HashSet;

use anyhow::{Result, anyhow, bail, ensure};
use rigboot_formats::text::TextFile;
use rigboot_team::accounts::{AccountName, USERS_GROUP, is_ordinary_id};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

const MAX_USERS: usize = 2000;
const MAX_KEYS: usize = 20;
const MAX_KEY_BYTES: usize = 4000;
/// NFS carries 16 groups, and each user is in two of Rigboot's.
const MAX_GROUPS: usize = 14;
const NAME_LIMITS: &str = "up to 31 lower-case letters, digits and `. _ -`; a letter first";
/// The head or the nodes have accounts of these names, or get them with a built-in plugin.
const SYSTEM_NAMES: [&str; 10] = [
    "daemon",
    "munge",
    "nobody",
    "rigboot",
    "rigboot-user",
    "root",
    "slurm",
    "sshd",
    "video",
    USERS_GROUP,
];

/// Each entry gives one person an account on the head and on the approved nodes, a home, and the
/// right to submit jobs. A saved change applies within seconds. If you remove an entry, the user's
/// sessions and jobs end, and the user's files stay. See [Add users](../guides/add-users.md).
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UserEntry {
    /// This is the user's login name. The home is `/home/NAME`.
    #[schemars(with = "String", extend("x-limits" = NAME_LIMITS))]
    pub name: AccountName,
    /// The user logs in with these SSH keys. Each is the one line of a `*.pub` file.
    #[serde(default)]
    #[schemars(with = "Vec<String>", length(max = MAX_KEYS))]
    pub keys: Vec<PublicKey>,
    /// This is the user's UID. Set it if the user has files on your own file server. No UID ever
    /// passes to another name. Without this key, a user whom the head's system knows already keeps
    /// that UID.
    #[schemars(extend("x-limits" = "1,000 or more; not 60,001 to 65,535, and not 70,000"))]
    #[schemars(extend("x-default" = "the next free one from 70,001"))]
    pub uid: Option<u32>,
    /// The user is in these Unix groups too. Rigboot makes each group that a machine lacks, with
    /// the same GID everywhere.
    #[serde(default)]
    #[schemars(with = "Vec<String>", length(max = MAX_GROUPS), extend("x-limits" = NAME_LIMITS))]
    pub groups: Vec<AccountName>,
    /// With `true`, the user may do what an admin's token may, and may change other users' jobs
    /// and volumes. That does not make the user root on any machine.
    #[serde(default)]
    pub admin: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct PublicKey(pub String);

impl TryFrom<String> for PublicKey {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        const REMEDY: &str = "paste the one line of a *.pub file";
        ensure!(!text.contains("PRIVATE KEY"), "this is a private key; {REMEDY}");
        ensure!(text.len() <= MAX_KEY_BYTES, "a key is limited to {MAX_KEY_BYTES} bytes");
        let words = Vec::from_iter(text.split_whitespace());
        let keys = words.iter().filter(|word| word.starts_with("AAAA")).count();
        ensure!(keys <= 1, "this text holds {keys} keys; give each its own quotes in the list");
        // The comment is left out, because a `#` in it would end the key for this parser.
        let key = words.get(..2).unwrap_or_default().join(" ");
        ssh_key::PublicKey::from_openssh(&key)
            .map_err(|_| anyhow!("this is no whole SSH public key; {REMEDY}"))?;
        Ok(Self(key))
    }
}

fn check(user: &UserEntry, earlier: &[UserEntry], names: &HashSet<AccountName>) -> Result<()> {
    let name = &user.name;
    ensure!(earlier.len() < MAX_USERS, "there can be {MAX_USERS} users at most");
    ensure!(
        !SYSTEM_NAMES.contains(&name.as_str()),
        "the system uses the name {name}; choose another"
    );
    ensure!(
        earlier.iter().all(|other| other.name != *name),
        "the user {name} is listed twice; merge the entries"
    );
    ensure!(user.keys.len() <= MAX_KEYS, "a user can have {MAX_KEYS} keys at most");
    ensure!(user.groups.len() <= MAX_GROUPS, "NFS limits a user to {MAX_GROUPS} groups");
    if let Some(uid) = user.uid {
        ensure!(
            is_ordinary_id(uid),
            "the system uses the UID {uid}; leave `uid` out, or choose one from 1000 to 60000"
        );
        if let Some(other) = earlier.iter().find(|other| other.uid == Some(uid)) {
            bail!("{} has the UID {uid} already; choose another", other.name);
        }
    }
    for group in &user.groups {
        ensure!(
            !["root", "rigboot", USERS_GROUP].contains(&group.as_str()),
            "no user can be put into the group {group}; for the right to manage the fleet, set admin = true"
        );
        ensure!(
            !names.contains(group),
            "{group} is a user's own group; give the shared group another name"
        );
    }
    Ok(())
}

pub(super) fn resolve(entries: Vec<Spanned<UserEntry>>, file: &TextFile) -> Result<Vec<UserEntry>> {
    let names = HashSet::from_iter(entries.iter().map(|entry| entry.get_ref().name.clone()));
    let mut users = Vec::new();
    for entry in entries {
        check(entry.get_ref(), &users, &names)
            .map_err(|error| file.error_at(entry.span().start, error))?;
        users.push(entry.into_inner());
    }
    Ok(users)
}

#[cfg(test)]
mod tests {
    use crate::config::tests::parse;

    const KEY: &str =
        "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB";

    #[test]
    fn a_pasted_key_reads_the_same_with_a_comment_a_line_end_or_tabs() {
        for key in [format!("{KEY} my #2 laptop\\r\\n"), format!(" {}", KEY.replace(' ', "\\t"))] {
            let config = parse(&format!("[[user]]\nname = 'ml1'\nkeys = [\"{key}\"]")).unwrap();
            assert_eq!(config.users[0].keys[0].0, KEY);
        }
    }

    #[test]
    fn each_fault_gets_its_line_and_a_remedy() {
        let user = "[[user]]\nname = 'ml1'\n";
        for (text, expected) in [
            ("[[user]]\nname = 'ML 1'".into(), ":2: \"ML 1\" cannot name a user"),
            ("[[user]]\nname = 'root'".into(), ":1: the system uses the name root"),
            (format!("{user}{user}"), ":3: the user ml1 is listed twice"),
            (format!("{user}uid = 0"), ":1: the system uses the UID 0"),
            (format!("{user}uid = 1500\n[[user]]\nname = 'b'\nuid = 1500"), ":4: ml1 has the UID"),
            (format!("{user}groups = ['root']"), ":1: no user can be put into the group root"),
            (format!("{user}groups = ['ml1']"), ":1: ml1 is a user's own group"),
            (format!("{user}keys = ['{}']", &KEY[..60]), ":3: this is no whole SSH public key"),
            (format!("{user}keys = ['~/.ssh/id.pub']"), ":3: this is no whole SSH public key"),
            (format!("{user}keys = ['{KEY} a{KEY} b']"), ":3: this text holds 2 keys"),
            (
                format!("{user}keys = ['-----BEGIN OPENSSH PRIVATE KEY']"),
                ":3: this is a private key",
            ),
        ] {
            let error = format!("{:#}", parse(&text).err().unwrap());
            assert!(error.starts_with(&format!("rigboot.toml{expected}")), "{error}");
        }
    }
}
