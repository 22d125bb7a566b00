//! Whole files of each format, with the nodes that they must give.

mod dhcp_servers;
mod limits;
mod tables;
mod tools;
mod workbooks;

use proptest::prelude::*;

use super::*;

/// The head serves 10.0.0.0/24, and `rigboot.toml` lists a node named `listed`.
fn options(columns: &[&str]) -> Options {
    Options {
        columns: columns.iter().map(|choice| choice.parse().unwrap()).collect(),
        sheet: None,
        subnets: vec!["10.0.0.0/24".parse().unwrap()],
        listed: [("listed".parse().unwrap(), "02:00:00:00:00:99".parse().unwrap())].into(),
    }
}

fn parse_with(bytes: impl AsRef<[u8]>, columns: &[&str]) -> Result<Inventory> {
    Inventory::parse("nodes".as_ref(), bytes.as_ref(), &options(columns))
}

fn parse(bytes: impl AsRef<[u8]>) -> Result<Inventory> {
    parse_with(bytes, &[])
}

/// Writes each node as its MACs and its other values. `02:00:00:00:00:01` is shortened to `:01`.
#[track_caller]
fn summary(inventory: &Inventory) -> Vec<String> {
    assert_eq!(inventory.faults, []);
    let describe = |node: &Node| {
        let macs = node.macs.iter().map(|mac| mac.to_string().replace("02:00:00:00:00", ""));
        Vec::from_iter(macs.chain(node.values.iter().map(|(_, text)| text.clone()))).join(" ")
    };
    inventory.nodes.iter().map(describe).collect()
}

#[track_caller]
fn nodes(bytes: impl AsRef<[u8]>) -> Vec<String> {
    summary(&parse(bytes).unwrap())
}

/// Returns the lines of the notes that contain `words`.
fn noted(inventory: &Inventory, words: &str) -> Vec<usize> {
    let notes = inventory.notes.iter().filter(|(note, _)| note.contains(words));
    notes.flat_map(|(_, cases)| cases.iter().map(|(line, _)| *line)).collect()
}

#[track_caller]
fn assert_faults(bytes: impl AsRef<[u8]>, expected: &[(usize, &str)]) {
    let mut faults = parse(bytes).unwrap().faults;
    faults.sort();
    let fits = |((line, fault), (wanted_line, words)): (&(usize, String), &(usize, &str))| {
        line == wanted_line && fault.contains(words)
    };
    assert!(faults.len() == expected.len() && faults.iter().zip(expected).all(fits), "{faults:?}");
}

#[track_caller]
fn assert_refused(bytes: impl AsRef<[u8]>, words: &str) {
    let error = format!("{:#}", parse(bytes).unwrap_err());
    assert!(error.starts_with("nodes:") && error.contains(words), "{error}");
}

const SAMPLES: [&str; 8] = [
    tools::NETBOX_INTERFACES,
    tools::WAREWULF,
    tools::XCAT_STANZAS,
    tools::TINKERBELL,
    tools::OMNIA,
    dhcp_servers::DNSMASQ,
    dhcp_servers::DHCPD,
    dhcp_servers::ETHERS,
];

#[test]
fn each_format_reads_the_same_when_windows_has_saved_it() {
    for sample in SAMPLES {
        let saved = format!("\u{feff}{}", sample.replace('\n', "\r\n"));
        assert_eq!(nodes(&saved), nodes(sample));
        assert_eq!(
            nodes(Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes))),
            nodes(sample)
        );
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_refusal_names_the_file(bytes: Vec<u8>) {
        prop_assert!(parse(bytes).err().is_none_or(|error| error.to_string().starts_with("nodes:")));
    }

    #[test]
    fn a_damaged_file_gives_only_messages_that_are_safe_to_print(
        sample in prop::sample::select(&SAMPLES[..]),
        place: prop::sample::Index,
        junk in "[\u{1b}é{}\\[\\]:;,=\"'#!|&* \n.0a-]{1,6}",
    ) {
        let (start, end) = sample.split_at(place.index(sample.len()));
        let messages = match parse(format!("{start}{junk}{end}")) {
            Ok(inventory) => Vec::from_iter(
                inventory.faults.into_iter().chain(inventory.notes.into_values().flatten())
                    .map(|(_, text)| text)
                    .chain(inventory.ignored_columns),
            ),
            Err(error) => vec![format!("{error:#}")],
        };
        prop_assert!(!messages.concat().contains(char::is_control), "{messages:?}");
    }

    /// In the samples, each BMC has a MAC that begins with 0e and an address in 10.0.0.200/29.
    #[test]
    fn a_lost_line_never_gives_a_node_the_mac_or_the_address_of_its_bmc(
        sample in prop::sample::select(&[tools::NETBOX_INTERFACES, tools::OMNIA, dhcp_servers::DNSMASQ, dhcp_servers::DHCPD][..]),
        place: prop::sample::Index,
    ) {
        let mut lines = Vec::from_iter(sample.lines());
        lines.remove(place.index(lines.len()));
        for node in parse(lines.join("\n")).map(|inventory| inventory.nodes).unwrap_or_default() {
            prop_assert!(node.macs.iter().all(|mac| mac.0[0] != 0x0e), "{node:?}");
            prop_assert!(!node.get(Key::Address).unwrap_or("").starts_with("10.0.0.20"), "{node:?}");
        }
    }
}
