use std::fmt;
use std::str::FromStr;

use anyhow::{Result, ensure};

/// The name of a node, group, image or plugin. It is safe as a host name, file name and URL part.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// What a node is called until the operator names it.
    pub fn for_unnamed_node(mac: crate::Mac) -> Self {
        Self(format!("rig-{}", mac.joined("")))
    }
}

/// The default name is that of the group of nodes that match no other group, and of the image that
/// a first release uses.
impl Default for Name {
    fn default() -> Self {
        Self("default".into())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.0)
    }
}

impl FromStr for Name {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            (1..=63).contains(&text.len())
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
                && !text.starts_with('-')
                && !text.ends_with('-'),
            "{text:?} is not a valid name; use up to 63 letters, digits and inner dashes"
        );
        Ok(Self(text.to_ascii_lowercase()))
    }
}

crate::serde_as_string!(Name);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_fold_case_and_cannot_be_paths_or_options() {
        assert_eq!("Rig-01".parse::<Name>().unwrap().as_str(), "rig-01");
        for text in ["", "..", "a/b", "-oProxyCommand", "a b", "rig-", &"x".repeat(64)] {
            assert!(text.parse::<Name>().is_err(), "{text}");
        }
    }
}
