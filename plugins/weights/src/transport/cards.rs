//! What the kernel knows about the RDMA cards. libfabric does not say why it leaves a card out.

use std::collections::BTreeSet;
use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use nix::ifaddrs::getifaddrs;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkLayer {
    Other,
    Ethernet,
    InfiniBand,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Card {
    pub name: String,
    /// This is `None` if no port of the card is active.
    pub link: Option<Link>,
    pub addresses: Vec<Ipv4Addr>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    pub layer: LinkLayer,
    /// The rate is 0 if the driver does not give it.
    pub gbits: u32,
}

pub fn of_this_machine() -> Vec<Card> {
    let addresses = getifaddrs()
        .into_iter()
        .flatten()
        .filter_map(|entry| Some((entry.interface_name, entry.address?.as_sockaddr_in()?.ip())));
    read(Path::new("/sys/class/infiniband"), &Vec::from_iter(addresses))
}

/// `addresses` pairs the name of an interface with each of its addresses.
fn read(class: &Path, addresses: &[(String, Ipv4Addr)]) -> Vec<Card> {
    let card = |path: PathBuf| {
        let ports = entries(&path.join("ports"));
        // IPoIB's interfaces hang on the card's device. Those of RoCE, which may be VLANs or bonds,
        // are named in each port's table of GIDs.
        let mut interfaces = BTreeSet::from_iter(names(&path.join("device/net")));
        let gids = ports.iter().flat_map(|port| entries(&port.join("gid_attrs/ndevs")));
        interfaces.extend(gids.map(|gid| text(&gid)));
        let own = addresses.iter().filter(|(interface, _)| interfaces.contains(interface));
        Card {
            name: name(&path),
            link: ports.iter().filter_map(|port| link(port)).max_by_key(|link| link.gbits),
            addresses: own.map(|&(_, address)| address).collect(),
        }
    };
    entries(class).into_iter().map(card).collect()
}

/// The files read like `4: ACTIVE` and `400 Gb/sec (4X NDR)`.
fn link(port: &Path) -> Option<Link> {
    let layer = match text(&port.join("link_layer")).as_str() {
        "InfiniBand" => LinkLayer::InfiniBand,
        "Ethernet" => LinkLayer::Ethernet,
        _ => LinkLayer::Other,
    };
    let rate = text(&port.join("rate"));
    let gbits = rate.split([' ', '.']).next().and_then(|whole| whole.parse().ok()).unwrap_or(0);
    text(&port.join("state")).ends_with("ACTIVE").then_some(Link { layer, gbits })
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
    paths.sort();
    paths
}

fn names(directory: &Path) -> Vec<String> {
    entries(directory).iter().map(|path| name(path)).collect()
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// The kernel fails the read of an unused GID, so an error counts as no text.
fn text(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

#[cfg(test)]
impl Card {
    /// An InfiniBand card with a link, and with the addresses `10.0.0.HOST`.
    pub fn example(name: &str, hosts: &[u8]) -> Self {
        Self {
            name: name.into(),
            link: Some(Link { layer: LinkLayer::InfiniBand, gbits: 400 }),
            addresses: hosts.iter().map(|&host| Ipv4Addr::new(10, 0, 0, host)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_card_has_its_active_link_and_the_addresses_of_its_interfaces() {
        let class = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("mlx5_0/device/net/ib0/mtu", "2044"),
            ("mlx5_0/ports/1/state", "1: DOWN"),
            ("mlx5_0/ports/2/state", "4: ACTIVE"),
            ("mlx5_0/ports/2/rate", "400 Gb/sec (4X NDR)"),
            ("mlx5_0/ports/2/link_layer", "InfiniBand"),
            ("mlx5_1/ports/1/state", "2: INIT"),
            ("rxe0/ports/1/state", "4: ACTIVE"),
            ("rxe0/ports/1/rate", "2.5 Gb/sec (1X SDR)"),
            ("rxe0/ports/1/link_layer", "Ethernet"),
            ("rxe0/ports/1/gid_attrs/ndevs/0", "eth1"),
            ("rxe0/ports/1/gid_attrs/ndevs/1", "eth1.7"),
        ] {
            let path = class.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let addresses = [("eth0", 1), ("ib0", 2), ("eth1.7", 3)]
            .map(|(name, host)| (name.to_string(), Ipv4Addr::new(10, 0, 0, host)));
        let slow = Link { layer: LinkLayer::Ethernet, gbits: 2 };
        let wanted = [
            Card::example("mlx5_0", &[2]),
            Card { link: None, ..Card::example("mlx5_1", &[]) },
            Card { link: Some(slow), ..Card::example("rxe0", &[3]) },
        ];
        assert_eq!(read(class.path(), &addresses), wanted);
        assert_eq!(read(&class.path().join("missing"), &addresses), []);
    }
}
