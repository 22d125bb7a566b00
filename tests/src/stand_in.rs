//! A network namespace that plays a node, with real clients and no guest.

use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;

use crate::{HEAD_ADDRESS, Site};
use rigboot_delivery::client::Endpoint;
use rigboot_formats::kernel_args::{HeadArgs, KernelArgs};
use rigboot_formats::{Mac, Token};
use rigboot_lab::{Network, output_of};

pub struct StandIn {
    pub mac: Mac,
    pub host: Network,
    pub address: Ipv4Addr,
    /// What the DHCP client learnt, as `name=value` lines.
    pub lease: String,
}

impl StandIn {
    /// Leases an address with udhcpc, which sends `options` as in `0x5d:0007`.
    pub fn join(site: &Site, number: u8, options: &[&str]) -> Self {
        Self::join_on(site, &site.network, number, options)
    }

    pub fn join_on(site: &Site, network: &Network, number: u8, options: &[&str]) -> Self {
        let (mac, host) = (Mac([2, 0, 0, 0, 0, number]), Network::new(None).unwrap());
        network.plug(&host, "eth0", mac).unwrap();
        let script =
            "#!/bin/sh\n[ \"$1\" != bound ] || { ip address add \"$ip/$mask\" dev eth0; env; }";
        let script = site.data.write("udhcpc.sh", script);
        std::fs::set_permissions(&script, std::fs::Permissions::from_mode(0o755)).unwrap();
        let mut udhcpc = host.command("busybox");
        udhcpc.args([
            "udhcpc", "-f", "-q", "-n", "-t", "20", "-T", "1", "-i", "eth0", "-V", "", "-s",
            &script,
        ]);
        let lease =
            output_of(udhcpc.args(options.iter().flat_map(|option| ["-x", option]))).unwrap();
        let address =
            lease.lines().find_map(|line| line.strip_prefix("ip=")).unwrap().parse().unwrap();
        Self { mac, host, address, lease }
    }

    /// As firmware of this architecture.
    pub fn firmware(site: &Site, number: u8, class: &str, architecture: u16) -> Self {
        let class: String = class.bytes().map(|byte| format!("{byte:02x}")).collect();
        Self::join(site, number, &[&format!("0x3c:{class}"), &format!("0x5d:{architecture:04x}")])
    }

    pub fn told(&self, name: &str) -> Option<&str> {
        self.lease.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn curl(&self, options: &[&str], path: &str) -> String {
        let mut curl = self.host.command("curl");
        curl.args([
            "--silent",
            "--show-error",
            "--noproxy",
            "*",
            "--path-as-is",
            "--max-time",
            "60",
        ])
        .args(options);
        output_of(curl.arg(format!("http://{HEAD_ADDRESS}:8470{path}"))).unwrap()
    }

    /// Begins a boot.
    pub fn script(&self) -> String {
        self.curl(&[], &format!("/boot/v1/scripts/ipxe/{}", self.mac.dashed()))
    }
}

pub fn play(node: &StandIn, scene: impl Future<Output = ()> + Send) {
    node.host.inside(|| crate::runtime().block_on(scene)).unwrap();
}

pub fn begin_boot(node: &StandIn) -> HeadArgs {
    node.script().parse::<KernelArgs>().unwrap().head.unwrap()
}

pub fn tls(boot: &HeadArgs, token: Option<Token>) -> Endpoint {
    Endpoint::Pinned { address: boot.tls(), pin: boot.tls_pin, token }
}
