//! The head as the nodes' gateway. Outside is another network namespace.

use std::net::{Ipv4Addr, UdpSocket};
use std::process::Command;
use std::time::Duration;

use rigboot_formats::Mac;
use rigboot_lab::{Network, Process};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::routers::add_outside;
use rigboot_tests::{
    Data, HEAD_ADDRESS, Site, assert_contains, outputs_of, program, wait_for_text, wait_until,
};

const PLAIN: &str = "allow_other_dhcp = true";
const GATEWAY: &str = "allow_other_dhcp = true\ngateway = true";
const OUTSIDE: &str = "192.0.2.2";
const THIRD: &str = "198.51.100.2";

/// A head with a node, the outside, and a third network that is none of Rigboot's.
struct Networks {
    site: Site,
    node: SimulatedNode,
    outside: Network,
    third: Network,
}

impl Networks {
    /// The head reaches the third network through `interface`.
    fn start(name: &str, interface: &str) -> Self {
        let mut site = Site::new(Data::with_filler(name), GATEWAY);
        // A new namespace inherits the host's forwarding.
        site.network.run("sysctl net.ipv4.ip_forward=0").unwrap();
        site.start_head();
        let outside = add_outside(&site);
        let third = Network::new(Some(&format!("{THIRD}/24"))).unwrap();
        third.plug(&site.network, interface, Mac([2, 0, 0, 0, 1, 4])).unwrap();
        site.network.run(&format!("ip address add 198.51.100.1/24 dev {interface}")).unwrap();
        third.run("ip route add default via 198.51.100.1").unwrap();
        outside.run("ip route add 198.51.100.0/24 via 192.0.2.1").unwrap();
        let node = SimulatedNode::join(&site, 1, &[]);
        assert_eq!(node.lease_option("router"), Some(HEAD_ADDRESS));
        node.host.run(&format!("ip route add default via {HEAD_ADDRESS}")).unwrap();
        Self { site, node, outside, third }
    }

    fn start_gateway(&self, command: &mut Command) -> Process {
        let gateway = Process::start(command, &self.site.data.path("gateway.log")).unwrap();
        wait_for_text("the head is the gateway of 10.77.0.0/16", || gateway.log());
        gateway
    }

    fn wait_until_the_node_gets_out(&self) {
        wait_until("the node gets out", || {
            exchange(&self.node.host, &self.outside, OUTSIDE).is_some()
        });
        assert_eq!(exchange(&self.node.host, &self.outside, OUTSIDE), Some([192, 0, 2, 1].into()));
    }

    /// The packets of the node follow the same paths, so their arrival shows that this one is lost.
    #[track_caller]
    fn assert_blocked(&self, from: &Network, to: &Network, address: &str) {
        let (_sender, receiver) = send(from, to, address);
        self.wait_until_the_node_gets_out();
        assert!(receiver.recv(&mut [0]).is_err(), "a packet reached {address}");
    }

    fn on_head(&self, line: &str) -> String {
        self.site.network.run(line).unwrap()
    }

    fn forwards(&self) -> bool {
        self.on_head("sysctl --all --pattern ^net.ipv4.conf.*[.]forwarding$").contains("= 1")
    }
}

fn send(from: &Network, to: &Network, address: &str) -> (UdpSocket, UdpSocket) {
    let [sender, receiver] = [from, to].map(|host| {
        let socket = host.inside(|| UdpSocket::bind("0.0.0.0:0")).unwrap().unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
        socket
    });
    sender.send_to(b"?", (address, receiver.local_addr().unwrap().port())).unwrap();
    (sender, receiver)
}

/// Sends a datagram there and back, and returns the source address that it arrived with.
fn exchange(from: &Network, to: &Network, address: &str) -> Option<Ipv4Addr> {
    let (sender, receiver) = send(from, to, address);
    let (_, source) = receiver.recv_from(&mut [0]).ok()?;
    receiver.send_to(b"!", source).unwrap();
    sender.recv(&mut [0]).ok()?;
    source.ip().to_string().parse().ok()
}

fn doctor(site: &Site) -> String {
    outputs_of(&mut site.command(&["doctor"])).stdout
}

#[test]
fn the_nodes_get_out_nothing_else_gets_through_and_nothing_stays_behind() {
    let networks = Networks::start("gateway", "third");
    let Networks { site, node, outside, third } = &networks;
    let mut gateway = networks.start_gateway(&mut site.command(&["gateway"]));
    networks.assert_blocked(outside, &node.host, "10.77.0.10");
    networks.assert_blocked(third, outside, OUTSIDE);
    networks.assert_blocked(outside, third, THIRD);
    third.run("ip address add 10.77.5.5/32 dev lab0").unwrap();
    third.run("ip route replace default via 198.51.100.1 src 10.77.5.5").unwrap();
    networks.assert_blocked(third, outside, OUTSIDE);
    assert_contains(&doctor(site), "the head is the gateway of 10.77.0.0/16\n");

    networks.on_head("nft flush ruleset");
    wait_for_text("masquerade", || networks.on_head("nft list ruleset"));

    let (sender, receiver) = send(&node.host, outside, OUTSIDE);
    let (_, source) = receiver.recv_from(&mut [0]).unwrap();
    assert!(gateway.stop().unwrap().success());
    assert!(!networks.forwards());
    let gateway = networks.start_gateway(&mut site.command(&["gateway"]));
    receiver.send_to(b"!", source).unwrap();
    sender.recv(&mut [0]).expect("a connection did not outlast a restart");

    drop(gateway);
    site.configure(PLAIN);
    let gateway =
        Process::start(&mut site.command(&["gateway"]), &site.data.path("last.log")).unwrap();
    wait_for_text("nothing is routed", || gateway.log());
    assert!(!networks.forwards());
    assert_eq!(networks.on_head("nft list ruleset"), "");
}

#[test]
fn the_gateway_works_in_a_container_beside_dockers_rules_and_leaves_those_as_they_were() {
    let networks = Networks::start("gateway-docker", "docker0");
    let Networks { site, node, outside, third: container } = &networks;
    networks.on_head("sysctl net.ipv4.ip_forward=1");
    let kinds = ["iptables-nft", "iptables-legacy"];
    for iptables in kinds {
        for rule in ["-P FORWARD DROP", "-A FORWARD -i docker0 -j ACCEPT"] {
            networks.on_head(&format!("{iptables} {rule}"));
        }
        let replies = "-A FORWARD -o docker0 -m conntrack --ctstate ESTABLISHED -j ACCEPT";
        networks.on_head(&format!("{iptables} {replies}"));
    }
    let rules = || kinds.map(|iptables| networks.on_head(&format!("{iptables} -S")));
    let before = rules();
    let mut contained = site.network.command("unshare");
    let script = r#"mount --bind -o ro /proc/sys /proc/sys &&
        exec setpriv --bounding-set=-all,+net_admin,+net_raw,+dac_override "$0" gateway"#;
    contained.args(["--mount", "sh", "-c", script]).arg(program("rigboot"));
    let gateway = networks.start_gateway(contained.env("RIGBOOT_DATA", &site.data.0));
    networks.assert_blocked(outside, &node.host, "10.77.0.10");
    networks.assert_blocked(&node.host, container, THIRD);
    wait_until("a container gets out", || exchange(container, outside, OUTSIDE).is_some());

    site.configure(PLAIN);
    wait_for_text("nothing is routed", || gateway.log());
    assert_eq!(rules(), before);
    assert!(networks.forwards());
}

#[test]
fn the_nodes_of_two_networks_reach_each_other_and_only_one_gets_out() {
    let second = "[[network]]\ninterface = 'second'\nallow_other_dhcp = true";
    let mut site = Site::new(Data::with_filler("gateway-two"), &format!("{GATEWAY}\n{second}"));
    let rack = Network::new(Some("10.79.0.5/24")).unwrap();
    rack.plug(&site.network, "second", Mac([2, 0, 0, 0, 1, 2])).unwrap();
    rack.run("ip route add default via 10.79.0.1").unwrap();
    for line in [
        "ip address add 10.79.0.1/24 dev second",
        "sysctl net.ipv4.ip_forward=0",
        "iptables-nft -P FORWARD DROP",
    ] {
        site.network.run(line).unwrap();
    }
    site.start_head();
    let outside = add_outside(&site);
    let node = SimulatedNode::join(&site, 1, &[]);
    node.host.run(&format!("ip route add default via {HEAD_ADDRESS}")).unwrap();
    let networks = Networks { site, node, outside, third: rack };
    let Networks { site, node, outside, third: rack } = &networks;
    let _gateway = networks.start_gateway(&mut site.command(&["gateway"]));
    for (from, to, address, source) in [
        (&node.host, rack, "10.79.0.5", node.address),
        (rack, &node.host, "10.77.0.10", [10, 79, 0, 5].into()),
    ] {
        wait_until("the nodes reach each other", || exchange(from, to, address) == Some(source));
    }
    networks.assert_blocked(rack, outside, OUTSIDE);
}

#[test]
fn the_head_and_doctor_say_when_the_nodes_have_no_way_out() {
    let site = Site::start_with_filler("no-gateway", PLAIN);
    for said in [site.head_log(), doctor(&site)] {
        assert_contains(&said, "the nodes on 10.77.0.0/16 have no gateway");
    }
    site.network.run("sysctl net.ipv4.ip_forward=0").unwrap();
    site.configure(&format!("{PLAIN}\nrouter = '{HEAD_ADDRESS}'"));
    assert_contains(&doctor(&site), "have the head as their router, and it forwards nothing");
    site.configure(GATEWAY);
    assert_contains(&doctor(&site), "`rigboot gateway` does not run");
    site.wait_for_log("`rigboot gateway` does not run");
}
