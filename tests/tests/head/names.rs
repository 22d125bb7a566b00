//! Names and time, as the nodes and the head's own programs get them.

use std::fs;
use std::net::{TcpListener, UdpSocket};
use std::process::Command;
use std::time::SystemTime;

use rigboot_formats::wire::{self, Inventory, NetworkSettings, NodeSettings};
use rigboot_lab::{Network, Process};
use rigboot_tests::node::{SimulatedNode, look_up};
use rigboot_tests::routers::{add_outside, start_resolver, start_router};
use rigboot_tests::{
    Data, HEAD_ADDRESS, Site, TIMEOUT, assert_contains, outputs_of, program, wait_for_text,
    wait_until,
};

const SEARCH: &str = "search rigboot.internal";

fn named(number: u8, name: &str) -> String {
    format!("\n[[node]]\nmac = '02:00:00:00:00:{number:02x}'\nname = '{name}'\n")
}

/// Boots the node, and returns what it is told about its network.
fn boot(node: &SimulatedNode) -> NetworkSettings {
    let boot = node.begin_boot();
    let settings: NodeSettings = node.block_on(async {
        node.register(&boot, Inventory::default()).await.get(wire::SETTINGS_PATH).await.unwrap()
    });
    settings.network.unwrap()
}

/// Returns a `rigboot` command that has a host name and an `/etc` of its own, which `setup` fills.
fn on_own_machine(site: &Site, setup: &str, verb: &str) -> Command {
    let script = format!(r#"mount -t tmpfs none /etc; {setup}; exec "$0" {verb}"#);
    let mut command = site.network.command("unshare");
    command.args(["--mount", "--uts", "sh", "-ec", &script]).arg(program("rigboot"));
    command.env("RIGBOOT_DATA", &site.data.0).current_dir(&site.data.0);
    command
}

#[test]
fn nodes_and_the_head_resolve_forward_and_back_through_a_rename_and_a_restart() {
    let fixed = named(9, "spare") + "address = '10.77.0.9'";
    let mut site = Site::new(Data::with_filler("names"), &(named(1, "rig1") + &fixed));
    let mut serve = on_own_machine(&site, "hostname Boss.example.org", "serve");
    site.start_head_as(&mut serve);
    let rig1 = SimulatedNode::join(&site, 1, &[]);
    // This one asks DHCP for the name rig1.
    let other = SimulatedNode::join(&site, 2, &["0x0c:72696731"]);
    let lease = ["dns", "ntpsrv", "domain"].map(|name| rig1.lease_option(name).unwrap());
    assert_eq!(lease, [HEAD_ADDRESS, HEAD_ADDRESS, "rigboot.internal"]);
    boot(&rig1);
    boot(&other);
    wait_for_text("10.77.0.11", || rig1.look_up(SEARCH, "rig-020000000002"));
    for (wanted, found) in [
        ("rig1", "10.77.0.10 rig1.rigboot.internal"),
        ("rig1.", "10.77.0.10 rig1"),
        ("10.77.0.10", "10.77.0.10 rig1.rigboot.internal"),
        ("spare", "10.77.0.9 spare.rigboot.internal"),
        ("head", "10.77.0.1 head.rigboot.internal"),
        ("boss", "10.77.0.1 boss.rigboot.internal"),
        ("10.77.0.1", "10.77.0.1 head.rigboot.internal"),
        ("rig7", ""),
    ] {
        for transport in ["", "options use-vc", "options edns0"] {
            assert_eq!(other.look_up(&format!("{SEARCH}\n{transport}"), wanted), found);
        }
    }

    assert_eq!(look_up(&site.network, SEARCH, "rig1"), "10.77.0.10 rig1.rigboot.internal");

    site.configure(&named(1, "renamed"));
    wait_for_text("10.77.0.10", || other.look_up(SEARCH, "renamed"));
    site.kill_head();
    site.start_head_as(&mut serve);
    assert_eq!(other.look_up(SEARCH, "rig1"), "10.77.0.10 rig1.rigboot.internal");
    boot(&rig1);
    wait_until("the old name is gone", || other.look_up(SEARCH, "rig1").is_empty());
    assert_eq!(other.look_up(SEARCH, "10.77.0.10"), "10.77.0.10 renamed.rigboot.internal");
}

#[test]
fn a_proxy_serves_names_and_a_boot_in_anothers_name_does_not_move_that_name() {
    let settings = "proxy = true\ndomain = 'hall.example'\nmtu = 1400".to_owned();
    let settings = settings + &named(1, "rig1") + &named(2, "rig2");
    let mut site = Site::new(Data::with_filler("names-proxy"), &settings);
    let _router = start_router(&site);
    site.start_head();
    let [rig1, rig2] = [1, 2].map(|number| SimulatedNode::join(&site, number, &[]));
    let told = boot(&rig1);
    let zones = Vec::from_iter(told.head_zones.iter().map(ToString::to_string));
    assert_eq!(zones, ["hall.example", "77.10.in-addr.arpa"]);
    assert_eq!((told.time_from_head, told.mtu), (true, Some(1400)));

    rig2.curl(&[], &format!("/boot/v1/scripts/ipxe/{}", rig1.mac.dashed()));
    boot(&rig2);
    wait_for_text("rig2", || rig1.look_up("", &rig2.address.to_string()));
    let found = rig2.look_up("search hall.example", "rig1");
    assert_eq!(found, format!("{} rig1.hall.example", rig1.address));
}

#[test]
fn other_names_go_to_the_sites_resolvers_and_a_dead_one_holds_up_no_nodes_name() {
    let mut site = Site::new(Data::with_filler("names-upstream"), "");
    let outside = add_outside(&site);
    let resolver = start_resolver(&site, &outside);
    let own = "printf 'nameserver 10.77.0.1\\nnameserver 192.0.2.2\\n' >/etc/resolv.conf";
    site.start_head_as(&mut on_own_machine(&site, own, "serve"));
    let node = SimulatedNode::join(&site, 1, &[]);
    assert_eq!(node.look_up("", "www.example.org"), "192.0.2.80 www.example.org");
    let alias = node.look_up("", "alias.example.org");
    assert_eq!(alias, "192.0.2.80 www.example.org alias.example.org");
    assert_eq!(node.look_up("", "big.example.org").matches("198.51.100.").count(), 100);
    assert_eq!(node.look_up("", "rig7.rigboot.internal."), "");
    assert_eq!(node.look_up("", "absent.example.org."), "");
    let asked = wait_for_text("absent.example.org", || resolver.log());
    assert!(!asked.contains("rig7"), "{asked}");
    for transport in ["timeout:1", "timeout:1 use-vc"] {
        assert_eq!(look_up(&outside, &format!("options attempts:1 {transport}"), "head."), "");
    }

    outside.run("ip address add 192.0.2.3/24 dev lab0").unwrap();
    drop(resolver);
    let dead = outside.inside(|| UdpSocket::bind("192.0.2.3:53")).unwrap().unwrap();
    dead.set_read_timeout(Some(TIMEOUT / 10)).unwrap();
    site.configure("dns = ['10.77.0.1', '192.0.2.3']");
    site.wait_for_log("configuration applied");
    let socket = node.host.inside(|| UdpSocket::bind("0.0.0.0:0")).unwrap().unwrap();
    socket.set_read_timeout(Some(TIMEOUT / 10)).unwrap();
    let ask = |id: u8, name: &[u8; 4]| {
        let query = [&[0, id, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 4][..], name, &[0, 0, 1, 0, 1]];
        socket.send_to(&query.concat(), (HEAD_ADDRESS, 53)).unwrap();
    };
    ask(1, b"away");
    dead.recv(&mut [0; 512]).expect("the head does not ask the servers in `dns`");
    ask(2, b"head");
    let ids_and_codes = [(); 2].map(|()| {
        let mut reply = [0; 512];
        socket.recv(&mut reply).unwrap();
        (reply[1], reply[3] & 15)
    });
    assert_eq!(ids_and_codes, [(2, 0), (1, 2)]);
}

fn ask_for_time(host: &Network) -> UdpSocket {
    let socket = host.inside(|| UdpSocket::bind("0.0.0.0:0")).unwrap().unwrap();
    let mut request = [7; 48];
    request[0] = 0x23;
    socket.send_to(&request, (HEAD_ADDRESS, 123)).unwrap();
    socket
}

#[test]
fn the_head_tells_its_time_to_the_nodes_alone() {
    let site = Site::start_with_filler("time", "");
    let outside = add_outside(&site);
    // The reply to this shows that a stranger's packets arrive, and wait for no ARP.
    outside.run("curl --silent --noproxy * http://10.77.0.1:8470/").unwrap();
    let node = site.client_host();
    let now = || (SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() + 2_208_988_800) as u32;
    let (before, strangers, nodes) = (now(), ask_for_time(&outside), ask_for_time(&node));
    nodes.set_read_timeout(Some(TIMEOUT / 10)).unwrap();
    let mut reply = [0; 48];
    nodes.recv(&mut reply).unwrap();
    assert_eq!((reply[0], &reply[24..32]), (0x24, &[7; 8][..]));
    assert!((before..=now()).contains(&u32::from_be_bytes(reply[40..44].try_into().unwrap())));
    strangers.set_nonblocking(true).unwrap();
    assert!(strangers.recv(&mut reply).is_err());
}

#[test]
fn a_head_whose_ports_are_taken_says_so_and_sends_no_node_there() {
    let mut site = Site::new(Data::with_filler("names-taken"), "");
    let take =
        || (TcpListener::bind("0.0.0.0:53").unwrap(), UdpSocket::bind("0.0.0.0:123").unwrap());
    let _taken = site.network.inside(take).unwrap();
    site.configure("allow_other_dhcp = true");
    let before = outputs_of(&mut site.command(&["doctor"]));
    site.start_head();
    let after = outputs_of(&mut site.command(&["doctor"]));
    for said in [before.stdout, site.head_log(), after.stdout] {
        assert_contains(&said, "the head cannot serve DNS on 10.77.0.1, port 53");
        assert_contains(&said, "the head cannot serve time on 10.77.0.1, UDP port 123");
    }
    let node = SimulatedNode::join(&site, 1, &[]);
    assert_eq!(["dns", "ntpsrv"].map(|name| node.lease_option(name)), [None; 2]);
    assert_eq!(boot(&node).head_zones, []);
}

#[test]
fn the_head_leaves_both_ports_to_servers_that_the_network_names_on_its_machine() {
    let own = "allow_other_dhcp = true\ndns = ['10.77.0.1']\nntp = ['10.77.0.1']";
    let site = Site::start_with_filler("names-own", own);
    assert_contains(&site.head_log(), "port 53 is left to your own DNS server");
    let doctor = outputs_of(&mut site.command(&["doctor"])).stdout;
    assert_contains(&doctor, "no time server listens for the nodes");
    for port in [53, 123] {
        site.network.inside(|| UdpSocket::bind(("0.0.0.0", port))).unwrap().unwrap();
    }
    let node = SimulatedNode::join(&site, 1, &[]);
    assert_eq!(["dns", "ntpsrv"].map(|name| node.lease_option(name)), [Some(HEAD_ADDRESS); 2]);
    assert_eq!(boot(&node).head_zones, []);
}

#[test]
fn a_lease_has_the_networks_domains_mtu_and_routes() {
    let site = Site::start_with_filler(
        "lease-options",
        "router = '10.77.0.2'\nroutes = ['10.9.0.0/17 via 10.77.0.10']\nmtu = 9000
        domain = 'Hall.example.'\nsearch = ['example.org']",
    );
    let node = SimulatedNode::join(&site, 1, &[]);
    assert_eq!(
        ["ip", "staticroutes", "mtu", "domain", "search"]
            .map(|name| node.lease_option(name).unwrap()),
        [
            "10.77.0.11",
            "10.9.0.0/17 10.77.0.10 0.0.0.0/0 10.77.0.2",
            "9000",
            "hall.example",
            "hall.example example.org"
        ]
    );
}

#[test]
fn two_services_keep_the_nodes_in_a_hosts_file_that_is_a_mount_point() {
    let fixed = |name: &str| named(1, name) + "address = '10.77.0.5'";
    let site = Site::start_with_filler("hosts", &fixed("a-long-first-name"));
    let own = "127.0.0.1 localhost\n";
    let path = site.data.write("hosts", own);
    let _services = ["first.log", "second.log"].map(|log| {
        let mut hosts =
            on_own_machine(&site, ">/etc/hosts; mount --bind hosts /etc/hosts", "hosts");
        Process::start(&mut hosts, &site.data.path(log)).unwrap()
    });
    let read = || fs::read_to_string(&path).unwrap();
    let later = "192.0.2.9 added-later\n";
    wait_for_text("a-long-first-name #", read);
    site.data.shell(&format!("printf '{later}' >>hosts"));
    site.configure(&fixed("rig1"));
    let expected = format!(
        "{own}{later}# Rigboot rewrites each line that ends in: # from Rigboot\n\
         10.77.0.1 head.rigboot.internal head # from Rigboot\n\
         10.77.0.5 rig1.rigboot.internal rig1 # from Rigboot\n"
    );
    wait_for_text(&expected, read);
    wait_until("the end of the old block is gone", || read() == expected);
}
