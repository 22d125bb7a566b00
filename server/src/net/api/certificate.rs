//! The certificate with which the head speaks TLS to operators: theirs, or one of its own.
//!
//! The head's own certificate is self-signed, and is no authority. A browser that trusted an
//! authority on the head would believe whoever has a backup about every site on the internet.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose};
use rigboot_api::Certificate;
use rigboot_delivery::{files, pinned_tls};
use rigboot_formats::{DataDir, Hex};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::ParsedCertificate;
use sha2::{Digest, Sha256};
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

use crate::config::Config;
use crate::state::live_config::LiveConfig;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A certificate and its key, ready for use.
#[derive(Clone)]
pub struct Credentials {
    pub acceptor: TlsAcceptor,
    leaf: CertificateDer<'static>,
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let file = fs::metadata(path)?;
        ensure!(file.is_file() && file.len() <= MAX_FILE_BYTES, "it is no file of up to 1 MiB");
        Ok(fs::read(path)?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

impl Credentials {
    fn read(chain_path: &Path, key_path: &Path) -> Result<Self> {
        let chain_text = read(chain_path)?;
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&chain_text).collect();
        let chain = chain.unwrap_or_default();
        let leaf = chain.first().cloned().with_context(|| {
            format!("{} holds no certificate in the PEM format", chain_path.display())
        })?;
        // The parser's own message may quote a part of the key.
        let key = PrivateKeyDer::from_pem_slice(&read(key_path)?).map_err(|_| {
            anyhow!("{} holds no unencrypted key in the PEM format", key_path.display())
        })?;
        let config = rustls::ServerConfig::builder_with_provider(Arc::new(pinned_tls::provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .with_context(|| {
                format!("{} and {} do not go together", chain_path.display(), key_path.display())
            })?;
        Ok(Self { acceptor: Arc::new(config).into(), leaf })
    }

    /// Returns `None` if `rigboot.toml` names no files.
    pub fn of_operator(data: &DataDir, config: &Config) -> Option<Result<Self>> {
        match (&config.api.certificate, &config.api.key) {
            (None, None) => None,
            (Some(chain), key) => {
                let key = data.config().join(key.as_ref().unwrap_or(chain));
                Some(Self::read(&data.config().join(chain), &key))
            }
            (None, Some(_)) => Some(Err(anyhow!("api.key is set, but api.certificate is not"))),
        }
    }

    /// Keeps the head's own certificate for as long as it covers the names that it must, since
    /// every client has to be told of a new one.
    fn own(data: &DataDir, config: &Config) -> Result<Self> {
        let path = data.api_certificate();
        let address = *config.api.listen.ip();
        let mut names = Vec::from_iter(config.api.names.iter().map(|name| name.0.clone()));
        names.extend((!address.is_unspecified()).then(|| address.to_string()));
        if let Ok(stored) = Self::read(&path, &path)
            && names.iter().all(|name| stored.covers(name))
        {
            return Ok(stored);
        }
        names.extend(machine_names(address.is_unspecified())?);
        names.sort();
        names.dedup();
        files::replace(&path, 0o600, self_signed(&names)?)?;
        info!(
            "made a certificate for {}; `rigboot certificate` prints it, for clients to trust",
            names.join(", ")
        );
        Self::read(&path, &path)
    }

    fn covers(&self, name: &str) -> bool {
        let parsed = ParsedCertificate::try_from(&self.leaf).ok();
        let both = parsed.zip(ServerName::try_from(name).ok());
        both.is_some_and(|(leaf, name)| rustls::client::verify_server_name(&leaf, &name).is_ok())
    }

    pub fn describe(&self) -> Certificate {
        let block = pem::Pem::new("CERTIFICATE", self.leaf.to_vec());
        let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        Certificate {
            pem: pem::encode_config(&block, style),
            sha256: Hex::<32>(Sha256::digest(&self.leaf).into()).to_string(),
        }
    }
}

/// Returns the names by which clients are likely to call this machine.
fn machine_names(with_all_addresses: bool) -> Result<Vec<String>> {
    let mut names = vec!["localhost".into(), Ipv4Addr::LOCALHOST.to_string()];
    let host = nix::unistd::gethostname()?.to_string_lossy().to_lowercase();
    names.extend(ServerName::try_from(host.as_str()).is_ok().then(|| host.clone()));
    if with_all_addresses {
        let addresses = nix::ifaddrs::getifaddrs()?;
        names.extend(
            addresses.filter_map(|entry| Some(entry.address?.as_sockaddr_in()?.ip().to_string())),
        );
    }
    Ok(names)
}

/// Returns a new key and its certificate, in the PEM format. The certificate lasts until the year
/// 4096, so that no monitoring stops on some later day.
fn self_signed(names: &[String]) -> Result<String> {
    // Browsers accept no Ed25519 key.
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let mut fields = CertificateParams::new(names)?;
    // OpenSSL looks a trusted certificate up by its subject, so no two heads may share one.
    let subject = format!("Rigboot head {}", Hex::<4>::random()?);
    fields.distinguished_name.push(DnType::CommonName, subject);
    fields.is_ca = IsCa::ExplicitNoCa;
    fields.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    fields.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let certificate = fields.self_signed(&key)?;
    Ok(pem::encode_many(&[
        pem::Pem::new("PRIVATE KEY", key.serialize_der()),
        pem::Pem::new("CERTIFICATE", certificate.der().to_vec()),
    ]))
}

/// A file's path and, if it exists, its inode and its time of change.
type FileState = (PathBuf, Option<(u64, i64, i64)>);

/// All that the certificate in use depends on.
#[derive(PartialEq)]
struct Sources {
    names: Vec<String>,
    files: [Option<FileState>; 3],
}

#[derive(Default)]
struct Loaded {
    sources: Option<Sources>,
    credentials: Option<Credentials>,
    fault: Option<String>,
}

/// Follows the configuration and the files, so that a renewed certificate needs no restart.
pub struct ApiCertificate {
    data: DataDir,
    config: Arc<LiveConfig>,
    loaded: Mutex<Loaded>,
}

impl ApiCertificate {
    pub fn new(data: DataDir, config: Arc<LiveConfig>) -> Self {
        Self { data, config, loaded: Mutex::default() }
    }

    /// Returns `None` where the head needs no certificate, or has none.
    pub fn current(&self) -> Option<Credentials> {
        let mut loaded = self.loaded.lock();
        self.refresh(&mut loaded);
        loaded.credentials.clone()
    }

    /// Says why the head does not present the certificate that it should.
    pub fn fault(&self) -> Option<String> {
        let mut loaded = self.loaded.lock();
        self.refresh(&mut loaded);
        loaded.fault.clone()
    }

    fn sources(&self, config: &Config) -> Sources {
        let of_operator = |path: &Option<PathBuf>| Some(self.data.config().join(path.as_ref()?));
        let own = Some(self.data.api_certificate());
        let with_state = |path: PathBuf| {
            let file = fs::metadata(&path).ok();
            (path, file.map(|file| (file.ino(), file.ctime(), file.ctime_nsec())))
        };
        Sources {
            names: config.api.names.iter().map(|name| name.0.clone()).collect(),
            files: [of_operator(&config.api.certificate), of_operator(&config.api.key), own]
                .map(|path| path.map(with_state)),
        }
    }

    fn refresh(&self, loaded: &mut Loaded) {
        let config = self.config.get();
        let sources = Some(self.sources(&config));
        if sources == loaded.sources && (loaded.credentials.is_some() || loaded.fault.is_none()) {
            return;
        }
        loaded.sources = sources;
        let needs_tls = !config.api.listen.ip().is_loopback();
        let own = || needs_tls.then(|| Credentials::own(&self.data, &config)).transpose();
        let wanted = Credentials::of_operator(&self.data, &config).map(|read| read.map(Some));
        match wanted.unwrap_or_else(own) {
            Ok(credentials) => {
                loaded.credentials = credentials;
                loaded.fault = None;
            }
            // A renewal replaces two files, which do not go together for a moment.
            Err(error) => {
                let had_one = loaded.credentials.is_some();
                loaded.credentials = loaded.credentials.take().or_else(|| own().ok().flatten());
                let outcome = match loaded.credentials {
                    Some(_) if had_one => "the API keeps its last certificate",
                    Some(_) => "the API uses the head's own certificate",
                    None => "the API answers on loopback alone, and without TLS",
                };
                let fault = Some(format!("{error:#}; {outcome}"));
                if std::mem::replace(&mut loaded.fault, fault.clone()) != fault {
                    warn!("{error:#}; {outcome}");
                }
            }
        }
    }
}
