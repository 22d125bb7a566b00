//! Seals each batch with a tag, by which its receiver knows that it has arrived unchanged.
//!
//! On `tcp` a batch is encrypted with AES-256-GCM. The other providers are faster than a cipher, so
//! there the tag is an XXH3 checksum. Either way the tag depends on the batch's place in the job, and
//! so what an earlier version left in memory never passes for the present one.

use anyhow::{Result, anyhow};
use rigboot_formats::Hex;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use twox_hash::XxHash3_128;

use crate::fabric::Provider;

pub const TAG_BYTES: usize = 16;

/// The coordinator draws this for each job, and sends it over the encrypted control connections.
pub type JobSecret = Hex<32>;

/// Names one batch of a job.
#[derive(Clone, Copy, Debug)]
pub struct BatchId {
    pub version: u64,
    pub sender: usize,
    pub receiver: usize,
    /// The batch's place among those from this sender to this receiver.
    pub number: usize,
}

#[derive(Clone, Copy)]
pub struct Sealer {
    secret: JobSecret,
    is_encrypted: bool,
}

impl Sealer {
    pub fn new(secret: JobSecret, provider: Provider) -> Self {
        Self { secret, is_encrypted: provider.is_encrypted() }
    }

    /// Each batch has a key of its own, so one nonce serves for all.
    fn key(&self, BatchId { version, sender, receiver, number }: BatchId) -> [u8; 32] {
        let place = [version, sender as u64, receiver as u64, number as u64].map(u64::to_le_bytes);
        blake3::keyed_hash(&self.secret.0, place.as_flattened()).into()
    }

    fn cipher(&self, id: BatchId) -> Option<(LessSafeKey, Nonce)> {
        let key = UnboundKey::new(&AES_256_GCM, &self.key(id)).ok()?;
        Some((LessSafeKey::new(key), Nonce::assume_unique_for_key([0; 12])))
    }

    fn checksum(&self, id: BatchId, values: &[u8]) -> [u8; TAG_BYTES] {
        let seed = u64::from_le_bytes(self.key(id).as_chunks().0[0]);
        XxHash3_128::oneshot_with_seed(seed, values).to_le_bytes()
    }

    /// `batch` holds the values, followed by room for the tag.
    pub fn seal(&self, id: BatchId, batch: &mut [u8]) -> Result<()> {
        let (values, tag) = batch.split_at_mut(batch.len() - TAG_BYTES);
        if !self.is_encrypted {
            tag.copy_from_slice(&self.checksum(id, values));
            return Ok(());
        }
        let sealed = (self.cipher(id)).and_then(|(key, nonce)| {
            key.seal_in_place_separate_tag(nonce, Aad::empty(), values).ok()
        });
        tag.copy_from_slice(sealed.ok_or_else(|| anyhow!("cannot encrypt a batch"))?.as_ref());
        Ok(())
    }

    /// Returns the values, unless the batch differs from the one that was sealed.
    pub fn open<'a>(&self, id: BatchId, batch: &'a mut [u8]) -> Option<&'a [u8]> {
        if !self.is_encrypted {
            let (values, tag) = batch.split_last_chunk()?;
            return (self.checksum(id, values) == *tag).then_some(values);
        }
        let (key, nonce) = self.cipher(id)?;
        Some(key.open_in_place(nonce, Aad::empty(), batch).ok()?)
    }
}
