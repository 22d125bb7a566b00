//! Memory that the network reads or writes, unseen by the borrow checker.

#![allow(unsafe_code)]

use std::any::Any;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use memmap2::{Mmap, MmapMut, MmapRaw};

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

    fn mapped(map: MmapRaw) -> Self {
        Self { address: map.as_mut_ptr() as usize, length: map.len(), owner: Arc::new(map) }
    }

    pub fn zeroed(length: usize) -> Result<Self> {
        Ok(Self::mapped(MmapMut::map_anon(length)?.into()))
    }

    /// Maps a file so that writes go to the file itself.
    pub fn of_file(file: &File) -> Result<Self> {
        Ok(Self::mapped(MmapRaw::map_raw(file)?))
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
