//! Lists of paths to leave out, in the manner of dpkg's `path-exclude`.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use glob::Pattern;

/// A shell pattern in which `*` also matches `/`.
#[derive(Clone, Debug)]
pub struct Glob(Pattern);

impl Glob {
    pub fn matches(&self, text: &str) -> bool {
        self.0.matches(text)
    }
}

impl FromStr for Glob {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Pattern::new(text).map(Self).with_context(|| format!("{text:?} is not a valid pattern"))
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

rigboot_formats::serde_as_string!(Glob);

/// `/PATTERN` drops what matches and all below it; `!/PATTERN` keeps what matches.
#[derive(Clone, Debug)]
pub struct PathRule {
    keeps: bool,
    pattern: Glob,
}

impl PathRule {
    pub fn as_dpkg_option(&self) -> String {
        format!("path-{}={}\n", if self.keeps { "include" } else { "exclude" }, self.pattern)
    }
}

impl FromStr for PathRule {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let pattern = text.strip_prefix('!').unwrap_or(text).trim_end_matches('/');
        ensure!(
            pattern.starts_with('/') && !pattern.contains('\n'),
            "{text:?} must be a path from the root, such as /usr/share/doc/*"
        );
        Ok(Self { keeps: text.starts_with('!'), pattern: pattern.parse()? })
    }
}

impl fmt::Display for PathRule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}", if self.keeps { "!" } else { "" }, self.pattern)
    }
}

rigboot_formats::serde_as_string!(PathRule);

/// The last rule that matches decides.
pub fn excludes(rules: &[PathRule], path: &Path) -> bool {
    let path = Path::new("/").join(path);
    let applies = |rule: &&PathRule| {
        let reach = if rule.keeps { 1 } else { usize::MAX };
        path.ancestors().take(reach).any(|part| rule.pattern.matches(&part.to_string_lossy()))
    };
    rules.iter().rev().find(applies).is_some_and(|rule| !rule.keeps)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_are_anchored_at_the_root_and_the_last_one_wins() {
        let rules =
            ["/run", "/usr/share/doc/*", "!/usr/share/doc/*/copyright"].map(|r| r.parse().unwrap());
        for (path, excluded) in [
            ("run/x/y", true),
            ("opt/app/run/x", false),
            ("runner", false),
            ("usr/share/doc", false),
            ("usr/share/doc/apt/NEWS", true),
            ("usr/share/doc/apt/copyright", false),
        ] {
            assert_eq!(excludes(&rules, Path::new(path)), excluded, "{path}");
        }
    }
}
