//! The head's two keys, which it makes on its first start.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use ed25519_dalek::SigningKey;
use rigboot_delivery::{files, pinned_tls};
use rigboot_formats::signature::PublicKey;
use rigboot_formats::{DataDir, Hash, Hex};
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::TlsAcceptor;

pub struct Keys {
    pub signing: SigningKey,
    pub tls: TlsAcceptor,
    pub tls_pin: Hash,
}

/// Returns `None` if the bytes are no such key.
pub fn parse_signing_key(bytes: &[u8]) -> Option<SigningKey> {
    bytes.try_into().ok().map(SigningKey::from_bytes)
}

pub fn parse_tls_key(bytes: &[u8]) -> Option<rcgen::KeyPair> {
    rcgen::KeyPair::try_from(bytes).ok()
}

pub fn public_key_of(key: &SigningKey) -> PublicKey {
    Hex(key.verifying_key().to_bytes())
}

pub fn new_signing_key() -> Result<Vec<u8>> {
    Ok(Hex::<32>::random()?.0.into())
}

pub fn new_tls_key() -> Result<Vec<u8>> {
    Ok(rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519)?.serialize_der())
}

fn read_or_create(path: &Path, create: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let key = create()?;
            files::replace(path, 0o600, &key)?;
            Ok(key)
        }
        key => key.with_context(|| format!("cannot read {}", path.display())),
    }
}

impl Keys {
    /// The caller must have made sure that a key which is missing has never been used.
    pub fn load_or_create(data: &DataDir) -> Result<Self> {
        let damaged = |path: &Path| format!("{} is damaged", path.display());
        let path = data.signing_key();
        let seed = read_or_create(&path, new_signing_key)?;
        let signing = parse_signing_key(&seed).with_context(|| damaged(&path))?;

        let path = data.tls_key();
        let der = read_or_create(&path, new_tls_key)?;
        let key = parse_tls_key(&der).with_context(|| damaged(&path))?;
        // Nodes pin the key, so the certificate around it can be new at each start.
        let certificate =
            rcgen::CertificateParams::new(["rigboot".to_owned()])?.self_signed(&key)?.der().clone();
        let tls_pin = pinned_tls::pin_of(&certificate)?;
        let tls = rustls::ServerConfig::builder_with_provider(Arc::new(pinned_tls::provider()))
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_single_cert(vec![certificate], PrivatePkcs8KeyDer::from(der).into())?;
        Ok(Self { signing, tls: Arc::new(tls).into(), tls_pin })
    }

    /// Slurm's munge key derives from the signing key, so a backup restores both.
    pub fn derived_munge_key(&self) -> [u8; 32] {
        blake3::derive_key("rigboot munge key", self.signing.as_bytes())
    }

    /// The secrets in the challenges to TPMs derive from this key.
    pub fn derived_challenge_key(&self) -> [u8; 32] {
        blake3::derive_key("rigboot tpm challenge key", self.signing.as_bytes())
    }

    pub fn public_key(&self) -> PublicKey {
        public_key_of(&self.signing)
    }
}
