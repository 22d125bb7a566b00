//! Decides what becomes of a symbolic link in a folder that is made into a volume.
//!
//! Every user of a node can read a volume that is not private. A folder that someone else prepared,
//! such as a cloned repository, must therefore not pull in the builder's secrets through its links.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rigboot_formats::DataDir;

use super::Workplace;

const KERNEL_FILE_SYSTEMS: [&str; 2] = ["/proc", "/sys"];

/// Refuses a file or folder at `real` that is reached through a link which `link_owner` owns.
pub fn admit(real: &Path, found: &Metadata, link_owner: u32, workplace: &Workplace) -> Result<()> {
    let data = &workplace.data;
    ensure!(
        !KERNEL_FILE_SYSTEMS.iter().any(|top| real.starts_with(top)),
        "{real:?} belongs to the kernel; remove the link"
    );
    ensure!(
        !is_the_heads_own(real, data) && !real.starts_with(data.config()),
        "{real:?} is in Rigboot's data directory; remove the link"
    );
    // Under a strict umask, the files of Hugging Face's cache are private too.
    let is_own_blob = found.uid() == link_owner && real.iter().any(|name| name == "blobs");
    ensure!(
        found.mode() & 0o004 != 0 || is_own_blob || workplace.is_private(),
        "{real:?} is private, and every user of a node could read it in the volume; remove the \
         link, or let others read the file with `chmod o+r`"
    );
    Ok(())
}

/// Whether the path holds the head's keys, or the very files that the build writes.
pub fn is_the_heads_own(real: &Path, data: &DataDir) -> bool {
    real == data.root()
        || [data.state(), data.artifacts(), data.cache()].iter().any(|top| real.starts_with(top))
}

/// Returns the shortest target for a link at `link` that leads to `place`. Both are relative to the
/// volume, so the link works wherever the volume is mounted.
pub fn relative_target(link: &Path, place: &Path) -> PathBuf {
    let folder = link.parent().unwrap_or(link);
    let shared = folder.iter().zip(place).take_while(|(a, b)| a == b).count();
    let up = folder.iter().skip(shared).map(|_| "..".as_ref());
    let target = PathBuf::from_iter(up.chain(place.iter().skip(shared)));
    if target.as_os_str().is_empty() { ".".into() } else { target }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_target_climbs_no_further_than_it_must() {
        for (link, place, target) in [
            ("l", "f", "f"),
            ("a/b/l", "a/c/f", "../c/f"),
            ("a/b/l", "", "../.."),
            ("a/l", "a", "."),
            ("l", "", "."),
        ] {
            assert_eq!(relative_target(Path::new(link), Path::new(place)), Path::new(target));
        }
    }
}
