//! The name by which a group gives its nodes a local disk.

use anyhow::{Result, bail};
use serde::Deserialize;

pub(super) const MAX_TEXT_BYTES: usize = 200;
pub(super) const DEFAULT_CACHE_PERCENT: u32 = 25;
/// The names in these folders mean the same disk at each boot.
const DISK_FOLDERS: [&str; 2] = ["/dev/disk/by-id/", "/dev/disk/by-path/"];

/// Returns the text without the spaces around it, if it has only letters, digits and `marks`.
pub(super) fn plain<'a>(text: &'a str, marks: &str) -> Option<&'a str> {
    let fits = |one: char| one.is_ascii_alphanumeric() || marks.contains(one);
    Some(text.trim()).filter(|text| text.len() <= MAX_TEXT_BYTES && text.chars().all(fits))
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct DiskName(pub(super) String);

impl TryFrom<String> for DiskName {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let is_link = |name: &&str| {
            let link = DISK_FOLDERS.iter().find_map(|folder| name.strip_prefix(folder));
            link.is_some_and(|link| !link.is_empty() && !link.contains('/') && !link.contains("**"))
        };
        let Some(name) = plain(&text, "/._-:+=@#*?").filter(is_link) else {
            bail!(
                "{text:?} may not be the same disk at each boot; give a link in /dev/disk/by-id or /dev/disk/by-path, such as \"/dev/disk/by-id/nvme-*\""
            );
        };
        Ok(Self(name.into()))
    }
}
