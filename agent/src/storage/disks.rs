//! Finds the disk that the operator has named, and says whether Rigboot may write to it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tokio::process::Command;

use super::run;

/// An ext4 file system with this label is Rigboot's own.
pub const LABEL: &str = "rigboot-scratch";
const BLANK_BYTES: u64 = 1 << 20;

#[derive(PartialEq)]
pub struct Disk {
    pub device: PathBuf,
    /// Suggested commands name this link, because a reboot may give `device` to another disk.
    pub link: PathBuf,
}

#[derive(Debug, PartialEq)]
pub enum Contents {
    Blank,
    Own,
}

#[derive(Default, Deserialize)]
struct Listing {
    signatures: Vec<Signature>,
}

#[derive(Deserialize)]
struct Signature {
    #[serde(rename = "type")]
    kind: String,
    label: Option<String>,
}

/// Returns the one whole disk that has a link like `name`.
pub fn find(name: &str) -> Result<Disk> {
    let (folder, pattern) = name.rsplit_once('/').context("that is no path")?;
    let link_of = |entry: fs::DirEntry| {
        let device = entry.path().canonicalize().ok()?;
        let in_sysfs = Path::new("/sys/class/block").join(device.file_name()?);
        (!in_sysfs.join("partition").exists())
            .then_some((entry.file_name().into_string().ok()?, device))
    };
    let links = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(link_of);
    let disk = choose(&glob::Pattern::new(pattern)?, &links.collect())?;
    Ok(Disk { link: Path::new(folder).join(disk.link), ..disk })
}

fn choose(pattern: &glob::Pattern, links: &BTreeMap<String, PathBuf>) -> Result<Disk> {
    // A disk has several links.
    let disks_where = |fits: &dyn Fn(&str) -> bool| {
        let fitting = links.iter().filter(|(name, _)| fits(name));
        BTreeMap::from_iter(fitting.map(|(name, device)| (device, name.as_str())))
    };
    let names = |disks: BTreeMap<_, &str>| Vec::from_iter(disks.into_values()).join(", ");
    let fitting = disks_where(&|name| pattern.matches(name));
    match Vec::from_iter(&fitting)[..] {
        [(device, link)] => Ok(Disk { device: device.into(), link: link.into() }),
        [] if links.is_empty() => {
            bail!("it sees no disk; if it has one, add the driver to `modules.keep` of the profile")
        }
        [] => bail!("no disk has that name; it has {}", names(disks_where(&|_| true))),
        _ => bail!("several disks have that name; choose one of {}", names(fitting)),
    }
}

/// This only reads. It fails if the disk may hold someone's data.
pub async fn contents_of(Disk { device, link }: &Disk) -> Result<Contents> {
    let listing = run(Command::new("wipefs").args(["--no-act", "--json"]).arg(device)).await?;
    let Listing { signatures } = if listing.trim().is_empty() {
        Listing::default()
    } else {
        serde_json::from_str(&listing)?
    };
    let disk = device.to_owned();
    let read_start = move || {
        let mut start = Vec::new();
        File::open(disk)?.take(BLANK_BYTES).read_to_end(&mut start).map(|_| start)
    };
    let start = tokio::task::spawn_blocking(read_start).await??;
    judge(&signatures, &start).map_err(|found| {
        let (device, link) = (device.display(), link.display());
        anyhow::anyhow!(
            "{device} {found}, and is left alone; to erase it, run on the node: wipefs --all {link} && dd if=/dev/zero of={link} bs=1M count=1"
        )
    })
}

fn judge(signatures: &[Signature], start: &[u8]) -> Result<Contents> {
    if let [Signature { kind, label: Some(label) }] = signatures
        && (kind.as_str(), label.as_str()) == ("ext4", LABEL)
    {
        return Ok(Contents::Own);
    }
    let mut kinds = Vec::from_iter(signatures.iter().map(|signature| signature.kind.as_str()));
    kinds.dedup();
    ensure!(kinds.is_empty(), "holds {}", kinds.join(" and "));
    // An encrypted disk, or a file system that wipefs does not know, shows no signature. Some new
    // flash disks read as ones.
    let is_all = |value: u8| start.iter().all(|&byte| byte == value);
    ensure!(start.len() as u64 == BLANK_BYTES && (is_all(0) || is_all(0xff)), "is not blank");
    Ok(Contents::Blank)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_must_fit_exactly_one_disk() {
        let links = [("ata-X_1", "sda"), ("nvme-A_2", "nvme0n1"), ("nvme-eui.2", "nvme0n1")];
        let links = links.map(|(name, device)| (name.into(), device.into())).into();
        let chosen = |pattern| {
            let disk = choose(&glob::Pattern::new(pattern).unwrap(), &links);
            let shown = |disk: Disk| format!("{} {}", disk.device.display(), disk.link.display());
            disk.map_or_else(|error| error.to_string(), shown)
        };
        assert_eq!(chosen("nvme-*"), "nvme0n1 nvme-eui.2");
        assert_eq!(chosen("*"), "several disks have that name; choose one of nvme-eui.2, ata-X_1");
        assert_eq!(chosen("nvme-A"), "no disk has that name; it has nvme-eui.2, ata-X_1");
    }

    #[test]
    fn only_a_blank_disk_and_our_own_may_be_written() {
        let own = r#"{"type": "ext4", "label": "rigboot-scratch"}"#;
        let raid = r#"{"type": "linux_raid_member", "label": null}"#;
        for (signatures, last_byte, wanted) in [
            (String::new(), 0, Ok(Contents::Blank)),
            (String::new(), 1, Err("is not blank")),
            (own.into(), 1, Ok(Contents::Own)),
            (own.replace("rigboot-scratch", "photos"), 1, Err("holds ext4")),
            (own.replace("ext4", "xfs"), 1, Err("holds xfs")),
            (format!("{own}, {raid}"), 1, Err("holds ext4 and linux_raid_member")),
            // Some kinds of RAID have their signature at the end of the disk.
            (raid.into(), 0, Err("holds linux_raid_member")),
        ] {
            let signatures: Vec<_> = serde_json::from_str(&format!("[{signatures}]")).unwrap();
            let start = [vec![0; BLANK_BYTES as usize - 1], vec![last_byte]].concat();
            let verdict = judge(&signatures, &start).map_err(|error| error.to_string());
            assert_eq!(verdict, wanted.map_err(String::from));
        }
    }
}
