//! Encrypts and decrypts backups in the format of `age`.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use age::{DecryptError, Decryptor, Encryptor, IdentityFile, Recipient, pq, x25519};
use anyhow::{Context, Result, anyhow, bail, ensure};
use rigboot_formats::text::TextFile;

const MAGIC: &[u8] = b"age-encryption.org/";
const ARMORED_MAGIC: &[u8] = b"-----BEGIN AGE ";

/// The message never quotes the text, which may be a secret key.
#[allow(deprecated, reason = "`age-keygen` makes X25519 keys by default")]
fn recipient(text: &str) -> Result<Box<dyn Recipient>> {
    let text = text.trim();
    if let Ok(key) = text.parse::<x25519::Recipient>() {
        Ok(Box::new(key))
    } else if let Ok(key) = text.parse::<pq::Recipient>() {
        Ok(Box::new(key))
    } else if text.starts_with("AGE-SECRET-KEY-") {
        bail!("this is a secret key; `age-keygen -y FILE` prints its public key")
    } else {
        bail!("this is no public key of age; `age-keygen` makes one, which starts with age1")
    }
}

/// Returns `None` only if neither a key nor a file is given.
pub fn encryptor(keys: &[String], files: &[PathBuf]) -> Result<Option<Encryptor>> {
    let mut recipients = Vec::new();
    for (number, key) in (1..).zip(keys) {
        recipients.push(recipient(key).with_context(|| format!("recipient {number}"))?);
    }
    for path in files {
        let before = recipients.len();
        for (number, line) in (1..).zip(TextFile::read(path)?.text.lines().map(str::trim)) {
            if !line.is_empty() && !line.starts_with('#') {
                let place = || format!("{}:{number}", path.display());
                recipients.push(recipient(line).with_context(place)?);
            }
        }
        ensure!(recipients.len() > before, "{} names no recipient", path.display());
    }
    if recipients.is_empty() {
        return Ok(None);
    }
    let encryptor = Encryptor::with_recipients(recipients.iter().map(|key| &**key));
    encryptor.map(Some).map_err(|error| anyhow!("cannot encrypt to these recipients: {error}"))
}

/// Returns the archive inside `input`. A backup that is not encrypted passes through, unless an
/// `identity` says that it should have been.
pub fn decrypted<'a>(
    mut input: impl BufRead + 'a,
    identity: Option<&Path>,
) -> Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    input.by_ref().take(MAGIC.len() as u64).read_to_end(&mut start)?;
    ensure!(
        !start.starts_with(ARMORED_MAGIC),
        "this file is armored; run `age --decrypt` on it, and pipe that into `rigboot restore -`"
    );
    let is_encrypted = start == MAGIC;
    let input = Cursor::new(start).chain(input);
    let path = match (is_encrypted, identity) {
        (false, None) => return Ok(Box::new(input)),
        (false, Some(_)) => bail!("this file is not encrypted; leave out --identity"),
        (true, None) => bail!("this backup is encrypted; name its secret key with --identity FILE"),
        (true, Some(path)) => path,
    };
    let read = || Ok(IdentityFile::from_buffer(BufReader::new(File::open(path)?))?);
    let file: Result<_> = read();
    let file = file.with_context(|| format!("cannot read the keys in {}", path.display()))?;
    let keys = file.into_identities()?;
    let opened = Decryptor::new_buffered(input)
        .and_then(|decryptor| decryptor.decrypt(keys.iter().map(|key| &**key as _)));
    match opened {
        Ok(archive) => Ok(Box::new(archive)),
        Err(DecryptError::NoMatchingKeys) => {
            bail!("no key in {} is one of this backup's recipients", path.display())
        }
        Err(error) => bail!("the backup is cut short or damaged: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use age::secrecy::ExposeSecret;

    use super::*;

    #[test]
    fn a_post_quantum_key_opens_what_was_encrypted_to_it() {
        let key = pq::Identity::generate();
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(key.to_string().expose_secret().as_bytes()).unwrap();
        let encryptor = encryptor(&[key.to_public().to_string()], &[]).unwrap().unwrap();
        let mut out = encryptor.wrap_output(Vec::new()).unwrap();
        out.write_all(b"archive").unwrap();
        let encrypted = out.finish().unwrap();
        let opened = decrypted(&encrypted[..], Some(file.path())).unwrap();
        assert_eq!(std::io::read_to_string(opened).unwrap(), "archive");
    }

    #[test]
    #[allow(deprecated, reason = "most secret keys are X25519 keys")]
    fn a_faulty_list_of_recipients_is_refused_with_its_line_and_no_key_is_quoted() {
        let secret = x25519::Identity::generate().to_string();
        for (text, cause) in [
            ("# nobody\n\n", " names no recipient"),
            ("# me\nssh-ed25519 AAAA", ":2: this is no public key of age"),
            (secret.expose_secret(), ":1: this is a secret key"),
        ] {
            let mut file = tempfile::NamedTempFile::new().unwrap();
            file.write_all(text.as_bytes()).unwrap();
            let error = format!("{:#}", encryptor(&[], &[file.path().into()]).err().unwrap());
            assert!(error.contains(cause) && !error.contains("SECRET"), "{error}");
        }
    }
}
