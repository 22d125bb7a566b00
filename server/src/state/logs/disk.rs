//! Logs on disk, as `logs/MAC/BOOT.SEGMENT`. The start and the end of a boot's log are kept.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rigboot_formats::Mac;

use super::strangers::StrangerLogs;
use crate::model::boot::BootNumber;

const SEGMENT_BYTES: u64 = 128 << 10;
/// The first segment is kept as well.
const LAST_SEGMENTS_KEPT: u64 = 2;
const BOOTS_KEPT: usize = 3;

fn directory(top: &Path, mac: Mac) -> PathBuf {
    top.join(mac.dashed())
}

fn segment_path(top: &Path, mac: Mac, (boot, segment): (BootNumber, u64)) -> PathBuf {
    directory(top, mac).join(format!("{boot}.{segment}"))
}

fn segments(top: &Path, mac: Mac) -> BTreeSet<(BootNumber, u64)> {
    let parse = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let (boot, segment) = name.split_once('.')?;
        Some((boot.parse().ok()?, segment.parse().ok()?))
    };
    fs::read_dir(directory(top, mac)).into_iter().flatten().flatten().filter_map(parse).collect()
}

pub struct LogWriter {
    top: PathBuf,
    /// This holds the segment that each node last wrote to.
    open: HashMap<Mac, (BootNumber, u64)>,
    is_stranger: Box<dyn Fn(Mac) -> bool + Send>,
    strangers: StrangerLogs,
}

impl LogWriter {
    pub fn new(top: PathBuf, is_stranger: impl Fn(Mac) -> bool + Send + 'static) -> Self {
        Self {
            top,
            open: HashMap::new(),
            is_stranger: Box::new(is_stranger),
            strangers: StrangerLogs::default(),
        }
    }

    /// Counts the logs that strangers left before the head started.
    pub fn count_strangers(&mut self) {
        for folder in fs::read_dir(&self.top).into_iter().flatten().flatten() {
            let mac = folder.file_name().to_string_lossy().parse::<Mac>();
            if let Some(mac) = mac.ok().filter(|&mac| (self.is_stranger)(mac)) {
                let files = fs::read_dir(folder.path()).into_iter().flatten().flatten();
                self.count(
                    mac,
                    files.flat_map(|file| file.metadata()).map(|file| file.len()).sum(),
                );
            }
        }
    }

    fn count(&mut self, mac: Mac, bytes: u64) {
        if !(self.is_stranger)(mac) {
            self.strangers.remove(mac);
            return;
        }
        for oldest in self.strangers.add(mac, bytes) {
            if (self.is_stranger)(oldest) {
                self.forget(oldest);
            }
        }
    }

    pub fn append(&mut self, mac: Mac, boot: BootNumber, text: &str) -> io::Result<()> {
        let segment = match self.open.get(&mac) {
            Some(&(open_boot, segment)) if open_boot == boot => segment,
            _ => self.begin(mac, boot)?,
        };
        let mut file = File::options().create(true).append(true).open(segment_path(
            &self.top,
            mac,
            (boot, segment),
        ))?;
        file.write_all(text.as_bytes())?;
        let full = file.metadata()?.len() >= SEGMENT_BYTES;
        self.open.insert(mac, (boot, segment + u64::from(full)));
        if segment > LAST_SEGMENTS_KEPT {
            let _ =
                fs::remove_file(segment_path(&self.top, mac, (boot, segment - LAST_SEGMENTS_KEPT)));
        }
        self.count(mac, text.len() as u64);
        Ok(())
    }

    /// Drops the oldest boots, and finds where this one left off.
    fn begin(&self, mac: Mac, boot: BootNumber) -> io::Result<u64> {
        fs::create_dir_all(directory(&self.top, mac))?;
        let existing = segments(&self.top, mac);
        let others = BTreeSet::from_iter(
            existing.iter().map(|(other, _)| *other).filter(|other| *other != boot),
        );
        let stale = Vec::from_iter(others.into_iter().rev().skip(BOOTS_KEPT - 1));
        for &name in existing.iter().filter(|(other, _)| stale.contains(other)) {
            fs::remove_file(segment_path(&self.top, mac, name))?;
        }
        Ok(existing.range((boot, 0)..=(boot, u64::MAX)).last().map_or(0, |(_, segment)| *segment))
    }

    pub fn forget(&mut self, mac: Mac) {
        self.open.remove(&mac);
        self.strangers.remove(mac);
        let _ = fs::remove_dir_all(directory(&self.top, mac));
    }
}

/// Returns the whole lines from `offset` on, and the offset after them.
pub fn read(top: &Path, mac: Mac, boot: BootNumber, offset: u64) -> (String, u64) {
    let mut text = String::new();
    // An offset holds the segment's number in its upper half, and a place in it in the lower.
    let mut at = (offset >> 32, offset as u32 as usize);
    for &(_, segment) in segments(top, mac).range((boot, at.0)..=(boot, u64::MAX)) {
        let Ok(bytes) = fs::read(segment_path(top, mac, (boot, segment))) else { continue };
        if segment > at.0 + 1 {
            text.push_str("[lines between these are no longer kept]\n");
        }
        let end = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        text.push_str(&String::from_utf8_lossy(
            bytes.get(if segment == at.0 { at.1 } else { 0 }..end).unwrap_or_default(),
        ));
        at = (segment, end);
    }
    (text, at.0 << 32 | at.1 as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chatty_node_keeps_its_first_and_last_lines_within_bounds_and_a_follower_misses_none() {
        let top = tempfile::tempdir().unwrap();
        let mac = Mac([2; 6]);
        let mut offset = 0;
        for boot in 1..=5 {
            let mut writer = LogWriter::new(top.path().into(), |_| false);
            for number in 0..100 {
                let line = format!("{number:<9999}\n");
                writer.append(mac, boot, &line).unwrap();
                if boot == 5 {
                    let (text, next) = read(top.path(), mac, boot, offset);
                    assert!(text == line, "line {number}");
                    offset = next;
                }
            }
        }
        assert_eq!(segments(top.path(), mac).len(), 9);
        let (text, _) = read(top.path(), mac, 3, 0);
        let lines = Vec::from_iter(text.lines().map(str::trim));
        assert_eq!((lines[0], lines[lines.len() - 1]), ("0", "99"));
        assert!(text.contains("no longer kept") && read(top.path(), mac, 2, 0).0.is_empty());
    }
}
