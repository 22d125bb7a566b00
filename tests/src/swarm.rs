//! A real head and many nodes, each a network namespace on a shaped cable.
//!
//! The release is random bytes, in the proportions of a GPU node's.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use rigboot_delivery::store::hash_file;
use rigboot_formats::command::output_of;
use rigboot_formats::image::{Image, NicDriver, UEFI_LOADER};
use rigboot_formats::{Blob, Mac};
use rigboot_lab::{Network, Process};
use tempfile::TempDir;

use crate::filler::{Filler, plugin_named};
use crate::{Data, HEAD_ADDRESS, Site, load, program};

/// The nodes' NIC has this bus ID in iPXE.
pub const NIC: &str = "01-10-ec-81-68";
// A boot takes 155 MB in all, of which 17 MB can come only from the head.
const LOADER_MB: f64 = 0.3;
const KERNEL_MB: f64 = 12.2;
const STAGE1_CORE_MB: f64 = 4.2;
const NIC_DRIVER_MB: f64 = 0.3;
const ROOT_MB: f64 = 57.0;
const PLUGINS_MB: [f64; 2] = [67.0, 14.0];
pub const WHOLE_BOOT_MB: f64 = 155.0;

/// This sets Debian's congestion control, whatever this machine's is. It also keeps a batch of
/// packets within the shaper's burst, so that the batch stays whole, which spares the CPU.
const TUNE: &str = "ip route replace 10.77.0.0/16 dev $1 congctl cubic
    ip link set $1 gso_max_segs 22";

#[derive(Clone, Copy)]
pub struct Layout {
    pub nodes: usize,
    /// If there are several switches, each has an uplink to the head's switch.
    pub switches: usize,
    pub bits_per_second: u64,
    /// The true sizes are divided by this.
    pub scale: f64,
}

pub struct SwarmNode {
    pub mac: Mac,
    pub address: Ipv4Addr,
    pub host: Network,
    pub process: Option<Process>,
    switch: usize,
    port: String,
}

pub struct Swarm {
    pub layout: Layout,
    pub site: Site,
    pub nodes: Vec<SwarmNode>,
    /// These are the root and the plugins, which nodes share.
    pub blobs: Vec<Blob>,
    /// The nodes' leases are asked for from this host.
    pub dhcp_relay: Network,
    switches: Vec<Network>,
    ram: TempDir,
}

pub fn tune_tcp(network: &Network, interface: &str) {
    output_of(network.command("sh").args(["-ec", TUNE, "sh", interface])).unwrap();
}

/// All namespaces share one table for ARP, of 1,024 entries that are not permanent. Past that,
/// connections fail.
pub fn add_arp_entries(network: &Network, interface: &str, hosts: &[(Ipv4Addr, Mac)]) {
    let entry =
        |(address, mac): &(_, _)| format!("neigh replace {address} lladdr {mac} dev {interface}\n");
    let entries: String = hosts.iter().map(entry).collect();
    output_of(network.command("sh").args(["-c", r#"printf %s "$0" | ip -batch -"#, &entries]))
        .unwrap();
}

/// A switch does not filter, and has no use for IPv6's chatter.
pub fn disable_ipv6_and_filters(network: &Network) {
    let write_settings = || {
        for (name, value) in [
            ("ipv6/conf/all/disable_ipv6", "1"),
            ("ipv6/conf/default/disable_ipv6", "1"),
            ("bridge/bridge-nf-call-iptables", "0"),
        ] {
            // A kernel without IPv6 or the bridge filter lacks the setting, and needs none.
            let _ = fs::write(format!("/proc/sys/net/{name}"), value);
        }
    };
    network.inside(write_settings).unwrap();
}

/// Returns the blobs that nodes share: the root and the plugins.
fn make_release(data: &Data, scale: f64) -> Vec<Blob> {
    let bytes = |megabytes: f64| (megabytes * 1e6 / scale) as usize;
    let mut filler = Filler::new(data);
    let root = filler.random_blob(bytes(ROOT_MB));
    let nic_driver = NicDriver {
        name: "nic".into(),
        devices: vec![NIC[3..].replace('-', "").parse().unwrap()],
        archive: filler.random_blob(bytes(NIC_DRIVER_MB)),
    };
    let image = Image {
        kernel: filler.random_blob(bytes(KERNEL_MB)),
        stage1: filler.random_blob(bytes(2.0 * STAGE1_CORE_MB)),
        stage1_core: filler.random_blob(bytes(STAGE1_CORE_MB)),
        nic_drivers: vec![nic_driver],
        loaders: [(UEFI_LOADER.into(), filler.random_blob(bytes(LOADER_MB)))].into(),
        ..filler.image(root)
    };
    filler.add_image(&image);
    let plugins = PLUGINS_MB.iter().enumerate().map(|(number, &megabytes)| {
        filler.add_plugin(plugin_named(&format!("plugin{number}")), bytes(megabytes))
    });
    [root].into_iter().chain(plugins).collect()
}

impl Swarm {
    /// The head is not started.
    pub fn new(name: &str, layout: Layout) -> Self {
        let mut site = Site::new(Data::empty(name), "");
        let blobs = make_release(&site.data, layout.scale);
        site.start_head();
        let dhcp_relay = site.client_host();
        let leases = dhcp_relay.inside(|| load::lease(0..layout.nodes as u32, 64, |_| false));
        site.kill_head();
        let connect = |from: &Network, to: &Network, interface, mac| {
            disable_ipv6_and_filters(to);
            let port = from.plug(to, interface, mac).unwrap();
            from.shape(&port, layout.bits_per_second).unwrap();
            to.shape(interface, layout.bits_per_second).unwrap();
            port
        };
        disable_ipv6_and_filters(&site.network);
        site.network.shape(Network::BRIDGE, layout.bits_per_second).unwrap();
        // This is a NIC's usual queue. In the shaper's, hundreds of connections would starve some.
        let queue = format!("tc qdisc add dev {} parent 1:1 pfifo limit 1000", Network::BRIDGE);
        site.network.run(&queue).unwrap();
        tune_tcp(&site.network, Network::BRIDGE);
        let switches = Vec::from_iter(
            (0..layout.switches as u8).filter(|_| layout.switches > 1).map(|number| {
                let switch = Network::new(None).unwrap();
                connect(&site.network, &switch, "uplink", Mac([2, 0, 0, 1, 0, number]));
                switch.run(&format!("ip link set uplink master {}", Network::BRIDGE)).unwrap();
                switch
            }),
        );
        let nodes = Vec::from_iter(leases.unwrap().into_iter().map(|(number, address)| {
            let mac = load::mac(number);
            let host = Network::new(None).unwrap();
            let switch = number as usize % layout.switches;
            let port = connect(switches.get(switch).unwrap_or(&site.network), &host, "eth0", mac);
            host.run(&format!("ip address add {address}/16 dev eth0")).unwrap();
            tune_tcp(&host, "eth0");
            SwarmNode { mac, address, host, process: None, switch, port }
        }));
        let bridge = site.network.run(&format!("ip -brief link show {}", Network::BRIDGE)).unwrap();
        let head_mac = bridge.split_whitespace().nth(2).unwrap().parse().unwrap();
        let hosts = nodes.iter().map(|node| (node.address, node.mac));
        let hosts = Vec::from_iter(hosts.chain([(HEAD_ADDRESS.parse().unwrap(), head_mac)]));
        add_arp_entries(&site.network, Network::BRIDGE, &hosts);
        nodes.iter().for_each(|node| add_arp_entries(&node.host, "eth0", &hosts));
        let entry = |(number, node): (usize, &SwarmNode)| {
            let SwarmNode { mac, switch, .. } = node;
            format!("[[node]]\nmac = '{mac}'\nname = 'n{number}'\nswitch = 's{switch}'\n")
        };
        let entries: String = nodes.iter().enumerate().map(entry).collect();
        site.configure(&entries);
        let ram = tempfile::tempdir_in("/dev/shm").unwrap();
        Self { layout, site, nodes, blobs, dhcp_relay, switches, ram }
    }

    /// Returns the directory in which a node keeps what it fetches.
    pub fn directory(&self, number: usize) -> PathBuf {
        self.ram.path().join(number.to_string())
    }

    /// Starts a program on each node. It must say "ready", wait for a line, and say "done".
    pub fn prepare(&mut self, command: impl Fn(&Self, usize) -> Command) {
        self.nodes.iter_mut().for_each(|node| node.process = None);
        for number in 0..self.nodes.len() {
            let _ = fs::remove_dir_all(self.directory(number));
            fs::create_dir(self.directory(number)).unwrap();
            let log = self.site.data.path(format!("n{number}.log"));
            let process = Process::start(&mut command(self, number), &log).unwrap();
            self.nodes[number].process = Some(process);
        }
        self.wait_for("ready", 0..self.nodes.len(), crate::TIMEOUT);
    }

    /// Starts `swarm-node` in these roles, and a head that knows nothing of earlier runs.
    pub fn prepare_nodes(&mut self, role: impl Fn(usize) -> &'static str) {
        self.nodes.iter_mut().for_each(|node| node.process = None);
        self.site.kill_head();
        self.site.start_head();
        self.prepare(|swarm, number| {
            let SwarmNode { host, mac, .. } = &swarm.nodes[number];
            let mut node = host.command(program("swarm-node"));
            node.arg(mac.dashed()).arg(swarm.directory(number)).arg(role(number));
            node
        });
    }

    pub fn power_on(&mut self, numbers: impl IntoIterator<Item = usize>) {
        for number in numbers {
            self.nodes[number].process.as_mut().unwrap().type_line("").unwrap();
        }
    }

    pub fn log(&self, number: usize) -> String {
        self.nodes[number].process.as_ref().map(Process::log).unwrap_or_default()
    }

    pub fn wait_for(
        &mut self,
        word: &str,
        numbers: impl IntoIterator<Item = usize>,
        timeout: Duration,
    ) {
        let started = Instant::now();
        for number in numbers {
            let process = self.nodes[number].process.as_mut().unwrap();
            while !process.log().lines().any(|line| line == word) {
                process.require_running().unwrap();
                assert!(started.elapsed() < timeout, "never {word}; {}", process.tail());
                std::thread::sleep(Duration::from_millis(50));
            }
        }
    }

    pub fn has_the_right_bytes(&self, number: usize) -> bool {
        let path = |blob: &Blob| self.directory(number).join(blob.hash.to_string());
        self.blobs.iter().all(|blob| hash_file(&path(blob)).is_ok_and(|found| found == *blob))
    }

    fn switch_of(&self, node: &SwarmNode) -> &Network {
        self.switches.get(node.switch).unwrap_or(&self.site.network)
    }

    /// The node vanishes as in a power cut, so nothing tells its peers.
    pub fn cut_power(&mut self, number: usize) {
        let node = &self.nodes[number];
        self.switch_of(node).run(&format!("ip link set {} down", node.port)).unwrap();
        self.nodes[number].process = None;
    }

    pub fn slow_to_a_tenth(&self, number: usize) {
        let node = &self.nodes[number];
        let rate = self.layout.bits_per_second / 10;
        node.host.shape("eth0", rate).unwrap();
        self.switch_of(node).shape(&node.port, rate).unwrap();
    }

    /// Returns the size of one copy of the root and the plugins.
    pub fn copy_bytes(&self) -> f64 {
        self.blobs.iter().map(|blob| blob.size as f64).sum()
    }

    pub fn bytes_from_head(&self) -> f64 {
        self.site.network.traffic(Network::BRIDGE).unwrap().1 as f64
    }

    pub fn blob_url(blob: &Blob) -> String {
        format!("http://{HEAD_ADDRESS}:8470{}", rigboot_formats::wire::blob_path(blob.hash))
    }
}
