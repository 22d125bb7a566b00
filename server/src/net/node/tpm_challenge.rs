//! Challenges a booting node's TPM. The secret in a challenge derives from a key of the head's, so
//! nothing is stored, and a challenge outlasts a restart.

use anyhow::{Result, ensure};
use rigboot_formats::wire::{TpmAnswer, TpmChallenge, TpmKeys};
use rigboot_formats::{BootId, Hex};
use rigboot_identity::tpm::make_credential;

/// Someone who was root on a node can keep an answer, and must not be able to use it later.
const ANSWER_TIME_MS: u64 = 5 * 60 * 1000;

pub struct TpmChallenger {
    pub key: [u8; 32],
}

impl TpmChallenger {
    fn secret(&self, boot: BootId, endorsement_key: Hex<64>, issued_ms: u64) -> blake3::Hash {
        let input = [&boot.0[..], &endorsement_key.0, &issued_ms.to_le_bytes()].concat();
        blake3::keyed_hash(&self.key, &input)
    }

    pub fn challenge(&self, boot: BootId, keys: &TpmKeys, now_ms: u64) -> Result<TpmChallenge> {
        let secret = self.secret(boot, keys.endorsement_key, now_ms);
        Ok(TpmChallenge { credential: make_credential(keys, secret.into())?, issued_ms: now_ms })
    }

    pub fn check(&self, boot: BootId, answer: &TpmAnswer, now_ms: u64) -> Result<()> {
        // BLAKE3's hashes are compared in constant time.
        ensure!(
            self.secret(boot, answer.endorsement_key, answer.issued_ms) == answer.secret.0,
            "the machine has not proved that it holds the TPM that it names"
        );
        ensure!(now_ms.abs_diff(answer.issued_ms) <= ANSWER_TIME_MS, "the TPM's answer is too old");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_holds_for_one_boot_one_key_and_five_minutes() {
        let challenger = TpmChallenger { key: [1; 32] };
        let (boot, endorsement_key, issued_ms) = (Hex([2; 16]), Hex([3; 64]), 1000);
        let secret = challenger.secret(boot, endorsement_key, issued_ms).into();
        let answer = TpmAnswer { endorsement_key, issued_ms, secret };
        challenger.check(boot, &answer, issued_ms + ANSWER_TIME_MS).unwrap();

        let late_ms = issued_ms + ANSWER_TIME_MS + 1;
        for (boot, answer, now_ms) in [
            (boot, answer, late_ms),
            (boot, TpmAnswer { issued_ms: late_ms, ..answer }, late_ms),
            (Hex([9; 16]), answer, issued_ms),
            (boot, TpmAnswer { endorsement_key: Hex([9; 64]), ..answer }, issued_ms),
        ] {
            assert!(challenger.check(boot, &answer, now_ms).is_err());
        }
    }
}
