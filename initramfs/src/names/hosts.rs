//! The lines in `/etc/hosts` by which a node finds itself and the head without asking anyone.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use rigboot_delivery::client::address_towards;
use rigboot_delivery::files;
use rigboot_formats::Name;
use rigboot_formats::wire::NetworkSettings;

use crate::machine;

pub const PATH: &str = "/etc/hosts";
/// With this argument, the program brings the node's own line up to date.
pub const FOLLOW_ADDRESS: &str = "follow-address";
const OWN_MARK: &str = " # this node";

/// gloo and MPI listen at the address of the host name, so that must be the real one. The head gets
/// no name that the file has `already`.
pub fn lines(
    name: &Name,
    own: Ipv4Addr,
    head: Ipv4Addr,
    network: &NetworkSettings,
    already: &str,
) -> String {
    let uncommented = || already.lines().filter_map(|line| line.split('#').next());
    let is_free = |alias: &&Name| {
        let mut words = uncommented().flat_map(str::split_whitespace);
        *alias != name && !words.any(|word| word.eq_ignore_ascii_case(alias.as_str()))
    };
    let both = |name: &Name| format!(" {name}.{} {name}", network.domain);
    let aliases = String::from_iter(network.head_names.iter().filter(is_free).map(both));
    let head = if aliases.is_empty() { aliases } else { format!("{head}{aliases}\n") };
    format!("{own}{}{OWN_MARK}\n{head}", both(name))
}

/// A DHCP server may give a running node another address.
pub fn follow_address() -> Result<()> {
    let head = machine::kernel_args()?.head.context("no head booted this node")?;
    // Between two leases there is no address, and the next lease brings us here again.
    let Ok(own) = address_towards(head.http) else { return Ok(()) };
    let before = std::fs::read_to_string(PATH)?;
    let after = with_own_address(&before, own);
    if after == before { Ok(()) } else { files::replace(PATH, 0o644, after) }
}

fn with_own_address(hosts: &str, own: Ipv4Addr) -> String {
    let update = |line: &str| match line.split_once(' ') {
        Some((_, names)) if names.trim_end().ends_with(OWN_MARK) => format!("{own} {names}"),
        _ => line.into(),
    };
    hosts.split_inclusive('\n').map(update).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_has_its_present_address_and_the_operators_names_stay_theirs() {
        let head_names = ["head", "boss"].map(|name| name.parse().unwrap()).into();
        let network = NetworkSettings { head_names, ..NetworkSettings::default() };
        let [first, second, head] = [5, 6, 1].map(|host| Ipv4Addr::new(10, 0, 0, host));
        let already = "192.0.2.1 BOSS # not head\n";
        let added = lines(&"rig1".parse().unwrap(), first, head, &network, already);
        assert_eq!(
            with_own_address(&format!("{already}{added}"), second),
            "192.0.2.1 BOSS # not head\n\
             10.0.0.6 rig1.rigboot.internal rig1 # this node\n\
             10.0.0.1 head.rigboot.internal head\n"
        );
    }
}
