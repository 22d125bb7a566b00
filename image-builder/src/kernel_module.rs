//! Kernel modules: what they say of themselves, and their signatures.

use std::fs;
use std::io::{BufReader, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use object::ReadRef;
use rigboot_formats::plugin::{ArchiveMember, MemberKind, SigningKey};

use crate::build_context::ScratchDir;
use crate::compression::decompress;
use crate::elf;
use crate::tool::Tool;

const MAX_BYTES: u64 = 1_000_000_000;
/// This is the limit for what a module says of itself, and for its signature.
const MAX_INFO_BYTES: u64 = 1 << 20;
const SIGNATURE_MARK: &[u8] = b"~Module signature appended~\n";
/// The kernel's `struct module_signature` for PKCS #7, up to the length that ends it.
const SIGNATURE_HEADER: [u8; 8] = [0, 0, 2, 0, 0, 0, 0, 0];

/// The kernel treats `-` and `_` in a module's name alike.
pub fn module_name(path: &str) -> String {
    let file = path.rsplit('/').next().unwrap_or(path);
    file.split(".ko").next().unwrap_or(file).replace('-', "_")
}

pub fn firmware_paths(name: &str) -> [String; 3] {
    ["", ".xz", ".zst"].map(|suffix| format!("usr/lib/firmware/{name}{suffix}"))
}

/// The decompressed contents of a module's file.
pub struct KernelModule(elf::Contents);

impl KernelModule {
    pub fn is_module(member: &ArchiveMember) -> bool {
        let path = member.path.to_string_lossy();
        matches!(member.kind, MemberKind::File { .. })
            && member.kernel_release().is_some()
            && [".ko", ".ko.xz", ".ko.zst"].iter().any(|ending| path.ends_with(ending))
    }

    /// A large module goes into a temporary file in `spool`.
    pub fn read(data: impl Read, spool: &Path) -> Result<Self> {
        let module =
            Self(elf::copy_of(decompress(BufReader::new(data))?.take(MAX_BYTES + 1), spool)?);
        ensure!(module.size() <= MAX_BYTES, "it is over {MAX_BYTES} bytes");
        Ok(module)
    }

    pub fn size(&self) -> u64 {
        self.0.len().unwrap_or(0)
    }

    /// Returns the values of a field, as `modinfo --field` prints them.
    pub fn field(&self, name: &str) -> Vec<String> {
        let section = elf::section(&self.0, c".modinfo", MAX_INFO_BYTES);
        let entries =
            section.unwrap_or_default().split(|&byte| byte == 0).map(String::from_utf8_lossy);
        entries
            .filter_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
            .collect()
    }

    /// Returns the size of the module without its signature, and that signature.
    fn body_and_signature(&self) -> (u64, &[u8]) {
        let split = || {
            let start = self.size().saturating_sub(MAX_INFO_BYTES);
            let end = self.0.read_bytes_at(start, self.size() - start).ok()?;
            let (rest, length) = end.strip_suffix(SIGNATURE_MARK)?.split_last_chunk()?;
            let rest = rest.strip_suffix(&SIGNATURE_HEADER)?;
            let (body, signature) = rest
                .split_at_checked(rest.len().checked_sub(u32::from_be_bytes(*length) as usize)?)?;
            Some((start + body.len() as u64, signature))
        };
        split().unwrap_or((self.size(), &[]))
    }

    /// DKMS signs with a key that it has just made, and that no firmware knows.
    pub fn needs_signing(&self) -> bool {
        let (_, signature) = self.body_and_signature();
        signature.is_empty() || signature.windows(4).any(|letters| letters == b"DKMS")
    }

    /// Returns the signed contents for the file at `path`, compressed as its name says.
    pub fn sign(&self, path: &Path, signing: &SigningKey, scratch: &ScratchDir) -> Result<Vec<u8>> {
        let (size, _) = self.body_and_signature();
        let body = self.0.read_bytes_at(0, size).ok().context("cannot read the module")?;
        let input = scratch.join("module");
        let output = scratch.join("module.p7s");
        fs::write(&input, body)?;
        Tool::new("openssl")
            .args(
                "cms -sign -binary -noattr -nocerts -nosmimecap -md sha256 -outform DER".split(' '),
            )
            .args([Path::new("-inkey"), &signing.key, Path::new("-signer"), &signing.certificate])
            .args([Path::new("-in"), &input, Path::new("-out"), &output])
            .run()
            .with_context(|| format!("cannot sign with {}", signing.key.display()))?;
        let signature = fs::read(output)?;
        let length = u32::try_from(signature.len())?.to_be_bytes();
        let signed = [body, &signature, &SIGNATURE_HEADER, &length, SIGNATURE_MARK].concat();
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("zst") => Ok(zstd::encode_all(&signed[..], 0)?),
            Some("xz") => {
                // The kernel's xz decoder knows no integrity check but CRC32.
                let stream =
                    liblzma::stream::Stream::new_easy_encoder(1, liblzma::stream::Check::Crc32)?;
                let mut encoder = liblzma::write::XzEncoder::new_stream(Vec::new(), stream);
                encoder.write_all(&signed)?;
                Ok(encoder.finish()?)
            }
            _ => Ok(signed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The compiler makes an object file with a module's description.
    #[test]
    fn a_compressed_module_tells_its_fields_and_who_signed_it() {
        let scratch = ScratchDir::temporary().unwrap();
        let (source, object) = (scratch.join("module.c"), scratch.join("module.o"));
        let text = r#"__attribute__((section(".modinfo"))) char info[] = "firmware=a\0name=b\0firmware=c";"#;
        fs::write(&source, text).unwrap();
        Tool::new("cc").args([Path::new("-c"), &source, Path::new("-o"), &object]).run().unwrap();
        let body = [fs::read(object).unwrap(), vec![0; 2 * MAX_INFO_BYTES as usize]].concat();
        for (signer, needs_signing) in [(b"DKMS", true), (b"site", false)] {
            let signed =
                [&body[..], signer, &SIGNATURE_HEADER, &[0, 0, 0, 4], SIGNATURE_MARK].concat();
            let file = zstd::encode_all(&signed[..], 1).unwrap();
            let module = KernelModule::read(&file[..], &scratch.join("")).unwrap();
            assert_eq!(module.field("firmware"), ["a", "c"]);
            assert_eq!(module.body_and_signature(), (body.len() as u64, &signer[..]));
            assert_eq!(module.needs_signing(), needs_signing);
        }
    }
}
