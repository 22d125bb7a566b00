//! Reads a container image that was saved to disk: an OCI layout, the output of `docker save`, or
//! skopeo's `dir:` format. Each may be a folder or a tar. A plain tar is read in place.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::megabytes;
use rigboot_formats::plugin::budget::{check_length, check_shape};
use rigboot_formats::text::printable;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::layer::{FileRange, Layer};
use crate::{compression, links};

const MAX_INDEX_DEPTH: usize = 4;
const MAX_JSON_BYTES: u64 = 16_000_000;
const MAX_ARCHIVE_MEMBERS: usize = 100_000;
/// The tar crate holds an extended header in memory, whatever its size.
const MAX_HEADER_BYTES: u64 = 64_000_000;
/// Each layer keeps a file open. Docker runs no image with over 127.
const MAX_LAYERS: usize = 500;
const TABLES_OF_CONTENTS: [&str; 2] = ["manifest.json", "index.json"];
const NO_IMAGE: &str = "it is neither an OCI layout nor what `docker save` writes";

pub struct SavedImage {
    /// From the lowest up.
    pub layers: Vec<Layer>,
    pub config: Option<ImageConfig>,
}

/// The parts of an image's configuration that Rigboot uses. They identify the image, since they
/// include the digests of its layers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageConfig {
    os: String,
    architecture: String,
    pub config: Option<RunSettings>,
    rootfs: RootFs,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RunSettings {
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

impl ImageConfig {
    pub fn require_linux_on_x86_64(&self) -> Result<()> {
        let platform = format!("{}/{}", self.os, self.architecture);
        ensure!(
            platform == "linux/amd64",
            "the image is for {}, and nodes run linux/amd64; build or pull it with `--platform linux/amd64`",
            printable(&platform, 60)
        );
        Ok(())
    }
}

/// The files of a saved image.
enum Files {
    Folder(PathBuf),
    Tar { files: BTreeMap<PathBuf, FileRange>, links: BTreeMap<PathBuf, PathBuf> },
}

/// Returns the file in a folder that lists the saved images.
pub fn table_of_contents(folder: &Path) -> Result<PathBuf> {
    let mut paths = TABLES_OF_CONTENTS.iter().map(|name| folder.join(name));
    paths.find(|path| path.exists()).context(NO_IMAGE)
}

impl SavedImage {
    /// A compressed tar is first decompressed to `spool`, and refused if that takes over
    /// `max_bytes`.
    pub fn open(path: &Path, spool: &Path, max_bytes: u64) -> Result<Self> {
        let files = match path.is_dir() {
            true => Ok(Files::Folder(path.into())),
            false => plain_tar(path, spool, max_bytes).and_then(Files::in_tar),
        };
        let image = files.and_then(|files| files.image());
        image.with_context(|| format!("cannot read {}", path.display()))
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn plain_tar(path: &Path, spool: &Path, max_bytes: u64) -> Result<FileRange> {
    let whole = FileRange::whole(path)?;
    let mut start = Vec::new();
    whole.clone().take(512).read_to_end(&mut start)?;
    let is_tar = |start: &[u8]| start.get(257..262) == Some(b"ustar");
    if is_tar(&start) {
        return Ok(whole);
    }
    let mut contents = compression::open(path)?.take(max_bytes);
    start.clear();
    contents.by_ref().take(512).read_to_end(&mut start)?;
    ensure!(is_tar(&start), NO_IMAGE);
    io::copy(&mut start.chain(&mut contents), &mut File::create(spool)?)?;
    ensure!(contents.limit() > 0, "the image unpacks to over {}", megabytes(max_bytes));
    FileRange::whole(spool)
}

/// A tar of which only the headers are read. It fails once they exceed their limit.
struct Headers<'a> {
    tar: &'a File,
    bytes: u64,
}

impl Read for Headers<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.tar.read(buffer)?;
        self.bytes += count as u64;
        if self.bytes > MAX_HEADER_BYTES {
            let limit = megabytes(MAX_HEADER_BYTES);
            return Err(io::Error::other(format!("its headers exceed the limit of {limit}")));
        }
        Ok(count)
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, place: SeekFrom) -> io::Result<u64> {
        self.tar.seek(place)
    }
}

impl Files {
    fn in_tar(whole: FileRange) -> Result<Self> {
        let (mut files, mut links) = (BTreeMap::new(), BTreeMap::new());
        let mut archive = tar::Archive::new(Headers { tar: &whole.file, bytes: 0 });
        for (index, entry) in archive.entries_with_seek()?.enumerate() {
            ensure!(index < MAX_ARCHIVE_MEMBERS, "it has over {MAX_ARCHIVE_MEMBERS} files");
            let entry = entry.context("the archive is damaged")?;
            check_shape(&entry.path()?)?;
            let path = links::follow(&entry.path()?, |_| None)?;
            // `docker save` stores a repeated layer as a link.
            if let Some(target) = entry.link_name()? {
                check_length(&target)?;
                let from = if entry.header().entry_type().is_hard_link() { "/" } else { "" };
                links.insert(path, Path::new(from).join(target));
            } else {
                let start = entry.raw_file_position();
                let end = start.saturating_add(entry.size());
                ensure!(end <= whole.end, "the archive is cut short; save or copy it again");
                files.insert(path, FileRange { start, end, ..whole.clone() });
            }
        }
        Ok(Self::Tar { files, links })
    }

    fn has(&self, name: &str) -> bool {
        match self {
            Self::Folder(folder) => folder.join(name).exists(),
            Self::Tar { files, .. } => files.contains_key(Path::new(name)),
        }
    }

    fn file(&self, name: &str) -> Result<FileRange> {
        check_shape(Path::new(name))?;
        let plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        ensure!(Path::new(name).components().all(plain), "{name:?} lies outside the image");
        match self {
            Self::Folder(folder) => FileRange::whole(&folder.join(name)),
            Self::Tar { files, links } => {
                let place =
                    links::follow(Path::new(name), |path| Some(links.get(path)?.as_path()))?;
                files.get(&place).cloned().with_context(|| format!("it lacks the file {name:?}"))
            }
        }
    }

    fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let (mut file, mut text) = (self.file(name)?, Vec::new());
        let limit = megabytes(MAX_JSON_BYTES);
        ensure!(file.end - file.start <= MAX_JSON_BYTES, "{name:?} exceeds the limit of {limit}");
        file.read_to_end(&mut text)?;
        serde_json::from_slice(&text).with_context(|| format!("{name:?} is malformed"))
    }

    /// Returns the name of the file that an OCI descriptor stands for.
    fn blob(&self, descriptor: &Value) -> Result<String> {
        let digest = descriptor["digest"].as_str().and_then(|digest| digest.split_once(':'));
        let (algorithm, hex) = digest.context("an entry has no digest")?;
        Ok(if self.has(hex) { hex.into() } else { format!("blobs/{algorithm}/{hex}") })
    }

    fn image(&self) -> Result<SavedImage> {
        let (config, names) = self.config_and_layers()?;
        ensure!(names.len() <= MAX_LAYERS, "the image has over {MAX_LAYERS} layers");
        let config: Option<ImageConfig> = config.map(|name| self.json(&name)).transpose()?;
        let diff_ids =
            config.as_ref().map(|config| config.rootfs.diff_ids.clone().unwrap_or_default());
        ensure!(
            diff_ids.as_ref().is_none_or(|ids| ids.len() == names.len()),
            "its configuration does not list the layers that it has"
        );
        let mut diff_ids = diff_ids.into_iter().flatten();
        let layer = |name: String| {
            let bytes = self.file(&name)?;
            Ok(Layer::Tar { name: printable(&name, 100), bytes, diff_id: diff_ids.next() })
        };
        Ok(SavedImage { layers: names.into_iter().map(layer).collect::<Result<_>>()?, config })
    }

    fn config_and_layers(&self) -> Result<(Option<String>, Vec<String>)> {
        let text = |name: &Value| name.as_str().map(String::from);
        let table = TABLES_OF_CONTENTS.into_iter().find(|name| self.has(name));
        let mut document: Value = self.json(table.context(NO_IMAGE)?)?;
        if let Some(images) = document.as_array() {
            ensure!(images.len() == 1, "it holds {} images; save just one", images.len());
            let layers: Option<_> = list(&document[0]["Layers"]).map(text).collect();
            return Ok((text(&document[0]["Config"]), layers.context("a layer has no name")?));
        }
        for _ in 0..MAX_INDEX_DEPTH {
            if let Some(layers) = document["layers"].as_array() {
                let layers = layers.iter().map(|layer| self.blob(layer)).collect::<Result<_>>()?;
                return Ok((self.blob(&document["config"]).ok(), layers));
            }
            let mut entries = Vec::from_iter(list(&document["manifests"]));
            entries.retain(|entry| {
                let platform = &entry["platform"];
                platform.is_null()
                    || (platform["architecture"] == "amd64" && platform["os"] != "windows")
            });
            entries.dedup_by(|a, b| a["digest"] == b["digest"]);
            let count = entries.len();
            ensure!(count > 0, "it holds no image for linux/amd64, which nodes run");
            ensure!(count == 1, "it holds {count} images for x86-64; save just one");
            document = self.json(&self.blob(entries[0])?)?;
        }
        bail!("its indexes nest more than {MAX_INDEX_DEPTH} deep")
    }
}
