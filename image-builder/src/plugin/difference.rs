//! Runs a recipe in a container, and collects what it changed.
//!
//! `find` and `tar` do this from inside. The engines' own `diff` and `export` lose most
//! extended attributes, and differ between storage drivers.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rigboot_formats::dpkg;
use rigboot_formats::image::Image;

use super::container::{Container, Engine};
use crate::exclusions::{Rule, excludes};
use crate::files::{Files, UNPACK_ARGUMENTS};
use crate::tool::{self, Tool};
use crate::workshop::{Scratch, Workshop};

/// Leftovers of building, the engine's own files, and what the node makes or merges itself.
const NEVER_PACKED: &str = "/dev /proc /run /sys /tmp /var/tmp /var/cache /var/log/*.log /var/log/apt \
    /var/lib/apt/lists /var/lib/dpkg/status /var/lib/dpkg/*-old /var/lib/dpkg/lock* /var/lib/dpkg/updates \
    /var/lib/dpkg/triggers/Lock /.dockerenv /etc/hostname /etc/hosts /etc/mtab /etc/resolv.conf \
    /etc/machine-id /var/lib/dbus/machine-id /etc/ssh/ssh_host_* /etc/ld.so.cache";

pub struct Difference {
    /// New and changed files.
    pub tar: PathBuf,
    pub deletions: Vec<String>,
    pub dpkg: dpkg::Changes,
}

/// Each path's type letter, and after it whatever shows a change: above all the ctime.
struct Snapshot(BTreeMap<PathBuf, Vec<u8>>);

impl Snapshot {
    async fn take(container: &Container, rules: &[Rule]) -> Result<(Self, dpkg::Status)> {
        let find =
            ["find", "/", "-xdev", "-mindepth", "1", "-printf", r"%P\0%y %C@ %T@ %s %m %U %G\0"];
        let listing = container.output(&find).await?;
        let status = container.output(&["cat", &format!("/{}", dpkg::STATUS_PATH)]).await?;
        Ok((Self::parse(&listing, rules), dpkg::Status::parse(&String::from_utf8_lossy(&status))))
    }

    fn parse(listing: &[u8], rules: &[Rule]) -> Self {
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
}

pub async fn run(
    script: &str,
    files: &Files,
    exclude: &[Rule],
    image: &Image,
    shop: &Workshop,
    scratch: &Scratch,
) -> Result<Difference> {
    let engine = Engine::connect().await?;
    anyhow::ensure!(
        nix::unistd::geteuid().is_root(),
        "a recipe with `run` needs root; run this with sudo"
    );
    tool::require(&[("unsquashfs", "squashfs-tools")])?;
    shop.say(format!("making a container from image {}", image.name));
    let (tree, root_tar) = (scratch.join("root"), scratch.join("root.tar"));
    Tool::new("unsquashfs")
        .args(["-quiet", "-no-progress", "-dest"])
        .arg(&tree)
        .arg(shop.artifacts.blob_path(image.root.hash))
        .run()?;
    // Podman cannot mount its own resolver settings over a dangling link.
    fs::remove_file(tree.join("etc/resolv.conf"))?;
    Tool::new("tar")
        .args(["--create", "--xattrs", "--numeric-owner", "--file"])
        .arg(&root_tar)
        .arg("-C")
        .arg(&tree)
        .arg(".")
        .run()?;

    let mut rules = exclude.to_vec();
    for rule in NEVER_PACKED.split_whitespace() {
        rules.push(rule.parse()?);
    }
    let mut environment = vec![
        format!("PATH={}", tool::PATH),
        format!("KERNEL_RELEASE={}", image.kernel_release),
        "DEBIAN_FRONTEND=noninteractive".into(),
    ];
    environment.extend(tool::proxy_settings().map(|(name, value)| format!("{name}={value}")));
    let name = format!("localhost/rigboot-root:{}", image.root.hash.short());
    let work = async |container: &Container| {
        build_in(container, script, files, &rules, shop, scratch).await
    };
    engine.with_container(&name, &root_tar, environment, work).await
}

async fn build_in(
    container: &Container,
    script: &str,
    files: &Files,
    rules: &[Rule],
    shop: &Workshop,
    scratch: &Scratch,
) -> Result<Difference> {
    let (before, status_before) = Snapshot::take(container, rules).await?;
    let (files_tar, script_file) =
        (scratch.join("rigboot-files.tar"), scratch.join("rigboot-recipe"));
    files.write_tar(File::create(&files_tar)?)?;
    fs::write(&script_file, format!("exec 2>&1; {script}"))?;
    container.upload(&[&files_tar, &script_file]).await?;
    container
        .output(&[&["tar", "--file=/tmp/rigboot-files.tar"], &UNPACK_ARGUMENTS[..]].concat())
        .await?;

    shop.say("running the recipe");
    let keep_tail = |chunk: &[u8], tail: &mut tool::Tail| {
        tail.push(chunk);
        Ok(())
    };
    (container.exec(&["bash", "-euo", "pipefail", "/tmp/rigboot-recipe"], keep_tail).await)
        .context("the recipe failed")?;

    let (after, status_after) = Snapshot::take(container, rules).await?;
    let (list, tar) = (scratch.join("rigboot-changed"), scratch.join("changed.tar"));
    let names = after.changed_since(&before).flat_map(|path| [path.as_os_str().as_bytes(), b"\0"]);
    fs::write(&list, Vec::from_iter(names).concat())?;
    container.upload(&[&list]).await?;
    let pack = "tar --create --directory=/ --format=posix --numeric-owner --xattrs --xattrs-include=* \
        --xattrs-exclude=security.selinux --no-recursion --null --files-from=/tmp/rigboot-changed";
    let mut out = File::create(&tar)?;
    container
        .exec(&Vec::from_iter(pack.split_whitespace()), |chunk, _| Ok(out.write_all(chunk)?))
        .await?;

    let text = |path: &Path| {
        Ok(path.to_str().with_context(|| format!("cannot delete {path:?}: not UTF-8"))?.to_owned())
    };
    Ok(Difference {
        tar,
        deletions: after.deleted_since(&before).into_iter().map(text).collect::<Result<_>>()?,
        dpkg: status_after.changes_since(&status_before),
    })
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
