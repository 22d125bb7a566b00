//! A node's environment: the operator's variables in the order that they apply, and files.

pub mod dotenv;

use std::process::Command;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::command::output_of;
use crate::text::TextFile;

/// The limit for all of one node's environment files together. The kernel refuses to start programs
/// with much more.
pub const MAX_ENVIRONMENT_BYTES: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment {
    pub files: Vec<EnvironmentFile>,
    pub placed: Vec<PlacedFile>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<PlacedLink>,
}

/// A symbolic link of the operator's for the node's root.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlacedLink {
    /// The absolute path on the node.
    pub path: String,
    pub target: String,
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
fn without_quotes_and_comment(text: &str) -> Option<(&str, Option<char>)> {
    let is_the_end = |rest: &str| {
        rest.is_empty()
            || (rest.starts_with(char::is_whitespace) && rest.trim_start().starts_with('#'))
    };
    let value = text.trim_start();
    let Some(quote) = value.chars().next().filter(|first| matches!(first, '"' | '\'')) else {
        let mut comments = text.match_indices('#').map(|(at, _)| &text[..at]);
        let before = comments.find(|before| before.ends_with(char::is_whitespace));
        return Some((before.unwrap_or(text).trim(), None));
    };
    let inner = &value[1..];
    inner
        .match_indices(quote)
        .find(|(at, _)| is_the_end(&inner[at + 1..]))
        .map(|(at, _)| (&inner[..at], Some(quote)))
}

/// Reads `KEY=value` lines. One pair of quotes around a value is dropped; nothing is expanded.
pub fn parse_literal(file: &TextFile) -> Result<Vec<(String, String)>> {
    Ok(assignments(file)?.into_iter().map(|own| (own.name, own.value)).collect())
}

struct Assignment {
    line: usize,
    name: String,
    value: String,
    quote: Option<char>,
}

fn assignments(file: &TextFile) -> Result<Vec<Assignment>> {
    let assignment = |(number, line): (usize, &str)| {
        let error = |message: &str| file.error_on_line(number, message);
        let line = line.strip_prefix("export ").or(line.strip_prefix("export\t")).unwrap_or(line);
        let (name, value) = line
            .split_once('=')
            .ok_or_else(|| error("expected KEY=value; for shell syntax, name the file *.sh"))?;
        let name = name.trim();
        if !is_variable_name(name) {
            return Err(error(&format!(
                "{name:?} cannot name a variable; use letters, digits and _, and no digit first"
            )));
        }
        let (value, quote) = without_quotes_and_comment(value).ok_or_else(|| {
            error("the closing quote must end the value; for several lines, name the file *.sh")
        })?;
        Ok(Assignment { line: number, name: name.into(), value: value.into(), quote })
    };
    file.content_lines().map(assignment).collect()
}

/// Returns the text as one word of a shell's.
pub fn shell_quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Has Bash read a script without running it, as a node does first. The error has Bash's first
/// complaint, which names the line.
pub fn check_script(script: &str) -> Result<(), String> {
    let mut bash = Command::new("bash");
    // The limit on a script's size is below the kernel's limit on an argument's.
    bash.args(["--norc", "-n", "-c", "--", script, ""]).env("LC_ALL", "C").env_remove("BASH_ENV");
    output_of(&mut bash).map(drop).map_err(|error| match error.tail().split_once("-c: ") {
        Some((_, complaints)) => complaints.split("; :").next().unwrap_or_default().into(),
        None => error.to_string(),
    })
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
    fn a_script_is_checked_and_not_run() {
        assert_eq!(check_script("exit 1"), Ok(()));
        let complaint = "line 2: syntax error near unexpected token `fi'";
        assert_eq!(check_script("A=1\nfi\n"), Err(complaint.into()));
        assert!(check_script("A='1").is_err());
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
