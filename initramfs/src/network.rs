//! Brings up the NIC that booted, and keeps its lease until systemd takes over.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use mozim::{DhcpV4Client, DhcpV4Config, DhcpV4Lease, DhcpV4State};
use rigboot_delivery::retry::Delays;
use rigboot_delivery::{files, journal};
use rigboot_formats::Mac;
use rigboot_formats::image::NETCONSOLE_MODULE;
use rigboot_formats::kernel_args::HeadArgs;
use rigboot_formats::wire::{MTU, Route};
use rtnetlink::packet_route::address::{AddressAttribute, CacheInfo};
use rtnetlink::packet_route::route::{RouteProtocol, RouteScope};
use rtnetlink::{Handle, LinkUnspec, RouteMessageBuilder};
use tokio::time::{sleep, timeout};

use crate::modules::ModuleLoader;
use crate::reporter::{Reporter, restart};

/// The uptime, in milliseconds, at which the lease is due for renewal.
const RENEWAL_FILE: &str = "/run/rigboot/renewal.json";
const ATTEMPT: Duration = Duration::from_secs(12);
const POLL: Duration = Duration::from_millis(50);

/// This is systemd-networkd's metric for DHCP routes, so that it adopts the init's route.
const ROUTE_METRIC: u32 = 1024;

pub struct Nic {
    name: String,
    index: u32,
    mac: Mac,
}

fn attribute<T: std::str::FromStr>(interface: &Path, name: &str) -> Option<T> {
    fs::read_to_string(interface.join(name)).ok()?.trim().parse().ok()
}

fn netlink() -> Result<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    Ok(handle)
}

async fn wait_for<T>(mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    loop {
        let found = look();
        if found.is_some() || started.elapsed() > ATTEMPT {
            return found;
        }
        sleep(POLL).await;
    }
}

/// Brings up the NIC and never gives up, because spanning tree can drop every frame for a minute
/// after link-up. Each attempt looks for the NIC anew, since a USB NIC may come back under another
/// name. Other ports stay down, so they cannot hold up the boot.
pub async fn bring_up(mac: Mac, drivers: &mut ModuleLoader<'_>, reporter: &Reporter) -> String {
    let started = Instant::now();
    let mut attempt = async || -> Result<String> {
        let look = || {
            drivers.probe();
            Nic::find(mac)
        };
        let nic = wait_for(look).await;
        // After a reboot the head sends all drivers, because this kernel never contacted it.
        if nic.is_none() && started.elapsed() > ATTEMPT * 2 && !drivers.has_all_drivers() {
            restart(&format!("the driver for the card that iPXE named finds no NIC {mac}"));
        }
        let nic = nic.with_context(|| {
            format!("the NIC {mac}; is its driver in the profile's modules.boot?")
        })?;
        (netlink()?.link().set(LinkUnspec::new_with_index(nic.index).up().build()).execute().await)
            .with_context(|| format!("{} to come up", nic.name))?;
        let carrier = || (attribute(&nic.sysfs(), "carrier") == Some(1)).then_some(());
        wait_for(carrier).await.with_context(|| format!("a link on {}", nic.name))?;
        let lease = nic.lease().await.with_context(|| format!("DHCP on {}", nic.name))?;
        Ok(format!("{} has {}/{}", nic.name, lease.yiaddr, lease.prefix_length()))
    };
    let mut delays = Delays::default();
    loop {
        match attempt().await {
            Ok(summary) => {
                tokio::spawn(keep_lease(mac));
                return summary;
            }
            Err(error) => reporter.note(format!("waiting for {error:#}")),
        }
        delays.wait().await;
    }
}

/// Renews for as long as this stage lasts, which may be days if the boot is stuck.
pub async fn keep_lease(mac: Mac) {
    while let (Ok(due), Some(nic)) = (files::read_json::<u64>(RENEWAL_FILE), Nic::find(mac)) {
        sleep(Duration::from_millis(due.saturating_sub(journal::uptime_ms()).max(1000))).await;
        if nic.lease().await.is_err() {
            sleep(ATTEMPT).await;
        }
    }
}

impl Nic {
    fn find(mac: Mac) -> Option<Self> {
        let mut interfaces = fs::read_dir("/sys/class/net").ok()?.flatten();
        let entry = interfaces.find(|entry| attribute(&entry.path(), "address") == Some(mac))?;
        Some(Self {
            name: entry.file_name().into_string().ok()?,
            index: attribute(&entry.path(), "ifindex")?,
            mac,
        })
    }

    fn sysfs(&self) -> PathBuf {
        Path::new("/sys/class/net").join(&self.name)
    }

    async fn lease(&self) -> Result<DhcpV4Lease> {
        timeout(ATTEMPT, self.try_lease()).await.context("no answer")?
    }

    async fn try_lease(&self) -> Result<DhcpV4Lease> {
        let mut config = DhcpV4Config::new(&self.name);
        config.set_iface_index(self.index).set_iface_mac_raw(&self.mac.0)?.use_mac_as_client_id();
        let mut client = DhcpV4Client::init(config, None).await?;
        loop {
            if let DhcpV4State::Done(lease) = client.run().await? {
                self.configure(&lease).await?;
                return Ok(*lease);
            }
        }
    }

    async fn configure(&self, lease: &DhcpV4Lease) -> Result<()> {
        let netlink = netlink()?;
        // A lifetime marks the address as leased, so systemd-networkd keeps it while it renews.
        let mut lifetime = CacheInfo::default();
        lifetime.ifa_preferred = lease.lease_time_sec;
        lifetime.ifa_valid = lease.lease_time_sec;
        let mut address =
            netlink.address().add(self.index, lease.yiaddr.into(), lease.prefix_length()).replace();
        address.message_mut().attributes.push(AddressAttribute::CacheInfo(lifetime));
        address.execute().await?;
        // A NIC that refuses the MTU, or one faulty route, must not keep the node from booting.
        if let Some(mtu) = lease.mtu.filter(|mtu| MTU.contains(mtu)) {
            let link = LinkUnspec::new_with_index(self.index).mtu(mtu.into()).build();
            if let Err(error) = netlink.link().set(link).execute().await {
                eprintln!("rigboot: {} does not take the MTU {mtu}: {error}", self.name);
            }
        }
        for route in routes_of(lease) {
            let message = RouteMessageBuilder::<Ipv4Addr>::new()
                .destination_prefix(route.destination, route.prefix_length)
                .output_interface(self.index)
                .protocol(RouteProtocol::Dhcp)
                .priority(ROUTE_METRIC);
            let message = match route.via {
                Ipv4Addr::UNSPECIFIED => message.scope(RouteScope::Link),
                via => message.gateway(via).onlink(),
            };
            if let Err(error) = netlink.route().add(message.build()).replace().execute().await {
                eprintln!("rigboot: cannot add the route {route}: {error}");
            }
        }
        let due = journal::uptime_ms() + u64::from(lease.t1_sec) * 1000;
        files::replace(RENEWAL_FILE, 0o644, due.to_string())
    }
}

/// A lease that has classless routes must not have its router used (RFC 3442).
fn routes_of(lease: &DhcpV4Lease) -> Vec<Route> {
    let route = |destination, prefix_length, via| Route { destination, prefix_length, via };
    match lease.classless_routes.as_deref() {
        None | Some([]) => {
            let router = lease.gateways.iter().flatten().take(1);
            router.map(|router| route(Ipv4Addr::UNSPECIFIED, 0, *router)).collect()
        }
        Some(all) => {
            all.iter().map(|one| route(one.destination, one.prefix_length, one.router)).collect()
        }
    }
}

/// Finds the node's address that faces the head.
pub fn address_towards(head: SocketAddrV4) -> Result<Ipv4Addr> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect(head).context("there is no route to the head")?;
    let SocketAddr::V4(local) = socket.local_addr()? else { bail!("there is no IPv4 address") };
    Ok(*local.ip())
}

/// Sends the kernel's log, from its first line, to the head. We must have talked to the head
/// already: without the next hop's MAC, netconsole would broadcast to the whole rack.
pub fn start_netconsole(mac: Mac, head: &HeadArgs, drivers: &mut ModuleLoader<'_>) -> Result<()> {
    let nic = Nic::find(mac).context("the NIC is gone")?;
    let address = head.http.ip().to_string();
    let table = fs::read_to_string("/proc/net/arp")?;
    let neighbours = Vec::from_iter(table.lines().filter_map(|line| {
        match Vec::from_iter(line.split_whitespace())[..] {
            [neighbour, _, "0x2", mac, ..] => Some((neighbour, mac)),
            _ => None,
        }
    }));
    // If the head is not a neighbour, the neighbour that the node has talked to is the router.
    let (_, next_hop) =
        (neighbours.iter().find(|(neighbour, _)| *neighbour == address).or(neighbours.first()))
            .context("no next hop")?;
    let target = format!("netconsole=+@/{},{}@{address}/{next_hop}", nic.name, head.log_port);
    drivers.load_with(NETCONSOLE_MODULE, &std::ffi::CString::new(target)?)
}

/// Hands the NIC to systemd-networkd, and takes DHCP off all other ports.
pub fn write_networkd_settings(mac: Mac) -> Result<()> {
    let settings = format!(
        "[Match]\nMACAddress={mac}\nKind=!*\n\n\
         [Network]\nDHCP=ipv4\nIPv6AcceptRA=no\n\
         # The address outlives its lease while the head is away.\nKeepConfiguration=dynamic\n\n\
         [DHCPv4]\nClientIdentifier=mac\nUseHostname=no\nUseDomains=yes\nUseMTU=yes\n"
    );
    files::replace("/etc/systemd/network/90-rigboot-any.network", 0o644, "")?;
    files::replace("/etc/systemd/network/80-rigboot-boot.network", 0o644, settings)
}
