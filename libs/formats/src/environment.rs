//! A node's environment: the operator's variables in the order that they apply, and files.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::text::TextFile;

/// For one node's files together. The kernel refuses to start programs with much more.
pub const MAX_ENVIRONMENT_BYTES: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment {
    pub files: Vec<EnvironmentFile>,
    pub placed: Vec<PlacedFile>,
}

/// A file of the operator's for the node's root, with its template filled in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlacedFile {
    /// Absolute.
    pub path: String,
    pub executable: bool,
    pub text: String,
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
    /// Evaluated on the node.
    Shell(String),
}

pub fn is_variable_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Reads `KEY=value` lines. One pair of quotes around a value is dropped; nothing is expanded.
pub fn parse_literal(file: &TextFile) -> Result<Vec<(String, String)>> {
    let assignment = |(number, line): (usize, &str)| {
        let fault = |message: &str| file.error_on_line(number, message);
        let line = line.strip_prefix("export ").unwrap_or(line);
        let (name, value) = line
            .split_once('=')
            .ok_or_else(|| fault("expected KEY=value; for shell syntax, name the file *.sh"))?;
        let (name, mut value) = (name.trim(), value.trim());
        if !is_variable_name(name) {
            return Err(fault(&format!(
                "{name:?} cannot name a variable; use letters, digits and _, and no digit first"
            )));
        }
        if let Some(quote) = value.chars().next().filter(|first| matches!(first, '"' | '\'')) {
            value = value[1..].strip_suffix(quote).ok_or_else(|| {
                fault("the closing quote must end the line; for several lines, name the file *.sh")
            })?;
        }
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
        let pairs = parse("\u{feff}# pool\r\n\r\nexport A = $(id) #1 \r\nB=' x '\r\nC=").unwrap();
        let expected = [("A", "$(id) #1"), ("B", " x "), ("C", "")];
        assert_eq!(pairs, expected.map(|(name, value)| (name.to_owned(), value.to_owned())));
    }

    #[test]
    fn faults_name_their_line() {
        for text in ["A=1\nB", "A=1\n2B=x", "A=1\n=x", "A=1\nB=\"two\nlines\"", "A=1\nB='"] {
            assert!(parse(text).unwrap_err().to_string().starts_with("site.env:2: "), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_quoted_value_arrives_whole(name in "[A-Z_][A-Z0-9_]{0,5}", value in "\\PC{0,20}") {
            prop_assert_eq!(parse(&format!("{name}=\"{value}\"")).unwrap(), vec![(name, value)]);
        }
    }
}
