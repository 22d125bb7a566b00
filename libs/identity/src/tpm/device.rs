//! The node's side: the commands to its TPM. None of them changes anything that the TPM stores.

use std::io::{Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::Hex;
use rigboot_formats::wire::{TpmCredential, TpmKeys};

use super::marshal::{Reader, sized};

/// A command's name and code.
type Command = (&'static str, u32);
const CREATE_PRIMARY: Command = ("CreatePrimary", 0x131);
const ACTIVATE_CREDENTIAL: Command = ("ActivateCredential", 0x147);
const POLICY_SECRET: Command = ("PolicySecret", 0x151);
const FLUSH_CONTEXT: Command = ("FlushContext", 0x165);
const START_AUTH_SESSION: Command = ("StartAuthSession", 0x176);

const NULL_HIERARCHY: u32 = 0x4000_0007;
const ENDORSEMENT_HIERARCHY: u32 = 0x4000_000b;
/// This stands in for a session, and authorises with the empty password.
const PASSWORD: u32 = 0x4000_0009;

const TAG_NO_SESSIONS: u16 = 0x8001;
const TAG_SESSIONS: u16 = 0x8002;
const HEADER_BYTES: usize = 10;
const MAX_RESPONSE_BYTES: usize = 4096;
/// `TPM_RC_YIELDED`, `TPM_RC_TESTING` and `TPM_RC_RETRY` ask for the same command again.
const BUSY: [u32; 3] = [0x908, 0x90a, 0x922];
const BUSY_PAUSE: Duration = Duration::from_millis(100);
const MAX_ATTEMPTS: usize = 50;

/// Template L-2 of the TCG's EK Credential Profile, up to its point. It gives the key that the
/// TPM's maker certifies. Nodes are bound to that key, so the template must never change.
#[rustfmt::skip]
const ENDORSEMENT_TEMPLATE: &[u8] = &[
    0x00, 0x23, 0x00, 0x0b, // An ECC key, named by SHA-256.
    0x00, 0x03, 0x00, 0xb2, // It is fixed to the TPM, restricted, and decrypts under a policy.
    0x00, 0x20, // The policy is PolicySecret of the endorsement hierarchy.
    0x83, 0x71, 0x97, 0x67, 0x44, 0x84, 0xb3, 0xf8, 0x1a, 0x90, 0xcc, 0x8d, 0x46, 0xa5, 0xd7, 0x24,
    0xfd, 0x52, 0xd7, 0x6e, 0x06, 0x52, 0x0b, 0x64, 0xf2, 0xa1, 0xda, 0x1b, 0x33, 0x14, 0x69, 0xaa,
    0x00, 0x06, 0x00, 0x80, 0x00, 0x43, // It protects with AES-128 in CFB mode.
    0x00, 0x10, 0x00, 0x03, 0x00, 0x10, // It has no scheme, the curve P-256, and no KDF.
];

/// A credential is always for some second key. This one signs nothing, and ends with the boot.
#[rustfmt::skip]
const ATTESTATION_TEMPLATE: &[u8] = &[
    0x00, 0x23, 0x00, 0x0b, // An ECC key, named by SHA-256.
    0x00, 0x05, 0x04, 0x72, // It is fixed to the TPM, restricted, signs, and is never locked out.
    0x00, 0x00, 0x00, 0x10, // It has no policy and no cipher.
    0x00, 0x18, 0x00, 0x0b, 0x00, 0x03, 0x00, 0x10, // It uses ECDSA with SHA-256 on P-256.
];

/// A TPM with both keys loaded. Dropping it unloads them.
pub struct Tpm<Device: Read + Write> {
    device: Device,
    /// The handles of the endorsement key and of the attestation key, in this order.
    loaded: Vec<u32>,
    keys: TpmKeys,
}

impl<Device: Read + Write> Tpm<Device> {
    pub fn open(device: Device) -> Result<Self> {
        let keys = TpmKeys { endorsement_key: Hex([0; 64]), attestation_key_name: Hex([0; 34]) };
        let mut tpm = Self { device, loaded: Vec::new(), keys };
        let endorsement = tpm.create_primary(ENDORSEMENT_HIERARCHY, ENDORSEMENT_TEMPLATE)?;
        let attestation = tpm.create_primary(NULL_HIERARCHY, ATTESTATION_TEMPLATE)?;
        tpm.keys = TpmKeys {
            endorsement_key: point_of(&endorsement, ENDORSEMENT_TEMPLATE)?,
            attestation_key_name: name_of(&attestation)?,
        };
        Ok(tpm)
    }

    pub fn keys(&self) -> TpmKeys {
        self.keys
    }

    /// Returns the secret in a credential that was made for [`Self::keys`].
    pub fn activate(&mut self, credential: &TpmCredential) -> Result<Hex<32>> {
        // The session has no salt, is a policy session, encrypts nothing, and hashes with SHA-256.
        let kind = [0x00, 0x00, 0x01, 0x00, 0x10, 0x00, 0x0b];
        let parameters = [&sized(&Hex::<32>::random()?.0), &kind[..]].concat();
        let answer = self.run(START_AUTH_SESSION, &[NULL_HIERARCHY; 2], &[], &parameters)?;
        let session = Reader(&answer).u32()?;
        let secret = self.activate_in(session, credential);
        self.flush(session);
        secret
    }

    fn activate_in(&mut self, session: u32, credential: &TpmCredential) -> Result<Hex<32>> {
        // The policy has no nonce, no command hash, no reference and no expiry.
        self.run(POLICY_SECRET, &[ENDORSEMENT_HIERARCHY, session], &[PASSWORD], &[0; 10])?;
        let keys = [self.loaded[1], self.loaded[0]];
        let parameters = [sized(&credential.blob.0), sized(&credential.encrypted_seed.0)].concat();
        let answer = self.run(ACTIVATE_CREDENTIAL, &keys, &[PASSWORD, session], &parameters)?;
        let mut answer = Reader(&answer);
        let _parameter_bytes = answer.u32()?;
        Ok(Hex(answer.sized()?.try_into().context("the secret has the wrong length")?))
    }

    /// Returns the parameters of the TPM's answer.
    fn create_primary(&mut self, hierarchy: u32, template: &[u8]) -> Result<Vec<u8>> {
        let public = [template, &sized(&[0; 32]), &sized(&[0; 32])].concat();
        // The key gets no password and no data, and its creation records no PCRs.
        let parameters = [sized(&[0; 4]), sized(&public), vec![0; 6]].concat();
        let answer = self.run(CREATE_PRIMARY, &[hierarchy], &[PASSWORD], &parameters)?;
        let mut answer = Reader(&answer);
        self.loaded.push(answer.u32()?);
        let length = answer.u32()?;
        Ok(answer.take(length.try_into()?)?.into())
    }

    /// A failure does no harm, since the kernel also unloads everything when the device is closed.
    fn flush(&mut self, handle: u32) {
        let _ = self.run(FLUSH_CONTEXT, &[], &[], &handle.to_be_bytes());
    }

    /// Returns what follows the header of the answer.
    fn run(
        &mut self,
        (name, code): Command,
        handles: &[u32],
        sessions: &[u32],
        parameters: &[u8],
    ) -> Result<Vec<u8>> {
        let command = encode(code, handles, sessions, parameters);
        for _ in 0..MAX_ATTEMPTS {
            let answer = self.exchange(&command).with_context(|| format!("TPM2_{name} failed"))?;
            let (header, body) = answer.split_at(HEADER_BYTES);
            match Reader(&header[6..]).u32()? {
                0 => return Ok(body.into()),
                status if BUSY.contains(&status) => std::thread::sleep(BUSY_PAUSE),
                status => bail!("TPM2_{name} failed with the response code {status:#x}"),
            }
        }
        bail!("TPM2_{name} failed, since the TPM stays busy")
    }

    /// The kernel gives the whole answer in one read, and a simulator's socket may take several.
    fn exchange(&mut self, command: &[u8]) -> Result<Vec<u8>> {
        self.device.write_all(command)?;
        let mut answer = vec![0; MAX_RESPONSE_BYTES];
        let mut filled = 0;
        while filled < HEADER_BYTES || filled < Reader(&answer[2..]).u32()?.try_into()? {
            let count = self.device.read(&mut answer[filled..])?;
            ensure!(count > 0, "the TPM's answer is cut short");
            filled += count;
        }
        answer.truncate(filled);
        Ok(answer)
    }
}

impl<Device: Read + Write> Drop for Tpm<Device> {
    fn drop(&mut self) {
        for handle in std::mem::take(&mut self.loaded) {
            self.flush(handle);
        }
    }
}

fn encode(code: u32, handles: &[u32], sessions: &[u32], parameters: &[u8]) -> Vec<u8> {
    let mut body = Vec::from_iter(handles.iter().flat_map(|handle| handle.to_be_bytes()));
    if !sessions.is_empty() {
        // Each session has no nonce, stays open after the command, and has no password or HMAC.
        let entry = |session: &u32| [&session.to_be_bytes()[..], &[0, 0, 1, 0, 0]].concat();
        let area = Vec::from_iter(sessions.iter().flat_map(entry));
        body.extend((area.len() as u32).to_be_bytes());
        body.extend(area);
    }
    body.extend(parameters);
    let tag = if sessions.is_empty() { TAG_NO_SESSIONS } else { TAG_SESSIONS };
    let length = (HEADER_BYTES + body.len()) as u32;
    [&tag.to_be_bytes()[..], &length.to_be_bytes(), &code.to_be_bytes(), &body].concat()
}

/// Finds the public point in the answer to `CreatePrimary`.
fn point_of(created: &[u8], template: &[u8]) -> Result<Hex<64>> {
    let mut public = Reader(Reader(created).sized()?);
    ensure!(public.take(template.len())? == template, "the TPM made another kind of key");
    let mut point = [0; 64];
    for place in point.chunks_mut(32) {
        // A TPM may leave out a coordinate's leading zeros.
        let coordinate = public.sized()?;
        let zeros = place.len().checked_sub(coordinate.len()).context("the key is too long")?;
        place[zeros..].copy_from_slice(coordinate);
    }
    Ok(Hex(point))
}

/// Finds the key's name in the answer to `CreatePrimary`.
fn name_of(created: &[u8]) -> Result<Hex<34>> {
    let mut answer = Reader(created);
    let _public_area = answer.sized()?;
    let _creation_data = answer.sized()?;
    let _creation_hash = answer.sized()?;
    let _ticket = (answer.take(6)?, answer.sized()?);
    Ok(Hex(answer.sized()?.try_into().context("the key's name has the wrong length")?))
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    /// A device that gives these answers, one to a read.
    struct Scripted(VecDeque<Vec<u8>>);

    impl Read for Scripted {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            self.0.pop_front().unwrap_or_default().as_slice().read(buffer)
        }
    }

    impl Write for Scripted {
        fn write(&mut self, command: &[u8]) -> std::io::Result<usize> {
            Ok(command.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    /// An answer has the same header as a command, with a status in place of the code.
    fn answer(status: u32, body: &[u8]) -> Vec<u8> {
        encode(status, &[], &[], body)
    }

    #[test]
    fn a_busy_tpm_is_asked_again_and_a_refusal_is_named() {
        let device = Scripted([answer(0x922, &[]), answer(0x185, &[])].into());
        let error = Tpm::open(device).err().unwrap();
        assert_eq!(error.to_string(), "TPM2_CreatePrimary failed with the response code 0x185");
    }

    #[test]
    fn a_short_coordinate_gets_its_leading_zeros_back() {
        let public = [ENDORSEMENT_TEMPLATE, &sized(&[7; 31]), &sized(&[8; 32])].concat();
        let point = point_of(&sized(&public), ENDORSEMENT_TEMPLATE).unwrap();
        assert_eq!(point.0[..], [&[0][..], &[7; 31], &[8; 32]].concat());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn junk_from_the_device_is_an_error(raw: Vec<u8>, body: Vec<u8>) {
            prop_assert!(Tpm::open(Scripted([raw].into())).is_err());
            let body = [&[0x80, 0, 0, 0][..], &(body.len() as u32).to_be_bytes(), &body].concat();
            prop_assert!(Tpm::open(Scripted(vec![answer(0, &body); 2].into())).is_err());
        }
    }
}
