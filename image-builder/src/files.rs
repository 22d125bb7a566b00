//! The `[[files]]` entries of profiles and recipes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rigboot_delivery::store::hash_file;
use rigboot_formats::Hash;
use rigboot_formats::plugin::{ArchiveMember, MemberKind, checked_path};
use rigboot_formats::text::TextFile;
use serde::Deserialize;
use toml::Spanned;

use crate::pending_build::Programs;
use crate::{bytecode, elf};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileSpec {
    path: PathBuf,
    source: Option<PathBuf>,
    text: Option<String>,
    link: Option<PathBuf>,
    program: Option<String>,
    mode: Option<String>,
    owner: Option<String>,
}

enum Contents {
    Text(String),
    File(PathBuf),
    /// A file of Python's bytecode, and the header that keeps it valid without its source's date.
    Bytecode(PathBuf, bytecode::Header),
}

/// Members by path. A later entry replaces an earlier one, and parents sort first.
#[derive(Default)]
pub struct Files(BTreeMap<PathBuf, (ArchiveMember, Contents)>);

impl Files {
    /// Adds entries that were read from `file`, whose directory anchors their sources.
    pub fn add(
        &mut self,
        specs: &[Spanned<FileSpec>],
        file: &TextFile,
        programs: &Programs,
    ) -> Result<()> {
        let directory = file.path.parent().unwrap_or(Path::new("."));
        specs.iter().try_for_each(|spec| {
            self.add_one(spec.get_ref(), directory, programs)
                .map_err(|error| file.error_at(spec.span().start, format!("{error:#}")))
        })
    }

    pub fn add_script(&mut self, path: &str, text: &str) {
        let member = ArchiveMember::new(path, MemberKind::File { size: text.len() as u64 }, 0o755);
        self.0.insert(path.into(), (member, Contents::Text(text.into())));
    }

    pub fn add_tree(&mut self, path: &Path, source: &Path, programs: &Programs) -> Result<()> {
        let spec =
            FileSpec { path: path.into(), source: Some(source.into()), ..FileSpec::default() };
        self.add_one(&spec, Path::new(""), programs)
    }

    fn add_one(&mut self, spec: &FileSpec, directory: &Path, programs: &Programs) -> Result<()> {
        let path = merged_usr(&spec.path);
        let mode = spec.mode.as_deref().map(parse_mode).transpose()?;
        let (uid, gid) = spec.owner.as_deref().map_or(Ok((0, 0)), parse_owner)?;
        let mut insert = |path: &Path,
                          kind: MemberKind,
                          usual_mode: u32,
                          contents: Contents|
         -> Result<()> {
            let mode =
                mode.filter(|_| matches!(kind, MemberKind::File { .. })).unwrap_or(usual_mode);
            let member =
                ArchiveMember { uid, gid, ..ArchiveMember::new(checked_path(path)?, kind, mode) };
            self.0.insert(member.path.clone(), (member, contents));
            Ok(())
        };
        let nothing = || Contents::Text(String::new());
        let source = match (&spec.source, &spec.text, &spec.link, &spec.program) {
            (Some(source), None, None, None) => directory.join(source),
            (None, None, None, Some(program)) => programs.find(program)?,
            (None, Some(text), None, None) => {
                let kind = MemberKind::File { size: text.len() as u64 };
                return insert(&path, kind, 0o644, Contents::Text(text.clone()));
            }
            (None, None, Some(target), None) => {
                return insert(
                    &path,
                    MemberKind::Symlink { target: target.clone() },
                    0o777,
                    nothing(),
                );
            }
            _ => bail!("give exactly one of source, text, link and program"),
        };
        let source =
            source.canonicalize().with_context(|| format!("cannot read {}", source.display()))?;
        for entry in walkdir::WalkDir::new(&source) {
            let entry = entry?;
            let metadata = entry.metadata()?;
            let target = merged_usr(&path.join(entry.path().strip_prefix(&source)?));
            if metadata.is_symlink() {
                insert(
                    &target,
                    MemberKind::Symlink { target: fs::read_link(entry.path())? },
                    0o777,
                    nothing(),
                )?;
            } else if metadata.is_file() {
                // The checkout's umask says nothing about what the node needs.
                let usual_mode = if metadata.mode() & 0o100 == 0 { 0o644 } else { 0o755 };
                let contents = match bytecode::header_for(entry.path())? {
                    Some(header) => Contents::Bytecode(entry.into_path(), header),
                    None => Contents::File(entry.into_path()),
                };
                insert(&target, MemberKind::File { size: metadata.len() }, usual_mode, contents)?;
            } else {
                ensure!(metadata.is_dir(), "{} is a special file", entry.path().display());
                // Other directories are left implied, so that those which the root has keep their
                // modes.
                if (entry.depth() > 0 && fs::read_dir(entry.path())?.next().is_none())
                    || spec.owner.is_some()
                {
                    insert(&target, MemberKind::Directory, 0o755, nothing())?;
                }
            }
        }
        Ok(())
    }

    pub fn for_each(
        &self,
        mut visit: impl FnMut(&ArchiveMember, &mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        self.0.values().try_for_each(|(member, contents)| match contents {
            Contents::Text(text) => visit(member, &mut text.as_bytes()),
            Contents::File(path) => visit(member, &mut File::open(path)?),
            Contents::Bytecode(path, header) => {
                visit(member, &mut header.replace_in(File::open(path)?)?)
            }
        })
    }

    pub fn write_tar(&self, out: impl Write) -> Result<()> {
        let mut tar = tar::Builder::new(out);
        self.for_each(|member, data| member.append_to(&mut tar, data))?;
        Ok(tar.finish()?)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn fingerprint(&self) -> Result<Hash> {
        self.fingerprint_outside(None)
    }

    pub fn fingerprint_outside(&self, directory: Option<&str>) -> Result<Hash> {
        let mut hasher = blake3::Hasher::new();
        let counts = |member: &ArchiveMember| {
            directory.is_none_or(|directory| !member.path.starts_with(directory))
        };
        for (member, contents) in self.0.values().filter(|(member, _)| counts(member)) {
            let hash = match contents {
                Contents::Text(text) => Hash::of(text.as_bytes()),
                Contents::File(path) => hash_file(path)?.hash,
                Contents::Bytecode(path, header) => {
                    let bytes = header.replace_in(File::open(path)?)?;
                    blake3::Hasher::new().update_reader(bytes)?.finalize().into()
                }
            };
            // Plugins store the result, so it must not follow the layout of our types.
            let (kind, target) = match &member.kind {
                MemberKind::Directory => ("directory", None),
                MemberKind::File { .. } => ("file", None),
                MemberKind::Symlink { target } => ("symlink", Some(target.to_string_lossy())),
                MemberKind::HardLink { target } => ("hard link", Some(target.to_string_lossy())),
            };
            let ArchiveMember { path, mode, uid, gid, xattrs, .. } = member;
            let fields = (path.to_string_lossy(), kind, target, mode, uid, gid, xattrs, hash);
            serde_json::to_writer(&mut hasher, &fields)?;
        }
        Ok(hasher.finalize().into())
    }

    pub fn check_libc(&self, packages: &BTreeMap<String, String>, spool: &Path) -> Result<()> {
        let libc6 = packages.get("libc6").context("the image has no libc6")?;
        self.for_each(|member, data| {
            let needed = elf::Needs::read(data, spool)?.glibc;
            needed.map_or(Ok(()), |version| version.check(&member.path, libc6))
        })
    }
}

/// Unpacks what [`Files::write_tar`] wrote, from inside the root so that links resolve there.
pub const UNPACK_ARGUMENTS: [&str; 4] =
    ["--extract", "--keep-directory-symlink", "--numeric-owner", "--touch"];

/// In Debian, `/bin`, `/lib` and `/sbin` are links into `/usr`.
pub fn merged_usr(path: &Path) -> PathBuf {
    let relative = path.strip_prefix("/").unwrap_or(path);
    let linked = ["bin", "lib", "lib64", "sbin"].iter().any(|link| relative.starts_with(link));
    Path::new(if linked { "/usr" } else { "/" }).join(relative)
}

fn parse_mode(text: &str) -> Result<u32> {
    (u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777))
        .with_context(|| format!("{text:?} is not a mode; write it in octal, as \"0644\""))
}

fn parse_owner(text: &str) -> Result<(u32, u32)> {
    (text.split_once(':').and_then(|(uid, gid)| Some((uid.parse().ok()?, gid.parse().ok()?))))
        .with_context(|| format!("{text:?} is not an owner; write numbers, as \"1000:1000\""))
}
