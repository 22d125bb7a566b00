//! The writable storage that the configuration gives to nodes.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rigboot_formats::Name;
use rigboot_formats::text::TextFile;
use rigboot_formats::volume::VOLUMES;
use rigboot_team::accounts::HOMES;
use rigboot_team::storage::{NfsMount, NodeStorage, SCRATCH, ScratchDisk};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::disk_name::{DEFAULT_CACHE_PERCENT, MAX_TEXT_BYTES, plain};
use super::{Config, GroupMembership, Nodes};

const MAX_MOUNTS: usize = 100;
/// A node cannot run if one of these folders, or one below it, waits for a file server.
const SYSTEM_FOLDERS: [&str; 15] = [
    "/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/proc", "/root", "/run", "/sbin", "/sys",
    "/tmp", "/usr", "/var", VOLUMES,
];
/// With these options, `mount.nfs` would do something other than mount the share and return.
const REFUSED_OPTIONS: [&str; 6] = ["bg", "bind", "loop", "move", "rbind", "remount"];

/// Each entry mounts an NFS share on all nodes or on some groups. A saved change applies within
/// seconds. A node takes no job while it lacks a share. See
/// [Mount shared storage](../guides/mount-shared-storage.md).
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MountEntry {
    /// This is the server's name or IPv4 address, a colon, and the path that the server exports,
    /// such as `"filer:/export/data"`.
    #[schemars(with = "String", length(max = MAX_TEXT_BYTES))]
    share: Share,
    /// The nodes mount the share on this folder. A share on `/home` replaces the head's homes, and
    /// goes to approved nodes alone.
    #[schemars(with = "String", length(max = MAX_TEXT_BYTES))]
    #[schemars(extend("x-limits" = "not in a system folder, below `/home` or in another share"))]
    path: MountPath,
    /// Only the nodes of these groups mount the share. A share on `/home` cannot have this key.
    #[schemars(with = "Option<Vec<String>>", extend("x-default" = "all nodes"))]
    groups: Option<Vec<Name>>,
    /// With `true`, no program on a node can write to the share.
    #[serde(default)]
    read_only: bool,
    /// These are options as in `/etc/fstab`, such as `"vers=3,nolock"`. A share has `nosuid` and
    /// `nodev`, unless you give `suid` or `dev`.
    #[schemars(with = "Option<String>", length(max = MAX_TEXT_BYTES))]
    options: Option<MountOptions>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct Share(String);

impl TryFrom<String> for Share {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let share = text.trim();
        let is_valid = share.split_once(':').is_some_and(|(server, export)| {
            plain(server, "._-") == Some(server)
                && server.starts_with(|first: char| first.is_ascii_alphanumeric())
                && export.starts_with('/')
                && !export.starts_with("//")
                && !export.contains(char::is_control)
        });
        ensure!(
            is_valid && share.len() <= MAX_TEXT_BYTES,
            "{text:?} names no NFS share; write SERVER:/PATH, in up to {MAX_TEXT_BYTES} bytes"
        );
        Ok(Self(share.into()))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct MountPath(PathBuf);

impl TryFrom<String> for MountPath {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let is_whole =
            |path: &&str| path.starts_with('/') && path.split('/').all(|part| part != "..");
        let Some(path) = plain(&text, "/._-").filter(is_whole) else {
            bail!(
                "{text:?} is no path such as /data; use up to {MAX_TEXT_BYTES} letters, digits and / . _ -"
            );
        };
        let path = PathBuf::from_iter(Path::new(path).components());
        ensure!(
            path != Path::new("/") && !SYSTEM_FOLDERS.iter().any(|top| path.starts_with(top)),
            "{} is the system's; choose a path such as /data or /opt/tools",
            path.display()
        );
        ensure!(
            path == Path::new(HOMES) || !path.starts_with(HOMES),
            "{} lies among the homes; choose a path such as /data",
            path.display()
        );
        Ok(Self(path))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct MountOptions(Vec<String>);

impl TryFrom<String> for MountOptions {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        ensure!(text.len() <= MAX_TEXT_BYTES, "the options are limited to {MAX_TEXT_BYTES} bytes");
        let mut options = Vec::new();
        for option in text.split(',') {
            let Some(option) = plain(option, "._-=:/") else {
                bail!("{option:?} is no mount option; put commas between the options");
            };
            ensure!(!REFUSED_OPTIONS.contains(&option), "leave out the option {option}");
            // A line from /etc/fstab has words that only say when to mount the share.
            let is_for_fstab = ["", "_netdev", "auto", "defaults", "noauto", "nofail"];
            if !is_for_fstab.contains(&option) && !option.starts_with("x-") {
                options.push(option.into());
            }
        }
        Ok(Self(options))
    }
}

impl MountEntry {
    fn is_for(&self, group: &Name) -> bool {
        self.groups.as_ref().is_none_or(|groups| groups.contains(group))
    }

    fn is_homes(&self) -> bool {
        self.path.0 == Path::new(HOMES)
    }

    fn options(&self) -> impl Iterator<Item = &str> {
        self.options.iter().flat_map(|options| &options.0).map(String::as_str)
    }

    fn for_node(&self) -> NfsMount {
        let options = ["nosuid", "nodev"].into_iter().chain(self.options());
        NfsMount {
            share: self.share.0.clone(),
            path: self.path.0.clone(),
            options: Vec::from_iter(options.chain(self.read_only.then_some("ro"))).join(","),
        }
    }

    fn check(&self, earlier: &[Self], nodes: &Nodes) -> Result<()> {
        ensure!(earlier.len() < MAX_MOUNTS, "there can be {MAX_MOUNTS} mounts at most");
        ensure!(
            self.groups.as_ref().is_none_or(|groups| !groups.is_empty()),
            "`groups` is empty; leave it out to mount the share on all nodes"
        );
        ensure!(
            self.groups.is_none() || !self.is_homes(),
            "all nodes must have the same homes; leave out `groups`"
        );
        if let Some(group) = self.groups.iter().flatten().find(|group| !nodes.has_group(group)) {
            bail!("there is no [[group]] named {group}; add one");
        }
        ensure!(
            !self.read_only || self.options().all(|option| option != "rw"),
            "the option rw contradicts read_only; remove one of them"
        );
        let path = &self.path.0;
        for group in nodes.group_names().filter(|group| self.is_for(group)) {
            let has_disk = nodes.group(&group).is_some_and(|entry| entry.scratch_disk.is_some());
            let others = earlier.iter().filter(|other| other.is_for(&group));
            let mut taken = (others.map(|other| other.path.0.as_path()))
                .chain(has_disk.then_some(Path::new(SCRATCH)));
            if let Some(other) = taken.find(|one| one.starts_with(path) || path.starts_with(one)) {
                bail!(
                    "the group {group} has {} already, which overlaps {}; choose another path",
                    other.display(),
                    path.display()
                );
            }
        }
        Ok(())
    }
}

pub(super) fn resolve(
    entries: Vec<Spanned<MountEntry>>,
    nodes: &Nodes,
    file: &TextFile,
) -> Result<Vec<MountEntry>> {
    let mut mounts = Vec::new();
    for entry in entries {
        let checked = entry.get_ref().check(&mounts, nodes);
        checked.map_err(|error| file.error_at(entry.span().start, error))?;
        mounts.push(entry.into_inner());
    }
    Ok(mounts)
}

impl Config {
    /// Says whether the head serves the users' homes.
    pub fn serves_homes(&self) -> bool {
        !self.users.is_empty() && !self.mounts.iter().any(MountEntry::is_homes)
    }

    /// A node gets the homes only if it `gets_accounts`.
    pub fn storage_for(&self, group: &GroupMembership<'_>, gets_accounts: bool) -> NodeStorage {
        let is_due =
            |mount: &&MountEntry| mount.is_for(&group.name) && (gets_accounts || !mount.is_homes());
        let scratch = group.entry.and_then(|entry| {
            Some(ScratchDisk {
                name: entry.scratch_disk.clone()?.0,
                cache_percent: entry.disk_cache_percent.map_or(DEFAULT_CACHE_PERCENT, |own| own.0),
            })
        });
        NodeStorage {
            homes: gets_accounts && self.serves_homes(),
            mounts: self.mounts.iter().filter(is_due).map(MountEntry::for_node).collect(),
            scratch,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use rigboot_formats::Mac;

    use super::*;
    use crate::config::tests::parse;

    const LAB: &str = "[[group]]\nname = 'lab'\nmacs = ['01:*']\n";

    fn mount(path: &str, rest: &str) -> String {
        format!("[[mount]]\nshare = 'filer:/a'\npath = '{path}'\n{rest}\n")
    }

    /// A MAC of ones is in the group `lab`.
    fn storage(text: &str, mac_byte: u8, gets_accounts: bool) -> NodeStorage {
        let config = parse(text).unwrap();
        let group = config.nodes.group_of(Mac([mac_byte; 6]), &Default::default());
        config.storage_for(&group, gets_accounts)
    }

    #[test]
    fn a_share_goes_to_its_groups_with_safe_options_and_reads_the_same_from_an_fstab() {
        let fstab = "options = 'defaults, vers=3,_netdev,x-systemd.automount,'\nread_only = true";
        let text =
            [LAB.into(), mount(" /data//./", fstab), mount("/b", "groups = ['Lab']")].concat();
        let data = NfsMount {
            share: "filer:/a".into(),
            path: "/data".into(),
            options: "nosuid,nodev,vers=3,ro".into(),
        };
        let others = storage(&text, 2, false).mounts;
        assert_eq!((others[0].path.to_str(), &others), (Some("/data"), &vec![data]));
        assert_eq!(storage(&text, 1, false).mounts.len(), 2);
    }

    #[test]
    fn a_share_on_home_replaces_the_heads_and_both_need_an_approved_node() {
        let user = "[[user]]\nname = 'ml1'\n";
        assert!(storage(user, 2, true).homes && !storage(user, 2, false).homes);
        let own = format!("{user}{}", mount("/home/", ""));
        let approved = storage(&own, 2, true);
        assert!(!approved.homes && approved.mounts.len() == 1);
        assert_eq!(storage(&own, 2, false), NodeStorage::default());
    }

    #[test]
    fn each_fault_gets_its_line_and_a_remedy() {
        let disk = format!("{LAB}scratch_disk = '/dev/disk/by-id/nvme-*'\n");
        for (text, expected) in [
            ("[[mount]]\nshare = 'nfs://filer/a'".into(), ":2: \"nfs://filer/a\" names no NFS"),
            ("[[mount]]\nshare = '-o:/a'".into(), ":2: \"-o:/a\" names no NFS share"),
            (mount("data", ""), ":3: \"data\" is no path"),
            (mount("/usr/local", ""), ":3: /usr/local is the system's"),
            (mount("/home/shared", ""), ":3: /home/shared lies among the homes"),
            (mount("/a", "options = 'bg'"), ":4: leave out the option bg"),
            (mount("/a", "options = 'ro hard'"), ":4: \"ro hard\" is no mount option"),
            (mount("/a", "options = 'rw'\nread_only = true"), ":1: the option rw contradicts"),
            (mount("/home", "groups = ['default']"), ":1: all nodes must have the same homes"),
            (mount("/a", "groups = []"), ":1: `groups` is empty"),
            (mount("/a", "groups = ['lab']"), ":1: there is no [[group]] named lab"),
            (mount("/a/b", "") + &mount("/a", ""), ":5: the group default has /a/b already"),
            (disk + &mount("/scratch", ""), ":5: the group lab has /scratch already"),
            (format!("{LAB}scratch_disk = '/dev/sda'"), ":4: \"/dev/sda\" may not be the same"),
        ] {
            let error = format!("{:#}", parse(&text).err().unwrap());
            assert!(error.starts_with(&format!("rigboot.toml{expected}")), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_spelling_of_a_path_reaches_a_system_folder(text in "(/|/|/\\.|/\\.\\.|/etc|/a| ){0,5}") {
            if let Ok(MountPath(path)) = text.try_into() {
                let path = path.to_str().unwrap();
                prop_assert!(path.starts_with("/a"));
                prop_assert!(path[1..].split('/').all(|part| ["a", "etc"].contains(&part)));
            }
        }
    }
}
