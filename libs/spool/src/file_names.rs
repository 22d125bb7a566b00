//! The names of a job's files, and the patterns that choose outputs by name.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, ensure};
use regex_lite::Regex;
use rigboot_formats::serde_as_string;
use rigboot_formats::text::printable;

const MAX_PATH_BYTES: usize = 1000;
const MAX_PART_BYTES: usize = 255;
const MAX_PATTERN_BYTES: usize = 200;

/// A path below the directory that a command runs in.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileName(String);

impl FileName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns whether a node without the Slurm feature `runs_ml_jobs` accepts the name.
    pub fn is_plain(&self) -> bool {
        let allowed = |letter: char| letter.is_alphanumeric() || "._-+,= /".contains(letter);
        self.0.len() <= 200 && self.0.chars().all(allowed) && !self.0.contains("/-")
    }
}

impl FromStr for FileName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_a_name =
            |part: &str| !["", ".", ".."].contains(&part) && part.len() <= MAX_PART_BYTES;
        ensure!(
            text.len() <= MAX_PATH_BYTES
                && !text.starts_with('-')
                && printable(text, MAX_PATH_BYTES) == text
                && text.split('/').all(is_a_name),
            "{text:?} cannot name a job's file; use a relative path of up to {MAX_PATH_BYTES} bytes, without `..`, control characters or a leading -"
        );
        Ok(Self(text.into()))
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.0)
    }
}

serde_as_string!(FileName);

/// Chooses files by name. `*` and `?` stay within one part of a path, and `**` stands for any
/// number of folders. A folder that matches brings all that lies in it.
#[derive(Clone, Debug)]
pub struct FilePattern {
    text: FileName,
    /// Users write the patterns and the head matches them, which a regex does in linear time.
    regex: Regex,
}

impl FilePattern {
    pub fn matches(&self, path: &str) -> bool {
        self.regex.is_match(path)
    }

    pub fn text(&self) -> &FileName {
        &self.text
    }
}

impl FromStr for FilePattern {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            text.len() <= MAX_PATTERN_BYTES,
            "a pattern is limited to {MAX_PATTERN_BYTES} bytes"
        );
        let text: FileName = text.strip_suffix('/').unwrap_or(text).parse()?;
        let parts = Vec::from_iter(text.0.split('/'));
        let mut regex = String::from("(?s)^");
        for (place, part) in parts.iter().enumerate() {
            let is_last = place + 1 == parts.len();
            if *part == "**" && !is_last {
                regex += "(?:.*/)?";
                continue;
            }
            regex += &regex_lite::escape(part).replace(r"\*", "[^/]*").replace(r"\?", "[^/]");
            regex += if is_last { "(?:/.*)?$" } else { "/" };
        }
        Ok(Self { text, regex: Regex::new(&regex)? })
    }
}

impl PartialEq for FilePattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl fmt::Display for FilePattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(out)
    }
}

serde_as_string!(FilePattern);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_takes_files_and_whole_folders() {
        let files = ["a.png", "a(1).txt", "apng", "run-1/a.png", "run-1/deep/b.png", "run-10/c"];
        for (pattern, wanted) in [
            ("*.png", "a.png"),
            ("a(1).*", "a(1).txt"),
            ("run-1/", "run-1/a.png run-1/deep/b.png"),
            ("run-??", "run-10/c"),
            ("*/*.png", "run-1/a.png"),
            ("**/*.png", "a.png run-1/a.png run-1/deep/b.png"),
            ("run-1/**", "run-1/a.png run-1/deep/b.png"),
        ] {
            let pattern: FilePattern = pattern.parse().unwrap();
            let found = Vec::from_iter(files.into_iter().filter(|file| pattern.matches(file)));
            assert_eq!(found.join(" "), wanted, "{pattern}");
        }
    }
}
