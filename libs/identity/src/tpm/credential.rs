//! The head's side: `TPM2_MakeCredential` in software, for a P-256 key with SHA-256 and AES-128.

use aes::Aes128;
use anyhow::{Result, anyhow};
use cfb_mode::cipher::KeyIvInit;
use rigboot_formats::Hex;
use rigboot_formats::wire::{TpmCredential, TpmKeys};
use ring::agreement::{self, ECDH_P256, EphemeralPrivateKey, UnparsedPublicKey};
use ring::rand::SystemRandom;
use ring::{digest, hmac};

use super::marshal::sized;

/// SEC 1 puts this byte before a point's two coordinates.
const UNCOMPRESSED: u8 = 4;
/// Both key derivations count their blocks from 1, and one block is enough here.
const FIRST_BLOCK: [u8; 4] = 1_u32.to_be_bytes();

/// Encrypts `secret` so that only the TPM that holds both of the keys can decrypt it.
pub fn make_credential(keys: &TpmKeys, secret: Hex<32>) -> Result<TpmCredential> {
    let (point, seed) = share_seed(&keys.endorsement_key.0)
        .map_err(|_| anyhow!("the endorsement key is no point of the curve P-256"))?;
    let seed = hmac::Key::new(hmac::HMAC_SHA256, seed.as_ref());
    let name = &keys.attestation_key_name.0;

    let mut encrypted = sized(&secret.0);
    let storage_key = kdf_a(&seed, b"STORAGE\0", name, 128);
    cfb_mode::Encryptor::<Aes128>::new_from_slices(&storage_key.as_ref()[..16], &[0; 16])
        .map_err(|_| anyhow!("AES refuses its key"))?
        .encrypt(&mut encrypted);

    let integrity_key = kdf_a(&seed, b"INTEGRITY\0", &[], 256);
    let integrity_key = hmac::Key::new(hmac::HMAC_SHA256, integrity_key.as_ref());
    let integrity = hmac::sign(&integrity_key, &[&encrypted[..], name].concat());

    let (x, y) = point.as_ref()[1..].split_at(32);
    Ok(TpmCredential {
        blob: Hex([sized(integrity.as_ref()), encrypted].concat().as_slice().try_into()?),
        encrypted_seed: Hex([sized(x), sized(y)].concat().as_slice().try_into()?),
    })
}

/// Returns a fresh public point, and the seed that the TPM will derive from it by ECDH and KDFe.
fn share_seed(
    endorsement_key: &[u8; 64],
) -> Result<(agreement::PublicKey, digest::Digest), ring::error::Unspecified> {
    let own = EphemeralPrivateKey::generate(&ECDH_P256, &SystemRandom::new())?;
    let point = own.compute_public_key()?;
    let peer = UnparsedPublicKey::new(&ECDH_P256, [&[UNCOMPRESSED][..], endorsement_key].concat());
    let seed = agreement::agree_ephemeral(own, &peer, |shared| {
        let (own_x, peer_x) = (&point.as_ref()[1..33], &endorsement_key[..32]);
        let input = [&FIRST_BLOCK[..], shared, b"IDENTITY\0", own_x, peer_x].concat();
        digest::digest(&digest::SHA256, &input)
    })?;
    Ok((point, seed))
}

/// The key is the first `bits` of the result.
fn kdf_a(seed: &hmac::Key, label: &[u8], context: &[u8], bits: u32) -> hmac::Tag {
    hmac::sign(seed, &[&FIRST_BLOCK, label, context, &bits.to_be_bytes()].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_is_not_on_the_curve_is_refused() {
        let keys = TpmKeys { endorsement_key: Hex([1; 64]), attestation_key_name: Hex([0; 34]) };
        let error = make_credential(&keys, Hex([0; 32])).err().unwrap();
        assert!(error.to_string().contains("no point of the curve"));
    }
}
