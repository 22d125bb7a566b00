//! The `artifacts/` directory: immutable blobs, and the last good manifest under each name.
//!
//! A manifest is written after its blobs, so a build that dies leaves the one before in place.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::image::{Image, ImageOrigin};
use rigboot_formats::plugin::BuiltPlugin;
use rigboot_formats::version::V1;
use rigboot_formats::{Blob, DataDir, Hash, Name};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{drafts, files};

#[derive(Clone, Debug)]
pub struct Artifacts {
    data: DataDir,
}

pub fn hash_file(path: &Path) -> Result<Blob> {
    let mut hasher = blake3::Hasher::new();
    File::open(path)
        .and_then(|file| hasher.update_reader(file).map(drop))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Blob { hash: hasher.finalize().into(), size: hasher.count() })
}

impl Artifacts {
    pub fn in_data_dir(data: impl Into<DataDir>) -> Self {
        Self { data: data.into() }
    }

    pub fn blob_path(&self, hash: Hash) -> PathBuf {
        self.data.blobs().join(hash.to_string())
    }

    /// Copies a file in. A damaged blob of the same name is replaced.
    pub fn add_file(&self, path: &Path) -> Result<Blob> {
        let blob = hash_file(path)?;
        if self.verify(blob).is_err() {
            files::replace_with(&self.blob_path(blob.hash), 0o444, |out| {
                Ok(io::copy(&mut File::open(path)?, out).map(drop)?)
            })?;
        }
        Ok(blob)
    }

    pub fn verify(&self, blob: Blob) -> Result<()> {
        let path = self.blob_path(blob.hash);
        ensure!(hash_file(&path)? == blob, "{} is damaged; build it again", path.display());
        Ok(())
    }

    /// Removes what killed builds and imports have left.
    pub fn sweep(&self) {
        let data = &self.data;
        for folder in
            [data.blobs(), data.image_manifests(), data.plugin_manifests(), data.image_origins()]
        {
            drafts::sweep_own(&folder);
        }
    }

    /// Returns the blobs of the last build of each image and each plugin.
    pub fn blobs_of_last_builds(&self) -> Result<Vec<Blob>> {
        let (images, plugins) = (self.images()?, self.plugins()?);
        let archives = plugins.iter().flat_map(BuiltPlugin::all).map(|plugin| plugin.archive);
        Ok(images.iter().flat_map(Image::blobs).chain(archives).collect())
    }

    pub fn put_image(&self, image: &Image) -> Result<()> {
        put(&self.image_path(&image.name), image)
    }

    pub fn put_image_origin(&self, name: &Name, origin: &ImageOrigin) -> Result<()> {
        put(&self.origin_path(name), origin)
    }

    pub fn image_origin(&self, name: &Name) -> Result<ImageOrigin> {
        files::read_json(self.origin_path(name))
            .context("its profile is not on record; build it once with `rigboot image build`")
    }

    pub fn put_plugin(&self, plugin: &BuiltPlugin) -> Result<()> {
        put(&self.plugin_path(plugin.name()), plugin)
    }

    /// The plugin's blobs stay, since releases may hold them.
    pub fn remove_plugin(&self, name: &Name) -> Result<()> {
        let path = self.existing_plugin_path(name)?;
        refuse_newer(&path)?;
        Ok(fs::remove_file(path)?)
    }

    pub fn image(&self, name: &Name) -> Result<Image> {
        let path = self.image_path(name);
        ensure!(path.exists(), "there is no image named {name}; run `rigboot image build`");
        files::read_json(path)
    }

    pub fn plugin(&self, name: &Name) -> Result<BuiltPlugin> {
        files::read_json(self.existing_plugin_path(name)?)
    }

    /// Succeeds for a plugin whose record is damaged, too.
    pub fn require_plugin(&self, name: &Name) -> Result<()> {
        self.existing_plugin_path(name).map(drop)
    }

    fn existing_plugin_path(&self, name: &Name) -> Result<PathBuf> {
        let path = self.plugin_path(name);
        if !path.exists() {
            let has_part = |built: &BuiltPlugin| built.all().any(|part| part.info.name == *name);
            match self.plugins()?.into_iter().find(has_part) {
                Some(whole) => bail!("{name} is a part of plugin {}; name that", whole.name()),
                None => bail!("there is no plugin named {name}; see `rigboot plugin list`"),
            }
        }
        Ok(path)
    }

    pub fn open(&self, blob: Blob) -> Result<File> {
        let path = self.blob_path(blob.hash);
        File::open(&path).with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn images(&self) -> Result<Vec<Image>> {
        manifests_in(&self.data.image_manifests())
    }

    pub fn plugins(&self) -> Result<Vec<BuiltPlugin>> {
        manifests_in(&self.data.plugin_manifests())
    }

    fn image_path(&self, name: &Name) -> PathBuf {
        self.data.image_manifests().join(format!("{name}.json"))
    }

    fn origin_path(&self, name: &Name) -> PathBuf {
        self.data.image_origins().join(format!("{name}.json"))
    }

    fn plugin_path(&self, name: &Name) -> PathBuf {
        self.data.plugin_manifests().join(format!("{name}.json"))
    }
}

fn put(path: &Path, manifest: &impl Serialize) -> Result<()> {
    refuse_newer(path)?;
    files::replace(path, 0o644, serde_json::to_vec_pretty(manifest)?)
}

fn manifests_in<T: DeserializeOwned>(directory: &Path) -> Result<Vec<T>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot list {}", directory.display()))?,
    };
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
    paths.sort();
    paths.iter().map(files::read_json).collect()
}

/// A manifest that is only damaged may be replaced.
fn refuse_newer(path: &Path) -> Result<()> {
    let manifest: serde_json::Value = files::read_json(path).unwrap_or_default();
    match manifest["format"].as_u64().and_then(|number| V1::try_from(number as u32).err()) {
        Some(fault) => bail!("{}: {fault}", path.display()),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_manifest_is_left_alone_and_a_damaged_one_replaced() {
        let data = tempfile::tempdir().unwrap();
        let store = Artifacts::in_data_dir(data.path());
        let name = Name::default();
        let path = store.plugin_path(&name);
        let newer = r#"{"format": 2}"#;
        files::replace(&path, 0o644, newer).unwrap();
        for outcome in [put(&path, &1), store.remove_plugin(&name)] {
            assert!(outcome.unwrap_err().to_string().contains("this is format 2"));
        }
        assert_eq!(fs::read_to_string(&path).unwrap(), newer);
        files::replace(&path, 0o644, "{").unwrap();
        put(&path, &1).unwrap();
    }

    #[test]
    fn adding_a_file_again_mends_its_blob() {
        let data = tempfile::tempdir().unwrap();
        let store = Artifacts::in_data_dir(data.path());
        let source = data.path().join("source");
        fs::write(&source, "kernel").unwrap();
        let blob = store.add_file(&source).unwrap();
        assert_eq!(blob, Blob::of(b"kernel"));

        files::replace(store.blob_path(blob.hash), 0o444, "kernal").unwrap();
        assert!(store.verify(blob).unwrap_err().to_string().contains("damaged"));
        store.add_file(&source).unwrap();
        store.verify(blob).unwrap();
    }
}
