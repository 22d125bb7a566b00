//! Memory straight from the kernel. A page costs nothing until it is touched, and goes back as
//! soon as it is dropped.

#![allow(unsafe_code)]

use std::sync::atomic::AtomicU32;

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut};
use rigboot_formats::megabytes;

pub fn zeroed(bytes: usize) -> Result<MmapMut> {
    let pages = MmapMut::map_anon(bytes)
        .with_context(|| format!("cannot allocate {}", megabytes(bytes as u64)))?;
    // Tables are read at random, which is slow with small pages. A refusal of huge pages only costs
    // speed.
    let _ = pages.advise(Advice::HugePage);
    Ok(pages)
}

/// Lets several threads write to interleaved places in `words`.
pub fn shared(words: &mut [u32]) -> &[AtomicU32] {
    const { assert!(align_of::<AtomicU32>() == align_of::<u32>()) };
    // SAFETY: the types have one size and alignment, and the exclusive borrow lasts as long as the
    // result, so that nothing reaches these words but through it.
    unsafe { std::slice::from_raw_parts(words.as_mut_ptr().cast(), words.len()) }
}
