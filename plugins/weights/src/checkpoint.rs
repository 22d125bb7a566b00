//! Reads and makes safetensors files, alone or behind an index.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use memmap2::Mmap;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use rigboot_formats::text::TextFile;
use safetensors::tensor::Metadata;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::memory::{MappedFile, Memory, map_to_read};
use crate::tensor::{Dtype, Tensor};

pub const INDEX_NAME: &str = "model.safetensors.index.json";
const SINGLE_NAME: &str = "model.safetensors";
/// This is the format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

pub struct Checkpoint {
    /// The tensors are sorted by name.
    pub tensors: Vec<Tensor>,
    /// For each tensor, the number of its file and its range of bytes in that file.
    places: Vec<(usize, Range<usize>)>,
    files: Vec<CheckpointFile>,
}

struct CheckpointFile {
    path: PathBuf,
    file: File,
    map: Mmap,
    /// The tensors' values begin here.
    header_bytes: usize,
}

/// A checkpoint whose files are mapped for writing.
pub struct MappedCheckpoint {
    /// The bytes of each tensor.
    pub buffer: Vec<Memory>,
    files: Vec<MappedFile>,
}

impl MappedCheckpoint {
    pub fn is_in_ram(&self) -> bool {
        let is_tmpfs = |file| fstatfs(file).is_ok_and(|fs| fs.filesystem_type() == TMPFS_MAGIC);
        self.files.iter().all(|mapped| is_tmpfs(&mapped.file))
    }

    pub fn sync(&self, progress: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.files.iter().try_for_each(|file| file.sync(progress))
    }
}

/// Returns the file to open first. A directory stands for the checkpoint in it.
pub fn entry_of(path: &Path) -> PathBuf {
    match path.is_dir() {
        true if path.join(INDEX_NAME).exists() => path.join(INDEX_NAME),
        true => path.join(SINGLE_NAME),
        false => path.into(),
    }
}

pub fn is_json(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

fn parse<T: DeserializeOwned>(file: &TextFile) -> Result<T> {
    serde_json::from_str(&file.text).map_err(|error| file.error_on_line(error.line().max(1), error))
}

fn beside(entry: &Path, name: &Path) -> PathBuf {
    entry.parent().unwrap_or(entry).join(name)
}

impl Index {
    fn files(&self, entry: &Path) -> BTreeSet<PathBuf> {
        self.weight_map.values().map(|name| beside(entry, name)).collect()
    }
}

pub fn files_of_index(index: &Path) -> Result<BTreeSet<PathBuf>> {
    Ok(parse::<Index>(&TextFile::read(index)?)?.files(index))
}

impl Checkpoint {
    pub fn read(path: &Path) -> Result<Self> {
        let entry = entry_of(path);
        Self::open(&entry, is_json(&entry), false)
    }

    pub fn open(entry: &Path, is_index: bool, to_write: bool) -> Result<Self> {
        let index = is_index.then(|| parse::<Index>(&TextFile::read(entry)?)).transpose()?;
        let beside = |name: &PathBuf| beside(entry, name);
        let paths =
            index.as_ref().map_or_else(|| [entry.into()].into(), |index| index.files(entry));
        let mut files = Vec::new();
        let mut found = BTreeMap::new();
        for (number, path) in paths.iter().enumerate() {
            let file = File::options().read(true).write(to_write).open(path);
            let file = file.with_context(|| format!("cannot open {}", path.display()))?;
            let map =
                map_to_read(&file).with_context(|| format!("cannot map {}", path.display()))?;
            let tensors = contents(&map).with_context(|| path.display().to_string())?;
            let header_bytes = tensors.iter().map(|(_, at)| at.start).min().unwrap_or(map.len());
            for (tensor, bytes) in tensors {
                let listed =
                    index.as_ref().map(|index| index.weight_map.get(&tensor.name).map(beside));
                ensure!(
                    listed.is_none_or(|listed| listed.as_ref() == Some(path)),
                    "{}: it does not say that {} has tensor {:?}",
                    entry.display(),
                    path.display(),
                    tensor.name
                );
                found.insert(tensor.name.clone(), (tensor, (number, bytes)));
            }
            files.push(CheckpointFile { path: path.clone(), file, map, header_bytes });
        }
        for (name, file) in index.iter().flat_map(|index| &index.weight_map) {
            let entry = entry.display();
            let file = file.display();
            ensure!(
                found.contains_key(name),
                "{entry}: it lists tensor {name:?}, which {file} lacks"
            );
        }
        let (tensors, places) = found.into_values().unzip();
        Ok(Self { tensors, places, files })
    }

    pub fn values(&self) -> Vec<&[u8]> {
        self.places.iter().map(|(file, bytes)| &self.files[*file].map[bytes.clone()]).collect()
    }

    /// Yields the files that hold the tensors.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|file| &*file.path)
    }

    /// The checkpoint must be open for writing.
    pub fn into_mapped(self) -> Result<MappedCheckpoint> {
        self.files.iter().try_for_each(|own| reserve(&own.file, own.map.len() as u64))?;
        self.map_in(self.files.iter().map(|own| &own.file))
    }

    /// Gives empty files, one for each of [`Self::paths`], the same headers and tensors of zeros.
    pub fn blank_copy<'a>(
        &self,
        copies: impl Iterator<Item = &'a File> + Clone,
    ) -> Result<MappedCheckpoint> {
        for (own, copy) in self.files.iter().zip(copies.clone()) {
            write_header(copy, &own.map[..own.header_bytes], own.map.len() as u64).with_context(
                || format!("cannot write the next version of {}", own.path.display()),
            )?;
        }
        self.map_in(copies)
    }

    fn map_in<'a>(&self, files: impl Iterator<Item = &'a File>) -> Result<MappedCheckpoint> {
        let files =
            files.map(|file| MappedFile::new(file.try_clone()?)).collect::<Result<Vec<_>>>()?;
        let tensor =
            |(file, bytes): &(usize, Range<usize>)| files[*file].memory().part(bytes.clone());
        let buffer = self.places.iter().map(tensor).collect::<Result<_>>()?;
        Ok(MappedCheckpoint { buffer, files })
    }
}

/// Reads the tensors of a checkpoint, or of a JSON file that gives each name its `dtype` and
/// `shape`.
pub fn shapes(path: &Path) -> Result<Vec<Tensor>> {
    #[derive(Deserialize)]
    struct Shape {
        dtype: Dtype,
        shape: Vec<u64>,
    }
    let listing = is_json(path).then(|| parse::<BTreeMap<String, Value>>(&TextFile::read(path)?));
    let Some(listing) = listing.transpose()?.filter(|all| !all.contains_key("weight_map")) else {
        return Ok(Checkpoint::read(path)?.tensors);
    };
    let tensor = |(name, value): (String, Value)| {
        let Shape { dtype, shape } =
            serde_json::from_value(value).with_context(|| format!("tensor {name:?}"))?;
        let tensor = Tensor { name, dtype, shape };
        tensor.check().map(|()| tensor)
    };
    let tensors = listing.into_iter().filter(|(name, _)| name != "__metadata__").map(tensor);
    tensors.collect::<Result<_>>().with_context(|| path.display().to_string())
}

/// Returns the tensors in a file's bytes, each with the range that it occupies.
pub fn contents(file: &[u8]) -> Result<Vec<(Tensor, Range<usize>)>> {
    let (length, rest) =
        file.split_first_chunk().context("it is cut off within its first 8 bytes")?;
    let length = u64::from_le_bytes(*length);
    ensure!(length <= MAX_HEADER_BYTES, "it is not a safetensors file");
    let (header, data) =
        rest.split_at_checked(length as usize).context("it is cut off within its header")?;
    // The library's `read_metadata` is avoided, because its sum of the lengths can overflow.
    let header: Metadata = serde_json::from_slice(header).context("its header is faulty")?;
    let promised = header.data_len();
    let present = data.len();
    if promised != present {
        let fault = if promised > present { "it is cut off" } else { "it is too long" };
        bail!("{fault}: its header describes {promised} bytes of data, and {present} follow");
    }
    let start = file.len() - present;
    let placed = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        let dtype = info.dtype.to_string().parse().with_context(|| format!("tensor {name:?}"))?;
        let tensor = Tensor { name, dtype, shape: info.shape.iter().map(|&n| n as u64).collect() };
        tensor.check()?;
        Ok((tensor, start + info.data_offsets.0..start + info.data_offsets.1))
    };
    header.tensors().into_iter().map(placed).collect()
}

/// Fills an empty file with a checkpoint whose tensors are all zeros.
pub fn write_blank(file: &File, tensors: &[Tensor]) -> Result<()> {
    // The widest types come first, so that each tensor is aligned.
    let mut tensors = Vec::from_iter(tensors);
    tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.dtype.bytes()));
    // Transformers refuses a file that does not name its framework.
    let mut header = json!({"__metadata__": {"format": "pt"}});
    let mut end = 0;
    for tensor @ Tensor { name, dtype, shape } in tensors {
        let offsets = [end, end + tensor.bytes()];
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
        end = offsets[1];
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let header = [&(header.len() as u64).to_le_bytes(), &header[..]].concat();
    write_header(file, &header, header.len() as u64 + end)
}

/// Begins an empty file with `header`, and extends it with zeros to `length`.
fn write_header(mut file: &File, header: &[u8], length: u64) -> Result<()> {
    file.write_all(header)?;
    reserve(file, length)?;
    Ok(file.set_len(length)?)
}

/// Allocates the file's blocks. A write to a mapped hole in a full file system would kill the
/// process.
fn reserve(file: &File, bytes: u64) -> Result<()> {
    nix::fcntl::posix_fallocate(file, 0, bytes.try_into()?)
        .map_err(|error| anyhow!("no room for {}: {error}", rigboot_formats::megabytes(bytes)))
}
