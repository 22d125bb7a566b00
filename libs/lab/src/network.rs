//! A network namespace with one bridge.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};
use rigboot_formats::command::output_of;

use crate::process::killed_with_this_thread;

/// A shaped link may send this much at once. A larger batch of packets is cut up, which costs CPU.
const BURST_MS: u64 = 28;
const MIN_BURST_BYTES: u64 = 35_000;

pub struct Network {
    /// The namespace has no name, and lasts as long as this child process.
    holder: Child,
    ports: AtomicU32,
}

impl Network {
    pub const BRIDGE: &str = "lab0";

    /// `address`, such as `10.77.0.1/24`, goes on the bridge.
    pub fn new(address: Option<&str>) -> Result<Self> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "a private network needs root; run this with sudo"
        );
        let mut holder = (killed_with_this_thread("unshare").args([
            "--net",
            "sh",
            "-c",
            "echo inside; exec cat",
        ]))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot run setpriv; install util-linux")?;
        let mut greeting = String::new();
        BufReader::new(holder.stdout.take().context("no pipe")?).read_line(&mut greeting)?;
        let network = Self { holder, ports: AtomicU32::new(0) };
        // Until the holder has answered, entering its namespace would mean entering the host's.
        ensure!(greeting == "inside\n", "cannot make a network namespace");

        network.run("ip link set lo up")?;
        // A bridge without a MAC of its own takes a port's, and changes it as ports come and go.
        let [_, b, c, d] = network.holder.id().to_be_bytes();
        network.run(&format!(
            "ip link add {} address 02:77:00:{b:02x}:{c:02x}:{d:02x} up type bridge",
            Self::BRIDGE
        ))?;
        if let Some(address) = address {
            network.run(&format!("ip address add {address} broadcast + dev {}", Self::BRIDGE))?;
        }
        Ok(network)
    }

    fn namespace_path(&self) -> String {
        format!("/proc/{}/ns/net", self.holder.id())
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = killed_with_this_thread("nsenter");
        command.arg(format!("--net={}", self.namespace_path())).arg(program);
        command
    }

    /// Runs a command whose words hold no spaces.
    pub fn run(&self, line: &str) -> Result<String> {
        let mut words = line.split_whitespace();
        let mut command = self.command(words.next().unwrap_or_default());
        Ok(output_of(command.args(words)).map_err(|error| error.named(line))?)
    }

    /// Runs `work` on a thread in the namespace. Sockets that it opens stay there.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        let namespace = File::open(self.namespace_path())?;
        let enter = || setns(namespace, CloneFlags::CLONE_NEWNET).map(|()| work());
        let outcome = std::thread::scope(|scope| scope.spawn(enter).join());
        Ok(outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
    }

    fn new_port(&self, kind: &str) -> String {
        format!("{kind}{}", self.ports.fetch_add(1, Ordering::Relaxed))
    }

    /// Adds a port for a guest's NIC, and returns its name.
    pub fn add_tap(&self) -> Result<String> {
        let tap = self.new_port("tap");
        self.run(&format!("ip tuntap add {tap} mode tap"))?;
        self.run(&format!("ip link set {tap} master {} up", Self::BRIDGE))?;
        Ok(tap)
    }

    /// Runs a cable from our bridge to a new interface in `other`. Returns our end's name.
    pub fn plug(&self, other: &Self, interface: &str, mac: rigboot_formats::Mac) -> Result<String> {
        let port = self.new_port("veth");
        self.run(&format!(
            "ip link add {port} type veth peer name {interface} address {mac} netns {}",
            other.holder.id()
        ))?;
        self.run(&format!("ip link set {port} master {} up", Self::BRIDGE))?;
        other.run(&format!("ip link set {interface} up"))?;
        Ok(port)
    }

    /// Limits what leaves through an interface. A cable needs this at both ends.
    pub fn shape(&self, interface: &str, bits_per_second: u64) -> Result<()> {
        let burst = (bits_per_second / 8 * BURST_MS / 1000).max(MIN_BURST_BYTES);
        let limits = format!("rate {bits_per_second}bit burst {burst} latency 100ms");
        self.run(&format!("tc qdisc replace dev {interface} root handle 1: tbf {limits}")).map(drop)
    }

    /// The bytes that an interface has received and sent, with packet headers.
    pub fn traffic(&self, interface: &str) -> Result<(u64, u64)> {
        let table = std::fs::read_to_string(format!("/proc/{}/net/dev", self.holder.id()))?;
        let row = |line: &str| {
            let counters = line.trim_start().strip_prefix(interface)?.strip_prefix(':')?;
            let mut counters = counters.split_whitespace().flat_map(str::parse);
            counters.next().zip(counters.nth(7))
        };
        table.lines().find_map(row).with_context(|| format!("there is no interface {interface}"))
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}
