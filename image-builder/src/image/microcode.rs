//! Packs the CPUs' microcode so that the head can send each node only that of its own CPU.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::Result;

use super::initramfs;

/// Each is a folder of Debian's packages, and the file in which the kernel looks for its contents.
const INTEL: (&str, &str) = ("intel-ucode", "/kernel/x86/microcode/GenuineIntel.bin");
const AMD: (&str, &str) = ("amd-ucode", "/kernel/x86/microcode/AuthenticAMD.bin");

/// Returns the names that `CpuSignature::microcode_names` gives the CPUs of this file.
fn cpus_of(file: &str) -> Vec<&str> {
    match file.strip_prefix("microcode_amd") {
        Some(".bin") => vec!["10", "11", "12", "14"],
        Some(rest) => rest
            .strip_prefix("_fam")
            .and_then(|rest| rest.strip_suffix("h.bin"))
            .into_iter()
            .collect(),
        // Debian gives this ending to an update that must be loaded early, as all of ours are.
        None => {
            Vec::from_iter(Some(file.trim_end_matches(".initramfs")).filter(|name| name.len() == 8))
        }
    }
}

/// Returns `None` if there is no microcode among the `firmware`.
pub fn pack(firmware: &Path) -> Result<Option<Vec<u8>>> {
    let mut archives = BTreeMap::new();
    for (folder, place) in [INTEL, AMD] {
        for entry in fs::read_dir(firmware.join(folder)).into_iter().flatten() {
            let entry = entry?;
            for cpu in cpus_of(&entry.file_name().to_string_lossy()) {
                archives.insert(cpu.to_owned(), initramfs::uncompressed(place, &entry.path())?);
            }
        }
    }
    let mut bundle = tar::Builder::new(Vec::new());
    for (cpu, archive) in &archives {
        let mut header = tar::Header::new_ustar();
        header.set_size(archive.len() as u64);
        header.set_mode(0o644);
        bundle.append_data(&mut header, cpu, archive.as_slice())?;
    }
    Ok(Some(bundle.into_inner()?).filter(|_| !archives.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debians_files_are_named_after_their_cpus() {
        for (file, cpus) in [
            ("06-9e-09", &["06-9e-09"][..]),
            ("06-4f-01.initramfs", &["06-4f-01"]),
            ("microcode_amd_fam19h.bin", &["19"]),
            ("microcode_amd_fam19h.bin.asc", &[]),
            ("README", &[]),
        ] {
            assert_eq!(cpus_of(file), cpus);
        }
    }
}
