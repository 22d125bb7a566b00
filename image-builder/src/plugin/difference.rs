//! What a recipe changed in its container.
//!
//! `find` and `tar` tell this from inside. The engines' own `diff` and `export` lose most
//! extended attributes, and differ between storage drivers.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rigboot_plugins::records;

use crate::build_context::ScratchDir;
use crate::container::Container;
use crate::exclusions::{PathRule, excludes};

/// Leftovers of building, the engine's own files, and what the node makes or merges itself.
const NEVER_PACKED: &str = "/dev /proc /run /sys /tmp /var/tmp /var/cache /var/log/*.log /var/log/apt \
    /var/log/faillog /var/log/lastlog /var/lib/apt/lists /var/lib/apt/extended_states /var/lib/dpkg/status \
    /var/lib/dpkg/*-old /var/lib/dpkg/lock* /var/lib/dpkg/updates /var/lib/dpkg/triggers/Lock \
    /var/lib/systemd/catalog /.dockerenv /etc/hostname /etc/hosts /etc/mtab /etc/resolv.conf \
    /etc/machine-id /var/lib/dbus/machine-id /etc/ssh/ssh_host_* /etc/ld.so.cache /etc/.pwd.lock \
    /etc/passwd- /etc/group- /etc/shadow- /etc/gshadow- /etc/sub?id- /var/lib/dkms/mok.*";

/// A recipe's own exclusions, and those that none can undo.
pub fn rules(own: &[PathRule]) -> Result<Vec<PathRule>> {
    let merged = records::PATHS.map(|path| format!("/{path}"));
    let always = NEVER_PACKED.split_whitespace().chain(merged.iter().map(String::as_str));
    own.iter().cloned().map(Ok).chain(always.map(str::parse)).collect()
}

/// Maps each path to its type letter and the attributes that show a change, above all the ctime.
pub struct Snapshot(BTreeMap<PathBuf, Vec<u8>>);

impl Snapshot {
    pub async fn take(container: &Container, top: &Path, rules: &[PathRule]) -> Result<Self> {
        let find = [
            "find",
            &top.to_string_lossy(),
            "-xdev",
            "-mindepth",
            "1",
            "-printf",
            r"%P\0%y %C@ %T@ %s %m %U %G\0",
        ];
        Ok(Self::parse(&container.output(&find).await?, rules))
    }

    fn parse(listing: &[u8], rules: &[PathRule]) -> Self {
        let fields: Vec<&[u8]> = listing.split(|&byte| byte == 0).collect();
        let entries = fields
            .as_chunks()
            .0
            .iter()
            .map(|[path, state]| (PathBuf::from(OsStr::from_bytes(path)), state.to_vec()));
        // A socket means nothing without the process that listened on it.
        Self(
            entries
                .filter(|(path, state)| !state.starts_with(b"s") && !excludes(rules, path))
                .collect(),
        )
    }

    fn changed_since<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = &'a PathBuf> {
        self.0
            .iter()
            .filter(|(path, state)| before.0.get(*path) != Some(state))
            .map(|(path, _)| path)
    }

    /// Paths that vanished or changed their type, without those below another such path.
    fn deleted_since<'a>(&self, before: &'a Self) -> Vec<&'a Path> {
        let mut deleted: Vec<&Path> = Vec::new();
        for (path, state) in &before.0 {
            let survives = self.0.get(path).is_some_and(|now| now.first() == state.first());
            if !survives && !deleted.last().is_some_and(|parent| path.starts_with(parent)) {
                deleted.push(path);
            }
        }
        deleted
    }

    pub fn deletions_since(&self, before: &Self) -> Result<Vec<String>> {
        let text = |path: &Path| {
            Ok(path
                .to_str()
                .with_context(|| format!("cannot delete {path:?}: not UTF-8"))?
                .to_owned())
        };
        self.deleted_since(before).into_iter().map(text).collect()
    }

    /// Returns a tar of the new and changed files.
    pub async fn pack_changes(
        &self,
        before: &Self,
        container: &Container,
        top: &Path,
        scratch: &ScratchDir,
    ) -> Result<PathBuf> {
        let list = scratch.join("rigboot-changed");
        let tar = scratch.join("changed.tar");
        let names =
            self.changed_since(before).flat_map(|path| [path.as_os_str().as_bytes(), b"\0"]);
        fs::write(&list, Vec::from_iter(names).concat())?;
        container.upload(&[&list]).await?;
        let pack = format!(
            "tar --create --directory={} --format=posix --numeric-owner --xattrs --xattrs-include=* \
             --xattrs-exclude=security.selinux --no-recursion --null --files-from=/tmp/rigboot-changed",
            top.display()
        );
        let mut out = File::create(&tar)?;
        container
            .exec(&Vec::from_iter(pack.split_whitespace()), |chunk, _| Ok(out.write_all(chunk)?))
            .await?;
        Ok(tar)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deleted_tree_is_one_deletion_and_a_new_type_is_one_too() {
        let snapshot = |text: &str| {
            Snapshot::parse(text.replace('|', "\0").as_bytes(), &["/tmp".parse().unwrap()])
        };
        let before = snapshot("a|d 1|a/x|f 1|a-b|f 1|kept|f 1|morph|d 1|tmp/x|f 1|");
        let after = snapshot("a-b|f 2|kept|f 1|morph|l 2|socket|s 2|tmp/y|f 2|");
        assert_eq!(after.deleted_since(&before), ["a", "morph"].map(Path::new));
        assert_eq!(Vec::from_iter(after.changed_since(&before)), ["a-b", "morph"].map(Path::new));
    }
}
