//! The setting `loader`, and the operator's own loaders in `config/loaders/`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use serde::Deserialize;

pub(super) const DIRECTORY: &str = "loaders";
pub(super) const LIMITS: &str = "`auto`, `undionly`, `snponly`, `ipxe`, `shim` or `loaders/FILE`";
const MAX_BYTES: u64 = 16_000_000;
/// The name must fit into DHCP's field of 128 bytes, also at the end of a URL.
const MAX_NAME_BYTES: usize = 60;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Loader {
    Auto,
    Snponly,
    Ipxe,
    Shim,
    /// A BIOS gets this loader even if its NIC has an iPXE of its own.
    Undionly,
    /// This is the name of a file in `config/loaders/`.
    Own(String),
}

impl TryFrom<String> for Loader {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        if let Some(name) = text.trim().strip_prefix("loaders/") {
            ensure!(
                name.len() <= MAX_NAME_BYTES
                    && name.starts_with(|first: char| first.is_ascii_alphanumeric())
                    && name
                        .bytes()
                        .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)),
                "{text:?} cannot name a loader; name its file with up to {MAX_NAME_BYTES} letters, digits and . _ -"
            );
            return Ok(Self::Own(name.into()));
        }
        Ok(match text.trim().to_ascii_lowercase().split('.').next().unwrap_or_default() {
            "auto" => Self::Auto,
            "snponly" => Self::Snponly,
            "ipxe" => Self::Ipxe,
            "shim" | "shimx64" => Self::Shim,
            "undionly" => Self::Undionly,
            _ => bail!("{text:?} is no loader; use {LIMITS}"),
        })
    }
}

#[derive(Default)]
pub struct OwnLoaders(BTreeMap<String, Bytes>);

impl OwnLoaders {
    /// Reads the files that these settings name.
    pub(super) fn load(config: &Path, settings: impl Iterator<Item = Loader>) -> Result<Self> {
        let mut all = BTreeMap::new();
        for loader in settings {
            let Loader::Own(name) = loader else { continue };
            if let std::collections::btree_map::Entry::Vacant(place) = all.entry(name) {
                let path = config.join(DIRECTORY).join(place.key());
                let read = || {
                    let file = fs::metadata(&path)?;
                    ensure!(
                        file.is_file() && (1..=MAX_BYTES).contains(&file.len()),
                        "a loader is a file of 1 to {MAX_BYTES} bytes"
                    );
                    Ok(fs::read(&path)?)
                };
                place.insert(
                    read().with_context(|| format!("`loader` names {}", path.display()))?.into(),
                );
            }
        }
        Ok(Self(all))
    }

    pub fn get(&self, name: &str) -> Option<Bytes> {
        self.0.get(name).cloned()
    }

    /// A UEFI program is a PE file, and a program for a PXE ROM is bare code.
    pub fn is_for_uefi(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|file| file.starts_with(b"MZ"))
    }
}
