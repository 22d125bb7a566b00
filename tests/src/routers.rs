//! Other DHCP servers and relays on a site's network.

use rigboot_formats::Mac;
use rigboot_lab::{Network, Process};

use crate::{HEAD_ADDRESS, Site, debian, wait_for_text};

/// Starts an office router at 10.77.0.2 that leases 10.77.9.x, and names 10.77.0.3 for DNS.
pub fn start_router(site: &Site) -> (Network, Process) {
    let host = site.client_host();
    let mut dnsmasq = host.command("/usr/sbin/dnsmasq");
    dnsmasq.args(["--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping"]);
    dnsmasq.args(["--leasefile-ro", "--dhcp-range=10.77.9.1,10.77.9.99,2m"]);
    dnsmasq.arg("--dhcp-option=option:dns-server,10.77.0.3");
    let mut dnsmasq = Process::start(&mut dnsmasq, &site.data.path("dnsmasq.log")).unwrap();
    wait_for_text("IP range 10.77.9.1", || {
        dnsmasq.require_running().unwrap();
        dnsmasq.log()
    });
    (host, dnsmasq)
}

/// Starts the site's own DNS server, which knows `www.example.org` and `filer`. It has the name `big.example.org`
/// at more addresses than a datagram holds.
pub fn start_resolver(site: &Site, host: &Network) -> Process {
    let mut dnsmasq = host.command("/usr/sbin/dnsmasq");
    dnsmasq.args(["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"]);
    dnsmasq.args(["--log-queries", "--local=/#/", "--host-record=www.example.org,192.0.2.80"]);
    dnsmasq.args(["--cname=alias.example.org,www.example.org", "--host-record=filer,192.0.2.81"]);
    dnsmasq.args((1..=100).map(|host| format!("--host-record=big.example.org,198.51.100.{host}")));
    let mut dnsmasq = Process::start(&mut dnsmasq, &site.data.path("resolver.log")).unwrap();
    wait_for_text("started", || {
        dnsmasq.require_running().unwrap();
        dnsmasq.log()
    });
    dnsmasq
}

/// Plugs the head's `uplink`, at 192.0.2.1, into another network. That has the address 192.0.2.2, and
/// a route to the nodes.
pub fn add_outside(site: &Site) -> Network {
    let outside = Network::new(Some("192.0.2.2/24")).unwrap();
    outside.plug(&site.network, "uplink", Mac([2, 0, 0, 0, 1, 3])).unwrap();
    site.network.run("ip address add 192.0.2.1/24 dev uplink").unwrap();
    outside.run("ip route add 10.77.0.0/16 via 192.0.2.1").unwrap();
    outside
}

/// These settings serve the subnet behind [`start_relay`].
pub const RELAYED: &str = "[[network]]\nsubnet = '10.78.0.0/24'\nrouter = '10.78.0.1'";

/// Adds a rack on 10.78.0.0/24, behind a router whose relay adds option 82 and wants it back.
pub fn start_relay(site: &Site) -> (Network, Process) {
    start_relay_with(site, "-iu up0")
}

/// `uplink` is the option by which dhcrelay is told of its interface `up0`.
pub fn start_relay_with(site: &Site, uplink: &str) -> (Network, Process) {
    let rack = Network::new(Some("10.78.0.1/24")).unwrap();
    site.network.plug(&rack, "up0", Mac([2, 0, 0, 0, 1, 1])).unwrap();
    rack.run("ip address add 10.77.0.2/16 dev up0").unwrap();
    rack.run("sysctl net.ipv4.ip_forward=1").unwrap();
    site.network.run("ip route add 10.78.0.0/24 via 10.77.0.2").unwrap();
    let line =
        format!("dhcrelay -4 -d --no-pid -a -D -id {} {uplink} {HEAD_ADDRESS}", Network::BRIDGE);
    let relay =
        Process::start(&mut debian::tool(&rack, &line), &site.data.path("relay.log")).unwrap();
    (rack, relay)
}
