//! All that a job does with its submitter's files: it reads the inputs, and fills the output folder.
//!
//! For a listed user, the job service sends these steps over its socket, and the user's own process
//! takes them. So root never touches a path that the user has named.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_delivery::files;
use rigboot_formats::version::V1;
use rigboot_formats::{Blob, Hash, Hex};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::inputs::Inputs;
use crate::suspect_marks::SuspectMarks;

pub const REPORT: &str = "report.json";

/// This file lies in the output folder, and leads a second `submit` back to the same job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bookmark {
    pub format: V1,
    pub number: u32,
    pub id: Hex<16>,
    /// The hash of the job file's text.
    pub fingerprint: Hash,
    /// The hash of the keys that a retry must leave alone. The first release did not store it.
    pub definition: Option<Hash>,
    pub secret: Hash,
}

impl Bookmark {
    pub fn path_in(out: &Path) -> PathBuf {
        out.join(".job/bookmark.json")
    }

    /// Returns `None` if no job has begun in the folder.
    pub fn read(out: &Path) -> Result<Option<Self>> {
        let path = Self::path_in(out);
        path.exists().then(|| files::read_json(path)).transpose()
    }
}

/// A change to the output folder.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// Makes a folder below it, or the folder itself.
    Folder(PathBuf),
    File {
        name: PathBuf,
        size: u64,
    },
    Bookmark(Bookmark),
    /// Names all that `subtasks/` is to hold. A result from before a retry may have been revoked.
    Prune(BTreeSet<String>),
    /// Writes the report, which says that the folder is complete.
    Report {
        size: u64,
    },
    RemoveReport,
    Mark(SuspectMarks),
}

impl Step {
    /// Returns the number of bytes that go with the step.
    pub fn body_size(&self) -> u64 {
        match *self {
            Self::File { size, .. } | Self::Report { size } => size,
            _ => 0,
        }
    }
}

pub trait Submitter {
    fn take_with(&mut self, step: Step, body: &mut dyn Read) -> Result<()>;
    fn input(&mut self, blob: Blob) -> Result<Box<dyn Read + '_>>;

    fn take(&mut self, step: Step) -> Result<()> {
        self.take_with(step, &mut io::empty())
    }
}

/// The files of this very process.
pub struct OwnFiles {
    pub out: PathBuf,
    pub inputs: Inputs,
}

impl OwnFiles {
    pub fn folder(out: &Path) -> Self {
        Self { out: out.into(), inputs: Inputs::default() }
    }
}

impl Submitter for OwnFiles {
    fn input(&mut self, blob: Blob) -> Result<Box<dyn Read + '_>> {
        self.inputs.open(blob)
    }

    fn take_with(&mut self, step: Step, body: &mut dyn Read) -> Result<()> {
        let out = &self.out;
        match step {
            Step::Folder(name) => {
                let path = out.join(name);
                fs::create_dir_all(&path)
                    .with_context(|| format!("cannot create {}", path.display()))
            }
            Step::File { name, size } => {
                let path = out.join(name);
                // Unlike `fs::copy`, this gives the new file its mode by the umask.
                let written = File::create(&path).map_err(Into::into);
                let written = written.and_then(|mut file| copy_exactly(body, size, &mut file));
                written.with_context(|| format!("cannot write {}", path.display()))
            }
            Step::Bookmark(bookmark) => {
                files::replace(Bookmark::path_in(out), 0o600, serde_json::to_vec(&bookmark)?)
            }
            Step::Prune(kept) => {
                prune(&out.join("subtasks"), &kept);
                Ok(())
            }
            Step::Report { size } => {
                // Once the report exists, everything else in the folder is on disk. One sync of the
                // file system is far quicker than one for each file.
                nix::unistd::syncfs(File::open(out)?)?;
                files::replace_with(&out.join(REPORT), 0o644, |file| {
                    copy_exactly(body, size, file)
                })?;
                // This may fail, because some file systems have no owners.
                let _ = chown_to_user(out);
                Ok(())
            }
            Step::RemoveReport => {
                let _ = fs::remove_file(out.join(REPORT));
                Ok(())
            }
            Step::Mark(marks) => marks.put_into(out),
        }
    }
}

pub fn copy_exactly(from: &mut dyn Read, size: u64, to: &mut impl io::Write) -> Result<()> {
    ensure!(io::copy(&mut from.take(size), to)? == size, "a file is cut short");
    Ok(())
}

fn prune(subtasks: &Path, kept: &BTreeSet<String>) {
    for entry in fs::read_dir(subtasks).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let (number, ending) = name.split_once('.').unwrap_or((&name, ""));
        let is_ours = number.parse::<u32>().is_ok()
            && (["", "log", "parameters.json"].contains(&ending)
                || ["rank-", "unfinished."].iter().any(|start| ending.starts_with(start)));
        if is_ours && !kept.contains(&name) {
            let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
    }
}

/// Gives the output folder to the owner of its parent. In a container or under sudo the folder
/// would otherwise belong to root, and the user could not remove it.
fn chown_to_user(out: &Path) -> Result<()> {
    let parent = fs::metadata(out.parent().unwrap_or(out))?;
    if nix::unistd::geteuid().is_root() && parent.uid() != 0 {
        for entry in WalkDir::new(out).contents_first(true) {
            lchown(entry?.path(), Some(parent.uid()), Some(parent.gid()))?;
        }
    }
    Ok(())
}
