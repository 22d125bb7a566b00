//! Reads files as people save them, and prints text that cannot be trusted.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs::{Encoding, UTF_8};
use serde::de::DeserializeOwned;

/// This is enough for a configuration that lists 100,000 nodes.
pub const MAX_TEXT_BYTES: u64 = 16_000_000;

/// A decoded file that can name the line of an error.
pub struct TextFile {
    pub path: PathBuf,
    pub text: String,
}

/// Reads a file of at most [`MAX_TEXT_BYTES`].
pub fn read_limited(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= MAX_TEXT_BYTES,
        "{}: larger than the limit of {}",
        path.display(),
        crate::megabytes(MAX_TEXT_BYTES)
    );
    Ok(bytes)
}

impl TextFile {
    pub fn read(path: &Path) -> Result<Self> {
        Self::decode(path, &read_limited(path)?)
    }

    /// Reads a file that was found in a directory. A pipe in its place would block for ever.
    pub fn read_plain(path: &Path) -> Result<Self> {
        let is_special = path.metadata().is_ok_and(|file| !file.is_file());
        ensure!(!is_special, "{}: this must be a plain file", path.display());
        Self::read(path)
    }

    /// Accepts UTF-8, UTF-16 with a byte order mark, and any line ending.
    pub fn decode(path: &Path, bytes: &[u8]) -> Result<Self> {
        let (file, malformed_as) = Self::from_bytes(path, bytes);
        if let Some(encoding) = malformed_as {
            let offset = file.text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
            let message = format!("not {}; save the file as UTF-8", encoding.name());
            return Err(file.error_at(offset, message));
        }
        file.without_nul()
    }

    /// Like [`Self::decode`], but malformed bytes become U+FFFD. The caller must refuse each value
    /// that it takes from the text if the value holds that character.
    pub fn decode_lossy(path: &Path, bytes: &[u8]) -> Result<Self> {
        Self::from_bytes(path, bytes).0.without_nul()
    }

    /// Also returns the encoding if the bytes are malformed in it.
    fn from_bytes(path: &Path, bytes: &[u8]) -> (Self, Option<&'static Encoding>) {
        let (text, encoding, malformed) = UTF_8.decode(bytes);
        // A file that was converted between encodings may begin with a second byte order mark.
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        (Self { path: path.into(), text }, malformed.then_some(encoding))
    }

    /// Binary files hold NUL bytes, and so does UTF-16 without a byte order mark.
    fn without_nul(self) -> Result<Self> {
        match self.text.find('\0') {
            Some(at) => Err(self.error_at(at, "holds a NUL byte; save the file as UTF-8 text")),
            None => Ok(self),
        }
    }

    /// Numbered lines, trimmed, without blank ones and `#` comments.
    pub fn content_lines(&self) -> impl Iterator<Item = (usize, &str)> {
        (1..)
            .zip(self.text.lines().map(str::trim))
            .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
    }

    pub fn error_on_line(&self, line: usize, message: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{}:{line}: {message}", self.path.display())
    }

    pub fn error_at(&self, offset: usize, message: impl std::fmt::Display) -> anyhow::Error {
        self.error_on_line(line_at(self.text.as_bytes(), offset), message)
    }

    pub fn toml<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            self.error_at(offset, crate::toml_errors::explain(&error, &self.text))
        })
    }
}

/// A whole number from `LEAST` to `MOST`.
#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(try_from = "i64")]
pub struct Within<const LEAST: u32, const MOST: u32>(pub u32);

impl<const LEAST: u32, const MOST: u32> TryFrom<i64> for Within<LEAST, MOST> {
    type Error = String;

    fn try_from(number: i64) -> Result<Self, String> {
        let fitting = u32::try_from(number).ok().filter(|number| (LEAST..=MOST).contains(number));
        fitting.map(Self).ok_or_else(|| format!("the number must lie between {LEAST} and {MOST}"))
    }
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

/// Prints a line. Unlike `println!`, this does not panic when the reader is gone.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// Escapes what a terminal would act on, and cuts the text after `max_chars`.
pub fn printable(text: &str, max_chars: usize) -> String {
    let mut shown = String::new();
    for (count, character) in text.chars().enumerate() {
        if count == max_chars {
            shown.push('…');
            break;
        }
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Lines up the cells of each column.
pub fn columns<const N: usize>(
    indent: &str,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows = Vec::from_iter(rows);
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells =
            Vec::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")));
        format!("{indent}{}", cells.join("  ").trim_end())
    };
    Vec::from_iter(rows.iter().map(line)).join("\n")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn decode(bytes: &[u8]) -> Result<TextFile> {
        TextFile::decode(Path::new("site.toml"), bytes)
    }

    #[derive(Debug, serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Settings {
        lease_seconds: u32,
    }

    #[test]
    fn a_mistyped_key_gets_its_line_and_the_nearest_key() {
        assert_eq!(
            decode(b"lease_seconds = 5").unwrap().toml::<Settings>().unwrap().lease_seconds,
            5
        );
        let error = decode(b"\r\n\r\nLease-Second = 5").unwrap().toml::<Settings>().unwrap_err();
        assert_eq!(
            error.to_string(),
            "site.toml:3: unknown key `Lease-Second`; did you mean `lease_seconds`?"
        );
    }

    #[test]
    fn a_legacy_encoding_is_refused_with_its_line() {
        let error = decode(b"a\nZ\xfcrich").err().unwrap();
        assert_eq!(error.to_string(), "site.toml:2: not UTF-8; save the file as UTF-8");
    }

    #[test]
    fn broken_or_unmarked_utf16_is_refused_with_the_remedy() {
        for (bytes, message) in [
            (&b"\xff\xfea\0\n\0b"[..], "site.toml:2: not UTF-16LE; save the file as UTF-8"),
            (b"\xfe\xff\xd8\0\0a", "site.toml:1: not UTF-16BE; save the file as UTF-8"),
            (b"a\0=\0", "site.toml:1: holds a NUL byte; save the file as UTF-8 text"),
        ] {
            assert_eq!(decode(bytes).err().unwrap().to_string(), message);
        }
    }

    #[test]
    fn escape_codes_stay_text() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}bcd", 8), "a\\u{1b}[2J\\n\\u{202e}b…");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn windows_files_read_like_clean_ones(text in "[a-zé€😀 \n]{0,40}") {
            let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            let little: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<u8> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [saved.as_bytes(), &little, &big] {
                prop_assert_eq!(&decode(bytes).unwrap().text, &text);
            }
        }

        #[test]
        fn every_refusal_names_the_file(bytes: Vec<u8>) {
            if let Err(error) = decode(&bytes).and_then(|file| file.toml::<Settings>()) {
                prop_assert!(error.to_string().starts_with("site.toml:"));
            }
        }
    }
}
