//! Lets programs on the head resolve the nodes' names, by keeping a block in `/etc/hosts`.
//!
//! Each line of the block bears a mark. So the operator's lines are safe wherever they stand, and a
//! block that has lost its start or its end does no harm.

use std::collections::HashSet;
use std::convert::Infallible;
use std::fs::{self, File, Metadata};
use std::io::{ErrorKind, Read, Write};
use std::net::Ipv4Addr;
use std::os::unix::fs::{FileExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_delivery::drafts::DraftFile;
use rigboot_delivery::files;
use rigboot_formats::wire::Domain;
use rigboot_formats::{DataDir, Name, QuietLog};
use rigboot_team::ServiceDirectory;
use serde::{Deserialize, Serialize};

use crate::daemon::{POLL, require_root, stop_signal};

/// The head lists its [`Host`]s in this file of `services/`.
pub const HOSTS_FILE: &str = "hosts.json";
const SYSTEM_FILE: &str = "/etc/hosts";
const MARK: &str = "# from Rigboot";
const LOCK_ATTEMPTS: usize = 40;
const LOCK_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub address: Ipv4Addr,
    pub name: Name,
    pub domain: Domain,
}

/// `rigboot hosts`. It leaves the block in place when it stops, since running jobs use the names.
pub async fn serve(data: &DataDir) -> Result<()> {
    require_root()?;
    tokio::select! {
        stopped = stop_signal() => stopped,
        never = follow(data) => match never {},
    }
}

/// Follows the head's list of names. While the head is away, the names stay as they are.
pub async fn follow(data: &DataDir) -> Infallible {
    let list = ServiceDirectory::of(data).path(HOSTS_FILE);
    let mut done = None;
    let mut log = QuietLog::default();
    loop {
        let versions = [&list, Path::new(SYSTEM_FILE)].map(version_of);
        if versions[0].is_none() {
            log.say(format!("waiting for the head's list of names, {}", list.display()));
        } else if done != Some(versions) {
            let list = list.clone();
            let step = tokio::task::spawn_blocking(move || {
                update(SYSTEM_FILE.as_ref(), &files::read_json::<Vec<Host>>(list)?)
                    .with_context(|| format!("cannot put the nodes' names into {SYSTEM_FILE}"))
            });
            let outcome = step.await.unwrap_or_else(|error| Err(error.into()));
            done = log.report(outcome).map(|()| versions);
        }
        tokio::time::sleep(POLL).await;
    }
}

fn version_of(path: &Path) -> Option<(u64, u64, i64, i64)> {
    fs::metadata(path).ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

fn update(path: &Path, hosts: &[Host]) -> Result<()> {
    let (mut file, path) = lock(path)?;
    let mut before = Vec::new();
    file.read_to_end(&mut before)?;
    let after = with_block(&before, hosts);
    // A container's file is a mount point, which nothing can be renamed onto.
    if after != before && replace(&path, &file.metadata()?, &after).is_err() {
        overwrite(&file, &before, &after).inspect_err(|_| {
            let _ = overwrite(&file, &after, &before);
        })?;
    }
    Ok(())
}

/// Opens the file behind any link, once no other service is writing it.
fn lock(path: &Path) -> std::io::Result<(File, PathBuf)> {
    let mut attempts = 0;
    loop {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let is_ours =
            file.try_lock().is_ok() && file.metadata()?.ino() == fs::metadata(path)?.ino();
        attempts += 1;
        // Any user can lock a file that they can read, and no service holds it this long.
        if is_ours || attempts == LOCK_ATTEMPTS {
            return Ok((file, fs::canonicalize(path)?));
        }
        drop(file);
        std::thread::sleep(LOCK_PAUSE);
    }
}

fn replace(path: &Path, old: &Metadata, text: &[u8]) -> std::io::Result<()> {
    let mut draft = DraftFile::new_in(path.parent().ok_or(ErrorKind::InvalidInput)?)?;
    draft.file.write_all(text)?;
    fchown(&draft.file, Some(old.uid()), Some(old.gid()))?;
    draft.file.set_permissions(old.permissions())?;
    draft.replace(path)
}

/// Writes only from the first difference on, so a reader never misses the operator's lines.
fn overwrite(file: &File, before: &[u8], after: &[u8]) -> std::io::Result<()> {
    let same = before.iter().zip(after).take_while(|(old, new)| old == new).count();
    file.write_all_at(&after[same..], same as u64)?;
    file.set_len(after.len() as u64)
}

/// The block comes last and leaves out the operator's names, so their lines always win.
fn with_block(before: &[u8], hosts: &[Host]) -> Vec<u8> {
    let lines = before.split_inclusive(|byte| *byte == b'\n');
    let theirs = lines.filter(|line| !line.trim_ascii_end().ends_with(MARK.as_bytes()));
    let mut text = Vec::from_iter(theirs.flatten().copied());
    let readable = String::from_utf8_lossy(&text).to_lowercase();
    let uncommented = readable.lines().filter_map(|line| line.split('#').next());
    let taken = HashSet::<&str>::from_iter(uncommented.flat_map(str::split_whitespace));
    let line = |Host { address, name, domain }: &Host| {
        let mut names = vec![format!("{name}.{domain}"), name.to_string()];
        names.retain(|name| !taken.contains(name.as_str()));
        (!names.is_empty()).then(|| format!("{address} {} {MARK}\n", names.join(" ")))
    };
    let block = String::from_iter(hosts.iter().filter_map(line));
    if !block.is_empty() {
        if text.last().is_some_and(|last| *last != b'\n') {
            text.push(b'\n');
        }
        text.extend(format!("# Rigboot rewrites each line that ends in: {MARK}\n{block}").bytes());
    }
    text
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn hosts(count: u8) -> Vec<Host> {
        let host = |number| Host {
            address: [10, 0, 0, number].into(),
            name: format!("rig{number}").parse().unwrap(),
            domain: "hall".parse().unwrap(),
        };
        (1..=count).map(host).collect()
    }

    #[test]
    fn the_operators_lines_stay_byte_for_byte_wherever_they_stand_and_keep_their_names() {
        let first = &b"127.0.0.1 localhost\r\n# Z\xfcrich rig2\n"[..];
        let old =
            b"10.9.9.9 gone # from Rigboot\r\n192.0.2.1\tRIG1\n10.9.9.8 gone # from Rigboot\n";
        let after = with_block(&[first, old, b"::1 last"].concat(), &hosts(2));
        let own = [first, b"192.0.2.1\tRIG1\n::1 last\n"].concat();
        assert_eq!(
            String::from_utf8_lossy(after.strip_prefix(&own[..]).unwrap()),
            "# Rigboot rewrites each line that ends in: # from Rigboot\n\
             10.0.0.1 rig1.hall # from Rigboot\n\
             10.0.0.2 rig2.hall rig2 # from Rigboot\n"
        );
        assert_eq!(with_block(&after, &hosts(2)), after);
        assert_eq!(with_block(&after, &[]), own);
    }

    #[test]
    fn several_writers_leave_one_whole_block_and_the_files_link_and_mode() {
        let folder = tempfile::tempdir().unwrap();
        let [link, file] = ["link", "file"].map(|name| folder.path().join(name));
        files::replace(&file, 0o640, "::1 own\n").unwrap();
        symlink(&file, &link).unwrap();
        let counts = [1, 50, 100, 200];
        std::thread::scope(|scope| {
            for count in counts {
                let link = &link;
                scope.spawn(move || (0..5).for_each(|_| update(link, &hosts(count)).unwrap()));
            }
        });
        let wholes = counts.map(|count| with_block(b"::1 own\n", &hosts(count)));
        assert!(wholes.contains(&fs::read(&file).unwrap()));
        assert!(link.is_symlink());
        assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o640);
    }
}
