//! Says what a column holds, from its heading alone.
//!
//! A heading counts only if each of its words is known. So `NIC1 MAC address` is a node's MAC, and
//! `BMC MAC`, `Gateway IP` and whatever else someone may invent are not.

use super::grid::Row;
use crate::inventory::Key;

/// These are the headings of the other keys, the likeliest first.
const WHOLE_HEADINGS: [(Key, &str); 4] = [
    (
        Key::Name,
        "hostname nodename name node host rigname rig machine machinename servername devicename \
         computername workername shortname fqdn dnsname",
    ),
    (Key::Group, "group groupname"),
    (Key::Switch, "switch switchname"),
    (Key::Outlet, "outlet pduoutlet"),
];

#[derive(Clone, Copy, PartialEq)]
enum Word {
    Mac,
    Ip,
    Ipv4,
    Address,
    /// Before "address" this means a MAC, and otherwise nothing.
    Hardware,
    /// This says that the node boots through that NIC.
    Boot,
    /// Omnia's nodes boot from their "admin" network. Elsewhere it may be the BMC's.
    Admin,
    /// This says nothing against the value being the node's.
    Neutral,
}

const WORDS: [(Word, &str); 8] = [
    (Word::Mac, "mac macs"),
    (Word::Ip, "ip ips"),
    (Word::Ipv4, "ipv"),
    (
        Word::Address,
        "address addresses addr adresse dirección indirizzo endereço адрес 地址 アドレス",
    ),
    (Word::Hardware, "hw hardware physical ethernet"),
    (Word::Boot, "boot netboot pxe primary provision provisioning install"),
    (Word::Admin, "admin"),
    (
        Word::Neutral,
        "nic lan lom eth port interface onboard host node server rig machine system os static fixed \
         reserved",
    ),
];

/// Keeps the letters and digits, in lower case.
pub fn fold(heading: &str) -> String {
    heading.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// This holds for `eth0`, `enp1s0`, `NIC.Slot.1` and `Ethernet 2`.
pub fn is_interface_name(text: &str) -> bool {
    const STEMS: &str = "eth eno ens enp em ib ibp ibs bond nic lan lom port mgmt ethernet";
    let stem = text.split(|letter: char| !letter.is_alphabetic()).next().unwrap_or("");
    text.contains(|letter: char| letter.is_ascii_digit())
        && STEMS.split(' ').any(|own| own.eq_ignore_ascii_case(stem))
}

/// Returns `None` if any part of the heading is unknown.
fn words_of(heading: &str) -> Option<Vec<Word>> {
    let is_ethernet_port = |word: &&str| word.starts_with(['e', 'E']) && is_interface_name(word);
    let parts = heading.split(|letter: char| !letter.is_alphanumeric());
    let folded = fold(&String::from_iter(parts.filter(|part| !is_ethernet_port(part))));
    if ["ipv6", "ip6", "addr6", "address6"].iter().any(|ipv6| folded.contains(ipv6)) {
        return None;
    }
    let mut words = Vec::new();
    let mut rest = folded.as_str();
    loop {
        rest = rest.trim_start_matches(|letter: char| letter.is_ascii_digit());
        if rest.is_empty() {
            return Some(words);
        }
        let all = WORDS.iter().flat_map(|(word, texts)| texts.split(' ').map(|text| (*word, text)));
        let (word, text) =
            all.filter(|(_, text)| rest.starts_with(text)).max_by_key(|(_, text)| text.len())?;
        words.push(word);
        rest = &rest[text.len()..];
    }
}

/// Returns the key that a column holds, and its rank. Of two columns for one key, the one with the
/// lower rank is taken. All MAC columns of the same rank are taken together.
pub fn meaning(heading: &str) -> Option<(Key, usize)> {
    if heading.len() > 100 {
        return None;
    }
    let folded = fold(heading);
    let whole = WHOLE_HEADINGS.iter().find_map(|(key, headings)| {
        Some((*key, headings.split(' ').position(|own| own == folded)?))
    });
    // "PXE server IP" is not the node's.
    if whole.is_some() || folded.contains("pxeserver") || folded.contains("bootserver") {
        return whole;
    }
    let words = words_of(heading)?;
    let has = |word| words.contains(&word);
    let is_ip = has(Word::Ip) || has(Word::Ipv4);
    let is_mac = has(Word::Mac) || (has(Word::Hardware) && has(Word::Address) && !is_ip);
    let is_qualified =
        has(Word::Neutral) || has(Word::Hardware) || heading.contains(char::is_numeric);
    Some(match (is_mac, is_ip) {
        (true, false) => (Key::Mac, usize::from(has(Word::Admin))),
        (false, true) if has(Word::Boot) => (Key::Address, 0),
        (false, true) if has(Word::Ipv4) => (Key::Address, 1),
        (false, true) if !is_qualified => (Key::Address, 2),
        (false, true) => (Key::Address, 3),
        // Beside a better heading, these may be a link's speed and a street.
        (false, false) if folded == "ethernet" => (Key::Mac, 2),
        (false, false) if words == [Word::Address] && !is_qualified => (Key::Address, 4),
        _ => return None,
    })
}

/// Whether the heading says that the node boots through this NIC.
pub fn is_for_booting(heading: &str) -> bool {
    words_of(heading).is_some_and(|words| words.contains(&Word::Boot))
}

/// Returns for how many keys the row has a heading.
pub fn count_known(row: &Row) -> usize {
    let keys = Vec::from_iter(row.cells().filter_map(|(_, cell)| Some(meaning(cell)?.0)));
    Key::ALL.iter().filter(|key| keys.contains(key)).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_qualified_heading_counts_only_if_it_describes_the_node() {
        let macs = "ADMIN_MAC|Primary MAC address|NIC MAC|NIC1 Port 2 MAC|MAC (eth0)|hwaddr|\
            enp1s0 MAC|MacAddress|Adresse MAC|MAC地址|Ethernet|Physical Address|pxe_mac";
        let addresses =
            "ADMIN_IP|IP Addresses|ip_address|IPv4 Address|ipaddr|Host IP|Address|IP-адрес";
        let neither = "BMC IP|BMC_MAC|ipmiaddr|iDRAC MAC|OOB IP|iLO|Mgmt IP|Management MAC|管理MAC|\
            IB_MAC|ib0 IP|Gateway IP|Switch MAC|IPv6 Address|ipaddr6|PXE server IP|Service tag|\
            current address|current group|BMC hostname|MAC / IP|Address 2|Hardware|";
        for (headings, key) in
            [(macs, Some(Key::Mac)), (addresses, Some(Key::Address)), (neither, None)]
        {
            for heading in headings.split('|') {
                assert_eq!(meaning(heading).map(|(key, _)| key), key, "{heading}");
            }
        }
    }
}
