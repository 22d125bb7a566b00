//! A network namespace that simulates a node, with real clients and no guest.

use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;

use rigboot_delivery::client::Endpoint;
use rigboot_formats::command::output_of;
use rigboot_formats::kernel_args::{HeadArgs, KernelArgs};
use rigboot_formats::wire::{
    self, Evidence, Inventory, NodeSettings, Registration, RegistrationReply,
};
use rigboot_formats::{Mac, Token};
use rigboot_lab::Network;

use crate::{HEAD_ADDRESS, Site};

pub struct SimulatedNode {
    pub mac: Mac,
    pub host: Network,
    pub address: Ipv4Addr,
    /// This holds what the DHCP client learnt, as `name=value` lines.
    pub lease: String,
}

impl SimulatedNode {
    /// Leases an address with udhcpc, which sends `options` as in `0x5d:0007`.
    pub fn join(site: &Site, number: u8, options: &[&str]) -> Self {
        Self::join_on(site, &site.network, number, options)
    }

    pub fn join_on(site: &Site, network: &Network, number: u8, options: &[&str]) -> Self {
        let mac = Mac([2, 0, 0, 0, 0, number]);
        let host = Network::new(None).unwrap();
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

    /// Leases an address as firmware of this class and architecture would.
    pub fn firmware(site: &Site, number: u8, class: &str, architecture: u16) -> Self {
        let class: String = class.bytes().map(|byte| format!("{byte:02x}")).collect();
        Self::join(site, number, &[&format!("0x3c:{class}"), &format!("0x5d:{architecture:04x}")])
    }

    /// Returns a part of the lease, by the name that udhcpc gives it.
    pub fn lease_option(&self, name: &str) -> Option<&str> {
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

    /// Asks the head for a name or an address through glibc, with these lines in `resolv.conf`.
    /// Returns the address and the full name, or nothing.
    pub fn look_up(&self, settings: &str, wanted: &str) -> String {
        look_up(&self.host, settings, wanted)
    }

    /// Fetches the iPXE script, which begins a boot.
    pub fn script(&self) -> String {
        self.curl(&[], &format!("/boot/v1/scripts/ipxe/{}", self.mac.dashed()))
    }

    /// Begins a boot, and returns what the kernel would be told about the head.
    pub fn begin_boot(&self) -> HeadArgs {
        self.script().parse::<KernelArgs>().unwrap().head.unwrap()
    }

    /// Runs a future in the node's network namespace.
    pub fn block_on<T: Send>(&self, future: impl Future<Output = T> + Send) -> T {
        self.host.inside(|| crate::runtime().block_on(future)).unwrap()
    }

    /// Returns the head's endpoint with the node's token. It must run in [`Self::block_on`].
    pub async fn register(&self, boot: &HeadArgs, inventory: Inventory) -> Endpoint {
        tls(boot, Some(self.register_showing(boot, inventory, None).await.unwrap().token))
    }

    /// Without `evidence`, the node registers as an image that cannot show its identity does.
    pub async fn register_showing(
        &self,
        boot: &HeadArgs,
        inventory: Inventory,
        evidence: Option<Evidence>,
    ) -> anyhow::Result<RegistrationReply> {
        let registration = Registration { boot: boot.boot, mac: self.mac, inventory, evidence };
        tls(boot, None).post(wire::REGISTER_PATH, &registration).await
    }

    /// Boots the node, and returns its name, group and secrets in one line.
    pub fn identity(&self, inventory: Inventory) -> String {
        let boot = self.begin_boot();
        let settings: NodeSettings = self.block_on(async {
            self.register(&boot, inventory).await.get(wire::SETTINGS_PATH).await.unwrap()
        });
        let secrets = settings
            .secrets
            .iter()
            .map(|(name, value)| format!(" {name}={}", String::from_utf8_lossy(value)));
        format!("{} {}{}", settings.name, settings.group, secrets.collect::<String>())
    }
}

/// Does [`SimulatedNode::look_up`] on any machine.
pub fn look_up(host: &Network, settings: &str, wanted: &str) -> String {
    let script = r#"mount -t tmpfs none /etc && echo "$0" >/etc/resolv.conf || exit
        getent --service=dns hosts "$1" || [ $? = 2 ]"#;
    let settings = format!("nameserver {HEAD_ADDRESS}\n{settings}");
    let mut getent = host.command("unshare");
    let found = output_of(getent.args(["--mount", "sh", "-c", script, &settings, wanted])).unwrap();
    Vec::from_iter(found.split_whitespace()).join(" ")
}

/// Returns the head's TLS endpoint, pinned as the kernel's arguments say.
pub fn tls(boot: &HeadArgs, token: Option<Token>) -> Endpoint {
    Endpoint::Pinned { address: boot.tls(), pin: boot.tls_pin, token }
}
