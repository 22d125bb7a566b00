use std::fmt;
use std::str::FromStr;

use anyhow::{Result, anyhow};

/// An Ethernet address: a node's identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// The spelling for URLs, file names and `BOOTIF=`.
    pub fn dashed(&self) -> String {
        self.joined("-")
    }

    pub fn joined(&self, separator: &str) -> String {
        self.0.map(|byte| format!("{byte:02x}")).join(separator)
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.joined(":"))
    }
}

impl FromStr for Mac {
    type Err = anyhow::Error;

    /// Reads the spellings of Linux, Windows, Cisco, BSD and bare labels, in either case.
    fn from_str(text: &str) -> Result<Self> {
        let groups: Vec<&str> = text.trim().split([':', '-', '.', ' ']).collect();
        let digits: String = if groups.len() == 6 && groups.iter().all(|group| !group.is_empty()) {
            groups.iter().map(|group| format!("{group:0>2}")).collect()
        } else if groups.iter().all(|group| group.len() * groups.len() == 12) {
            groups.concat()
        } else {
            String::new()
        };
        let mut bytes = [0; 6];
        hex::decode_to_slice(digits, &mut bytes)
            .map_err(|_| anyhow!("{text:?} is not a MAC address; write it as 52:54:00:12:34:56"))?;
        Ok(Self(bytes))
    }
}

crate::serde_as_string!(Mac);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn common_spellings_agree() {
        for text in [
            "52:54:00:AB:0c:01",
            "52-54-00-ab-0c-01",
            "5254.00ab.0c01",
            "525400AB0C01",
            "52:54:0:ab:c:1",
        ] {
            assert_eq!(text.parse::<Mac>().unwrap(), Mac([0x52, 0x54, 0, 0xab, 0x0c, 1]), "{text}");
        }
        for text in ["", "52:54:00:ab:0c", "52:54::ab:0c:01", "5:25400ab0c01", "52:54:00:ab:0c:0g"]
        {
            assert!(text.parse::<Mac>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_parses_survives_printing(text in "[0-9a-fA-Fé:. -]{0,20}|[0-9a-f]{12}") {
            if let Ok(mac) = text.parse::<Mac>() {
                prop_assert_eq!(mac.dashed().parse::<Mac>().unwrap(), mac);
            }
        }
    }
}
