//! What a program that was built elsewhere needs of the image.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, ensure};
use object::read::elf::{Dyn, FileHeader, SectionHeader, SectionTable};
use object::{Endianness, ReadCache, ReadRef, elf};
use rigboot_formats::plugin::budget::MAX_NAME_BYTES;

/// A larger program is examined in a file.
const MAX_BYTES_IN_MEMORY: u64 = 1 << 25;
/// Linkers write far smaller tables. A file that exceeds one of these is taken for no program.
const MAX_SECTIONS: u32 = 100_000;
const MAX_TABLE_BYTES: u64 = 1 << 16;
/// An entry in the table of needed versions takes this much.
const VERSION_ENTRY_BYTES: u64 = 16;

type Header = elf::FileHeader64<Endianness>;

#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub struct GlibcVersion(u32, u32);

impl GlibcVersion {
    fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split(|character: char| !character.is_ascii_digit()).map(str::parse);
        Some(Self(numbers.next()?.ok()?, numbers.next()?.ok()?))
    }

    /// `program` needs this version, and `libc6` is the version of the image's package.
    pub fn check(self, program: &Path, libc6: &str) -> Result<()> {
        let Self(major, minor) = self;
        ensure!(
            Self::parse(libc6).is_none_or(|present| present >= self),
            "/{} needs glibc {major}.{minor}, and the image has {libc6}; build it on an older system",
            program.display()
        );
        Ok(())
    }
}

#[derive(Default)]
pub struct Needs {
    pub glibc: Option<GlibcVersion>,
    pub libraries: Vec<String>,
}

impl Needs {
    /// A file that is not a dynamically linked x86-64 program or library needs nothing. A large one
    /// is copied to a temporary file in `spool`.
    pub fn read(data: &mut dyn Read, spool: &Path) -> Result<Self> {
        let mut start = Vec::new();
        data.take(4).read_to_end(&mut start)?;
        if start != elf::ELFMAG {
            return Ok(Self::default());
        }
        if (data.take(MAX_BYTES_IN_MEMORY).read_to_end(&mut start)? as u64) < MAX_BYTES_IN_MEMORY {
            return Ok(Self::of(&start[..]).unwrap_or_default());
        }
        let mut file = tempfile::tempfile_in(spool)?;
        io::copy(&mut start.as_slice().chain(data), &mut file)?;
        Ok(Self::of(&ReadCache::new(file)).unwrap_or_default())
    }

    fn of<'a>(data: impl ReadRef<'a>) -> Option<Self> {
        let header = Header::parse(data).ok()?;
        let endian = header.endian().ok()?;
        if header.e_machine(endian) != elf::EM_X86_64
            || header.shnum(endian, data).ok()? > MAX_SECTIONS
        {
            return None;
        }
        let sections = header.sections(endian, data).ok()?;
        let size_of = |kind| {
            let section = sections.iter().find(|section| section.sh_type(endian) == kind)?;
            Some(section.sh_size(endian)).filter(|size| *size <= MAX_TABLE_BYTES)
        };
        let glibc = size_of(elf::SHT_GNU_VERNEED).and_then(|size| {
            newest_glibc_needed(&sections, endian, data, size / VERSION_ENTRY_BYTES)
        });
        let libraries =
            size_of(elf::SHT_DYNAMIC).and_then(|_| libraries_needed(&sections, endian, data));
        Some(Self { glibc, libraries: libraries.unwrap_or_default() })
    }
}

fn libraries_needed<'a, R: ReadRef<'a>>(
    sections: &SectionTable<'a, Header, R>,
    endian: Endianness,
    data: R,
) -> Option<Vec<String>> {
    let (entries, link) = sections.dynamic(endian, data).ok()??;
    let strings = sections.strings(endian, data, link).ok()?;
    let needed = entries.iter().filter(|entry| entry.d_tag(endian) == elf::DT_NEEDED);
    needed.map(|entry| short_text(entry.string(endian, strings).ok()?)).collect()
}

/// Entries may point back at each other, so no more are read than the table has room for.
fn newest_glibc_needed<'a, R: ReadRef<'a>>(
    sections: &SectionTable<'a, Header, R>,
    endian: Endianness,
    data: R,
    mut room: u64,
) -> Option<GlibcVersion> {
    let (mut libraries, link) = sections.gnu_verneed(endian, data).ok()??;
    let strings = sections.strings(endian, data, link).ok()?;
    let mut newest = None;
    while let Some((_, mut versions)) = libraries.next().ok()? {
        while let Some(version) = versions.next().ok()? {
            room = room.checked_sub(1)?;
            let name = short_text(version.name(endian, strings).ok()?)?;
            newest = newest.max(name.strip_prefix("GLIBC_").and_then(GlibcVersion::parse));
        }
    }
    newest
}

fn short_text(bytes: &[u8]) -> Option<String> {
    (bytes.len() <= MAX_NAME_BYTES).then(|| String::from_utf8_lossy(bytes).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_is_refused_for_an_older_libc() {
        let (program, spool) = (std::fs::read("/bin/sh").unwrap(), tempfile::tempdir().unwrap());
        for padding in [0, MAX_BYTES_IN_MEMORY] {
            let mut file = program.as_slice().chain(io::repeat(0).take(padding));
            let needs = Needs::read(&mut file, spool.path()).unwrap();
            assert!(needs.libraries.contains(&"libc.so.6".into()));
            needs.glibc.unwrap().check(Path::new("test"), "2.99-1").unwrap();
            let error = needs
                .glibc
                .unwrap()
                .check(Path::new("test"), "2.9-12+deb5u1")
                .unwrap_err()
                .to_string();
            assert!(error.contains("needs glibc 2.") && error.contains("has 2.9-12"), "{error}");
        }
    }
}
