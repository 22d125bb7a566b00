//! The container in which the NFS server runs.
//!
//! Ganesha opens files by their handles, which reach the whole file system of an export. The homes
//! usually share theirs with the head's keys, so a bind mount would not keep the two apart. The
//! container has the homes on ID-mapped mounts instead, which map only the users' own IDs. Through
//! such a mount, not even root can write to a file of another owner, or read a private one.

use std::collections::BTreeSet;
use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rigboot_team::accounts::{AUTOMATIC_IDS, USERS_GID};
use serde_json::{Value, json};

/// The container has each exported folder below this one, under the path that it has outside.
pub const EXPORTS: &str = "/exports";
/// The container has the server's settings and its records of clients here.
pub const STATE: &str = "/state";
/// The server acts for each user in turn, and has no power over the machine.
const CAPABILITIES: [&str; 7] = [
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_DAC_READ_SEARCH",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_SETGID",
    "CAP_SETUID",
];
/// The kernel takes a map of one page at most, and a range may need 28 bytes of that.
const MAX_RANGES: usize = 140;

/// The IDs that a mount leaves as they are. All others have no owner there.
#[derive(Clone, Debug, PartialEq)]
pub struct IdMap(Vec<RangeInclusive<u32>>);

impl IdMap {
    /// A running server cannot get another map. With all the IDs that the head gives out in it, a
    /// new user needs no restart.
    pub fn new() -> Self {
        Self(vec![USERS_GID..=*AUTOMATIC_IDS.end()])
    }

    pub fn add(&mut self, id: u32) -> Result<()> {
        if self.0.iter().any(|range| range.contains(&id)) {
            return Ok(());
        }
        let is_next = |range: &RangeInclusive<u32>| {
            range.end().checked_add(1) == Some(id) || id.checked_add(1) == Some(*range.start())
        };
        let (next, mut others): (Vec<_>, Vec<_>) = self.0.iter().cloned().partition(is_next);
        ensure!(
            others.len() < MAX_RANGES,
            "the IDs may form {MAX_RANGES} ranges at most; choose consecutive ones"
        );
        let joined = |all: RangeInclusive<u32>, one: &RangeInclusive<u32>| {
            *all.start().min(one.start())..=*all.end().max(one.end())
        };
        others.push(next.iter().fold(id..=id, joined));
        others.sort_by_key(|range| *range.start());
        self.0 = others;
        Ok(())
    }

    fn to_json(&self) -> Value {
        let mapping = |range: &RangeInclusive<u32>| {
            let size = range.end() - range.start() + 1;
            json!({ "containerID": range.start(), "hostID": range.start(), "size": size })
        };
        self.0.iter().map(mapping).collect()
    }
}

pub struct Jail {
    /// Each of these is one ID-mapped mount.
    pub folders: BTreeSet<PathBuf>,
    pub uids: IdMap,
    pub gids: IdMap,
}

fn inside(folder: &Path) -> String {
    format!("{EXPORTS}{}", folder.display())
}

impl Jail {
    /// Says whether a server in this container can stay there when `wanted` is needed.
    pub fn serves_as(&self, wanted: &Self) -> bool {
        (&self.uids, &self.gids) == (&wanted.uids, &wanted.gids)
            && self.folders.is_superset(&wanted.folders)
    }

    /// Returns the OCI settings with which crun runs `words`.
    pub fn to_json(&self, words: &[&str], state: &Path) -> Value {
        let bind = |source: &Path, destination: &str, mode: &str| {
            let options = ["bind", mode];
            json!({ "type": "bind", "source": source, "destination": destination, "options": options })
        };
        let mut mounts = vec![
            json!({ "type": "proc", "source": "proc", "destination": "/proc" }),
            json!({ "type": "tmpfs", "source": "tmpfs", "destination": "/dev" }),
            bind("/usr".as_ref(), "/usr", "ro"),
            bind(state, STATE, "rw"),
        ];
        for folder in &self.folders {
            let mut mount = bind(folder, &inside(folder), "rw");
            mount["uidMappings"] = self.uids.to_json();
            mount["gidMappings"] = self.gids.to_json();
            mounts.push(mount);
        }
        json!({
            "ociVersion": "1.0.2",
            "root": { "path": "root" },
            "mounts": mounts,
            "linux": {
                "namespaces": [{ "type": "mount" }, { "type": "pid" }],
                "readonlyPaths": ["/proc/sys", "/proc/sysrq-trigger"],
            },
            "process": {
                "args": words,
                "cwd": "/",
                "env": ["PATH=/usr/bin"],
                "user": { "uid": 0, "gid": 0 },
                "noNewPrivileges": true,
                "capabilities": {
                    "bounding": CAPABILITIES, "effective": CAPABILITIES, "permitted": CAPABILITIES,
                },
            },
        })
    }

    /// A crun that is too old leaves out the maps, and says nothing.
    pub fn require_maps_in(&self, process: i32) -> Result<()> {
        let table = fs::read_to_string(format!("/proc/{process}/mountinfo"))?;
        for folder in &self.folders {
            let point = inside(folder).replace(' ', "\\040");
            let is_mapped = |line: &str| {
                matches!(Vec::from_iter(line.split(' '))[..], [_, _, _, _, at, options, ..]
                    if at == point && options.split(',').any(|option| option == "idmapped"))
            };
            ensure!(
                table.lines().any(is_mapped),
                "crun has made no ID-mapped mount of {}; install crun 1.8 or newer",
                folder.display()
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_holds_the_given_ids_alone_in_as_few_ranges_as_can_be() {
        let mut map = IdMap::new();
        for id in [1003, 70_005, 1001, 1005, 1002, 100_000, 1003] {
            map.add(id).unwrap();
        }
        assert_eq!(map.0, [1001..=1003, 1005..=1005, 70_000..=100_000]);
    }

    #[test]
    fn a_full_map_refuses_a_new_range_and_still_grows_the_others() {
        let mut map = IdMap::new();
        let accepted = (0..200).filter(|step| map.add(2000 + 3 * step).is_ok()).count();
        assert_eq!(accepted, MAX_RANGES - 1);
        assert!(map.add(2001).is_ok() && map.add(1500).is_err());
    }
}
