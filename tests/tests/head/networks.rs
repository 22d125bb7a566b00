//! Other DHCP servers and several interfaces, as far as packets alone can show them.

use std::net::UdpSocket;

use dhcproto::v4::{DhcpOption, Message, MessageType, OptionCode};
use dhcproto::{Decodable, Encodable};
use rigboot_formats::{Mac, wire};
use rigboot_lab::{Network, Process};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::routers::start_router;
use rigboot_tests::{
    Data, HEAD_ADDRESS, Site, TIMEOUT, assert_contains, outputs_of, wait_for_text, wait_until,
};

/// A head that leases no addresses, the router that does, and a client of the router.
struct ProxySite {
    site: Site,
    client: SimulatedNode,
    socket: UdpSocket,
    _router: (Network, Process),
}

impl ProxySite {
    fn start(name: &str) -> Self {
        let mut site = Site::new(Data::with_filler(name), "proxy = true");
        let router = start_router(&site);
        site.start_head();
        let client = SimulatedNode::join(&site, 1, &[]);
        assert!(client.address.to_string().starts_with("10.77.9."));
        let socket = client.host.inside(|| UdpSocket::bind("0.0.0.0:68")).unwrap().unwrap();
        socket.set_read_timeout(Some(TIMEOUT / 10)).unwrap();
        Self { site, client, socket, _router: router }
    }

    fn approve(&self, mac: Mac) {
        self.site.data.rigboot(&["node", "approve", &mac.to_string()]);
    }

    /// Sends a request to the head alone, as firmware of this architecture would.
    fn send(&self, mac: Mac, kind: MessageType, port: u16, architecture: u16) {
        let mut request = Message::default();
        let options = request.set_chaddr(&mac.0).set_ciaddr(self.client.address).opts_mut();
        options.insert(DhcpOption::MessageType(kind));
        options.insert(DhcpOption::ClassIdentifier(
            format!("PXEClient:Arch:{architecture:05}").into(),
        ));
        self.socket.send_to(&request.to_vec().unwrap(), (HEAD_ADDRESS, port)).unwrap();
    }

    fn receive(&self) -> Message {
        let mut packet = [0; 1500];
        let length = self.socket.recv(&mut packet).expect("the head does not answer");
        Message::from_bytes(&packet[..length]).unwrap()
    }

    /// The head answers requests in order. So if the first answer is to a known machine that asked
    /// after the client, the client got none.
    #[track_caller]
    fn assert_client_is_ignored(&self) {
        let known = Mac([2, 0, 0, 0, 0, 99]);
        self.approve(known);
        for mac in [self.client.mac, known] {
            self.send(mac, MessageType::Discover, 67, 0);
        }
        assert_eq!(self.receive().chaddr(), known.0);
    }
}

#[test]
fn beside_a_router_the_head_refuses_to_lease_unless_that_is_allowed() {
    let mut site = Site::new(Data::with_filler("other-dhcp"), "");
    let _router = start_router(&site);
    for command in ["serve", "doctor"] {
        let outputs = outputs_of(&mut site.command(&[command]));
        assert_contains(
            &outputs.both(),
            "the DHCP server 10.77.0.2 already hands out addresses on lab0; use --proxy",
        );
        assert_eq!(outputs.code, Some(1));
    }
    site.configure("allow_other_dhcp = true");
    site.start_head();
}

#[test]
fn a_proxy_ignores_an_unknown_machine_and_says_how_to_approve_it() {
    let proxy = ProxySite::start("proxy-unknown");
    proxy.assert_client_is_ignored();
    assert_contains(
        &proxy.site.data.rigboot(&["node", "list"]),
        "not a known machine; to boot it, run `rigboot node approve 02:00:00:00:00:01`",
    );
    assert_contains(&proxy.client.script(), "cannot boot yet");
}

#[test]
fn a_proxy_boots_an_approved_machine_until_it_is_forgotten() {
    let mut proxy = ProxySite::start("proxy");
    proxy.approve(proxy.client.mac);
    proxy.site.kill_head();
    proxy.site.start_head();
    let skip_discovery = DhcpOption::VendorExtensions(vec![6, 1, 8, 255]);
    for (kind, port, architecture, file, vendor_options) in [
        (MessageType::Discover, 67, 0, "undionly.kpxe", Some(&skip_discovery)),
        (MessageType::Discover, 67, 7, "snponly.efi", None),
        (MessageType::Request, 4011, 7, "snponly.efi", None),
    ] {
        proxy.send(proxy.client.mac, kind, port, architecture);
        let reply = proxy.receive();
        assert!(reply.yiaddr().is_unspecified());
        assert_eq!(reply.siaddr().to_string(), HEAD_ADDRESS);
        assert!(reply.fname().unwrap().starts_with(file.as_bytes()));
        assert_eq!(
            reply.opts().get(OptionCode::ClassIdentifier),
            Some(&DhcpOption::ClassIdentifier(b"PXEClient".into()))
        );
        assert_eq!(reply.opts().get(OptionCode::VendorExtensions), vendor_options);
    }

    assert!(proxy.site.lists_node(proxy.client.mac));
    proxy.site.data.rigboot(&["node", "forget", "rig-020000000001"]);
    assert!(!proxy.site.lists_node(proxy.client.mac));
    proxy.assert_client_is_ignored();
}

#[test]
fn a_proxy_follows_a_node_whose_kernel_gets_another_address_than_its_loader() {
    let proxy = ProxySite::start("proxy-address");
    let client = &proxy.client;
    proxy.approve(client.mac);
    proxy.send(client.mac, MessageType::Discover, 67, 0);
    proxy.receive();
    let boot = client.begin_boot().boot;
    client.host.run("ip address flush dev eth0").unwrap();
    client.host.run("ip address add 10.77.9.200/16 dev eth0").unwrap();
    client.curl(&["--json", r#"{"events":[]}"#], &wire::early_report_path(boot));
    assert_eq!(proxy.site.node(client.mac)["address"], "10.77.9.200");
}

#[test]
fn each_interface_gets_its_own_subnet_and_a_full_range_is_reported() {
    let settings = "[[network]]\ninterface = 'second'\nrange = '10.79.0.5-10.79.0.5'";
    let mut site = Site::new(Data::with_filler("subnets"), settings);
    let second = Network::new(None).unwrap();
    second.plug(&site.network, "second", Mac([2, 0, 0, 0, 1, 2])).unwrap();
    site.network.run("ip address add 10.79.0.1/24 dev second").unwrap();
    site.start_head();
    for (number, network, address, head_address) in
        [(1, &site.network, "10.77.0.10", HEAD_ADDRESS), (2, &second, "10.79.0.5", "10.79.0.1")]
    {
        let client = SimulatedNode::join_on(&site, network, number, &["0x3c:505845436c69656e74"]);
        assert_eq!(client.lease_option("ip"), Some(address));
        assert_eq!(client.lease_option("siaddr"), Some(head_address));
        assert_eq!(client.lease_option("vendor"), None, "only a proxy may call itself PXEClient");
    }

    let late = Network::new(None).unwrap();
    second.plug(&late, "eth0", Mac([2, 0, 0, 0, 0, 4])).unwrap();
    let mut udhcpc = late.command("busybox");
    udhcpc.args("udhcpc -f -t 0 -T 1 -i eth0 -V PXEClient -s /bin/true".split(' '));
    let udhcpc = Process::start(&mut udhcpc, &site.data.path("udhcpc.log")).unwrap();
    wait_for_text("every address of 10.79.0.5-10.79.0.5 is leased", || {
        site.data.rigboot(&["node", "list"])
    });
    // A client that is offered an address selects it, and sends no further DISCOVER.
    let discovers = || udhcpc.log().matches("discover").count();
    let refused = discovers();
    wait_until("the client asks again", || discovers() > refused);
    assert!(!udhcpc.log().contains("select"), "{}", udhcpc.tail());
}
