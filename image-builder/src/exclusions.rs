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
    /// Matches all that lies below a match of `pattern`, unless `pattern` does that itself.
    below: Option<Glob>,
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
        let (keeps, is_open) = (text.starts_with('!'), pattern.ends_with('*'));
        let below = (!keeps && !is_open).then(|| format!("{pattern}/*").parse());
        Ok(Self { keeps, pattern: pattern.parse()?, below: below.transpose()? })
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
    let path = path.to_string_lossy();
    let applies = |rule: &&PathRule| {
        rule.pattern.matches(&path) || rule.below.as_ref().is_some_and(|below| below.matches(&path))
    };
    rules.iter().rev().find(applies).is_some_and(|rule| !rule.keeps)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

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

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_rule_drops_a_path_if_it_matches_the_path_or_a_folder_above(
            text in "(/(a|b|\\*|\\*\\*|a\\*|\\*b|\\?|\\[ab\\])){1,3}",
            path in "(/[ab]{1,2}){1,5}",
        ) {
            let (rule, path): (PathRule, _) = (text.parse().unwrap(), Path::new(&path));
            let expected = path.ancestors().any(|part| rule.pattern.matches(&part.to_string_lossy()));
            prop_assert_eq!(excludes(&[rule], path), expected);
        }
    }
}
