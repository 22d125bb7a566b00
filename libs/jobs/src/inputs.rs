//! A job's input files, on their way from the submitter's folder into the spool.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_delivery::store::hash_file;
use rigboot_formats::{Blob, Hash};
use rigboot_spool::runs::{FileName, InputFile, InputPack, TaskSpec};
use serde::{Deserialize, Serialize};

use crate::spec::{MAX_FILE_BYTES, MAX_INPUTS, Spec};

/// With more inputs, the small files in folders are packed.
const MAX_UNPACKED: usize = 1000;
/// A pack ends once it has this size, and a file of this size is not packed.
const PACK_BYTES: u64 = 32 << 20;
/// Each single file and each pack costs a node one request.
const MAX_PIECES: usize = 2000;
/// On a node, each file takes at least a page of RAM and an inode.
const FILE_OVERHEAD_BYTES: u64 = 5 << 10;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct InputList {
    pub files: BTreeMap<FileName, InputFile>,
    pub packs: Vec<InputPack>,
}

impl InputList {
    pub fn of(task: &TaskSpec) -> Self {
        Self { files: task.inputs.clone(), packs: task.packs.clone() }
    }

    /// A listed user's list may hold anything.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.files.len() + self.packs.len() <= MAX_PIECES,
            "the inputs make over {MAX_PIECES} large files and packs; make a volume of them"
        );
        let packed: u64 = self.packs.iter().map(|pack| u64::from(pack.files)).sum();
        let fits = self.files.values().all(|file| file.blob.size <= MAX_FILE_BYTES)
            && self.packs.iter().all(|pack| pack.blob.size <= 3 * PACK_BYTES);
        ensure!(fits && packed <= MAX_INPUTS as u64, "the inputs are over their limits");
        Ok(())
    }

    /// Returns how much of a node's memory the inputs take.
    pub fn memory_bytes(&self) -> u64 {
        let pack = |pack: &InputPack| pack.blob.size + u64::from(pack.files) * FILE_OVERHEAD_BYTES;
        self.files.values().map(|file| file.blob.size).chain(self.packs.iter().map(pack)).sum()
    }
}

enum Source {
    File(PathBuf),
    Pack(Vec<(FileName, PathBuf)>),
}

/// The inputs as the submitter's own process has read them.
#[derive(Default)]
pub struct Inputs {
    pub(crate) list: InputList,
    sources: HashMap<Hash, Source>,
}

fn is_executable(file: &fs::Metadata) -> bool {
    file.permissions().mode() & 0o100 != 0
}

/// The same files always give the same bytes, so that a resumed job sees no change.
fn pack_of(files: &[(FileName, PathBuf)]) -> Result<Vec<u8>> {
    let mut pack = tar::Builder::new(Vec::new());
    let mut bytes = Vec::new();
    for (name, path) in files {
        let mut add = || {
            let file = File::open(path)?;
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(tar::EntryType::Regular);
            header.set_mode(if is_executable(&file.metadata()?) { 0o700 } else { 0o600 });
            bytes.clear();
            header.set_size(file.take(PACK_BYTES).read_to_end(&mut bytes)? as u64);
            pack.append_data(&mut header, name.as_str(), &bytes[..])
        };
        add().with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(pack.into_inner()?)
}

impl Inputs {
    pub fn read(spec: &Spec) -> Result<Self> {
        let mut inputs = Self::default();
        let named = BTreeSet::from_iter(spec.named_inputs());
        let has_many = spec.input_paths.len() > MAX_UNPACKED;
        let (mut waiting, mut waiting_bytes) = (Vec::new(), 0);
        for (name, path) in &spec.input_paths {
            let file =
                fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
            if !has_many || named.contains(name) || file.len() >= PACK_BYTES {
                inputs.add_file(name, path, is_executable(&file))?;
                continue;
            }
            waiting.push((name.clone(), path.clone()));
            // A tar file has up to three headers and two paddings for each file.
            waiting_bytes += file.len() + name.as_str().len() as u64 + 2048;
            if waiting_bytes >= PACK_BYTES {
                inputs.add_pack(std::mem::take(&mut waiting))?;
                waiting_bytes = 0;
            }
        }
        if !waiting.is_empty() {
            inputs.add_pack(waiting)?;
        }
        Ok(inputs)
    }

    fn add_file(&mut self, name: &FileName, path: &Path, executable: bool) -> Result<()> {
        let blob = hash_file(path).with_context(|| format!("cannot read the input {name}"))?;
        self.sources.insert(blob.hash, Source::File(path.into()));
        self.list.files.insert(name.clone(), InputFile { blob, executable });
        Ok(())
    }

    fn add_pack(&mut self, files: Vec<(FileName, PathBuf)>) -> Result<()> {
        let bytes = pack_of(&files)?;
        let blob = Blob { hash: Hash::of(&bytes), size: bytes.len() as u64 };
        self.list.packs.push(InputPack { blob, files: files.len() as u32 });
        self.sources.insert(blob.hash, Source::Pack(files));
        self.list.check()
    }

    pub fn memory_bytes(&self) -> u64 {
        self.list.memory_bytes()
    }

    /// Reads a file or a pack once more. Whoever stores it compares the hash.
    pub(crate) fn open(&self, blob: Blob) -> Result<Box<dyn Read>> {
        Ok(match self.sources.get(&blob.hash).context("there is no such input")? {
            Source::File(path) => Box::new(
                File::open(path).with_context(|| format!("cannot read {}", path.display()))?,
            ),
            Source::Pack(files) => Box::new(Cursor::new(pack_of(files)?)),
        })
    }
}
