//! The head's two keys, made on first start, and the identity that it gives each node.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use ed25519_dalek::SigningKey;
use rigboot_delivery::{files, pinned_tls};
use rigboot_formats::release::PublicKey;
use rigboot_formats::{Hash, Hex};
use rustls::pki_types::PrivatePkcs8KeyDer;
use ssh_key::private::{Ed25519Keypair, Ed25519PrivateKey};
use tokio_rustls::TlsAcceptor;

pub struct Keys {
    pub signing: SigningKey,
    pub tls: TlsAcceptor,
    pub tls_pin: Hash,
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
    pub fn load_or_create(directory: &Path) -> Result<Self> {
        let damaged =
            |path: &Path| format!("{} is damaged; restore it from a backup", path.display());
        let path = directory.join("signing.key");
        let seed = read_or_create(&path, || Ok(Hex::<32>::random()?.0.into()))?;
        let signing =
            SigningKey::from_bytes(seed.as_slice().try_into().with_context(|| damaged(&path))?);

        let path = directory.join("tls.key");
        let der = read_or_create(&path, || {
            Ok(rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519)?.serialize_der())
        })?;
        let key = rcgen::KeyPair::try_from(der.as_slice()).with_context(|| damaged(&path))?;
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

    pub fn public_key(&self) -> PublicKey {
        Hex(self.signing.verifying_key().to_bytes())
    }
}

/// Drawn once for each node. All that must be its own, and the same on each boot, derives from it.
pub struct NodeSecret(pub Hex<32>);

impl NodeSecret {
    pub fn machine_id(&self) -> Hex<16> {
        let bytes = blake3::derive_key("rigboot machine id", &self.0.0);
        Hex(std::array::from_fn(|index| bytes[index]))
    }

    pub fn ssh_host_key(&self) -> ssh_key::PrivateKey {
        let seed = blake3::derive_key("rigboot ssh host key", &self.0.0);
        let public = ssh_key::public::Ed25519PublicKey(
            SigningKey::from_bytes(&seed).verifying_key().to_bytes(),
        );
        Ed25519Keypair { public, private: Ed25519PrivateKey::from_bytes(&seed) }.into()
    }
}
