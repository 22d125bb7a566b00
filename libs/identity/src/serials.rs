//! Reads a machine's serial numbers, from places that only root can read.
//!
//! The head sorts out the placeholders, so that a better list of those needs no new image.

use std::fs;
use std::path::Path;

use rigboot_formats::Hex;
use rigboot_formats::pci::PciDevice;
use rigboot_formats::wire::Evidence;

// These are the types of SMBIOS structures. The chassis is left out, since several nodes may share one.
const SYSTEM: u8 = 1;
const BASEBOARD: u8 = 2;
const PROCESSOR: u8 = 4;
const MEMORY_DEVICE: u8 = 17;
const END_OF_TABLE: u8 = 127;

const FIRST_EXTENDED_CAPABILITY: usize = 0x100;
const DEVICE_SERIAL_NUMBER: u16 = 3;
/// This many capabilities fit into a configuration space, so a longer chain is a loop.
const MAX_CAPABILITIES: usize = 960;

/// `sysfs` is where that file system is mounted. Whatever cannot be read is left out.
pub fn read(sysfs: &Path) -> Evidence {
    let table = fs::read(sysfs.join("firmware/dmi/tables/DMI")).unwrap_or_default();
    let mut evidence = from_smbios(&table);
    // Only GPUs count. A NIC makes this number from its MAC, and bridges often have a fixed one.
    let devices = sysfs.join("bus/pci/devices");
    let gpus = PciDevice::scan(&devices).into_iter().filter(|device| device.gpu_vendor().is_some());
    evidence.part_serials.extend(gpus.filter_map(|gpu| {
        device_serial_number(&fs::read(devices.join(gpu.address).join("config")).ok()?)
    }));
    evidence
}

/// One structure of the SMBIOS table (DMTF DSP0134).
struct Structure<'a> {
    fields: &'a [u8],
    strings: &'a [u8],
}

impl Structure<'_> {
    /// The field at `offset` holds the string's number, counted from 1.
    fn string(&self, offset: usize) -> Option<String> {
        let index = usize::from(*self.fields.get(offset)?).checked_sub(1)?;
        let string = self.strings.split(|&byte| byte == 0).nth(index)?;
        Some(String::from_utf8_lossy(string).into_owned())
    }
}

/// Ends at the first structure that is cut short.
fn structures(mut table: &[u8]) -> impl Iterator<Item = (u8, Structure<'_>)> {
    std::iter::from_fn(move || {
        let &[kind, length @ 4..=255, ..] = table else { return None };
        let (fields, rest) = table.split_at_checked(length.into())?;
        let end = rest.windows(2).position(|pair| pair == [0, 0])?;
        table = &rest[end + 2..];
        (kind != END_OF_TABLE).then_some((kind, Structure { fields, strings: &rest[..end] }))
    })
}

fn from_smbios(table: &[u8]) -> Evidence {
    let mut evidence = Evidence::default();
    for (kind, structure) in structures(table) {
        match kind {
            SYSTEM => {
                let uuid = structure.fields.get(0x08..0x18).and_then(|uuid| uuid.try_into().ok());
                evidence.uuid = uuid.map(Hex);
                evidence.board_serials.extend(structure.string(0x07));
            }
            BASEBOARD => evidence.board_serials.extend(structure.string(0x07)),
            PROCESSOR => evidence.part_serials.extend(structure.string(0x20)),
            MEMORY_DEVICE => evidence.part_serials.extend(structure.string(0x18)),
            _ => {}
        }
    }
    evidence
}

/// Follows the chain of a PCI Express device's extended capabilities.
fn device_serial_number(config: &[u8]) -> Option<String> {
    let mut offset = FIRST_EXTENDED_CAPABILITY;
    for _ in 0..MAX_CAPABILITIES {
        let (header, body) = config.get(offset..)?.split_first_chunk::<4>()?;
        if u16::from_le_bytes([header[0], header[1]]) == DEVICE_SERIAL_NUMBER {
            return Some(format!("{:016x}", u64::from_le_bytes(*body.first_chunk()?)));
        }
        offset = usize::from(u16::from_le_bytes([header[2], header[3]]) >> 4) & !3;
        if offset < FIRST_EXTENDED_CAPABILITY {
            break;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The field at `offset` names the second string, which is `serial`.
    fn structure(kind: u8, length: u8, offset: usize, serial: &str) -> Vec<u8> {
        let mut bytes = vec![0; length.into()];
        bytes[..2].copy_from_slice(&[kind, length]);
        bytes[offset] = 2;
        bytes.extend(format!("maker\0{serial}\0\0").bytes());
        bytes
    }

    fn table() -> Vec<u8> {
        let mut system = structure(SYSTEM, 0x1b, 0x07, "system");
        system[0x08..0x18].fill(9);
        let without_strings = vec![MEMORY_DEVICE, 4, 0, 0, 0, 0];
        [
            system,
            structure(BASEBOARD, 0x0f, 0x07, "board"),
            structure(3, 0x16, 0x07, "chassis"),
            without_strings,
            structure(PROCESSOR, 0x30, 0x20, "cpu"),
            structure(MEMORY_DEVICE, 0x28, 0x18, "module"),
            vec![END_OF_TABLE, 4, 0, 0, 0, 0],
            structure(BASEBOARD, 0x0f, 0x07, "beyond the end"),
        ]
        .concat()
    }

    /// The chain has one other capability, and then the one at `second`.
    fn config_space(second: u16) -> Vec<u8> {
        let mut config = vec![0; 4096];
        config[0x100..0x104].copy_from_slice(&(u32::from(second) << 20 | 0x1_0001).to_le_bytes());
        config[0x200..0x20c].copy_from_slice(&[3, 0, 1, 0, 8, 7, 6, 5, 4, 3, 2, 1]);
        config
    }

    #[test]
    fn the_serial_numbers_of_the_board_the_modules_and_the_gpus_are_read() {
        let sysfs = tempfile::tempdir().unwrap();
        let write = |path: &str, contents: &[u8]| {
            let path = sysfs.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        };
        assert!(read(sysfs.path()).board_serials.is_empty());

        write("firmware/dmi/tables/DMI", &table());
        for (address, class) in [("0000:01:00.0", "0x030000"), ("0000:02:00.0", "0x020000")] {
            let file = |name| format!("bus/pci/devices/{address}/{name}");
            write(&file("vendor"), b"0x10de\n");
            write(&file("device"), b"0x2684\n");
            write(&file("class"), class.as_bytes());
            write(&file("config"), &config_space(0x200));
        }
        let evidence = read(sysfs.path());
        assert_eq!(evidence.board_serials, ["system", "board"]);
        assert_eq!(evidence.part_serials, ["cpu", "module", "0102030405060708"]);
        assert_eq!(evidence.uuid, Some(Hex([9; 16])));
    }

    #[test]
    fn a_chain_of_capabilities_that_ends_or_loops_gives_no_number() {
        for config in [config_space(0), config_space(0x100), vec![0xff; 4096], vec![0; 256]] {
            assert_eq!(device_serial_number(&config), None);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn damage_to_a_table_loses_no_earlier_structure(kept in 64..200_usize, junk: Vec<u8>) {
            let damaged = [&table()[..kept], &junk].concat();
            prop_assert_eq!(&from_smbios(&damaged).board_serials[0], "system");
        }
    }
}
