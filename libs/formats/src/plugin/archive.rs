//! The `.tar.zst` container: a manifest, then the members.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::budget::{Budget, Limits, check_length};
use super::{ArchiveMember, MemberKind, PluginManifest, checked_path, each_member};

pub const MANIFEST_PATH: &str = ".rigboot-plugin.json";
const MAX_MANIFEST_BYTES: u64 = 16_000_000;
const COMPRESSION_LEVEL: i32 = 15;
/// NVIDIA's module repeats its firmware from over 64 MiB away, a quarter of that plugin's size.
const WINDOW_LOG: u32 = 27;
/// The size of the zstd window, which is the most that a node buffers while it unpacks.
pub const WINDOW_BYTES: u64 = 1 << WINDOW_LOG;

pub struct Writer<W: Write> {
    tar: tar::Builder<zstd::Encoder<'static, W>>,
    layout: Layout,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W, manifest: &PluginManifest) -> Result<Self> {
        let mut encoder = zstd::Encoder::new(out, COMPRESSION_LEVEL)?;
        encoder.window_log(WINDOW_LOG)?;
        encoder.long_distance_matching(true)?;
        encoder.include_checksum(true)?;
        encoder.multithread(std::thread::available_parallelism()?.get().try_into()?)?;
        let mut tar = tar::Builder::new(encoder);
        let json = serde_json::to_vec_pretty(manifest)?;
        let size = json.len() as u64;
        let member = ArchiveMember::new(MANIFEST_PATH, MemberKind::File { size }, 0o644);
        check_manifest_size(&member)?;
        member.append_to(&mut tar, json.as_slice())?;
        Ok(Self { tar, layout: Layout::new(manifest) })
    }

    pub fn append(&mut self, member: &ArchiveMember, data: impl Read) -> Result<()> {
        self.layout.admit(member)?;
        member.append_to(&mut self.tar, data)
    }

    pub fn finish(self) -> Result<W> {
        Ok(self.tar.into_inner()?.finish()?)
    }
}

/// Passes each member and its contents to `visit`. Only an `Ok` result vouches for the whole
/// archive, so `visit` must do nothing that cannot be thrown away.
///
/// This is for archives whose hash is known. Those that an earlier version of Rigboot stored may
/// exceed today's [`Limits`].
pub fn read(
    compressed: impl Read,
    visit: impl FnMut(ArchiveMember, &mut dyn Read) -> Result<()>,
) -> Result<PluginManifest> {
    read_within(compressed, None, visit)
}

/// Reads an archive from elsewhere to its end, and refuses it if it exceeds the limits of an import.
pub fn check(compressed: impl Read) -> Result<PluginManifest> {
    let mut budget = Budget::new(Limits::IMPORTED_PLUGIN);
    let manifest = read_within(compressed, Some(&mut budget), |_, _| Ok(()))?;
    for path in &manifest.deletions {
        budget.add_path(Path::new(path), false, 0)?;
    }
    Ok(manifest)
}

fn read_within(
    compressed: impl Read,
    budget: Option<&mut Budget>,
    mut visit: impl FnMut(ArchiveMember, &mut dyn Read) -> Result<()>,
) -> Result<PluginManifest> {
    let mut decoder = zstd::Decoder::new(compressed)?;
    decoder.window_log_max(WINDOW_LOG)?;
    let mut opened: Option<(PluginManifest, Layout)> = None;
    let rest = each_member(decoder, budget, |member, data| match &mut opened {
        Some((_, layout)) => layout.admit(&member).and_then(|()| visit(member, data)),
        None => {
            let manifest = read_manifest(&member, data)?;
            let layout = Layout::new(&manifest);
            opened = Some((manifest, layout));
            Ok(())
        }
    })?;
    // tar stops at its end marker, short of the checksum that closes the zstd frame.
    io::copy(&mut rest.take(1 << 20), &mut io::sink()).context("the archive is damaged")?;
    let (manifest, layout) = opened.context("the archive is empty")?;
    ensure!(layout.room == 0, "the archive holds less than its manifest says");
    Ok(manifest)
}

fn check_manifest_size(member: &ArchiveMember) -> Result<()> {
    ensure!(
        member.footprint() <= MAX_MANIFEST_BYTES,
        "the manifest is over {MAX_MANIFEST_BYTES} bytes"
    );
    Ok(())
}

fn read_manifest(member: &ArchiveMember, data: &mut dyn Read) -> Result<PluginManifest> {
    ensure!(member.path == Path::new(MANIFEST_PATH), "the archive does not start with a manifest");
    check_manifest_size(member)?;
    let manifest: PluginManifest =
        serde_json::from_reader(io::BufReader::new(data)).context("the manifest is unreadable")?;
    for path in &manifest.deletions {
        check_length(Path::new(path))?;
        checked_path(Path::new(path))?;
    }
    Ok(manifest)
}

#[derive(Clone, Copy, PartialEq)]
enum Seen {
    /// The path has appeared only as the parent of a member.
    Implied,
    Directory,
    Other,
}

/// The rules between members. They keep an archive from writing through its own links.
struct Layout {
    seen: HashMap<PathBuf, Seen>,
    room: u64,
}

impl Layout {
    fn new(manifest: &PluginManifest) -> Self {
        Self { seen: HashMap::new(), room: manifest.info.unpacked_size }
    }

    fn admit(&mut self, member: &ArchiveMember) -> Result<()> {
        let path = &member.path;
        self.room = (self.room.checked_sub(member.footprint()))
            .context("the archive unpacks to more than its manifest says")?;
        for parent in path.ancestors().skip(1) {
            match self.seen.get(parent) {
                Some(Seen::Other) => {
                    bail!("{path:?} could lead outside the root: {parent:?} is no directory")
                }
                // The folders above it were checked when it was first seen.
                Some(_) => break,
                None => self.seen.insert(parent.into(), Seen::Implied),
            };
        }
        if let MemberKind::HardLink { target } = &member.kind {
            let packed = self.seen.get(target) == Some(&Seen::Other);
            ensure!(packed, "the hard link {path:?} names {target:?}, which is no earlier file");
        }
        let seen = if member.kind == MemberKind::Directory { Seen::Directory } else { Seen::Other };
        match (self.seen.insert(path.clone(), seen), seen) {
            (None, _) | (Some(Seen::Implied), Seen::Directory) => Ok(()),
            _ => bail!("{path:?} appears twice"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::plugin::PluginInfo;

    fn pack(members: &[ArchiveMember]) -> Result<Vec<u8>> {
        let mut info = PluginInfo::new("test".parse()?, "1");
        info.unpacked_size = members.iter().map(ArchiveMember::footprint).sum();
        let manifest = PluginManifest::from(info);
        let mut writer = Writer::new(Vec::new(), &manifest)?;
        members.iter().try_for_each(|member| writer.append(member, io::repeat(7)))?;
        writer.finish()
    }

    fn unpack(bytes: &[u8]) -> Result<Vec<ArchiveMember>> {
        let mut members = Vec::new();
        read(bytes, |member, _| {
            members.push(member);
            Ok(())
        })?;
        Ok(members)
    }

    fn sample() -> Vec<ArchiveMember> {
        let long = format!("opt/{}/tool", "x".repeat(200));
        let xattrs = vec![("security.capability".into(), vec![1, 0, b'\n', 0xff])];
        vec![
            ArchiveMember::new("opt", MemberKind::Directory, 0o2750),
            ArchiveMember {
                uid: 3_000_000,
                gid: 7,
                xattrs,
                ..ArchiveMember::new(&long, MemberKind::File { size: 5000 }, 0o4755)
            },
            ArchiveMember::new("opt/hard", MemberKind::HardLink { target: long.into() }, 0o4755),
            ArchiveMember::new(
                "opt/soft",
                MemberKind::Symlink { target: "../nowhere".into() },
                0o777,
            ),
        ]
    }

    #[test]
    fn members_survive_the_round_trip() {
        assert_eq!(unpack(&pack(&sample()).unwrap()).unwrap(), sample());
    }

    #[test]
    fn a_stored_archive_opens_although_an_import_would_refuse_it() {
        let deep = [ArchiveMember::new("d/".repeat(1999) + "d", MemberKind::Directory, 0o755)];
        let stored = pack(&deep).unwrap();
        assert_eq!(unpack(&stored).unwrap(), deep);
        assert!(check(&stored[..]).unwrap_err().to_string().contains("over 100 folders deep"));
    }

    #[test]
    fn an_archive_cut_anywhere_is_refused() {
        let whole = pack(&sample()).unwrap();
        for length in 0..whole.len() {
            assert!(unpack(&whole[..length]).is_err(), "cut at {length} of {}", whole.len());
        }
    }

    #[test]
    fn members_cannot_go_through_the_archives_own_links() {
        let link = ArchiveMember::new("door", MemberKind::Symlink { target: "/".into() }, 0o777);
        let file = ArchiveMember::new("door/x", MemberKind::File { size: 1 }, 0o644);
        assert!(pack(&[link.clone(), file.clone()]).is_err());
        assert!(pack(&[file, link]).is_err());
        assert!(
            pack(&[ArchiveMember::new(
                "x",
                MemberKind::HardLink { target: "etc/shadow".into() },
                0
            )])
            .is_err()
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn checked_paths_stay_below_the_root(path in "(/|\\.|\\.\\.|a|proc){0,8}") {
            if let Ok(plain) = checked_path(Path::new(&path)) {
                prop_assert!(plain.components().all(|part| matches!(part, std::path::Component::Normal(_))));
                prop_assert!(!plain.starts_with("proc"));
            }
        }

        #[test]
        fn a_mangled_tar_never_yields_a_path_that_climbs(edits: Vec<(prop::sample::Index, u8)>) {
            static TAR: std::sync::LazyLock<Vec<u8>> =
                std::sync::LazyLock::new(|| zstd::decode_all(&pack(&sample()).unwrap()[..]).unwrap());
            let mut tar = TAR.clone();
            for (at, byte) in edits.into_iter().take(4) {
                *at.get_mut(&mut tar) = byte;
            }
            for member in unpack(&zstd::encode_all(&tar[..], 1).unwrap()).unwrap_or_default() {
                prop_assert_eq!(checked_path(&member.path).unwrap(), member.path);
            }
        }
    }
}
