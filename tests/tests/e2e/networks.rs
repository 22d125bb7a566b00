//! Other DHCP servers, relays and several interfaces, as far as packets alone can show them.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use dhcproto::v4::{DhcpOption, Message, MessageType, OptionCode};
use dhcproto::{Decodable, Encodable};
use rigboot_formats::Mac;
use rigboot_lab::{Network, Process};
use rigboot_tests::{Data, HEAD_ADDRESS, Site, assert_contains, peers, program};

use rigboot_tests::stand_in::StandIn;

/// An office router at 10.77.0.2 that leases 10.77.9.x.
pub fn start_router(site: &Site) -> (Network, Process) {
    let host = site.crowd_host();
    let line = "dnsmasq -d --port=0 --no-ping --leasefile-ro --dhcp-range=10.77.9.1,10.77.9.99,2m";
    let dnsmasq =
        Process::start(&mut peers::command(&host, line), &site.data.path("dnsmasq.log")).unwrap();
    (host, dnsmasq)
}

pub const RELAYED: &str = "[[network]]\nsubnet = '10.78.0.0/24'\nrouter = '10.78.0.1'";

/// A rack on 10.78.0.0/24, behind a router whose relay adds option 82 and wants it back.
pub fn start_relay(site: &Site) -> (Network, Process) {
    let rack = Network::new(Some("10.78.0.1/24")).unwrap();
    site.network.plug(&rack, "up0", Mac([2, 0, 0, 0, 1, 1])).unwrap();
    rack.run("ip address add 10.77.0.2/16 dev up0").unwrap();
    rack.run("sysctl net.ipv4.ip_forward=1").unwrap();
    site.network.run("ip route add 10.78.0.0/24 via 10.77.0.2").unwrap();
    let line =
        format!("dhcrelay -4 -d --no-pid -a -D -id {} -iu up0 {HEAD_ADDRESS}", Network::BRIDGE);
    let relay =
        Process::start(&mut peers::command(&rack, &line), &site.data.path("relay.log")).unwrap();
    (rack, relay)
}

/// What the head, and not the router, answers to firmware of this architecture.
fn ask_head(client: &StandIn, kind: MessageType, port: u16, architecture: u16) -> Option<Message> {
    let mut request = Message::default();
    request
        .set_chaddr(&client.mac.0)
        .set_ciaddr(client.address)
        .opts_mut()
        .insert(DhcpOption::MessageType(kind));
    request
        .opts_mut()
        .insert(DhcpOption::ClassIdentifier(format!("PXEClient:Arch:{architecture:05}").into()));
    let socket = client.host.inside(|| UdpSocket::bind("0.0.0.0:68")).unwrap().unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(3))).unwrap();
    socket
        .send_to(&request.to_vec().unwrap(), SocketAddr::new(HEAD_ADDRESS.parse().unwrap(), port))
        .unwrap();
    let mut packet = [0; 1500];
    socket.recv(&mut packet).ok().map(|length| Message::from_bytes(&packet[..length]).unwrap())
}

#[test]
fn beside_a_router_the_head_refuses_to_lease_and_as_a_proxy_boots_only_known_machines() {
    let mut site = Site::new(Data::new("proxy"), "");
    let _router = start_router(&site);
    for command in ["serve", "doctor"] {
        let output = site
            .network
            .command(program("rigboot"))
            .env("RIGBOOT_DATA", &site.data.0)
            .arg(command)
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert_contains(
            &said,
            "the DHCP server 10.77.0.2 already hands out addresses on lab0; use --proxy",
        );
        assert_eq!(output.status.code(), Some(1));
    }
    site.configure("allow_other_dhcp = true");
    site.start_head();
    site.kill_head();
    site.configure("proxy = true");
    site.start_head();

    let client = StandIn::join(&site, 1, &[]);
    assert!(client.address.to_string().starts_with("10.77.9."));
    assert!(ask_head(&client, MessageType::Discover, 67, 0).is_none());
    assert_contains(
        &site.data.rigboot(&["node", "list"]),
        "not a known machine; to boot it, run `rigboot node approve 02:00:00:00:00:01`",
    );
    assert_contains(&client.script(), "cannot boot yet");

    site.data.rigboot(&["node", "approve", "02:00:00:00:00:01"]);
    site.kill_head();
    site.start_head();
    for (kind, port, architecture, file, vendor_options) in [
        (
            MessageType::Discover,
            67,
            0,
            "undionly.kpxe",
            Some(&DhcpOption::VendorExtensions(vec![6, 1, 8, 255])),
        ),
        (MessageType::Discover, 67, 7, "snponly.efi", None),
        (MessageType::Request, 4011, 7, "snponly.efi", None),
    ] {
        let reply = ask_head(&client, kind, port, architecture).unwrap();
        assert_eq!(
            (reply.yiaddr().is_unspecified(), reply.siaddr().to_string()),
            (true, HEAD_ADDRESS.into())
        );
        assert!(reply.fname().unwrap().starts_with(file.as_bytes()));
        assert_eq!(
            reply.opts().get(OptionCode::ClassIdentifier),
            Some(&DhcpOption::ClassIdentifier(b"PXEClient".into()))
        );
        assert_eq!(reply.opts().get(OptionCode::VendorExtensions), vendor_options);
    }

    // The router gives Linux another address than it gave the loader.
    let boot = client
        .script()
        .parse::<rigboot_formats::kernel_args::KernelArgs>()
        .unwrap()
        .head
        .unwrap()
        .boot;
    client.host.run("ip address flush dev eth0").unwrap();
    client.host.run("ip address add 10.77.9.200/16 dev eth0").unwrap();
    client.curl(&["--json", r#"{"events":[]}"#], &rigboot_formats::wire::early_report_path(boot));
    assert_eq!(site.node(client.mac)["address"], "10.77.9.200");

    site.data.rigboot(&["node", "forget", "rig-020000000001"]);
    assert!(
        site.node(client.mac).is_null()
            && ask_head(&client, MessageType::Discover, 67, 0).is_none()
    );
}

#[test]
fn each_interface_and_each_relay_gets_its_own_subnet_and_the_heads_address_there() {
    let mut site = Site::new(
        Data::new("subnets"),
        &format!("{RELAYED}\n[[network]]\ninterface = 'second'\nrange = '10.79.0.5-10.79.0.5'"),
    );
    let second = Network::new(None).unwrap();
    second.plug(&site.network, "second", Mac([2, 0, 0, 0, 1, 2])).unwrap();
    site.network.run("ip address add 10.79.0.1/24 dev second").unwrap();
    let (rack, _relay) = start_relay(&site);
    site.start_head();
    let options = ["0x3c:505845436c69656e74"];
    for (number, network, expected) in [
        (1, &site.network, ["10.77.0.10", HEAD_ADDRESS]),
        (2, &rack, ["10.78.0.10", HEAD_ADDRESS]),
        (3, &second, ["10.79.0.5", "10.79.0.1"]),
    ] {
        let client = StandIn::join_on(&site, network, number, &options);
        assert_eq!([client.told("ip"), client.told("siaddr")], expected.map(Some));
        assert_eq!(client.told("vendor"), None, "only a proxy may call itself PXEClient");
    }

    let late = Network::new(None).unwrap();
    second.plug(&late, "eth0", Mac([2, 0, 0, 0, 0, 4])).unwrap();
    assert!(
        late.run("busybox udhcpc -f -q -n -t 2 -T 1 -i eth0 -V PXEClient -s /bin/true").is_err()
    );
    assert_contains(
        &site.data.rigboot(&["node", "list"]),
        "every address of 10.79.0.5-10.79.0.5 is leased",
    );
}
