//! Brings up the NIC that booted, and keeps its lease until systemd takes over.

use std::fs;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mozim::{DhcpV4Client, DhcpV4Config, DhcpV4Lease, DhcpV4State};
use rigboot_delivery::retry::Delays;
use rigboot_delivery::{files, journal};
use rigboot_formats::Mac;
use rigboot_formats::image::{NETCONSOLE_MODULE, VLAN_MODULE};
use rigboot_formats::kernel_args::{HeadArgs, KernelArgs};
use rigboot_formats::wire::{BOOT_INTERFACE, MTU, Route};
use rtnetlink::packet_route::address::{AddressAttribute, CacheInfo};
use rtnetlink::packet_route::route::{RouteProtocol, RouteScope};
use rtnetlink::{Handle, LinkUnspec, LinkVlan, RouteMessageBuilder};
use tokio::time::{sleep, timeout};

use crate::modules::ModuleLoader;
use crate::reporter::{Reporter, restart};

/// The uptime, in milliseconds, at which the lease is due for renewal.
const RENEWAL_FILE: &str = "/run/rigboot/renewal.json";
const INTERFACES: &str = "/sys/class/net";
const ATTEMPT: Duration = Duration::from_secs(12);
const POLL: Duration = Duration::from_millis(50);

/// This is systemd-networkd's metric for DHCP routes, so that it adopts the init's route.
const ROUTE_METRIC: u32 = 1024;

/// Relays may drop a request of under 300 bytes, and the client cannot pad one. Asking for these
/// options, which are not assigned to anything, makes it long enough.
const FILLER_OPTIONS: [RangeInclusive<u8>; 2] = [163..=174, 178..=207];

/// The NIC that the node booted from, and the tag of its boot network.
#[derive(Clone, Copy)]
pub struct BootLink {
    pub mac: Mac,
    pub vlan: Option<u16>,
}

impl BootLink {
    pub fn of(arguments: &KernelArgs) -> Option<Self> {
        Some(Self { mac: arguments.boot_mac?, vlan: arguments.vlan })
    }

    pub fn vlan_name(self) -> Option<String> {
        self.vlan.map(|id| format!("{BOOT_INTERFACE}.{id}"))
    }

    /// Returns the interface that has the lease.
    fn leased(self) -> Option<Nic> {
        match self.vlan_name() {
            Some(name) => Nic::at(&Path::new(INTERFACES).join(name)),
            None => Nic::find(self.mac),
        }
    }

    pub fn mtu(self) -> Option<u16> {
        attribute(&self.leased()?.sysfs(), "mtu")
    }

    /// Removes the VLAN from the NIC, so that it can be made anew on a bond.
    pub async fn remove_vlan(self) -> Result<()> {
        let Some(vlan) = self.vlan.and_then(|_| self.leased()) else { return Ok(()) };
        Ok(netlink()?.link().del(vlan.index).execute().await?)
    }
}

struct Nic {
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
pub async fn bring_up(
    link: BootLink,
    drivers: &mut ModuleLoader<'_>,
    reporter: &Reporter,
) -> String {
    let mac = link.mac;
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
        if let (Some(name), Some(id), None) = (link.vlan_name(), link.vlan, link.leased()) {
            drivers.load(VLAN_MODULE)?;
            let vlan = LinkVlan::new(&name, nic.index, id).up().build();
            netlink()?.link().add(vlan).execute().await.with_context(|| format!("VLAN {id}"))?;
        }
        let nic = link.leased().context("the NIC, which is gone")?;
        let lease = nic.lease().await.with_context(|| format!("DHCP on {}", nic.name))?;
        Ok(format!("{} has {}/{}", nic.name, lease.yiaddr, lease.prefix_length()))
    };
    let mut delays = Delays::default();
    loop {
        match attempt().await {
            Ok(summary) => {
                tokio::spawn(keep_lease(link));
                return summary;
            }
            Err(error) => reporter.note(format!("waiting for {error:#}")),
        }
        delays.wait().await;
    }
}

/// Renews for as long as this stage lasts, which may be days if the boot is stuck.
pub async fn keep_lease(link: BootLink) {
    while let (Ok(due), Some(nic)) = (files::read_json::<u64>(RENEWAL_FILE), link.leased()) {
        sleep(Duration::from_millis(due.saturating_sub(journal::uptime_ms()).max(1000))).await;
        if nic.lease().await.is_err() {
            sleep(ATTEMPT).await;
        }
    }
}

impl Nic {
    /// A VLAN has its NIC's MAC, and no device.
    fn find(mac: Mac) -> Option<Self> {
        let all = fs::read_dir(INTERFACES).ok()?.flatten().map(|entry| entry.path());
        let mut nics =
            all.filter(|path| path.join("device").exists()).flat_map(|path| Self::at(&path));
        nics.find(|nic| nic.mac == mac)
    }

    fn at(path: &Path) -> Option<Self> {
        Some(Self {
            name: path.file_name()?.to_str()?.into(),
            index: attribute(path, "ifindex")?,
            mac: attribute(path, "address")?,
        })
    }

    fn sysfs(&self) -> PathBuf {
        Path::new(INTERFACES).join(&self.name)
    }

    async fn lease(&self) -> Result<DhcpV4Lease> {
        timeout(ATTEMPT, self.try_lease()).await.context("no answer")?
    }

    async fn try_lease(&self) -> Result<DhcpV4Lease> {
        let mut config = DhcpV4Config::new(&self.name);
        config.set_iface_index(self.index).set_iface_mac_raw(&self.mac.0)?.use_mac_as_client_id();
        config.request_extra_dhcp_opts(&Vec::from_iter(FILLER_OPTIONS.into_iter().flatten()));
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
            // A VLAN's MTU cannot exceed that of its NIC.
            for index in Nic::find(self.mac).map(|nic| nic.index).into_iter().chain([self.index]) {
                let link = LinkUnspec::new_with_index(index).mtu(mtu.into()).build();
                if let Err(error) = netlink.link().set(link).execute().await {
                    eprintln!("rigboot: {} does not take the MTU {mtu}: {error}", self.name);
                    break;
                }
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

/// Sends the kernel's log, from its first line, to the head. We must have talked to the head
/// already: without the next hop's MAC, netconsole would broadcast to the whole rack.
pub fn start_netconsole(
    link: BootLink,
    head: &HeadArgs,
    drivers: &mut ModuleLoader<'_>,
) -> Result<()> {
    let nic = link.leased().context("the NIC is gone")?;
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
