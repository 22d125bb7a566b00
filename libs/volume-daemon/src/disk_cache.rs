//! Keeps pieces on the node's scratch disk, where they outlast a reboot.
//!
//! Each version is one sparse file, with each piece at the place of its number. There is no index
//! to lose: a piece counts only if it has the right hash, so a hole, a torn write and a damaged
//! block are all just misses. A slow or failed disk makes misses too, and never holds up a reader.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use rigboot_formats::Hash;
use rigboot_team::storage::DiskCacheSettings;
use rigboot_volumes::index::{PIECE_BYTES, Piece};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use crate::cache::PieceKey;

const QUEUED_WRITES: usize = 1024;
const PARALLEL_READS: usize = 8;
/// If a read takes longer than this, the disk is left alone for [`REST_TIME`].
const READ_TIME: Duration = Duration::from_secs(10);
const REST_TIME: Duration = Duration::from_secs(300);
/// A version that was used this recently makes no room for another. Two versions that are read in
/// turn would otherwise keep displacing each other.
const BUSY_TIME: Duration = Duration::from_secs(600);
/// A file's time of last use is kept this exactly.
const USE_PRECISION: Duration = Duration::from_secs(60);

enum Order {
    Use(Option<DiskCacheSettings>),
    Keep(PieceKey, Bytes),
}

pub struct DiskCache {
    settings: Mutex<Option<DiskCacheSettings>>,
    rests_until: Mutex<Instant>,
    reads: Arc<Semaphore>,
    writer: mpsc::SyncSender<Order>,
}

fn offset_of(piece: Piece) -> u64 {
    u64::from(piece) * PIECE_BYTES as u64
}

impl DiskCache {
    pub fn start() -> Self {
        let (writer, orders) = mpsc::sync_channel(QUEUED_WRITES);
        std::thread::spawn(move || {
            let mut folder = None;
            for order in orders {
                match (order, &mut folder) {
                    (Order::Use(settings), _) => folder = settings.map(Folder::open),
                    // A piece that could not be written is fetched again.
                    (Order::Keep(key, bytes), Some(folder)) => drop(folder.keep(key, &bytes)),
                    (Order::Keep(..), None) => {}
                }
            }
        });
        Self {
            settings: Mutex::default(),
            rests_until: Mutex::new(Instant::now()),
            reads: Arc::new(Semaphore::new(PARALLEL_READS)),
            writer,
        }
    }

    /// Call this again and again, since a writer that is busy does not hear it.
    pub fn configure(&self, wanted: Option<DiskCacheSettings>) {
        let mut settings = self.settings.lock();
        if *settings != wanted && self.writer.try_send(Order::Use(wanted.clone())).is_ok() {
            *settings = wanted;
        }
    }

    /// Returns the piece only if it has the `expected` hash.
    pub async fn get(&self, key: PieceKey, length: usize, expected: Hash) -> Option<Bytes> {
        let path = self.settings.lock().as_ref()?.folder.join(key.0.to_string());
        if Instant::now() < *self.rests_until.lock() {
            return None;
        }
        let read = async {
            let turn = self.reads.clone().acquire_owned().await.ok()?;
            let read = move || {
                let _turn = turn;
                read_piece(&path, key.1, length).ok().filter(|bytes| Hash::of(bytes) == expected)
            };
            tokio::task::spawn_blocking(read).await.ok()?
        };
        let outcome = timeout(READ_TIME, read).await;
        if outcome.is_err() {
            *self.rests_until.lock() = Instant::now() + REST_TIME;
        }
        outcome.ok()?.map(Bytes::from)
    }

    pub fn keep(&self, key: PieceKey, piece: &Bytes) {
        if self.settings.lock().is_some() {
            let _ = self.writer.try_send(Order::Keep(key, piece.clone()));
        }
    }
}

/// A file's time of change is its time of last use.
fn read_piece(path: &Path, piece: Piece, length: usize) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    if file.metadata()?.modified()?.elapsed().is_ok_and(|idle| idle > USE_PRECISION) {
        let _ = file.set_modified(SystemTime::now());
    }
    let mut bytes = vec![0; length];
    file.read_exact_at(&mut bytes, offset_of(piece)).map(|()| bytes)
}

struct Folder {
    settings: DiskCacheSettings,
    /// This has the bytes that each file takes on the disk.
    sizes: HashMap<PathBuf, u64>,
}

fn size_of(file: &fs::Metadata) -> u64 {
    file.blocks() * 512
}

impl Folder {
    fn open(settings: DiskCacheSettings) -> Self {
        let entries = fs::read_dir(&settings.folder).into_iter().flatten().flatten();
        let sizes = entries.filter_map(|file| Some((file.path(), size_of(&file.metadata().ok()?))));
        let mut folder = Self { settings, sizes: sizes.collect() };
        folder.make_room(0, |_, _| true);
        folder
    }

    /// A version that is larger than the cache keeps the pieces that came first.
    fn keep(&mut self, (version, piece): PieceKey, bytes: &[u8]) -> io::Result<()> {
        let path = self.settings.folder.join(version.to_string());
        let is_idle = |used: SystemTime| used.elapsed().map_or(true, |idle| idle > BUSY_TIME);
        if self.make_room(PIECE_BYTES as u64, |other, used| other != path && is_idle(used)) {
            let file =
                File::options().write(true).create(true).truncate(false).mode(0o600).open(&path)?;
            file.write_all_at(bytes, offset_of(piece))?;
            self.sizes.insert(path, size_of(&file.metadata()?));
        }
        Ok(())
    }

    /// Removes the files that were used longest ago, and returns whether that was enough.
    fn make_room(&mut self, bytes: u64, may_go: impl Fn(&Path, SystemTime) -> bool) -> bool {
        while self.sizes.values().sum::<u64>() + bytes > self.settings.max_bytes {
            let last_use = |path: &PathBuf| {
                fs::metadata(path)
                    .and_then(|file| file.modified())
                    .unwrap_or(SystemTime::UNIX_EPOCH)
            };
            let files = self.sizes.keys().map(|path| (last_use(path), path));
            let Some((_, oldest)) = files.filter(|(used, path)| may_go(path, *used)).min() else {
                return false;
            };
            let _ = fs::remove_file(oldest);
            self.sizes.remove(&oldest.clone());
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_drops_only_an_idle_version_and_a_smaller_one_drops_any() {
        let disk = tempfile::tempdir().unwrap();
        let settings = |pieces| DiskCacheSettings {
            folder: disk.path().into(),
            max_bytes: offset_of(pieces) + PIECE_BYTES as u64 / 2,
        };
        let [old, new] = [b"old", b"new"].map(|name| Hash::of(name));
        let path = |version: Hash| disk.path().join(version.to_string());
        let piece = vec![7; PIECE_BYTES];
        let has = |version, number| {
            read_piece(&path(version), number, PIECE_BYTES).is_ok_and(|bytes| bytes == piece)
        };

        let mut folder = Folder::open(settings(2));
        for key in [(old, 5), (new, 0), (new, 1)] {
            folder.keep(key, &piece).unwrap();
        }
        assert!(has(old, 5) && has(new, 0) && !has(new, 1) && !has(old, 4));

        File::open(path(old)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        (1..3).for_each(|number| folder.keep((new, number), &piece).unwrap());
        assert!(!has(old, 5) && has(new, 1) && !has(new, 2));

        Folder::open(settings(1));
        assert!(!has(new, 0));
    }
}
