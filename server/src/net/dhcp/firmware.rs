//! Tells from a request what kind of firmware is asking.

use std::fmt;

use dhcproto::v4::OptionCode;

use super::request::{DhcpOptions, Request};

const IPXE_FEATURES: u8 = 175;
const IPXE_HTTP: u8 = 19;
const IPXE_BZIMAGE: u8 = 24;
const IPXE_EFI: u8 = 36;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Firmware {
    BiosPxe,
    UefiPxe,
    UefiHttp,
    /// This iPXE can run our script. It may have come from the NIC's ROM or from the head.
    Ipxe {
        bios: bool,
    },
    /// The number is the one in option 93.
    OtherArchitecture(u16),
}

impl Firmware {
    /// Returns `None` for an operating system.
    pub fn of(request: &Request) -> Option<Self> {
        let class = request.option(OptionCode::ClassIdentifier).unwrap_or_default();
        let user_class = request.option(OptionCode::UserClass).unwrap_or_default();
        let says_ipxe =
            request.option(IPXE_FEATURES).is_some() || matches!(user_class, b"iPXE" | b"\x04iPXE");
        if !class.starts_with(b"PXEClient") && !class.starts_with(b"HTTPClient") && !says_ipxe {
            return None;
        }
        let listed =
            request.option(OptionCode::ClientSystemArchitecture).and_then(<[u8]>::first_chunk);
        // The class reads "PXEClient:Arch:00007:UNDI:003016".
        let in_class = || str::from_utf8(class).ok()?.split(':').nth(2)?.parse().ok();
        let architecture = listed.copied().map(u16::from_be_bytes).or_else(in_class).unwrap_or(0);

        // The name alone is not enough: VirtualBox's iPXE cannot load Linux, and FlexBoot is an
        // iPXE under another name. The ones that we serve list these features, so none loops.
        let mut features = DhcpOptions::default();
        features.read(request.option(IPXE_FEATURES).unwrap_or_default());
        let has = |feature| features.get(feature).is_some();
        Some(match architecture {
            0 | 7 | 9 | 16 if has(IPXE_HTTP) && (has(IPXE_BZIMAGE) || has(IPXE_EFI)) => {
                Self::Ipxe { bios: architecture == 0 }
            }
            0 => Self::BiosPxe,
            // RFC 4578 had 7 and 9 the wrong way round, so x86-64 firmware sends either.
            7 | 9 => Self::UefiPxe,
            16 => Self::UefiHttp,
            other => Self::OtherArchitecture(other),
        })
    }
}

impl fmt::Display for Firmware {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::BiosPxe => "BIOS PXE",
            Self::UefiPxe => "UEFI PXE",
            Self::UefiHttp => "UEFI HTTP boot",
            Self::Ipxe { .. } => "iPXE",
            Self::OtherArchitecture(6 | 15) => "32-bit UEFI",
            Self::OtherArchitecture(10 | 11 | 18 | 19 | 21..=24) => "ARM firmware",
            Self::OtherArchitecture(25..=30) => "RISC-V firmware",
            Self::OtherArchitecture(number) => {
                return write!(out, "firmware of architecture {number}");
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use dhcproto::v4::MessageType;

    use super::super::request::tests::packet;
    use super::*;

    fn of(options: &[(u8, &[u8])]) -> Option<Firmware> {
        Firmware::of(&Request::parse(&packet(MessageType::Discover, 1, options)).unwrap())
    }

    const PXE: (u8, &[u8]) = (60, b"PXEClient:Arch:00000:UNDI:002001");

    #[test]
    fn firmware_is_told_by_its_architecture() {
        assert_eq!(of(&[(60, b"udhcp 1.37")]), None);
        assert_eq!(of(&[PXE]), Some(Firmware::BiosPxe));
        assert_eq!(of(&[PXE, (93, &[0, 7, 0, 0])]), Some(Firmware::UefiPxe));
        assert_eq!(of(&[PXE, (93, &[0, 9])]), Some(Firmware::UefiPxe));
        assert_eq!(of(&[(60, b"HTTPClient:Arch:00016:UNDI:003001")]), Some(Firmware::UefiHttp));
        assert_eq!(
            of(&[PXE, (93, &[0, 11]), (175, &[19, 1, 1, 36, 1, 1])]),
            Some(Firmware::OtherArchitecture(11))
        );
    }

    #[test]
    fn an_ipxe_rom_is_judged_by_its_features_and_not_its_name() {
        let virtualbox = [PXE, (77, b"iPXE"), (175, &[19, 1, 1, 21, 1, 1])];
        assert_eq!(of(&virtualbox), Some(Firmware::BiosPxe));
        let flexboot = [PXE, (175, &[177, 5, 1, 0x15, 0xb3, 0x10, 3, 19, 1, 1, 24, 1, 1])];
        assert_eq!(of(&flexboot), Some(Firmware::Ipxe { bios: true }));
    }
}
