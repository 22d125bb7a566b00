//! Reads ELF files, and tells what a program that was built elsewhere needs of the image.

use std::ffi::CStr;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, ensure};
use object::read::elf::{Dyn, FileHeader, SectionHeader, SectionTable};
use object::{Endianness, ReadCache, ReadRef, elf};
use rigboot_formats::plugin::budget::MAX_NAME_BYTES;
use tempfile::SpooledTempFile;

/// A larger file is examined on disk.
const MAX_BYTES_IN_MEMORY: usize = 1 << 25;
/// Linkers write far smaller tables. A file that exceeds one of these is taken for no program.
const MAX_SECTIONS: u32 = 100_000;
const MAX_TABLE_BYTES: u64 = 1 << 16;
/// An entry in the table of needed versions takes this much.
const VERSION_ENTRY_BYTES: u64 = 16;

type Header = elf::FileHeader64<Endianness>;

/// A copy of a file, of which only the parts that are asked for stay in memory.
pub type Contents = ReadCache<SpooledTempFile>;

/// A large file goes into a temporary file in `spool`.
pub fn copy_of(mut data: impl Read, spool: &Path) -> Result<Contents> {
    let mut file = tempfile::spooled_tempfile_in(MAX_BYTES_IN_MEMORY, spool);
    io::copy(&mut data, &mut file)?;
    Ok(ReadCache::new(file))
}

fn sections_of(
    data: &Contents,
) -> Option<(&Header, Endianness, SectionTable<'_, Header, &Contents>)> {
    let header = Header::parse(data).ok()?;
    let endian = header.endian().ok()?;
    header.shnum(endian, data).ok().filter(|count| *count <= MAX_SECTIONS)?;
    Some((header, endian, header.sections(endian, data).ok()?))
}

/// Returns the section with this name, unless it is larger than `max_bytes`.
pub fn section<'a>(data: &'a Contents, name: &CStr, max_bytes: u64) -> Option<&'a [u8]> {
    let (header, endian, sections) = sections_of(data)?;
    let names = sections.section(header.section_strings_index(endian, data).ok()?).ok()?;
    // The library's own search would keep every name that it passes in memory, however long.
    let name = name.to_bytes_with_nul();
    let found = sections.iter().find(|section| {
        let offset = names.sh_offset(endian).saturating_add(section.sh_name(endian).into());
        data.read_bytes_at(offset, name.len() as u64) == Ok(name)
    });
    found.filter(|section| section.sh_size(endian) <= max_bytes)?.data(endian, data).ok()
}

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
    /// A file that is not a dynamically linked x86-64 program or library needs nothing.
    pub fn read(data: &mut dyn Read, spool: &Path) -> Result<Self> {
        let mut start = Vec::new();
        data.take(4).read_to_end(&mut start)?;
        if start != elf::ELFMAG {
            return Ok(Self::default());
        }
        Ok(Self::of(&copy_of(start.as_slice().chain(data), spool)?).unwrap_or_default())
    }

    fn of(data: &Contents) -> Option<Self> {
        let (header, endian, sections) = sections_of(data)?;
        if header.e_machine(endian) != elf::EM_X86_64 {
            return None;
        }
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
        for padding in [0, MAX_BYTES_IN_MEMORY as u64] {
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
