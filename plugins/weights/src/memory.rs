//! Memory that the network reads or writes, unseen by the borrow checker.

#![allow(unsafe_code)]

use std::any::Any;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use memmap2::{Advice, Mmap, MmapMut, MmapOptions, MmapRaw, UncheckedAdvice};

const CHUNK_BYTES: usize = 2 << 20;
/// A file is synced in steps of this size, so that a slow disk can be told from one that hangs.
const SYNC_STEP_BYTES: usize = 64 << 20;

/// Writable bytes that stay in place for as long as any clone of this lives.
#[derive(Clone)]
pub struct Memory {
    address: usize,
    length: usize,
    owner: Arc<dyn Any + Send + Sync>,
}

impl Memory {
    /// # Safety
    /// While `owner` lives, the bytes must be mapped and writable, and Rust code may refer to them
    /// only while no version is being written to them.
    pub unsafe fn foreign(
        address: usize,
        length: usize,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { address, length, owner }
    }

    fn mapped(map: Arc<MmapRaw>) -> Self {
        Self { address: map.as_mut_ptr() as usize, length: map.len(), owner: map }
    }

    pub fn zeroed(length: usize) -> Result<Self> {
        Ok(Self::mapped(Arc::new(MmapMut::map_anon(length)?.into())))
    }

    pub fn part(&self, range: Range<usize>) -> Result<Self> {
        anyhow::ensure!(range.start <= range.end && range.end <= self.length, "it has shrunk");
        let address = self.address + range.start;
        Ok(Self { address, length: range.len(), owner: self.owner.clone() })
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn length(&self) -> usize {
        self.length
    }

    fn pointer_to(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= self.length && length <= self.length - offset);
        (self.address + offset) as *mut u8
    }

    /// Fills `out` with the bytes from `offset` on.
    pub fn read(&self, offset: usize, out: &mut [u8]) {
        // SAFETY: the bytes lie in this memory, to which no reference exists while a version arrives.
        // If the network changes them meanwhile, the copy fails its check.
        unsafe { self.pointer_to(offset, out.len()).copy_to(out.as_mut_ptr(), out.len()) }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the bytes lie in this memory, to which no reference exists while a version arrives.
        // The schedule gives each byte to one batch, and so to one thread.
        unsafe { self.pointer_to(offset, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// Copies all of `source` to the start of this memory.
    pub fn copy_from(&self, source: &Self) {
        // SAFETY: both ranges are mapped, and no reference to them exists while a version arrives.
        unsafe {
            self.pointer_to(0, source.length).copy_from(source.address as *const u8, source.length)
        }
    }
}

/// Memory that takes room only from when it is written until it has been used.
///
/// It comes and goes in chunks of one huge page, because faults on small pages would cost more than
/// the network's own copy.
pub struct SparseMemory {
    map: Arc<MmapRaw>,
    all: Memory,
    /// The bytes of each chunk that have been used since it was last given back.
    used: Vec<AtomicUsize>,
}

impl SparseMemory {
    pub fn new(length: usize) -> Result<Self> {
        let map = MmapOptions::new().len(length).no_reserve_swap().map_anon()?;
        // This fails on a kernel without huge pages, and small ones then serve.
        let _ = map.advise(Advice::HugePage);
        let map = Arc::new(MmapRaw::from(map));
        let used = (0..length / CHUNK_BYTES + 2).map(|_| AtomicUsize::new(0)).collect();
        Ok(Self { all: Memory::mapped(map.clone()), map, used })
    }

    pub fn all(&self) -> &Memory {
        &self.all
    }

    /// Notes that a range has been used. A chunk is given back once each of its bytes has been, and
    /// then reads as zeros.
    pub fn release(&self, range: Range<usize>) {
        assert!(range.end <= self.all.length);
        // Chunks begin at multiples of their size, and the mapping may not.
        let skew = self.all.address % CHUNK_BYTES;
        for chunk in (skew + range.start) / CHUNK_BYTES..(skew + range.end).div_ceil(CHUNK_BYTES) {
            let start = (chunk * CHUNK_BYTES).saturating_sub(skew);
            let end = ((chunk + 1) * CHUNK_BYTES - skew).min(self.all.length);
            let bytes = range.end.min(end) - range.start.max(start);
            if self.used[chunk].fetch_add(bytes, Ordering::AcqRel) + bytes == end - start {
                self.used[chunk].store(0, Ordering::Release);
                // SAFETY: the pages lie in our own mapping, to which no reference is ever made.
                let _ = unsafe {
                    self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, end - start)
                };
            }
        }
    }
}

/// A file that is mapped so that writes go to the file itself.
pub struct MappedFile {
    pub file: File,
    map: Arc<MmapRaw>,
}

impl MappedFile {
    pub fn new(file: File) -> Result<Self> {
        Ok(Self { map: Arc::new(MmapRaw::map_raw(&file)?), file })
    }

    pub fn memory(&self) -> Memory {
        Memory::mapped(self.map.clone())
    }

    /// Returns once the file is on its disk. An error from `progress` ends the work.
    pub fn sync(&self, progress: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        for start in (0..self.map.len()).step_by(SYNC_STEP_BYTES) {
            self.map.flush_range(start, SYNC_STEP_BYTES.min(self.map.len() - start))?;
            progress()?;
        }
        Ok(self.file.sync_all()?)
    }
}

/// Slots that this process fills and the network then reads.
pub struct Staging {
    memory: Memory,
    slot_bytes: usize,
}

impl Staging {
    pub fn new(slots: usize, slot_bytes: usize) -> Result<Self> {
        let memory = Memory::zeroed(slots * slot_bytes).context("no memory for staging")?;
        Ok(Self { memory, slot_bytes })
    }

    /// This memory is only for registering as a source of writes.
    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }

    pub fn offset_of(&self, slot: usize) -> usize {
        slot * self.slot_bytes
    }

    pub fn slot(&mut self, slot: usize) -> &mut [u8] {
        assert!(self.offset_of(slot + 1) <= self.memory.length);
        let start = (self.memory.address + self.offset_of(slot)) as *mut u8;
        // SAFETY: the slot lies in our own mapping, to which only this makes references, and the
        // network never writes to it.
        unsafe { std::slice::from_raw_parts_mut(start, self.slot_bytes) }
    }
}

pub fn map_to_read(file: &File) -> Result<Mmap> {
    // SAFETY: the manual says that a file must not change while it is being sent. No length or
    // offset is read from the mapping after the header has been parsed and checked.
    Ok(unsafe { Mmap::map(file) }?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sparse_memory_is_given_back_whole_but_never_before_it_is_used() {
        const PART_BYTES: usize = 300_001;
        let mut random = fastrand::Rng::with_seed(1);
        let mut starts = Vec::from_iter((0..20).map(|part| part * PART_BYTES));
        let memory = SparseMemory::new(starts.len() * PART_BYTES).unwrap();
        let holds = |start, value| {
            let mut part = vec![9; PART_BYTES];
            memory.all().read(start, &mut part);
            part == [value; PART_BYTES]
        };
        for value in 1..4 {
            memory.all().write(0, &vec![value; memory.all().length()]);
            random.shuffle(&mut starts);
            for &start in &starts {
                assert!(holds(start, value));
                memory.release(start..start + PART_BYTES);
            }
            assert!(starts.iter().all(|&start| holds(start, 0)));
        }
    }
}
