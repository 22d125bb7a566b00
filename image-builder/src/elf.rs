//! What a program that was built elsewhere needs of the image.

use std::io::Read;

use anyhow::{Result, bail};
use object::read::elf::{Dyn, ElfFile64, FileHeader};
use object::{Endianness, elf};

type Version = (u32, u32);

fn parse_version(text: &str) -> Option<Version> {
    let mut numbers = text.split(|character: char| !character.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// Reads the whole file if it is an ELF file, as programs, libraries and modules are.
pub fn read(data: &mut dyn Read) -> Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    data.take(4).read_to_end(&mut bytes)?;
    if bytes != elf::ELFMAG {
        return Ok(None);
    }
    data.read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}

#[derive(Default)]
pub struct Needs {
    glibc: Option<Version>,
    pub libraries: Vec<String>,
}

impl Needs {
    /// A file that is not a dynamically linked x86-64 program or library needs nothing.
    pub fn of(bytes: &[u8]) -> Self {
        match ElfFile64::<Endianness>::parse(bytes) {
            Ok(file) if file.elf_header().e_machine(file.endian()) == elf::EM_X86_64 => Self {
                glibc: newest_glibc_needed(&file, bytes),
                libraries: libraries_needed(&file, bytes).unwrap_or_default(),
            },
            _ => Self::default(),
        }
    }

    /// `libc6` is the version of the image's libc6 package.
    pub fn check_libc(&self, program: impl std::fmt::Display, libc6: &str) -> Result<()> {
        if let Some((major, minor)) = self
            .glibc
            .filter(|needed| parse_version(libc6).is_some_and(|present| present < *needed))
        {
            bail!(
                "{program} needs glibc {major}.{minor}, and the image has {libc6}; build it on an older system"
            );
        }
        Ok(())
    }
}

fn libraries_needed(file: &ElfFile64<'_, Endianness>, bytes: &[u8]) -> Option<Vec<String>> {
    let endian = file.endian();
    let sections = file.elf_section_table();
    let (entries, link) = sections.dynamic(endian, bytes).ok()??;
    let strings = sections.strings(endian, bytes, link).ok()?;
    let needed = entries.iter().filter(|entry| entry.d_tag(endian) == elf::DT_NEEDED);
    needed
        .map(|entry| Some(String::from_utf8_lossy(entry.string(endian, strings).ok()?).into()))
        .collect()
}

fn newest_glibc_needed(file: &ElfFile64<'_, Endianness>, bytes: &[u8]) -> Option<Version> {
    let endian = file.endian();
    let sections = file.elf_section_table();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_is_refused_for_an_older_libc() {
        let needs = Needs::of(&std::fs::read(std::env::current_exe().unwrap()).unwrap());
        assert!(needs.libraries.contains(&"libc.so.6".into()));
        needs.check_libc("test", "2.99-1").unwrap();
        let error = needs.check_libc("test", "2.9-12+deb5u1").unwrap_err().to_string();
        assert!(error.contains("needs glibc 2.") && error.contains("has 2.9-12"), "{error}");
    }
}
