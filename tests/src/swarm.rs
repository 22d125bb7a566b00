//! A real head and many nodes, each a network namespace on a shaped cable.
//!
//! The release is random bytes, in the proportions of a GPU node's.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use rigboot_delivery::store::{Artifacts, hash_file};
use rigboot_formats::image::{Image, NicDriver, UEFI_LOADER};
use rigboot_formats::plugin::{self, BuiltPlugin, Kind, Plugin, PluginInfo, archive};
use rigboot_formats::version::V1;
use rigboot_formats::{Blob, Hash, Mac};
use rigboot_lab::{Network, Process, output_of};
use tempfile::TempDir;

use crate::{Data, HEAD_ADDRESS, Site, crowd, program};

/// As iPXE names it.
pub const NIC: &str = "01-10-ec-81-68";
/// 155 MB in all, of which the head alone serves 17.
const LOADER_MB: f64 = 0.3;
const KERNEL_MB: f64 = 12.2;
const STAGE1_CORE_MB: f64 = 4.2;
const NIC_DRIVER_MB: f64 = 0.3;
const ROOT_MB: f64 = 57.0;
const PLUGINS_MB: [f64; 2] = [67.0, 14.0];
pub const WHOLE_BOOT_MB: f64 = 155.0;

/// Debian's congestion control, whatever this machine's is. A batch of packets that fits the
/// shaper's burst stays whole, which spares the CPU.
const TUNE: &str = "ip route replace 10.77.0.0/16 dev $1 congctl cubic
    ip link set $1 gso_max_segs 22";

#[derive(Clone, Copy)]
pub struct Layout {
    pub nodes: usize,
    /// With more than one, each has an uplink to the head's switch.
    pub switches: usize,
    pub bits_per_second: u64,
    /// The true sizes are divided by this.
    pub scale: f64,
}

pub struct Member {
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
    pub members: Vec<Member>,
    /// The root and the plugins.
    pub blobs: Vec<Blob>,
    /// The crowd's host.
    pub dhcp_relay: Network,
    switches: Vec<Network>,
    ram: TempDir,
}

pub fn tune(network: &Network, interface: &str) {
    output_of(network.command("sh").args(["-ec", TUNE, "sh", interface])).unwrap();
}

/// All namespaces share one table for ARP, of 1,024 entries that are not permanent. Past that,
/// connections fail.
pub fn introduce(network: &Network, interface: &str, hosts: &[(Ipv4Addr, Mac)]) {
    let entry =
        |(address, mac): &(_, _)| format!("neigh replace {address} lladdr {mac} dev {interface}\n");
    let entries: String = hosts.iter().map(entry).collect();
    output_of(network.command("sh").args(["-c", r#"printf %s "$0" | ip -batch -"#, &entries]))
        .unwrap();
}

/// A switch does not filter, and has no use for IPv6's chatter.
pub fn quieten(network: &Network) {
    let settings =
        ["ipv6/conf/all/disable_ipv6", "ipv6/conf/default/disable_ipv6"].map(|name| (name, "1"));
    let write = |(name, value)| drop(fs::write(format!("/proc/sys/net/{name}"), value));
    let all = settings.into_iter().chain([("bridge/bridge-nf-call-iptables", "0")]);
    network.inside(|| all.for_each(write)).unwrap();
}

fn make_release(data: &Data, scale: f64) -> Vec<Blob> {
    let (store, mut random) = (Artifacts::in_data_dir(&data.0), fastrand::Rng::with_seed(1));
    let mut noise = |megabytes: f64| {
        let mut bytes = vec![0; (megabytes * 1e6 / scale) as usize];
        random.fill(&mut bytes);
        store.add_file(data.write("noise", bytes).as_ref()).unwrap()
    };
    let devices = vec![NIC[3..].replace('-', "").parse().unwrap()];
    let image = Image {
        format: V1,
        name: Default::default(),
        kernel_release: "1".into(),
        base: Hash::of(b""),
        root_mode: Default::default(),
        kernel: noise(KERNEL_MB),
        stage1: noise(2.0 * STAGE1_CORE_MB),
        stage1_core: noise(STAGE1_CORE_MB),
        nic_drivers: vec![NicDriver { name: "nic".into(), devices, archive: noise(NIC_DRIVER_MB) }],
        root: noise(ROOT_MB),
        root_unpacked_size: 0,
        loaders: [(UEFI_LOADER.into(), noise(LOADER_MB))].into(),
        packages: Default::default(),
    };
    store.put_image(&image).unwrap();
    let plugins = PLUGINS_MB.iter().enumerate().map(|(number, &megabytes)| {
        let contents = noise(megabytes);
        let member =
            plugin::Member::new(format!("opt/{number}"), Kind::File { size: contents.size }, 0o644);
        let name = format!("plugin{number}").parse().unwrap();
        let info = PluginInfo { unpacked_size: member.footprint(), ..PluginInfo::new(name, "1") };
        let mut writer = archive::Writer::new(Vec::new(), &info.clone().into()).unwrap();
        writer.append(&member, store.open(contents).unwrap()).unwrap();
        let archive =
            store.add_file(data.write("noise", writer.finish().unwrap()).as_ref()).unwrap();
        let plugin = Plugin { info, archive };
        store
            .put_plugin(&BuiltPlugin { plugin, parts: Vec::new(), origin: Default::default() })
            .unwrap();
        archive
    });
    [image.root].into_iter().chain(plugins).collect()
}

impl Swarm {
    /// The head is not started.
    pub fn new(name: &str, layout: Layout) -> Self {
        let mut site = Site::new(Data::empty(name), "");
        let blobs = make_release(&site.data, layout.scale);
        site.start_head();
        let dhcp_relay = site.crowd_host();
        let leases = dhcp_relay.inside(|| crowd::lease(0..layout.nodes as u32, 64, |_| false));
        site.kill_head();
        let connect = |from: &Network, to: &Network, interface, mac| {
            quieten(to);
            let port = from.plug(to, interface, mac).unwrap();
            from.shape(&port, layout.bits_per_second).unwrap();
            to.shape(interface, layout.bits_per_second).unwrap();
            port
        };
        quieten(&site.network);
        site.network.shape(Network::BRIDGE, layout.bits_per_second).unwrap();
        // A NIC's usual queue. In the shaper's own, hundreds of connections would starve some.
        let queue = format!("tc qdisc add dev {} parent 1:1 pfifo limit 1000", Network::BRIDGE);
        site.network.run(&queue).unwrap();
        tune(&site.network, Network::BRIDGE);
        let switches = Vec::from_iter(
            (0..layout.switches as u8).filter(|_| layout.switches > 1).map(|number| {
                let switch = Network::new(None).unwrap();
                connect(&site.network, &switch, "uplink", Mac([2, 0, 0, 1, 0, number]));
                switch.run(&format!("ip link set uplink master {}", Network::BRIDGE)).unwrap();
                switch
            }),
        );
        let members = Vec::from_iter(leases.unwrap().into_iter().map(|(number, address)| {
            let (mac, host) = (crowd::mac(number), Network::new(None).unwrap());
            let switch = number as usize % layout.switches;
            let port = connect(switches.get(switch).unwrap_or(&site.network), &host, "eth0", mac);
            host.run(&format!("ip address add {address}/16 dev eth0")).unwrap();
            tune(&host, "eth0");
            Member { mac, address, host, process: None, switch, port }
        }));
        let bridge = site.network.run(&format!("ip -brief link show {}", Network::BRIDGE)).unwrap();
        let head_mac = bridge.split_whitespace().nth(2).unwrap().parse().unwrap();
        let hosts = members.iter().map(|member| (member.address, member.mac));
        let hosts = Vec::from_iter(hosts.chain([(HEAD_ADDRESS.parse().unwrap(), head_mac)]));
        introduce(&site.network, Network::BRIDGE, &hosts);
        members.iter().for_each(|member| introduce(&member.host, "eth0", &hosts));
        let entry = |(number, member): (usize, &Member)| {
            let Member { mac, switch, .. } = member;
            format!("[[node]]\nmac = '{mac}'\nname = 'n{number}'\nswitch = 's{switch}'\n")
        };
        let entries: String = members.iter().enumerate().map(entry).collect();
        site.configure(&entries);
        let ram = tempfile::tempdir_in("/dev/shm").unwrap();
        Self { layout, site, members, blobs, dhcp_relay, switches, ram }
    }

    /// Where a member keeps what it fetches.
    pub fn directory(&self, number: usize) -> PathBuf {
        self.ram.path().join(number.to_string())
    }

    /// Starts a program on each member. It must say "ready", wait for a line, and say "done".
    pub fn prepare(&mut self, command: impl Fn(&Self, usize) -> Command) {
        self.members.iter_mut().for_each(|member| member.process = None);
        for number in 0..self.members.len() {
            let _ = fs::remove_dir_all(self.directory(number));
            fs::create_dir(self.directory(number)).unwrap();
            let log = self.site.data.path(format!("n{number}.log"));
            let process = Process::start(&mut command(self, number), &log).unwrap();
            self.members[number].process = Some(process);
        }
        self.wait_for("ready", 0..self.members.len(), crate::PATIENCE);
    }

    /// Also starts a head that knows nothing of earlier runs. The roles are `swarm-node`'s.
    pub fn prepare_nodes(&mut self, role: impl Fn(usize) -> &'static str) {
        self.members.iter_mut().for_each(|member| member.process = None);
        self.site.kill_head();
        self.site.start_head();
        self.prepare(|swarm, number| {
            let Member { host, mac, .. } = &swarm.members[number];
            let mut node = host.command(program("swarm-node"));
            node.arg(mac.dashed()).arg(swarm.directory(number)).arg(role(number));
            node
        });
    }

    pub fn power_on(&mut self, numbers: impl IntoIterator<Item = usize>) {
        for number in numbers {
            self.members[number].process.as_mut().unwrap().type_line("").unwrap();
        }
    }

    pub fn log(&self, number: usize) -> String {
        self.members[number].process.as_ref().map(Process::log).unwrap_or_default()
    }

    pub fn wait_for(
        &mut self,
        word: &str,
        numbers: impl IntoIterator<Item = usize>,
        patience: Duration,
    ) {
        let started = Instant::now();
        for number in numbers {
            let process = self.members[number].process.as_mut().unwrap();
            while !process.log().lines().any(|line| line == word) {
                process.require_running().unwrap();
                assert!(started.elapsed() < patience, "never {word}; {}", process.tail());
                std::thread::sleep(Duration::from_millis(50));
            }
        }
    }

    pub fn has_the_right_bytes(&self, number: usize) -> bool {
        let path = |blob: &Blob| self.directory(number).join(blob.hash.to_string());
        self.blobs.iter().all(|blob| hash_file(&path(blob)).is_ok_and(|found| found == *blob))
    }

    fn switch_of(&self, member: &Member) -> &Network {
        self.switches.get(member.switch).unwrap_or(&self.site.network)
    }

    /// As in a power cut, nothing tells its peers.
    pub fn cut_power(&mut self, number: usize) {
        let member = &self.members[number];
        self.switch_of(member).run(&format!("ip link set {} down", member.port)).unwrap();
        self.members[number].process = None;
    }

    pub fn slow_to_a_tenth(&self, number: usize) {
        let (member, rate) = (&self.members[number], self.layout.bits_per_second / 10);
        member.host.shape("eth0", rate).unwrap();
        self.switch_of(member).shape(&member.port, rate).unwrap();
    }

    /// Of the root and the plugins.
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
