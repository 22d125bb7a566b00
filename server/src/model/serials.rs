//! Decides which of a machine's serial numbers a neighbour can neither guess nor overhear.

use std::collections::BTreeSet;

use rigboot_formats::wire::Evidence;
use rigboot_formats::{Hex, Mac};

/// Only a serial number's hash is ever stored.
pub type SerialHash = Hex<16>;

// Each further number in a registration would be one more guess for a forger.
const MAX_BOARD_SERIALS: usize = 2;
const MAX_PART_SERIALS: usize = 64;

const MIN_LENGTH: usize = 5;
const MIN_DIFFERENT_CHARACTERS: usize = 4;
/// Firmware that has no number says such things as "To be filled by O.E.M.", "Default string",
/// "System Serial Number" and "MB-1234567890".
const PLACEHOLDERS: [&str; 20] = [
    "12345",
    "54321",
    "000700080009",
    "ABCDEF",
    "APPLICABLE",
    "ASSETTAG",
    "AVAILABLE",
    "DEADBEEF",
    "DEFAULT",
    "EMPTY",
    "FILLED",
    "INVALID",
    "NODIMM",
    "PRESENT",
    "SERIAL",
    "SERNUM",
    "SPECIFIED",
    "STRING",
    "UNDEFINED",
    "UNKNOWN",
];

/// Returns the hashes of the usable serial numbers of the mainboard, and those of its parts.
pub fn usable(evidence: &Evidence, mac: Mac) -> [BTreeSet<SerialHash>; 2] {
    let hashes = |serials: &[String], context: &str, limit: usize| {
        let serials = serials.iter().map(|serial| normalise(serial)).filter(|serial| {
            !is_placeholder(serial)
                && !follows_from_mac(serial, mac)
                && !evidence.uuid.is_some_and(|uuid| follows_from_uuid(serial, uuid.0))
        });
        let hash = |serial: String| {
            let hash = blake3::derive_key(context, serial.as_bytes());
            Hex(std::array::from_fn(|index| hash[index]))
        };
        serials.take(limit).map(hash).collect()
    };
    [
        hashes(&evidence.board_serials, "rigboot board serial", MAX_BOARD_SERIALS),
        hashes(&evidence.part_serials, "rigboot part serial", MAX_PART_SERIALS),
    ]
}

/// A firmware update may change the padding or the case of a number.
fn normalise(serial: &str) -> String {
    serial.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_ascii_uppercase()
}

fn is_placeholder(serial: &str) -> bool {
    serial.trim_start_matches('0').len() < MIN_LENGTH
        || BTreeSet::from_iter(serial.bytes()).len() < MIN_DIFFERENT_CHARACTERS
        || PLACEHOLDERS.iter().any(|placeholder| serial.contains(placeholder))
}

fn digits<'a>(bytes: impl IntoIterator<Item = &'a u8>) -> String {
    bytes.into_iter().map(|byte| format!("{byte:02X}")).collect()
}

/// The ports of one board differ in the last byte of their MACs, so the three before it count too.
fn follows_from_mac(serial: &str, mac: Mac) -> bool {
    [&mac.0[2..5], &mac.0[3..]]
        .iter()
        .any(|part| serial.contains(&digits(*part)) || serial.contains(&digits(part.iter().rev())))
}

/// PXE firmware and iPXE send the UUID in clear, as DHCP option 97. Hypervisors make the serial
/// number from the UUID's digits. Dell and HPE put the number's characters into the UUID's bytes.
fn follows_from_uuid(serial: &str, uuid: [u8; 16]) -> bool {
    let mut as_written = uuid;
    for field in [0..4, 4..6, 6..8] {
        as_written[field].reverse();
    }
    serial.contains(&digits(&uuid[10..]))
        || [uuid, as_written].iter().any(|order| digits(order).contains(serial))
        || serial.bytes().all(|character| uuid.iter().any(|byte| byte & 0x7f == character))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAC: Mac = Mac([0x70, 0x85, 0xc2, 0x4e, 0x19, 0xa7]);
    /// These are the bytes of the UUID 564d9a1c-77b2-e803-5f41-c9d06be2a718.
    const UUID: &str = "1c9a4d56b27703e85f41c9d06be2a718";

    fn board(serial: &str, uuid: &str) -> BTreeSet<SerialHash> {
        let uuid = Some(uuid.parse().unwrap());
        let evidence = Evidence { board_serials: vec![serial.into()], uuid, ..Evidence::default() };
        let [board, _] = usable(&evidence, MAC);
        board
    }

    #[test]
    fn placeholders_and_what_the_network_sees_are_no_serial_numbers() {
        for serial in [
            "",
            "To be filled by O.E.M.",
            "Default string",
            "System Serial Number",
            "Not Specified",
            "N/A",
            "None",
            "SerNum0",
            "MB-1234567890",
            "00000000",
            "FFFFFFFF",
            "00000217",
            "03000200-0400-0500-0006-000700080009",
            "70:85:c2:4e:19:a7",
            "7085C24E19A8",
            "a7194effffc28570",
            "VMware-56 4d 9a 1c 77 b2 e8 03-5f 41 c9 d0 6b e2 a7 18",
            "564d9a1c-77b2",
        ] {
            assert!(board(serial, UUID).is_empty(), "{serial}");
        }
        let dell = "44454c4c420010358054b4c04f564432";
        assert!(board("4B5TVD2", dell).is_empty());
        assert_eq!(board(".4B5TVD2.CNIVC0079F0412.", dell).len(), 1);
    }

    #[test]
    fn a_real_number_counts_however_it_is_padded() {
        for serial in ["M80-B3014700926", "170705843901377", "4B5TVD2", "e41c07b2"] {
            assert_eq!(board(serial, UUID).len(), 1, "{serial}");
            assert_eq!(board(&format!(" {} ", serial.to_lowercase()), UUID), board(serial, UUID));
        }
    }

    #[test]
    fn one_registration_holds_few_guesses_and_a_part_cannot_pass_as_a_board() {
        let guesses = Vec::from_iter((0..200).map(|number| format!("M80-B{number}")));
        let evidence = Evidence {
            board_serials: guesses.clone(),
            part_serials: guesses,
            ..Default::default()
        };
        let [board, parts] = usable(&evidence, MAC);
        assert_eq!([board.len(), parts.len()], [MAX_BOARD_SERIALS, MAX_PART_SERIALS]);
        assert!(board.is_disjoint(&parts));
    }
}
