//! A node's environment: the operator's variables in the order that they apply, and files.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::text::TextFile;

/// The limit for all of one node's environment files together. The kernel refuses to start programs
/// with much more.
pub const MAX_ENVIRONMENT_BYTES: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment {
    pub files: Vec<EnvironmentFile>,
    pub placed: Vec<PlacedFile>,
}

/// A file of the operator's for the node's root, with its template filled in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlacedFile {
    /// The absolute path on the node.
    pub path: String,
    pub executable: bool,
    pub text: String,
    /// A file that the operator has closed to others keeps this mode.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub private_mode: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnvironmentFile {
    /// The path below `config/`.
    pub name: String,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Literal(Vec<(String, String)>),
    /// A shell script that the node evaluates.
    Shell(String),
}

pub fn is_variable_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// As in a shell, a comment starts at a `#` that follows a space and lies outside the quotes.
fn without_quotes_and_comment(text: &str) -> Option<&str> {
    let is_the_end = |rest: &str| {
        rest.is_empty()
            || (rest.starts_with(char::is_whitespace) && rest.trim_start().starts_with('#'))
    };
    let value = text.trim_start();
    let Some(quote) = value.chars().next().filter(|first| matches!(first, '"' | '\'')) else {
        let mut comments = text.match_indices('#').map(|(at, _)| &text[..at]);
        return Some(
            comments.find(|before| before.ends_with(char::is_whitespace)).unwrap_or(text).trim(),
        );
    };
    let inner = &value[1..];
    inner
        .match_indices(quote)
        .find(|(at, _)| is_the_end(&inner[at + 1..]))
        .map(|(at, _)| &inner[..at])
}

/// Reads `KEY=value` lines. One pair of quotes around a value is dropped; nothing is expanded.
pub fn parse_literal(file: &TextFile) -> Result<Vec<(String, String)>> {
    let assignment = |(number, line): (usize, &str)| {
        let error = |message: &str| file.error_on_line(number, message);
        let line = line.strip_prefix("export ").unwrap_or(line);
        let (name, value) = line
            .split_once('=')
            .ok_or_else(|| error("expected KEY=value; for shell syntax, name the file *.sh"))?;
        let name = name.trim();
        if !is_variable_name(name) {
            return Err(error(&format!(
                "{name:?} cannot name a variable; use letters, digits and _, and no digit first"
            )));
        }
        let value = without_quotes_and_comment(value).ok_or_else(|| {
            error("the closing quote must end the value; for several lines, name the file *.sh")
        })?;
        Ok((name.to_owned(), value.to_owned()))
    };
    file.content_lines().map(assignment).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(text: &str) -> Result<Vec<(String, String)>> {
        parse_literal(&TextFile::decode("site.env".as_ref(), text.as_bytes())?)
    }

    #[test]
    fn values_are_literal() {
        let pairs = parse("\u{feff}# pool\r\n\r\nexport A = $(id)#1 \r\nB=' x '\r\nC=").unwrap();
        let expected = [("A", "$(id)#1"), ("B", " x "), ("C", "")];
        assert_eq!(pairs, expected.map(|(name, value)| (name.to_owned(), value.to_owned())));
    }

    #[test]
    fn a_comment_may_follow_a_value() {
        for (text, value) in [
            ("A=x y # note", "x y"),
            ("A= # note", ""),
            ("A=#x", "#x"),
            ("A='x #1'\t# the 'main' one", "x #1"),
            ("A='it's'", "it's"),
        ] {
            assert_eq!(parse(text).unwrap()[0].1, value, "{text}");
        }
    }

    #[test]
    fn errors_name_their_line() {
        for text in ["A=1\nB", "A=1\n2B=x", "A=1\n=x", "A=1\nB=\"two\nlines\"", "A=1\nB='"] {
            assert!(parse(text).unwrap_err().to_string().starts_with("site.env:2: "), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_quoted_value_arrives_whole(name in "[A-Z_][A-Z0-9_]{0,5}", value in "\\PC{0,20}") {
            prop_assume!(!(value.contains('"') && value.contains('#')));
            prop_assert_eq!(parse(&format!("{name}=\"{value}\"")).unwrap(), vec![(name, value)]);
        }
    }
}
