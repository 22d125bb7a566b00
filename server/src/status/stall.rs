//! What it most likely means when a boot falls silent.

use rigboot_formats::wire::Stage;

use crate::model::boot::Milestone;

/// Returns `None` where silence does not mean a stall.
pub fn likely_cause(stage: Option<Stage>, milestone: Option<Milestone>) -> Option<&'static str> {
    Some(match stage {
        Some(Stage::Ready | Stage::Proved) => return None,
        Some(Stage::Plugins) => {
            "started systemd, and its agent never called; see `rigboot node logs`"
        }
        Some(Stage::Root) => {
            "built its root, and never finished its plugins; is the head's TLS port open, and the link fast enough?"
        }
        Some(Stage::Kernel) => {
            "started its kernel, and never built its root; is the link slow or losing packets?"
        }
        None | Some(Stage::Dhcp | Stage::Loader) => match milestone? {
            Milestone::Offered => {
                "never took the offered address; did another DHCP server answer first, or are replies lost?"
            }
            Milestone::OfferedByProxy => {
                "never got an address; is the network's own DHCP server up?"
            }
            Milestone::Leased => {
                "took the offer, never asked for the loader; does a firewall block TFTP (UDP 69)?"
            }
            Milestone::LeasedForHttpBoot => {
                "took the offer, never asked for the loader; does its firmware allow only HTTPS, or a firewall block the head's HTTP port?"
            }
            Milestone::IpxeLeased => {
                "took the offer, never asked for its script; does a firewall block the head's HTTP port?"
            }
            Milestone::LoaderBrokeOff => {
                "asked for the loader, and the transfer broke off; is the link losing packets, or does a firewall block TFTP's replies?"
            }
            Milestone::FetchedIpxe => {
                "fetched iPXE, never started it; under Secure Boot that is normal, and its next boot gets shim; otherwise its switch port may be blocked"
            }
            Milestone::FetchedIpxeForBios => {
                "fetched iPXE under BIOS, and has sent nothing since; is its switch port blocked, or does its NIC need another `loader`?"
            }
            Milestone::FetchedOwnLoader => {
                "fetched your own loader, which never asked for its script; is that an iPXE for this firmware and NIC?"
            }
            Milestone::LoaderStarted => {
                "started its loader, which never asked for its script; is its switch port blocked, or does a firewall block the head's HTTP port?"
            }
            Milestone::ScriptRefused => {
                "asked for the script of another MAC than the one that has its address; list all its NICs in its `mac`"
            }
            Milestone::FetchedShim => {
                "fetched shim, and GRUB never asked what to boot; does its firmware trust Microsoft's UEFI key?"
            }
            Milestone::FetchedScript => {
                "got its script, never fetched the kernel whole; is the link slow or losing packets?"
            }
            Milestone::FetchedSmallStage1 => {
                "fetched its kernel, which never reached the network; its next boot gets all NIC drivers"
            }
            Milestone::FetchedStage1 => {
                "fetched its kernel, which never reached the network; is the NIC's driver in modules.boot, and does its switch port fit the setting `vlan`?"
            }
        },
    })
}
