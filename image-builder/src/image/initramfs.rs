//! Stage 1 as a cpio archive: the init, its libraries, the boot modules and a rescue shell.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cpio::newc;
use rigboot_formats::image::{ROOT_MODULES, Stage1Settings};
use rigboot_formats::node_paths;

use crate::compression;
use crate::tool::Tool;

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

pub fn write_stage1(
    root: &Path,
    mut settings: Stage1Settings,
    firmware: &BTreeSet<String>,
    busybox: &Path,
    out: &Path,
) -> Result<()> {
    let mut encoder = zstd::Encoder::new(File::create(out)?, 15)?;
    encoder.include_checksum(true)?;
    let mut archive = Archive::new(encoder);
    for directory in ["/dev", "/proc", "/sys", "/run", "/usr/bin", "/usr/sbin"] {
        archive.add_bytes(directory, DIRECTORY, b"")?;
    }
    for link in ["/bin", "/lib", "/lib64", "/sbin"] {
        archive.add_bytes(link, SYMLINK, format!("usr{link}").as_bytes())?;
    }
    archive.add_file("/init", PROGRAM, &root.join(&node_paths::STAGE2[1..]))?;
    // The kernel runs this when a driver asks for a further module.
    archive.add_bytes("/usr/sbin/modprobe", SYMLINK, b"/init")?;
    archive.add_file("/usr/bin/busybox", PROGRAM, busybox)?;
    for (path, source) in libraries(root, busybox)? {
        archive.add_file(&path, PROGRAM, &source)?;
    }
    for module in &mut settings.modules {
        let always_loaded = ROOT_MODULES.contains(&module.name.as_str());
        for path in &mut module.files {
            let source = root.join(&path[1..]);
            // Every boot loads these, and the archive's zstd unpacks faster than their xz.
            if let Some(plain) = path.strip_suffix(".xz").filter(|_| always_loaded) {
                let mut bytes = Vec::new();
                compression::open(&source)?.read_to_end(&mut bytes)?;
                archive.add_bytes(plain, FILE, &bytes)?;
                path.truncate(plain.len());
            } else {
                archive.add_file(path, FILE, &source)?;
            }
        }
    }
    for path in firmware {
        archive.add_file(path, FILE, &root.join(&path[1..]))?;
    }
    archive.add_bytes(node_paths::STAGE1_SETTINGS, FILE, &serde_json::to_vec(&settings)?)?;
    archive.finish()?.finish()?;
    Ok(())
}

/// The image's shared libraries that the init and BusyBox load: each one's path, and its file.
fn libraries(root: &Path, busybox: &Path) -> Result<Vec<(String, PathBuf)>> {
    let borrowed = root.join("tmp/busybox");
    fs::copy(busybox, &borrowed)?;
    let listing = Tool::in_root(root, "ldd").args([node_paths::STAGE2, "/tmp/busybox"]).lines();
    fs::remove_file(borrowed)?;
    let listing = listing?;
    let words = listing
        .iter()
        .filter(|line| line.starts_with('\t'))
        .flat_map(|line| line.split_whitespace());
    let paths: BTreeSet<&str> = words.filter(|word| word.starts_with('/')).collect();
    let targets = Tool::in_root(root, "realpath").args(&paths).lines()?;
    let pair = |(path, target): (&str, String)| {
        (
            format!("/usr{}", path.trim_start_matches("/usr")),
            root.join(target.trim_start_matches('/')),
        )
    };
    Ok(paths.into_iter().zip(targets).map(pair).collect())
}

/// Stage 1, and after it a second archive with the root. The kernel unpacks both.
pub fn write_with_root(stage1: &Path, root: &Path, out: &mut File) -> Result<()> {
    io::copy(&mut File::open(stage1)?, out)?;
    // The kernel looks for an uncompressed archive only at multiples of four bytes.
    let length = out.stream_position()?;
    io::copy(&mut io::repeat(0).take(length.next_multiple_of(4) - length), out)?;
    let mut archive = Archive::new(out);
    archive.add_file(node_paths::STAGE1_ROOT, FILE, root)?;
    archive.finish().map(drop)
}
