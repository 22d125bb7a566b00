//! The service's end: it checks the files that a user sends, packs them and publishes them.
//!
//! Root opens no path of the user's. It writes a tar stream of its own from what it has checked,
//! and mksquashfs reads that as an account with no rights.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rigboot_formats::plugin::{ArchiveMember, MemberKind};
use rigboot_formats::text::printable;
use rigboot_formats::volume::{Description, Owner};
use rigboot_formats::{Hash, megabytes};
use rigboot_volumes::store::{Draft, VolumeStore};

use super::room::Disk;
use super::wire::{Connection, Frame, Summary, Target};
use crate::tool::{self, Tool};
use crate::volume::limits::Tally;
use crate::volume::pack::{self, Packed, Plan, Sink};
use crate::volume::{Created, Details, Readers, reuse};

/// mksquashfs has this UID and GID. Were it the user's, the user could write into its output.
const PACKER_ID: u32 = 60_901;
const MAX_VOLUMES_OF_USER: usize = 100;
/// The service and mksquashfs hold the paths in memory.
const MAX_BYTES_OF_PATHS: usize = 500_000_000;
const MAX_SOURCE_CHARS: usize = 500;
/// A user's process may be silent while it skips through an image's layer.
const PATIENCE: Duration = Duration::from_secs(600);
/// Others write to the disk too, so its free room is looked at after this many bytes.
const BYTES_BETWEEN_LOOKS: u64 = 16 << 20;

pub struct Receiver<'a> {
    /// This store must refuse what the user may not change.
    pub store: &'a VolumeStore,
    pub user: Owner,
    pub now_ms: fn() -> u64,
}

impl Receiver<'_> {
    /// A volume keeps its owner when an admin makes a new version.
    fn owner_of(&self, Target { name, readers }: &Target) -> Result<Option<Owner>> {
        self.store.require_right_to(name)?;
        self.store.require_room_for(name)?;
        let Some(current) = self.store.current(name)? else {
            let is_own = |owner: &Owner| owner.uid == self.user.uid;
            let all = self.store.list()?.into_iter();
            ensure!(
                all.filter_map(|version| version.description.owner).filter(is_own).count()
                    < MAX_VOLUMES_OF_USER,
                "a user may have {MAX_VOLUMES_OF_USER} volumes; remove one with `rigboot volume remove`"
            );
            return Ok(Some(self.user.clone()));
        };
        ensure!(
            current.description.owner.is_some() || *readers != Readers::Owner,
            "volume {name} is the operator's, and so every user can read it; add --shared, or choose another name"
        );
        Ok(current.description.owner)
    }

    pub fn reuse(&self, target: &Target, details: Details) -> Result<Option<Created>> {
        let owner = self.owner_of(target)?;
        let details = made_safe(details, target, owner.as_ref())?;
        reuse(self.store, &target.name, details.inputs, |packed| {
            describe(&details, target, owner, packed)
        })
    }

    pub fn receive(
        &self,
        target: &Target,
        plan: Plan,
        connection: &mut Connection,
    ) -> Result<Created> {
        let owner = self.owner_of(target)?;
        tool::require(&[("mksquashfs", "squashfs-tools")])?;
        let draft = self.store.draft()?;
        let (disk, used) = (Disk::at(draft.path())?, self.bytes_of(owner.as_ref())?);
        let room = disk.room(used);
        ensure!(room > 0, disk.refusal(used));

        let output = lend_output(&draft)?;
        connection.set_patience(PATIENCE)?;
        connection.answer(&Ok(()))?;
        let mksquashfs = packer(&draft, room, owner.as_ref(), target.readers);
        let read = |sink: &mut Sink<'_>| read_members(connection, plan, draft.path(), sink);
        let compressed = pack::compress(mksquashfs, plan, read);
        fchown(&output, Some(0), Some(0))?;
        ensure!(output.metadata()?.len() < room, disk.refusal(used));
        let (tally, Summary { details, cuda_found }) = compressed?;

        let details = made_safe(details, target, owner.as_ref())?;
        let packed = Packed::of(&tally, cuda_found);
        let description = describe(&details, target, owner, packed);
        let before = self.store.current(&target.name)?;
        let version = self.store.publish(draft, &target.name, description, (self.now_ms)())?;
        Ok(Created { version, before })
    }

    /// Old versions count too. The operator's volumes have no share to stay within.
    fn bytes_of(&self, owner: Option<&Owner>) -> Result<u64> {
        let versions = owner.map(|owner| self.store.versions_of(owner.uid)).transpose()?;
        Ok(versions.iter().flatten().map(|version| version.squashfs.size).sum())
    }
}

/// The owner and the readers are part of the SquashFS, and so count as inputs.
fn made_safe(details: Details, target: &Target, owner: Option<&Owner>) -> Result<Details> {
    let inputs = (details.inputs, owner.map(|owner| owner.uid), target.readers == Readers::Owner);
    Ok(Details {
        source: printable(&details.source, MAX_SOURCE_CHARS),
        inputs: Hash::of(&serde_json::to_vec(&inputs)?),
        ..details
    })
}

fn describe(
    details: &Details,
    target: &Target,
    owner: Option<Owner>,
    packed: Packed,
) -> Description {
    let owner_only = target.readers == Readers::Owner;
    Description { owner, owner_only, ..details.describe(target.readers, &packed) }
}

/// The packer may write to this one file, and can put nothing else in its place.
fn lend_output(draft: &Draft) -> Result<File> {
    let output = File::options().write(true).create_new(true).mode(0o600).open(draft.squashfs())?;
    fchown(&output, Some(PACKER_ID), Some(PACKER_ID))?;
    fs::set_permissions(draft.path(), Permissions::from_mode(0o711))?;
    Ok(output)
}

/// A node's kernel keeps other users out of a private volume, by the mode of its root.
fn packer(draft: &Draft, room: u64, owner: Option<&Owner>, readers: Readers) -> Tool {
    let output = draft.squashfs();
    let (id, uid) = (PACKER_ID.to_string(), owner.map_or(0, |owner| owner.uid).to_string());
    Tool::new("prlimit")
        .args([&format!("--fsize={room}"), "--core=0", "nice", "setpriv"])
        .args(["--reuid", &id, "--regid", &id, "--clear-groups", "--no-new-privs"])
        // The change of UID has cleared this signal.
        .args(["--pdeathsig", "KILL", "mksquashfs", "-"])
        .args(output.file_name())
        .args(["-force-uid", &uid, "-force-gid", "0", "-root-uid", &uid])
        .args(["-root-mode", if readers == Readers::Owner { "700" } else { "755" }])
        .in_directory(draft.path())
        .named("mksquashfs")
}

fn read_members(
    connection: &mut Connection,
    plan: Plan,
    disk: &Path,
    sink: &mut Sink<'_>,
) -> Result<(Tally, Summary)> {
    let (mut tally, mut tree) = (Tally::default(), Tree::default());
    let mut watch = DiskWatch { disk, unwatched: 0 };
    loop {
        let member = match connection.receive()? {
            Frame::Member(member) => ArchiveMember::try_from(member)?,
            Frame::End(summary) => return Ok((tally, summary)),
        };
        tally.add(&member)?;
        tree.add(&member)?;
        ensure!(
            !plan.searches_for_duplicates || tally.can_search_for_duplicates(),
            "too many files have one size to search them for duplicates"
        );
        sink(&member, &mut Watched { data: &mut connection.reader, watch: &mut watch })?;
    }
}

/// The members so far, which must form a tree. It keeps the hashes of their paths.
#[derive(Default)]
struct Tree {
    kinds: HashMap<Hash, Seen>,
    bytes_of_paths: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Seen {
    /// The path has appeared only as the parent of a member.
    Implied,
    Directory,
    Other,
}

impl Tree {
    fn add(&mut self, ArchiveMember { path, kind, .. }: &ArchiveMember) -> Result<()> {
        let key = |path: &Path| Hash::of(path.as_os_str().as_encoded_bytes());
        self.bytes_of_paths += path.as_os_str().len();
        for parent in path.ancestors().skip(1) {
            match self.kinds.get(&key(parent)) {
                Some(Seen::Other) => bail!("{path:?} lies below {parent:?}, which is no folder"),
                Some(_) => break,
                None => self.kinds.insert(key(parent), Seen::Implied),
            };
            // Such a folder takes memory too, and is in no other count.
            self.bytes_of_paths += parent.as_os_str().len().max(256);
        }
        match kind {
            MemberKind::Symlink { target } => self.bytes_of_paths += target.as_os_str().len(),
            MemberKind::HardLink { target } => ensure!(
                self.kinds.get(&key(target)) == Some(&Seen::Other),
                "the hard link {path:?} names {target:?}, which is no earlier file"
            ),
            _ => {}
        }
        ensure!(
            self.bytes_of_paths <= MAX_BYTES_OF_PATHS,
            "the paths in a user's volume may take {} in all; split it",
            megabytes(MAX_BYTES_OF_PATHS as u64)
        );
        let seen = if *kind == MemberKind::Directory { Seen::Directory } else { Seen::Other };
        match (self.kinds.insert(key(path), seen), seen) {
            (None, _) | (Some(Seen::Implied), Seen::Directory) => Ok(()),
            _ => bail!("{path:?} appears twice"),
        }
    }
}

struct DiskWatch<'a> {
    disk: &'a Path,
    unwatched: u64,
}

/// Fails once the disk is down to its reserve, even in the middle of one large file.
struct Watched<'a, 'b, R> {
    data: R,
    watch: &'a mut DiskWatch<'b>,
}

impl<R: Read> Read for Watched<'_, '_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.data.read(buffer)?;
        self.watch.unwatched += count as u64;
        if self.watch.unwatched >= BYTES_BETWEEN_LOOKS {
            self.watch.unwatched = 0;
            Disk::at(self.watch.disk).and_then(Disk::require_reserve).map_err(io::Error::other)?;
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_that_form_no_tree_are_refused() {
        let verdict = |words: &str| {
            let member = |word: &str| match (word.strip_suffix('/'), word.split_once('=')) {
                (Some(path), _) => ArchiveMember::new(path, MemberKind::Directory, 0),
                (_, Some((path, target))) => {
                    ArchiveMember::new(path, MemberKind::HardLink { target: target.into() }, 0)
                }
                _ => ArchiveMember::new(word, MemberKind::File { size: 0 }, 0),
            };
            let mut tree = Tree::default();
            let added = words.split(' ').try_for_each(|word| tree.add(&member(word)));
            added.map_or_else(|error| error.to_string(), |()| "fine".into())
        };
        for (words, expected) in [
            ("a/b/c a/ a/b/ d=a/b/c", "fine"),
            ("a a/b/c", "which is no folder"),
            ("a/b a", "appears twice"),
            ("a/ a/", "appears twice"),
            ("a/ b=a", "no earlier file"),
            ("b=a a", "no earlier file"),
        ] {
            assert!(verdict(words).contains(expected), "{words}: {}", verdict(words));
        }
    }
}
