//! Reads and makes safetensors files, alone or behind an index.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use memmap2::Mmap;
use rigboot_formats::text::TextFile;
use safetensors::tensor::Metadata;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::memory::{Memory, map_to_read};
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
    files: Vec<(File, Mmap)>,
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

impl Checkpoint {
    pub fn read(path: &Path) -> Result<Self> {
        let entry = entry_of(path);
        Self::open(&entry, is_json(&entry), false)
    }

    pub fn open(entry: &Path, is_index: bool, to_write: bool) -> Result<Self> {
        let index = is_index.then(|| parse::<Index>(&TextFile::read(entry)?)).transpose()?;
        let beside = |name: &PathBuf| entry.parent().unwrap_or(entry).join(name);
        let mut paths = match &index {
            Some(index) => index.weight_map.values().map(beside).collect(),
            None => vec![entry.to_owned()],
        };
        paths.sort();
        paths.dedup();
        let mut files = Vec::new();
        let mut found = BTreeMap::new();
        for (number, path) in paths.iter().enumerate() {
            let file = File::options().read(true).write(to_write).open(path);
            let file = file.with_context(|| format!("cannot open {}", path.display()))?;
            let map =
                map_to_read(&file).with_context(|| format!("cannot map {}", path.display()))?;
            for (tensor, bytes) in contents(&map).with_context(|| path.display().to_string())? {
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
            files.push((file, map));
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
        self.places.iter().map(|(file, bytes)| &self.files[*file].1[bytes.clone()]).collect()
    }

    /// Maps each tensor's bytes in its file, which must be open for writing.
    pub fn into_memory(self) -> Result<Vec<Memory>> {
        let map =
            |(file, map): &(File, Mmap)| reserve(file, map.len() as u64).and(Memory::of_file(file));
        let files = self.files.iter().map(map).collect::<Result<Vec<_>>>()?;
        self.places.into_iter().map(|(file, bytes)| files[file].part(bytes)).collect()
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

/// Writes a file whose tensors are all zeros.
pub fn create(path: &Path, tensors: &[Tensor]) -> Result<()> {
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
    let write = || -> Result<()> {
        let mut file = File::create(path)?;
        file.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())?;
        let length = 8 + header.len() as u64 + end;
        reserve(&file, length)?;
        Ok(file.set_len(length)?)
    };
    write().with_context(|| format!("cannot write {}", path.display())).inspect_err(|_| {
        let _ = std::fs::remove_file(path);
    })
}

/// Allocates the file's blocks. A write to a mapped hole in a full file system would kill the
/// process.
fn reserve(file: &File, bytes: u64) -> Result<()> {
    nix::fcntl::posix_fallocate(file, 0, bytes.try_into()?)
        .map_err(|error| anyhow!("no room for {}: {error}", rigboot_formats::megabytes(bytes)))
}
