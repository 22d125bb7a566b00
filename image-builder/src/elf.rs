//! Whether a program that was built elsewhere can run on the image's C library.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail};
use object::Endianness;
use object::read::elf::ElfFile64;

type Version = (u32, u32);

fn parse_version(text: &str) -> Option<Version> {
    let mut numbers = text.split(|character: char| !character.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

fn newest_glibc_needed(bytes: &[u8]) -> Option<Version> {
    let file = ElfFile64::<Endianness>::parse(bytes).ok()?;
    let (endian, sections) = (file.endian(), file.elf_section_table());
    let (mut libraries, link) = sections.gnu_verneed(endian, bytes).ok()??;
    let strings = sections.strings(endian, bytes, link).ok()?;
    let mut newest = None;
    while let Some((_, mut versions)) = libraries.next().ok()? {
        while let Some(version) = versions.next().ok()? {
            let name = String::from_utf8_lossy(version.name(endian, strings).ok()?);
            newest = newest.max(name.strip_prefix("GLIBC_").and_then(parse_version));
        }
    }
    newest
}

/// Passes any file that is not a dynamically linked program. `libc6` is that package's version.
pub fn check_libc(path: &Path, libc6: &str) -> Result<()> {
    let mut magic = Vec::new();
    File::open(path)?.take(4).read_to_end(&mut magic)?;
    if magic == b"\x7fELF"
        && let Some(needed) = newest_glibc_needed(&fs::read(path)?)
        && parse_version(libc6).is_some_and(|present| present < needed)
    {
        bail!(
            "{} needs glibc {}.{}, and the image has {libc6}; build it on an older system",
            path.display(),
            needed.0,
            needed.1
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_is_refused_for_an_older_libc() {
        let program = std::env::current_exe().unwrap();
        check_libc(&program, "2.99-1").unwrap();
        let error = check_libc(&program, "2.9-12+deb5u1").unwrap_err().to_string();
        assert!(error.contains("needs glibc 2.") && error.contains("has 2.9-12"), "{error}");
    }
}
