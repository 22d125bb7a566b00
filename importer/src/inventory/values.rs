//! Reads MACs, addresses and names as people and their tools write them.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::text::printable;
use rigboot_formats::{Mac, Name};

use super::{Key, bmc, limits};

/// This stands for a workbook's cell that holds a date or a time.
pub const DATE: &str = "#DATE!";
/// This stands for a number with a fraction, in which `1.10` and `1.1` are the same.
pub const FRACTION: &str = "#FRACTION!";
/// This stands for a formula that was saved without its result.
pub const UNCALCULATED: &str = "#FORMULA!";

/// Refuses text that was damaged on its way into the file.
pub fn check_intact(key: Key, text: &str) -> Result<()> {
    ensure!(
        text.chars().count() <= limits::MAX_VALUE_CHARS,
        "the {key} is longer than the limit of {} characters",
        limits::MAX_VALUE_CHARS
    );
    ensure!(
        !text.contains(char::REPLACEMENT_CHARACTER),
        "the {key} \"{}\" holds a character that is not UTF-8; save the file as CSV UTF-8",
        printable(text, 80)
    );
    ensure!(
        text != DATE && text != FRACTION,
        "the spreadsheet has turned the {key} into a date, a time or a decimal number; \
         format the column as text, and enter it again"
    );
    ensure!(
        text != UNCALCULATED,
        "the {key} is a formula with no result; open the workbook in a spreadsheet, and save it"
    );
    Ok(())
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ';', '|', '\n']).map(str::trim).filter(|item| !item.is_empty())
}

fn parse_mac(text: &str) -> Result<Mac> {
    // An address such as `192.168.100.200` has twelve digits too.
    ensure!(text.parse::<Ipv4Addr>().is_err(), "{text} is an IP address, and not a MAC");
    // A word processor makes dashes of hyphens.
    text.replace(['\u{2010}', '\u{2011}', '\u{2013}', '\u{2014}'], "-").parse()
}

fn mac(text: &str) -> Result<Mac> {
    let mac = parse_mac(text)?;
    ensure!(
        mac.0[0] & 1 == 0 && mac.0 != [0; 6],
        "{mac} cannot be a machine's MAC; look for a typing error"
    );
    Ok(mac)
}

/// Splits a list of MACs. Each comes with the host name that xCAT writes after a `!`.
fn mac_items(list: &str) -> impl Iterator<Item = (&str, &str)> {
    items(list).flat_map(|item| {
        // Spaces may part two MACs, or the digits of one.
        let is_list = item.split_whitespace().all(|word| word.len() >= 12);
        let words = item.split(move |character: char| is_list && character.is_whitespace());
        words.filter(|word| !word.is_empty()).map(|word| word.split_once('!').unwrap_or((word, "")))
    })
}

/// Reads the MACs of the node `name`, of which the first is the one that it boots from.
pub fn macs(list: &str, name: &str) -> Result<Vec<Mac>> {
    if parse_mac(list).is_err() && list.replace(',', ".").parse::<f64>().is_ok_and(f64::is_finite) {
        bail!(
            "the spreadsheet has turned a MAC into the number {list}; \
             format the column as text, and enter it again"
        );
    }
    let (mut own, mut without_address, mut elsewhere) = (Vec::new(), Vec::new(), Vec::new());
    for (text, host) in mac_items(list) {
        let mac = mac(text)?;
        match host {
            _ if bmc::is_mentioned_in(host) => {}
            "*NOIP*" => without_address.push(mac),
            _ if host.is_empty() || host.eq_ignore_ascii_case(name) => own.push(mac),
            // Another host name stands for another address.
            _ => elsewhere.push(mac),
        }
    }
    Ok([if own.is_empty() { elsewhere } else { own }, without_address].concat())
}

/// InfiniBand's hardware addresses have 20 bytes, and its GUIDs have 8.
pub fn is_infiniband_address(text: &str) -> bool {
    let is_byte = |group: &str| group.len() == 2 && u8::from_str_radix(group, 16).is_ok();
    [8, 20].contains(&text.split(':').count()) && text.split(':').all(is_byte)
}

/// Returns `None` for an IPv6 address. NetBox writes each address with the length of its prefix.
fn address(text: &str) -> Result<Option<Ipv4Addr>> {
    let host = match text.split_once('/') {
        Some((host, prefix)) if prefix.parse::<u8>().is_ok() => host,
        _ => text,
    };
    if host.parse::<Ipv6Addr>().is_ok() {
        return Ok(None);
    }
    host.parse().ok().with_context(|| format!("{text:?} is not an IPv4 address")).map(Some)
}

/// Reads the IPv4 addresses in a list.
pub fn addresses(list: &str) -> Result<Vec<Ipv4Addr>> {
    ensure!(
        !(list.starts_with('|') && list.ends_with('|')),
        "{list:?} is one of xCAT's patterns; export with `lsdef -z`, which fills them in"
    );
    if list.eq_ignore_ascii_case("dhcp") {
        return Ok(Vec::new());
    }
    let words = items(list).flat_map(str::split_whitespace);
    words.filter_map(|word| address(word).transpose()).collect()
}

/// Returns how many MACs a cell holds, or 0 if it holds anything else.
pub fn count_macs(cell: &str) -> usize {
    let counted = mac_items(cell).map(|(text, _)| is_mac(text).then_some(1));
    counted.sum::<Option<_>>().unwrap_or(0)
}

/// Returns how many addresses a cell holds, or 0 if it holds anything else.
pub fn count_addresses(cell: &str) -> usize {
    let may_hold_any = cell.starts_with(|first: char| first.is_ascii_hexdigit())
        && cell.contains('.')
        && cell.len() <= limits::MAX_VALUE_CHARS;
    if may_hold_any { addresses(cell).map_or(0, |all| all.len()) } else { 0 }
}

pub fn is_mac(text: &str) -> bool {
    (11..=30).contains(&text.len()) && parse_mac(text).is_ok()
}

/// This holds for a MAC with a typing error too, and for one that has become a number.
pub fn resembles_mac(text: &str) -> bool {
    let letters = text.chars().filter(|character| character.is_alphanumeric()).count();
    let digits = text.chars().filter(char::is_ascii_hexdigit).count();
    let is_large_number = text.replace(',', ".").parse::<f64>().is_ok_and(|number| number > 1e9);
    ((10..=14).contains(&letters) && digits + 2 >= letters) || is_large_number
}

/// Underscores and spaces become dashes.
pub fn group_name(text: &str) -> Result<Name> {
    // The error must quote the text as the file has it.
    text.replace(['_', ' '], "-").parse().or_else(|_| text.parse())
}

/// Takes the domain off, and then reads the rest as [`group_name`] does.
pub fn host_name(text: &str) -> Result<Name> {
    let has_letter = |label: &str| label.contains(|letter: char| letter.is_ascii_alphabetic());
    let is_in_domain = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
    match text.strip_suffix('.').unwrap_or(text).split_once('.') {
        // Neither `10.0.0.5` nor `rig.1` has a domain.
        Some((host, domain))
            if has_letter(host)
                && domain.chars().all(is_in_domain)
                && domain.rsplit('.').next().is_some_and(has_letter) =>
        {
            group_name(host)
        }
        _ => group_name(text),
    }
}
