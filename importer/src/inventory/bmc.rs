//! Recognises the names of a baseboard management controller, whose MAC and address stand beside
//! the node's in most inventories.

pub const LEFT_OUT: &str = "left out as a BMC";

/// These are the general names, and those of Dell, HPE, Lenovo, Cisco, Fujitsu and Oracle.
const NAMES: [&str; 14] = [
    "bmc",
    "ipmi",
    "oob",
    "oobm",
    "outofband",
    "redfish",
    "idrac",
    "drac",
    "ilo",
    "imm",
    "xcc",
    "cimc",
    "irmc",
    "ilom",
];

fn words(text: &str) -> impl Iterator<Item = String> {
    let words = text.split(|character: char| !character.is_ascii_alphabetic());
    words.filter(|word| !word.is_empty()).map(str::to_ascii_lowercase)
}

/// This holds for `BMC IP`, `ipmiaddr`, `gpu1-ilo` and `gpu1.ipmi.example.org`, but not for `silo1`.
pub fn is_mentioned_in(text: &str) -> bool {
    // These three begin no ordinary word, so they count even with more letters after them.
    let is_name = |word: String| {
        NAMES.contains(&word.as_str())
            || ["bmc", "ipmi", "idrac"].iter().any(|name| word.starts_with(name))
    };
    words(text).any(is_name) || String::from_iter(words(text)).contains("outofband")
}

/// This holds for `iDRAC 9`, but not for `R640 with iDRAC`.
pub fn is_all_of(text: &str) -> bool {
    NAMES.contains(&String::from_iter(words(text)).as_str())
}

/// Some sites call the BMC's network "management", and others the network that nodes boot from.
pub fn may_be_meant_by(text: &str) -> bool {
    words(text).any(|word| ["mgmt", "mgt", "management"].contains(&word.as_str()))
}
