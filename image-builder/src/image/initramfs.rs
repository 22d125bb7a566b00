//! Stage 1's cpio archives: the init, its libraries, the boot modules and a rescue shell.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cpio::newc;
use rigboot_formats::image::Stage1Settings;
use rigboot_formats::node_paths;

use crate::tool::Tool;

/// The head itself sends stage 1 to every node, so each byte counts.
const ZSTD_LEVEL: i32 = 19;

const DIRECTORY: u32 = 0o040_755;
const SYMLINK: u32 = 0o120_777;
const FILE: u32 = 0o100_644;
const PROGRAM: u32 = 0o100_755;

struct Archive<W: Write> {
    out: W,
    written: BTreeSet<PathBuf>,
}

impl<W: Write> Archive<W> {
    fn new(out: W) -> Self {
        Self { out, written: BTreeSet::from(["/".into()]) }
    }

    /// The kernel creates no directory by itself, so this adds the parents first.
    fn add(&mut self, path: &Path, mode: u32, size: u64, data: &mut dyn Read) -> Result<()> {
        if !self.written.insert(path.into()) {
            return Ok(());
        }
        if let Some(parent) = path.parent() {
            self.add(parent, DIRECTORY, 0, &mut io::empty())?;
        }
        let size = size.try_into().with_context(|| format!("{} is over 4 GiB", path.display()))?;
        let header = newc::Builder::new(path.to_string_lossy().trim_start_matches('/'));
        let mut entry =
            header.mode(mode).ino(self.written.len().try_into()?).write(&mut self.out, size);
        io::copy(data, &mut entry)?;
        entry.finish()?;
        Ok(())
    }

    fn add_bytes(&mut self, path: &str, mode: u32, mut bytes: &[u8]) -> Result<()> {
        self.add(Path::new(path), mode, bytes.len() as u64, &mut bytes)
    }

    fn add_file(&mut self, path: &str, mode: u32, source: &Path) -> Result<()> {
        let mut file =
            File::open(source).with_context(|| format!("cannot read {}", source.display()))?;
        self.add(Path::new(path), mode, file.metadata()?.len(), &mut file)
    }

    fn finish(self) -> Result<W> {
        Ok(newc::trailer(self.out)?)
    }
}

type Compressed = Archive<zstd::Encoder<'static, File>>;

impl Compressed {
    fn add_libraries(&mut self, root: &Path, libraries: BTreeSet<(String, String)>) -> Result<()> {
        libraries
            .iter()
            .try_for_each(|(path, file)| self.add_file(path, PROGRAM, &root.join(&file[1..])))
    }

    fn finish_with(mut self, root: &Path, files: &BTreeSet<String>) -> Result<()> {
        files.iter().try_for_each(|path| self.add_file(path, FILE, &root.join(&path[1..])))?;
        self.finish()?.finish()?;
        Ok(())
    }
}

fn compressed(out: &Path) -> Result<Compressed> {
    let mut encoder = zstd::Encoder::new(File::create(out)?, ZSTD_LEVEL)?;
    encoder.include_checksum(true)?;
    Ok(Archive::new(encoder))
}

/// Writes the archive that every boot needs. `files` are paths in the root.
pub fn write_core(
    root: &Path,
    settings: &Stage1Settings,
    files: &BTreeSet<String>,
    out: &Path,
) -> Result<()> {
    let mut archive = compressed(out)?;
    for directory in ["/dev", "/proc", "/sys", "/run", "/usr/bin", "/usr/sbin"] {
        archive.add_bytes(directory, DIRECTORY, b"")?;
    }
    for link in ["/bin", "/lib", "/lib64", "/sbin"] {
        archive.add_bytes(link, SYMLINK, format!("usr{link}").as_bytes())?;
    }
    archive.add_file("/init", PROGRAM, &root.join(&node_paths::STAGE2[1..]))?;
    // The kernel runs this when a driver asks for a further module.
    archive.add_bytes("/usr/sbin/modprobe", SYMLINK, b"/init")?;
    archive.add_libraries(root, libraries(root, node_paths::STAGE2)?)?;
    archive.add_bytes(node_paths::STAGE1_SETTINGS, FILE, &serde_json::to_vec(settings)?)?;
    archive.finish_with(root, files)
}

/// Writes an archive of drivers, to follow the core.
pub fn write_drivers(root: &Path, files: &BTreeSet<String>, out: &Path) -> Result<()> {
    compressed(out)?.finish_with(root, files)
}

/// Returns an archive of one file, for what the kernel reads before it can decompress anything.
pub fn uncompressed(path: &str, source: &Path) -> Result<Vec<u8>> {
    let mut archive = Archive::new(Vec::new());
    archive.add_file(path, FILE, source)?;
    archive.finish()
}

/// Writes an archive with BusyBox and those of its libraries that the core lacks.
pub fn write_shell(root: &Path, busybox: &Path, out: &Path) -> Result<()> {
    let borrowed = root.join("tmp/busybox");
    fs::copy(busybox, &borrowed)?;
    let needed = libraries(root, "/tmp/busybox");
    fs::remove_file(borrowed)?;
    let mut archive = compressed(out)?;
    archive.add_file("/usr/bin/busybox", PROGRAM, busybox)?;
    archive.add_libraries(root, &needed? - &libraries(root, node_paths::STAGE2)?)?;
    archive.finish_with(root, &BTreeSet::new())
}

/// Lists the shared libraries that a program in the image loads, each as its path and the file that
/// the path leads to.
fn libraries(root: &Path, program: &str) -> Result<BTreeSet<(String, String)>> {
    let listing = Tool::in_root(root, "ldd").arg(program).lines()?;
    let words = listing
        .iter()
        .filter(|line| line.starts_with('\t'))
        .flat_map(|line| line.split_whitespace());
    let paths: BTreeSet<&str> = words.filter(|word| word.starts_with('/')).collect();
    let targets = Tool::in_root(root, "realpath").args(&paths).lines()?;
    let paths = paths.into_iter().map(|path| format!("/usr{}", path.trim_start_matches("/usr")));
    Ok(paths.zip(targets).collect())
}

/// Writes stage 1, and after it a second archive with the root. The kernel unpacks both.
pub fn write_with_root(stage1: &Path, root: &Path, out: &mut File) -> Result<()> {
    io::copy(&mut File::open(stage1)?, out)?;
    // The kernel looks for an uncompressed archive only at multiples of four bytes.
    let length = out.stream_position()?;
    io::copy(&mut io::repeat(0).take(length.next_multiple_of(4) - length), out)?;
    let mut archive = Archive::new(out);
    archive.add_file(node_paths::STAGE1_ROOT, FILE, root)?;
    archive.finish().map(drop)
}
